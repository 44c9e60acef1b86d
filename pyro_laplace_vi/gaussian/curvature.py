"""The ELBO's Hessian in local coordinates, and Newton's step.

Let f be the log joint in whitened coordinates. In (mean, svec(covariance)), the Hessian of E[f] is
-P in the mean block, where P = -E[f''], plus third and fourth derivatives of f in the others. Those
vanish on a Gaussian density, and are the only part that needs a matrix the size of a step squared.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .corrections import positive
from .families import Gaussian, diagonal, identity_like, map_spectrum, product
from .svec import SQRT2

# With longer steps than this, third and fourth derivatives are left out.
MAX_DENSE_SIZE = 600


class Curvature(NamedTuple):
    """The Hessian of the expected log joint, in the whitened coordinates of some Gaussian."""

    precision: Tensor
    higher: Tensor | None
    """Everything but the mean block."""
    noise: float
    """The likely error in an eigenvalue."""

    def transported(self, old: Gaussian, new: Gaussian) -> Curvature:
        """The same ordinary Hessian, whitened by `new` instead of by `old`."""
        change = old.solve(new.factor)
        if self.precision.dim() == 2 and change.dim() == 1:
            precision = self.precision * change * change[:, None]
        else:
            precision = product(product(change.t(), self.precision), change)
        higher = None
        if self.higher is not None:
            means, squares = new.unpack(_basis(new))
            moved = squares * change**2 if change.dim() == 1 else change @ squares @ change.T
            steps = new.pack(product(means, change.t()), moved)
            higher = steps @ self.higher @ steps.T
        return Curvature(precision, higher, self.noise * float(change.square().sum()) / new.dim)

    def blended(self, other: Curvature, weight: float) -> Curvature:
        """`weight` of this and the rest of `other`."""
        if self.precision.shape != other.precision.shape:
            return other
        higher = other.higher
        if self.higher is not None and higher is not None:
            higher = higher.lerp(self.higher, weight)
        noise = math.hypot(weight * self.noise, (1 - weight) * other.noise)
        return Curvature(other.precision.lerp(self.precision, weight), higher, noise)


def higher_from_values(q: Gaussian, z: Tensor, weights: Tensor) -> Tensor:
    """The sum of weights * (s s^T + the Hessian of log q), less its mean block."""
    scores = q.scores(z)
    hessian = scores.T * weights @ scores
    means, squares = q.unpack(_basis(q))
    first, second = weights @ z, q.cross_moment(z * weights[:, None], z) * len(z)
    cross = -SQRT2 * q.pack_outer(means[: q.dim], first.expand(q.dim, -1))
    hessian[: q.dim, q.dim :] += cross
    hessian[q.dim :, : q.dim] += cross.T
    hessian += _jordan(q, weights.sum() * identity_like(second) - 2 * second, squares)
    hessian[: q.dim, : q.dim] = 0
    return hessian


def higher_from_gradients(q: Gaussian, z: Tensor, residuals: Tensor) -> Tensor:
    """The same by Stein's lemma, from whitened gradients less their linear fit."""
    slopes = torch.cat([residuals, q.pack_outer(residuals, z) / SQRT2], -1)
    hessian = slopes.T @ q.scores(z) / len(z)
    hessian = (hessian + hessian.T) / 2
    hessian[: q.dim, : q.dim] = 0
    return hessian


def local_hessian(q: Gaussian, gradient: Tensor, curvature: Curvature) -> Tensor:
    """The ELBO's Hessian at the origin of the exponential coordinates, as a matrix."""
    hessian = -_jordan(q, _stiffness(q, gradient), q.unpack(_basis(q))[1])
    precision = curvature.precision
    hessian[: q.dim, : q.dim] = -(precision.diag() if precision.dim() == 1 else precision)
    return hessian if curvature.higher is None else hessian + curvature.higher


def newton_step(
    q: Gaussian, gradient: Tensor, curvature: Curvature, floor: float, *, full: bool = True
) -> Tensor:
    """Solve with minus the Hessian, or its diagonal, made positive by abs and `floor`."""

    def invert(eigenvalues: Tensor) -> Tensor:
        return 1 / positive(eigenvalues, floor)

    if curvature.higher is not None:
        hessian = local_hessian(q, gradient, curvature)
        return product(
            gradient[: q.size], map_spectrum(hessian if full else hessian.diag(), invert)
        )
    mean, square = q.unpack(gradient)
    precision, stiffness = curvature.precision, _stiffness(q, gradient)
    mean = product(mean, map_spectrum(precision if full else diagonal(precision), invert))
    if square.dim() == 1:
        return q.pack(mean, square * invert(stiffness))
    # The covariance block is A -> (S A + A S) / 2, which S's eigenvectors make diagonal.
    values, basis = torch.linalg.eigh(stiffness if full else stiffness.diag().diag())
    scaled = basis.T @ square @ basis * invert((values + values[:, None]) / 2)
    return q.pack(mean, basis @ scaled @ basis.T)


def _stiffness(q: Gaussian, gradient: Tensor) -> Tensor:
    # The entropy's Hessian is -tr(A^2), and the pullback through the exponential is
    # sqrt(2) tr(G A^2) for the covariance gradient G. Together they are -tr(stiffness A^2).
    square = q.unpack(gradient)[1]
    return identity_like(square) - SQRT2 * square


def _basis(q: Gaussian) -> Tensor:
    return torch.eye(q.size, dtype=q.loc.dtype, device=q.loc.device)


def _jordan(q: Gaussian, square: Tensor, basis: Tensor) -> Tensor:
    """The matrix of the form tr(square A^2) over steps, given the squares of the unit steps."""
    images = product(basis, square)
    images = images if square.dim() == 1 else (images + images.mT) / 2
    return q.pack(images.new_zeros(q.size, q.dim), images)
