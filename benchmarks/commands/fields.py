"""Plain `fit` on time series, maps and crossed effects, beside NUTS, glmmTMB and lme4."""

import warnings
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks import cache
from benchmarks.isolation import in_fresh_process
from benchmarks.measure import Job, measure, measure_sampler, peak_memory_gb
from benchmarks.methods import PLAIN_FIT
from benchmarks.methods.r_peers import fit_in_r
from benchmarks.output import (
    Record,
    collect,
    command_parser,
    count_true,
    geometric_mean,
    print_table,
    summarise_seeds,
)
from benchmarks.problems import fields
from benchmarks.problems.kalman import local_level_moments
from benchmarks.scores import Moments, moment_errors, read_moments, site_moments

MAX_ERROR, MAX_GLOBAL_ERROR = 0.2, 0.15
UNTUNED = ["seasonal", "second_order_walk", "three_levels", "space_time"]


def main(argv: list[str]) -> None:
    tables = {"cases": _cases, "mixed": _mixed, "size": _size, "untuned": _untuned}
    parser = command_parser("fields", __doc__)
    parser.add_argument("posteriordb", type=Path, help="the folder that holds posterior_database/")
    parser.add_argument("references", type=Path, help="the folder of moments, as <name>.json")
    parser.add_argument("--tables", nargs="+", choices=tables, default=list(tables))
    parser.add_argument("--only", nargs="+", choices=fields.FIELDS, default=fields.FIELDS)
    parser.add_argument("--seeds", type=int, default=10, help="for our fits (default: 10)")
    parser.add_argument("--peer-seeds", type=int, default=1, help="0 leaves NUTS out")
    options = parser.parse_args(argv)
    for table in options.tables:
        tables[table](options)


def _cases(options: Namespace) -> None:
    runs = collect(_run_cases(options), options.out / "fields.json")
    ours = runs[runs["method"] == PLAIN_FIT]
    table = summarise_seeds(ours, ["problem"])[["seconds", "errors", "warned"]]
    by_problem = ours.groupby("problem", sort=False)
    table["worst global"] = by_problem["global_error"].max()
    table["right, unwarned"] = by_problem["right"].agg(count_true)
    title = "Median seconds of a first fit, and worst errors"
    if options.peer_seeds:
        peer = summarise_seeds(runs[runs["method"] != PLAIN_FIT], ["problem"], "compile_seconds")
        table["NUTS s"], table["NUTS errors"] = (
            peer["compile_seconds"] + peer["seconds"],
            peer["errors"],
        )
        table["NUTS / fit"] = table["NUTS s"] / table["seconds"]
        title += f". NUTS takes {geometric_mean(table['NUTS / fit']):.1f} times as long"
    print_table(title, table.reset_index())


def _run_cases(options: Namespace) -> Iterator[Record]:
    for name in options.only:
        load = partial(fields.load_problem, options.posteriordb.resolve(), name)
        reference = read_moments(options.references / f"{name}.json")
        scalars = {site: moments for site, moments in reference.items() if moments.sd.size == 1}
        for seed in range(options.seeds):
            row = (run := measure(Job(load, PLAIN_FIT, seed))).record(reference)
            worst = max(moment_errors(run.moments, scalars))
            is_close = max(row["mean_error"], row["sd_error"]) <= MAX_ERROR
            right = is_close and worst <= MAX_GLOBAL_ERROR and not run.warned
            yield {
                "problem": name,
                "method": PLAIN_FIT,
                "global_error": worst,
                "right": right,
                **row,
            }
        for run in (
            measure_sampler(load, "numpyro-nuts", options.peer_seeds) if options.peer_seeds else ()
        ):
            yield {"problem": name, "method": "NUTS", **run.record(reference)}


def _mixed(options: Namespace) -> None:
    rows = []
    for name in fields.MIXED_MODELS:
        load, peers = partial(fields.load_problem, options.posteriordb, name), fit_in_r(name)
        runs = [measure(Job(load, PLAIN_FIT, seed)) for seed in range(min(options.seeds, 3))]
        row = {"problem": name, "seconds": pd.Series(run.seconds for run in runs).median()}
        row["warned"] = count_true(pd.Series(run.warned for run in runs))
        row |= {f"{peer} s": peers.pop(peer) for peer in ("glmmTMB", "lme4")}
        means = {site: runs[0].moments[site].mean for site in peers.index}
        row["our sds (lme4's)"] = ", ".join(f"{s} {means[s]:.3f} ({peers[s]:.3f})" for s in means)
        rows.append(row)
    print_table("Our posterior beside R's point estimates", pd.DataFrame(rows))


def _size(options: Namespace) -> None:
    rows = []
    for steps in (1000, 10_000, 100_000):
        row, moments = in_fresh_process(_fit, "local_level", 0, steps)
        exact = in_fresh_process(local_level_moments, *fields.local_level(steps).args)
        errors = moment_errors(moments, exact)._asdict()
        rows.append({"model": f"local level, {steps:,} steps", **row, **errors})
    rows.append({"model": "Poisson, 300 by 300", **in_fresh_process(_fit, "poisson_grid", 0)[0]})
    columns = ["model", "seconds", "peak_gb", "warned", "mean_error", "sd_error"]
    print_table("One fit at each size, scored by a Kalman smoother", pd.DataFrame(rows)[columns])


def _untuned(options: Namespace) -> None:
    runs = collect(_run_untuned(options), options.out / "fields_untuned.json")
    table = summarise_seeds(runs, ["model"])[["seconds", "errors", "warned"]]
    print_table("Against long chains that know nothing of fields", table.reset_index())


def _run_untuned(options: Namespace) -> Iterator[Record]:
    for name in UNTUNED:
        reference = cache.reference(name, partial(in_fresh_process, _long_chains, name))
        for seed in range(min(options.seeds, 3)):
            row, moments = in_fresh_process(_fit, name, seed)
            yield {"model": name, **row, **moment_errors(moments, reference)._asdict()}


def _model(name: str, *sizes: int) -> Callable[[], None]:
    import torch  # A worker's peak memory starts at that of this process.

    from benchmarks.problems import structured

    torch.set_default_dtype(torch.float64)
    return getattr(structured, name)(*sizes)


def _fit(name: str, seed: int, *sizes: int) -> tuple[Record, dict[str, Moments]]:
    """The draws come in blocks, as those of a large field would not fit in memory."""
    from benchmarks.trials import held_draws, try_fit

    result = (trial := try_fit(_model(name, *sizes), seed=seed)).result
    count = held_draws(result) if name != "poisson_grid" else 256
    block = min(count, 2**24 // sum(value.numel() for value in result.sample(1).values()))
    parts = [site_moments(result.sample(block)) for _ in range(count // block)]
    moments = {}
    for site in parts[0]:
        means, sds = map(np.array, zip(*(part[site] for part in parts)))
        moments[site] = Moments(means.mean(0), np.sqrt((sds**2).mean(0) + means.var(0)))
    return {**trial.record(), "peak_gb": peak_memory_gb(), "converged": result.converged}, moments


def _long_chains(name: str) -> dict[str, Moments]:
    from pyro_laplace_vi import AutoFullCovariance, ConvergenceWarning, budget, fit

    model, budget.CORRECTION_WORK = _model(name), 16 * budget.CORRECTION_WORK
    warnings.simplefilter("ignore", ConvergenceWarning)
    result = fit(model, guide=AutoFullCovariance(model), tolerance=0.07, seed=0, progress=False)
    if not result.diagnosis.adequate:
        raise RuntimeError(result.diagnosis.verdict)
    return site_moments(result.sample(result.diagnosis.num_draws))
