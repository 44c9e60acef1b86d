import pyro
import pyro.distributions as dist
import torch

from pyro_laplace_vi import fit


def model(x, y=None):
    intercept = pyro.sample("intercept", dist.Normal(0.0, 10.0))
    slope = pyro.sample("slope", dist.Normal(0.0, 10.0))
    sigma = pyro.sample("sigma", dist.HalfNormal(5.0))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(intercept + slope * x, sigma), obs=y)


x = torch.linspace(0, 10, 100)
y = 1 + 2 * x + 0.5 * torch.randn(100)

result = fit(model, x, y, seed=0)
print(result.summary())
print(result.diagnosis)
