"""A Gaussian that follows a ROM's posterior inside a trust region."""

import math
from dataclasses import dataclass, field
from statistics import median

from torch import Tensor

from ..gaussian.families import Gaussian
from ..gaussian.paths import distance, divergence, toward
from ..infer.estimators.base import standard_error
from ..infer.modes import SAME_MODE
from ..tolerance import OPTIMISER_SHARE, allowed_rom_error

# These are KLs, in units of the squared tolerance. The first is the most that the ROM's error could
# move the answer, were it all in the worst direction. Below the second, one round is proof enough.
MAX_ROM_ERROR = 2.5
EXACT = 0.0025
# A ROM that has not halved its error in this many rounds is only good as a control variate.
PATIENCE = 16
# A draw that is this many nats lower than the ROM says has lost nearly all the mass that it can.
NO_MASS = 2.0


@dataclass(eq=False)
class LocalSearch:
    q: Gaussian
    """Where the next runs are drawn."""
    tolerance: float
    radius: float
    """The most KL that one round may move `q`."""
    rank: int
    """How many directions the simulators' inputs vary in."""
    is_inherited: bool = False
    """Whether its ROM began with the runs of earlier fits."""
    runs_near: int = 0
    """How many runs the last ROM had among the draws of the Gaussian."""
    last_share: float = 1.0
    """The size of the last batch, in usual batches."""
    tested_gap: float = 0.0
    """How far that batch lay from the runs before it."""
    error_at_noise_test: float = math.inf
    level: float = -math.inf
    """The `level_of` the last accepted batch."""
    success: float = 0.0
    """The share of that batch's runs that succeeded."""
    best_run: Tensor | None = None
    """The highest point of that batch, followed by its simulator outputs."""
    elbo: float = -math.inf
    elbo_se: float = math.inf
    previous: Gaussian | None = None
    goal: Gaussian | None = None
    """The ROM's best Gaussian."""
    promise: float = math.inf
    """The ROM's ELBO at the goal."""
    fraction: float = 0.0
    changes: list[float] = field(default_factory=list)
    """Each round's KL from the goal to where the runs were drawn."""
    distances: list[float] = field(default_factory=list)
    """The same as the largest change in a mean or a log sd, which the tolerance bounds."""
    rom_errors: list[float] = field(default_factory=list)
    """Each round's bound on the KL that the ROM's error causes: half its variance."""

    def judge(self, z: Tensor, rows: Tensor, values: Tensor, predicted: Tensor | None) -> None:
        """Size the trust region by how well the ROM foresaw a batch, or undo a bad move."""
        valid, level = values.isfinite(), level_of(values)
        # The log joint varies by sqrt(d / 2) over even the exact posterior.
        noticeable = spread = math.sqrt(self.q.dim / 2)
        error = error_in_mass = math.inf
        if valid.sum() > 2:
            spread = max(spread, float(values[valid].std()))
            if predicted is not None:
                error = float((values - predicted)[valid].std().nan_to_num(math.inf))
                log_q = self.q.log_density(z)[valid]
                error_in_mass = _error_in_mass(values[valid] - log_q, predicted[valid] - log_q)
        success = float(valid.double().mean())
        # Where most runs fail, the few others confirm nothing.
        self.rom_errors.append(min(error_in_mass if success >= 0.5 else math.inf, 1e150) ** 2 / 2)
        is_worse = level < self.level - 3 * noticeable or success <= self.success / 2
        if self.previous is not None and is_worse and error > noticeable:
            self.radius = min(self.radius, divergence(self.q, self.previous)) / 4
            self.q, self.previous = self.previous, None
            self.level -= noticeable  # That batch may have been luck.
            self.success *= 0.75
            return
        if predicted is not None:
            share = error / spread
            self.radius *= 100 if share < 0.01 else 2 if share < 0.4 else 1 if share < 0.8 else 0.5
            self.radius = min(max(self.radius, 0.1), 1e12)
        self.level, self.success, self.best_run = level, success, rows[values.argmax()]
        if len(ratios := (values - self.q.log_density(z))[valid]) > 1:
            self.elbo, self.elbo_se = float(ratios.mean()), standard_error(ratios)

    def head_for(self, goal: Gaussian, promise: float) -> None:
        self.goal, self.promise, self.previous = goal, promise, self.q
        self.changes.append(divergence(goal, self.q))
        self.distances.append(distance(goal, self.q))
        self.q, self.fraction = toward(self.q, goal, self.radius)

    @property
    def answer(self) -> Gaussian:
        """The goal if it lies among the last runs, and else the place of those runs."""
        if self.goal is None or self.previous is None:
            return self.q
        return self.goal if is_near(self.previous, self.goal.loc) else self.previous

    @property
    def log_mass(self) -> float:
        """The ELBO: by the ROM once runs have confirmed it, and until then by the runs alone."""
        return self.promise if self.has_converged else self.elbo

    def is_hopeless(self, bar: float) -> bool:
        return len(self.changes) > 2 and self.promise < bar

    @property
    def has_converged(self) -> bool:
        if not self.rom_errors or self.fraction < 1:
            return False
        unit = self.tolerance**2
        if max(self.rom_errors[-1], self.changes[-1]) < EXACT * unit:
            return True
        # One batch is enough if it is wide, or if earlier fits have tested the ROM.
        is_enough = self.last_share >= 2 or (self.is_inherited and len(self.rom_errors) == 1)
        count = 1 if is_enough else 2
        # A wide batch has tested the ROM all around, so its goal need only lie among those runs.
        bound = min(OPTIMISER_SHARE * self.tolerance * max(self.last_share, 1), 1.0)
        is_steady = (
            len(self.rom_errors) >= count
            and math.hypot(*self.distances[-count:]) < bound * count**0.5
        )
        most = max(
            MAX_ROM_ERROR * unit,
            allowed_rom_error(self.tolerance, self.rank, self.runs_near) ** 2 / 2,
        )
        return is_steady and sum(self.rom_errors[-count:]) / count < most

    def is_due_for_a_noise_test(self) -> bool:
        """Whether the ROM has stopped improving, at an error that has not been tested before."""
        errors = self.rom_errors[-3:]
        has_stalled = len(errors) == 3 and errors[0] / 2 < min(errors[1:]) < math.inf
        has_stalled |= self.is_inherited and len(errors) == 1  # No screen has tested for noise.
        if is_due := has_stalled and min(errors) < self.error_at_noise_test / 4:
            self.error_at_noise_test = min(errors)
        return is_due

    @property
    def is_stuck(self) -> bool:
        recent, earlier = self.rom_errors[-PATIENCE:], self.rom_errors[-2 * PATIENCE : -PATIENCE]
        return len(earlier) >= PATIENCE // 2 and not median(recent) < median(earlier) / 2

    @property
    def has_ended(self) -> bool:
        return self.has_converged or self.is_stuck


def _error_in_mass(true: Tensor, predicted: Tensor) -> float:
    """The sd of a ROM's error in log ratios. Draws count less where both find little mass."""
    higher = true.maximum(predicted)
    weights = (higher - higher.median()).clamp(max=0).softmax(0)
    return sd_of_misses(true - predicted, weights)


def sd_of_misses(misses: Tensor, weights: Tensor) -> float:
    """`misses` are true log joints less a ROM's, and the weights sum to 1."""
    values = misses.maximum(misses.median() - NO_MASS)
    variance = weights @ (values - weights @ values).square() / (1 - weights.square().sum())
    return float(variance.sqrt().nan_to_num(math.inf))


def is_near(q: Gaussian, x: Tensor) -> bool:
    """Whether a point is not much further out than a typical draw."""
    return bool(q.whiten(x).norm() < q.dim**0.5 + SAME_MODE - 1)


def level_of(values: Tensor) -> float:
    """A batch's typical log joint, less what its failed runs cost."""
    valid = values.isfinite()
    return float(values[valid].median() + valid.double().mean().log()) if valid.any() else -math.inf
