"""A solver that returns a log density, or minus infinity on half of the plane."""

from collections.abc import Callable

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from scipy.stats import truncnorm
from torch import Tensor

from benchmarks.scores import Moments

# Without the dead half, the posterior is Gaussian with this mean and sd in both coordinates.
MEAN, SD = 4 / 4.25, 4.25**-0.5


def solver(x: np.ndarray) -> float:
    return -np.inf if x[0] < 0 else -2 * np.square(x - 1).sum()


def model(solve: Callable[[Tensor], Tensor]) -> None:
    pyro.factor("f", solve(pyro.sample("x", dist.Normal(torch.zeros(2), 2.0).to_event(1))))


def moments() -> Moments:
    cut = truncnorm(-MEAN / SD, np.inf, MEAN, SD)
    return Moments(np.array([cut.mean(), MEAN]), np.array([cut.std(), SD]))
