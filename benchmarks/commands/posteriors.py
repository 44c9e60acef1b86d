"""Time and errors on seven differentiable posteriors of posteriordb, beside the peers."""

import argparse
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pandas as pd

from benchmarks.measure import Job, measure
from benchmarks.methods import METHODS, PLAIN_FIT
from benchmarks.output import (
    Record,
    collect,
    command_parser,
    count_true,
    geometric_mean,
    print_table,
)
from benchmarks.plots import plot_time_and_errors
from benchmarks.problems.posteriordb import POSTERIORS, load_problem, load_reference

# These posteriors are strongly correlated, so NUTS is at its best with a dense mass matrix.
DEFAULT_METHODS = [name for name in METHODS if not name.endswith(("nuts", "long", "unrefined"))]


def main(argv: list[str]) -> None:
    parser = command_parser("posteriors", __doc__)
    parser.add_argument("posteriordb", type=Path, help="the folder that holds posterior_database/")
    parser.add_argument("--seeds", type=int, default=10, help="for our methods (default: 10)")
    parser.add_argument("--peer-seeds", type=int, default=1, help="for the peers (default: 1)")
    parser.add_argument("--only", nargs="+", choices=POSTERIORS, default=list(POSTERIORS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=DEFAULT_METHODS)
    options = parser.parse_args(argv)
    if not (options.posteriordb / "posterior_database").is_dir():
        parser.error(f"{options.posteriordb} has no posterior_database/ folder")

    summary = _summarise(collect(_run(options), options.out / "posteriors.json"))
    print_table("First fit in a fresh process, and worst errors over seeds", summary)
    print_table("Geometric mean of the time ratios", _mean_ratios(summary))
    plot_time_and_errors(summary, options.out / "posteriors.png")


def _run(options: argparse.Namespace) -> Iterator[Record]:
    for name in options.only:
        load = partial(load_problem, options.posteriordb, name)
        reference = load_reference(options.posteriordb, name)
        for method in options.methods:
            for seed in range(options.seeds if METHODS[method].is_ours else options.peer_seeds):
                scores = measure(Job(load, method, seed, warm_fit=True)).record(reference)
                yield {"posterior": name, "method": method, "seed": seed, **scores}


def _summarise(runs: pd.DataFrame) -> pd.DataFrame:
    columns = {
        "median s": ("seconds", "median"),
        "worst s": ("seconds", "max"),
        "mean error": ("mean_error", "max"),
        "sd error": ("sd_error", "max"),
        "converged": ("converged", count_true),
        "failed": ("seconds", lambda seconds: seconds.isna().sum()),
        "warm s": ("warm_seconds", "median"),
        "process s": ("process_seconds", "median"),
        "peak GB": ("peak_gb", "max"),
    }
    summary = runs.groupby(["posterior", "method"], sort=False).agg(**columns).reset_index()
    ours = summary[summary["method"] == PLAIN_FIT].set_index("posterior")["median s"]
    summary.insert(4, "time / ours", summary["median s"] / summary["posterior"].map(ours))
    return summary


def _mean_ratios(summary: pd.DataFrame) -> pd.DataFrame:
    columns = {
        "time / ours": geometric_mean,
        "smallest": "min",
        "posteriors": "count",
    }
    return summary.groupby("method", sort=False)["time / ours"].agg(**columns).reset_index()
