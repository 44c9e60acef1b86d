"""Time series, maps and crossed effects, in Pyro. Their data are in ``fields``."""

import pyro
import pyro.distributions as dist
from torch import Tensor

from benchmarks.problems.fields import ELECTION_FACTORS
from benchmarks.problems.pyro_shapes import vector


def local_level(y: Tensor) -> None:
    """A random walk seen with noise."""
    drift, sigma = (pyro.sample(name, dist.HalfNormal(1.0)) for name in ("drift", "sigma"))
    level = vector("level", len(y), 1e3)
    pyro.factor("walk", dist.Normal(0.0, drift).log_prob(level.diff()).sum())
    pyro.sample("y", dist.Normal(level, sigma).to_event(1), obs=y)


def volatility(y: Tensor) -> None:
    """Stochastic volatility, centred."""
    mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
    phi = pyro.sample("phi", dist.Beta(20.0, 1.5))
    sigma = pyro.sample("sigma", dist.HalfNormal(1.0))
    h = vector("h", len(y), 1e3)
    pyro.factor("start", dist.Normal(mu, sigma / (1 - phi**2).sqrt()).log_prob(h[0]))
    pyro.factor("steps", dist.Normal(mu + phi * (h[:-1] - mu), sigma).log_prob(h[1:]).sum())
    pyro.sample("y", dist.Normal(0.0, (h / 2).exp()).to_event(1), obs=y)


def verbagg(x: Tensor, y: Tensor, *factors: Tensor | int) -> None:
    """Binary answers of people to items."""
    logits = _mixed_mean(x, ["id", "item"], factors)
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Bernoulli(logits=logits), obs=y)


def insteval(x: Tensor, y: Tensor, *factors: Tensor | int) -> None:
    """Students' ratings of lecturers in departments."""
    mean = _mixed_mean(x, ["s", "d", "dept"], factors)
    sigma = pyro.sample("sigma", dist.HalfNormal(2.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(mean, sigma), obs=y)


def irt_2pl(y: Tensor) -> None:
    """People by items, each of which has a difficulty and a slope."""
    sds = {k: pyro.sample(f"sigma_{k}", dist.HalfCauchy(2.0)) for k in ("theta", "a", "b")}
    mu_b = pyro.sample("mu_b", dist.Normal(0.0, 5.0))
    items, people = pyro.plate("items", len(y), dim=-2), pyro.plate("people", y.shape[1], dim=-1)
    with people:
        theta = pyro.sample("theta", dist.Normal(0.0, sds["theta"]))
    with items:
        a = pyro.sample("a", dist.LogNormal(0.0, sds["a"]))
        b = pyro.sample("b", dist.Normal(mu_b, sds["b"]))
    with items, people:
        pyro.sample("y", dist.Bernoulli(logits=a * (theta - b)), obs=y)


def election88(x: Tensor, y: Tensor, *factors: Tensor | int) -> None:
    """Votes, under five crossed factors."""
    logits = x @ vector("beta", 5, 100.0)
    for name, codes, count in zip(ELECTION_FACTORS, factors[::2], factors[1::2]):
        sigma = pyro.sample(f"sigma_{name}", dist.Uniform(0.0, 100.0))
        logits = logits + _effects(name, count, sigma)[codes]
    with pyro.plate("voters", len(y)):
        pyro.sample("y", dist.Bernoulli(logits=logits), obs=y)


def bym2(left: Tensor, right: Tensor, scaling: Tensor, exposure: Tensor, y: Tensor) -> None:
    """Accidents by tract, under an intrinsic autoregression with a soft zero sum."""
    beta0 = pyro.sample("beta0", dist.Normal(0.0, 1.0))
    sigma = pyro.sample("sigma", dist.HalfNormal(1.0))
    rho = pyro.sample("rho", dist.Beta(0.5, 0.5))
    phi = pyro.sample("phi", dist.ImproperUniform(dist.constraints.real, (), y.shape))
    pyro.factor("icar", -0.5 * (phi[left] - phi[right]).square().sum())
    pyro.factor("zero_sum", dist.Normal(0.0, 0.001 * len(y)).log_prob(phi.sum()))
    with pyro.plate("tracts", len(y)):
        theta = pyro.sample("theta", dist.Normal(0.0, 1.0))
        effect = (1 - rho).sqrt() * theta + (rho / scaling).sqrt() * phi
        pyro.sample("y", dist.Poisson(exposure * (beta0 + sigma * effect).exp()), obs=y)


def _mixed_mean(x: Tensor, names: list[str], factors: tuple[Tensor | int, ...]) -> Tensor:
    mean = pyro.sample("a", dist.Normal(0.0, 5.0)) + x @ vector("b", x.shape[1], 2.0)
    for name, codes, count in zip(names, factors[::2], factors[1::2]):
        mean = mean + _effects(name, count, pyro.sample(f"sd_{name}", dist.HalfNormal(1.0)))[codes]
    return mean


def _effects(name: str, count: int, sd: Tensor) -> Tensor:
    with pyro.plate(f"{name}_levels", count):
        return pyro.sample(name, dist.Normal(0.0, sd))
