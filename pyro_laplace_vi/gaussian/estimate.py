"""What one batch of draws says about the ELBO."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .corrections import positive
from .curvature import MAX_DENSE_SIZE, Curvature
from .families import Gaussian, identity_like, map_spectrum, product
from .svec import SQRT2

# Whitened curvature is 1 at the optimum. Below this it is taken for noise or for a flat spot.
MIN_CURVATURE = 1e-3
# Noise moves no eigenvalue by more than this many times its likely error.
NOISE_EDGE = 4.0


@dataclass(frozen=True, eq=False)
class Estimate:
    """The ELBO at `gaussian` and its derivatives, in that Gaussian's local coordinates.

    If the model has params of its own, each gradient and step ends with an entry for each of
    them, in units of `param_scale`.
    """

    gaussian: Gaussian
    elbo: float
    elbo_se: float
    gradient: Tensor
    precision: Tensor
    """Minus the expected whitened Hessian of the log joint: a matrix, or just its diagonal."""
    precision_noise: float = 0.0
    """The likely error in an eigenvalue of `precision`."""
    higher: Callable[[], Tensor] | None = None
    """Computes the rest of the Hessian."""
    noise: float = 0.0
    """The likely error in an eigenvalue of the whole Hessian."""
    smooth: Callable[[], tuple[Tensor, Tensor]] | None = None
    """Computes the gradient and precision of a quadratic fitted to this and earlier batches."""
    param_scale: Tensor | None = None
    draws: int | None = None
    """Names the draws if they are fixed: estimates that share it have no noise between them."""

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.elbo + float(self.gradient.sum()))

    def curvature(self) -> Curvature:
        if self.higher is None or self.gaussian.size > MAX_DENSE_SIZE:
            return Curvature(self.precision, None, self.precision_noise)
        return Curvature(self.precision, self.higher(), self.noise)

    def denoised(self) -> Estimate:
        """Shrunk toward the fitted quadratic, until the noise is below the optimum's curvature.

        The quadratic has seen many more draws than this batch. The shrinkage, and with it any
        bias, vanishes as the batch grows. Without one, only the higher derivatives shrink.
        """
        trust, higher = 1 / math.hypot(1, self.noise), self.higher
        shrunk = higher and (lambda: trust**2 * higher())
        if self.smooth is None:
            # Dividing by eigenvalues that share the gradient's noise would bias the guide wide.
            noise = min(self.noise, max(trust**2 * self.noise, NOISE_EDGE * self.precision_noise))
            return replace(self, higher=shrunk, noise=noise)
        gradient, precision = self.smooth()
        return replace(
            self,
            gradient=torch.cat([gradient, self.param_part(self.gradient)]).lerp(
                self.gradient, trust
            ),
            precision=precision.lerp(self.precision, trust),
            precision_noise=trust * self.precision_noise,
            higher=shrunk,
            noise=trust * max(self.precision_noise, trust * self.noise),
            smooth=None,
        )

    def param_part(self, step: Tensor) -> Tensor:
        return step[self.gaussian.size :]

    def shift(self, step: Tensor) -> float:
        """The largest whitened move of a mean or a param."""
        return float(torch.cat([step[: self.gaussian.dim], self.param_part(step)]).abs().max())

    def step_size(self, step: Tensor) -> float:
        return max(self.gaussian.step_size(step), self.shift(step))


class Preconditioner:
    """A linear map from gradients to steps that lands on a Gaussian density in one step."""

    def __init__(self, estimate: Estimate) -> None:
        self.gaussian = estimate.gaussian
        floor = min(max(estimate.precision_noise, MIN_CURVATURE), 1.0)
        self.covariance = map_spectrum(estimate.precision, lambda p: 1 / positive(p, floor))
        slope = self.gaussian.unpack(estimate.gradient)[1]
        implied = identity_like(slope) - SQRT2 * slope
        self.weight = map_spectrum(implied, lambda p: _root_secant(positive(p, floor)))

    def __call__(self, gradient: Tensor) -> Tensor:
        mean, square = self.gaussian.unpack(gradient)
        square = product(product(self.weight, square), self.weight)
        step = self.gaussian.pack(product(mean, self.covariance), square)
        return torch.cat([step, gradient[len(step) :]])


def _root_secant(precision: Tensor) -> Tensor:
    # The gradient by a log variance is 1 - p, and the step to the optimum is -log p.
    excess = precision - 1
    return torch.where(excess == 0, 1.0, excess.log1p() / excess).sqrt()
