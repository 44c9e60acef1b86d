"""A costly density of a few latents, interpolated between evaluations that keep testing it."""

from dataclasses import dataclass, field
from typing import NoReturn, Self

import torch
from torch import Tensor

from .. import budget
from ..gaussian.draws import SUMMARY_DRAWS
from ..gaussian.families import Gaussian
from ..model.density import Density
from ..roms.gp import regress
from .mixture import StudentMixture

# In more dimensions the process needs about as many evaluations as importance sampling does.
MAX_DIM = 4
TEST_SIZE = 32
# Past this many, fitting the Gaussian process would take longer than it saves.
MAX_EVALUATIONS = 512


@dataclass(frozen=True, eq=False)
class Emulated(Density):
    """Each batch is evaluated in ever larger parts, until a Gaussian process has foreseen one.

    The process then gives the other rows. So a density that is not smooth is evaluated in full.
    """

    density: Density
    q: Gaussian
    tolerance: float
    """The root mean square error that is accepted, in nats."""
    known: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """Whitened points, with their true values."""

    has_gradients = False

    @classmethod
    def if_costly(cls, density: Density, q: Gaussian, tolerance: float) -> Density:
        if q.dim > MAX_DIM or SUMMARY_DRAWS * density.plan.work < budget.THOROUGH_WORK // 2:
            return density
        return cls(density.layout, density.plan, {}, density, q, tolerance)

    def log_joint(self, x: Tensor) -> Tensor:
        z, rows = self.q.whiten(x), torch.arange(len(x), device=x.device)
        values, size = torch.zeros_like(z[:, 0]), TEST_SIZE
        while len(rows) > 2 * size and (guess := self._interpolated(z[rows])) is not None:
            values[rows] = guess
            # Half of the tested rows are picked for their weight, and half at random.
            waits = torch.empty_like(guess).exponential_().log()
            order = (waits - self._log_weights(z[rows], guess)).argsort()
            order[size // 2 :] = order[size // 2 :][torch.randperm(len(rows) - size // 2)]
            tested, rows = rows[order[:size]], rows[order[size:]]
            guess, values[tested] = values[tested], self._evaluated(z[tested])
            if self._error(z[tested], guess, values[tested]) < self.tolerance:
                return values
            size = max(size, len(self._all[0]) // 3)
        return values.index_copy(0, rows, self._evaluated(z[rows]))

    def traced(self, x: Tensor) -> Tensor:
        return self.density.traced(x)

    def explain(self, x: Tensor, where: str) -> NoReturn:
        self.density.explain(x, where)

    def with_seed(self, seed: int) -> Self:
        return self

    @property
    def _all(self) -> tuple[Tensor, ...]:
        return tuple(map(torch.cat, zip(*self.known)))

    def _evaluated(self, z: Tensor) -> Tensor:
        self.known.append((z, self.density.log_joint(self.q.unwhiten(z))))
        return self.known[-1][1]

    def _interpolated(self, z: Tensor) -> Tensor | None:
        """What is regressed is the log of the depth below the peak, over that of a Gaussian."""
        if not self.known:
            self._evaluated(z[torch.randperm(len(z))[:TEST_SIZE]])
        points, values = self._all
        if len(points) > MAX_EVALUATIONS or not values.isfinite().any():
            return None
        top = values.max() + self.q.dim + 2

        def gaussian_depth(z: Tensor) -> Tensor:
            return self.q.dim + 2 + z.square().sum(1) / 2

        ratios = ((top - values) / gaussian_depth(points)).asinh().clamp(max=3)
        regression = regress((points / 2).asinh(), ratios[:, None], near=len(points) // 2)
        guess = regression((z / 2).asinh())[:, 0].clamp(float(ratios.min()) / 2, 3)
        return top - guess.sinh() * gaussian_depth(z)

    def _log_weights(self, z: Tensor, values: Tensor) -> Tensor:
        """The log ratio to a Student-t of the same height."""
        eye = torch.eye(self.q.dim).to(z)
        wide = StudentMixture(z.new_zeros(1), 0 * z[:1], eye[None])
        return values - self._all[1].max() - wide.log_density(z) + wide.log_density(0 * z[:1])

    def _error(self, z: Tensor, guess: Tensor, true: Tensor) -> float:
        weights = self._log_weights(z, guess.maximum(true)).clamp(max=0).exp()
        misses = 1 - (-(guess - true).abs()).exp()
        return float((weights @ misses.square() / weights.sum()).sqrt())
