"""When a fit has converged.

The test has no units: draws that the optimiser has not seen must ask for a step that changes no
mean by more than half the tolerance, in sds, and no sd by more than that share. When noise alone
prevents that, the loss gets more draws, or more of its batches are averaged.
"""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from ..gaussian.estimate import Estimate, Preconditioner
from ..gaussian.families import Gaussian, diagonal
from ..model.density import Density
from ..pyro_api.optimizer_base import StepInfo
from .estimators.base import BatchedELBO
from .status import Status

DEFAULT_TOLERANCE, PAID_TOLERANCE = 0.1, 0.2
# The rest are shares of the tolerance. The optimiser gets this one, and the family the remainder.
OPTIMISER_SHARE = 0.5
# Reweighting may move a mean, in sds, or a log sd by this much, beyond its own noise.
MAX_SHIFT = 1.2
# Fixed draws are optimised well past the tolerance, to uncover directions of slow progress.
SETTLED = 0.1
MAX_KINK = 2.5

NEARLY_GAUSSIAN = 0.2
MAX_STIFFNESS = 8.0
# Past this many steps in a test, the batch grows if it may, so that `max_steps` is not reached.
MAX_BATCHES = 8
MANY_PARTICLES = 2**10
MAX_PARTICLES = 2**17
MAX_DRAWN_NUMBERS = 2**25
# A proper posterior is not this much wider than its start, nor than its own conditionals.
MAX_SPREAD = 1e11


class Improper(Exception):
    """The posterior spreads without limit along the coordinate given."""


def runaway(density: Density, start: Gaussian, end: Gaussian) -> int | None:
    """The leading coordinate of a line from `end` along which the density never falls, if any."""
    if not end.loc.abs().max() < 1e100:  # Too far out to probe, and beyond any real quantity.
        return int(end.loc.abs().argmax())
    distances = end.loc.new_tensor([0.0, 10.0, 1e3, 1e6])[:, None]
    for line in (end.loc - start.loc, end.loc):
        values = density.log_joint(end.loc + distances * line)
        if (line / end.sd).abs().max() > 1 and (values > values[0] - 1).all():
            return int((line / start.sd).abs().argmax())
    return None


class StoppingRule(ABC):
    def __init__(self, loss: BatchedELBO, start: Gaussian, tolerance: float) -> None:
        self.loss, self.tolerance = loss, tolerance
        self.start_sd = start.sd
        self.max_particles = min(MAX_PARTICLES, MAX_DRAWN_NUMBERS // start.dim)
        self.remaining = math.inf
        """The size of the step that the last estimate asked for."""
        self.culprit = 0
        """The coordinate to blame if the fit fails."""
        self.batches = 1
        """How many steps' draws make one test. Each takes at most that share of a full step."""

    def check(self, info: StepInfo) -> Status | None:
        """The status that the fit ends with after this step, or None to go on."""
        gaussian = info.estimate.gaussian
        spread = gaussian.sd / self.start_sd.minimum(diagonal(gaussian.factor))
        if not spread.max() < MAX_SPREAD:
            self.culprit = int(spread.argmax())
            return Status.IMPROPER
        step = self._step(info)
        self.remaining = info.estimate.step_size(step)
        mean, square = gaussian.unpack(step)
        self.culprit = int((mean.abs() + diagonal(square).abs()).argmax())
        return self._check(info)

    @property
    def bound(self) -> float:
        """A posterior that needs many draws is far from Gaussian, so precision is worth less."""
        draws = self.batches * self.loss.num_particles
        return OPTIMISER_SHARE * self.tolerance * max(1.0, draws / MANY_PARTICLES) ** 0.25

    def _grow(self, factor: float) -> Status | None:
        if self.loss.num_particles >= self.max_particles:
            return Status.NOISY
        doublings = min(max(math.ceil(math.log2(factor)), 1), 4)
        self.loss.redraw(min(self.loss.num_particles * 2**doublings, self.max_particles))
        return None

    @abstractmethod
    def _step(self, info: StepInfo) -> Tensor:
        """The best guess at the step to the optimum."""

    @abstractmethod
    def _check(self, info: StepInfo) -> Status | None: ...


class FixedDraws(StoppingRule):
    """Optimise on one set of draws, then test the answer on another."""

    def __init__(
        self, loss: BatchedELBO, start: Gaussian, tolerance: float, test_particles: int
    ) -> None:
        super().__init__(loss, start, tolerance)
        self.test_particles = test_particles
        self.testing = False
        self.elbos: list[float] = []
        self.dead_ends = 0

    def _step(self, info: StepInfo) -> Tensor:
        # Stale curvature can shrink a proposal to nothing, so the gradient must be small as well.
        return max(
            info.proposal, info.estimate.gradient / MAX_STIFFNESS, key=info.estimate.step_size
        )

    def _check(self, info: StepInfo) -> Status | None:
        settled, kink = SETTLED * self.tolerance, MAX_KINK * self.tolerance
        blocked = info.fraction < 0.1 and info.fraction * self.remaining < settled / 10
        if self.testing:
            self.testing = False
            # At a kink the gradient never vanishes, but no step along it helps.
            if self.remaining < (kink if blocked else self.bound):
                return Status.CONVERGED
            if self.dead_ends >= 3:
                return Status.STALLED
            return self._grow(2 if self.dead_ends else (self.remaining / self.bound) ** 2)
        self.elbos.append(info.estimate.elbo)
        # Kinks leave a gradient that no step can follow, and gains far below the noise of these
        # draws only fit that noise.
        gain = max(self.elbos[-5:]) - max(self.elbos[:-5], default=-math.inf)
        stuck = not gain > max(settled**2, info.estimate.elbo_se / 20) and len(self.elbos) > 5
        # Only a posterior that is far from Gaussian can hide a slow direction.
        spread = info.estimate.elbo_se * (self.loss.num_particles / 2) ** 0.5
        settled /= 5 if spread > NEARLY_GAUSSIAN else 1
        if self.remaining < settled or stuck or (blocked and len(self.elbos) > 2):
            self.dead_ends = self.dead_ends + 1 if blocked and self.remaining > kink else 0
            self.testing, self.elbos = True, []
            self.loss.redraw(max(self.loss.num_particles, self.test_particles))
        return None


class FreshDraws(StoppingRule):
    """Every step sees new draws, so every step is a test. Two in a row must pass."""

    def __init__(self, loss: BatchedELBO, start: Gaussian, tolerance: float) -> None:
        super().__init__(loss, start, tolerance)
        self.previous: Estimate | None = None
        self.passes = 0
        self.disagreements = 0

    def _step(self, info: StepInfo) -> Tensor:
        return Preconditioner(info.estimate)(info.estimate.gradient)

    def _check(self, info: StepInfo) -> Status | None:
        previous, self.previous = self.previous, info.estimate
        self.passes = self.passes + 1 if self.remaining < self.bound else 0
        if self.passes >= 2:
            return Status.CONVERGED
        if previous is not None and not self.passes:
            agreement = torch.cosine_similarity(previous.gradient, info.estimate.gradient, 0)
            self.disagreements = self.disagreements + 1 if agreement < 0.5 else 0
        if self.disagreements < 4:
            return None
        self.disagreements = 0
        return self._grow(2)


class AveragedDraws(FreshDraws):
    """The same for draws that are paid for: steps get shorter, and are tested on their mean.

    Short steps average their noise as a larger batch would, and every draw also moves the guide.
    """

    def __init__(
        self, loss: BatchedELBO, start: Gaussian, tolerance: float, *, may_grow: bool
    ) -> None:
        super().__init__(loss, start, tolerance)
        self.may_grow = may_grow
        self.steps: list[Tensor] = []
        self.first = start
        self.last_mean: Tensor | None = None

    def _step(self, info: StepInfo) -> Tensor:
        self.steps.append(super()._step(info))
        return torch.stack(self.steps).mean(0)

    def _check(self, info: StepInfo) -> Status | None:
        if len(self.steps) < self.batches:
            return None
        first, last, mean = self.first, info.estimate.gaussian, torch.stack(self.steps).mean(0)
        previous, self.first, self.last_mean, self.steps = self.last_mean, last, mean, []
        if self.batches == 1:
            return super()._check(info)
        # An optimiser that ignores the shorter steps may wander, though its steps cancel.
        moved = ((last.loc - first.loc) / last.sd).abs().maximum((last.sd / first.sd).log().abs())
        self.passes = self.passes + 1 if max(self.remaining, float(moved.max())) < self.bound else 0
        if self.passes >= 2:
            return Status.CONVERGED
        is_noise = previous is not None and torch.cosine_similarity(previous, mean, 0) < 0.5
        return self._grow(2) if is_noise and not self.passes else None

    def _grow(self, factor: float) -> Status | None:
        if self.batches * self.loss.num_particles >= self.max_particles:
            return Status.NOISY
        if self.may_grow and self.batches >= MAX_BATCHES:
            return super()._grow(factor)
        self.batches *= 2
        return None
