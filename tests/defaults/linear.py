"""A linear simulator, whose posterior is known exactly."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

from tests.models import fit

__all__ = ["assert_exact", "fit", "model", "solver"]

MATRIX, Y, NOISE = np.array([[1.0, 0], [0, 1], [1, 1], [1, -1]]), np.array([1, 0.5, 1.4, 0.6]), 0.1


def solver(theta):
    return MATRIX @ theta


def model(solve):
    theta = pyro.sample("theta", dist.Normal(torch.zeros(2), 1.0).to_event(1))
    y = torch.as_tensor(Y, dtype=torch.float32)
    pyro.sample("y", dist.Normal(pyro.deterministic("u", solve(theta)), NOISE).to_event(1), obs=y)


def assert_exact(result, factor=1):
    """`factor` is what the solver multiplies its inputs by."""
    precision = 1 + 3 * factor**2 / NOISE**2
    table = result.summary()
    assert result.converged
    means = factor * MATRIX.T @ Y / NOISE**2 / precision
    assert table["mean"].to_numpy() == pytest.approx(means, abs=1e-3)
    assert table["sd"].to_numpy() == pytest.approx(precision**-0.5, rel=0.01)
