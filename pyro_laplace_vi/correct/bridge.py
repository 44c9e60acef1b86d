"""The evidence behind the draws of Markov chains, by bridge sampling."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ..approx.draws import Draws
from ..check.importance import weigh
from ..gaussian.draws import SUMMARY_DRAWS
from ..gaussian.families import FullGaussian
from ..model.density import Density

ITERATIONS = 30


def can_bridge(draws: Draws) -> bool:
    """A Gaussian that is fitted to n draws is d^2 / 4n nats off, and a bridge spans only a few."""
    return draws.points.shape[1] ** 2 <= 16 * draws.ess


def with_evidence(draws: Draws, density: Density, x: Tensor) -> Draws:
    """`x` holds the draws in the coordinates of the density."""
    estimate, error = log_evidence(density, x, draws.ess)
    return replace(draws, log_evidence=estimate, log_evidence_se=error)


def log_evidence(density: Density, x: Tensor, ess: float) -> tuple[float, float]:
    """The estimate and its standard error, from rows that are worth `ess` draws.

    The bridge leads to a Gaussian. That is fitted to other chains, as it would favour its own.
    """
    first, second = x.chunk(2)
    q, second = FullGaussian.of_draws(first), second[:: math.ceil(len(second) / SUMMARY_DRAWS)]
    of_posterior = density.log_joint(second) - q.log_density(q.whiten(second))
    of_gaussian = weigh(density, q, len(second)).log_ratios
    estimate = of_posterior.median()
    for _ in range(ITERATIONS):
        up, down = torch.sigmoid(of_gaussian - estimate), torch.sigmoid(estimate - of_posterior)
        estimate = estimate + (up.mean() / down.mean()).log().clamp(-1, 1)
    variance = (up.std() / up.mean()) ** 2 / len(up) + (down.std() / down.mean()) ** 2 / (ess / 2)
    return float(estimate), float(variance.sqrt().nan_to_num(math.inf))
