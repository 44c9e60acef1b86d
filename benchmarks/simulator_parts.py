"""Two parts of a black-box fit, each measured alone: parallel runs and the ROM."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from benchmarks.methods import PLAIN_FIT, ours_black_box
from benchmarks.output import Record
from benchmarks.problems.black_box import best_gaussian, darcy
from benchmarks.problems.simulator_cases import Case

SLEEP_SECONDS = 0.2
WORKERS = (1, 8)
TRAINING_RUNS = 200
HELD_OUT_RUNS = 1000


def time_workers(case: Case) -> Iterator[Record]:
    calls: list[None] = []

    def slow(*inputs: np.ndarray) -> np.ndarray:
        calls.append(None)
        time.sleep(SLEEP_SECONDS)
        return case.solver(*inputs)

    ours_black_box.solve(case, case.solver, 0)  # Lazy imports would count against one worker.
    seconds = {}
    for workers in WORKERS:
        calls.clear()
        with ThreadPoolExecutor(workers) as executor:
            start = time.perf_counter()
            ours_black_box.solve(case, slow, 0, executor)
            seconds[workers] = time.perf_counter() - start
        speed_up = seconds[1] / seconds[workers]
        yield {"workers": workers, "runs": len(calls), "s": seconds[workers], "speed-up": speed_up}


def time_regressors() -> Iterator[Record]:
    """On Darcy, at draws from its best Gaussian, in the coordinates that whiten it."""
    from benchmarks.methods.gp_peers import REGRESSORS  # The other tables need neither library.

    problem, q = darcy(), best_gaussian(darcy())
    torch.manual_seed(0)
    z = torch.randn(TRAINING_RUNS + HELD_OUT_RUNS, problem.dim)
    u = torch.stack([problem.twin(theta) for theta in q.loc + z @ q.scale_tril.T])
    (points, new), (outputs, truth) = (x.tensor_split([TRAINING_RUNS]) for x in (z, u))
    seconds = {}
    for name, predict in REGRESSORS.items():
        predict(points, outputs, new)  # A fit trains many ROMs, so the warm time is what counts.
        start = time.perf_counter()
        predicted = predict(points, outputs, new)
        seconds[name] = time.perf_counter() - start
        error = float((predicted - truth).square().mean().sqrt())
        yield {
            "regressor": name,
            "s": seconds[name],
            "time / ours": seconds[name] / seconds[PLAIN_FIT],
            "RMS error / noise sd": error / problem.noise,
        }
