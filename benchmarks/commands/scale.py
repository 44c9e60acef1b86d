"""Logistic regression as the rows and the dimension grow, beside NumPyro's NUTS."""

from collections.abc import Iterator
from functools import partial

import pandas as pd

from benchmarks.measure import TIMED_OUT, Job, Measurement, measure
from benchmarks.methods import PLAIN_FIT
from benchmarks.output import Record, collect, command_parser, print_table
from benchmarks.problems.generated import logistic_problem

PEER = "numpyro-nuts"
TIME_LIMIT = 300
SKIPPED = "skipped: too slow on fewer rows"
_GRID = [(dim, 10**power) for dim in (10, 100) for power in (3, 4, 5, 6)] + [(1000, 10_000)]
SIZES = {f"{dim}x{rows}": (dim, rows) for dim, rows in _GRID}


def main(argv: list[str]) -> None:
    parser = command_parser("scale", __doc__)
    parser.add_argument("--only", nargs="+", choices=SIZES, default=list(SIZES), help="d x rows")
    options = parser.parse_args(argv)

    sizes = sorted({SIZES[name] for name in options.only})
    runs = collect(_run(sizes), options.out / "scale.json")
    title = f"Logistic regression (errors against NUTS, which is given {TIME_LIMIT} s)"
    print_table(title, _summarise(runs))


def _run(sizes: list[tuple[int, int]]) -> Iterator[Record]:
    last_nuts: dict[int, tuple[int, Measurement]] = {}  # by dimension, with its row count
    for dim, rows in sizes:
        load = partial(logistic_problem, dim, rows)
        if dim in last_nuts and _out_of_reach(rows, *last_nuts[dim]):
            nuts = Measurement(SKIPPED)
        else:
            nuts = measure(Job(load, PEER, time_limit=TIME_LIMIT))
            last_nuts[dim] = rows, nuts
        size = {"d": dim, "rows": rows}
        yield {**size, "method": PEER, **nuts.record(reference=None)}
        yield {**size, "method": PLAIN_FIT, **measure(Job(load, PLAIN_FIT)).record(nuts.moments)}


def _out_of_reach(rows: int, last_rows: int, last: Measurement) -> bool:
    # Twice the limit, because part of the last time was compilation, which does not grow.
    return last.status == TIMED_OUT or last.seconds * rows / last_rows > 2 * TIME_LIMIT


def _summarise(runs: pd.DataFrame) -> pd.DataFrame:
    ours, nuts = (runs[runs["method"] == name].reset_index() for name in (PLAIN_FIT, PEER))
    return pd.DataFrame(
        {
            "d": ours["d"],
            "rows": ours["rows"].map("{:,}".format),
            "ours s": ours["seconds"],
            "s per million rows": ours["seconds"] / ours["rows"] * 1e6,
            "peak GB": ours["peak_gb"],
            "status": ours["status"],
            "warned": ours["warned"],
            "NUTS s": nuts["seconds"].astype(object).fillna(nuts["status"]),
            "NUTS peak GB": nuts["peak_gb"],
            "NUTS / ours": nuts["seconds"] / ours["seconds"],
            "mean error": ours["mean_error"],
            "sd error": ours["sd_error"],
        }
    )
