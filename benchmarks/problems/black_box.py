"""Inverse problems whose solver is plain NumPy or SciPy."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from benchmarks.problems.posteriordb import load_data
from pyro_laplace_vi import PathwiseELBO, fit

SINE_TRUTH = np.array([1.0, -0.8, 0.65, -0.5, 0.35, -0.25, 0.15])


@dataclass(frozen=True, eq=False)
class Inverse:
    """theta ~ N(0, prior_sd^2 I), observed through `solver` with the given likelihood."""

    solver: Callable[[np.ndarray], np.ndarray]
    twin: Callable[[Tensor], Tensor]  # the same solver in torch, for the reference only
    y: np.ndarray
    noise: float | None  # None for Poisson counts
    prior_sd: float
    dim: int

    def model(self, solve: Callable[[Tensor], Tensor]) -> Callable[[], None]:
        y = torch.as_tensor(self.y)

        def model() -> None:
            prior = dist.Normal(torch.zeros(self.dim), self.prior_sd).to_event(1)
            mean = solve(pyro.sample("theta", prior))
            likelihood = dist.Normal(mean, self.noise) if self.noise else dist.Poisson(mean)
            pyro.sample("y", likelihood.to_event(1), obs=y)

        return model


@cache
def best_gaussian(problem: Inverse) -> dist.MultivariateNormal:
    """From a long pathwise fit of the torch twin. On a linear problem, the exact posterior."""
    loss = PathwiseELBO(2**15, resample=False)
    with pyro.get_param_store().scope():
        q = fit(
            problem.model(problem.twin), loss=loss, correct=False, seed=0, progress=False
        ).guide.gaussian()
    return dist.MultivariateNormal(q.loc, scale_tril=q.scale_tril)


def kl(loc: Tensor, scale_tril: Tensor, reference: dist.MultivariateNormal) -> float:
    q = dist.MultivariateNormal(loc, scale_tril=scale_tril)
    return float(torch.distributions.kl_divergence(q, reference))


def sine_matrix(warped: bool) -> np.ndarray:
    x = np.arange(1, 32) / 32
    if warped:
        x = 0.02 + 0.96 * (x / x[-1]) ** 3
    frequencies = np.pi * np.arange(1, 8)
    return -np.sin(np.outer(x, frequencies)) / frequencies**2


@cache
def sine(warped: bool) -> Inverse:
    """u'' = a sine series with seven coefficients, observed at 31 points."""
    matrix = sine_matrix(warped)
    y = matrix @ SINE_TRUTH + 0.005 * np.random.default_rng(7).standard_normal(31)
    return Inverse(matrix.__matmul__, torch.as_tensor(matrix).__matmul__, y, 0.005, 0.75, 7)


def pressure(xp: Any, theta: Any) -> Any:
    centres = (xp.arange(128, dtype=xp.float64) + 0.5) / 128
    orders = xp.arange(1, len(theta) + 1, dtype=xp.float64)
    modes = 2**0.5 * xp.cos(np.pi * centres[:, None] * orders) / orders
    resistance = xp.exp(-modes @ theta)
    flux = (centres * resistance).sum() / resistance.sum()
    return ((flux - centres) * resistance).cumsum(0)[3::8] / 128


def pressure_jacobian(theta: np.ndarray) -> np.ndarray:
    """By complex steps, which stand in for an adjoint and are exact to rounding."""
    steps = theta + 1e-30j * np.eye(len(theta))
    return np.column_stack([pressure(np, step).imag for step in steps]) / 1e-30


@cache
def darcy(dim: int = 10) -> Inverse:
    """-(k u')' = 1, with `dim` cosine modes in log k, observed at 16 points."""
    rng, solver = np.random.default_rng(1), partial(pressure, np)
    y = solver(0.7 * rng.standard_normal(dim)) + 0.002 * rng.standard_normal(16)
    return Inverse(solver, partial(pressure, torch), y, 0.002, 1.0, dim)


def _new_cases(xp: Any, theta: Any) -> Any:
    rates = xp.exp(theta)
    infect, recover, ill, report = 0.5 * rates[0], 0.2 * rates[1], 1e-3 * rates[2], rates[3]
    well, cases = 1 - ill, []
    for _ in range(40):
        new = well * (1 - xp.exp(-infect * ill))
        well, ill = well - new, ill * xp.exp(-recover) + new
        cases.append(1 + 2000 * report * new)
    return xp.stack(cases)


@cache
def epidemic() -> Inverse:
    """Daily Poisson counts of new cases from a discrete SIR model with four rates."""
    rng, solver = np.random.default_rng(3), partial(_new_cases, np)
    y = rng.poisson(solver(np.array([0.3, 0.2, -0.4, 0.1]))).astype(float)
    return Inverse(solver, partial(_new_cases, torch), y, None, 0.5, 4)


def lotka_volterra(theta: np.ndarray, start: np.ndarray) -> np.ndarray:
    """Hare and lynx numbers at the years 0 to 20."""
    from scipy.integrate import odeint

    a, b, c, e = theta

    def rates(logs: np.ndarray, _: float) -> list[float]:
        hares, lynx = np.exp(logs)
        return [a - b * lynx, e * hares - c]

    with np.errstate(all="ignore"):
        return np.exp(odeint(rates, np.log(start), np.arange(21.0), rtol=1e-8, mxstep=5000))


def lynx_hare(root: Path, solve: Callable[..., Tensor]) -> Callable[[], None]:
    data = load_data(root, "hudson_lynx_hare")
    y = torch.as_tensor(np.vstack([data["y_init"], data["y"]]))
    means, sds = torch.tensor([1.0, 0.05, 1.0, 0.05]), torch.tensor([0.5, 0.05, 0.5, 0.05])

    def model() -> None:
        theta = pyro.sample("theta", _PositiveNormal(means, sds).to_event(1))
        start = pyro.sample("z_init", dist.LogNormal(np.log(10), torch.ones(2)).to_event(1))
        sigma = pyro.sample("sigma", dist.LogNormal(-1.0, torch.ones(2)).to_event(1))
        pyro.sample("y", dist.LogNormal(solve(theta, start).log(), sigma).to_event(2), obs=y)

    return model


class _PositiveNormal(dist.Normal):
    """A normal cut off at zero, up to a constant."""

    support = dist.constraints.positive

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return super().sample(sample_shape).abs()
