"""The states along a proposed step, among which a step control chooses."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from .objective import Iterate, State


@dataclass(frozen=True, eq=False)
class Line:
    start: Iterate
    step: Tensor
    substeps: Callable[[State], State] | None
    """Takes the cheap steps on a ROM that follow a step, if there are any."""

    def at(self, fraction: float) -> State:
        return self.start.retract(fraction * self.step)

    def stay(self) -> State:
        return State(self.start.family, self.start.params)

    def trial(
        self, fraction: float, bar: float, se: float, sigmas: float, *, with_substeps: bool = False
    ) -> State | None:
        """The state there, if its ELBO reaches `bar` give or take the noise in both."""
        assert self.start.objective is not None
        state = self.at(fraction)
        state = self.substeps(state) if with_substeps and self.substeps else state
        family, params, trial, _ = self.start.objective.evaluate(state)
        noise = 0.0 if trial.draws is not None else math.hypot(se, trial.elbo_se)
        passes = trial.is_finite and trial.elbo >= bar - sigmas * noise
        return State(family, params, trial) if passes else None
