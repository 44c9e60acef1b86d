"""NumPyro twins of ``pyro_models``: the same sites and the same log density."""

import numpyro
import numpyro.distributions as dist
from jax import Array, lax
from jax import numpy as jnp

from benchmarks.problems import FLAT_SCALE, FLAT_SD


def kidiq(x: Array, y: Array) -> None:
    beta = _coefficients("beta", FLAT_SD, x)
    sigma = numpyro.sample("sigma", dist.HalfCauchy(2.5))
    _observe(dist.Normal(x @ beta, sigma), y)


def sblrc(x: Array, y: Array) -> None:
    beta = _coefficients("beta", 10.0, x)
    sigma = numpyro.sample("sigma", dist.HalfNormal(10.0))
    _observe(dist.Normal(x @ beta, sigma), y)


def diamonds(x: Array, y: Array) -> None:
    b = _coefficients("b", 1.0, x)
    intercept = numpyro.sample("Intercept", dist.StudentT(3.0, 8.0, 10.0))
    sigma = numpyro.sample("sigma", dist.FoldedDistribution(dist.StudentT(3.0, 0.0, 10.0)))
    _observe(dist.Normal(intercept + x @ b, sigma), y)


def ark(lags: Array, y: Array) -> None:
    alpha = numpyro.sample("alpha", dist.Normal(0.0, 10.0))
    beta = _coefficients("beta", 10.0, lags)
    sigma = numpyro.sample("sigma", dist.HalfCauchy(2.5))
    _observe(dist.Normal(alpha + lags @ beta, sigma), y)


def mesquite(x: Array, y: Array) -> None:
    beta = _coefficients("beta", FLAT_SD, x)
    sigma = numpyro.sample("sigma", dist.HalfCauchy(FLAT_SCALE))
    _observe(dist.Normal(x @ beta, sigma), y)


def garch(sigma1: Array, y: Array) -> None:
    mu = numpyro.sample("mu", dist.Normal(0.0, FLAT_SD))
    alpha0 = numpyro.sample("alpha0", dist.HalfCauchy(FLAT_SCALE))
    alpha1 = numpyro.sample("alpha1", dist.Beta(1.0, 2.0))
    beta1 = numpyro.sample("beta1", dist.Uniform(0.0, 1.0 - alpha1))

    def step(variance: Array, previous: Array) -> tuple[Array, Array]:
        return alpha0 + alpha1 * (previous - mu) ** 2 + beta1 * variance, variance

    _, variances = lax.scan(step, sigma1**2, y)
    _observe(dist.Normal(mu, variances**0.5), y)


def eight_schools(sigma: Array, y: Array) -> None:
    mu = numpyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = numpyro.sample("tau", dist.HalfCauchy(5.0))
    with numpyro.plate("schools", len(y)):
        z = numpyro.sample("z", dist.Normal(0.0, 1.0))
        theta = numpyro.deterministic("theta", mu + tau * z)
        numpyro.sample("y", dist.Normal(theta, sigma), obs=y)


def logistic(x: Array, y: Array) -> None:
    beta = _coefficients("beta", 1.0, x)
    _observe(dist.Bernoulli(logits=x @ beta), y)


def poisson(x: Array, y: Array) -> None:
    beta = _coefficients("beta", 1.0, x)
    _observe(dist.Poisson(jnp.exp(x @ beta)), y)


def _coefficients(name: str, sd: float, x: Array) -> Array:
    return numpyro.sample(name, dist.Normal(0.0, sd).expand([x.shape[1]]).to_event(1))


def _observe(likelihood: dist.Distribution, y: Array) -> None:
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", likelihood, obs=y)


def centred_schools(sigma: Array, y: Array) -> None:
    mu = numpyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = numpyro.sample("tau", dist.HalfCauchy(5.0))
    _observe(dist.Normal(_effects("theta", mu, tau, len(y)), sigma), y)


def radon(group: Array, x: Array, y: Array, groups: int) -> None:
    sigma_y = numpyro.sample("sigma_y", dist.HalfNormal(1.0))
    _observe(dist.Normal(_varying_intercept(group, x, groups, 10.0, 1.0), sigma_y), y)


def grouped_counts(group: Array, x: Array, y: Array, groups: int) -> None:
    _observe(dist.Poisson(jnp.exp(_varying_intercept(group, x, groups, 2.0, 1.0))), y)


def grouped_binary(group: Array, x: Array, y: Array, groups: int) -> None:
    _observe(dist.Bernoulli(logits=_varying_intercept(group, x, groups, 2.0, 2.0)), y)


def varying_slopes(group: Array, x: Array, y: Array, groups: int) -> None:
    mu = numpyro.sample("mu", dist.Normal(0.0, 5.0).expand([2]).to_event(1))
    tau = numpyro.sample("tau", dist.HalfNormal(2.0).expand([2]).to_event(1))
    factor = numpyro.sample("factor", dist.LKJCholesky(2, 2.0))
    sigma = numpyro.sample("sigma", dist.HalfNormal(2.0))
    with numpyro.plate("groups", groups):
        prior = dist.MultivariateNormal(mu, scale_tril=tau[:, None] * factor)
        effects = numpyro.sample("effects", prior)[group]
    _observe(dist.Normal(effects[:, 0] + effects[:, 1] * x, sigma), y)


def crossed(subject: Array, item: Array, y: Array, subjects: int, items: int) -> None:
    mu = numpyro.sample("mu", dist.Normal(0.0, 2.0))
    tau = numpyro.sample("tau", dist.HalfNormal(2.0).expand([2]).to_event(1))
    logits = _effects("a", mu, tau[0], subjects)[subject] + _effects("b", 0.0, tau[1], items)[item]
    _observe(dist.Bernoulli(logits=logits), y)


def _varying_intercept(group: Array, x: Array, groups: int, sd: float, spread: float) -> Array:
    mu = numpyro.sample("mu_alpha", dist.Normal(0.0, sd))
    beta = numpyro.sample("beta", dist.Normal(0.0, sd))
    sigma = numpyro.sample("sigma_alpha", dist.HalfNormal(spread))
    return _effects("alpha", mu, sigma, groups)[group] + beta * x


def _effects(name: str, mean: Array | float, sd: Array, groups: int) -> Array:
    with numpyro.plate(f"{name}_groups", groups):
        return numpyro.sample(name, dist.Normal(mean, sd))
