"""Step controls: how much of a proposed step to take.

A control's attributes are its settings and its whole state, as plain numbers and tensors.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

from ..errors import require_positive
from ..gaussian.estimate import Estimate

Move = Callable[[float, bool], None]
"""Takes a fraction of the proposed step and, if asked, the ROM substeps that follow it."""

# A guide whose covariance follows its mean may move this many sds without a trial.
MAX_BLIND_SHIFT = 1.0
NOISY_MEMORY = 8.0


@dataclass
class Control(ABC):
    """Scales a step as a whole, so that neither the covariance nor the mean moves too far."""

    max_covariance_log_step: float = 1.0
    max_mean_step: float = 10.0
    last_shift: float = 0.0

    def __post_init__(self) -> None:
        require_positive(
            max_covariance_log_step=self.max_covariance_log_step, max_mean_step=self.max_mean_step
        )

    def take(self, objective: Any, estimate: Estimate, step: Tensor, move: Move) -> float:
        """Call `move` with some fraction of `step`, and return the fraction that was kept."""
        shift = estimate.shift(step)
        # The mean may go twice as far as last time, so that a long way takes few steps.
        excess = max(
            estimate.gaussian.log_step(step) / self.max_covariance_log_step,
            shift / max(self.max_mean_step, 2 * self.last_shift),
        )
        limit = min(1 / excess if excess else math.inf, objective.max_fraction)
        fraction = self._take(objective, estimate, step, move, limit)
        self.last_shift = fraction * shift
        return fraction

    @abstractmethod
    def _take(
        self, objective: Any, estimate: Estimate, step: Tensor, move: Move, limit: float
    ) -> float: ...


@dataclass
class Rate(Control):
    """A fixed learning rate, or one that follows the share of signal in the gradient.

    The share is the squared length of a running mean of unit gradients, whose memory grows as the
    share falls. It is 1 while they agree and decays as 1 / t in noise.
    """

    lr: float = 1.0
    adaptive: bool = True
    mean: Tensor | None = None
    length: float = 0.0
    memory: float = 2.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(lr=self.lr)

    def share(self, gradient: Tensor) -> float:
        length = float(gradient.norm())
        if not self.adaptive or not length:
            return 1.0
        # Unit vectors of skewed noise do not average to zero, so in noise they share one length.
        weight = 1 / self.memory if self.memory > NOISY_MEMORY else 1.0
        self.length = math.hypot((1 - weight) ** 0.5 * self.length, weight**0.5 * length)
        unit = gradient / self.length
        self.mean = unit if self.mean is None else self.mean.lerp(unit, 1 / self.memory)
        # A mean that happens to cancel must not stop the steps.
        share = min(max(float(self.mean.square().sum()), 0.25 / self.memory), 1.0)
        self.memory = max(self.memory * (1 - share) + 1, 2.0)
        return share

    def _take(
        self, objective: Any, estimate: Estimate, step: Tensor, move: Move, limit: float
    ) -> float:
        share = self.share(estimate.gradient)
        # The limit shrinks more slowly than the rate, so it stops binding and leaves no bias.
        fraction = min(self.lr * share, limit * math.sqrt(share))
        if self.adaptive and objective.needs_trials:
            while fraction * estimate.shift(step) > MAX_BLIND_SHIFT:
                if _try(objective, partial(move, fraction, False), estimate.elbo, 0.0, 0.0):
                    return fraction
                fraction /= 4
        if objective.substeps() is None or not _try(
            objective, lambda: move(fraction, True), estimate.elbo, estimate.elbo_se, 3.0
        ):
            move(fraction, False)
        return fraction


@dataclass
class LineSearch(Control):
    """Backtracking that allows for noise and does not insist on a rise at every step."""

    initial_step: float = 1.0
    max_step: float = 1.0
    max_trials: int = 6
    shrink: float = 0.5
    window: int = 5
    standard_errors: float = 3.0
    armijo: float = 1e-4
    unchecked_size: float = 0.0
    """A step below this size is taken without a trial."""
    draws: int | None = None
    fraction: float | None = None
    accepted: list[tuple[float, float]] = field(default_factory=list)
    """The latest accepted ELBOs, each with its standard error."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(
            initial_step=self.initial_step, max_step=self.max_step, max_trials=self.max_trials
        )

    def _take(
        self, objective: Any, estimate: Estimate, step: Tensor, move: Move, limit: float
    ) -> float:
        if not estimate.is_finite or estimate.step_size(step) < self.unchecked_size:
            fraction = min(self.max_step, limit)
            move(fraction, False)
            return fraction
        if estimate.draws is not None or objective.density.plan.is_random:
            self.accepted = []  # Earlier values are of other draws or other rows.
        if estimate.draws != self.draws:
            self.draws, self.fraction = estimate.draws, None
        accepted = [*self.accepted, (estimate.elbo, estimate.elbo_se)][-self.window :]
        best, best_se = max(accepted)
        slope = max(float(estimate.gradient @ step), 0.0)
        start = min(self.fraction or self.initial_step, self.max_step)
        for cuts in range(self.max_trials):
            fraction = min(start, limit) * self.shrink**cuts
            # A ROM that misleads would spoil every trial, so only the first has its substeps.
            trial, bar = partial(move, fraction, not cuts), best + self.armijo * fraction * slope
            if _try(objective, trial, bar, best_se, self.standard_errors):
                self.accepted = accepted
                self.fraction = (fraction if cuts else start) / self.shrink
                return fraction
        self.accepted, self.fraction = [], None  # The best value may have been luck.
        return 0.0


def _try(objective: Any, move: Callable[[], None], bar: float, se: float, sigmas: float) -> bool:
    """Keep a move only if the ELBO after it reaches `bar`, give or take the noise in both."""
    with objective.tentatively() as commit:
        move()
        trial = objective.estimate()
        noise = 0.0 if trial.draws is not None else math.hypot(se, trial.elbo_se)
        if not (trial.is_finite and trial.elbo >= bar - sigmas * noise):
            return False
        commit()
    objective.keep(trial)
    return True
