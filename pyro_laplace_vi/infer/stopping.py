"""When a fit has converged.

There is one test, which has no units. Draws that the optimiser has not seen must ask for a step
that moves no mean, in sds, and no log sd by more than the tolerance. When noise alone prevents
that, the estimator gets more draws, or more of its batches are averaged. The rules differ only
in how they come by unseen draws.
"""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from .. import budget
from ..gaussian.estimate import Preconditioner
from ..gaussian.families import Gaussian, diagonal
from ..gaussian.paths import distance
from ..tolerance import OPTIMISER_SHARE
from .estimators.base import Estimator
from .status import Status
from .step import Outcome

# Fixed draws are optimised to this share of the tolerance, to uncover directions of slow progress.
SETTLED = 0.1
NEARLY_GAUSSIAN = 0.2
# At an optimum the ELBO's curvature is about 1 in whitened units, and is not trusted past this.
MAX_STIFFNESS = 8.0
MANY_PARTICLES = 2**10
MAX_PARTICLES = 2**17


class StoppingRule(ABC):
    def __init__(self, estimator: Estimator, tolerance: float) -> None:
        self.estimator, self.tolerance = estimator, tolerance
        self.most_particles = MAX_PARTICLES
        self.remaining = math.inf
        """The size of the step that the last estimate asked for."""
        self.culprit = 0
        """The coordinate to blame if the fit fails."""
        self.batches = 1
        """How many steps' draws make one test. Each takes at most that share of a full step."""

    def check(self, outcome: Outcome) -> Status | None:
        """The status that the fit ends with after this step, or None to go on."""
        step = self._step_left(outcome)
        self.remaining = outcome.estimate.step_size(step)
        mean, square = outcome.estimate.gaussian.unpack(step)
        self.culprit = int((mean.abs() + diagonal(square).abs()).argmax())
        return self._check(outcome)

    @property
    def bound(self) -> float:
        """A posterior that needs many draws is far from Gaussian, so precision is worth less."""
        growth = max(1.0, self.batches * self.estimator.num_particles / MANY_PARTICLES) ** 0.25
        return self.tolerance * min(OPTIMISER_SHARE * growth, 1.0)

    def _grow(self, outcome: Outcome, factor: float, max_batches: float = 1) -> Status | None:
        """Take more draws for each test: in more batches up to `max_batches`, then larger ones."""
        most = min(self.most_particles, budget.MEMORY // outcome.estimate.gaussian.dim)
        if self.batches * self.estimator.num_particles >= most:
            return Status.NOISY
        if self.batches < max_batches:
            self.batches *= 2
        else:
            doublings = min(max(math.ceil(math.log2(factor)), 1), 4)
            self.estimator.redraw(min(self.estimator.num_particles * 2**doublings, most))
        return None

    @abstractmethod
    def _step_left(self, outcome: Outcome) -> Tensor:
        """The best guess at the step to the optimum."""

    @abstractmethod
    def _check(self, outcome: Outcome) -> Status | None: ...


class FixedDraws(StoppingRule):
    """Optimise on one set of draws, then test the answer on another."""

    def __init__(self, estimator: Estimator, tolerance: float, test_particles: int) -> None:
        super().__init__(estimator, tolerance)
        self.test_particles = test_particles
        self.testing = False
        self.elbos: list[float] = []
        self.dead_ends = 0

    def _step_left(self, outcome: Outcome) -> Tensor:
        # Wrong curvature can shrink a proposal to nothing, so the gradient must be small as well.
        estimate = outcome.estimate
        return max(outcome.proposal, estimate.gradient / MAX_STIFFNESS, key=estimate.step_size)

    def _check(self, outcome: Outcome) -> Status | None:
        estimate, settled = (
            outcome.estimate,
            SETTLED * self.tolerance,
        )
        # At a kink the gradient never vanishes, but no step along it helps.
        blocked = outcome.fraction < 0.1 and outcome.fraction * self.remaining < settled / 10
        if self.testing:
            self.testing = False
            if self.remaining < (self.tolerance if blocked else self.bound):
                return Status.CONVERGED
            if self.dead_ends >= 3:
                return Status.STALLED
            return self._grow(outcome, 2 if self.dead_ends else (self.remaining / self.bound) ** 2)
        self.elbos.append(estimate.elbo)
        # Gains far below the noise of these draws only fit that noise.
        gain = max(self.elbos[-5:]) - max(self.elbos[:-5], default=-math.inf)
        stuck = not gain > max(settled**2, estimate.elbo_se / 20) and len(self.elbos) > 5
        # Only a posterior that is far from Gaussian can hide a slow direction.
        spread = estimate.elbo_se * (self.estimator.num_particles / 2) ** 0.5
        settled /= 5 if spread > NEARLY_GAUSSIAN else 1
        if self.remaining < settled or stuck or (blocked and len(self.elbos) > 2):
            self.dead_ends = (
                self.dead_ends + 1 if blocked and self.remaining > self.tolerance else 0
            )
            self.testing, self.elbos = True, []
            self.estimator.redraw(max(self.estimator.num_particles, self.test_particles))
        return None


class NoDraws(StoppingRule):
    """An estimate that has no noise is a test in itself."""

    def _step_left(self, outcome: Outcome) -> Tensor:
        return outcome.proposal

    def _check(self, outcome: Outcome) -> Status | None:
        if self.remaining < self.bound:
            return Status.CONVERGED
        return None if outcome.fraction else Status.STALLED


class FreshDraws(StoppingRule):
    """Every step sees new draws, so every step is a test. Two in a row must pass.

    :param max_batches: Where draws are paid for, steps get shorter and are tested on their mean.
        That averages their noise as a larger batch would, and every draw also moves the guide.
    """

    def __init__(self, estimator: Estimator, tolerance: float, max_batches: float = 1) -> None:
        super().__init__(estimator, tolerance)
        self.max_batches = max_batches
        self.steps: list[Tensor] = []
        self.last_test: tuple[Gaussian, Tensor] | None = None
        self.passes = self.disagreements = 0

    def _step_left(self, outcome: Outcome) -> Tensor:
        self.steps.append(Preconditioner(outcome.estimate)(outcome.estimate.gradient))
        return torch.stack(self.steps).mean(0)

    def _check(self, outcome: Outcome) -> Status | None:
        if len(self.steps) < self.batches:
            return None
        q, is_single = outcome.estimate.gaussian, self.batches == 1
        pull = outcome.estimate.gradient if is_single else torch.stack(self.steps).mean(0)
        last, self.last_test, self.steps = self.last_test, (q, pull), []
        # An optimiser that ignores the shorter steps may wander, though its steps cancel.
        moved = 0.0 if is_single or last is None else distance(q, last[0])
        self.passes = self.passes + 1 if max(self.remaining, moved) < self.bound else 0
        if self.passes >= 2:
            return Status.CONVERGED
        if last is not None and not self.passes:
            is_noise = torch.cosine_similarity(last[1], pull, 0) < 0.5
            self.disagreements = self.disagreements + 1 if is_noise else 0
        if self.disagreements < (4 if is_single else 1):
            return None
        self.disagreements = 0
        return self._grow(outcome, 2, self.max_batches)
