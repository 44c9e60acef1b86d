"""How often a fit is flagged as poor."""

import warnings
from collections.abc import Iterator
from pathlib import Path

import pyro
import pyro.distributions as dist
import torch

from benchmarks.output import Record
from benchmarks.problems.in_pyro import load_posterior
from benchmarks.quality.fits import fresh_fit
from pyro_laplace_vi import AutoFullCovariance, AutoMeanField, PoorFitWarning

NEAR_GAUSSIAN = ("kidiq", "sblrc", "diamonds", "ark")


def bimodal() -> None:
    """Two equal modes, 12 sds apart: the data tell the size of x but not its sign."""
    x = pyro.sample("x", dist.Normal(0.0, 5.0))
    pyro.sample("y", dist.Normal(x**2, 3.0), obs=torch.tensor(9.0))


def funnel() -> None:
    v = pyro.sample("v", dist.Normal(0.0, 3.0))
    pyro.sample("x", dist.Normal(0.0, (v / 2).exp()).expand([9]).to_event(1))


def rows(root: Path, seeds: int) -> Iterator[Record]:
    problems = {name: load_posterior(root, name)[:2] for name in NEAR_GAUSSIAN}
    problems |= {"bimodal": (bimodal, ()), "funnel": (funnel, ())}
    poor = [("bimodal", None), ("funnel", AutoFullCovariance), ("diamonds", AutoMeanField)]
    for name, guide_class in [*poor, *((name, None) for name in NEAR_GAUSSIAN)]:
        flagged = warned = converged = 0
        for seed in range(seeds):
            with warnings.catch_warnings(record=True, action="always") as caught:
                result = fresh_fit(*problems[name], seed, guide_class)
            warned += any(warning.category is PoorFitWarning for warning in caught)
            flagged += result.diagnose().adequate is False
            converged += result.converged
        yield {
            "target": name,
            "guide": type(result.guide).__name__,
            "should flag": "yes" if (name, guide_class) in poor else "no",
            "diagnose() flags": f"{flagged}/{seeds}",
            "fit warns": f"{warned}/{seeds}",
            "converged": f"{converged}/{seeds}",
        }
