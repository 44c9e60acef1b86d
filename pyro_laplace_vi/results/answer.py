"""A fit's final answer: its guide's posterior, or the draws that correct it."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .. import budget
from ..approx.draws import Draws
from ..approx.posterior import Posterior
from ..check.check import Check
from ..check.other_modes import Modes
from ..correct.correction import corrections
from ..correct.job import Allowance, Job
from ..errors import PoorFitWarning
from ..gaussian.draws import standard_normal
from ..gaussian.moments import moment_shifts
from ..model.threads import threads_for
from ..model.values import as_seen
from ..simulators.ledger import Ledger

# A model that has no gradients and is run point by point may be slow. So its correction may take
# only this many times the evaluations that its fit took.
MAX_COST_RATIO = 8


@dataclass(frozen=True, eq=False)
class Answer:
    posterior: Posterior
    check: Check
    draws: Draws | None = None
    modes: Modes | None = None
    """What the check found, unless it has not run in this process."""

    def improvements(self, ledger: Ledger, size: int = 0) -> Iterator["Answer"]:
        """Ever better answers. The fit's ledger counts any evaluations that are paid for."""
        check, joint, allowance = self.check, self.check.joint, Allowance()
        is_paid = check.paid.last_batch is not None and not joint.layout.calls
        if is_paid:
            is_fast = joint.plan.batcher.vectorised
            most = ledger.remaining if is_fast else MAX_COST_RATIO * ledger.num_runs
            allowance.evaluations = min(ledger.remaining, most)
        with threads_for(joint), Ledger().open() as own:
            own.counts_evaluations = is_paid
            try:
                modes = self.modes or check.quickly(self.posterior, own).modes
                for draws in corrections(
                    self.posterior, check, modes, Job(check.tolerance, allowance, size)
                ):
                    yield replace(self, draws=draws, modes=modes)
            finally:
                ledger.num_runs += own.num_runs

    def with_room_for(self, count: int, ledger: Ledger) -> "Answer":
        """The same, corrected and with at least `count` draws. New corrections give any more."""
        draws = self.draws
        while draws is None or (len(draws.points) < count and not draws.fault):
            *_, last = None, *self.improvements(ledger, count - (len(draws.points) if draws else 0))
            if last is None or last.draws is None or (draws and last.draws.fault):
                break
            draws = last.draws if draws is None else self._joined(draws, last.draws)
        if draws is None:
            message = "No correction could be made, so these are the guide's own draws."
            warnings.warn(f"{message} See result.diagnose().", PoorFitWarning, stacklevel=4)
        elif self.draws is None and draws.fault:
            warnings.warn(
                f"Resampling is unreliable here. {draws.fault}", PoorFitWarning, stacklevel=4
            )
        elif len(draws.points) < count:
            message = (
                f"Only {len(draws.points):,} draws could be made within the budget, so some repeat."
            )
            warnings.warn(message, PoorFitWarning, stacklevel=4)
        return replace(self, draws=draws)

    def _joined(self, first: Draws, second: Draws) -> Draws:
        parts = [first.points, second.points]
        if first.points.shape[1] != second.points.shape[1]:
            parts = list(map(self.posterior.with_locals, parts))
        return replace(first, points=torch.cat(parts), ess=first.ess + second.ess, chain_stats={})

    def error_of_guide(self) -> float:
        """How far any global's mean or log sd is from that of the draws, beyond their noise."""
        assert self.draws is not None
        posterior, q, x = self.posterior, self.posterior.gaussian, self.draws.points
        x = x if x.shape[1] == q.dim else x[:, posterior.globals]
        both = torch.cat([q.unwhiten(standard_normal(len(x), q.loc)), x])
        is_own = (torch.arange(len(both)) < len(x)).to(x)[:, None]
        weights = is_own / len(x), (1 - is_own) / len(x)
        values = as_seen(posterior.marginal(self.check.joint).layout, both)
        return float(moment_shifts(values, *weights).max()) - 2 / self.draws.ess**0.5

    def choose(self, count: int) -> Tensor | None:
        """Which of the held draws to give, in a random order. None repeats unless it must."""
        if self.draws is None:
            return None
        held = len(self.draws.points)
        return torch.randperm(max(count, held))[:count] % held

    def points(self, count: int, chosen: Tensor | None) -> Iterator[Tensor]:
        """Flat unconstrained draws, in blocks that fit in memory."""
        posterior = self.posterior
        block = max(1, budget.CHUNK // self.check.joint.layout.dim)
        for start in range(0, count, block):
            if self.draws is None or chosen is None:
                size = min(block, count - start)
                yield posterior.draw(standard_normal(size, posterior.centre, shuffled=True))
            else:
                yield posterior.with_locals(self.draws.points[chosen[start : start + block]])
