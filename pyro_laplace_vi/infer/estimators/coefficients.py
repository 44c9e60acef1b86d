"""Control-variate coefficients: how much of a ROM's error at a draw predicts the simulator's.

Each draw's coefficient is fitted to the other groups of draws, so the correction has mean zero.
"""

from typing import Literal

import torch
from torch import Tensor

from .baselines import sum_of_others

Coefficient = Literal["scalar", "componentwise", "matrix"]

MAX_COEFFICIENT = 2.0
# A high-fidelity variance below this is rounding error, as at the exact posterior.
ROUNDOFF = 1e-20


def slopes(high: Tensor, low: Tensor, importance: Tensor, groups: Tensor) -> Tensor:
    """For each draw, the weighted regression of `high` on `low` over the other groups.

    `importance` has a column for each coefficient.
    """
    high, low = high[:, None], low[:, None]

    def total(values: Tensor) -> Tensor:
        return sum_of_others(importance * values, groups)

    mass = total(torch.ones_like(low))
    mean_high, mean_low = total(high) / mass, total(low) / mass
    covariance = total(high * low) / mass - mean_high * mean_low
    variance = total(low * low) / mass - mean_low**2
    measurable = (total(high * high) / mass - mean_high**2 > ROUNDOFF) & (variance > ROUNDOFF)
    return torch.where(measurable, covariance / variance, 0.0).clamp(
        -MAX_COEFFICIENT, MAX_COEFFICIENT
    )


def through_matrices(
    high: Tensor, low: Tensor, scores: Tensor, groups: Tensor, gaps: Tensor
) -> Tensor:
    """Each row of `gaps` times the matrix that maps the other groups' low terms to their high ones.

    There are fewer draws than entries, so each matrix is the scalar coefficient plus a ridge fit to
    what that leaves, with its norm capped.
    """
    scalars = slopes(high, low, scores.square().sum(-1, keepdim=True), groups)
    rows = []
    for group, scalar, gap in zip(groups, scalars, gaps):
        others = groups != group
        lows, highs = (
            (s[others] - s[others].mean())[:, None] * scores[others] for s in (low, high)
        )
        if not scalar:
            rows.append(torch.zeros_like(gap))
            continue
        left, sizes, right = torch.linalg.svd(lows, full_matrices=False)
        images = (left * sizes / (sizes**2 + sizes.square().mean())).T @ (highs - scalar * lows)
        excess = torch.linalg.matrix_norm(images, 2) / (MAX_COEFFICIENT - scalar.abs() + 1e-12)
        rows.append(scalar * gap + right @ gap @ images / excess.clamp(min=1))
    return torch.stack(rows)
