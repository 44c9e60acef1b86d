"""A Gaussian that follows a ROM's posterior inside a trust region."""

import math
from dataclasses import dataclass, field
from statistics import median

from torch import Tensor

from ..gaussian.families import Gaussian
from ..gaussian.paths import distance, divergence, toward
from ..infer.estimators.base import standard_error
from ..infer.modes import SAME_MODE
from ..roms.surrogate import Surrogate
from ..tolerance import OPTIMISER_SHARE

# These are KLs, in units of the squared tolerance. The first is the most that the ROM's error could
# move the answer, were it all in the worst direction. Below the second, one round is proof enough.
MAX_ROM_ERROR = 2.5
EXACT = 0.0025
# A ROM that has not halved its error in this many rounds is only good as a control variate.
PATIENCE = 16


@dataclass(eq=False)
class LocalSearch:
    q: Gaussian
    """Where the next runs are drawn."""
    surrogate: Surrogate
    tolerance: float
    radius: float
    """The most KL that one round may move `q`."""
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
        error = math.inf
        if valid.sum() > 2:
            spread = max(spread, float(values[valid].std()))
            if predicted is not None:
                error = float((values - predicted)[valid].std().nan_to_num(math.inf))
        success = float(valid.double().mean())
        # Where most runs fail, the few others confirm nothing.
        self.rom_errors.append(min(error if success >= 0.5 else math.inf, 1e150) ** 2 / 2)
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
    def has_arrived(self) -> bool:
        """Whether it knows the height of its mode well enough to be compared."""
        return (
            len(self.changes) > 1 and self.changes[-1] < self.q.dim / 2 and self.rom_errors[-1] < 8
        )

    @property
    def has_converged(self) -> bool:
        if not self.rom_errors or self.fraction < 1:
            return False
        unit = self.tolerance**2
        if max(self.rom_errors[-1], self.changes[-1]) < EXACT * unit:
            return True
        steady = (
            len(self.rom_errors) > 1 and max(self.distances[-2:]) < OPTIMISER_SHARE * self.tolerance
        )
        return steady and sum(self.rom_errors[-2:]) / 2 < MAX_ROM_ERROR * unit

    @property
    def is_stuck(self) -> bool:
        recent, earlier = self.rom_errors[-PATIENCE:], self.rom_errors[-2 * PATIENCE : -PATIENCE]
        return len(earlier) >= PATIENCE // 2 and not median(recent) < median(earlier) / 2

    @property
    def has_ended(self) -> bool:
        return self.has_converged or self.is_stuck

    def repeats(self, other: LocalSearch) -> bool:
        near = other.q.whiten(self.q.loc).square().mean() < 2
        return self is other or bool(near and self.promise < other.promise + 3)


def is_near(q: Gaussian, x: Tensor) -> bool:
    """Whether a point is not much further out than a typical draw."""
    return bool(q.whiten(x).norm() < q.dim**0.5 + SAME_MODE - 1)


def level_of(values: Tensor) -> float:
    """A batch's typical log joint, less what its failed runs cost."""
    valid = values.isfinite()
    return float(values[valid].median() + valid.double().mean().log()) if valid.any() else -math.inf


def survivors(searches: list[LocalSearch], room: int) -> list[LocalSearch]:
    """The highest search, then those whose ROMs promise most, less any that repeat another.

    Early on, height misleads: a flat curve fits oscillating data better than a mistimed one.
    """
    kept = [max(searches, key=lambda local: local.level)]
    for local in sorted(searches, key=lambda local: -local.promise):
        hopeless = local.is_hopeless(kept[0].elbo - 3 * local.q.dim**0.5)
        if not hopeless and not any(local.repeats(other) for other in kept):
            kept.append(local)
    return kept[:room]
