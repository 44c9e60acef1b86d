"""Warm time of each public call, beside the same call with Pyro's AutoMultivariateNormal."""

import timeit
from collections.abc import Callable, Iterator
from functools import partial
from math import nan
from typing import Any

import pyro
import torch
from pyro.infer import SVI, Predictive
from pyro.infer.autoguide import AutoGuide, AutoMultivariateNormal

from benchmarks.methods.pyro_peers import stock_svi
from benchmarks.output import Record, collect, command_parser, print_table
from benchmarks.problems.generated import poisson_problem
from benchmarks.problems.in_pyro import Args, Model, to_pyro
from pyro_laplace_vi import AutoFullCovariance, AutoMeanField, NaturalGradient, PathwiseELBO, fit

SIZES = [(20, 2000), (200, 2000), (20, 20_000), (200, 20_000)]
GUIDES = [AutoFullCovariance, AutoMeanField]
NUM_PREDICTIONS = 500
NUM_SAMPLES = 4000

NATURAL_STEP = "svi.step, PathwiseELBO + NaturalGradient"
STOCK_STEP = "svi.step, Trace_ELBO + Adam"
SAMPLE = f"result.sample({NUM_SAMPLES})"
SUMMARY = "result.summary()"


def main(argv: list[str]) -> None:
    options = command_parser("interfaces", __doc__).parse_args(argv)
    torch.set_default_dtype(torch.float64)
    pyro.set_rng_seed(0)
    runs = collect(_run(), options.out / "interfaces.json")
    for (dim, rows), table in runs.groupby(["d", "rows"], sort=False):
        title = f"Poisson regression, d = {dim}, {rows:,} rows"
        print_table(title, table.drop(columns=["d", "rows"]))


def _run() -> Iterator[Record]:
    for dim, rows in SIZES:
        model, args = to_pyro(poisson_problem(dim, rows), torch.float64)
        peer = _time_peer(model, args)
        for guide_class in GUIDES:
            for call, ms in _time_ours(guide_class, model, args).items():
                peer_ms = peer.get(call, nan)
                labels = {"d": dim, "rows": rows, "guide": guide_class.__name__, "call": call}
                yield {**labels, "ms": ms, "Pyro ms": peer_ms, "ours / Pyro": ms / peer_ms}


def _time_ours(guide_class: type[AutoGuide], model: Model, args: Args) -> dict[str, float]:
    def new_guide() -> AutoGuide:
        pyro.clear_param_store()  # guides of one class share their parameters' names
        return guide_class(model)

    def fit_new_guide() -> Any:
        return fit(model, *args, guide=new_guide(), seed=0, progress=False)

    natural_svi = partial(SVI, optim=NaturalGradient(), loss=PathwiseELBO())
    times = {
        "fit": _milliseconds(fit_new_guide),
        NATURAL_STEP: _milliseconds(natural_svi(model, new_guide()).step, *args),
        STOCK_STEP: _milliseconds(stock_svi(model, new_guide()).step, *args),
    }
    result = fit_new_guide()
    times |= _time_predictions(model, result.guide, args)
    times[SAMPLE] = _milliseconds(result.sample, NUM_SAMPLES)
    times[SUMMARY] = _milliseconds(result.summary)
    return times


def _time_peer(model: Model, args: Args) -> dict[str, float]:
    """Pyro has one kind of step and no result object, so its nearest call stands in for each."""
    pyro.clear_param_store()
    guide = AutoMultivariateNormal(model)
    step = _milliseconds(stock_svi(model, guide).step, *args)
    sample = _milliseconds(
        Predictive(model, guide=guide, num_samples=NUM_SAMPLES, parallel=True), *args
    )
    times = {NATURAL_STEP: step, STOCK_STEP: step, SAMPLE: sample, SUMMARY: sample}
    return times | _time_predictions(model, guide, args)


def _time_predictions(model: Model, guide: AutoGuide, args: Args) -> dict[str, float]:
    x, _ = args
    predictive = partial(Predictive, model, guide=guide, num_samples=NUM_PREDICTIONS)
    return {
        f"Predictive(parallel={parallel})": _milliseconds(predictive(parallel=parallel), x, None)
        for parallel in (False, True)
    }


def _milliseconds(function: Callable[..., object], *args: object) -> float:
    call = partial(function, *args)
    call()  # the first call pays for set-up and lazy imports
    count, seconds = timeit.Timer(call).autorange()
    return 1e3 * seconds / count
