"""The metric of Hamiltonian Monte Carlo, from draws and their gradients.

Its inverse is the geometric mean of the draws' covariance and the inverse of the gradients'. That
is exact for a Gaussian posterior whatever the draws follow, so the chains need not have converged.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from ..gaussian.families import map_spectrum

# Past this, each leapfrog step would spend more on the metric than on most models.
MAX_RANK = 256
# It keeps both covariances invertible, and is far below any variance after scaling.
RIDGE = 1e-9


@dataclass(frozen=True, eq=False)
class Metric:
    """After each coordinate is divided by its scale, the variances along orthonormal columns."""

    scales: Tensor
    basis: Tensor
    variances: Tensor

    def velocity(self, momentum: Tensor) -> Tensor:
        if self._inverse is not None:
            return momentum @ self._inverse
        return self._power(momentum * self.scales, 1.0) * self.scales

    @cached_property
    def _inverse(self) -> Tensor | None:
        """The whole matrix, if one product with it costs less than two with the basis."""
        if 2 * self.basis.shape[1] <= len(self.scales):
            return None
        return self._power(self.scales.diag(), 1.0) * self.scales

    def squared_length(self, momentum: Tensor) -> Tensor:
        return (momentum * self.velocity(momentum)).sum(-1)

    def draw_momentum(self, count: int) -> Tensor:
        return self._power(torch.randn_like(self.scales.expand(count, -1)), -0.5) / self.scales

    def whiten(self, x: Tensor) -> Tensor:
        return self._power(x / self.scales, -0.5)

    def _power(self, rows: Tensor, power: float) -> Tensor:
        return torch.addmm(rows, rows @ self.basis * (self.variances**power - 1), self.basis.T)

    @classmethod
    def fitted(cls, x: Tensor, gradients: Tensor) -> Self:
        x, centred = x - x.mean(0), gradients - gradients.mean(0)
        # True gradients vary at least this much, by the Cramer-Rao bound. What they lack comes from
        # a jump or an edge that they do not show.
        least = 1 / x.var(0).clamp(min=1e-300)
        scales = (least * centred.var(0).maximum(least)) ** -0.25
        lack = (least - centred.var(0)).clamp(min=0) * scales**2
        x, centred = x / scales, centred * scales
        basis = torch.eye(len(scales)).to(x) if len(scales) <= MAX_RANK else _span(x, centred)
        ridge = RIDGE * torch.eye(basis.shape[1]).to(x)
        spread = (x @ basis).T.cov() + ridge
        stiffness = (centred @ basis).T.cov() + ridge + (basis.T * lack) @ basis
        root = map_spectrum(spread, lambda values: values.clamp(min=RIDGE).sqrt())
        middle = map_spectrum(
            root @ stiffness @ root, lambda values: values.clamp(min=RIDGE).rsqrt()
        )
        variances, vectors = torch.linalg.eigh(root @ middle @ root)
        # Sampling error alone gives variances near 1, which are not worth their cost.
        matters = (variances.log().abs() > 0.7) | (len(scales) <= MAX_RANK)
        return cls(scales, basis @ vectors[:, matters], variances[matters].clamp(min=RIDGE))


def _span(x: Tensor, gradients: Tensor) -> Tensor:
    """The directions in which the draws or the gradients vary most."""
    parts = [
        torch.svd_lowrank(rows, min(MAX_RANK, len(rows) // 4) // 2)[2] for rows in (x, gradients)
    ]
    return torch.linalg.qr(torch.cat(parts, 1)).Q
