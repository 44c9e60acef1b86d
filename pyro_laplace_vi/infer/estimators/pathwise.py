"""The ELBO from gradients of the log joint."""

import math
from typing import Any

import torch
from torch import Tensor

from ...gaussian.curvature import higher_from_gradients
from ...gaussian.draws import antithetic, quadrature
from ...gaussian.estimate import Estimate
from ...gaussian.families import Gaussian, identity_like, product
from ...gaussian.svec import SQRT2
from ...model.density import Density
from ...seeding import new_seed
from .base import Estimator, fill_invalid, standard_error

# Gradients cannot see an edge, so only this share of the draws may lie beyond one.
MAX_INVALID_SHARE = 0.05


class PathwiseEstimator(Estimator):
    """The reparameterised estimator. `PathwiseELBO` describes its options."""

    def __init__(self, num_particles: int = 32, *, resample: bool = True, **options: Any) -> None:
        super().__init__(num_particles, **options)
        self.resample = resample
        self._fixed: tuple[int, Tensor, Tensor] | None = None

    def redraw(self, num_particles: int) -> None:
        super().redraw(num_particles)
        self._fixed = None

    def is_current(self, estimate: Estimate) -> bool:
        return self.resample or (self._fixed is not None and estimate.draws == self._fixed[0])

    def estimate(self, gaussian: Gaussian, density: Density, *, learn: bool = True) -> Estimate:
        name, z, weights = self._draws(gaussian)
        values, gradients, param_gradient = density.evaluate(gaussian.unwhiten(z), weights)
        valid = values.isfinite()
        # The guide's own slope is -z. Subtracting it leaves no noise where the guide is exact.
        excess = (gaussian.pull(gradients) + z) * (weights * valid)[:, None]
        moment = gaussian.cross_moment(excess, z)
        # Packing reads the lower triangle, which is the exact derivative by a Cholesky factor.
        gradient = gaussian.pack(excess.mean(0), moment / SQRT2)
        if moment.dim() == 1 and len(z) >= 2 * gaussian.dim:
            moment = excess.T @ z / len(z)
        log_ratios = fill_invalid(values - gaussian.log_density(z), MAX_INVALID_SHARE, weights)
        elbo = (weights * log_ratios).mean()
        pairs = (weights * (log_ratios - elbo)).view(2, -1).mean(0)
        # A Hessian is symmetric, so whatever is not shows the noise.
        noise = float((moment - moment.t()).norm()) / math.sqrt(gaussian.dim)

        residuals = excess - weights[:, None] * (excess.mean(0) + product(z, moment.t()))
        spread = float(residuals.square().mean()) * gaussian.size * gaussian.dim / len(z)
        return Estimate(
            gaussian,
            elbo=float(elbo),
            elbo_se=standard_error(pairs),
            gradient=torch.cat([gradient, param_gradient / len(z)]),
            precision=identity_like(moment) - (moment + moment.t()) / 2,
            precision_noise=noise,
            higher=lambda: higher_from_gradients(gaussian, z, residuals),
            noise=max(noise, math.sqrt(spread)),
            draws=None if density.plan.is_random else name,
        )

    def _draws(self, gaussian: Gaussian) -> tuple[int | None, Tensor, Tensor]:
        if self.resample:
            z = antithetic(self.num_particles, gaussian.loc)
            return None, z, z.new_ones(len(z))
        if self._fixed is None or self._fixed[1].shape[-1] != gaussian.dim:
            self._fixed = new_seed(), *quadrature(self.num_particles, gaussian.loc)
        return self._fixed
