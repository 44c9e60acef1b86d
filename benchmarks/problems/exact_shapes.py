"""Posteriors whose awkward features are known exactly: two modes, a funnel and a heavy tail."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from scipy import special, stats

from benchmarks.scores import Moments

HEAVY_SHARE = 0.7
_PRIOR_SD = 10.0
_PREDICTIVE_SD = math.hypot(_PRIOR_SD, 1.0)
# The prior shrinks both the modes and their sds. This offset leaves them 20 sds apart.
_OFFSET = 10 * _PREDICTIVE_SD / _PRIOR_SD


def two_modes(size: int) -> None:
    """Two Gaussian modes on the main diagonal. The heavier one has positive coordinates."""
    x = pyro.sample("x", dist.Normal(0.0, _PRIOR_SD).expand([size]).to_event(1))
    shift = _OFFSET / math.sqrt(size)
    weights = dist.Categorical(torch.tensor([HEAVY_SHARE, 1 - HEAVY_SHARE]))
    components = dist.Normal(torch.stack([x - shift, x + shift], -2), 1.0).to_event(1)
    pyro.sample("y", dist.MixtureSameFamily(weights, components), obs=torch.zeros(size))


def two_modes_log_evidence(size: int) -> float:
    return size * stats.norm.logpdf(_OFFSET / math.sqrt(size), scale=_PREDICTIVE_SD)


def funnel() -> None:
    """Neal's funnel in 10 dimensions."""
    v = pyro.sample("v", dist.Normal(0.0, 3.0))
    with pyro.plate("coordinates", 9):
        pyro.sample("x", dist.Normal(0.0, torch.exp(v / 2)))


def opaque_funnel() -> None:
    """The same density as a factor, so that no method can read the scale of x from its site."""
    v = pyro.sample("v", dist.Normal(0.0, 3.0))
    x = pyro.sample("x", dist.ImproperUniform(dist.constraints.real, (), (9,)))
    pyro.factor("funnel", dist.Normal(0.0, torch.exp(v / 2)).log_prob(x).sum())


def _funnel_cdf(x: np.ndarray) -> np.ndarray:
    nodes, weights = np.polynomial.hermite_e.hermegauss(101)
    return stats.norm.cdf(x[..., None] / np.exp(3 * nodes / 2)) @ weights / weights.sum()


def lone_student() -> None:
    """One Student-t with 3 degrees of freedom among 20 Gaussians."""
    pyro.sample("t", dist.StudentT(3.0))
    pyro.sample("x", dist.Normal(0.0, 1.0).expand([20]).to_event(1))


class Tails(NamedTuple):
    """A model, and the marginal distribution function of each site. The first site is shown."""

    model: Callable[[], None]
    cdfs: dict[str, Callable[[np.ndarray], np.ndarray]]
    upper_quantile: float  # the first site's, at 95%; it is symmetric about zero


_FUNNEL = Tails(funnel, {"v": stats.norm(0, 3).cdf, "x": _funnel_cdf}, stats.norm(0, 3).ppf(0.95))
TAILS = {
    "funnel": _FUNNEL,
    "opaque_funnel": _FUNNEL._replace(model=opaque_funnel),
    "lone_student": Tails(
        lone_student, {"t": stats.t(3).cdf, "x": stats.norm.cdf}, stats.t(3).ppf(0.95)
    ),
}


def latent_ar1_moments(y: np.ndarray) -> dict[str, Moments]:
    """The scalars of the shape `latent_ar1`, on a grid. The series and its mean are Gaussian."""
    # Far tails of the mean come from correlations near 1, so the grid is finer there.
    levels, scales = np.linspace(-3, 7, 200), np.arange(0.01, 9, 0.02)
    tau, sigma = np.meshgrid(scales, scales[scales < 2], indexing="ij")
    lags, parts = abs(np.subtract.outer(*[np.arange(len(y))] * 2)), []
    for phi in np.tanh(levels):
        spectrum, basis = np.linalg.eigh(phi**lags)
        inverses = 1 / (tau[..., None] ** 2 * spectrum + sigma[..., None] ** 2)
        ones, data = basis.sum(0), y @ basis
        precision, pull = inverses @ ones**2 + 1 / 5**2, inverses @ (ones * data)
        deviance = inverses @ data**2 - pull**2 / precision - np.log(inverses).sum(-1)
        height = np.log(1 - phi**2) - (deviance + np.log(precision) + (tau**2 + sigma**2) / 4) / 2
        parts.append([height, pull / precision, 1 / precision, phi + 0 * tau, tau, sigma])
    heights, mu, variance, *others = np.moveaxis(parts, 1, 0).reshape(6, -1)
    weights, moments = special.softmax(heights), {}
    for site, x in zip(["mu", "phi", "tau", "sigma"], [mu, *others]):
        squares = (x - weights @ x) ** 2 + (variance if site == "mu" else 0)
        moments[site] = Moments(weights @ x, np.sqrt(weights @ squares))
    return moments
