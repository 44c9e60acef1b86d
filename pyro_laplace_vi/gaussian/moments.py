"""Means and sds of weighted draws."""

import torch
from torch import Tensor


def moment_shifts(values: Tensor, own: Tensor, true: Tensor) -> Tensor:
    """How far the mean, in sds, or the log sd of each column moves between two sets of weights."""
    (mean, sd), (true_mean, true_sd) = weighted_moments(values, own), weighted_moments(values, true)
    sizes = ((true_mean - mean) / sd).abs().maximum((true_sd / sd).log().abs())
    return sizes.nan_to_num(torch.inf).where((values != values[0]).any(0), 0.0)


def weighted_moments(values: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    values = values.where(weights > 0, 0.0)  # A far draw may have overflowed.
    mean = (weights * values).sum(0)
    return mean, (weights * (values - mean).square()).sum(0).sqrt()
