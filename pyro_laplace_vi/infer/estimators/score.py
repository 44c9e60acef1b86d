"""The ELBO from values of the log joint alone."""

from dataclasses import replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ...errors import require_choice
from ...gaussian.curvature import higher_from_values
from ...gaussian.estimate import Estimate
from ...gaussian.families import Gaussian, identity_like
from ...gaussian.svec import SQRT2
from ...model.density import Density
from .base import Estimator, fill_invalid, standard_error
from .baselines import Baseline, Sampling, centred, grouped_draws
from .quadratic import Evaluations, Quadratic, basis_for

Entropy = Literal["joint", "analytic"]


class Batch(NamedTuple):
    """Draws, and what is left of their log joint once the control variate is subtracted."""

    z: Tensor
    groups: Tensor
    signal: Tensor
    """For the ELBO and its gradient."""
    curvature_signal: Tensor


class Sums(NamedTuple):
    """Monte Carlo estimates of what the control variate leaves."""

    mean: float
    standard_error: float
    gradient: Tensor
    z: Tensor
    curvature_weights: Tensor
    """Each draw's weight in the sum that is the Hessian."""


class ScoreEstimator(Estimator):
    """The score-function estimator. `ScoreELBO` describes its options."""

    def __init__(
        self,
        num_particles: int = 16,
        *,
        entropy: Entropy = "joint",
        baseline: Baseline = "loo",
        sampling: Sampling = "monte_carlo",
        control_variate: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(num_particles, **options)
        require_choice(entropy=(entropy, Entropy), baseline=(baseline, Baseline))
        require_choice(sampling=(sampling, Sampling))
        self.entropy, self.baseline, self.sampling = entropy, baseline, sampling
        self.control_variate = control_variate
        self.evaluations = Evaluations()
        self.last_batch: tuple[Tensor, Tensor] | None = None

    def restart(self) -> None:
        self.evaluations = Evaluations()

    def estimate(self, gaussian: Gaussian, density: Density, *, learn: bool = True) -> Estimate:
        z, groups = grouped_draws(self.num_particles, gaussian.loc, self.sampling)
        quadratic = self._quadratic(gaussian)
        values, param_gradient, sums = self._measure(gaussian, density, quadratic, z, groups, learn)
        if learn:
            self.last_batch = gaussian.unwhiten(z), values
            if self.control_variate:
                self.evaluations.add(gaussian, *self.last_batch)
        estimate = self._assemble(gaussian, quadratic, sums, param_gradient)
        # After a long step the quadratic extrapolates, and the plain mean is the better ELBO.
        log_ratios = values - gaussian.log_density(z)
        if (error := standard_error(log_ratios)) < estimate.elbo_se / 2:
            return replace(estimate, elbo=float(log_ratios.mean()), elbo_se=error)
        return estimate

    def _quadratic(self, q: Gaussian) -> Quadratic:
        return self.evaluations.quadratic(q, less_log_q=self.entropy == "joint")

    def _measure(
        self,
        q: Gaussian,
        density: Density,
        quadratic: Quadratic,
        z: Tensor,
        groups: Tensor,
        learn: bool,
    ) -> tuple[Tensor, Tensor, Sums]:
        """The log joint at the draws, its gradient by the model's params, and the sums."""
        values, param_gradient = density.values_and_param_gradient(q.unwhiten(z))
        return values, param_gradient, self._sums(q, self._batch(q, quadratic, z, groups, values))

    def _batch(
        self, q: Gaussian, quadratic: Quadratic, z: Tensor, groups: Tensor, values: Tensor
    ) -> Batch:
        log_q = q.log_density(z) if self.entropy == "joint" else 0.0
        signal = fill_invalid(values - log_q - quadratic(z), max_share=0.5)
        # The plain Hessian estimator sees the log joint alone, whatever the entropy strategy.
        return Batch(z, groups, signal, signal if self.control_variate else signal + log_q)

    def _weights(self, batch: Batch, signal: Tensor) -> Tensor:
        return centred(signal, batch.groups, self.baseline, score_lengths(batch.z)) / len(signal)

    def _sums(self, q: Gaussian, batch: Batch) -> Sums:
        return Sums(
            float(batch.signal.mean()),
            standard_error(batch.signal),
            q.score_sum(batch.z, self._weights(batch, batch.signal)),
            batch.z,
            self._weights(batch, batch.curvature_signal),
        )

    def _assemble(
        self, q: Gaussian, quadratic: Quadratic, sums: Sums, param_gradient: Tensor
    ) -> Estimate:
        basis, z, weights = basis_for(q), sums.z, sums.curvature_weights
        elbo, gradient, precision = self._closed_form(q, quadratic)
        # The cross terms of a mean-field score are not in its step, and add no noise to it.
        lengths = score_lengths(z) if q.size > 2 * q.dim else (z**4 + 1).sum(-1) / 2

        def smooth() -> tuple[Tensor, Tensor]:
            return self._closed_form(q, self._quadratic(q))[1:]

        return Estimate(
            q,
            elbo + sums.mean,
            sums.standard_error,
            torch.cat([gradient + sums.gradient, param_gradient]),
            precision - SQRT2 * basis.unpack(basis.score_sum(z, weights))[1],
            precision_noise=_spectral_noise(weights, z.square().sum(-1)),
            higher=lambda: higher_from_values(q, z, weights),
            noise=_spectral_noise(weights, lengths),
            smooth=smooth if self.control_variate else None,
        )

    def _closed_form(self, q: Gaussian, quadratic: Quadratic) -> tuple[float, Tensor, Tensor]:
        """The control variate's and the entropy's share of the ELBO, gradient and precision."""
        mean, square = quadratic.basis.unpack(quadratic.coefficients)
        ones, elbo, precision = identity_like(square), float(quadratic.constant), -SQRT2 * square
        if self.entropy == "analytic":
            square, elbo = square + ones / SQRT2, elbo + float(q.entropy)
        elif self.control_variate:
            precision = precision + ones
        return elbo, q.pack(mean, q.restrict(square)), precision


def score_lengths(z: Tensor) -> Tensor:
    """The squared length of each draw's full score."""
    return (z.square().sum(-1).square() + z.shape[-1]) / 2


def _spectral_noise(weights: Tensor, lengths: Tensor) -> float:
    """The typical largest eigenvalue of a sum of weights * v v^T, if the weights are noise."""
    return float((weights * lengths).abs().max().maximum(2 * (weights**2 @ lengths).sqrt()))
