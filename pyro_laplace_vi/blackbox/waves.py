"""A search that allows for how far runs scatter about their ROM, in waves as in history matching.

The scatter is added to the likelihood. Outputs that the ROM cannot yet predict then count for
little, so the posterior narrows only as fast as the ROM improves. That leads past the false modes
of an oscillating solver, from its early outputs to its late ones. For a noisy solver the scatter
never goes, and this posterior is the answer.
"""

import math
from dataclasses import dataclass, field

from ..gaussian.families import Gaussian
from ..gaussian.paths import distance
from ..roms.rom import MAX_NOISY_RUNS
from ..tolerance import STANDARD_ERRORS
from .local_search import PATIENCE, LocalSearch


@dataclass(eq=False)
class Waves(LocalSearch):
    influence: float = math.inf
    """The variance of the scatter beside that of the data, in the direction where it is most."""
    answers: list[tuple[int, Gaussian]] = field(default_factory=list)
    """Each wave's goal, with the number of runs near by that it was found from."""
    has_new_runs: bool = True
    """Whether the last wave made any."""

    def head_for(self, goal: Gaussian, promise: float) -> None:
        if not self.has_new_runs:  # It is a better answer from the same runs.
            del self.answers[-1:]
        self.answers.append((self.runs_near, goal))
        super().head_for(goal, promise)

    @property
    def _fewest(self) -> float:
        """The runs whose mean has so little noise that the answer could be within the tolerance."""
        return (STANDARD_ERRORS / self.tolerance) ** 2 / (1 + 1 / (4 * self.influence + 1e-9))

    @property
    def _is_precise(self) -> bool:
        """Whether half as many runs gave the same answer. They differ by about its own error."""
        halves = [goal for count, goal in self.answers if count < 0.6 * self.runs_near]
        last = halves[-1] if halves else self.previous
        return last is not None and distance(self.answer, last) < self.tolerance

    def wanted(self, fewest: int) -> int:
        """How many runs the next wave should have near by. They double once it has slowed down."""
        if not self.distances or self.distances[-1] > 1:
            return fewest
        is_moving = self.distances[-1] > self.tolerance and len(self.answers) == 1
        if is_moving and self.runs_near >= self._fewest and len(self.distances) < PATIENCE // 2:
            return fewest  # Earlier fits have left enough runs, on which it has yet to settle.
        most = 1.05 * self._fewest if self.runs_near < self._fewest else MAX_NOISY_RUNS
        return math.ceil(max(fewest, min(2 * self.runs_near, most)))

    @property
    def has_converged(self) -> bool:
        return self.runs_near >= self._fewest and self._is_precise

    @property
    def is_stuck(self) -> bool:
        is_full = self.runs_near >= 0.9 * MAX_NOISY_RUNS and len(self.distances) > PATIENCE // 2
        return is_full or len(self.distances) > 2 * PATIENCE
