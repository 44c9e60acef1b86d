"""What a sampler is asked for, and what it may spend."""

import math
from dataclasses import dataclass, field

from torch import Tensor

from .. import budget
from ..gaussian.draws import SUMMARY_DRAWS
from ..model.plan import Plan
from ..tolerance import STANDARD_ERRORS


@dataclass(eq=False)
class Allowance:
    """What is left of one correction's budget."""

    work: float = field(default_factory=lambda: budget.CORRECTION_WORK)
    evaluations: float = math.inf
    whole: Allowance | None = None

    @property
    def is_scarce(self) -> bool:
        """Whether evaluations are paid for, so that none should go to being doubly sure."""
        return self.evaluations < math.inf

    def part(self, share: float) -> Allowance:
        return Allowance(share * self.work, share * self.evaluations, self)

    def batches(self, plan: Plan, count: int) -> float:
        """How many more batches of `count` points it would pay for."""
        return min(self.work / (plan.overhead + count * plan.work), self.evaluations / count)

    def spend(self, plan: Plan, count: int, batches: int = 1) -> None:
        self.work -= batches * (plan.overhead + count * plan.work)
        self.evaluations -= batches * count
        if self.whole is not None:
            self.whole.spend(plan, count, batches)


@dataclass(frozen=True, eq=False)
class Job:
    tolerance: float
    allowance: Allowance
    size: int = 0
    """How many draws are wanted, if the tolerance alone would give too few."""
    may_run: bool = False
    """Whether simulators may be run."""
    confirmed: Tensor | None = None
    """Earlier draws, among which real runs have confirmed the ROMs."""

    @property
    def needed_ess(self) -> float:
        return (STANDARD_ERRORS / self.tolerance) ** 2

    def room(self, dim: int) -> int:
        """How many draws to hold. A sampler works on several arrays of that size."""
        return int(
            min(max(self.size, 2 * self.needed_ess, 2 * SUMMARY_DRAWS), budget.MEMORY // 4 // dim)
        )

    def can_refine(self, plan: Plan) -> bool:
        """Whether evaluations can be spared to mend an error that is only just too large."""
        return (
            not self.allowance.is_scarce
            and self.allowance.batches(plan, 8 * int(self.needed_ess)) > 1
        )
