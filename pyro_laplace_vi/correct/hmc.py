"""One transition of Hamiltonian Monte Carlo, for all chains in one batch.

With one step size for all, a chain that enters a narrow place stays there. So each chain draws its
step size, from a law that shrinks with the gradient at its point. The acceptance test includes the
chance of drawing the same size at the far end, which keeps the posterior invariant.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from ..model.density import Density
from .metric import Metric

# An error in the energy of this many nats means that the integrator has blown up, as in Stan.
DIVERGENCE = 1000.0
# The shape of the Weibull law of step sizes. It seldom gives a long step, and often a short one.
STEP_SHAPE = 4.0


class State(NamedTuple):
    x: Tensor
    values: Tensor
    gradients: Tensor

    @classmethod
    def at(cls, density: Density, x: Tensor) -> Self:
        return cls(x, *density.evaluate(x)[:2])

    def select(self, rows: Tensor) -> Self:
        return type(self)(*(part[rows] for part in self))


class Transition(NamedTuple):
    state: State
    acceptance: Tensor
    """The chance of acceptance by the error in the energy alone."""
    diverged: Tensor
    is_short: Tensor
    """Whether the step was under half its usual size."""
    is_outside: Tensor
    """Whether a sound trajectory ended where there is no density, which no step size would mend."""


class Kernel(NamedTuple):
    density: Density
    metric: Metric
    usual_slope: Tensor
    """The squared length of a gradient past which steps begin to shrink."""

    @classmethod
    def fitted(cls, density: Density, seen: State) -> Self:
        metric = Metric.fitted(seen.x, seen.gradients)
        # In few dimensions the length varies widely even if the posterior is Gaussian.
        return cls(density, metric, 2 * metric.squared_length(seen.gradients).median() + 8)

    def __call__(self, start: State, step_size: float, num_steps: int) -> Transition:
        """The test at the end also makes up for gradients that are wrong."""
        density, metric = self.density, self.metric
        first = metric.draw_momentum(len(start.x))
        chances = torch.empty_like(start.values).exponential_()
        steps = (step_size * chances ** (1 / STEP_SHAPE) / self._stiffness(start))[:, None]

        momentum = first.addcmul(start.gradients, steps, value=0.5)
        x = start.x.addcmul(metric.velocity(momentum), steps)
        for _ in range(num_steps - 1):
            momentum = momentum.addcmul(density.gradients(x), steps)
            x = x.addcmul(metric.velocity(momentum), steps)
        end = State.at(density, x)
        last = momentum.addcmul(end.gradients, steps, value=0.5)

        heating = (metric.squared_length(last) - metric.squared_length(first)) / 2
        error = heating + start.values - end.values
        ratio = (self._stiffness(end) / self._stiffness(start)) ** STEP_SHAPE
        moves = torch.rand_like(error).log() < ratio.log() + chances * (1 - ratio) - error
        has_density = end.values.isfinite()
        diverged = ~(error.where(has_density, heating) < DIVERGENCE)
        return Transition(
            State(*(new.t().where(moves, old.t()).t() for new, old in zip(end, start))),
            (-error).clamp(max=0).exp().nan_to_num(0.0),
            diverged,
            chances < 0.5**STEP_SHAPE,
            ~has_density & ~diverged,
        )

    def _stiffness(self, state: State) -> Tensor:
        return (1 + self.metric.squared_length(state.gradients) / self.usual_slope).sqrt()
