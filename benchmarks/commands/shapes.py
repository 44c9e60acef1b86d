"""Plain `fit` on posteriors that no Gaussian fits: its accuracy, and its speed beside NUTS."""

from argparse import Namespace
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import product
from math import inf, nan
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy.special import ndtri

from benchmarks.measure import Job, measure, measure_sampler
from benchmarks.methods import PLAIN_FIT
from benchmarks.output import (
    Record,
    collect,
    command_parser,
    count_true,
    geometric_mean,
    print_table,
    summarise_seeds,
)
from benchmarks.problems import exact_shapes
from benchmarks.problems.in_pyro import Args, Model, to_pyro
from benchmarks.problems.shapes import NOISY, SHAPES, load_problem
from benchmarks.scores import NUM_DRAWS, Moments, moment_errors, read_moments
from benchmarks.trials import DTYPES, try_fit
from pyro_laplace_vi import ModelError

PEER = "numpyro-nuts"
METHODS = [PLAIN_FIT, PEER]
MAX_ERROR, MAX_NOISY_ERROR = 0.15, 0.3
MAX_SHARE_ERROR, MAX_EVIDENCE_ERROR = 0.03, 0.1
# Errors of 0.1 in both the mean and the sd would move a Gaussian's 95% quantile by about this much.
MAX_QUANTILE_ERROR = 0.25
_COUNTS = {"right, unwarned": ("right", count_true), "warned": ("warned", count_true)}


def main(argv: list[str]) -> None:
    tables = {"accuracy": _accuracy, "speed": _speed, "exact": _exact}
    parser = command_parser("shapes", __doc__)
    parser.add_argument("posteriordb", type=Path, help="the folder that holds posterior_database/")
    parser.add_argument("references", type=Path, help="the folder of moments, as <shape>.json")
    parser.add_argument("--tables", nargs="+", choices=tables, default=list(tables))
    parser.add_argument("--only", nargs="+", choices=SHAPES, default=SHAPES)
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=list(DTYPES))
    parser.add_argument("--seeds", type=int, default=10, help="for accuracy (default: 10)")
    parser.add_argument("--speed-seeds", type=int, default=3, help="for our time (default: 3)")
    parser.add_argument("--peer-seeds", type=int, default=3, help="for NUTS's time (default: 3)")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS, help="to time")
    options = parser.parse_args(argv)
    if not (options.posteriordb / "posterior_database").is_dir():
        parser.error(f"{options.posteriordb} has no posterior_database/ folder")
    for name in options.only:
        if not (options.references / f"{name}.json").is_file():
            parser.error(f"{options.references} has no {name}.json")
    if min(options.seeds, options.speed_seeds, options.peer_seeds) < 1:
        parser.error("--seeds, --speed-seeds and --peer-seeds must be at least 1")

    for table in options.tables:
        tables[table](options)


def _accuracy(options: Namespace) -> None:
    runs = collect(_score_shapes(options), options.out / "shapes_accuracy.json")
    groups = runs.groupby(["shape", "dtype"], sort=False)
    table = groups.agg(bound=("bound", "first"), **_COUNTS, seconds=("seconds", "median"))
    for title, how in {"median errors": "median", "worst errors": "max"}.items():
        errors = groups[["mean_error", "sd_error"]].agg(how)
        table[title] = errors.apply("{0.mean_error:.2f} / {0.sd_error:.2f}".format, axis=1)
    print_table("The errors of `summary()`, and median seconds in one process", table.reset_index())


def _score_shapes(options: Namespace) -> Iterator[Record]:
    for name, dtype in product(options.only, options.dtypes):
        torch.set_default_dtype(DTYPES[dtype])
        model, args = to_pyro(load_problem(options.posteriordb, name), DTYPES[dtype])
        reference = read_moments(options.references / f"{name}.json")
        bound = MAX_NOISY_ERROR if name in NOISY else MAX_ERROR
        references = {name: reference}
        if name == "latent_ar1":  # Its reference draws overstate the sd of its mean.
            exact = exact_shapes.latent_ar1_moments(args[0].double().numpy())
            references["latent_ar1, exact scalars"] = reference | exact
        for (label, reference), seed in product(references.items(), range(options.seeds)):
            row = _score(model, args, seed, reference)
            right = max(row["mean_error"], row["sd_error"]) <= bound and not row["warned"]
            labels = {"shape": label, "dtype": dtype, "seed": seed}
            yield {**labels, "bound": bound, "right": right, **row}


def _score(model: Model, args: Args, seed: int, reference: Mapping[str, Moments]) -> Record:
    try:
        trial = try_fit(model, *args, seed=seed)
    except ModelError as error:
        refusal = {"seconds": nan, "status": "refused", "warned": True, "warnings": str(error)}
        return {"mean_error": inf, "sd_error": inf, **refusal}
    rows = _by_site(trial.result.summary(sites=list(reference)))
    moments = {site: Moments(x["mean"].to_numpy(), x["sd"].to_numpy()) for site, x in rows.items()}
    return {**moment_errors(moments, reference)._asdict(), **trial.record()}


def _by_site(summary: pd.DataFrame) -> dict[str, pd.DataFrame]:
    return dict(list(summary.groupby(lambda label: label.partition("[")[0])))


def _speed(options: Namespace) -> None:
    runs = collect(_time_shapes(options), options.out / "shapes_speed.json")
    table = pd.DataFrame()
    if PLAIN_FIT in options.methods:
        ours = summarise_seeds(runs[runs["method"] == PLAIN_FIT], ["shape"])
        table["fit s"], table["fit errors"] = ours["seconds"], ours["errors"]
        table["warned"] = ours["warned"]
    if PEER in options.methods:
        peer = summarise_seeds(runs[runs["method"] == PEER], ["shape"], "compile_seconds")
        table["NUTS total s"] = peer["compile_seconds"] + peer["seconds"]
        table["NUTS sampling s"], table["NUTS errors"] = peer["seconds"], peer["errors"]
    means = []
    if set(options.methods) == set(METHODS):
        for cost in ("total", "sampling"):
            ratios = table[f"{cost} / fit"] = table[f"NUTS {cost} s"] / table["fit s"]
            means.append((f"{cost} / fit", geometric_mean(ratios), ratios.min(), ratios.count()))

    title = "Median seconds of a first fit in a fresh process, and worst errors over seeds"
    print_table(title, table.reset_index())
    if means:
        columns = ["ratio", "geometric mean", "smallest", "shapes"]
        title = "NUTS's time over ours (its total is compilation plus sampling)"
        print_table(title, pd.DataFrame(means, columns=columns))


def _time_shapes(options: Namespace) -> Iterator[Record]:
    for name in options.only:
        # The folder is part of the key of the peer's stored results.
        load = partial(load_problem, options.posteriordb.resolve(), name)
        reference = read_moments(options.references / f"{name}.json")
        if PLAIN_FIT in options.methods:
            for seed in range(options.speed_seeds):
                run = measure(Job(load, PLAIN_FIT, seed))
                yield {"shape": name, "method": PLAIN_FIT, "seed": seed, **run.record(reference)}
        if PEER in options.methods:
            for run in measure_sampler(load, PEER, options.peer_seeds):
                yield {"shape": name, "method": PEER, **run.record(reference)}


def _exact(options: Namespace) -> None:
    runs = collect(_score_modes(options), options.out / "shapes_modes.json")
    columns = {
        "median share": ("share", "median"),
        "worst share error": ("share_error", "max"),
        "worst log evidence error": ("evidence_error", "max"),
        "seconds": ("seconds", "median"),
    }
    table = runs.groupby(["dimensions", "dtype"], sort=False).agg(**_COUNTS, **columns)
    print_table("Two modes with 70% and 30% of the mass, 20 sds apart", table.reset_index())

    runs = collect(_score_tails(options), options.out / "shapes_tails.json")
    columns = {
        "median 5%": ("5%", "median"),
        "median 95%": ("95%", "median"),
        "true 95%": ("true 95%", "first"),
        "worst error": ("error", "max"),
        "seconds": ("seconds", "median"),
    }
    table = runs.groupby(["shape", "dtype"], sort=False).agg(**_COUNTS, **columns)
    title = "The first latent's quantiles, and the worst error of any latent's, in normal scores"
    print_table(title, table.reset_index())


def _score_modes(options: Namespace) -> Iterator[Record]:
    for size, dtype, seed in product((1, 5), options.dtypes, range(options.seeds)):
        torch.set_default_dtype(DTYPES[dtype])
        trial = try_fit(exact_shapes.two_modes, size, seed=seed)
        share = (trial.result.sample(NUM_DRAWS)["x"].sum(-1) > 0).double().mean().item()
        share_error = abs(share - exact_shapes.HEAVY_SHARE)
        diagnosis = trial.result.diagnosis
        log_evidence = -inf if diagnosis is None else diagnosis.log_evidence
        evidence_error = abs(log_evidence - exact_shapes.two_modes_log_evidence(size))
        close = share_error <= MAX_SHARE_ERROR and evidence_error <= MAX_EVIDENCE_ERROR
        yield {
            "dimensions": size,
            "dtype": dtype,
            "seed": seed,
            "right": close and not trial.warned,
            "share": share,
            "share_error": share_error,
            "evidence_error": evidence_error,
            **trial.record(),
        }


def _score_tails(options: Namespace) -> Iterator[Record]:
    for name, dtype, seed in product(exact_shapes.TAILS, options.dtypes, range(options.seeds)):
        torch.set_default_dtype(DTYPES[dtype])
        model, cdfs, upper_quantile = exact_shapes.TAILS[name]
        trial = try_fit(model, seed=seed)
        rows = _by_site(trial.result.summary())
        quantiles = [rows[site][["5%", "95%"]].to_numpy() for site in cdfs]
        levels = np.concatenate([cdf(x) for cdf, x in zip(cdfs.values(), quantiles)])
        # For a Gaussian latent, this is the quantile's error in sds.
        error = np.abs(ndtri(levels) - ndtri([0.05, 0.95])).max()
        yield {
            "shape": name,
            "dtype": dtype,
            "seed": seed,
            "right": error <= MAX_QUANTILE_ERROR and not trial.warned,
            "5%": quantiles[0][0, 0],
            "95%": quantiles[0][0, 1],
            "true 95%": upper_quantile,
            "error": error,
            **trial.record(),
        }
