"""The Laplace family as an autoguide."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal, NamedTuple, cast

import pyro
import pyro.distributions as dist
import torch
from pyro.infer.autoguide import init_to_median
from pyro.nn.module import pyro_method
from torch import Tensor

from ...approx.laplace import InformationOf, Laplace, LaplaceForm, Precision
from ...approx.posterior import Posterior
from ...errors import require_choice, require_positive
from ...gaussian.corrections import (
    Correction,
    diagonal_dominance,
)
from ...gaussian.estimate import Estimate
from ...gaussian.families import DiagonalGaussian, FullGaussian, Gaussian, identity_like
from ...infer.objective import Iterate
from ...model.density import Density
from ...model.information import Information
from ...model.joint import Joint
from ...model.program import Model, Program
from ...model.prototype import InitFn
from .base import FamilyGuide
from .computed import ComputedGuide
from .gaussian import check_dense

Basis = Literal["whitened", "raw"]
Sharing = Literal["coordinate", "site"]


class SiteCurvature(NamedTuple):
    """One site's diagonal blocks, over its unconstrained coordinates, and its psi."""

    information: Tensor
    correction: Tensor
    psi: Tensor


class AutoLaplaceFamily(ComputedGuide, FamilyGuide):
    """N(phi, (I(phi) + M_psi)^-1), where I is the observed information. It trains phi and psi.

    :param init_scale: The starting standard deviation of every coordinate, instead of `init_psi`.
        The guide is never wider than the information allows.
    :param correction: Gives M, or its diagonal, from (information, psi). The default is
        `diagonal_dominance`.
    :param basis: Where the correction is applied: in a "whitened" basis, in which the information
        is near the identity, or in "raw" unconstrained coordinates.
    :param psi: One for each "coordinate", or one for each "site".
    :param init_psi: Where psi starts, as a share of the information's diagonal.
    """

    def __init__(
        self,
        model: Model,
        init_loc_fn: InitFn = init_to_median,
        init_scale: float | None = None,
        *,
        correction: Correction = diagonal_dominance,
        basis: Basis = "whitened",
        psi: Sharing = "coordinate",
        init_psi: float = 0.25,
        create_plates: Callable[..., Any] | None = None,
    ) -> None:
        require_choice(basis=(basis, Basis), psi=(psi, Sharing))
        require_positive(init_scale=init_scale, init_psi=init_psi)
        super().__init__(model, init_loc_fn, create_plates=create_plates)
        self.correction, self.init_psi, self.init_scale = correction, init_psi, init_scale
        self._starts_afresh |= init_scale is not None
        self.is_whitened, self.shares_psi = basis == "whitened", psi == "site"
        self._minibatches = 0

    def _create_params(self, start: Tensor, program: Program) -> None:
        check_dense(self)
        joint = None if self._is_loaded("information") else self._first_joint(program, start)
        self.start_at(start, self.data.whole() or joint, Information())
        if joint is not None:
            near = FullGaussian(start, self.recall("basis"))
            self._require_second_derivatives(joint, near.scaled(0.1 if self.is_whitened else 1e-3))

    def start_at(self, start: Tensor, density: Density | None, measure: InformationOf) -> None:
        """Create the params and the first basis. With no density, they are about to be loaded."""
        sizes = self.layout.sizes if self.shares_psi else [1] * len(start)
        groups = torch.repeat_interleave(torch.tensor(sizes, device=start.device))
        self.form = LaplaceForm(measure, self.correction, self.is_whitened, groups)
        member = self.form.first_member(start, density, self.init_psi)
        if self.init_scale is not None and density is not None:
            wanted = FullGaussian.from_root(start, torch.full_like(start, self.init_scale))
            member = member.nearest(wanted, density)
        basis, information, psi = member.precision
        self._add_param("loc", start)
        self._add_param("psi", psi, dist.constraints.positive)
        self._add_memory("basis", basis)
        self._add_memory("information", information)

    def options(self) -> dict[str, Any] | None:
        basis, psi = (
            "whitened" if self.is_whitened else "raw",
            "site" if self.shares_psi else "coordinate",
        )
        return {"basis": basis, "psi": psi} if self.correction is diagonal_dominance else None

    def family(self) -> Laplace:
        psi = self.leaves()["psi"].detach().exp()
        precision = Precision(self.recall("basis"), self.recall("information"), psi)
        return Laplace(self.form, self.centre(), precision, self._minibatches, self.data.is_new)

    def values_of(self, posterior: Posterior) -> dict[str, Tensor]:
        member = cast(Laplace, posterior.family)
        basis, information, psi = member.precision
        return {
            "guide.loc": member.loc,
            "guide.psi": psi.log(),
            "memory.basis": basis,
            "memory.information": information,
        }

    def write(self, posterior: Posterior) -> None:
        super().write(posterior)
        self._minibatches = cast(Laplace, posterior.family).num_minibatches

    def linearised(self, start: Iterate) -> Tensor:
        member = cast(Laplace, start.family)
        loc, log_psi = self.leaves().values()
        return member.first_order(loc, log_psi, start.estimate.gradient)

    def from_gradients(self) -> Iterate:
        q = (member := self.family()).gaussian
        leaves = self.leaves().values()
        slopes = (0 * leaf.detach() if leaf.grad is None else -leaf.grad for leaf in leaves)
        chart, ones = DiagonalGaussian(q.loc, q.sd), torch.ones_like(q.loc)
        return Iterate(
            member, {}, Estimate(chart, 0.0, 0.0, member.step_gradient(*slopes), ones), None
        )

    @pyro_method
    def live(self, density: Density | None) -> Gaussian:
        self.announce_params()
        if density is None:
            return FullGaussian(self.leaves()["loc"], self.gaussian().factor)
        member, live = self.family().traced(density, *self.leaves().values(), is_noisy=True)
        if not member.current[0].information.isfinite().all():
            density.explain(member.loc, "twice differentiated at the guide's mean")
        self.write(Posterior(member))
        return live

    def sample_latent(self, *args: Any, **kwargs: Any) -> Tensor:
        joint = self._training_joint(args, kwargs)
        if joint is not None and joint.plan.subsampled:
            is_local = self.layout.has_subsampled_latents
            joint = self.data.whole() if is_local else self._on_own_minibatch(joint)
        q = self.live(joint)
        posterior = dist.MultivariateNormal(q.loc, scale_tril=q.factor, validate_args=False)
        return pyro.sample(f"_{self.prefix}_latent", posterior, infer={"is_auxiliary": True})

    def _on_own_minibatch(self, joint: Joint) -> Joint:
        """Draw the minibatch here, so that the model is replayed on the same rows."""
        indices = {}
        for frame in self.layout.minibatches:
            plate = self.plates.get(frame.name)
            if not isinstance(plate, pyro.plate):
                plate = pyro.plate(frame.name, frame.full_size, subsample_size=frame.size)
            indices[frame.name] = plate.indices
        return replace(joint.plain, minibatch=indices)

    def _precision(self) -> Precision:
        return cast(Laplace, self.posterior().family).current[0]

    def curvature(self) -> tuple[Tensor, Tensor]:
        """The information and M, in unconstrained coordinates. Their sum is the precision."""
        basis, information, _ = precision = self._precision()
        inverse = torch.linalg.solve_triangular(basis, identity_like(basis), upper=False)
        added = self.form.total(precision) - information
        return inverse.T @ information @ inverse, inverse.T @ added @ inverse

    def curvature_by_site(self) -> dict[str, SiteCurvature]:
        """Each site's blocks of the information and of M, and its psi in the correction's basis."""
        (matrix, added), psi = self.curvature(), self._precision().psi[self.form.groups]
        coordinates = torch.arange(self.latent_dim).split(self.layout.sizes)
        return {
            name: SiteCurvature(matrix[own][:, own], added[own][:, own], psi[own])
            for name, own in zip(self.layout.sites, coordinates)
        }
