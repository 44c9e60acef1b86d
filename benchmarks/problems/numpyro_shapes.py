"""NumPyro twins of ``pyro_shapes``: the same sites and the same log density."""

import numpyro
import numpyro.distributions as dist
from jax import Array, lax
from jax import numpy as jnp
from numpyro.handlers import reparam
from numpyro.infer.reparam import CircularReparam


def robust(x: Array, y: Array) -> None:
    b = vector("b", 4, 5.0)
    sigma = numpyro.sample("sigma", dist.HalfNormal(2.0))
    nu = numpyro.sample("nu", dist.Gamma(2.0, 0.1))
    numpyro.sample("y", dist.StudentT(nu, b[0] + x @ b[1:], sigma).to_event(1), obs=y)


def emax(dose: Array, y: Array) -> None:
    e0 = numpyro.sample("e0", dist.Normal(0.0, 10.0))
    top = numpyro.sample("emax", dist.Normal(0.0, 10.0))
    ed50 = numpyro.sample("ed50", dist.LogNormal(0.0, 1.5))
    sigma = numpyro.sample("sigma", dist.HalfNormal(2.0))
    numpyro.sample("y", dist.Normal(e0 + top * dose / (ed50 + dose), sigma).to_event(1), obs=y)


def horseshoe(x: Array, y: Array) -> None:
    tau = numpyro.sample("tau", dist.HalfCauchy(0.1))
    scale = tau * numpyro.sample("lam", dist.HalfCauchy(1.0).expand([40]).to_event(1))
    beta = numpyro.deterministic("beta", vector("z", 40, 1.0) * 2 * scale / jnp.sqrt(4 + scale**2))
    sigma = numpyro.sample("sigma", dist.HalfNormal(2.0))
    numpyro.sample("y", dist.Normal(x @ beta, sigma).to_event(1), obs=y)


def two_decays(t: Array, y: Array) -> None:
    a = numpyro.sample("a", dist.LogNormal(0.0, 1.0).expand([2]).to_event(1))
    k = numpyro.sample("k", dist.LogNormal(-1.0, 1.0))
    gap = numpyro.sample("gap", dist.LogNormal(0.0, 1.0))
    sigma = numpyro.sample("sigma", dist.HalfNormal(0.5))
    mean = a[0] * jnp.exp(-(k + gap) * t) + a[1] * jnp.exp(-k * t)
    numpyro.sample("y", dist.Normal(mean, sigma).to_event(1), obs=y)


def truncated_poisson(y: Array) -> None:
    rate = jnp.exp(vector("log_rate", 6, 5.0))[:, None]
    numpyro.sample("y", dist.Poisson(rate).expand([6, 15]).to_event(2), obs=y)
    numpyro.factor("truncation", -15 * jnp.log(-jnp.expm1(-rate)).sum())


@reparam(config={"angle": CircularReparam()})
def von_mises(y: Array) -> None:
    """Without the reparametrisation, NumPyro would cut the circle at pi, where the mass is."""
    angle = numpyro.sample("angle", dist.VonMises(0.0, 0.1))
    kappa = numpyro.sample("kappa", dist.Gamma(2.0, 0.5))
    numpyro.deterministic("cos", jnp.cos(angle))
    numpyro.deterministic("sin", jnp.sin(angle))
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", dist.VonMises(angle, kappa), obs=y)


def sparse_dirichlet(y: Array) -> None:
    p = numpyro.sample("p", dist.Dirichlet(jnp.ones(30)))
    numpyro.sample("y", dist.Multinomial(20, p), obs=y)


def latent_ar1(y: Array) -> None:
    mu = numpyro.sample("mu", dist.Normal(0.0, 5.0))
    phi = numpyro.sample("phi", dist.Uniform(-1.0, 1.0))
    tau = numpyro.sample("tau", dist.HalfNormal(2.0))
    sigma = numpyro.sample("sigma", dist.HalfNormal(2.0))
    z = vector("z", len(y), 1.0)

    def step(state: Array, shock: Array) -> tuple[Array, Array]:
        state = phi * state + shock
        return state, state

    _, states = lax.scan(step, 0.0, z.at[1:].multiply(jnp.sqrt(1 - phi**2)))
    numpyro.sample("y", dist.Normal(mu + tau * states, sigma).to_event(1), obs=y)


def changepoint(t: Array, y: Array) -> None:
    """NUTS gets no gradient from the data for the switch time."""
    switch = numpyro.sample("switch", dist.Uniform(0.0, 100.0))
    early = numpyro.sample("early", dist.Exponential(0.5))
    late = numpyro.sample("late", dist.Exponential(0.5))
    with numpyro.plate("times", len(y)):
        numpyro.sample("y", dist.Poisson(jnp.where(t < switch, early, late)), obs=y)


def binary_panel(treated: Array, visit: Array, y: Array) -> None:
    beta = vector("beta", 3, 5.0)
    tau = numpyro.sample("tau", dist.HalfNormal(5.0))
    with numpyro.plate("patients", len(y)):
        u = numpyro.sample("u", dist.Normal(0.0, tau))
        logits = beta[0] + beta[1] * treated + beta[2] * visit + u[:, None]
        numpyro.sample("y", dist.Bernoulli(logits=logits).to_event(1), obs=y)


def gp_pois_regr(squared_gap: Array, k: Array) -> None:
    rho = numpyro.sample("rho", dist.Gamma(25.0, 4.0))
    alpha = numpyro.sample("alpha", dist.HalfNormal(2.0))
    white = vector("f_tilde", len(k), 1.0)
    cov = alpha**2 * jnp.exp(-0.5 * squared_gap / rho**2) + 1e-10 * jnp.eye(len(k))
    f = numpyro.deterministic("f", jnp.linalg.cholesky(cov) @ white)
    with numpyro.plate("rows", len(k)):
        numpyro.sample("k", dist.Poisson(jnp.exp(f)), obs=k)


def one_compartment(dose: int, volume: int, y: Array) -> None:
    names = "k_a", "K_m", "V_m", "sigma"
    k_a, k_m, v_m, sigma = (numpyro.sample(name, dist.HalfCauchy(1.0)) for name in names)

    def rate(t: Array, c: Array) -> Array:
        return (dose * k_a * jnp.exp(-k_a * t) - v_m * c / (k_m + c)) / volume

    h = 0.125

    def step(c: Array, t: Array) -> tuple[Array, Array]:
        k1 = rate(t, c)
        k2 = rate(t + h / 2, c + h / 2 * k1)
        k3 = rate(t + h / 2, c + h / 2 * k2)
        k4 = rate(t + h, c + h * k3)
        c = c + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        return c, c

    _, path = lax.scan(step, 0.0, h * jnp.arange(4 * len(y)))
    with numpyro.plate("times", len(y)):
        numpyro.sample("C_hat", dist.LogNormal(jnp.log(path[3::4]), sigma), obs=y)


def surgical(operations: Array, deaths: Array) -> None:
    mu = numpyro.sample("mu", dist.Normal(0.0, 1000.0))
    variance = numpyro.sample("sigmasq", dist.InverseGamma(0.001, 0.001))
    with numpyro.plate("hospitals", len(deaths)):
        b = numpyro.sample("b", dist.Normal(mu, jnp.sqrt(variance)))
        numpyro.sample("r", dist.Binomial(operations, logits=b), obs=deaths)


def pilots(group: Array, scenario: Array, y: Array, groups: int, scenarios: int) -> None:
    mu_a, mu_b = (numpyro.sample(f"mu_{k}", dist.Normal(0.0, 1.0)) for k in "ab")
    sigma_a, sigma_b, sigma_y = (
        numpyro.sample(f"sigma_{k}", dist.Uniform(0.0, 100.0)) for k in "aby"
    )
    with numpyro.plate("groups", groups):
        a = numpyro.sample("a", dist.Normal(10 * mu_a, sigma_a))
    with numpyro.plate("scenarios", scenarios):
        b = numpyro.sample("b", dist.Normal(10 * mu_b, sigma_b))
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", dist.Normal(a[group] + b[scenario], sigma_y), obs=y)


def vector(name: str, size: int, sd: float) -> Array:
    return numpyro.sample(name, dist.Normal(0.0, sd).expand([size]).to_event(1))
