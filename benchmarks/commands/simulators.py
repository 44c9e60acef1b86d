"""Runs, accuracy and compute time of `fit` on black boxes, beside PyVBMC and least squares."""

import argparse
import importlib
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from functools import partial
from math import inf, nan
from pathlib import Path

import pandas as pd
import torch

from benchmarks.cache import peer_result
from benchmarks.isolation import Metered, in_fresh_process
from benchmarks.methods import PLAIN_FIT
from benchmarks.output import Record, collect, command_parser, print_table
from benchmarks.problems.simulator_cases import CASES, Answer
from benchmarks.run_plots import plot_fits
from benchmarks.simulator_parts import SLEEP_SECONDS, TRAINING_RUNS, time_regressors, time_workers
from benchmarks.simulator_reuse import refits, rounds_on_dask

# Each method's module in benchmarks.methods, and the problems that it is given.
METHODS = {
    PLAIN_FIT: ("ours_black_box", set(CASES)),
    "pyvbmc": ("pyvbmc_peer", {"warped-sine", "darcy", "lynx-hare", "curve", "two-modes"}),
    "least-squares": (
        "least_squares_peer",
        {"sine", "warped-sine", "darcy", "lynx-hare", "epidemic", "darcy-30"},
    ),
}
TABLES = ["fits", "refits", "rounds", "workers", "roms"]


def main(argv: list[str]) -> None:
    parser = command_parser("simulators", __doc__)
    parser.add_argument("posteriordb", type=Path, help="the folder that holds posterior_database/")
    parser.add_argument("--seeds", type=int, default=10, help="for our method (default: 10)")
    parser.add_argument("--peer-seeds", type=int, default=1, help="for the peers (default: 1)")
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=TABLES)
    options = parser.parse_args(argv)
    root, out = options.posteriordb, options.out
    if not (root / "posterior_database").is_dir():
        parser.error(f"{root} has no posterior_database/ folder")
    torch.set_default_dtype(torch.float64)

    if "fits" in options.tables:
        fits = collect(_run(options), out / "simulators.json")
        if fits.empty:
            parser.error("none of these methods is run on these problems")
        title = "Runs, score (KL on the sines and the epidemic, else the larger error) and own time"
        print_table(title, _summarise(fits))
        plot_fits(fits, out / "simulators.png")
    for name, measure in {"refits": refits, "rounds": rounds_on_dask}.items():
        if name in options.tables:
            table = collect(measure(options.seeds), out / f"simulators_{name}.json")
            figures = (
                table.drop(columns="seed").groupby("problem", sort=False).agg(["median", "max"])
            )
            figures.columns = [" ".join(reversed(names)) for names in figures.columns]
            print_table(measure.__doc__, figures.reset_index())
    if "workers" in options.tables:
        table = collect(time_workers(CASES["warped-sine"](root)), out / "simulators_workers.json")
        print_table(f"Warped sine with a solver that sleeps {SLEEP_SECONDS} s, in threads", table)
    if "roms" in options.tables:
        table = collect(time_regressors(), out / "simulators_roms.json")
        print_table(f"One ROM of {TRAINING_RUNS} Darcy runs: fit and held-out prediction", table)


def _run(options: argparse.Namespace) -> Iterator[Record]:
    for name in options.only:
        case = CASES[name](options.posteriordb)
        for method in (method for method in options.methods if name in METHODS[method][1]):
            for seed in range(options.seeds if method == PLAIN_FIT else options.peer_seeds):
                job = _fit, options.posteriordb, name, method, seed
                is_ours = method == PLAIN_FIT
                answer, runs, own = (
                    in_fresh_process(*job) if is_ours else peer_result(in_fresh_process, *job)
                )
                score = inf if answer is None else case.score(answer)
                yield {
                    "problem": name,
                    "method": method,
                    "seed": seed,
                    "runs": runs,
                    "score": score,
                    "warned": bool(answer and answer.warned),
                    "own_seconds": own,
                }


def _fit(root: Path, name: str, method: str, seed: int) -> tuple[Answer | None, int, float]:
    """The answer, its runs and its own time. A fit that fails must not lose those after it."""
    torch.set_default_dtype(torch.float64)
    solve = importlib.import_module(f"benchmarks.methods.{METHODS[method][0]}").solve
    case = CASES[name](root)
    solver = Metered(case.solver)
    if jacobian := case.options.get("jacobian"):
        case.options["jacobian"] = partial(solver.other, jacobian)
    start = solver.own_clock()
    try:
        with redirect_stdout(sys.stderr):  # Standard output is for the tables.
            return solve(case, solver, seed), solver.runs, solver.own_clock() - start
    except Exception as error:
        print(f"{method} failed on {name}: {error!r}", file=sys.stderr)
        return None, solver.runs, nan


def _summarise(fits: pd.DataFrame) -> pd.DataFrame:
    columns = {
        "median runs": ("runs", "median"),
        "worst runs": ("runs", "max"),
        "median score": ("score", "median"),
        "worst score": ("score", "max"),
        "warned": ("warned", "sum"),
        "own s": ("own_seconds", "median"),
    }
    summary = fits.groupby(["problem", "method"], sort=False).agg(**columns).reset_index()
    ours = summary[summary["method"] == PLAIN_FIT].set_index("problem")["own s"]
    return summary.assign(**{"time / ours": summary["own s"] / summary["problem"].map(ours)})
