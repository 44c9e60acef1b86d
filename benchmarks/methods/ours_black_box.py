"""`fit` at its defaults, on a model that calls a Simulator."""

import warnings
from collections.abc import Callable
from concurrent.futures import Executor

import numpy as np

from benchmarks.problems.simulator_cases import Answer, Case
from benchmarks.trials import held_draws
from pyro_laplace_vi import ConvergenceWarning, PoorFitWarning, Simulator, fit


def solve(
    case: Case, solver: Callable[..., np.ndarray], seed: int, executor: Executor | None = None
) -> Answer:
    model = case.model(Simulator(solver, executor=executor, **case.options))
    with warnings.catch_warnings(record=True) as caught:
        result = fit(model, seed=seed, progress=False)
    sites = {name: draws.numpy() for name, draws in result.sample(held_draws(result)).items()}
    loc, root = result.history[-1].loc.numpy(), result.history[-1].scale_tril.numpy()
    warned = any(issubclass(w.category, PoorFitWarning | ConvergenceWarning) for w in caught)
    return Answer(loc, root @ root.T, sites=sites, warned=warned)
