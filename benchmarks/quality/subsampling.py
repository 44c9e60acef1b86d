"""AutoNestedLaplace in an SVI loop against `fit`: globals' mean signed errors, locals' worst."""

from collections.abc import Iterator

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI
from torch import Tensor

from benchmarks.output import Record
from benchmarks.problems.grouped import generated_radon
from benchmarks.problems.in_pyro import Args, to_pyro
from benchmarks.quality.fits import fresh_fit
from benchmarks.scores import NUM_DRAWS, Moments, moment_errors, site_moments
from pyro_laplace_vi import AutoNestedLaplace, NaturalGradient, PathwiseELBO
from pyro_laplace_vi.gaussian.draws import standard_normal
from pyro_laplace_vi.model.program import Program
from pyro_laplace_vi.model.values import site_values

GROUPS, STEPS, SEEDS = 100, 600, 10
LOCAL = "alpha"
# The rows and the groups in a minibatch. None is all of them.
MINIBATCHES = {"all rows": (None, None), "10% of rows": (100, None), "10% of groups": (None, 10)}


def radon(
    group: Tensor, x: Tensor, y: Tensor, size: int, rows: int | None, groups: int | None
) -> None:
    """`pyro_models.radon` with minibatches. Each group has as many rows, and they are adjacent."""
    sigma_y = pyro.sample("sigma_y", dist.HalfNormal(1.0))
    mu = pyro.sample("mu_alpha", dist.Normal(0.0, 10.0))
    beta = pyro.sample("beta", dist.Normal(0.0, 10.0))
    sigma = pyro.sample("sigma_alpha", dist.HalfNormal(1.0))
    with pyro.plate("groups", size, subsample_size=groups) as chosen:
        alpha = pyro.sample(LOCAL, dist.Normal(mu, sigma))
        if groups:
            x, y = (column.view(size, -1)[chosen] for column in (x, y))
            pyro.sample("y", dist.Normal(alpha[:, None] + beta * x, sigma_y).to_event(1), obs=y)
            return
    with pyro.plate("rows", len(y), subsample_size=rows) as chosen:
        mean = alpha[group[chosen]] + beta * x[chosen]
        pyro.sample("y", dist.Normal(mean, sigma_y), obs=y[chosen])


def rows() -> Iterator[Record]:
    model, args = to_pyro(generated_radon(GROUPS), torch.float64)
    globals_ = site_moments(fresh_fit(model, args, 0).sample(NUM_DRAWS))
    locals_ = {LOCAL: globals_.pop(LOCAL)}
    for label, minibatch in MINIBATCHES.items():
        fits = [_train((*args, *minibatch), seed) for seed in range(SEEDS)]
        means, sds = {}, {}
        for site, (mean, sd) in globals_.items():
            means[site] = _average([(fit[site].mean - mean) / sd for fit in fits])
            sds[site] = _average([np.log(fit[site].sd / sd) for fit in fits])
        worst = map(max, zip(*(moment_errors(fit, locals_) for fit in fits)))
        for error, signed, local in zip(("mean, in sds", "log sd"), (means, sds), worst):
            yield {"minibatch": label, "error": error, **signed, "worst local": local}


def _average(errors: list[float]) -> str:
    """With its standard error, because the last step's noise is not bias."""
    return f"{np.mean(errors):+.2f} ± {np.std(errors, ddof=1) / len(errors) ** 0.5:.2f}"


def _train(args: Args, seed: int) -> dict[str, Moments]:
    pyro.clear_param_store()
    pyro.set_rng_seed(seed)
    guide = AutoNestedLaplace(radon)
    svi = SVI(radon, guide, NaturalGradient(), PathwiseELBO())
    for _ in range(STEPS):
        svi.step(*args)
    # Calling the guide would give only a minibatch of the groups.
    with torch.no_grad():
        points = guide.posterior().draw(standard_normal(NUM_DRAWS, guide.centre()))
    names = list(guide.layout.sites)
    return site_moments(site_values(Program(radon, args, {}), guide.layout, points, names))
