"""Ten models of the kinds in Pyro's tutorials, written as users write them, with generated data."""

from collections.abc import Callable

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from numpy.random import Generator
from pyro.distributions.transforms import OrderedTransform
from pyro.infer import config_enumerate
from pyro.nn import PyroModule, PyroSample
from torch import Tensor, nn

Data = tuple[np.ndarray, ...]


def robust_regression(x: Tensor, y: Tensor) -> None:
    intercept = pyro.sample("intercept", dist.Normal(0.0, 500.0))
    beta = pyro.sample("beta", dist.Normal(0.0, 50.0).expand([x.shape[1]]).to_event(1))
    sigma = pyro.sample("sigma", dist.HalfCauchy(50.0))
    nu = pyro.sample("nu", dist.Gamma(2.0, 0.1))
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.StudentT(nu, intercept + x @ beta, sigma), obs=y)


def _house_prices(rng: Generator) -> Data:
    """Floor area, year built and a tax rate, each in its own units."""
    x = rng.normal([1800.0, 1985.0, 0.02], [500.0, 20.0, 0.005], (150, 3))
    return x, -900 + x @ [0.12, 0.5, -40.0] + 20 * rng.standard_t(3, 150)


def negative_binomial(x: Tensor, exposure: Tensor, y: Tensor) -> None:
    intercept = pyro.sample("intercept", dist.Normal(0.0, 5.0))
    with pyro.plate("features", x.shape[1]):
        beta = pyro.sample("beta", dist.Normal(0.0, 2.0))
    phi = pyro.sample("phi", dist.Exponential(0.2))
    log_mean = intercept + x @ beta + exposure.log()
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.NegativeBinomial(phi, logits=log_mean - phi.log()), obs=y)


def _claims(rng: Generator) -> Data:
    x, exposure = rng.normal(size=(200, 4)), rng.uniform(0.5, 3.0, 200)
    mean = exposure * np.exp(0.7 + x @ [0.5, -0.3, 0.0, 0.2])
    return x, exposure, rng.negative_binomial(2, 2 / (2 + mean)).astype(float)


def ordinal(x: Tensor, y: Tensor) -> None:
    beta = pyro.sample("beta", dist.Normal(0.0, 2.0).expand([x.shape[1]]).to_event(1))
    cutpoints = pyro.sample("cutpoints", _ordered(4))
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.OrderedLogistic(x @ beta, cutpoints), obs=y)


def _ratings(rng: Generator) -> Data:
    x = rng.normal(size=(150, 3))
    return x, np.digitize(rng.logistic(x @ [1.0, -0.6, 0.2]), [-2.5, -0.8, 0.5, 2.0])


@config_enumerate
def mixture(y: Tensor) -> None:
    weights = pyro.sample("weights", dist.Dirichlet(torch.ones(3)))
    locs = pyro.sample("locs", _ordered(3))
    with pyro.plate("components", 3):
        scales = pyro.sample("scales", dist.LogNormal(0.0, 1.0))
    with pyro.plate("data", len(y)):
        assignment = pyro.sample("assignment", dist.Categorical(weights))
        pyro.sample("y", dist.Normal(locs[assignment], scales[assignment]), obs=y)


def _clusters(rng: Generator) -> Data:
    cluster = rng.choice(3, 200, p=[0.3, 0.5, 0.2])
    return (rng.normal(np.take([-3.0, 1.0, 5.0], cluster), np.take([0.7, 1.0, 0.8], cluster)),)


def local_level(y: Tensor) -> None:
    drift = pyro.sample("drift", dist.HalfNormal(1.0))
    sigma = pyro.sample("sigma", dist.HalfNormal(1.0))
    level = pyro.sample("start", dist.Normal(0.0, 5.0))
    levels = []
    for t in pyro.markov(range(len(y))):
        level = pyro.sample(f"level_{t}", dist.Normal(level, drift))
        pyro.sample(f"y_{t}", dist.Normal(level, sigma), obs=y[t])
        levels.append(level)
    pyro.deterministic("levels", torch.stack(levels, -1))


def _series(rng: Generator) -> Data:
    return (rng.normal(2 + rng.normal(0.0, 0.3, 50).cumsum(), 0.5),)


def gp_regression(x: Tensor, y: Tensor) -> None:
    variance = pyro.sample("variance", dist.LogNormal(0.0, 1.0))
    lengthscale = pyro.sample("lengthscale", dist.LogNormal(0.0, 1.0))
    noise = pyro.sample("noise", dist.LogNormal(-2.0, 1.0))
    kernel = variance * torch.exp(-0.5 * ((x[:, None] - x) / lengthscale) ** 2)
    covariance = kernel + (noise + 1e-6) * torch.eye(len(x))
    pyro.sample("y", dist.MultivariateNormal(torch.zeros(len(x)), covariance), obs=y)


def _curve(rng: Generator) -> Data:
    x = rng.uniform(-2.0, 2.0, 40)
    return x, rng.normal(np.sin(2 * x), 0.2)


class Network(PyroModule):
    def __init__(self, width: int = 5) -> None:
        super().__init__()
        self.hidden, self.output = _bayesian_linear(1, width), _bayesian_linear(width, 1)

    def forward(self, x: Tensor, y: Tensor) -> None:
        sigma = pyro.sample("sigma", dist.HalfNormal(1.0))
        mean = self.output(self.hidden(x[:, None]).tanh()).squeeze(-1)
        pyro.deterministic("mean", mean)
        with pyro.plate("data", len(y)):
            pyro.sample("y", dist.Normal(mean, sigma), obs=y)


def survival(x: Tensor, time: Tensor, censored: Tensor) -> None:
    intercept = pyro.sample("intercept", dist.Normal(0.0, 5.0))
    beta = pyro.sample("beta", dist.Normal(0.0, 1.0).expand([x.shape[1]]).to_event(1))
    shape = pyro.sample("shape", dist.Gamma(2.0, 1.0))
    lifetime = dist.Weibull(torch.exp(intercept + x @ beta), shape)
    with pyro.plate("data", len(time)):
        with pyro.poutine.mask(mask=~censored):
            pyro.sample("time", lifetime, obs=time)
        with pyro.poutine.mask(mask=censored):
            pyro.sample("alive", dist.Bernoulli(1 - lifetime.cdf(time)), obs=torch.ones_like(time))


def _trial(rng: Generator) -> Data:
    x = np.column_stack([rng.integers(2, size=120), rng.normal(size=120)])
    death, end = np.exp(3 + x @ [0.6, -0.4]) * rng.weibull(1.5, 120), rng.uniform(10, 50, 120)
    return x, np.minimum(death, end), death > end


def missing_covariate(x: Tensor, seen: Tensor, y: Tensor) -> None:
    x_loc = pyro.sample("x_loc", dist.Normal(0.0, 5.0))
    x_scale = pyro.sample("x_scale", dist.HalfNormal(2.0))
    intercept = pyro.sample("intercept", dist.Normal(0.0, 5.0))
    slope = pyro.sample("slope", dist.Normal(0.0, 5.0))
    sigma = pyro.sample("sigma", dist.HalfNormal(2.0))
    with pyro.plate("data", len(y)):
        x = pyro.sample("x", dist.Normal(x_loc, x_scale), obs=x, obs_mask=seen)
        pyro.sample("y", dist.Normal(intercept + slope * x, sigma), obs=y)


def _survey(rng: Generator) -> Data:
    x, seen = rng.normal(1.0, 1.5, 100), rng.random(100) > 0.25
    return np.where(seen, x, np.nan), seen, rng.normal(0.5 + 1.2 * x, 0.8)


def item_response(correct: Tensor) -> None:
    items = pyro.plate("items", correct.shape[1], dim=-1)
    people = pyro.plate("people", correct.shape[0], dim=-2)
    with items:
        discrimination = pyro.sample("discrimination", dist.LogNormal(0.0, 0.5))
        difficulty = pyro.sample("difficulty", dist.Normal(0.0, 2.0))
    with people:
        ability = pyro.sample("ability", dist.Normal(0.0, 1.0))
    with people, items:
        logits = discrimination * (ability - difficulty)
        pyro.sample("correct", dist.Bernoulli(logits=logits), obs=correct)


def _exam(rng: Generator) -> Data:
    logits = rng.lognormal(0.0, 0.4, 10) * (rng.normal(size=(100, 1)) - rng.normal(size=10))
    return ((rng.logistic(logits) > 0).astype(float),)


def _ordered(size: int) -> dist.Distribution:
    gaps = dist.Normal(0.0, 3.0).expand([size]).to_event(1)
    return dist.TransformedDistribution(gaps, OrderedTransform())


def _bayesian_linear(inputs: int, outputs: int) -> nn.Linear:
    layer = PyroModule[nn.Linear](inputs, outputs)
    layer.weight = PyroSample(dist.Normal(0.0, 1.0).expand([outputs, inputs]).to_event(2))
    layer.bias = PyroSample(dist.Normal(0.0, 1.0).expand([outputs]).to_event(1))
    return layer


# Each model has a twin of the same name in ``gallery_numpyro``.
GALLERY: dict[str, tuple[Callable[..., None], Callable[[Generator], Data]]] = {
    "robust_regression": (robust_regression, _house_prices),
    "negative_binomial": (negative_binomial, _claims),
    "ordinal": (ordinal, _ratings),
    "mixture": (mixture, _clusters),
    "local_level": (local_level, _series),
    "gp_regression": (gp_regression, _curve),
    "network": (Network(), _curve),
    "survival": (survival, _trial),
    "missing_covariate": (missing_covariate, _survey),
    "item_response": (item_response, _exam),
}
