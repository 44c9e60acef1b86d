"""One round of `fit`'s policy for simulators: spend a batch of runs where the ROM's posterior is.

A round runs the simulators at a few draws from a local search, retrains the ROM on all runs so far,
finds the ROM's best Gaussian by substeps, and moves toward it as far as a trust region allows. The
ROM's error on those draws, measured before it has seen them, sizes the region and ends the search.
"""

import math
from contextlib import suppress
from functools import cached_property
from itertools import islice

import torch
from torch import Tensor

from .. import budget
from ..approx.family import FreeGaussian
from ..approx.posterior import Posterior
from ..errors import ModelError
from ..gaussian.differences import SMALL_STEP, differences
from ..gaussian.draws import standard_normal
from ..gaussian.families import Gaussian, diagonal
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
from ..model.joint import Joint, Solver
from ..roms.surrogate import Runs, Surrogate
from ..seeding import new_seed, seeded
from ..simulators.ledger import OutOfRuns, current_ledger
from ..tolerance import OPTIMISER_SHARE
from .local_search import LocalSearch

# Batches are multiples of this, so that 2, 4 or 8 workers all stay busy.
WORKERS = 8
MAX_SUBSTEPS = 12
MAX_STEEPENINGS = 4
# A run whose log joint is this many times further from the best than is usual counts as failed.
HOPELESS = 1e6


class Rounds:
    """The simulators of one fit, with all their runs so far."""

    def __init__(self, start: Posterior, joint: Joint, tolerance: float) -> None:
        self.start, self.joint, self.tolerance = start, joint, tolerance
        self.surrogate = Surrogate(joint)
        self.origin = start.gaussian
        self.free = _free_coordinates(joint, self.origin)
        sizes = sum(call.inputs.size for call in joint.layout.calls)
        self.dim = max(min(int((~self.free).sum()), sizes), 1)
        """How many directions the simulators' inputs can vary in."""
        self.batch = whole_batches((self.dim + 2) / 2)
        self.seed = new_seed()
        self.has_autograd = True

    @cached_property
    def prior(self) -> Gaussian:
        """A Gaussian like the prior."""
        prior, proper = prior_gaussian(self.joint, self.origin)
        if not proper or not self.joint.plan.accepts_gradients:
            return prior
        return self._substeps(self.joint.prior(), prior, MAX_SUBSTEPS)[0]

    def search_from(self, q: Gaussian, surrogate: Surrogate | None = None) -> LocalSearch:
        """By default it learns from all the runs."""
        return LocalSearch(q, surrogate or self.surrogate, self.tolerance, radius=self.dim)

    def check_autograd(self, q: Gaussian) -> None:
        """Find out whether gradients get from the latents into the ROMs, and on to the data."""
        self.has_autograd = False
        if self.joint.plan.accepts_gradients:
            with suppress(RuntimeError):
                self.has_autograd = has_true_gradients(self.surrogate.joint, q)

    def is_smooth(self, local: LocalSearch) -> bool:
        """Whether the model around the simulators has no jump, to which substeps are blind."""
        return has_true_gradients(self._cheap(self.joint.example_solver, local.q), local.q)

    def run(self, x: Tensor) -> tuple[Tensor, Runs, Tensor]:
        """Run as many rows as the budget allows. Returns their log joints, runs and outputs."""
        count = int(min(len(x), current_ledger().remaining / len(self.joint.layout.calls)))
        if count < 1:
            raise OutOfRuns
        rows, runs = self.surrogate.run(x[:count])
        values = self.joint.log_joint(rows)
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

    def advance(self, searches: list[LocalSearch], z: Tensor | None = None) -> None:
        """One round for each search, all run as one batch."""
        z = standard_normal(self.batch, self.origin.loc) if z is None else z
        x = torch.cat([local.q.unwhiten(z) for local in searches])
        values, runs, rows = self.run(x)
        for local, start in zip(searches, range(0, len(values), len(z))):
            own = slice(start, min(start + len(z), len(values)))
            predicted = local.surrogate.joint.log_joint(x[own]) if local.changes else None
            local.judge(z[: len(values[own])], rows[own], values[own], predicted)
            if local.surrogate is not self.surrogate:
                local.surrogate.add(some_runs(runs, own))
            self.move(local)

    def move(self, local: LocalSearch) -> None:
        """Retrain the ROM, and head for its best Gaussian."""
        local.surrogate.train(local.q)
        cheap, q = self._cheap(local.surrogate.joint.solver, local.q), local.q
        racing = local.surrogate is not self.surrogate
        try:
            if not local.changes or local.changes[-1] > 1:
                q = find_start(cheap, q, explore=False)
            goal, elbo = self._substeps(cheap, q, 2 if racing else MAX_SUBSTEPS)
            # Few runs give a failing region a soft edge, which a steep likelihood pushes through.
            for _ in range(MAX_STEEPENINGS):
                if not local.surrogate.chance_of_success(goal.loc[None]) < 0.5:
                    break
                for rom in local.surrogate.roms:
                    rom.steepness *= 4
                goal, elbo = self._substeps(cheap, local.q, MAX_SUBSTEPS)
            local.head_for(goal, elbo)
        except ModelError:  # The ROM has no density here. Runs nearer the centre may give it one.
            local.head_for(local.q.scaled(0.5), -math.inf)

    def report(self, local: LocalSearch, status: Status | None = None) -> Report:
        """A search's answer, as one step of the fit."""
        posterior = self.start.moved_to(local.answer, self.joint)
        paid = PaidRuns(self.surrogate if self.surrogate.is_trained else None)
        remaining = local.distances[-1] if local.distances else math.inf
        figures = local.elbo, local.elbo_se, local.fraction, remaining, self.batch
        return Report(posterior, *figures, status, paid=paid)

    def _cheap(self, solver: Solver, q: Gaussian) -> Density:
        cheap = self.joint.with_solver(solver)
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


def _free_coordinates(joint: Joint, q: Gaussian) -> Tensor:
    """Which latent coordinates never enter a simulator, and so cost no runs."""
    x = q.unwhiten(standard_normal(1, q.loc))
    shifts = (0.1 * (x[0].abs() + q.sd)).diag()
    return ~differences(joint.simulator_inputs, x, shifts, central=False).changed[0].any(-1)


def some_runs(runs: Runs, rows: slice) -> Runs:
    return [(inputs[rows], outputs[rows]) for inputs, outputs in runs]


def whole_batches(count: float) -> int:
    return WORKERS * math.ceil(count / WORKERS)
