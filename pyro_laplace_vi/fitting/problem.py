"""What one fit is asked to do."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from pyro.infer import ELBO
from pyro.optim import PyroOptim

from ..approx.posterior import Posterior
from ..correct.chains import can_run_chains
from ..correct.job import Allowance, Job
from ..infer.estimators.score import ScoreEstimator
from ..model.joint import Joint
from ..tolerance import DEFAULT_TOLERANCE, PAID_TOLERANCE
from .analysis import Analysis
from .history import Step
from .progress import ShowProgress

Callback = Callable[[Step], object]


class Settings(NamedTuple):
    """The arguments of `fit`, with None wherever the choice is left to it."""

    loss: ELBO | None
    optim: PyroOptim | None
    tolerance: float | None
    correct: bool
    max_steps: int
    callback: Callback | None
    show_progress: ShowProgress


@dataclass(frozen=True, eq=False)
class Problem:
    analysis: Analysis
    settings: Settings
    start: Posterior
    explore: bool
    """Whether the answer may be sought away from the start."""
    resumes: bool = False
    """Whether the start is a checkpoint's last state."""

    @property
    def joint(self) -> Joint:
        return self.analysis.joint

    @property
    def corrects(self) -> bool:
        return self.settings.correct

    @property
    def has_chains(self) -> bool:
        """Whether Markov chains will be at hand, which can mend whatever the guide misses."""
        return self.corrects and can_run_chains(self.joint, Job(self.tolerance, Allowance()))

    @property
    def tolerance(self) -> float:
        is_paid = bool(self.joint.layout.calls) or isinstance(self.settings.loss, ScoreEstimator)
        return self.settings.tolerance or (PAID_TOLERANCE if is_paid else DEFAULT_TOLERANCE)
