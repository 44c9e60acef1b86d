"""Locating a source from four sensors in a row, whose mirror image is a false mode."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from scipy.special import softmax
from torch import Tensor

from benchmarks.scores import Moments

NOISE = 0.01
# The posterior's sds are under 0.05, and its modes are over 1 apart.
MODE_RADIUS = 0.35


@dataclass(frozen=True, eq=False)
class Beacons:
    sensors: np.ndarray
    y: np.ndarray

    @classmethod
    def random(cls, seed: int) -> Beacons:
        rng = np.random.default_rng(seed)
        sensors = np.column_stack([[-1.5, -0.5, 0.5, 1.5], rng.normal(0.5, 0.15, 4)])
        clean = cls(sensors, np.zeros(4)).solver(np.array([rng.normal(0, 0.5), 1.3]))
        return cls(sensors, clean + NOISE * rng.standard_normal(4))

    def solver(self, place: np.ndarray) -> np.ndarray:
        return 1 / (0.5 + np.square(place[..., None, :] - self.sensors).sum(-1))

    def model(self, solve: Callable[[Tensor], Tensor]) -> None:
        place = pyro.sample("place", dist.Normal(torch.zeros(2), 1.0).to_event(1))
        y = torch.as_tensor(self.y, dtype=torch.get_default_dtype())
        pyro.sample("y", dist.Normal(solve(place), NOISE).to_event(1), obs=y)

    def moments(self) -> Moments:
        grid, mass = self._grid()
        mean = mass @ grid
        return Moments(mean, np.sqrt(mass @ np.square(grid - mean)))

    def mass_near(self, place: Tensor) -> float:
        """The share of the posterior in the mode at `place`."""
        grid, mass = self._grid()
        return float(mass[np.linalg.norm(grid - place.numpy(), axis=-1) < MODE_RADIUS].sum())

    def _grid(self) -> tuple[np.ndarray, np.ndarray]:
        """Points, and the posterior's mass at each."""
        line = np.linspace(-3, 3, 601)
        grid = np.stack(np.meshgrid(line, line), -1).reshape(-1, 2)
        squares = np.square(grid).sum(-1) + np.square((self.solver(grid) - self.y) / NOISE).sum(-1)
        return grid, softmax(-squares / 2)
