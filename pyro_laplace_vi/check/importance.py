"""Importance weights between the posterior and the guide."""

import math
from typing import NamedTuple

import torch
from pyro.ops.stats import fit_generalized_pareto
from torch import Tensor

from ..gaussian.draws import standard_normal
from ..gaussian.families import Gaussian
from ..model.density import Density

MAX_PARETO_K = 0.7
# Weights this even are harmless whatever the shape of their tail.
EVEN_WEIGHTS = 0.25
MIN_EFFECTIVE_SHARE = 0.05


class Weighted(NamedTuple):
    """Draws `q.unwhiten(z)`, with the log ratios of the posterior and of `q` to what drew them."""

    z: Tensor
    log_ratios: Tensor
    guide_log_ratios: Tensor


def weigh(density: Density, q: Gaussian, count: int) -> Weighted:
    z = standard_normal(count, q.loc)
    return Weighted(z, density.log_joint(q.unwhiten(z)) - q.log_density(z), z.new_zeros(count))


def weigh_widely(density: Density, q: Gaussian, count: int) -> Weighted:
    """Draws with heavier tails than `q`, which keep most of their weight if it is exact."""
    # The log weights then have a variance of about 1/2 in any dimension.
    rate, normal = (0.5 / q.dim) ** 0.25, standard_normal(count, q.loc)
    z = (rate * normal).sinh() / rate
    log_density = q.log_density(normal) - (rate * normal).cosh().log().sum(-1)
    return Weighted(
        z, density.log_joint(q.unwhiten(z)) - log_density, q.log_density(z) - log_density
    )


def pareto_smoothed(log_ratios: Tensor) -> tuple[Tensor, float]:
    """Normalised weights whose upper tail follows a fitted Pareto law, and the shape k of that law.

    This is PSIS, on Pyro's fit of the generalised Pareto distribution.
    """
    count = len(log_ratios)
    size = math.ceil(min(count / 5, 3 * math.sqrt(count)))
    weights = (log_ratios - log_ratios.max()).exp().nan_to_num(0.0)
    top, where = weights.topk(min(size + 1, count))
    excess = (top[:-1] - top[-1]).flip(0)
    if size < 5 or excess[-1] < 1e-6:  # Too few to fit, or as good as equal.
        return weights / weights.sum(), math.nan if size < 5 else 0.0
    # Pyro makes its grid on the default device.
    k, sigma = fit_generalized_pareto(excess.clamp(min=1e-300).to(torch.get_default_device()))
    if not k <= MAX_PARETO_K:  # Such a law is no guide, and would inflate the tail. Cut it instead.
        weights = weights.clamp(max=weights.mean() * math.sqrt(count))
        return weights / weights.sum(), k if math.isfinite(k) else math.inf
    levels = (torch.arange(size, 0, -1).to(weights) - 0.5) / size
    weights[where[:-1]] = (top[-1] + sigma * (-k * (-levels).log1p()).expm1() / k).clamp(max=1)
    return weights / weights.sum(), k


def effective_size(weights: Tensor) -> float:
    return float((1 / weights.square().sum()).nan_to_num(0.0))


def are_reliable(weights: Tensor, k: float) -> bool:
    return effective_size(weights) / len(weights) >= (
        EVEN_WEIGHTS if k > MAX_PARETO_K else MIN_EFFECTIVE_SHARE
    )


def resampled(weights: Tensor, count: int, order: Tensor | None = None) -> Tensor:
    """Shuffled indices, picked at even steps of the total weight along an order of the draws."""
    # Evenly spaced picks from a Sobol sequence would all fall in one part of the space.
    order = torch.randperm(len(weights)).to(weights.device) if order is None else order
    levels = (torch.arange(count).to(weights) + 0.5) / count
    chosen = torch.searchsorted(weights[order].cumsum(0), levels).clamp(max=len(weights) - 1)
    return order[chosen[torch.randperm(count)]]
