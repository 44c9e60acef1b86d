"""NumPyro twins of ``gallery``: the same posteriors, in the forms that suit NUTS.

Sites that are not to be scored start with an underscore.
"""

import numpyro.distributions as dist
from jax import Array
from jax import numpy as jnp
from numpyro import deterministic, factor, sample
from numpyro.distributions.transforms import OrderedTransform


def robust_regression(x: Array, y: Array) -> None:
    intercept = sample("intercept", dist.Normal(0.0, 500.0))
    beta = sample("beta", _normal(50.0, x.shape[1]))
    sigma = sample("sigma", dist.HalfCauchy(50.0))
    nu = sample("nu", dist.Gamma(2.0, 0.1))
    sample("y", dist.StudentT(nu, intercept + x @ beta, sigma), obs=y)


def negative_binomial(x: Array, exposure: Array, y: Array) -> None:
    intercept = sample("intercept", dist.Normal(0.0, 5.0))
    beta = sample("beta", _normal(2.0, x.shape[1]))
    phi = sample("phi", dist.Exponential(0.2))
    sample("y", dist.NegativeBinomial2(exposure * jnp.exp(intercept + x @ beta), phi), obs=y)


def ordinal(x: Array, y: Array) -> None:
    beta = sample("beta", _normal(2.0, x.shape[1]))
    sample("y", dist.OrderedLogistic(x @ beta, sample("cutpoints", _ordered(4))), obs=y)


def mixture(y: Array) -> None:
    weights = sample("weights", dist.Dirichlet(jnp.ones(3)))
    locs = sample("locs", _ordered(3))
    scales = sample("scales", dist.LogNormal(0.0, 1.0).expand([3]))
    sample("y", dist.MixtureSameFamily(dist.Categorical(weights), dist.Normal(locs, scales)), obs=y)


def local_level(y: Array) -> None:
    drift = sample("drift", dist.HalfNormal(1.0))
    sigma = sample("sigma", dist.HalfNormal(1.0))
    start = sample("start", dist.Normal(0.0, 5.0))
    steps = sample("_steps", _normal(1.0, len(y)))
    sample("y", dist.Normal(deterministic("levels", start + drift * steps.cumsum()), sigma), obs=y)


def gp_regression(x: Array, y: Array) -> None:
    variance = sample("variance", dist.LogNormal(0.0, 1.0))
    lengthscale = sample("lengthscale", dist.LogNormal(0.0, 1.0))
    noise = sample("noise", dist.LogNormal(-2.0, 1.0))
    kernel = variance * jnp.exp(-0.5 * ((x[:, None] - x) / lengthscale) ** 2)
    sample("y", dist.MultivariateNormal(0.0, kernel + (noise + 1e-6) * jnp.eye(len(x))), obs=y)


def network(x: Array, y: Array, width: int = 5) -> None:
    """Signs and labels of the hidden units are arbitrary, so only the function is scored."""
    inner, shift, outer = sample("_weights", _normal(1.0, 3, width))
    bias = sample("_bias", dist.Normal(0.0, 1.0))
    sigma = sample("sigma", dist.HalfNormal(1.0))
    mean = deterministic("mean", jnp.tanh(x[:, None] * inner + shift) @ outer + bias)
    sample("y", dist.Normal(mean, sigma), obs=y)


def survival(x: Array, time: Array, censored: Array) -> None:
    intercept = sample("intercept", dist.Normal(0.0, 5.0))
    beta = sample("beta", _normal(1.0, x.shape[1]))
    shape = sample("shape", dist.Gamma(2.0, 1.0))
    scale = jnp.exp(intercept + x @ beta)
    log_survival = -((time / scale) ** shape)
    factor("time", jnp.where(censored, log_survival, dist.Weibull(scale, shape).log_prob(time)))


def missing_covariate(x: Array, seen: Array, y: Array) -> None:
    x_loc = sample("x_loc", dist.Normal(0.0, 5.0))
    x_scale = sample("x_scale", dist.HalfNormal(2.0))
    intercept = sample("intercept", dist.Normal(0.0, 5.0))
    slope = sample("slope", dist.Normal(0.0, 5.0))
    sigma = sample("sigma", dist.HalfNormal(2.0))
    imputed = x_loc + x_scale * sample("_imputed", _normal(1.0, len(x)))
    x = deterministic("x", jnp.where(seen, x, imputed))
    sample("x_seen", dist.Normal(x_loc, x_scale).mask(seen), obs=x)
    sample("y", dist.Normal(intercept + slope * x, sigma), obs=y)


def item_response(correct: Array) -> None:
    people, items = correct.shape
    discrimination = sample("discrimination", dist.LogNormal(0.0, 0.5).expand([items]))
    difficulty = sample("difficulty", _normal(2.0, items))
    ability = sample("ability", _normal(1.0, people, 1))
    sample("correct", dist.Bernoulli(logits=discrimination * (ability - difficulty)), obs=correct)


def _normal(scale: float, *shape: int) -> dist.Distribution:
    return dist.Normal(0.0, scale).expand(shape).to_event()


def _ordered(size: int) -> dist.Distribution:
    return dist.TransformedDistribution(_normal(3.0, size), OrderedTransform())
