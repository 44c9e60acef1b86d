"""Score-function VI in a stock SVI loop: its path, and the cost of its steps."""

from collections.abc import Callable
from math import inf
from timeit import timeit
from typing import Any

import numpy as np
import pyro
import torch
from pyro.infer import SVI
from pyro.infer.autoguide import AutoMultivariateNormal

from benchmarks.isolation import Metered
from benchmarks.measure import peak_memory_gb
from benchmarks.methods.pyro_peers import stock_svi
from benchmarks.output import Record
from benchmarks.problems.black_box import Inverse, best_gaussian, darcy, kl
from pyro_laplace_vi import (
    AutoFullCovariance,
    ModelError,
    NaturalAdam,
    NaturalGradient,
    NaturalNewton,
    ScoreELBO,
    Simulator,
    SimulatorError,
)

PARTICLES = 16
DEFAULT = "Newton"
# Each makes a new optimiser and a new loss.
METHODS: dict[str, Callable[[], tuple[Any, ScoreELBO]]] = {
    DEFAULT: lambda: (NaturalNewton(), ScoreELBO(PARTICLES)),
    "plain Newton": lambda: (
        NaturalNewton(regularization=20, initial_step=0.25, max_step=1),
        ScoreELBO(PARTICLES, control_variate=False),
    ),
    "natural gradient": lambda: (NaturalGradient(), ScoreELBO(PARTICLES)),
    "natural Adam": lambda: (NaturalAdam(), ScoreELBO(PARTICLES)),
}


def kl_path(
    problem: Inverse, guide_class: type, method: str, seed: int, max_runs: int
) -> np.ndarray:
    """The KL of the last state that 0, 1, 2... runs pay for, and infinity after a breakdown."""
    reference, solver = best_gaussian(problem), Metered(problem.solver)
    svi = _new_svi(problem, solver, guide_class, method, seed)

    def score() -> float:
        q = svi.guide.gaussian()
        return kl(q.loc, q.scale_tril, reference)

    svi.guide()
    path = np.full(max_runs + 1, score())
    while solver.runs < max_runs:
        try:
            svi.step()
            path[solver.runs :] = score()
        except ModelError, SimulatorError, ValueError, torch.linalg.LinAlgError:
            path[solver.runs :] = inf
            break
    return np.where(np.isnan(path), inf, path.clip(min=0))


def step_cost(dim: int, warm_steps: int, timed_steps: int) -> Record:
    """The default's mean time a step on Darcy, beside a stock step on the torch twin."""
    torch.set_default_dtype(torch.float64)
    problem = darcy(dim)
    solver = Metered(problem.solver)

    def milliseconds(svi: SVI) -> float:
        for _ in range(warm_steps):
            svi.step()
        return 1e3 * timeit(svi.step, timer=solver.own_clock, number=timed_steps) / timed_steps

    ours = milliseconds(_new_svi(problem, solver, AutoFullCovariance, DEFAULT, 0))
    peak_gb = peak_memory_gb()
    twin = problem.model(problem.twin)
    stock = milliseconds(stock_svi(twin, AutoMultivariateNormal(twin)))
    return {"d": dim, "ms": ours, "Pyro ms": stock, "ours / Pyro": ours / stock, "peak GB": peak_gb}


def _new_svi(problem: Inverse, solver: Metered, guide_class: type, method: str, seed: int) -> SVI:
    pyro.clear_param_store()
    pyro.set_rng_seed(seed)
    model = problem.model(Simulator(solver))
    return SVI(model, guide_class(model), *METHODS[method]())
