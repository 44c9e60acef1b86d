"""`fit`'s policy for simulators: spend each batch of runs where the ROM's posterior is.

Each round runs the simulators at a few draws from a chain, retrains the ROM on all runs so far,
finds the ROM's best Gaussian by substeps, and moves toward it as far as a trust region allows. The
ROM's error on those draws, measured before it has seen them, sizes the region and ends the fit.
"""

import math
from collections.abc import Generator, Iterator
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ..elbo.multifidelity import MultifidelityELBO
from ..elbo.objective import Objective
from ..elbo.pathwise import PathwiseELBO
from ..errors import ModelError
from ..gaussian.draws import standard_normal
from ..gaussian.families import Gaussian, diagonal
from ..guides.base import BaseGuide
from ..optim.optimizers import NaturalNewton, NaturalQuasiNewton
from ..roms.surrogate import Runs, Surrogate
from ..simulators.ledger import OutOfRuns, current_ledger
from ..target.gradient_check import has_true_gradients
from ..target.misfit import is_misfit
from ..target.seeding import new_seed, seeded
from ..target.target import Target
from .chain import Chain, level_of, survivors
from .descent import Report, descend
from .start import find_start, prior_gaussian
from .status import Status
from .stopping import SETTLED, AveragedDraws
from .survey import SPACING, Survey, is_same_mode

# Batches are multiples of this, so that 2, 4 or 8 workers all stay busy.
WORKERS = 8
# If a ROM of the whole prior misses more than this share of the outputs, there may be false modes.
RUGGED_ERROR = 0.6
# How many chains run in each lap of the race. The last number holds from then on.
FIELD = (48, 6, 4, 3)
MAX_LAPS = 14
CHAIN_WIDTH = 0.1
MAX_SUBSTEPS = 12
# In nats: simulator outputs that change the likelihood less than this tell the search nothing.
NO_INFLUENCE = 0.05
# A run whose log joint is this many times further from the best than is usual counts as failed.
HOPELESS = 1e6
DIFFERENCE_STEP = 1e-3
# Unless a ROM of the whole prior is accurate, it gets this many draws of the prior.
PRIOR_RUNS = 32
MAX_SURVEY_LAPS = 10
# A mode this far below the best holds 5% as much mass.
RIVAL_NATS = 3.0


class Screen(NamedTuple):
    q: Gaussian
    x: Tensor
    values: Tensor
    runs: Runs
    influence: float
    """The most that another run's outputs would change a point's log joint."""


class Search:
    """:param explore: Whether the answer may lie away from the guide's own start.
    :param resumes: Whether that start is where an earlier search had got to.
    """

    def __init__(self, guide: BaseGuide, target: Target, explore: bool, resumes: bool) -> None:
        self.guide, self.target, self.explore, self.resumes = guide, target, explore, resumes
        self.surrogate = Surrogate(target)
        self.origin = guide.gaussian()
        self.free = _free_coordinates(target, self.origin)
        sizes = sum(call.inputs.size for call in target.layout.calls)
        self.dim = max(min(int((~self.free).sum()), sizes), 1)
        self.batch = _whole_batches((self.dim + 2) / 2)
        self.seed = new_seed()
        self.fallback: MultifidelityELBO | None = None
        self.has_autograd = self.is_informed = True
        self.has_old_runs, self.prior_runs = False, 0
        self.best: Chain | None = None
        self.rival: Chain | None = None
        """The chain of the heaviest other mode that real runs have confirmed."""

    def inherit(self) -> None:
        """Learn from the runs of an earlier search too."""
        self.surrogate.inherit()
        self.has_old_runs = True

    def steps(self) -> Iterator[Report]:
        chains = self._first_chains()
        for lap in range(1, MAX_LAPS):
            chains = survivors(chains, FIELD[min(lap, len(FIELD) - 1)])
            if len(chains) == 1 or all(chain.has_arrived for chain in chains):
                break
            yield self._report(chains[0])
            self._round([chain for chain in chains if not chain.has_arrived])
        chain = max(chains, key=lambda chain: chain.level)
        if chain.surrogate is not self.surrogate:
            chain.surrogate = self.surrogate
            self._move(chain)
        # Substeps are blind to a jump in the model around the simulators.
        trusted = has_true_gradients(self._cheap(chain, rehearsed=True), chain.q)
        while trusted and not (chain.has_converged or chain.is_stuck):
            yield self._report(chain)
            self._round([chain])
        if trusted and self.is_informed and chain.best_run is not None:
            chain = yield from self._heaviest_mode(chain)
        if not (trusted and chain.has_converged):
            yield from self._correct(chain)
        self.best = chain
        yield self._report(chain, Status.CONVERGED if self.is_informed else Status.UNINFORMED)

    def _heaviest_mode(self, best: Chain) -> Generator[Report, None, Chain]:
        """Look for other modes, and follow those that may hold mass until runs confirm them."""
        survey, chains = Survey(self.surrogate, self.prior, self.has_autograd), [best]
        for lap in range(MAX_SURVEY_LAPS):
            assert best.best_run is not None
            # Data that the best mode cannot explain are a reason to look for longer.
            effort = 2 if is_misfit(self.target, best.best_run) else 1
            survey.retrain()
            peaks = survey.peaks([chain.q for chain in chains])[: self.batch]
            needed = 2 * self.dim + 2 if survey.is_accurate else effort * PRIOR_RUNS
            is_covered = self.prior_runs >= needed
            if (is_covered and not peaks) or lap >= effort * MAX_SURVEY_LAPS // 2:
                break
            yield self._report(best)
            spare = self.batch - len(peaks)
            x = self.prior.scaled(1.25).colour(standard_normal(self.batch, best.q.loc))[:spare]
            values = self._run(torch.cat([*(peak.q.loc[None] for peak in peaks), x]))[0]
            self.prior_runs += spare
            for peak, value in zip(peaks, values.tolist()):
                bar = best.log_mass - RIVAL_NATS - best.q.dim**0.5
                is_new = not any(is_same_mode(peak.q, chain.q) for chain in chains)
                if is_new and survey.judge(peak, value, bar):
                    survey.drop(peak)
                    start = type(best.q).from_root(peak.q.loc, peak.q.factor)
                    chain = Chain(start, self.surrogate, self.dim)
                    if (yield from self._follow(chain, chains, best, bar)):
                        chains.append(chain)
                        best = chain if self.explore and chain.log_mass > best.log_mass else best
        others = [chain for chain in chains if chain is not best]
        self.rival = max(others, key=lambda chain: chain.log_mass, default=None)
        self.surrogate.train(best.q)
        return best

    def _follow(
        self, chain: Chain, known: list[Chain], best: Chain, bar: float
    ) -> Generator[Report, None, bool]:
        """Run a chain to its end, and say whether that is a new mode whose mass reaches `bar`."""
        while not (chain.has_converged or chain.is_stuck):
            yield self._report(best)
            self._round([chain])
            if chain.is_hopeless(bar) or any(is_same_mode(chain.q, other.q) for other in known):
                return False
        return chain.best_run is not None

    def _first_chains(self) -> list[Chain]:
        """Screen the prior. If one ROM can describe all of it, one chain is enough."""
        wide = self.prior if self.explore else self.origin
        count = _whole_batches(2 * self.dim + 2)
        screens = [self._screen(wide, count)]
        self.has_autograd = self._autograd_works(wide)
        if self.explore and screens[0].influence < NO_INFLUENCE:
            # All that the data say may lie in the prior's tails.
            screens += [self._screen(wide.scaled(by), count) for by in (2.0, 4.0)]
            if max(screen.influence for screen in screens) > 1:
                return self._first_lap(wide, screens)
        self.is_informed = max(screen.influence for screen in screens) > 1e-9
        while self.explore and self.surrogate.error > RUGGED_ERROR and len(screens) < 3:
            screens.append(self._screen(wide, count))
        if self.explore and self.surrogate.error > RUGGED_ERROR:
            return self._first_lap(wide, screens)
        q, _, values, *_ = screens[0]
        success = float(values.isfinite().double().mean())
        chain = Chain(q, self.surrogate, self.dim, level_of(values), success)
        if self.resumes and self.explore:
            chain = Chain(self.origin, self.surrogate, self.dim)
        self._move(chain)
        return [chain]

    @cached_property
    def prior(self) -> Gaussian:
        """A Gaussian like the prior."""
        prior, proper = prior_gaussian(self.target, self.origin)
        if not proper or not self.target.plan.accepts_gradients:
            return prior
        return self._substeps(self.target.prior(), prior, MAX_SUBSTEPS)[0]

    def _screen(self, wide: Gaussian, count: int) -> Screen:
        """Run at draws from `wide`. If few have a density, close in on the guide's own start."""
        narrower = (type(wide)(self.origin.loc, by * wide.factor) for by in (0.1, 1e-2, 1e-4, 1e-6))
        for q in (wide, *narrower):
            x = q.colour(standard_normal(count, q.loc))
            values, runs, rows = self._run(x)
            if (valid := values.isfinite()).sum() >= len(values) / 4:
                self.prior_runs += len(values) * self.explore
                # The runs of an earlier search lie in clusters, where any ROM looks accurate.
                self.surrogate.train(q, SPACING if self.has_old_runs and self.explore else 0.0)
                swapped = torch.cat([x[: len(rows)], rows.roll(1, 0)[:, q.dim :]], -1)
                influence = (values - self.target.log_joint(swapped)).abs().nan_to_num(0.0, 1e9)
                return Screen(q, x[: len(rows)], values, runs, float(influence[valid].max()))
        self.target.explain(x[int(values.argmin())], "near any start tried")

    def _autograd_works(self, q: Gaussian) -> bool:
        """Whether gradients get from the latents into the simulators, and on to the data."""
        with suppress(RuntimeError):
            return self.target.plan.accepts_gradients and has_true_gradients(
                self.surrogate.target, q
            )
        return False

    def _cheap(self, chain: Chain, *, rehearsed: bool = False) -> Target:
        solver = self.target.rehearse if rehearsed else chain.surrogate.target.solver
        cheap = self.target.with_solver(solver)
        if not self.has_autograd:
            cheap.difference_steps = DIFFERENCE_STEP * diagonal(chain.q.factor)
        return cheap

    def _first_lap(self, wide: Gaussian, screens: list[Screen]) -> list[Chain]:
        """Linearise the simulators at many screened points, and see what each one promises."""
        starts = [
            (float(value), point, _rows(runs, slice(i, i + 1)))
            for _, points, values, runs, _ in screens
            for i, (point, value) in enumerate(zip(points, values))
            if value.isfinite()
        ]
        starts = sorted(starts, key=lambda start: -start[0])[: FIELD[0]]
        chains = []
        for _, point, runs in starts:
            # Each learns from its own runs: a ROM of all would pull every chain to their average.
            q = type(wide)(point, CHAIN_WIDTH * wide.factor)
            chains.append(Chain(q, Surrogate(self.target), self.dim))
            chains[-1].surrogate.add(runs)
        self.guide.move_to(chains[0].q)
        z = wide.loc.new_zeros(self.dim, wide.dim)
        directions = torch.randn(int((~self.free).sum()), self.dim).to(z)
        z[:, ~self.free] = self.dim**0.5 * torch.linalg.qr(directions).Q.T
        self._round(chains, z)
        return chains

    def _run(self, x: Tensor) -> tuple[Tensor, Runs, Tensor]:
        """Run as many rows as the budget allows. Returns their log joints, runs and outputs."""
        count = int(min(len(x), current_ledger().remaining / len(self.target.layout.calls)))
        if count < 1:
            raise OutOfRuns
        rows, runs = self.surrogate.run(x[:count])
        values = self.target.log_joint(rows)
        # A solver may signal failure by a huge output, which would wreck a ROM.
        gaps = values.max() - values
        hopeless = values.isfinite() & (
            gaps > HOPELESS * (gaps.sort().values[count // 4] + x.shape[1])
        )
        runs = [
            (inputs, outputs.masked_fill(hopeless[:, None], torch.nan)) for inputs, outputs in runs
        ]
        self.surrogate.add(runs)
        return values.masked_fill(hopeless, -torch.inf), runs, rows

    def _round(self, chains: list[Chain], z: Tensor | None = None) -> None:
        z = standard_normal(self.batch, self.origin.loc) if z is None else z
        x = torch.cat([chain.q.colour(z) for chain in chains])
        values, runs, rows = self._run(x)
        for chain, start in zip(chains, range(0, len(values), len(z))):
            own = slice(start, min(start + len(z), len(values)))
            predicted = chain.surrogate.target.log_joint(x[own]) if chain.changes else None
            chain.judge(z[: len(values[own])], rows[own], values[own], predicted)
            if chain.surrogate is not self.surrogate:
                chain.surrogate.add(_rows(runs, own))
            self._move(chain)

    def _move(self, chain: Chain) -> None:
        """Retrain the ROM, and head for its best Gaussian."""
        chain.surrogate.train(chain.q)
        cheap, q = self._cheap(chain), chain.q
        racing = chain.surrogate is not self.surrogate
        try:
            if not chain.changes or chain.changes[-1] > 1:
                q = find_start(cheap, q, explore=False)
            chain.head_for(*self._substeps(cheap, q, 2 if racing else MAX_SUBSTEPS))
        except ModelError:  # The ROM has no density here. Runs nearer the centre may give it one.
            chain.head_for(chain.q.scaled(0.5), -math.inf)

    def _substeps(self, cheap: Target, q: Gaussian, count: int) -> tuple[Gaussian, float]:
        # The same draws in every round, so that only the runs can move the answer.
        with seeded(self.seed):
            most = 128 if any(simulator.rom for simulator in cheap.simulators) else 1024
            particles = cheap.plan.affordable(2**19, most) if count == MAX_SUBSTEPS else 0
            loss = PathwiseELBO(max(particles, 4 * q.dim + 16), resample=False)
            objective, optim = Objective(self.guide, cheap, loss), NaturalQuasiNewton()
            self.guide.move_to(q)
            for _ in range(count):
                estimate = objective.begin_step()
                if estimate.step_size(optim.step_on(objective).proposal) < SETTLED:
                    break
        return self.guide.gaussian(), (objective.latest or estimate).elbo

    def _report(self, chain: Chain, status: Status | None = None) -> Report:
        self.guide.move_to(chain.answer)
        remaining = math.sqrt(2 * chain.changes[-1]) if chain.changes else math.inf
        return Report(chain.elbo, chain.elbo_se, chain.fraction, remaining, self.batch, status)

    def _correct(self, chain: Chain) -> Iterator[Report]:
        """The ROM cannot be made accurate, so go on with it as a mere control variate."""
        loss = self.fallback = MultifidelityELBO(4 * self.batch, 16 * self.batch)
        loss.surrogate = self.surrogate
        self.guide.move_to(chain.q)
        rule = AveragedDraws(loss, chain.q, may_grow=True)
        return descend(self.guide, self.target, loss, NaturalNewton(), rule, self.origin)


def _free_coordinates(target: Target, q: Gaussian) -> Tensor:
    """Which latent coordinates never enter a simulator, and so cost no runs."""
    x = q.colour(standard_normal(1, q.loc))
    inputs = target.rehearsed_inputs(torch.cat([x, x + (0.1 * (x[0].abs() + q.sd)).diag()]))
    return (inputs[1:] == inputs[0]).all(-1)


def _rows(runs: Runs, rows: slice) -> Runs:
    return [(inputs[rows], outputs[rows]) for inputs, outputs in runs]


def _whole_batches(count: float) -> int:
    return WORKERS * math.ceil(count / WORKERS)
