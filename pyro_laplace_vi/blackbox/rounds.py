"""One round of `fit`'s policy for simulators: spend a batch of runs where the ROM's posterior is.

A round runs the simulators at a few draws from a local search, retrains the ROM on all runs so far,
finds the ROM's best Gaussian by substeps, and moves toward it as far as a trust region allows. The
ROM's error on those draws, measured before it has seen them, sizes the region and ends the search.
"""

import math
from collections import Counter
from contextlib import suppress
from functools import cached_property
from itertools import islice

import torch
from torch import Tensor

from .. import budget
from ..approx.family import FreeGaussian
from ..approx.posterior import Posterior
from ..errors import ModelError
from ..gaussian.differences import SMALL_STEP
from ..gaussian.draws import standard_normal
from ..gaussian.families import Gaussian, diagonal
from ..gaussian.paths import divergence
from ..infer.descent import PaidRuns, Report
from ..infer.estimators.pathwise import PathwiseEstimator
from ..infer.objective import Objective, State
from ..infer.start import find_start, prior_gaussian
from ..infer.status import Status
from ..infer.step import QUASI_NEWTON, steps
from ..infer.stopping import SETTLED
from ..model.by_differences import ByDifferences
from ..model.density import Density, assign
from ..model.gradient_check import has_true_gradients
from ..model.joint import Joint
from ..roms.calls import Calls
from ..roms.noise import MAX_DIRECTIONS
from ..roms.rom import WIDENING, Focus
from ..roms.surrogate import Runs, Surrogate
from ..seeding import new_seed, seeded
from ..tolerance import OPTIMISER_SHARE
from .local_search import LocalSearch
from .twins import WIDE_GAP, shows_noise, with_twin
from .waves import Waves

# Batches are multiples of this, so that 2, 4 or 8 workers all stay busy.
WORKERS = 8
MAX_SUBSTEPS = 12
MAX_STEEPENINGS = 4
# Fewer would not show how much a ROM's error varies.
FEWEST_POINTS = 4


class Rounds:
    """The simulators of one fit, with all their runs so far."""

    def __init__(self, start: Posterior, joint: Joint, tolerance: float) -> None:
        self.start, self.joint, self.tolerance = start, joint, tolerance
        self.origin = start.gaussian
        self.calls = Calls.of(joint, self.origin)
        self.surrogate = Surrogate(joint, self.calls.owners)
        self.has_jacobians = any(simulator.jacobian for simulator in joint.simulators)
        self.least_batch = self.points_for(0.5, 1)
        self.batch = max(self.least_batch, _points_for_workers(joint))
        self.screen_size = self.points_for(3, 6)
        """Enough points to tell whether a ROM is poor, and not only short of runs."""
        self.wave_size = self.points_for(5, 10)
        """Enough to show which outputs it misses, and how their errors go together."""
        self.is_noisy = False
        """Whether a solver has been seen to be random or rough."""
        self.highest = -math.inf, self.origin.loc
        """The highest log joint of any run, and its point."""
        self.seed = new_seed()
        self.has_autograd = True

    @cached_property
    def prior(self) -> Gaussian:
        """A Gaussian like the prior."""
        prior, proper = prior_gaussian(self.joint, self.origin)
        if not proper or not self.joint.plan.accepts_gradients:
            return prior
        return self._substeps(self.joint.prior(), prior, MAX_SUBSTEPS)[0]

    def points_for(self, each: float, more: int) -> int:
        """How many points give every ROM `each` runs for each of its dimensions, and `more`."""
        counts = [FEWEST_POINTS]
        for simulator, owner, dim in zip(self.joint.simulators, self.calls.owners, self.calls.dims):
            # A Jacobian tells as much as a run along each dimension.
            runs = each * (2 if simulator.jacobian else dim) + more
            shares = self.calls.owners.count(owner)
            multiple = WORKERS // (2 if simulator.jacobian else 1) if shares == 1 else 1
            counts.append(multiple * math.ceil(runs / shares / multiple))
        return max(counts)

    def search_from(self, q: Gaussian) -> LocalSearch:
        if self.is_noisy:
            return self.waves_from(q)
        # A wide batch gives a ROM that holds further.
        radius = self.calls.rank * self.batch / self.least_batch
        return LocalSearch(q, self.tolerance, radius, self.calls.rank)

    def waves_from(self, q: Gaussian) -> Waves:
        return Waves(q, self.tolerance, math.inf, self.calls.rank)

    def check_autograd(self, q: Gaussian) -> None:
        """Find out whether gradients get from the latents into the ROMs, and on to the data."""
        self.has_autograd = False
        if self.joint.plan.accepts_gradients:
            with suppress(RuntimeError):
                self.has_autograd = has_true_gradients(self.surrogate.joint, q)

    def is_smooth(self, local: LocalSearch) -> bool:
        """Whether the model around the simulators has no jump, to which substeps are blind."""
        cheap = self.joint.with_solver(self.joint.example_solver)
        return has_true_gradients(self._smooth(cheap, local.q), local.q)

    def run(self, x: Tensor, *, jacobians: bool = True) -> tuple[Tensor, Runs, Tensor]:
        """Run as many rows as the budget allows. Returns their log joints, runs and outputs."""
        values, runs, rows = self.surrogate.learn_at(x, jacobians=jacobians and not self.is_noisy)
        if values.max() > self.highest[0]:
            self.highest = float(values.max()), x[values.argmax()]
        return values, runs, rows

    def advance(self, local: LocalSearch) -> None:
        """One round of a search."""
        if isinstance(local, Waves):
            return self._wave(local)
        count, surrogate = self.batch, self.surrogate
        if local.is_inherited and not local.rom_errors and count == self.least_batch:
            count = max(count // 2, FEWEST_POINTS)
        x = local.q.unwhiten(standard_normal(count, local.q.loc))
        if tests_noise := local.is_due_for_a_noise_test():
            x = with_twin(x, local.q, WIDE_GAP)
        values, _, rows = self.run(x)
        if tests_noise and len(rows) == count:
            self.is_noisy = shows_noise(self.joint, rows, surrogate.joint.solved(x), WIDE_GAP)
        x, predicted = x[: len(rows)], None
        if local.changes:
            predicted, local.tested_gap = surrogate.joint.log_joint(x), surrogate.typical_gap(x)
        local.judge(local.q.whiten(x), rows, values, predicted)
        # With its Jacobians, even the least batch tells as much as a wide one.
        local.last_share = len(x) / self.least_batch * (2 if self.has_jacobians else 1)
        self.move(local)

    def _wave(self, waves: Waves) -> None:
        """Make the runs that are lacking near the Gaussian, and head for the ROM's posterior."""
        surrogate, focus = self.surrogate, Focus.NOISE if self.is_noisy else Focus.WHOLE
        # Runs that lie further apart reach past a false mode, and show slopes through noise.
        q = waves.q.scaled(WIDENING) if waves.changes and not self.is_noisy else waves.q
        spread = surrogate.roms[0].noisy_spread if waves.changes and self.is_noisy else 1.0
        shares = min(map(self.calls.owners.count, self.calls.owners))
        fewest = shares * (self.screen_size if self.is_noisy else self.wave_size)
        wanted = waves.wanted(fewest) if self.is_noisy else fewest
        lacking = wanted - surrogate.count_near(q, focus)
        waves.has_new_runs = lacking > 0
        if waves.has_new_runs:
            count = max(WORKERS * math.ceil(lacking / shares / WORKERS), self.batch)
            self.run(q.unwhiten(spread * standard_normal(count, q.loc)))
        surrogate.train(q, Focus.NOISE if self.is_noisy else Focus.WAVE)
        noisy = surrogate.with_noise(q.loc)
        if self.is_noisy and not noisy.is_whole:
            raise ModelError(
                f"Simulator {self.joint.simulators[0].name!r} is noisy and has many outputs, so "
                "autograd must be able to follow them into the likelihood. Keep them as tensors, "
                f"or return at most {MAX_DIRECTIONS} numbers. The runs are kept."
            )
        waves.runs_near, waves.influence = surrogate.runs_near, noisy.influence
        substeps = MAX_SUBSTEPS if self.is_noisy else MAX_SUBSTEPS // 2
        goal: Gaussian | None
        try:
            goal, waves.elbo = self._substeps(self._smooth(noisy, q), waves.q, substeps)
        except ModelError:
            goal = None
        # Data can hardly widen a prior. If they seem to, the ROM is too poor to tell anything.
        if goal is None or (goal.sd > 2 * q.sd.maximum(self.prior.sd)).any():
            goal = type(q)(self.highest[1], waves.q.factor / 2)
        # Narrowing stays among the runs, but a shift can leave them.
        reach = float(q.whiten(goal.loc).norm()) / (self.calls.rank**0.5 + 1)
        waves.radius = math.inf if reach < 1 else divergence(goal, waves.q) / reach**2
        waves.head_for(goal, waves.elbo)
        waves.elbo_se = 0.0

    def move(self, local: LocalSearch) -> None:
        """Retrain the ROM, and head for its best Gaussian."""
        self.surrogate.train(local.q)
        local.runs_near = self.surrogate.runs_near
        cheap, q = self._smooth(self.surrogate.joint, local.q), local.q
        try:
            if not local.changes or local.changes[-1] > 1:
                q = find_start(cheap, q, explore=False)
            goal, elbo = self._substeps(cheap, q, MAX_SUBSTEPS)
            # Few runs give a failing region a soft edge, which a steep likelihood pushes through.
            for _ in range(MAX_STEEPENINGS):
                if not self.surrogate.chance_of_success(goal.loc[None]) < 0.5:
                    break
                for rom in self.surrogate.roms:
                    rom.steepness *= 4
                goal, elbo = self._substeps(cheap, local.q, MAX_SUBSTEPS)
            local.head_for(goal, elbo)
        except ModelError:  # The ROM has no density here. Runs nearer the centre may give it one.
            local.head_for(local.q.scaled(0.5), -math.inf)

    def report(self, local: LocalSearch, status: Status | None = None) -> Report:
        """A search's answer, as one step of the fit."""
        posterior = self.start.moved_to(local.answer, self.joint)
        surrogate = self.surrogate if self.surrogate.is_trained else None
        paid = PaidRuns(
            surrogate,
            is_noisy=self.is_noisy,
            rank=self.calls.rank,
            batch=self.batch,
            tested_gap=local.tested_gap,
        )
        remaining = local.distances[-1] if local.distances else math.inf
        figures = local.elbo, local.elbo_se, local.fraction, remaining, self.batch
        return Report(posterior, *figures, status, method=self._noise_in_words(), paid=paid)

    def _noise_in_words(self) -> str:
        if not (self.is_noisy and self.surrogate.is_trained):
            return ""
        sds = torch.cat([rom.scatter() for rom in self.surrogate.roms])
        return (
            f"The solver is noisy: its outputs scatter with sds of {sds.min():.2g} to "
            f"{sds.max():.2g}, which the likelihood includes."
        )

    def _smooth(self, cheap: Joint, q: Gaussian) -> Density:
        """The same with gradients, even if autograd cannot give them."""
        lengths = SMALL_STEP * diagonal(q.factor)
        return cheap if self.has_autograd else ByDifferences.of(cheap, lengths)

    def _substeps(self, cheap: Density, q: Gaussian, count: int) -> tuple[Gaussian, float]:
        settled = SETTLED * OPTIMISER_SHARE * self.tolerance
        # The same draws in every round, so that only the runs can move the answer.
        with seeded(self.seed):
            most = 128 if any(simulator.rom for simulator in self.joint.simulators) else 1024
            particles = (
                cheap.plan.affordable(budget.STEP_WORK // 2, most) if count == MAX_SUBSTEPS else 0
            )
            estimator = PathwiseEstimator(max(particles, 4 * q.dim + 16), resample=False)
            state = State(FreeGaussian(q), cheap.param_values())
            for outcome in islice(steps(Objective(cheap, estimator), state, QUASI_NEWTON), count):
                if outcome.estimate.step_size(outcome.proposal) < settled:
                    break
        assign(cheap.params, outcome.state.params)
        return outcome.state.family.gaussian, (outcome.state.estimate or outcome.estimate).elbo


def _points_for_workers(joint: Joint) -> int:
    """The most points whose runs fit into each simulator's `batch_size`, or 0 if none has one."""
    calls = Counter(zip(joint.simulators, (call.depth for call in joint.layout.calls)))
    return min(
        (
            simulator.batch_size // count // (2 if simulator.jacobian else 1)
            for (simulator, _), count in calls.items()
            if simulator.batch_size
        ),
        default=0,
    )
