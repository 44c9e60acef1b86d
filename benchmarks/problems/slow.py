"""Small models whose fits are mostly overhead, loops or inner solves. Each builds its own data."""

from collections.abc import Callable

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from scipy.special import expit

Model = Callable[[], None]


def mixture() -> Model:
    """Four parameters, with the labels of 4,000 rows summed out."""
    rng = np.random.default_rng(0)
    y = torch.tensor(rng.normal(np.where(rng.random(4000) < 0.3, -1.5, 1.5)))

    def model() -> None:
        weight = pyro.sample("weight", dist.Beta(2.0, 2.0))
        low = pyro.sample("low", dist.Normal(-1.0, 2.0))
        gap = pyro.sample("gap", dist.LogNormal(0.0, 1.0))
        sigma = pyro.sample("sigma", dist.HalfNormal(2.0))
        with pyro.plate("rows", len(y)):
            z = pyro.sample("z", dist.Bernoulli(weight), infer={"enumerate": "parallel"})
            pyro.sample("y", dist.Normal(low + gap * z, sigma), obs=y)

    return model


def negative_binomial() -> Model:
    """600 overdispersed counts in 20 groups."""
    rng = np.random.default_rng(1)
    group, x = np.arange(600) % 20, rng.normal(size=600)
    mean = np.exp(1 + 0.4 * x + rng.normal(0, 0.5, 20)[group])
    y = rng.negative_binomial(3, 3 / (3 + mean)).astype(float)
    groups, covariate, counts = map(torch.tensor, (group, x, y))

    def model() -> None:
        beta = pyro.sample("beta", dist.Normal(0.0, 2.0).expand([2]).to_event(1))
        tau = pyro.sample("tau", dist.HalfNormal(1.0))
        shape = pyro.sample("shape", dist.LogNormal(1.0, 1.0))
        with pyro.plate("groups", 20):
            u = pyro.sample("u", dist.Normal(0.0, tau))
        logits = beta[0] + beta[1] * covariate + u[groups] - shape.log()
        with pyro.plate("rows", 600):
            pyro.sample("y", dist.NegativeBinomial(shape, logits=logits), obs=counts)

    return model


def binomial_groups() -> Model:
    """One binomial count for each of 21 groups."""
    rng = np.random.default_rng(2)
    trials = rng.integers(5, 80, 21)
    successes = rng.binomial(trials, expit(rng.normal(-0.3, 0.6, 21)))
    n, y = (torch.tensor(part.astype(float)) for part in (trials, successes))

    def model() -> None:
        mu = pyro.sample("mu", dist.Normal(0.0, 2.0))
        tau = pyro.sample("tau", dist.HalfNormal(1.0))
        with pyro.plate("groups", 21):
            logits = pyro.sample("logits", dist.Normal(mu, tau))
            pyro.sample("y", dist.Binomial(n, logits=logits), obs=y)

    return model


def epidemic_loop() -> Model:
    """An SIR model, in 120 Euler steps of a Python loop."""

    def infected(contact: torch.Tensor, recovery: torch.Tensor) -> torch.Tensor:
        s, i, path = torch.tensor(0.99), torch.tensor(0.01), []
        for _ in range(120):
            new = 0.25 * contact * s * i
            s, i = s - new, i + new - 0.25 * recovery * i
            path.append(i)
        return 1000 * torch.stack(path[3::4])

    truth = infected(torch.tensor(0.8), torch.tensor(0.25))
    y = torch.tensor(np.random.default_rng(3).poisson(truth.numpy()).astype(float))

    def model() -> None:
        rates = pyro.sample("rates", dist.LogNormal(-1.0, 0.5).expand([2]).to_event(1))
        pyro.sample("y", dist.Poisson(infected(*rates)).to_event(1), obs=y)

    return model


def hidden_markov() -> Model:
    """Two series that share one shock, so that the learned noise factor tends to singular."""
    rng = np.random.default_rng(4)
    state, rows = np.zeros(2), []
    for shock in rng.normal(size=100):
        state = 0.8 * state + shock * np.array([1.0, 0.5])
        rows.append(state + 0.5 * rng.normal(size=2))
    y, eye, zeros = torch.tensor(np.array(rows)), torch.eye(2), torch.zeros(2)

    def model() -> None:
        factor = pyro.param("factor", eye, constraint=dist.constraints.lower_cholesky)
        persistence = pyro.sample("persistence", dist.Uniform(-1.0, 1.0))
        sigma = pyro.sample("sigma", dist.HalfNormal(1.0))
        series = dist.GaussianHMM(
            dist.MultivariateNormal(zeros, eye),
            persistence * eye,
            dist.MultivariateNormal(zeros, scale_tril=factor),
            eye,
            dist.Normal(zeros, sigma).to_event(1),
            duration=len(y),
        )
        pyro.sample("y", series, obs=y)

    return model


SLOW = [mixture, negative_binomial, binomial_groups, epidemic_loop, hidden_markov]
