"""Time and memory of each public call with each guide, beside Pyro's AutoMultivariateNormal."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from math import nan
from typing import NamedTuple

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, Predictive
from pyro.infer.autoguide import AutoGuide, AutoMultivariateNormal
from torch import Tensor

from benchmarks.memory import peak_mb, reset_peak
from benchmarks.methods.pyro_peers import stock_svi
from benchmarks.output import Record, collect, command_parser, print_table
from benchmarks.problems.generated import logistic_problem
from benchmarks.problems.in_pyro import Args, Model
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
ROWS_PER_LATENT = 100
NUM_STEPS = 200
NUM_PARTICLES = 32
NUM_PREDICTIONS = 200
NUM_SAMPLES = 4000
MIN_SECONDS = 0.3  # A faster call is repeated for this long.
SLOW_SECONDS = 2.0  # A slower call is made once: its set-up is a small share of it.

NATURAL_STEP = f"svi.step, PathwiseELBO({NUM_PARTICLES}) + NaturalGradient"
STOCK_STEP = "svi.step, Trace_ELBO(1) + Adam"
SAMPLE = f"result.sample({NUM_SAMPLES})"
SUMMARY = "result.summary()"


class Cost(NamedTuple):
    ms: float = nan
    mb: float = nan


def counts(groups: int, group: Tensor, x: Tensor, y: Tensor | None) -> None:
    """Poisson counts with varying intercepts. It broadcasts, for Predictive(parallel=True)."""
    mu = pyro.sample("mu", dist.Normal(0.0, 2.0))
    beta = pyro.sample("beta", dist.Normal(0.0, 2.0))
    tau = pyro.sample("tau", dist.HalfNormal(1.0))
    with pyro.plate("groups", groups):
        alpha = pyro.sample("alpha", dist.Normal(mu, tau))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Poisson((alpha[..., group] + beta * x).exp()), obs=y)


def logistic(x: Tensor, y: Tensor | None) -> None:
    """Every coefficient meets every row, so the information is dense."""
    beta = pyro.sample("beta", dist.Normal(0.0, 1.0).expand([x.shape[1]]).to_event(1))
    logits = (beta.squeeze(-2) if beta.dim() > 1 else beta) @ x.T
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Bernoulli(logits=logits), obs=y)


def main(argv: list[str]) -> None:
    parser = command_parser("interfaces", __doc__)
    parser.add_argument(
        "--sizes", nargs="+", type=int, default=[20, 200], help="groups or coefficients (20 200)"
    )
    options = parser.parse_args(argv)
    torch.set_default_dtype(torch.float64)
    runs = collect(_run(options.sizes), options.out / "interfaces.json")
    print_table(f"{ROWS_PER_LATENT} rows a latent: warm time, and rise in peak memory", runs)


def _run(sizes: list[int]) -> Iterator[Record]:
    for model, size in product((counts, logistic), sizes):
        args = generate(model, size)
        peers = _peer_costs(model, args)
        for guide_class in GUIDES:
            for call, cost in _our_costs(model, guide_class, args).items():
                peer = peers.get(call, Cost())
                yield {
                    "model": model.__name__,
                    "size": size,
                    "guide": guide_class.__name__,
                    "call": call,
                    "ms": cost.ms,
                    "Pyro ms": peer.ms,
                    "ours / Pyro": cost.ms / peer.ms,
                    "MB": cost.mb,
                    "Pyro MB": peer.mb,
                }


def generate(model: Model, size: int) -> Args:
    if model is logistic:
        return tuple(map(torch.as_tensor, logistic_problem(size, ROWS_PER_LATENT * size).args))
    pyro.set_rng_seed(0)
    group = torch.arange(size).repeat_interleave(ROWS_PER_LATENT)
    x, alpha = torch.randn(len(group)), 0.5 * torch.randn(size)
    return size, group, x, torch.poisson((alpha[group] + 0.4 * x).exp())


def _new(model: Model, guide_class: type[AutoGuide]) -> AutoGuide:
    pyro.clear_param_store()  # Guides of one class share their parameters' names.
    pyro.set_rng_seed(0)
    return guide_class(model)


def _our_costs(model: Model, guide_class: type[AutoGuide], args: Args) -> dict[str, Cost]:
    new, result = partial(_new, model, guide_class), None

    def fit_anew() -> None:
        nonlocal result
        result = fit(model, *args, guide=new(), seed=0, progress=False)

    return {
        STOCK_STEP: _step_cost(stock_svi(model, new()), args),
        NATURAL_STEP: _step_cost(
            SVI(model, new(), NaturalGradient(), PathwiseELBO(NUM_PARTICLES)), args
        ),
        "fit": _cost(fit_anew),
        **_prediction_costs(model, result.guide, args),
        SAMPLE: _cost(result.sample, NUM_SAMPLES),
        SUMMARY: _cost(result.summary),
    }


def _peer_costs(model: Model, args: Args) -> dict[str, Cost]:
    """Pyro has one kind of step and no result object, so its nearest call stands in for each."""
    guide = _new(model, AutoMultivariateNormal)
    step = _step_cost(stock_svi(model, guide), args)
    # Of the guide alone, because our draws do not run the likelihood either.
    sample = _cost(Predictive(guide, num_samples=NUM_SAMPLES, parallel=True), *args)
    costs = {NATURAL_STEP: step, STOCK_STEP: step, SAMPLE: sample, SUMMARY: sample}
    return costs | _prediction_costs(model, guide, args)


def _prediction_costs(model: Model, guide: AutoGuide, args: Args) -> dict[str, Cost]:
    predictive = partial(Predictive, model, guide=guide, num_samples=NUM_PREDICTIONS)
    return {
        f"Predictive(parallel={parallel})": _cost(predictive(parallel=parallel), *args[:-1], None)
        for parallel in (False, True)
    }


def _step_cost(svi: SVI, args: Args) -> Cost:
    """The mean over a whole loop, since some guides do more at some steps, and while they move."""
    svi.step(*args)
    ms, mb = _measure(lambda: [svi.step(*args) for _ in range(NUM_STEPS)], 0.0)
    return Cost(ms / NUM_STEPS, mb)


def _cost(function: Callable[..., object], *args: object) -> Cost:
    call = partial(function, *args)
    first = _measure(call, 0.0)  # It pays for set-up and lazy imports.
    return first if first.ms > 1e3 * SLOW_SECONDS else _measure(call, MIN_SECONDS)


def _measure(call: Callable[[], object], min_seconds: float) -> Cost:
    reset_peak()
    before, start, count, seconds = peak_mb(), time.perf_counter(), 0, 0.0
    while seconds <= min_seconds:
        call()
        count, seconds = count + 1, time.perf_counter() - start
    return Cost(1e3 * seconds / count, peak_mb() - before)
