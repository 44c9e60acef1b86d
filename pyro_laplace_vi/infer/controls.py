"""Step controls: how much of a proposed step to take.

A control's attributes are its settings and its whole state, as plain numbers and tensors. They are
replaced and never written into, so a shallow copy is a control of its own.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from torch import Tensor

from ..errors import require_positive
from .line import Line
from .objective import State

# A guide whose covariance follows its mean may move this many sds without a trial.
MAX_BLIND_SHIFT = 0.1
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

    def take(self, line: Line) -> tuple[State, float]:
        """The state that the step leads to, and the fraction of the proposal that it took."""
        estimate, objective = line.start.estimate, line.start.objective
        shift = estimate.shift(line.step)
        # The mean may go twice as far as last time, so that a long way takes few steps.
        excess = max(
            estimate.gaussian.log_step(line.step) / self.max_covariance_log_step,
            shift / max(self.max_mean_step, 2 * self.last_shift),
        )
        limit = 1 / excess if excess else math.inf
        state, fraction = self._take(
            line, min(limit, objective.max_fraction) if objective else limit
        )
        self.last_shift = fraction * shift
        return state, fraction

    @abstractmethod
    def _take(self, line: Line, limit: float) -> tuple[State, float]: ...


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

    def _take(self, line: Line, limit: float) -> tuple[State, float]:
        family, _, estimate, objective = line.start
        share = self.share(estimate.gradient)
        # The limit shrinks more slowly than the rate, so it stops binding and leaves no bias.
        fraction = min(self.lr * share, limit * math.sqrt(share))
        if self.adaptive and objective is not None and family.covariance_follows_mean:
            while fraction * estimate.shift(line.step) > MAX_BLIND_SHIFT:
                if state := line.trial(fraction, estimate.elbo - estimate.elbo_se, 0.0, 0.0):
                    return state, fraction
                fraction /= 4
        state = None
        if line.substeps is not None:
            state = line.trial(fraction, estimate.elbo, estimate.elbo_se, 3.0, with_substeps=True)
        return state or line.at(fraction), fraction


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

    def _take(self, line: Line, limit: float) -> tuple[State, float]:
        estimate, objective = line.start.estimate, line.start.objective
        if not estimate.is_finite or estimate.step_size(line.step) < self.unchecked_size:
            fraction = min(self.max_step, limit)
            return line.at(fraction), fraction
        if estimate.draws is not None or (objective and objective.density.plan.is_random):
            self.accepted = []  # Earlier values are of other draws or other rows.
        if estimate.draws != self.draws:
            self.draws, self.fraction = estimate.draws, None
        accepted = [*self.accepted, (estimate.elbo, estimate.elbo_se)][-self.window :]
        best, best_se = max(accepted)
        slope = max(float(estimate.gradient @ line.step), 0.0)
        start = min(self.fraction or self.initial_step, self.max_step)
        for cuts in range(self.max_trials):
            fraction = min(start, limit) * self.shrink**cuts
            bar = best + self.armijo * fraction * slope
            # A ROM that misleads would spoil every trial, so only the first has its substeps.
            state = line.trial(fraction, bar, best_se, self.standard_errors, with_substeps=not cuts)
            if state is not None:
                self.accepted = accepted
                self.fraction = (fraction if cuts else start) / self.shrink
                return state, fraction
        self.accepted, self.fraction = [], None  # The best value may have been luck.
        return line.stay(), 0.0
