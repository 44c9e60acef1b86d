"""The guides whose mean and covariance are both free."""

from collections.abc import Callable
from typing import Any, ClassVar

import pyro.distributions as dist
import torch
from pyro.infer.autoguide import init_to_median
from pyro.nn.module import pyro_method
from torch import Tensor

from ...approx.family import FreeGaussian
from ...approx.posterior import Posterior
from ...errors import ModelError
from ...gaussian.estimate import Estimate
from ...gaussian.families import DiagonalGaussian, FullGaussian, Gaussian, diagonal, product
from ...gaussian.svec import SQRT2
from ...infer.objective import Iterate
from ...model.data import as_tensor
from ...model.density import Density
from ...model.program import Model, Program
from ...model.prototype import InitFn
from .base import BaseGuide, FamilyGuide

MAX_DENSE_DIM = 3000
INIT_SCALE = 0.1


def check_dense(guide: BaseGuide) -> None:
    layout = guide.layout
    if layout.dim > MAX_DENSE_DIM:
        largest = max(layout.sites.values(), key=lambda site: site.size)
        raise ModelError(
            f"The model has {layout.dim:,} latent dimensions ({largest.size:,} of them at site "
            f"{largest.name!r}), and a dense covariance is limited to {MAX_DENSE_DIM:,}. Use "
            "guide=AutoMeanField(model)."
        )


class GaussianGuide(FamilyGuide):
    """A Gaussian over the unconstrained latents, in the order of the model's sites."""

    kind: ClassVar[type[Gaussian]]

    def __init__(
        self,
        model: Model,
        init_loc_fn: InitFn = init_to_median,
        init_scale: float = INIT_SCALE,
        *,
        init_loc: Any = None,
        init_covariance: Any = None,
        create_plates: Callable[..., Any] | None = None,
    ) -> None:
        """Make the guide, which is set up at its first call.

        :param init_scale: The starting standard deviation of every coordinate.
        :param init_loc: The starting mean as a flat unconstrained vector, instead of `init_loc_fn`.
        :param init_covariance: The starting covariance, or its diagonal, instead of `init_scale`.
        """
        if not init_scale > 0:
            raise ValueError(f"init_scale must be positive, not {init_scale}.")
        super().__init__(model, init_loc_fn, create_plates=create_plates)
        self._given_start = (init_loc, init_covariance, init_scale)
        self.has_given_start |= init_loc is not None or init_covariance is not None
        self._starts_afresh = self.has_given_start or init_scale != INIT_SCALE

    def _start(self, loc: Tensor) -> Gaussian:
        given_loc, covariance, scale = self._given_start
        if given_loc is not None:
            loc = _checked("init_loc", given_loc, loc, [loc.shape])
        if covariance is None:
            return self.kind.from_root(loc, torch.full_like(loc, scale))
        covariance = _checked("init_covariance", covariance, loc, [loc.shape, loc.shape * 2])
        if covariance.dim() == 1:
            root, valid = covariance.sqrt(), bool((covariance > 0).all())
        else:
            root, failed = torch.linalg.cholesky_ex(covariance)
            sds = covariance.diagonal().sqrt()
            skew = (covariance - covariance.T).abs() / sds.outer(sds)
            valid = not failed and bool(skew.max() < 1e-4)
        if not valid:
            raise ValueError("init_covariance must be symmetric and positive definite.")
        return self.kind.from_root(loc, root)

    def _create_params(self, start: Tensor, program: Program) -> None:
        for name, (value, constraint) in self._params_of(self._start(start)).items():
            self._add_param(name, value, constraint)

    def _params_of(self, gaussian: Gaussian) -> dict[str, tuple[Tensor, Any]]:
        return {
            "loc": (gaussian.loc, dist.constraints.real),
            "scale": (diagonal(gaussian.factor), dist.constraints.positive),
        }

    def _factor(self, leaves: dict[str, Tensor]) -> Tensor:
        return leaves["scale"].exp()

    def _differentiable(self) -> Gaussian:
        leaves = self.leaves()
        return self.kind(leaves["loc"], self._factor(leaves))

    @torch.no_grad()
    def family(self) -> FreeGaussian:
        leaves = self.leaves()
        return FreeGaussian(self.kind(leaves["loc"].clone(), self._factor(leaves)))

    def _unconstrained(self, gaussian: Gaussian) -> dict[str, Tensor]:
        values = {name: value for name, (value, _) in self._params_of(gaussian).items()}
        return values | {"scale": values["scale"].log()}

    def values_of(self, posterior: Posterior) -> dict[str, Tensor]:
        return {f"guide.{n}": value for n, value in self._unconstrained(posterior.gaussian).items()}

    def linearised(self, start: Iterate) -> Tensor:
        return start.family.gaussian.first_order(self._differentiable(), start.estimate.gradient)

    @torch.enable_grad()
    def from_gradients(self) -> Iterate:
        fixed = (family := self.family()).gaussian
        step = fixed.loc.new_zeros(fixed.size, requires_grad=True)
        mean, square = fixed.unpack(step)
        if square.dim() == 2:  # The triangular S with S + S^T = 2 A.
            square = square.tril() + square.tril(-1)
        moved = self.kind(
            fixed.unwhiten(mean), fixed.factor + product(fixed.factor, square / SQRT2)
        )
        leaves, change = self.leaves(), step.sum() * 0
        for name, value in self._unconstrained(moved).items():
            if (slope := leaves[name].grad) is not None:
                change = change - (slope * value).sum()
        gradient = torch.autograd.grad(change, step)[0]
        return Iterate(
            family, {}, Estimate(fixed, 0.0, 0.0, gradient, torch.ones_like(fixed.loc)), None
        )

    @pyro_method
    def live(self, density: Density | None) -> Gaussian:
        self.announce_params()
        return self._differentiable()


class AutoFullCovariance(GaussianGuide):
    """A Gaussian with any covariance, over the unconstrained latents.

    Its Cholesky factor is stored as `scale[:, None] * unit_tril`, which suits Adam too.
    """

    kind = FullGaussian

    def _create_params(self, start: Tensor, program: Program) -> None:
        check_dense(self)
        super()._create_params(start, program)

    def _params_of(self, gaussian: Gaussian) -> dict[str, tuple[Tensor, Any]]:
        unit_tril = gaussian.factor / gaussian.factor.diagonal()[:, None]
        constraint = dist.constraints.unit_lower_cholesky
        return {**super()._params_of(gaussian), "unit_tril": (unit_tril, constraint)}

    def _factor(self, leaves: dict[str, Tensor]) -> Tensor:
        scale = super()._factor(leaves)
        return scale[:, None] * leaves["unit_tril"].tril(-1) + scale.diag()


class AutoMeanField(GaussianGuide):
    """A Gaussian with independent coordinates, over the unconstrained latents."""

    kind = DiagonalGaussian

    def get_posterior(self, *args: Any, **kwargs: Any) -> dist.Independent:
        gaussian = self.live(None)
        return dist.Normal(gaussian.loc, gaussian.factor).to_event(1)

    def get_transform(self, *args: Any, **kwargs: Any) -> dist.transforms.Transform:
        gaussian = self.live(None)
        return dist.transforms.AffineTransform(gaussian.loc, gaussian.factor, event_dim=1)


def _checked(name: str, value: Any, like: Tensor, shapes: list[Any]) -> Tensor:
    tensor = torch.as_tensor(as_tensor(value), dtype=like.dtype, device=like.device).detach()
    if tensor.shape not in shapes or not tensor.isfinite().all():
        raise ValueError(
            f"{name} must be finite with shape {' or '.join(str(tuple(s)) for s in shapes)}, as "
            f"the model has {len(like)} unconstrained dimensions. It has {tuple(tensor.shape)}."
        )
    return tensor
