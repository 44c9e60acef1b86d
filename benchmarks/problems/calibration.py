"""Tiny models whose posteriors are not Gaussian. Without ``y``, each simulates a data set."""

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor


def few_groups(y: Tensor | None = None) -> None:
    """Four centred group means, each seen once."""
    mu = pyro.sample("mu", dist.Normal(0.0, 2.0))
    tau = pyro.sample("tau", dist.HalfNormal(2.0))
    with pyro.plate("groups", 4):
        theta = pyro.sample("theta", dist.Normal(mu, tau))
        pyro.sample("y", dist.Normal(theta, 1.0), obs=y)


def few_rows(y: Tensor | None = None) -> None:
    """A logistic regression on six rows, which are often separable."""
    x = torch.linspace(-1.0, 2.0, 6)
    beta = pyro.sample("beta", dist.Normal(0.0, 5.0).expand([2]).to_event(1))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Bernoulli(logits=beta[0] + beta[1] * x), obs=y)


def saturating_curve(y: Tensor | None = None) -> None:
    """Five points on a curve that may not reach its plateau, with unknown noise."""
    t = torch.linspace(0.4, 2.0, 5)
    plateau = pyro.sample("plateau", dist.Normal(0.0, 3.0))
    rate = pyro.sample("rate", dist.LogNormal(-0.5, 1.5))
    sigma = pyro.sample("sigma", dist.LogNormal(-1.5, 1.0))
    with pyro.plate("times", len(t)):
        pyro.sample("y", dist.Normal(-plateau * torch.expm1(-rate * t), sigma), obs=y)


CALIBRATION = {model.__name__: model for model in (few_groups, few_rows, saturating_curve)}
