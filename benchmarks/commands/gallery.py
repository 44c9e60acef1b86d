"""Plain `fit` on ten tutorial-style models: is each right against NUTS, or else flagged?"""

import sys
import time
import warnings
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial

import jax
import numpy as np
import numpyro
import pandas as pd
import torch
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS, init_to_median

from benchmarks import cache
from benchmarks.output import Record, collect, command_parser, print_table
from benchmarks.problems import gallery_numpyro
from benchmarks.problems.gallery import GALLERY, Data
from benchmarks.scores import (
    Moments,
    draw_errors,
    site_moments,
)
from benchmarks.trials import held_draws
from pyro_laplace_vi import ConvergenceWarning, ModelError, PoorFitWarning, fit

MAX_ERROR = 0.25
VERDICTS = {True: "adequate", False: "poor", None: "unsure"}


def main(argv: list[str]) -> None:
    parser = command_parser("gallery", __doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=GALLERY, default=list(GALLERY))
    options = parser.parse_args(argv)
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float64)
    numpyro.enable_x64()

    runs = collect(_run(options), options.out / "gallery.json")
    columns = dict.fromkeys(runs.columns.drop(["model", "seed", "message"]), _distinct)
    numbers = {"seconds": "median", "mean_error": "max", "sd_error": "max"}
    columns |= {name: how for name, how in numbers.items() if name in runs}
    table = runs.groupby("model", sort=False).agg(columns).reset_index()
    print_table("Median seconds, and worst errors over seeds", table)


def _run(options: Namespace) -> Iterator[Record]:
    for name in options.only:
        model, generate = GALLERY[name]
        data = generate(np.random.default_rng(0))
        reference = cache.reference(name, partial(_nuts, name, data))
        for seed in range(options.seeds):
            yield {"model": name, "seed": seed, **_trial(model, data, seed, reference)}


def _trial(
    model: Callable[..., None], data: Data, seed: int, reference: dict[str, Moments]
) -> Record:
    start = time.perf_counter()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = fit(model, *map(torch.as_tensor, data), seed=seed, progress=False)
        except ModelError as error:
            return {"outcome": "refused", "message": str(error)}
    seconds = time.perf_counter() - start
    warned = any(issubclass(w.category, ConvergenceWarning | PoorFitWarning) for w in caught)
    errors = draw_errors(result.sample(held_draws(result), sites=list(reference)), reference)
    diagnosis = result.diagnose()
    wrong = "flagged" if warned or diagnosis.adequate is False else "WRONG AND UNFLAGGED"
    return {
        "guide": result.reason.partition(",")[0],
        "seconds": seconds,
        **errors._asdict(),
        "status": result.status.value,
        "fit warned": "yes" if warned else "no",
        "diagnose()": VERDICTS[diagnosis.adequate],
        "outcome": "right" if max(errors) <= MAX_ERROR else wrong,
        "message": str(diagnosis),
    }


def _nuts(name: str, data: Data) -> dict[str, Moments]:
    kernel = NUTS(
        getattr(gallery_numpyro, name),
        target_accept_prob=0.9,
        # Unscaled columns and summed steps are too correlated for a diagonal mass.
        dense_mass=name in ("robust_regression", "local_level"),
        init_strategy=init_to_median,
    )
    mcmc = MCMC(kernel, num_warmup=1000, num_samples=4000, progress_bar=False)
    mcmc.run(jax.random.key(0), *map(jax.device_put, data))
    draws = {s: np.asarray(x) for s, x in mcmc.get_samples().items() if not s.startswith("_")}
    # Observed entries of an imputed site are constants.
    ess = min(effective_sample_size(x[None, :, (x != x[0]).any(0)]).min() for x in draws.values())
    divergences = mcmc.get_extra_fields()["diverging"].sum()
    print(f"{name}: NUTS has least ESS {ess:.0f}, {divergences} divergences", file=sys.stderr)
    return site_moments(draws)


def _distinct(values: pd.Series) -> str:
    return ", ".join(values.fillna("-").unique())
