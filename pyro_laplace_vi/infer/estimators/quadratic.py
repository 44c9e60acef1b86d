"""A quadratic fitted to earlier evaluations of the log joint, as a control variate."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ... import budget
from ...gaussian.families import FullGaussian, Gaussian

# A mean-field guide's quadratic has cross terms up to this dimension.
MAX_CROSS_DIM = 100
POINTS_PER_COEFFICIENT = 12
# Without this weight on far points, Newton takes a quarter more runs on the sine problems, and more
# on Darcy.
FAR_WEIGHT = 0.003
MAX_GRAM_SIZE = 1024
RIDGES = torch.logspace(-12, 2, 15, dtype=torch.float64)


class Quadratic(NamedTuple):
    """constant + coefficients . scores(z). Scores are orthonormal with mean zero, so the constant
    is its expectation, and the coefficients are the gradient of that."""

    basis: Gaussian
    constant: Tensor
    coefficients: Tensor

    def __call__(self, z: Tensor) -> Tensor:
        mean, square = self.basis.unpack(self.coefficients)
        if square.dim() == 1:
            return self.constant + self.basis.scores(z) @ self.coefficients
        return self.constant + z @ mean + (((z @ square) * z).sum(-1) - square.trace()) / 2**0.5


def basis_for(q: Gaussian) -> Gaussian:
    return FullGaussian(q.loc, q.scale_tril) if q.dim <= MAX_CROSS_DIM else q


class Evaluations:
    """The latest points at which the log joint was evaluated, and the Gaussians that drew them."""

    def __init__(self) -> None:
        self.sources: list[tuple[Gaussian, int]] = []
        self.x = self.values = torch.empty(0)
        self.log_supply = torch.empty(0)
        """At each point, the log of the summed densities of all draws."""

    def add(self, q: Gaussian, x: Tensor, values: Tensor) -> None:
        valid, size = values.isfinite(), basis_for(q).size
        room = min(max(POINTS_PER_COEFFICIENT * size, 2 * len(x), 256), budget.MEMORY // (4 * size))
        room = max(room if size <= MAX_GRAM_SIZE else min(room, MAX_GRAM_SIZE), 1)
        self.sources = [*self.sources, (q, len(x))][-math.ceil(room / len(x)) :]
        x, values = x[valid], values[valid]
        supply = torch.stack([_log_supply(*source, x) for source in self.sources]).logsumexp(0)
        if len(self.x):
            earlier = self.log_supply.logaddexp(_log_supply(*self.sources[-1], self.x))
            x, values = torch.cat([self.x, x]), torch.cat([self.values, values])
            supply = torch.cat([earlier, supply])
        self.x, self.values, self.log_supply = x[-room:], values[-room:], supply[-room:]

    def quadratic(self, q: Gaussian, *, less_log_q: bool) -> Quadratic:
        """The fit near `q` to the log joint, or to its excess over log q. With no points, zero."""
        basis = basis_for(q)
        if len(self.x) < 2:
            return Quadratic(basis, q.loc.new_zeros(()), q.loc.new_zeros(basis.size))
        z = q.whiten(self.x)
        log_q = q.log_density(z)
        signal = self.values - log_q if less_log_q else self.values
        # Importance weights aim the fit at q. After a long step few points have any, so all get a
        # little, which falls as a quadratic's error grows: with the cube of the distance.
        importance = (log_q + math.log(self.sources[-1][1]) - self.log_supply).clamp(max=0).exp()
        distances = z.square().mean(-1)
        weights = (
            importance + FAR_WEIGHT * (distances / distances.min().clamp(min=2)).clamp(min=1) ** -3
        )
        scores, share = basis.scores(z), weights / weights.sum()
        centre, level = share @ scores, share @ signal
        root = weights.sqrt()
        coefficients = _ridge((scores - centre) * root[:, None], (signal - level) * root)
        return Quadratic(basis, level - centre @ coefficients, coefficients)


def _log_supply(q: Gaussian, count: int, x: Tensor) -> Tensor:
    return q.log_density(q.whiten(x)) + math.log(count)


def _ridge(design: Tensor, signal: Tensor) -> Tensor:
    """Ridge regression, with the penalty that leave-one-out error picks."""
    tall = len(design) > design.shape[1]
    values, vectors = torch.linalg.eigh(design.T @ design if tall else design @ design.T)
    kept = values > 1e-14 * values[-1]
    if not kept.any():
        return design.new_zeros(design.shape[1])
    values, vectors = values[kept], vectors[:, kept]
    left = design @ vectors / values.sqrt() if tall else vectors
    projected = signal @ left
    penalties = RIDGES.to(values)[:, None] * values[-1]
    shares = values / (values + penalties)
    leverage = shares @ left.square().T + 1 / len(design)  # The constant was fitted too.
    errors = (signal - (shares * projected) @ left.T) / (1 - leverage).abs().clamp(min=1e-6)
    best = errors.square().sum(1).argmin()
    return design.T @ (left @ (projected / (values + penalties[best])))
