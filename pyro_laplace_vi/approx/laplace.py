"""The Laplace family: a Gaussian whose precision is the observed information plus a correction.

A step is that of a diagonal Gaussian: the whitened mean, and the log variance that each psi sets.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, NamedTuple, Protocol, Self

import torch
from torch import Tensor

from ..errors import ModelError
from ..gaussian.corrections import (
    Correction,
    absolute,
    corrected,
    covariance_factor,
    diagonal_dominance,
    positive_definite,
)
from ..gaussian.derivatives import slope
from ..gaussian.estimate import Estimate
from ..gaussian.families import DiagonalGaussian, FullGaussian, Gaussian, identity_like
from ..gaussian.svec import SQRT2
from ..model.density import Density
from .family import EstimateAt

# The basis is renewed once a row of the whitened information is this far from the identity's.
MAX_DRIFT = 0.25
# Our optimisers leave at least this share of the precision to psi, so that it can grow again.
MIN_PSI_SHARE = 1e-4
# The weight of each minibatch in the running average of the information.
MINIBATCH_WEIGHT = 0.02


class InformationOf(Protocol):
    def __call__(
        self, density: Density, x: Tensor, basis: Tensor, known: Tensor | None = None
    ) -> Tensor:
        """Minus the Hessian in a basis of columns. It may lean on one `known` from near by."""


class Precision(NamedTuple):
    """The member's precision is basis^-T (information + M(information, psi)) basis^-1."""

    basis: Tensor
    information: Tensor
    psi: Tensor


@dataclass(frozen=True, eq=False)
class LaplaceForm:
    """What all members share: how the information is found, and how it is corrected."""

    information_of: InformationOf
    correction: Correction
    is_whitened: bool
    groups: Tensor
    """For each coordinate, which psi it has."""

    def first_member(self, loc: Tensor, density: Density | None, psi_share: float) -> Laplace:
        """With no density, the information is the identity."""
        basis = matrix = torch.eye(len(loc)).to(loc)
        with torch.no_grad():
            if density is not None:
                matrix = self.information_of(density, loc, basis).nan_to_num(0.0, 0.0, 0.0)
            if self.is_whitened:
                basis = covariance_factor(absolute(matrix))
            matrix = basis.T @ matrix @ basis
        psi = psi_share * self.by_group(absolute(matrix).diagonal().log()).exp()
        return Laplace(self, loc, Precision(basis, matrix, psi))

    def by_group(self, values: Tensor) -> Tensor:
        """The mean of the values that share each psi."""
        counts = self.groups.bincount().clamp(min=1)
        return values.new_zeros(len(counts)).index_add(0, self.groups, values) / counts

    def total(self, precision: Precision) -> Tensor:
        return corrected(precision.information, precision.psi[self.groups], self.correction)

    def gaussian_of(self, loc: Tensor, precision: Precision) -> FullGaussian:
        factor = covariance_factor(self.total(precision))
        if precision.information.isfinite().all() and not factor.isfinite().all():
            raise ModelError(
                "The information plus the correction is not positive definite. The correction must "
                "make it so for any information and any positive psi, as diagonal_dominance does."
            )
        return FullGaussian(loc, precision.basis @ factor)

    def rebased(self, precision: Precision, max_drift: float = 2 * MAX_DRIFT) -> Precision:
        """The same precision, in a new basis if its own no longer whitens it."""
        basis, matrix, psi = precision
        if not self.is_whitened or not matrix.isfinite().all():
            return precision
        with torch.no_grad():
            # Where the information is flat, the basis follows the curvature that psi has learned.
            own = matrix.diagonal().abs()
            added = diagonal_dominance(own[:, None, None], psi[self.groups, None])[:, 0]
            typical = positive_definite(matrix, 0.0) + added.diag()
            if (typical - identity_like(typical)).abs().sum(1).max() < max_drift:
                return precision
            change = covariance_factor(typical)
            rescale = self.by_group(torch.where(added > own / 8, -typical.diagonal().log(), 0.0))
        return Precision(basis @ change, change.T @ matrix @ change, psi * rescale.exp())

    def log_diagonal(self, precision: Precision) -> Tensor:
        return self.by_group(self.total(precision).diagonal().clamp(min=1e-300).log())

    def least_log_diagonal(self, precision: Precision) -> Tensor:
        return self.log_diagonal(precision._replace(psi=1e-30 * precision.psi)) + MIN_PSI_SHARE

    @torch.no_grad()
    def psi_for(self, precision: Precision, log_diagonal: Tensor) -> Tensor:
        """Find by bisection the psi that gives the precision this diagonal, or the nearest one."""
        wanted = log_diagonal.maximum(self.least_log_diagonal(precision))
        log_psi = precision.psi.log()
        for halvings in range(26):
            reached = self.log_diagonal(precision._replace(psi=log_psi.exp()))
            log_psi = log_psi + (wanted - reached).sign() * 32 / 2**halvings
        return log_psi.exp()


@dataclass(frozen=True, eq=False)
class Laplace:
    form: LaplaceForm
    loc: Tensor
    precision: Precision
    """Its information is the last one measured, or a running average over minibatches."""
    num_minibatches: int = 0
    data_vary: bool = False
    """Whether each step is given other data, which are then minibatches too."""
    measured: tuple[Precision, FullGaussian] | None = None
    """The member on the rows of its latest estimate, from which the next step starts."""

    covariance_follows_mean: ClassVar[bool] = True

    @cached_property
    def current(self) -> tuple[Precision, FullGaussian]:
        if self.measured is not None:
            return self.measured
        precision = self.form.rebased(self.precision)
        return precision, self.form.gaussian_of(self.loc, precision)

    @property
    def gaussian(self) -> FullGaussian:
        return self.current[1]

    @torch.enable_grad()
    def traced(
        self, density: Density, loc: Tensor, log_psi: Tensor, *, is_noisy: bool
    ) -> tuple[Self, FullGaussian]:
        """The member after measuring the information, and its Gaussian with a graph.

        `loc` and `log_psi` are the member's own, as tensors that require gradients.
        """
        form, (basis, known, _) = self.form, self.precision
        is_minibatch = density.plan.is_random or self.data_vary
        may_lag = is_noisy and form.is_whitened and not is_minibatch
        matrix = form.information_of(density, loc, basis, known if may_lag else None)
        # The ELBO jumps where the basis is renewed, which can block a line search. So a member
        # that has stayed in place is renewed sooner than the trials around it.
        max_drift = MAX_DRIFT if self.measured else 2 * MAX_DRIFT
        precision = form.rebased(Precision(basis, matrix, log_psi.exp()), max_drift)
        if is_minibatch:  # Its noise is no reason to rescale psi.
            precision = precision._replace(psi=log_psi.exp())
        live = form.gaussian_of(loc, precision)
        precision = Precision(*(part.detach() for part in precision))
        measured = precision, FullGaussian(self.loc, live.factor.detach())
        return replace(self._remembering(precision, is_minibatch), measured=measured), live

    def _remembering(self, precision: Precision, is_minibatch: bool) -> Self:
        if not precision.information.isfinite().all():
            return self
        if not is_minibatch:
            return replace(self, precision=precision, num_minibatches=0)
        (basis, known, psi), count = self.precision, self.num_minibatches + 1
        back = torch.linalg.solve_triangular(precision.basis, basis, upper=False)
        weight = max(MINIBATCH_WEIGHT, 1 / count)
        average = known.lerp(back.T @ precision.information @ back, weight)
        precision = self.form.rebased(Precision(basis, average, psi))
        return replace(self, precision=precision, num_minibatches=count)

    @torch.enable_grad()
    def estimate(
        self, density: Density, estimate_at: EstimateAt, *, is_noisy: bool
    ) -> tuple[Self, Estimate]:
        leaves = [self.loc.clone().requires_grad_(), self.precision.psi.log().requires_grad_()]
        member, live = self.traced(density, *leaves, is_noisy=is_noisy)
        estimate = estimate_at(q := member.gaussian)
        by_loc, by_log_psi, *by_params = torch.autograd.grad(
            q.first_order(live, estimate.gradient.nan_to_num()),
            [*leaves, *density.params.values()],
            materialize_grads=True,
        )
        through_information = torch.cat([q.loc[:0], *(part.flatten() for part in by_params)])
        total = estimate.param_part(estimate.gradient) + through_information
        return member, replace(
            estimate,
            gaussian=DiagonalGaussian(q.loc, q.sd),
            gradient=torch.cat([member.step_gradient(by_loc, by_log_psi), total]),
            higher=None,
            smooth=None,
        )

    def step_gradient(self, by_loc: Tensor, by_log_psi: Tensor) -> Tensor:
        """A gradient by the mean and by log psi, in the coordinates of a step."""
        form, (precision, q), leverage = self.form, self.current, self._leverage()
        by_step = torch.where(leverage != 0, by_log_psi / leverage, 0.0) / form.groups.bincount()
        # It cannot be wider than the information allows, so it must not keep asking to be.
        at_floor = form.log_diagonal(precision) < form.least_log_diagonal(precision) + MIN_PSI_SHARE
        by_step = torch.where(at_floor & (by_step > 0), 0.0, by_step)
        return torch.cat([q.pull(by_loc), by_step[form.groups]])

    def first_order(self, loc: Tensor, log_psi: Tensor, gradient: Tensor) -> Tensor:
        """A scalar whose gradients by `loc` and `log_psi` are the inverse of `step_gradient`."""
        mean, log_sds = self._parts(gradient)
        by_log_psi = self.form.by_group(log_sds) * self.form.groups.bincount() * self._leverage()
        return mean @ self.gaussian.whiten(loc) + by_log_psi @ log_psi

    @torch.enable_grad()
    def _leverage(self) -> Tensor:
        """How a step's second part changes with each log psi."""
        precision = self.current[0]
        log_psi = precision.psi.log().requires_grad_()
        total = self.form.log_diagonal(precision._replace(psi=log_psi.exp())).sum()
        return -slope(total, log_psi, graph=False) / SQRT2

    def _parts(self, step: Tensor) -> Sequence[Tensor]:
        return step[: 2 * len(self.loc)].chunk(2)

    def retract(self, step: Tensor) -> Self:
        form, (precision, q), (mean, log_sds) = self.form, self.current, self._parts(step)
        psi = form.psi_for(precision, form.log_diagonal(precision) - SQRT2 * form.by_group(log_sds))
        precision = (self.precision if self.measured else precision)._replace(psi=psi)
        return replace(self, loc=q.unwhiten(mean), precision=precision, measured=None)

    def nearest(self, gaussian: Gaussian, density: Density) -> Self:
        form, precision = self.form, self.precision
        if form.is_whitened:
            precision = precision._replace(basis=gaussian.scale_tril)
        moved = replace(self, loc=gaussian.loc, precision=precision).completed(density)
        precision = moved.current[0]
        wanted = form.by_group(gaussian.solve(precision.basis).square().sum(0).log())
        return replace(moved, precision=precision._replace(psi=form.psi_for(precision, wanted)))

    @torch.no_grad()
    def completed(self, density: Density) -> Self:
        precision = self.precision
        if not self.data_vary:
            matrix = self.form.information_of(density, self.loc, precision.basis)
            if matrix.isfinite().all():
                precision = precision._replace(information=matrix)
        return replace(self, precision=precision, measured=None)
