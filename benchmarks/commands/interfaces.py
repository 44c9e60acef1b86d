"""Time and memory of each public call with each guide, beside Pyro's AutoMultivariateNormal."""

import ctypes
import gc
import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from math import nan
from pathlib import Path
from typing import NamedTuple

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, Predictive
from pyro.infer.autoguide import AutoGuide, AutoMultivariateNormal
from torch import Tensor

from benchmarks.methods.pyro_peers import stock_svi
from benchmarks.output import Record, collect, command_parser, print_table
from benchmarks.problems.in_pyro import Args
from pyro_laplace_vi import (
    AutoFullCovariance,
    AutoLaplaceFamily,
    AutoMeanField,
    AutoNestedLaplace,
    NaturalGradient,
    PathwiseELBO,
    fit,
)

GUIDES = [AutoFullCovariance, AutoMeanField, AutoLaplaceFamily, AutoNestedLaplace]
ROWS_PER_GROUP = 100
NUM_PREDICTIONS = 200
NUM_SAMPLES = 4000
MIN_SECONDS = 0.3  # A faster call is repeated for this long.
SLOW_SECONDS = 2.0  # A slower call is made once: its set-up is a small share of it.

NATURAL_STEP = "svi.step, PathwiseELBO + NaturalGradient"
STOCK_STEP = "svi.step, Trace_ELBO + Adam"
SAMPLE = f"result.sample({NUM_SAMPLES})"
SUMMARY = "result.summary()"


class Cost(NamedTuple):
    ms: float = nan
    mb: float = nan


def model(groups: int, group: Tensor, x: Tensor, y: Tensor | None) -> None:
    """Poisson counts with varying intercepts. It broadcasts, for Predictive(parallel=True)."""
    mu = pyro.sample("mu", dist.Normal(0.0, 2.0))
    beta = pyro.sample("beta", dist.Normal(0.0, 2.0))
    tau = pyro.sample("tau", dist.HalfNormal(1.0))
    with pyro.plate("groups", groups):
        alpha = pyro.sample("alpha", dist.Normal(mu, tau))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Poisson((alpha[..., group] + beta * x).exp()), obs=y)


def main(argv: list[str]) -> None:
    parser = command_parser("interfaces", __doc__)
    parser.add_argument("--groups", nargs="+", type=int, default=[20, 200], help="default: 20 200")
    options = parser.parse_args(argv)
    torch.set_default_dtype(torch.float64)
    runs = collect(_run(options.groups), options.out / "interfaces.json")
    title = f"Poisson counts, {ROWS_PER_GROUP} rows a group: warm time, and rise in peak memory"
    print_table(title, runs)


def _run(sizes: list[int]) -> Iterator[Record]:
    for groups in sizes:
        args = _generate(groups)
        peers = _peer_costs(args)
        for guide_class in GUIDES:
            for call, cost in _our_costs(guide_class, args).items():
                peer = peers.get(call, Cost())
                yield {
                    "groups": groups,
                    "guide": guide_class.__name__,
                    "call": call,
                    "ms": cost.ms,
                    "Pyro ms": peer.ms,
                    "ours / Pyro": cost.ms / peer.ms,
                    "MB": cost.mb,
                    "Pyro MB": peer.mb,
                }


def _generate(groups: int) -> Args:
    pyro.set_rng_seed(0)
    group = torch.arange(groups).repeat_interleave(ROWS_PER_GROUP)
    x, alpha = torch.randn(len(group)), 0.5 * torch.randn(groups)
    return groups, group, x, torch.poisson((alpha[group] + 0.4 * x).exp())


def _new(guide_class: type[AutoGuide]) -> AutoGuide:
    pyro.clear_param_store()  # Guides of one class share their parameters' names.
    return guide_class(model)


def _our_costs(guide_class: type[AutoGuide], args: Args) -> dict[str, Cost]:
    result = None

    def fit_anew() -> None:
        nonlocal result
        result = fit(model, *args, guide=_new(guide_class), seed=0, progress=False)

    natural_svi = partial(SVI, optim=NaturalGradient(), loss=PathwiseELBO())
    return {
        STOCK_STEP: _cost(stock_svi(model, _new(guide_class)).step, *args),
        NATURAL_STEP: _cost(natural_svi(model, _new(guide_class)).step, *args),
        "fit": _cost(fit_anew),
        **_prediction_costs(result.guide, args),
        SAMPLE: _cost(result.sample, NUM_SAMPLES),
        SUMMARY: _cost(result.summary),
    }


def _peer_costs(args: Args) -> dict[str, Cost]:
    """Pyro has one kind of step and no result object, so its nearest call stands in for each."""
    guide = _new(AutoMultivariateNormal)
    step = _cost(stock_svi(model, guide).step, *args)
    # Of the guide alone, because our draws do not run the likelihood either.
    sample = _cost(Predictive(guide, num_samples=NUM_SAMPLES, parallel=True), *args)
    costs = {NATURAL_STEP: step, STOCK_STEP: step, SAMPLE: sample, SUMMARY: sample}
    return costs | _prediction_costs(guide, args)


def _prediction_costs(guide: AutoGuide, args: Args) -> dict[str, Cost]:
    predictive = partial(Predictive, model, guide=guide, num_samples=NUM_PREDICTIONS)
    return {
        f"Predictive(parallel={parallel})": _cost(predictive(parallel=parallel), *args[:-1], None)
        for parallel in (False, True)
    }


def _cost(function: Callable[..., object], *args: object) -> Cost:
    call = partial(function, *args)
    first = _measure(call, 0.0)  # It pays for set-up and lazy imports.
    return first if first.ms > 1e3 * SLOW_SECONDS else _measure(call, MIN_SECONDS)


def _measure(call: Callable[[], object], min_seconds: float) -> Cost:
    _reset_peak()
    before, start, count, seconds = _peak_mb(), time.perf_counter(), 0, 0.0
    while seconds <= min_seconds:
        call()
        count, seconds = count + 1, time.perf_counter() - start
    return Cost(1e3 * seconds / count, _peak_mb() - before)


def _reset_peak() -> None:
    gc.collect()
    with suppress(OSError):
        # Memory that the allocator has kept could be reused without raising the peak.
        ctypes.CDLL("libc.so.6").malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")


def _peak_mb() -> float:
    """NaN except on Linux."""
    status = Path("/proc/self/status")
    if not status.exists():
        return nan
    return int(re.search(r"VmHWM:\s*(\d+)", status.read_text())[1]) * 1024 / 1e6
