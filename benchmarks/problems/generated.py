"""Regressions on generated data, the same on every call."""

import numpy as np

from benchmarks.problems import Problem


def logistic_problem(dim: int, rows: int) -> Problem:
    rng = np.random.default_rng(0)
    x, logits = _design(rng, dim, rows, signal_sd=1.5)
    return Problem("logistic", (x, (rng.logistic(size=rows) < logits).astype(np.float64)))


def poisson_problem(dim: int, rows: int) -> Problem:
    rng = np.random.default_rng(0)
    x, log_rates = _design(rng, dim, rows, signal_sd=0.5)
    return Problem("poisson", (x, rng.poisson(np.exp(log_rates)).astype(np.float64)))


def _design(
    rng: np.random.Generator, dim: int, rows: int, signal_sd: float
) -> tuple[np.ndarray, np.ndarray]:
    """Standard-normal predictors and the true linear predictor."""
    coefficients = rng.standard_normal(dim)
    # Scale the coefficients, not the predictors, which may be too large to copy.
    coefficients *= signal_sd / np.linalg.norm(coefficients)
    x = rng.standard_normal((rows, dim))
    return x, x @ coefficients
