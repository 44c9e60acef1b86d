"""Plain `fit` on large regressions, beside scikit-learn's Newton solver plus one covariance."""

from argparse import Namespace
from collections.abc import Iterator
from functools import partial

import pandas as pd

from benchmarks.measure import Job, measure
from benchmarks.methods import PLAIN_FIT
from benchmarks.output import Record, collect, command_parser, print_table, summarise_seeds
from benchmarks.problems.generated import logistic_problem, poisson_problem

PEER, REFERENCE = "scikit-learn", "scikit-learn-exact"
PROBLEMS = {
    f"{model}-{dim}x{rows}": partial(generate, dim, rows)
    for model, generate in {"logistic": logistic_problem, "poisson": poisson_problem}.items()
    for dim, rows in [(10, 1_000_000), (100, 100_000)]
}


def main(argv: list[str]) -> None:
    parser = command_parser("large", __doc__)
    parser.add_argument("--seeds", type=int, default=3, help="runs of each side (default: 3)")
    parser.add_argument("--threads", type=int, default=1, help="for each side (default: 1)")
    parser.add_argument(
        "--only", nargs="+", choices=PROBLEMS, default=list(PROBLEMS), help="model-d x rows"
    )
    options = parser.parse_args(argv)
    if min(options.seeds, options.threads) < 1:
        parser.error("--seeds and --threads must be at least 1")

    runs = collect(_run(options), options.out / "large.json")
    title = f"Median first fit, and worst errors against Laplace's (threads: {options.threads})"
    print_table(title, _summarise(runs))


def _run(options: Namespace) -> Iterator[Record]:
    for name in options.only:
        job = partial(Job, PROBLEMS[name], threads=options.threads)
        reference = measure(job(REFERENCE)).moments
        # The sides take turns, so that a change in the machine's speed falls on both.
        for seed in range(options.seeds):
            for method in (PEER, PLAIN_FIT):
                scores = measure(job(method, seed)).record(reference)
                yield {"problem": name, "method": method, "seed": seed, **scores}


def _summarise(runs: pd.DataFrame) -> pd.DataFrame:
    summary = summarise_seeds(runs, ["method", "problem"])
    ours, peer = summary.loc[PLAIN_FIT], summary.loc[PEER]
    columns = {
        "ours s": ours["seconds"],
        "scikit-learn s": peer["seconds"],
        "ours / scikit-learn": ours["seconds"] / peer["seconds"],
        "our errors": ours["errors"],
        "warned": ours["warned"],
        "status": ours["status"],
        "peak GB": ours["peak_gb"],
        "scikit-learn errors": peer["errors"],
        "scikit-learn peak GB": peer["peak_gb"],
    }
    return pd.DataFrame(columns).reset_index()
