"""The models in Pyro. Site names are those of the reference draws."""

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from benchmarks.problems import FLAT_SCALE, FLAT_SD


def kidiq(x: Tensor, y: Tensor) -> None:
    beta = _coefficients("beta", FLAT_SD, x)
    sigma = pyro.sample("sigma", dist.HalfCauchy(2.5))
    _observe(dist.Normal(x @ beta, sigma), y)


def sblrc(x: Tensor, y: Tensor) -> None:
    beta = _coefficients("beta", 10.0, x)
    sigma = pyro.sample("sigma", dist.HalfNormal(10.0))
    _observe(dist.Normal(x @ beta, sigma), y)


def diamonds(x: Tensor, y: Tensor) -> None:
    b = _coefficients("b", 1.0, x)
    intercept = pyro.sample("Intercept", dist.StudentT(3.0, 8.0, 10.0))
    sigma = pyro.sample("sigma", dist.FoldedDistribution(dist.StudentT(3.0, 0.0, 10.0)))
    _observe(dist.Normal(intercept + x @ b, sigma), y)


def ark(lags: Tensor, y: Tensor) -> None:
    alpha = pyro.sample("alpha", dist.Normal(0.0, 10.0))
    beta = _coefficients("beta", 10.0, lags)
    sigma = pyro.sample("sigma", dist.HalfCauchy(2.5))
    _observe(dist.Normal(alpha + lags @ beta, sigma), y)


def mesquite(x: Tensor, y: Tensor) -> None:
    beta = _coefficients("beta", FLAT_SD, x)
    sigma = pyro.sample("sigma", dist.HalfCauchy(FLAT_SCALE))
    _observe(dist.Normal(x @ beta, sigma), y)


def garch(sigma1: Tensor, y: Tensor) -> None:
    mu = pyro.sample("mu", dist.Normal(0.0, FLAT_SD))
    alpha0 = pyro.sample("alpha0", dist.HalfCauchy(FLAT_SCALE))
    alpha1 = pyro.sample("alpha1", dist.Beta(1.0, 2.0))
    # Pyro's guides freeze this support at their first trace and then draw outside it, which
    # validation would turn into an exception and leave that peer with no time to report.
    beta1 = pyro.sample("beta1", dist.Uniform(0.0, 1.0 - alpha1, validate_args=False))
    variances = [sigma1**2]
    for previous in y[:-1]:
        variances.append(alpha0 + alpha1 * (previous - mu) ** 2 + beta1 * variances[-1])
    _observe(dist.Normal(mu, torch.stack(variances).sqrt()), y)


def eight_schools(sigma: Tensor, y: Tensor) -> None:
    mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = pyro.sample("tau", dist.HalfCauchy(5.0))
    with pyro.plate("schools", len(y)):
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
        theta = pyro.deterministic("theta", mu + tau * z, event_dim=0)
        pyro.sample("y", dist.Normal(theta, sigma), obs=y)


def logistic(x: Tensor, y: Tensor) -> None:
    beta = _coefficients("beta", 1.0, x)
    _observe(dist.Bernoulli(logits=x @ beta), y)


def poisson(x: Tensor, y: Tensor) -> None:
    beta = _coefficients("beta", 1.0, x)
    _observe(dist.Poisson((x @ beta).exp()), y)


def _coefficients(name: str, sd: float, x: Tensor) -> Tensor:
    return pyro.sample(name, dist.Normal(0.0, sd).expand([x.shape[1]]).to_event(1))


def _observe(likelihood: dist.Distribution, y: Tensor) -> None:
    with pyro.plate("rows", len(y)):
        pyro.sample("y", likelihood, obs=y)


def centred_schools(sigma: Tensor, y: Tensor) -> None:
    mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = pyro.sample("tau", dist.HalfCauchy(5.0))
    _observe(dist.Normal(_effects("theta", mu, tau, len(y)), sigma), y)


def radon(group: Tensor, x: Tensor, y: Tensor, groups: int) -> None:
    sigma_y = pyro.sample("sigma_y", dist.HalfNormal(1.0))
    _observe(dist.Normal(_varying_intercept(group, x, groups, 10.0, 1.0), sigma_y), y)


def grouped_counts(group: Tensor, x: Tensor, y: Tensor, groups: int) -> None:
    _observe(dist.Poisson(_varying_intercept(group, x, groups, 2.0, 1.0).exp()), y)


def grouped_binary(group: Tensor, x: Tensor, y: Tensor, groups: int) -> None:
    _observe(dist.Bernoulli(logits=_varying_intercept(group, x, groups, 2.0, 2.0)), y)


def varying_slopes(group: Tensor, x: Tensor, y: Tensor, groups: int) -> None:
    mu = pyro.sample("mu", dist.Normal(0.0, 5.0).expand([2]).to_event(1))
    tau = pyro.sample("tau", dist.HalfNormal(2.0).expand([2]).to_event(1))
    factor = pyro.sample("factor", dist.LKJCholesky(2, 2.0))
    sigma = pyro.sample("sigma", dist.HalfNormal(2.0))
    with pyro.plate("groups", groups):
        prior = dist.MultivariateNormal(mu, scale_tril=tau[:, None] * factor)
        effects = pyro.sample("effects", prior)[group]
    _observe(dist.Normal(effects[:, 0] + effects[:, 1] * x, sigma), y)


def crossed(subject: Tensor, item: Tensor, y: Tensor, subjects: int, items: int) -> None:
    mu = pyro.sample("mu", dist.Normal(0.0, 2.0))
    tau = pyro.sample("tau", dist.HalfNormal(2.0).expand([2]).to_event(1))
    logits = _effects("a", mu, tau[0], subjects)[subject] + _effects("b", 0.0, tau[1], items)[item]
    _observe(dist.Bernoulli(logits=logits), y)


def _varying_intercept(group: Tensor, x: Tensor, groups: int, sd: float, spread: float) -> Tensor:
    mu = pyro.sample("mu_alpha", dist.Normal(0.0, sd))
    beta = pyro.sample("beta", dist.Normal(0.0, sd))
    sigma = pyro.sample("sigma_alpha", dist.HalfNormal(spread))
    return _effects("alpha", mu, sigma, groups)[group] + beta * x


def _effects(name: str, mean: Tensor | float, sd: Tensor, groups: int) -> Tensor:
    with pyro.plate(f"{name}_groups", groups):
        return pyro.sample(name, dist.Normal(mean, sd))
