"""`fit`'s policy for simulators: screen the prior, settle on a mode, and then look for others."""

from collections.abc import Generator, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..approx.posterior import Posterior
from ..gaussian.draws import standard_normal
from ..gaussian.families import Gaussian
from ..infer.descent import OtherMode, Report, descend_by_values
from ..infer.estimators.multifidelity import MultifidelityEstimator
from ..infer.status import Status
from ..infer.step import NEWTON
from ..model.joint import Joint
from ..roms.rom import Focus
from ..roms.surrogate import Runs
from .local_search import PATIENCE, LocalSearch, level_of
from .rounds import Rounds
from .survey import Survey
from .twins import SMALL_GAP, TINY_GAP, check_jacobians, shows_noise, with_twin
from .waves import Waves

# If a ROM of the whole prior misses more than this share of the outputs, there may be false modes.
RUGGED_ERROR = 0.6
MAX_WAVES = 10
# A search that starts at one run is this wide, in the prior's sds.
START_WIDTH = 0.1
# In nats: simulator outputs that change the likelihood less than this tell the search nothing.
NO_INFLUENCE = 0.05


class Screen(NamedTuple):
    q: Gaussian
    values: Tensor
    influence: float
    """The most that another run's outputs would change a point's log joint."""
    most_telling: Tensor
    """The point whose own outputs raise its log joint most."""


class Search:
    """All the steps of a fit with simulators.

    :param explore: Whether the answer may lie away from the guide's own start.
    :param resumes: Whether that start is where an earlier search had got to.
    :param inherited: The runs of earlier fits, by call.
    """

    def __init__(
        self,
        start: Posterior,
        joint: Joint,
        tolerance: float,
        *,
        explore: bool,
        resumes: bool,
        inherited: Runs,
    ) -> None:
        self.rounds = Rounds(start, joint, tolerance)
        self.explore, self.resumes, self.inherited = explore, resumes, inherited
        self.is_informed, self.prior_runs = True, 0

    def steps(self) -> Iterator[Report]:
        rounds, rivals = self.rounds, tuple[OtherMode, ...]()
        best = yield from self._start()
        is_smooth, heaviest = rounds.is_smooth(best), None
        while is_smooth and not best.has_ended:
            yield rounds.report(best)
            rounds.advance(best)
            if rounds.is_noisy and not isinstance(best, Waves):
                best = rounds.waves_from(best.q)
        if is_smooth and self.is_informed and best.elbo > -torch.inf:
            survey = Survey(rounds, best, self.prior_runs, may_move=self.explore)
            yield from survey.steps()
            best, rivals, heaviest = survey.best, survey.rivals, survey.heaviest
            rounds.surrogate.train(best.answer, Focus.NOISE if rounds.is_noisy else Focus.CENTRE)
        if is_smooth and (best.has_converged or rounds.is_noisy):
            status = Status.CONVERGED if best.has_converged else Status.NOISY
            report = rounds.report(best, status if self.is_informed else Status.UNINFORMED)
            best_run = None if rounds.is_noisy else (heaviest or best).best_run
            yield report._replace(paid=report.paid._replace(best_run=best_run, rivals=rivals))
        else:
            yield from self._without_trust_in_the_rom(best.q)

    def _start(self) -> Generator[Report, None, LocalSearch]:
        """Screen the prior. Unless one ROM can describe all of it, narrow it down in waves."""
        rounds, surrogate = self.rounds, self.rounds.surrogate
        wide = rounds.prior if self.explore else rounds.origin
        count = max(rounds.points_for(2, 2), rounds.batch)
        surrogate.inherit(self.inherited, rounds.prior)
        if (local := self._from_inherited_runs(wide)) is not None:
            return local
        screens = [self._screen(wide, count, has_twin=True)]
        rounds.check_autograd(wide)
        if self.explore and screens[0].influence < NO_INFLUENCE:
            # All that the data say may lie in the prior's tails.
            screens += [self._screen(wide.scaled(by), count) for by in (2.0, 4.0)]
            if (telling := max(screens, key=lambda screen: screen.influence)).influence > 1:
                return rounds.search_from(
                    type(wide)(telling.most_telling, START_WIDTH * wide.factor)
                )
        self.is_informed = max(screen.influence for screen in screens) > 1e-9
        if rounds.is_noisy:
            local = rounds.waves_from(rounds.origin if self.resumes else screens[0].q)
            rounds.advance(local)
            return local
        while (
            self.explore and surrogate.error > RUGGED_ERROR and self.prior_runs < rounds.screen_size
        ):
            self._screen(wide, rounds.batch)  # A few more runs may yet be enough.
        if self.explore and surrogate.error > RUGGED_ERROR:
            return (yield from self._narrowed(screens[0].q))
        q, values, *_ = screens[0]
        local = rounds.search_from(rounds.origin if self.resumes and self.explore else q)
        if not (self.resumes and self.explore):  # The screen counts as its first batch.
            local.level, local.success = level_of(values), float(values.isfinite().double().mean())
        rounds.move(local)
        return local

    def _from_inherited_runs(self, wide: Gaussian) -> LocalSearch | None:
        """A search on the runs of earlier fits, if they can stand in for a screen."""
        rounds, surrogate = self.rounds, self.rounds.surrogate
        known = surrogate.count_near(wide, Focus.WHOLE if self.explore else Focus.CENTRE)
        if known < rounds.points_for(2, 2) - 1:
            return None
        surrogate.train(wide, Focus.WHOLE)
        rounds.check_autograd(wide)
        if self.explore and surrogate.error > RUGGED_ERROR:
            return None
        self.prior_runs = known * self.explore
        local = rounds.search_from(rounds.origin if self.resumes else wide)
        for _ in range(PATIENCE):  # These moves cost no runs, so none is held back.
            local.radius = rounds.calls.rank * 4
            rounds.move(local)
            if local.distances[-1] < rounds.tolerance / 4:
                break
        local.is_inherited, local.previous = True, None
        return local

    def _narrowed(self, wide: Gaussian) -> Generator[Report, None, LocalSearch]:
        """Waves, until the ROM's error no longer keeps the posterior wide."""
        rounds, waves = self.rounds, self.rounds.waves_from(wide)
        for _ in range(MAX_WAVES):
            rounds.advance(waves)
            if waves.influence < 1 or waves.changes[-1] < rounds.tolerance:
                break
            yield rounds.report(waves)
        local = rounds.search_from(waves.q)
        if waves.influence > 1:  # They have led nowhere, so the best run is the better start.
            local = rounds.search_from(type(wide)(rounds.highest[1], START_WIDTH * wide.factor))
            rounds.advance(local)
        else:
            rounds.move(local)
        return local

    def _screen(self, wide: Gaussian, count: int, *, has_twin: bool = False) -> Screen:
        """Run at draws from `wide`. If few have a joint, close in on the guide's own start."""
        rounds, joint, centre = self.rounds, self.rounds.joint, self.rounds.origin.loc
        narrower = (type(wide)(centre, by * wide.factor) for by in (0.1, 1e-2, 1e-4, 1e-6))
        for q in (wide, *narrower):
            x = q.unwhiten(standard_normal(count, q.loc))
            gap = SMALL_GAP if rounds.has_jacobians else TINY_GAP
            values, runs, rows = rounds.run(x := with_twin(x, q, gap) if has_twin else x)
            if has_twin and len(rows) == count:
                check_jacobians(joint, runs)
                rounds.is_noisy |= shows_noise(joint, rows, 0.0, gap)
            if (valid := values.isfinite()).sum() >= len(values) / 4:
                self.prior_runs += len(values) * self.explore
                # The runs of an earlier fit lie in clusters, where any ROM looks accurate.
                rounds.surrogate.train(q, Focus.WHOLE if self.explore else Focus.CENTRE)
                swapped = torch.cat([x[: len(rows)], rows.roll(1, 0)[:, q.dim :]], -1)
                gains = (
                    (values - joint.log_joint(swapped)).nan_to_num(0.0, 1e9, 0.0).where(valid, 0.0)
                )
                return Screen(q, values, float(gains.abs().max()), x[gains.argmax()])
        joint.explain(x[int(values.argmin())], "near any start tried")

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
