"""Baselines: what is subtracted from each signal before it multiplies its score.

A draw's baseline comes only from other *groups* of draws, which are independent of it, so it adds
no bias. Monte Carlo draws are each a group. Sobol draws come in a few separately scrambled groups.
"""

from typing import Literal

import torch
from torch import Tensor

from ...gaussian.draws import standard_normal

Baseline = Literal["loo", "optimal", "none"]
Sampling = Literal["monte_carlo", "sobol"]

SOBOL_GROUPS = 4


def grouped_draws(count: int, like: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """Standard normal rows, and the group of each."""
    positions = torch.arange(count, device=like.device)
    if sampling == "monte_carlo":
        return standard_normal(count, like, sobol=False), positions
    sizes = [len(part) for part in positions.chunk(SOBOL_GROUPS)]
    groups = [standard_normal(size, like, sobol=True) for size in sizes]
    return torch.cat(groups), positions // sizes[0]


def sum_of_others(values: Tensor, groups: Tensor) -> Tensor:
    """For each row, the sum of the rows in all other groups."""
    return values.sum(0) - torch.zeros_like(values).index_add(0, groups, values)[groups]


def centred(signal: Tensor, groups: Tensor, baseline: Baseline, importance: Tensor) -> Tensor:
    """The signal less its baseline. The optimal one weights each draw by its `importance`."""
    if baseline == "none":
        return signal
    weights = importance if baseline == "optimal" else torch.ones_like(signal)
    total = sum_of_others(weights, groups)
    return signal - torch.where(total > 0, sum_of_others(weights * signal, groups) / total, 0.0)
