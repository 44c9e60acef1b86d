"""pyro_laplace_vi at its defaults."""

from functools import partial

import torch

import pyro_laplace_vi
from benchmarks.methods import Fit, Fitted
from benchmarks.problems import Problem
from benchmarks.problems.in_pyro import to_pyro
from benchmarks.scores import NUM_DRAWS


def _prepare(problem: Problem, dtype: torch.dtype) -> Fit:
    torch.set_default_dtype(dtype)
    model, args = to_pyro(problem, dtype)

    def fit(seed: int) -> Fitted:
        result = pyro_laplace_vi.fit(model, *args, seed=seed, progress=False)

        def draw() -> dict[str, torch.Tensor]:
            torch.manual_seed(seed)
            return result.sample(NUM_DRAWS)

        return Fitted(draw, result.converged, result.status.value)

    return fit


in_float64 = partial(_prepare, dtype=torch.float64)
in_float32 = partial(_prepare, dtype=torch.float32)
