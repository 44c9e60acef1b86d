"""KL against simulator runs in a stock SVI loop, for each optimiser, and the cost of a step."""

from collections.abc import Iterator
from math import inf
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from benchmarks.isolation import in_fresh_process
from benchmarks.methods.svi_loops import METHODS, kl_path, step_cost
from benchmarks.output import Record, collect, command_parser, print_table
from benchmarks.problems.black_box import Inverse, darcy, sine
from benchmarks.run_plots import plot_curves
from pyro_laplace_vi import AutoFullCovariance, AutoMeanField

MEAN_FIELD_FLOOR = 0.464147
MAX_RUNS = 1600
# The dimension, the steps that fill the control variate's memory, and the steps that are timed.
TIMINGS = [(10, 100, 100), (100, 64, 10)]


class Case(NamedTuple):
    problem: Inverse
    guide_class: type
    threshold: float
    budget: int  # the runs at which the KL is reported


CASES = {
    "sine": Case(sine(False), AutoFullCovariance, 1e-6, 320),
    "warped sine": Case(sine(True), AutoFullCovariance, 1e-6, 320),
    "mean-field warped sine": Case(sine(True), AutoMeanField, MEAN_FIELD_FLOOR + 0.02, 320),
    "Darcy": Case(darcy(), AutoFullCovariance, 0.1, 1500),
}


def main(argv: list[str]) -> None:
    parser = command_parser("newton", __doc__)
    parser.add_argument("--seeds", type=int, default=10, help="default: 10")
    options = parser.parse_args(argv)
    torch.set_default_dtype(torch.float64)

    # These come first, because a child's peak RSS starts at its parent's.
    costs = (in_fresh_process(step_cost, *timing) for timing in TIMINGS)
    costs_table = collect(costs, options.out / "newton_steps.json")
    curves: list[pd.DataFrame] = []
    summary = collect(_run(options.seeds, curves), options.out / "newton.json")
    print_table(f"KL at the budget, and runs to the threshold (inf: over {MAX_RUNS:,})", summary)
    print_table("One step on Darcy, less the simulator's time, beside a stock step", costs_table)
    thresholds = {name: case.threshold for name, case in CASES.items()}
    plot_curves(pd.concat(curves), thresholds, options.out / "newton.png")


def _run(seeds: int, curves: list[pd.DataFrame]) -> Iterator[Record]:
    """Yields each method's summary on each problem, and adds its curve to `curves`."""
    for name, case in CASES.items():
        for method in METHODS:
            paths = np.array(
                [kl_path(case.problem, case.guide_class, method, s, MAX_RUNS) for s in range(seeds)]
            )
            labels = {"problem": name, "method": method}
            lines = {"median": np.median(paths, 0), "worst": paths.max(0)}
            curves.append(pd.DataFrame(labels | lines).reset_index(names="runs"))
            yield labels | _summarise(case, paths)


def _summarise(case: Case, paths: np.ndarray) -> Record:
    at_budget = paths[:, case.budget]
    needed = np.where(paths < case.threshold, np.arange(MAX_RUNS + 1), inf).min(1)
    return {
        "budget": case.budget,
        "median KL": np.median(at_budget),
        "worst KL": at_budget.max(),
        "threshold": case.threshold,
        "median runs": np.median(needed),
        "worst runs": needed.max(),
        # A seed has diverged if it broke down, or ended further away than it began.
        "diverged": f"{(paths[:, -1] > paths[:, 0]).sum()}/{len(paths)}",
    }
