"""`fit`'s policy for simulators: screen the prior, settle on a mode, and then look for others."""

from collections.abc import Generator, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..approx.posterior import Posterior
from ..gaussian.draws import standard_normal
from ..gaussian.families import Gaussian
from ..infer.descent import Report, descend_by_values
from ..infer.estimators.multifidelity import MultifidelityEstimator
from ..infer.status import Status
from ..infer.step import NEWTON
from ..model.joint import Joint
from ..roms.surrogate import Runs, Surrogate
from .local_search import PATIENCE, LocalSearch, level_of, survivors
from .rounds import Rounds, some_runs, whole_batches
from .survey import SPACING, Survey

# If a ROM of the whole prior misses more than this share of the outputs, there may be false modes.
RUGGED_ERROR = 0.6
# How many searches run in each lap of the race. The last number holds from then on.
FIELD = (48, 6, 4, 3)
# Each starts this wide, in the prior's sds.
START_WIDTH = 0.1
# In nats: simulator outputs that change the likelihood less than this tell the search nothing.
NO_INFLUENCE = 0.05


class Screen(NamedTuple):
    q: Gaussian
    x: Tensor
    values: Tensor
    runs: Runs
    influence: float
    """The most that another run's outputs would change a point's log joint."""


class Search:
    """All the steps of a fit with simulators.

    :param explore: Whether the answer may lie away from the guide's own start.
    :param resumes: Whether that start is where an earlier search had got to.
    :param inherits_runs: Whether to learn from the runs that a checkpoint holds.
    """

    def __init__(
        self,
        start: Posterior,
        joint: Joint,
        tolerance: float,
        *,
        explore: bool,
        resumes: bool,
        inherits_runs: bool,
    ) -> None:
        self.rounds = Rounds(start, joint, tolerance)
        self.explore, self.resumes, self.inherits_runs = explore, resumes, inherits_runs
        self.is_informed, self.prior_runs = True, 0
        if inherits_runs:
            self.rounds.surrogate.inherit()

    def steps(self) -> Iterator[Report]:
        rounds, rival = self.rounds, None
        best = yield from self._race(self._starts())
        is_smooth = rounds.is_smooth(best)
        while is_smooth and not best.has_ended:
            yield rounds.report(best)
            rounds.advance([best])
        if is_smooth and self.is_informed and best.best_run is not None:
            survey = Survey(rounds, best, self.prior_runs, may_move=self.explore)
            yield from survey.steps()
            best, rival = survey.best, survey.rival
            rounds.surrogate.train(best.q)
        if is_smooth and best.has_converged:
            report = rounds.report(
                best, Status.CONVERGED if self.is_informed else Status.UNINFORMED
            )
            yield report._replace(paid=report.paid._replace(best_run=best.best_run, rival=rival))
        else:
            yield from self._without_trust_in_the_rom(best.q)

    def _starts(self) -> list[LocalSearch]:
        """Screen the prior. If one ROM can describe all of it, one search is enough."""
        rounds, surrogate = self.rounds, self.rounds.surrogate
        wide = rounds.prior if self.explore else rounds.origin
        count = whole_batches(2 * rounds.dim + 2)
        screens = [self._screen(wide, count)]
        rounds.check_autograd(wide)
        if self.explore and screens[0].influence < NO_INFLUENCE:
            # All that the data say may lie in the prior's tails.
            screens += [self._screen(wide.scaled(by), count) for by in (2.0, 4.0)]
            if max(screen.influence for screen in screens) > 1:
                return self._first_lap(wide, screens)
        self.is_informed = max(screen.influence for screen in screens) > 1e-9
        while self.explore and surrogate.error > RUGGED_ERROR and len(screens) < 3:
            screens.append(self._screen(wide, count))
        if self.explore and surrogate.error > RUGGED_ERROR:
            return self._first_lap(wide, screens)
        q, _, values, *_ = screens[0]
        local = rounds.search_from(rounds.origin if self.resumes and self.explore else q)
        if not (self.resumes and self.explore):  # The screen counts as its first batch.
            local.level, local.success = level_of(values), float(values.isfinite().double().mean())
        rounds.move(local)
        return [local]

    def _screen(self, wide: Gaussian, count: int) -> Screen:
        """Run at draws from `wide`. If few have a joint, close in on the guide's own start."""
        rounds, joint, centre = self.rounds, self.rounds.joint, self.rounds.origin.loc
        narrower = (type(wide)(centre, by * wide.factor) for by in (0.1, 1e-2, 1e-4, 1e-6))
        for q in (wide, *narrower):
            x = q.unwhiten(standard_normal(count, q.loc))
            values, runs, rows = rounds.run(x)
            if (valid := values.isfinite()).sum() >= len(values) / 4:
                self.prior_runs += len(values) * self.explore
                # The runs of an earlier search lie in clusters, where any ROM looks accurate.
                rounds.surrogate.train(q, SPACING if self.inherits_runs and self.explore else 0.0)
                swapped = torch.cat([x[: len(rows)], rows.roll(1, 0)[:, q.dim :]], -1)
                influence = (values - joint.log_joint(swapped)).abs().nan_to_num(0.0, 1e9)
                return Screen(q, x[: len(rows)], values, runs, float(influence[valid].max()))
        joint.explain(x[int(values.argmin())], "near any start tried")

    def _first_lap(self, wide: Gaussian, screens: list[Screen]) -> list[LocalSearch]:
        """Linearise the simulators at many screened points, and see what each one promises."""
        rounds, searches = self.rounds, []
        starts = [
            (float(value), point, some_runs(runs, slice(i, i + 1)))
            for _, points, values, runs, _ in screens
            for i, (point, value) in enumerate(zip(points, values))
            if value.isfinite()
        ]
        for _, point, runs in sorted(starts, key=lambda start: -start[0])[: FIELD[0]]:
            # Each learns from its own runs: a ROM of all would pull every search to their average.
            q = type(wide)(point, START_WIDTH * wide.factor)
            searches.append(rounds.search_from(q, Surrogate(rounds.joint)))
            searches[-1].surrogate.add(runs)
        z = wide.loc.new_zeros(rounds.dim, wide.dim)
        directions = torch.randn(int((~rounds.free).sum()), rounds.dim).to(z)
        z[:, ~rounds.free] = rounds.dim**0.5 * torch.linalg.qr(directions).Q.T
        rounds.advance(searches, z)
        return searches

    def _race(self, searches: list[LocalSearch]) -> Generator[Report, None, LocalSearch]:
        """Advance the searches that promise most, until one is left or all know their heights."""
        rounds = self.rounds
        for lap in range(1, PATIENCE):
            searches = survivors(searches, FIELD[min(lap, len(FIELD) - 1)])
            if len(searches) == 1 or all(local.has_arrived for local in searches):
                break
            yield rounds.report(searches[0])
            rounds.advance([local for local in searches if not local.has_arrived])
        winner = max(searches, key=lambda local: local.level)
        if winner.surrogate is not rounds.surrogate:
            winner.surrogate = rounds.surrogate
            rounds.move(winner)
        return winner

    def _without_trust_in_the_rom(self, q: Gaussian) -> Iterator[Report]:
        """The ROM cannot be made accurate, so go on with it as a mere control variate."""
        rounds = self.rounds
        estimator = MultifidelityEstimator(4 * rounds.batch, 16 * rounds.batch)
        estimator.surrogate, start = rounds.surrogate, rounds.start.moved_to(q, rounds.joint)
        for report in descend_by_values(
            start, rounds.joint, estimator, NEWTON, rounds.tolerance, rounds.origin, may_grow=True
        ):
            yield report._replace(
                method="No ROM became accurate, so it went on by multifidelity VI."
            )
