"""The one step that both `fit` and our Pyro optimisers take.

It changes none of its arguments, so a rejected trial is only a value that is dropped. An estimator
alone has a memory, of the evaluations from which it learns its control variates.
"""

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, Protocol

from torch import Tensor

from ..gaussian.estimate import Estimate
from .controls import Control, LineSearch, Rate
from .directions import Direction, Newton, QuasiNewton, Steepest
from .line import Line
from .objective import Iterate, Objective, State


class Outcome(NamedTuple):
    state: State
    optimiser: Stepper
    """The optimiser with what it has learned."""
    estimate: Estimate
    """The one from which the step was taken."""
    proposal: Tensor
    fraction: float
    """The share of the proposal that was taken."""


class Stepper(Protocol):
    def step(self, start: Iterate) -> Outcome: ...


@dataclass(frozen=True, eq=False)
class Optimiser:
    """A direction proposes a step, and a control decides how much of it to take."""

    direction: Direction
    control: Control
    initial: Optimiser | None = None
    """The same settings with none of the state, if any step has been taken."""

    def step(self, start: Iterate) -> Outcome:
        direction, control = copy(self.direction), copy(self.control)
        proposal = direction.propose(start.estimate)
        state, fraction = control.take(Line(start, proposal, self._substeps(start.objective)))
        direction.taken(fraction * proposal if fraction else None)
        optimiser = Optimiser(direction, control, self.initial or self)
        return Outcome(state, optimiser, start.estimate, proposal, fraction)

    def _substeps(self, objective: Objective | None) -> Callable[[State], State] | None:
        if objective is None or not (plan := objective.estimator.substeps(objective.num_steps - 1)):
            return None
        count, estimator, density = plan

        def take(state: State) -> State:
            *_, last = islice(
                steps(Objective(density, estimator), state, self.initial or self), count
            )
            return last.state._replace(estimate=None)

        return take


def steps(objective: Objective, state: State, optimiser: Stepper) -> Iterator[Outcome]:
    """Step for ever on one objective."""
    while True:
        objective, start = objective.begin_step(state)
        yield (outcome := optimiser.step(start))
        state, optimiser = outcome.state, outcome.optimiser


NATURAL_GRADIENT = Optimiser(Steepest(), Rate())
NEWTON = Optimiser(Newton(), LineSearch())
QUASI_NEWTON = Optimiser(
    QuasiNewton(),
    LineSearch(max_covariance_log_step=3.0, max_trials=10, shrink=0.3, unchecked_size=0.05),
)
