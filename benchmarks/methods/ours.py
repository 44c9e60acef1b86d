"""pyro_laplace_vi at its defaults."""

import warnings
from functools import partial
from typing import Any

import torch

import pyro_laplace_vi
from benchmarks.methods import Fit, Fitted
from benchmarks.problems import Problem
from benchmarks.problems.in_pyro import to_pyro
from benchmarks.trials import held_draws


def _prepare(problem: Problem, dtype: torch.dtype, guide: Any = None) -> Fit:
    torch.set_default_dtype(dtype)
    model, args = to_pyro(problem, dtype)

    def fit(seed: int) -> Fitted:
        chosen = guide and guide(model)
        with warnings.catch_warnings(record=True) as caught:
            result = pyro_laplace_vi.fit(
                model, *args, guide=chosen, correct=not guide, seed=seed, progress=False
            )

        def draw() -> dict[str, torch.Tensor]:
            # Thousands of draws of a hundred thousand locals would not fit in memory.
            size = sum(map(torch.numel, result.sample(1).values()))
            return result.sample(min(held_draws(result), 2**25 // size))

        return Fitted(draw, result.converged, result.status.value, warned=bool(caught))

    return fit


plain = partial(_prepare, dtype=torch.float64)
plain_in_float32 = partial(plain, dtype=torch.float32)
# These measure a guide by itself, with no correction.
laplace = partial(plain, guide=pyro_laplace_vi.AutoLaplaceFamily)
laplace_in_float32 = partial(laplace, dtype=torch.float32)
unrefined = partial(plain, guide=partial(pyro_laplace_vi.AutoNestedLaplace, refine=False))
