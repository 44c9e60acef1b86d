"""NumPyro twins of ``pyro_models``: the same sites and the same log density."""

import numpyro
import numpyro.distributions as dist
from jax import Array, lax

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


def _coefficients(name: str, sd: float, x: Array) -> Array:
    return numpyro.sample(name, dist.Normal(0.0, sd).expand([x.shape[1]]).to_event(1))


def _observe(likelihood: dist.Distribution, y: Array) -> None:
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", likelihood, obs=y)
