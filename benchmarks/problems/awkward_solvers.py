"""Curved, noisy and repeated solvers, each with a truth that owes nothing to `fit`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from scipy.special import logsumexp, softmax
from torch import Tensor

from benchmarks import cache
from benchmarks.problems import black_box
from benchmarks.scores import Moments, site_moments

type Truth = dict[str, Moments]


@dataclass(frozen=True, eq=False)
class Awkward:
    """Two latents, observed through `solver` with Gaussian noise."""

    solver: Callable[..., np.ndarray]
    y: np.ndarray
    noise: float
    truth: Callable[[], Truth]
    is_positive: bool = False
    """Whether the prior is LogNormal(0, 0.5), and not standard normal."""
    settings: tuple[float, ...] = ()
    """If there are any, the solver is called once with each as its second argument."""

    @property
    def prior(self) -> tuple[np.ndarray, np.ndarray]:
        return np.zeros(2), np.full(2, 0.5 if self.is_positive else 1.0)

    def constrain(self, x: np.ndarray) -> tuple[dict[str, np.ndarray], float]:
        return ({"theta": np.exp(x)}, x.sum(-1)) if self.is_positive else ({"theta": x}, 0.0)

    def model(self, solve: Callable[..., Tensor]) -> Callable[[], None]:
        def model() -> None:
            prior = dist.LogNormal(0.0, 0.5) if self.is_positive else dist.Normal(0.0, 1.0)
            theta = pyro.sample("theta", prior.expand([2]).to_event(1))
            means = [solve(theta, setting) for setting in self.settings] or [solve(theta)]
            likelihood = dist.Normal(torch.cat(means), self.noise).to_event(1)
            pyro.sample("y", likelihood, obs=torch.as_tensor(self.y))

        return model


def _on_a_grid(mean: Callable, y: np.ndarray, noise: float, is_positive: bool) -> Truth:
    """`mean` takes the latents as two columns."""
    axis = np.linspace(-1, 1, 401) if is_positive else np.linspace(-6, 6, 1201)
    x = np.stack(np.meshgrid(axis, axis)).reshape(2, -1, 1)
    theta, precision = (np.exp(x), 4) if is_positive else (x, 1)
    squares = np.square((mean(theta) - y) / noise).sum(1) + precision * np.square(x).sum((0, 2))
    return _weighted(theta[..., 0], -squares / 2)


def _weighted(theta: np.ndarray, log_weights: np.ndarray) -> Truth:
    mean = theta @ (weights := softmax(log_weights))
    return {"theta": Moments(mean, np.sqrt(np.square(theta - mean[:, None]) @ weights))}


def _exact(solver: Callable, y: list[float]) -> Awkward:
    return Awkward(solver, np.array(y), 0.1, partial(_on_a_grid, solver, np.array(y), 0.1, False))


def curve() -> Awkward:
    return _exact(lambda t: np.hstack([t[1] - 0.8 * t[0] ** 2]), [-0.5])


def two_modes() -> Awkward:
    """They have equal mass."""
    return _exact(lambda t: np.hstack([t[0] ** 2, t[1] + 0.5 * np.sin(t[0])]), [1.5, 0.0])


def decay(solver_noise: float, data_sd: float = 0.05, readings: int = 12) -> Awkward:
    """The example of the docs. The solver's noise is in units of the data's true sd."""
    times, rng = np.linspace(0, 2, readings), np.random.default_rng(0)

    def mean(theta: np.ndarray) -> np.ndarray:
        return theta[0] * np.exp(-theta[1] * times)

    def solver(theta: np.ndarray) -> np.ndarray:
        return mean(theta) + 0.05 * solver_noise * rng.standard_normal(readings)

    y = mean(np.array([1.5, 0.8])) + 0.05 * rng.standard_normal(readings)
    truth = partial(_on_a_grid, mean, y, np.hypot(data_sd, 0.05 * solver_noise), True)
    return Awkward(solver, y, data_sd, truth, is_positive=True)


def _response(theta: np.ndarray, dose: float) -> np.ndarray:
    return theta[0] * dose / (1 + dose) * np.exp(-theta[1] * np.linspace(0, 2, 5))


def experiments() -> Awkward:
    """One solver, at six doses."""
    doses = (0.25, 0.5, 1.0, 2.0, 4.0, 8.0)

    def means(theta: np.ndarray) -> np.ndarray:
        return np.hstack([_response(theta, dose) for dose in doses])

    y = means(np.array([1.5, 0.8])) + 0.05 * np.random.default_rng(2).standard_normal(30)
    return Awkward(_response, y, 0.05, partial(_on_a_grid, means, y, 0.05, True), True, doses)


POPULATION, FIRST_CASES, DAYS = 500, 20, np.arange(2.0, 21.0, 2.0)


def _outbreaks(rates: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """How many are ill on each day, in `count` SIR epidemics by Gillespie's algorithm."""
    ill, now = np.full(count, float(FIRST_CASES)), np.zeros(count)
    well, seen = POPULATION - ill, np.zeros((count, len(DAYS)))
    while (is_going := (ill > 0) & (now < DAYS[-1])).any():
        infecting, recovering = 0.5 * rates[0] * well / POPULATION, 0.2 * rates[1]
        total = infecting + recovering
        later = now + rng.exponential(size=count) / (total * np.maximum(ill, 1))
        seen = np.where((now[:, None] <= DAYS) & (later[:, None] > DAYS), ill[:, None], seen)
        is_infection = rng.random(count) < infecting / total
        well, ill = well - is_going * is_infection, ill + is_going * (2 * is_infection - 1)
        now = later
    return seen


def gillespie() -> Awkward:
    """The truth averages the likelihood over 3,000 epidemics at each point of a grid."""
    rng, noise = np.random.default_rng(4), 10.0
    y = _outbreaks(np.array([1.2, 0.9]), 1, rng)[0] + noise * rng.standard_normal(len(DAYS))

    def averaged() -> Truth:
        x = np.stack(np.meshgrid(np.linspace(-0.3, 0.7, 26), np.linspace(-0.5, 0.3, 21)))
        x, own = x.reshape(2, -1), np.random.default_rng(0)
        residuals = ((_outbreaks(rates, 3000, own) - y) / noise for rates in np.exp(x.T))
        likelihoods = [logsumexp(-np.square(rows).sum(1) / 2) for rows in residuals]
        return _weighted(np.exp(x), np.array(likelihoods) - 2 * np.square(x).sum(0))

    truth = partial(cache.reference, "gillespie", averaged)
    return Awkward(lambda rates: _outbreaks(rates, 1, rng)[0], y, noise, truth, is_positive=True)


def darcy_truth(dim: int, noise: float = 0.002) -> Truth:
    """From 20,000 draws of NumPyro's NUTS."""

    def by_nuts() -> Truth:
        import jax
        import numpyro
        from numpyro.distributions import Normal

        numpyro.enable_x64()
        problem = black_box.darcy(dim)

        def model() -> None:
            theta = numpyro.sample("theta", Normal(np.zeros(dim), 1.0))
            mean = black_box.pressure(jax.numpy, theta)
            numpyro.sample("y", Normal(mean, noise), obs=problem.y)

        kernel = numpyro.infer.NUTS(model, dense_mass=True, target_accept_prob=0.9)
        chain = numpyro.infer.MCMC(kernel, num_warmup=1500, num_samples=20_000, progress_bar=False)
        chain.run(jax.random.PRNGKey(0))
        return site_moments(chain.get_samples())

    return cache.reference(f"darcy_{dim}" + f"_{noise}" * (noise != 0.002), by_nuts)
