"""Time plain `fit` on small models whose fits are mostly overhead, loops or inner solves."""

from argparse import Namespace
from collections.abc import Iterator
from itertools import product

import pyro
import torch

from benchmarks.isolation import in_fresh_process
from benchmarks.output import Record, collect, command_parser, count_true, print_table
from benchmarks.problems.slow import SLOW
from benchmarks.trials import try_fit

BUILDERS = {build.__name__: build for build in SLOW}


def main(argv: list[str]) -> None:
    parser = command_parser("slow", __doc__)
    parser.add_argument("--seeds", type=int, default=3, help="default: 3")
    parser.add_argument("--only", nargs="+", choices=BUILDERS, default=list(BUILDERS))
    options = parser.parse_args(argv)
    if options.seeds < 1:
        parser.error("--seeds must be at least 1")

    runs = collect(_run(options), options.out / "slow.json")
    columns = {
        "first s": ("seconds", "median"),
        "warm s": ("warm_seconds", "median"),
        "status": ("status", lambda statuses: ", ".join(statuses.unique())),
        "warned": ("warned", count_true),
    }
    table = runs.groupby("model", sort=False).agg(**columns).reset_index()
    print_table("Median seconds of a first fit in a fresh process, and of a second", table)


def _run(options: Namespace) -> Iterator[Record]:
    for name, seed in product(options.only, range(options.seeds)):
        yield {"model": name, "seed": seed, **in_fresh_process(_time, name, seed)}


def _time(name: str, seed: int) -> Record:
    torch.set_default_dtype(torch.float64)
    model = BUILDERS[name]()
    first = try_fit(model, seed=seed).record()
    pyro.clear_param_store()  # Otherwise the second fit would start from the first one's params.
    return {**first, "warm_seconds": try_fit(model, seed=seed).seconds}
