"""Standard normal draws that integrate well. All randomness comes from torch's global generator."""

import math

import numpy as np
import torch
from torch import Tensor

# Past this, a batch has too few points for Sobol's columns to be better than independent ones.
MAX_SOBOL_DIM = 64
# So many give a moment or a quantile to a sixth of the default tolerance, even if independent.
SUMMARY_DRAWS = 4096


def standard_normal(
    count: int, like: Tensor, *, sobol: bool | None = None, shuffled: bool = False
) -> Tensor:
    """`count` rows as long as `like`, each one exactly standard normal.

    By default they are Sobol points where that helps. Every n-th row of a Sobol sequence is a
    biased sample, unless the rows are `shuffled`.
    """
    dim = like.shape[-1]
    if not (0 < dim <= MAX_SOBOL_DIM if sobol is None else sobol):
        return torch.randn(count, dim, dtype=like.dtype, device=like.device)
    engine = torch.quasirandom.SobolEngine(dim, scramble=True)
    uniform = engine.draw(count, dtype=torch.float64).clamp(2.0**-31, 1 - 2.0**-31)
    uniform = uniform[torch.randperm(count, device=uniform.device)] if shuffled else uniform
    return torch.special.ndtri(uniform).to(like)


def antithetic(count: int, like: Tensor) -> Tensor:
    """Rows z followed by rows -z, at least `count` in all."""
    half = standard_normal((count + 1) // 2, like)
    return torch.cat([half, -half])


def quadrature(count: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """Antithetic rows, and weights with mean 1, that integrate cubics without error.

    With fewer pairs than dimensions, that holds only for cubics in one coordinate. The adjustment
    costs a bias of order 1 / count.
    """
    half, dim = standard_normal((count + 1) // 2, like), like.shape[-1]
    weights = half.new_ones(len(half), 1)
    if len(half) >= 8 * dim and dim <= MAX_SOBOL_DIM:
        # Scales enter densities as exp(x), so rare far draws make most of the error. Draw more of
        # them, each with less weight.
        widening = 1.5 / math.sqrt(dim)
        weights = (-widening / 2 * half.square().sum(-1, keepdim=True)).softmax(0) * len(half)
    if len(half) >= dim:
        basis, upper = torch.linalg.qr(half * weights.sqrt())
        half = basis * upper.diagonal().sign() * (len(half) / weights).sqrt()
    else:
        half = half / half.square().mean(0).sqrt()
    return torch.cat([half, -half]), weights[:, 0].repeat(2)


def gauss_hermite(order: int, dim: int) -> tuple[Tensor, Tensor]:
    """A product rule for a standard normal: its nodes, and weights that sum to 1."""
    line, mass = map(torch.as_tensor, np.polynomial.hermite_e.hermegauss(order))
    grid = torch.cartesian_prod(*[torch.arange(order)] * dim).view(-1, dim)
    return line[grid], (mass / mass.sum())[grid].prod(-1)
