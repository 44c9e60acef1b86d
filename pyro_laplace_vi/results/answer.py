"""A fit's final answer: its guide's posterior, or the draws that correct it."""

import math
import warnings
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .. import budget
from ..approx.draws import Draws, final
from ..approx.posterior import Posterior
from ..check.check import Check
from ..check.diagnosis import Findings
from ..correct.correction import corrections
from ..correct.job import Allowance, Job
from ..correct.on_rom import retested
from ..errors import PoorFitWarning
from ..gaussian.draws import standard_normal
from ..gaussian.moments import moment_shifts
from ..model.threads import threads_for
from ..model.values import as_seen
from ..seeding import seeded
from ..simulators.ledger import Ledger

# A model that has no gradients and is run point by point may be slow. So its correction may take
# only this many times the evaluations that its fit took.
MAX_COST_RATIO = 8


@dataclass(frozen=True, eq=False)
class Answer:
    posterior: Posterior
    check: Check
    draws: Draws | None = None
    findings: Findings | None = None
    """None until the check has run in this process."""

    def is_in_doubt(self, ledger: Ledger) -> bool:
        """Whether the findings call for a correction, given what one would cost."""
        assert self.findings is not None
        plan = self.posterior.marginal(self.check.joint).plan
        return self.findings.calls_for_correction(self._job(ledger).can_refine(plan))

    def improvements(
        self, ledger: Ledger, size: int = 0, *, may_run: bool = False
    ) -> Iterator[Draws]:
        """Ever better draws. The fit's ledger counts any evaluations that are paid for.

        :param may_run: Whether simulators may be run, on that ledger, which must then be open.
        """
        own, is_paid = Ledger(), may_run and bool(self.check.joint.layout.calls)
        own.counts_evaluations = self._pays_for_evaluations
        confirmed = None if self.draws is None or may_run else self.draws.points
        job = replace(self._job(ledger, size), may_run=is_paid, confirmed=confirmed)
        with threads_for(self.check.joint), nullcontext() if is_paid else own.open():
            try:
                findings = self.findings or self.check.quickly(self.posterior, Ledger())
                yield from corrections(findings, self.check, job)
            finally:
                ledger.num_runs += own.num_runs

    @property
    def _pays_for_evaluations(self) -> bool:
        return self.check.paid.last_batch is not None and not self.check.joint.layout.calls

    def _job(self, ledger: Ledger, size: int = 0) -> Job:
        most = ledger.remaining if self._pays_for_evaluations else math.inf
        if self._pays_for_evaluations and not self.check.joint.plan.batcher.vectorised:
            most = min(most, MAX_COST_RATIO * ledger.num_runs)
        return Job(self.check.tolerance, Allowance(evaluations=most), size)

    def with_room_for(self, count: int, ledger: Ledger) -> Answer:
        """The same, corrected and with at least `count` draws. New corrections give any more."""
        draws = self.draws
        while draws is None or (len(draws.points) < count and not draws.fault):
            more = final(self.improvements(ledger, count - (len(draws.points) if draws else 0)))
            if more is None or (draws and more.fault):
                break
            draws = more if draws is None else self._joined(draws, more)
        message = ""
        if draws is None:
            message = "No correction could be made, so these are the guide's own draws."
        elif self.draws is None and draws.fault:
            message = f"Resampling is unreliable here. {draws.fault}"
        elif len(draws.points) < count:
            message = f"Only {len(draws.points):,} draws could be made, so some repeat."
        if message:
            warnings.warn(message, PoorFitWarning, stacklevel=4)
        return replace(self, draws=draws)

    def retested(self, num_runs: int, seed: int) -> Answer:
        """The same, with a fault if new runs at some of its draws belie their ROM."""
        assert self.draws is not None
        with seeded(seed):
            draws = retested(self.check.paid, self.draws, num_runs, self.check.tolerance)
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
        block = max(1, budget.CHUNK // (self.check.joint.layout.dim or 1))
        for start in range(0, count, block):
            if self.draws is None or chosen is None:
                size = min(block, count - start)
                yield posterior.draw(standard_normal(size, posterior.centre, shuffled=True))
            else:
                yield posterior.with_locals(self.draws.points[chosen[start : start + block]])
