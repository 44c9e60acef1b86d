"""Plain `fit` beside nutpie and NumPyro's NUTS, whose compilation and sampling are timed apart."""

from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pandas as pd

from benchmarks import cache
from benchmarks.measure import MIN_EFFECTIVE_SIZE, Job, measure, measure_sampler
from benchmarks.methods import PLAIN_FIT
from benchmarks.output import (
    Record,
    collect,
    command_parser,
    geometric_mean,
    print_table,
    summarise_seeds,
)
from benchmarks.problems import grouped
from benchmarks.problems.posteriordb import POSTERIORS, load_problem, load_reference

NUTPIE, NUMPYRO = "nutpie", "numpyro"
METHODS = [PLAIN_FIT, NUTPIE, NUMPYRO]
PROBLEMS = [*POSTERIORS, "radon_mn", "radon_all"]


def main(argv: list[str]) -> None:
    parser = command_parser("speed", __doc__)
    parser.add_argument("posteriordb", type=Path, help="the folder that holds posterior_database/")
    parser.add_argument("--seeds", type=int, default=3, help="for our fit (default: 3)")
    parser.add_argument("--peer-seeds", type=int, default=3, help="for the peers (default: 3)")
    parser.add_argument("--only", nargs="+", choices=PROBLEMS, default=PROBLEMS)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    options = parser.parse_args(argv)
    if not (options.posteriordb / "posterior_database").is_dir():
        parser.error(f"{options.posteriordb} has no posterior_database/ folder")
    if min(options.seeds, options.peer_seeds) < 1:
        parser.error("--seeds and --peer-seeds must be at least 1")

    runs = collect(_run(options), options.out / "speed.json")
    tables, ratios = {}, {}
    for method, rows in runs.groupby("method", sort=False):
        tables[method] = _ours(rows) if method == PLAIN_FIT else _peer(method, rows)
    for peer in (NUTPIE, NUMPYRO):
        if {PLAIN_FIT, peer} <= tables.keys():
            sampling, compiling = tables[peer]["sampling s"], tables[peer]["compile s"]
            for cost, seconds in {"sampling": sampling, "total": compiling + sampling}.items():
                ratio = seconds / tables[PLAIN_FIT]["first s"]
                tables[peer][f"{cost} / fit"] = ratios[f"{peer} {cost} / first fit"] = ratio

    table = pd.concat([part.add_prefix(f"{name} ") for name, part in tables.items()], axis=1)
    print_table("Median seconds, and worst errors over seeds", table.reset_index())
    if ratios:
        means = pd.DataFrame(ratios).apply(_describe).T.astype({"problems": int})
        title = "A peer's time over ours (its total is compilation plus sampling)"
        print_table(title, means.reset_index(names="ratio"))


def _run(options: Namespace) -> Iterator[Record]:
    root = options.posteriordb
    for name in options.only:
        is_radon = name not in POSTERIORS
        load = partial(grouped.radon if is_radon else load_problem, root, name)
        reference = cache.reference(name) if is_radon else load_reference(root, name)
        # NumPyro is at its best with a dense mass matrix, except on radon's many latents.
        samplers = {NUTPIE: NUTPIE, NUMPYRO: "numpyro-nuts" if is_radon else "numpyro-nuts-dense"}
        for method in options.methods:
            labels = {"problem": name, "method": method}
            if method == PLAIN_FIT:
                for seed in range(options.seeds):
                    run = measure(Job(load, method, seed, warm_fit=True))
                    yield {**labels, "seed": seed, **run.record(reference)}
            else:
                for run in measure_sampler(load, samplers[method], options.peer_seeds):
                    yield {**labels, **run.record(reference)}


def _ours(runs: pd.DataFrame) -> pd.DataFrame:
    summary = summarise_seeds(runs, ["problem"], "warm_seconds", "process_seconds")
    names = {"seconds": "first s", "warm_seconds": "warm s", "process_seconds": "process s"}
    return summary[[*names, "errors", "warned"]].rename(columns=names)


def _peer(method: str, runs: pd.DataFrame) -> pd.DataFrame:
    metrics = summarise_seeds(runs, ["problem", "metric"], "compile_seconds", "effective_size")
    metrics = metrics.reset_index("metric")
    names = {"compile_seconds": "compile s", "seconds": "sampling s", "errors": "errors"}
    if method == NUTPIE:
        metrics = pd.concat(_best_metric(rows) for _, rows in metrics.groupby(level=0, sort=False))
        names |= {"metric": "metric", "effective_size": "effective size"}
    return metrics[list(names)].rename(columns=names)


def _best_metric(metrics: pd.DataFrame) -> pd.DataFrame:
    """The faster one whose median effective size is enough.

    If there is none, it is the one that takes less time for an effective draw. Its time is not
    scaled up, so the comparison then favours the peer.
    """
    adequate = metrics[metrics["effective_size"] >= MIN_EFFECTIVE_SIZE]
    if len(adequate):
        return adequate.sort_values("seconds").head(1)
    cost = metrics["seconds"] / metrics["effective_size"]
    best = metrics.assign(cost=cost).sort_values("cost").head(1)
    return best.assign(metric=best["metric"] + f" (size under {MIN_EFFECTIVE_SIZE})")


def _describe(ratios: pd.Series) -> pd.Series:
    mean, count = geometric_mean(ratios), ratios.count()
    return pd.Series({"geometric mean": mean, "smallest": ratios.min(), "problems": count})
