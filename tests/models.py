"""Models with known posteriors, and small helpers."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import init_to_median

import pyro_laplace_vi
from pyro_laplace_vi.gaussian.families import DiagonalGaussian, FullGaussian
from pyro_laplace_vi.model.inspection import inspect
from pyro_laplace_vi.model.joint import Joint
from pyro_laplace_vi.model.program import Program

FAMILIES = [FullGaussian, DiagonalGaussian]
NOISE, PRIOR_SD = 0.5, 2.0

# For a test about something else, whose posterior really is a poor match for its guide.
poor_fit = pytest.mark.filterwarnings("ignore::pyro_laplace_vi.PoorFitWarning")


def fit(model, *args, seed=0, **options):
    return pyro_laplace_vi.fit(model, *args, seed=seed, progress=False, **options)


def assert_same(actual, expected):
    """At torch's tolerance for float64, as its default for float32 is up to 100 times wider."""
    torch.testing.assert_close(actual, expected, rtol=1e-7, atol=1e-7)


def regression(x, y=None, subsample_size=None):
    beta = pyro.sample("beta", dist.Normal(0.0, PRIOR_SD).expand([x.shape[1]]).to_event(1))
    with pyro.plate("rows", len(x), subsample_size=subsample_size) as rows:
        mean = (beta.reshape(-1, x.shape[1]) @ x[rows].T).squeeze(0)
        pyro.sample("y", dist.Normal(mean, NOISE), obs=None if y is None else y[rows])


def regression_data(rows=40, columns=3, correlation=0.7):
    generator = torch.Generator().manual_seed(1)
    noise = torch.randn(rows, columns + 2, generator=generator, dtype=torch.float64)
    x = noise[:, :columns] * (1 - correlation) ** 0.5 + noise[:, -2:-1] * correlation**0.5
    y = x @ torch.linspace(-1, 1, columns, dtype=torch.float64) + NOISE * noise[:, -1]
    return x.to(torch.get_default_dtype()), y.to(torch.get_default_dtype())


def regression_posterior(x, y):
    x, y = x.double(), y.double()
    precision = x.T @ x / NOISE**2 + torch.eye(x.shape[1]).double() / PRIOR_SD**2
    mean = torch.linalg.solve(precision, x.T @ y / NOISE**2)
    return dist.MultivariateNormal(mean, precision_matrix=precision)


def regression_evidence(x, y):
    x, y = x.double(), y.double()
    covariance = PRIOR_SD**2 * x @ x.T + NOISE**2 * torch.eye(len(x)).double()
    return dist.MultivariateNormal(torch.zeros_like(y), covariance).log_prob(y).item()


def flat(name, *shape):
    return pyro.sample(name, dist.ImproperUniform(dist.constraints.real, (), shape))


def from_density(log_density, dim):
    return lambda: pyro.factor("density", log_density(flat("x", dim)))


def as_normal(guide):
    gaussian = guide.gaussian()
    return dist.MultivariateNormal(gaussian.loc, scale_tril=gaussian.scale_tril)


def kl(guide, reference):
    return torch.distributions.kl_divergence(as_normal(guide), reference).item()


def make_target(model, *args):
    program = Program(model, args)
    return Joint.of(program, *inspect(program, init_to_median))


def random_gaussian(family, dim, scale=0.5):
    root = scale * (torch.eye(dim) + 0.3 * torch.randn(dim, dim))
    return family.from_root(0.5 * torch.randn(dim), root)


def train(model, guide, optim, loss, steps, *args):
    svi = pyro.infer.SVI(model, guide, optim, loss)
    return [svi.step(*args) for _ in range(steps)]


TRIALS = torch.arange(10.0, 40.0)
SUCCESSES = (TRIALS * (0.3 + 0.15 * TRIALS.sin())).round()


def beta_binomial():
    mean = pyro.sample("mean", dist.Uniform(0.0, 1.0))
    weight = pyro.sample("weight", dist.Pareto(1.0, 1.5))
    with pyro.plate("players", len(TRIALS)):
        chance = pyro.sample("chance", dist.Beta(mean * weight, (1 - mean) * weight))
        pyro.sample("y", dist.Binomial(TRIALS, chance), obs=SUCCESSES)
