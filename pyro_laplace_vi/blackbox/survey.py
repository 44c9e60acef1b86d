"""Looking for a simulator's other modes, on a ROM of the whole prior.

Such a ROM is too rough to give a mode's height, but it shows where modes may be, at no cost. One
real run at each of those places then improves the ROM just there. A place is dropped once the ROM
has foreseen its run well enough to know that it lies far below the best mode.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from .. import budget
from ..gaussian.draws import standard_normal
from ..gaussian.families import Gaussian
from ..gaussian.paths import furthest
from ..infer.descent import OtherMode, Report
from ..infer.modes import RIVAL_NATS, Mode, find_modes, is_same_mode
from ..infer.start import MAX_CLIMBS
from ..model.misfit import is_misfit
from ..roms.rom import SPACING, Focus
from ..seeding import new_seed, seeded
from .local_search import LocalSearch, is_near
from .rounds import Rounds

# Unless the ROM misses less than this share of the outputs' spread, it gets so many prior draws.
ACCURATE, PRIOR_RUNS = 0.05, 32
MAX_ROUNDS = 5


class Survey:
    """Finds other modes, and follows those that may hold mass until real runs confirm them.

    :param prior_runs: How many draws of the prior have been run already.
    :param may_move: Whether a heavier mode replaces `best`, or only becomes its rival.
    """

    def __init__(
        self, rounds: Rounds, best: LocalSearch, prior_runs: int, *, may_move: bool
    ) -> None:
        self.rounds, self.best, self.prior_runs, self.may_move = rounds, best, prior_runs, may_move
        self.prior, self.rom = rounds.prior, rounds.surrogate
        self.modes = [best]
        self.dropped: list[Tensor] = []
        self.followed: list[Tensor] = []
        self.seed = new_seed()

    @property
    def heaviest(self) -> LocalSearch:
        return max(self.modes, key=lambda mode: mode.log_mass)

    @property
    def rivals(self) -> tuple[OtherMode, ...]:
        """The other modes, heaviest first."""
        best, site_of = self.best.answer, self.rounds.joint.layout.site_of
        others = sorted(self.modes, key=lambda mode: -mode.log_mass)
        return tuple(
            OtherMode(mode.log_mass, site_of(furthest(best, mode.answer)), mode.answer)
            for mode in others
            if mode is not self.best
        )

    @property
    def is_misfit(self) -> bool:
        """Whether the data are far from the best run, which says nothing if runs are noisy."""
        row = self.heaviest.best_run
        return not self.rounds.is_noisy and row is not None and is_misfit(self.rounds.joint, row)

    @property
    def bar(self) -> float:
        """The least log mass that could matter, given the noise in one run."""
        return self.best.log_mass - RIVAL_NATS - self.prior.dim**0.5

    def steps(self) -> Iterator[Report]:
        rounds = self.rounds
        for count in range(2 * MAX_ROUNDS):
            # Data that the best mode cannot explain are a reason to look for twice as long.
            effort = 2 if self.is_misfit else 1
            peaks = self._peaks()[: rounds.batch]
            # The same runs may just have passed for an earlier fit, so chance must not fail them.
            is_accurate = self.rom.error < ACCURATE * (3 if self.best.is_inherited else 1)
            needed = rounds.points_for(0, effort * PRIOR_RUNS)
            needed = rounds.points_for(2, 2) if is_accurate or rounds.has_jacobians else needed
            if (self.prior_runs >= needed and not peaks) or count >= effort * MAX_ROUNDS:
                return
            yield rounds.report(self.best)
            # A mode that the first search has missed is likely to lie in the prior's tails.
            x = self.prior.scaled(1.25).unwhiten(standard_normal(rounds.batch, self.prior.loc))
            x = torch.cat([*(peak.gaussian.loc[None] for peak in peaks), x])[: rounds.batch]
            x = x[: len(peaks)] if self.best.is_inherited and self.prior_runs >= needed else x
            self.prior_runs += len(x) - len(peaks)
            values, _, rows = rounds.run(x, jacobians=False)
            if rounds.is_noisy:  # A run then has twice the noise that its ROM would have.
                rounds.surrogate.train(self.best.q, Focus.NOISE)
                noisy = rounds.surrogate.with_noise(self.best.q.loc)
                values = noisy.log_joint(rows) + noisy.root.shape[1] / 2
            for peak, value in zip(peaks, values.tolist()):
                yield from self._judge(peak, value)

    def _peaks(self) -> list[Mode]:
        """The modes of a new ROM, highest first, less those that are known or settled."""
        prior, self.rom = self.prior, self.rom.with_batches(self.rounds.surrogate.batches)
        self.rom.train(prior, Focus.WHOLE)
        per_start = prior.dim if self.rounds.has_autograd else prior.dim**2
        count = self.rom.joint.plan.affordable(budget.STAGE_WORK // 4 // per_start, PRIOR_RUNS)
        with seeded(self.seed):
            starts = prior.scaled(1.5).unwhiten(standard_normal(max(count, MAX_CLIMBS), prior.loc))
        known = [mode.q for mode in self.modes]
        # A known mode lies a little elsewhere on this ROM.
        known += [peak.gaussian for peak in self._climb(torch.stack([q.loc for q in known]))]
        found = []
        for peak in self._climb(starts):
            z = prior.whiten(peak.gaussian.loc)
            # The run that dropped a place may itself show the ROM a high mode beside it.
            settled = self.followed + self.dropped * (peak.log_mass < self.bar)
            is_settled = any((z - other).norm() < 3 * SPACING for other in settled)
            is_known = any(is_same_mode(peak.gaussian, q) for q in known)
            if not (is_settled or is_known) and is_near(prior.scaled(1.25), peak.gaussian.loc):
                found.append(peak)
                known.append(peak.gaussian)
        return found

    def _climb(self, starts: Tensor) -> list[Mode]:
        return find_modes(
            self.rom.joint, starts, gradients=self.rounds.has_autograd, every=True
        ).modes

    def _judge(self, peak: Mode, real: float) -> Iterator[Report]:
        """Given the real log joint at a peak: follow it, drop it, or leave it to the next ROM."""
        surprise, shortfall = real - peak.log_joint, self.bar - peak.log_mass
        z = self.prior.whiten(peak.gaussian.loc)
        if surprise > shortfall:
            self.followed.append(z)
            yield from self._follow(
                type(self.prior).from_root(peak.gaussian.loc, peak.gaussian.factor)
            )
        elif real == -torch.inf or 4 * abs(surprise) < shortfall:
            self.dropped.append(z)

    def _follow(self, start: Gaussian) -> Iterator[Report]:
        """Search from here, unless that leads to a known mode or to one with too little mass."""
        rounds = self.rounds
        local = rounds.search_from(start)
        while not local.has_ended:
            if local.is_hopeless(self.bar) or any(is_same_mode(local.q, m.q) for m in self.modes):
                return
            yield rounds.report(self.best)
            rounds.advance(local)
        if local.elbo > -torch.inf and not any(is_same_mode(local.q, m.q) for m in self.modes):
            self.modes.append(local)
            if self.may_move and local.log_mass > self.best.log_mass:
                self.best = local
