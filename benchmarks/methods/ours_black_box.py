"""`fit` at its defaults, on a model that calls a Simulator."""

from collections.abc import Callable
from concurrent.futures import Executor

import numpy as np

from benchmarks.problems.simulator_cases import Answer, Case
from pyro_laplace_vi import Simulator, fit


def solve(
    case: Case, solver: Callable[..., np.ndarray], seed: int, executor: Executor | None = None
) -> Answer:
    model = case.model(Simulator(solver, rom=case.rom, executor=executor))
    q = fit(model, seed=seed, progress=False).guide.gaussian()
    return Answer(q.loc.numpy(), (q.scale_tril @ q.scale_tril.T).numpy())
