"""NumPyro twins of ``pyro_fields``: the same sites and the same log density."""

import numpyro
import numpyro.distributions as dist
from jax import Array
from jax import numpy as jnp

from benchmarks.problems.fields import ELECTION_FACTORS
from benchmarks.problems.numpyro_shapes import vector


def local_level(y: Array) -> None:
    drift, sigma = (numpyro.sample(name, dist.HalfNormal(1.0)) for name in ("drift", "sigma"))
    level = vector("level", len(y), 1e3)
    numpyro.factor("walk", dist.Normal(0.0, drift).log_prob(jnp.diff(level)).sum())
    numpyro.sample("y", dist.Normal(level, sigma).to_event(1), obs=y)


def volatility(y: Array) -> None:
    mu = numpyro.sample("mu", dist.Normal(0.0, 5.0))
    phi = numpyro.sample("phi", dist.Beta(20.0, 1.5))
    sigma = numpyro.sample("sigma", dist.HalfNormal(1.0))
    h = vector("h", len(y), 1e3)
    numpyro.factor("start", dist.Normal(mu, sigma / jnp.sqrt(1 - phi**2)).log_prob(h[0]))
    numpyro.factor("steps", dist.Normal(mu + phi * (h[:-1] - mu), sigma).log_prob(h[1:]).sum())
    numpyro.sample("y", dist.Normal(0.0, jnp.exp(h / 2)).to_event(1), obs=y)


def verbagg(x: Array, y: Array, *factors: Array | int) -> None:
    logits = _mixed_mean(x, ["id", "item"], factors)
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", dist.Bernoulli(logits=logits), obs=y)


def irt_2pl(y: Array) -> None:
    sds = {k: numpyro.sample(f"sigma_{k}", dist.HalfCauchy(2.0)) for k in ("theta", "a", "b")}
    mu_b = numpyro.sample("mu_b", dist.Normal(0.0, 5.0))
    items, people = (
        numpyro.plate("items", len(y), dim=-2),
        numpyro.plate("people", y.shape[1], dim=-1),
    )
    with people:
        theta = numpyro.sample("theta", dist.Normal(0.0, sds["theta"]))
    with items:
        a = numpyro.sample("a", dist.LogNormal(0.0, sds["a"]))
        b = numpyro.sample("b", dist.Normal(mu_b, sds["b"]))
    with items, people:
        numpyro.sample("y", dist.Bernoulli(logits=a * (theta - b)), obs=y)


def election88(x: Array, y: Array, *factors: Array | int) -> None:
    logits = x @ vector("beta", 5, 100.0)
    for name, codes, count in zip(ELECTION_FACTORS, factors[::2], factors[1::2]):
        sigma = numpyro.sample(f"sigma_{name}", dist.Uniform(0.0, 100.0))
        logits = logits + _effects(name, count, sigma)[codes]
    with numpyro.plate("voters", len(y)):
        numpyro.sample("y", dist.Bernoulli(logits=logits), obs=y)


def bym2(left: Array, right: Array, scaling: Array, exposure: Array, y: Array) -> None:
    beta0 = numpyro.sample("beta0", dist.Normal(0.0, 1.0))
    sigma = numpyro.sample("sigma", dist.HalfNormal(1.0))
    rho = numpyro.sample("rho", dist.Beta(0.5, 0.5))
    phi = numpyro.sample("phi", dist.ImproperUniform(dist.constraints.real, (), y.shape))
    numpyro.factor("icar", -0.5 * jnp.square(phi[left] - phi[right]).sum())
    numpyro.factor("zero_sum", dist.Normal(0.0, 0.001 * len(y)).log_prob(phi.sum()))
    with numpyro.plate("tracts", len(y)):
        theta = numpyro.sample("theta", dist.Normal(0.0, 1.0))
        effect = jnp.sqrt(1 - rho) * theta + jnp.sqrt(rho / scaling) * phi
        numpyro.sample("y", dist.Poisson(exposure * jnp.exp(beta0 + sigma * effect)), obs=y)


def _mixed_mean(x: Array, names: list[str], factors: tuple[Array | int, ...]) -> Array:
    mean = numpyro.sample("a", dist.Normal(0.0, 5.0)) + x @ vector("b", x.shape[1], 2.0)
    for name, codes, count in zip(names, factors[::2], factors[1::2]):
        mean = (
            mean + _effects(name, count, numpyro.sample(f"sd_{name}", dist.HalfNormal(1.0)))[codes]
        )
    return mean


def _effects(name: str, count: int, sd: Array) -> Array:
    with numpyro.plate(f"{name}_levels", count):
        return numpyro.sample(name, dist.Normal(0.0, sd))
