"""The Laplace family: a Gaussian whose precision is the observed information plus a correction."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import pyro
import pyro.distributions as dist
import torch
from pyro.infer.autoguide import init_to_median
from pyro.nn.module import pyro_method
from torch import Tensor

from ...errors import ModelError, require_choice, require_positive
from ...gaussian.corrections import (
    Correction,
    absolute,
    corrected,
    covariance_factor,
    diagonal_dominance,
)
from ...gaussian.estimate import Estimate
from ...gaussian.families import DiagonalGaussian, FullGaussian, Gaussian
from ...gaussian.svec import SQRT2
from ...model.density import Density
from ...model.hessians import slope
from ...model.information import Information
from ...model.program import Model, Program
from ...model.prototype import InitFn
from ..training import (
    TrainingData,
    is_training_call,
    refuse_simulators,
    require_second_derivatives,
    whole_program,
)
from .base import BaseGuide
from .gaussian import DenseAffine, check_dense

Basis = Literal["whitened", "raw"]
Sharing = Literal["coordinate", "site"]

# The basis is renewed once a row of the whitened information is this far from the identity's.
MAX_DRIFT = 0.25
# Our optimisers leave at least this share of the precision to psi, so that it can grow again.
MIN_PSI_SHARE = 1e-4
# The weight of each minibatch in the running average of the information.
MINIBATCH_WEIGHT = 0.02


class Precision(NamedTuple):
    """The guide's precision is basis^-T (information + M(information, psi)) basis^-1."""

    basis: Tensor
    information: Tensor
    psi: Tensor


class SiteCurvature(NamedTuple):
    """One site's diagonal blocks, over its unconstrained coordinates, and its psi."""

    information: Tensor
    correction: Tensor
    psi: Tensor


@dataclass(frozen=True, eq=False)
class _Chart(DiagonalGaussian):
    """Steps for our optimisers: the whitened mean, and the log variance that each psi controls."""

    full: Any = None
    precision: Any = None


class AutoLaplaceFamily(BaseGuide):
    """N(phi, (I(phi) + M_psi)^-1), where I is the observed information. It trains phi and psi.

    :param correction: Gives M, or its diagonal, from (information, psi). The default is
        `diagonal_dominance`.
    :param basis: Where the correction is applied: in a "whitened" basis, in which the information
        is near the identity, or in "raw" unconstrained coordinates.
    :param psi: One for each "coordinate", or one for each "site".
    :param init_psi: Where psi starts, as a share of the information's diagonal.
    """

    covariance_follows_mean = True

    def __init__(
        self,
        model: Model,
        init_loc_fn: InitFn = init_to_median,
        *,
        correction: Correction = diagonal_dominance,
        basis: Basis = "whitened",
        psi: Sharing = "coordinate",
        init_psi: float = 0.25,
        create_plates: Callable[..., Any] | None = None,
    ) -> None:
        require_choice(basis=(basis, Basis), psi=(psi, Sharing))
        require_positive(init_psi=init_psi)
        super().__init__(model, init_loc_fn, create_plates=create_plates)
        self.correction, self.init_psi = correction, init_psi
        self.is_whitened, self.shares_psi = basis == "whitened", psi == "site"
        self.data = TrainingData()
        self.information_of: Callable[..., Tensor] = Information()
        self._informed_at: Tensor | None = None
        self._minibatches = 0
        self._live: tuple[Precision, FullGaussian] | None = None
        self._cached: tuple[list[Tensor], Precision, FullGaussian] | None = None

    def _create_params(self, start: Tensor, program: Program) -> None:
        check_dense(self)
        refuse_simulators(self.layout, type(self).__name__)
        density = None
        if not self._is_loaded("information"):
            density = self.data.see(
                whole_program(self, program.args, program.kwargs), self.layout, start, None
            )
        self.start_at(start, self.data.whole(start) or density)
        if density is not None:
            near = FullGaussian(start, self.recall("basis")).scaled(
                0.1 if self.is_whitened else 1e-3
            )
            require_second_derivatives(density, near, type(self).__name__)

    def start_at(self, start: Tensor, density: Density | None) -> None:
        """Create the params and the first basis. With no density, they are about to be loaded."""
        sizes, eye = torch.tensor(self.layout.sizes), torch.eye(len(start)).to(start)
        groups = torch.arange(len(sizes)).repeat_interleave(sizes)
        self._groups = (groups if self.shares_psi else torch.arange(len(start))).to(start.device)
        basis, matrix = eye, eye
        with torch.no_grad():
            if density is not None:
                matrix = self.information_of(density, start, eye).nan_to_num(0.0, 0.0, 0.0)
            if self.is_whitened:
                basis = covariance_factor(absolute(matrix))
            matrix = basis.T @ matrix @ basis
        self._add_param("loc", start)
        psi = self.init_psi * self._by_group(absolute(matrix).diagonal().log()).exp()
        self._add_param("psi", psi, dist.constraints.positive)
        self._add_memory("basis", basis)
        self._add_memory("information", matrix)

    def options(self) -> dict[str, Any] | None:
        basis, psi = (
            "whitened" if self.is_whitened else "raw",
            "site" if self.shares_psi else "coordinate",
        )
        return {"basis": basis, "psi": psi} if self.correction is diagonal_dominance else None

    def centre(self) -> Tensor:
        return self.leaves()["loc"].detach().clone()

    def _by_group(self, values: Tensor) -> Tensor:
        """The mean of the values that share each psi."""
        counts = self._groups.bincount()
        return values.new_zeros(len(counts)).index_add(0, self._groups, values) / counts.clamp(
            min=1
        )

    def _renewed(self, matrix: Tensor, leaves: dict[str, Tensor]) -> Precision:
        """The precision for an information in the remembered basis, in a new basis if need be."""
        basis, psi = self.recall("basis"), leaves["psi"].exp()
        if not self.is_whitened or not matrix.isfinite().all():
            return Precision(basis, matrix, psi)
        with torch.no_grad():
            # Where the information is flat, the basis follows the curvature that psi has learned.
            own = matrix.diagonal().abs()
            added = diagonal_dominance(own[:, None, None], psi[self._groups, None])[:, 0]
            typical = matrix + added.diag()
            if torch.linalg.cholesky_ex(matrix).info:
                values, vectors = torch.linalg.eigh(matrix)
                typical = vectors * values.abs() @ vectors.T + added.diag()
            if (typical - torch.eye(len(own)).to(own)).abs().sum(1).max() < MAX_DRIFT:
                return Precision(basis, matrix, psi)
            change = covariance_factor(typical)
            rescale = self._by_group(torch.where(added > own / 8, -typical.diagonal().log(), 0.0))
        return Precision(basis @ change, change.T @ matrix @ change, psi * rescale.exp())

    def _total(self, precision: Precision) -> Tensor:
        return corrected(precision.information, precision.psi[self._groups], self.correction)

    def _gaussian_of(self, loc: Tensor, precision: Precision) -> FullGaussian:
        factor = covariance_factor(self._total(precision))
        if precision.information.isfinite().all() and not factor.isfinite().all():
            raise ModelError(
                "The information plus the correction is not positive definite. The correction must "
                "make it so for any information and any positive psi, as diagonal_dominance does."
            )
        return FullGaussian(loc, precision.basis @ factor)

    def _is_minibatch(self, density: Density) -> bool:
        return density.plan.is_random or self.data.is_new

    def _on(self, density: Density, is_noisy: bool) -> tuple[Precision, FullGaussian]:
        """The guide on one density, with its graph. A noisy step needs no exact information."""
        leaves = self.leaves()
        may_lag = is_noisy and self.is_whitened and not self._is_minibatch(density)
        known = self.recall("information") if may_lag else None
        matrix = self.information_of(density, leaves["loc"], self.recall("basis"), known)
        precision = self._renewed(matrix, leaves)
        if self._is_minibatch(density):  # Its noise is no reason to rescale psi.
            precision = precision._replace(psi=leaves["psi"].exp())
        return precision, self._gaussian_of(leaves["loc"], precision)

    @torch.no_grad()
    def _commit(self, precision: Precision, is_minibatch: bool) -> None:
        """Remember a training step's basis, and its information or a running average of them."""
        if not precision.information.isfinite().all():
            return
        leaves = self.leaves()
        self._minibatches = self._minibatches + 1 if is_minibatch else 0
        if is_minibatch:
            back = torch.linalg.solve_triangular(precision.basis, self.recall("basis"), upper=False)
            weight = max(MINIBATCH_WEIGHT, 1 / self._minibatches)
            average = self.recall("information").lerp(back.T @ precision.information @ back, weight)
            precision = self._renewed(average, leaves)
        if not torch.equal(precision.psi, leaves["psi"].exp()):
            leaves["psi"].copy_(precision.psi.log())
        self.remember(basis=precision.basis, information=precision.information)
        self._informed_at = None

    @torch.no_grad()
    def _trained(self) -> tuple[Precision, FullGaussian]:
        """The guide at the current mean: on all the training data, if they are at hand."""
        loc = self.centre()
        if self.data.settle(loc):
            self._informed_at = None
        stale = self._informed_at is None or not torch.equal(loc, self._informed_at)
        if stale and not self.data.is_new and (density := self.data.whole(loc)) is not None:
            matrix = self.information_of(density, loc, self.recall("basis"))
            if matrix.isfinite().all():
                self.remember(information=matrix)
            self._informed_at = loc
        return self._remembered()

    @torch.no_grad()
    def _remembered(self) -> tuple[Precision, FullGaussian]:
        """The guide on the remembered information. `Predictive` asks for it once for each draw."""
        leaves = self.leaves()
        state = [*leaves.values(), self.recall("basis"), self.recall("information")]
        if self._cached is None or not all(map(torch.equal, state, self._cached[0])):
            precision = self._renewed(state[-1], leaves)
            q = self._gaussian_of(self.centre(), precision)
            self._cached = [part.detach().clone() for part in state], precision, q
        return self._cached[1:]

    def gaussian(self) -> Gaussian:
        return self._trained()[1]

    @torch.no_grad()
    def move_to(self, gaussian: Gaussian) -> None:
        """Take the mean, and the psi that comes nearest to the covariance."""
        self.leaves()["loc"].copy_(gaussian.loc)
        if self.is_whitened:
            self.remember(basis=gaussian.scale_tril)
        self._informed_at = None
        precision = self._trained()[0]
        self._commit(precision, is_minibatch=False)
        self._informed_at = self.centre()
        wanted = gaussian.solve(precision.basis).square().sum(0)
        self._set_psi(precision, self._by_group(wanted.log()))

    def _log_diagonal(self, precision: Precision) -> Tensor:
        return self._by_group(self._total(precision).diagonal().clamp(min=1e-300).log())

    def _floor(self, precision: Precision) -> Tensor:
        return self._log_diagonal(precision._replace(psi=1e-30 * precision.psi)) + MIN_PSI_SHARE

    def _set_psi(self, precision: Precision, log_diagonal: Tensor) -> None:
        """Find by bisection the psi that gives the precision this diagonal, or the nearest one."""
        wanted, log_psi = log_diagonal.maximum(self._floor(precision)), precision.psi.log()
        for halvings in range(26):
            reached = self._log_diagonal(precision._replace(psi=log_psi.exp()))
            log_psi = log_psi + (wanted - reached).sign() * 32 / 2**halvings
        self.leaves()["psi"].copy_(log_psi)

    def train_on(self, density: Density) -> None:
        self.data.use(density, None)
        self._informed_at = None

    def current(self, density: Density, *, is_noisy: bool) -> Gaussian:
        self.data.use(density, self.centre())
        with torch.enable_grad():
            self._live = _, live = self._on(density, is_noisy)
        return FullGaussian(live.loc.detach().clone(), live.factor.detach())

    def kept(self, estimate: Estimate, density: Density) -> None:
        self._commit(estimate.gaussian.precision, self._is_minibatch(density))  # type: ignore[attr-defined]

    @torch.enable_grad()
    def chart(self, estimate: Estimate, params: list[Tensor]) -> Estimate:
        assert self._live is not None
        (precision, live), self._live, q = self._live, None, estimate.gaussian
        leaves = [*self.leaves().values(), *params]
        loc, psi, *rest = torch.autograd.grad(
            q.first_order(live, estimate.gradient.nan_to_num()), leaves, materialize_grads=True
        )
        tail = torch.cat([q.loc[:0], *(part.flatten() for part in rest)])
        chart = _Chart(q.loc, q.sd, q, Precision(*(part.detach() for part in precision)))
        gradient = torch.cat(
            [self._in_chart(chart, loc, psi), estimate.param_part(estimate.gradient) + tail]
        )
        return replace(estimate, gaussian=chart, gradient=gradient, higher=None, smooth=None)

    @torch.enable_grad()
    def _leverage(self, precision: Precision) -> Tensor:
        """How a step's second part changes with each log psi."""
        log_psi = precision.psi.detach().log().requires_grad_()
        total = self._log_diagonal(precision._replace(psi=log_psi.exp())).sum()
        return -slope(total, log_psi, graph=False) / SQRT2

    def _in_chart(self, chart: _Chart, by_loc: Tensor, by_log_psi: Tensor) -> Tensor:
        precision, leverage = chart.precision, self._leverage(chart.precision)
        by_step = torch.where(leverage != 0, by_log_psi / leverage, 0.0) / self._groups.bincount()
        # The guide cannot be wider than the information allows, so it must not keep asking to be.
        at_floor = self._log_diagonal(precision) < self._floor(precision) + MIN_PSI_SHARE
        by_step = torch.where(at_floor & (by_step > 0), 0.0, by_step)
        return torch.cat([chart.full.pull(by_loc), by_step[self._groups]])

    @torch.no_grad()
    def take(self, estimate: Estimate, step: Tensor) -> None:
        chart: Any = estimate.gaussian
        mean, log_sds = chart.unpack(step)
        self.leaves()["loc"].copy_(chart.full.unwhiten(mean))
        wanted = self._log_diagonal(chart.precision) - SQRT2 * self._by_group(log_sds)
        self._set_psi(chart.precision, wanted)

    def linearised(self, estimate: Estimate) -> Tensor:
        chart: Any = estimate.gaussian
        (mean, log_sds), leaves = chart.unpack(estimate.gradient), self.leaves()
        by_log_psi = (
            self._by_group(log_sds) * self._groups.bincount() * self._leverage(chart.precision)
        )
        return mean @ chart.full.whiten(leaves["loc"]) + by_log_psi @ leaves["psi"]

    def from_gradients(self) -> Estimate:
        precision, q = self._remembered()
        loc, psi = (
            -leaf.grad if leaf.grad is not None else 0 * leaf.detach()
            for leaf in self.leaves().values()
        )
        chart = _Chart(q.loc, q.sd, q, precision)
        return Estimate(chart, 0.0, 0.0, self._in_chart(chart, loc, psi), torch.ones_like(loc))

    @pyro_method
    def live(self, density: Density | None) -> FullGaussian:
        self.announce_params()
        if density is None:
            return FullGaussian(self.leaves()["loc"], self.gaussian().factor)
        precision, live = self._on(density, is_noisy=True)
        if not precision.information.isfinite().all():
            density.explain(self.centre(), "twice differentiated at the guide's mean")
        self._commit(precision, self._is_minibatch(density))
        return live

    def sample_latent(self, *args: Any, **kwargs: Any) -> Tensor:
        density = None
        if is_training_call(self):
            density = self.data.see(
                whole_program(self, args, kwargs), self.layout, self.centre(), self.centre()
            )
        if density is not None and density.plan.subsampled:
            local = any(f.size != f.full_size for f in self._prototype_frames.values())
            density = self.data.whole(self.centre()) if local else self._on_own_minibatch(density)
        q = self.live(density)
        posterior = dist.MultivariateNormal(q.loc, scale_tril=q.factor, validate_args=False)
        return pyro.sample(f"_{self._pyro_name}_latent", posterior, infer={"is_auxiliary": True})

    def _on_own_minibatch(self, density: Density) -> Density:
        """Draw the minibatch here, so that the model is replayed on the same rows."""
        indices = {}
        for frame in self.layout.minibatches:
            plate = self.plates.get(frame.name)
            if not isinstance(plate, pyro.plate):
                plate = pyro.plate(frame.name, frame.full_size, subsample_size=frame.size)
            indices[frame.name] = plate.indices
        return density.with_minibatch(indices)

    def get_posterior(self, *args: Any, **kwargs: Any) -> dist.MultivariateNormal:
        q = self.live(None)
        return dist.MultivariateNormal(q.loc, scale_tril=q.factor, validate_args=False)

    def get_transform(self, *args: Any, **kwargs: Any) -> dist.transforms.Transform:
        q = self.live(None)
        return DenseAffine(q.loc, q.factor)

    @torch.no_grad()
    def curvature(self) -> tuple[Tensor, Tensor]:
        """The information and M, in unconstrained coordinates. Their sum is the precision."""
        precision = self._trained()[0]
        inverse = torch.linalg.solve_triangular(
            precision.basis, torch.eye(self.latent_dim).to(precision.basis), upper=False
        )
        added = self._total(precision) - precision.information
        return inverse.T @ precision.information @ inverse, inverse.T @ added @ inverse

    @torch.no_grad()
    def curvature_by_site(self) -> dict[str, SiteCurvature]:
        """Each site's blocks of the information and of M, and its psi in the correction's basis."""
        (matrix, added), psi = self.curvature(), self._trained()[0].psi[self._groups]
        coordinates = torch.arange(self.latent_dim).split(self.layout.sizes)
        return {
            name: SiteCurvature(matrix[own][:, own], added[own][:, own], psi[own])
            for name, own in zip(self.layout.sites, coordinates)
        }

    def __getstate__(self) -> dict[str, Any]:
        if self.memory:
            self._trained()
        return {**super().__getstate__(), "_live": None, "_cached": None}
