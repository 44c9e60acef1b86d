"""Simulation-based calibration of plain `fit`, and of its guide alone.

If the latents are drawn from the prior and the data from the model, then the rank of each true
value among draws from the right posterior is uniform.
"""

from argparse import Namespace
from collections.abc import Iterator

import numpy as np
import pandas as pd
import pyro
import torch
from scipy import stats

from benchmarks.output import Record, collect, command_parser, count_true, print_table
from benchmarks.problems.calibration import CALIBRATION
from benchmarks.trials import DTYPES, try_fit

NUM_DRAWS = 99
NUM_BINS = 10
LEVEL = 0.01
SOURCES = {"corrected": {}, "guide": {"resample": False}}
# The data's seeds start here, so that a fit never reuses the random numbers that made its truth.
FIRST_DATA_SEED = 1_000_000


def main(argv: list[str]) -> None:
    parser = command_parser("calibration", __doc__)
    parser.add_argument("--data-sets", type=int, default=200, help="for each model (default: 200)")
    parser.add_argument("--first", type=int, default=0, help="the first data set's number")
    parser.add_argument("--only", nargs="+", choices=CALIBRATION, default=list(CALIBRATION))
    parser.add_argument("--dtype", choices=DTYPES, default="float64")
    options = parser.parse_args(argv)
    if options.data_sets < 1:
        parser.error("--data-sets must be at least 1")
    torch.set_default_dtype(DTYPES[options.dtype])

    rows = []
    for name in options.only:
        fits = collect(_run(name, options), options.out / f"calibration_{name}.json")
        warned, seconds = count_true(fits["warned"]), fits["seconds"].median()
        row = {"model": name, "warned": warned, "seconds": seconds}
        for source in SOURCES:
            ranks = fits.filter(regex=f"^{source} ")
            p_values = ranks.apply(_uniformity)
            adjusted = min(1.0, len(p_values) * p_values.min())
            worst = p_values.idxmin().removeprefix(f"{source} ")
            row[f"{source} p"] = adjusted
            row[f"{source} ranks"] = "uniform" if adjusted >= LEVEL else f"not uniform ({worst})"
        rows.append(row)
    title = f"The smallest p-value over the latents, Bonferroni-adjusted and judged at {LEVEL}"
    print_table(title, pd.DataFrame(rows))


def _run(name: str, options: Namespace) -> Iterator[Record]:
    model = CALIBRATION[name]
    for seed in range(options.first, options.first + options.data_sets):
        pyro.set_rng_seed(FIRST_DATA_SEED + seed)
        trace = pyro.poutine.trace(model).get_trace()
        sites = pyro.poutine.util.prune_subsample_sites(trace).stochastic_nodes
        truth = {site: trace.nodes[site]["value"] for site in sites}
        trial = try_fit(model, truth.pop("y"), seed=seed)
        row = {"model": name, "seed": seed, **trial.record()}
        for source, keywords in SOURCES.items():
            draws = trial.result.sample(NUM_DRAWS, **keywords)
            for site, value in truth.items():
                ranks = (draws[site] < value).sum(0).flatten().tolist()
                for index, rank in enumerate(ranks):
                    row[f"{source} {site}[{index}]" if value.dim() else f"{source} {site}"] = rank
        yield row


def _uniformity(ranks: pd.Series) -> float:
    """The p-value of a chi-squared test on bins of equal width."""
    counts = np.bincount(ranks * NUM_BINS // (NUM_DRAWS + 1), minlength=NUM_BINS)
    return stats.chisquare(counts).pvalue
