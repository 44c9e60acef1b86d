"""A fit's steps as a generator: the ordinary SVI step, watched by a stopping rule."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from pyro.infer import SVI

from ..elbo.base import BatchedELBO
from ..elbo.objective import Objective
from ..gaussian.families import Gaussian
from ..guides.base import BaseGuide
from ..optim.base import NaturalOptimizer, StepInfo
from ..target.target import Target
from .status import Status
from .stopping import StoppingRule, runaway

RUNAWAY_INTERVAL = 25


class Report(NamedTuple):
    """What one step of a fit saw. The guide holds the state that it led to."""

    elbo: float
    elbo_se: float
    step_size: float
    remaining: float
    num_particles: int
    status: Status | None = None
    culprit: int = 0
    """The coordinate to blame if the status is a failure."""


def descend(
    guide: BaseGuide, target: Target, loss: Any, optim: Any, rule: StoppingRule, origin: Gaussian
) -> Iterator[Report]:
    """Step for ever. `rule` judges by its own loss, since Pyro's cannot tell how far is left."""
    program, judge = target.program, rule.loss
    objective = judge.bind(program, guide, target)
    svi = SVI(program.model, guide, optim, loss)
    for step in range(1, 2**62):
        svi.step(*program.args, **program.kwargs)
        info, particles = _last_step(objective, loss, optim), judge.num_particles
        status, culprit = rule.check(info), rule.culprit
        objective.max_fraction = math.inf if rule.batches == 1 else 1 / rule.batches
        suspect = status in (Status.STALLED, Status.NOISY) or step % RUNAWAY_INTERVAL == 0
        if suspect and status is not Status.CONVERGED and not target.layout.calls:
            leading = runaway(objective.target, origin, guide.gaussian())
            status, culprit = (status, culprit) if leading is None else (Status.IMPROPER, leading)
        latest = objective.latest or info.estimate
        yield Report(
            latest.elbo, latest.elbo_se, info.fraction, rule.remaining, particles, status, culprit
        )


def _last_step(objective: Objective, loss: Any, optim: Any) -> StepInfo:
    ours = isinstance(loss, BatchedELBO)
    if ours and isinstance(optim, NaturalOptimizer) and optim.last_step:
        return optim.last_step
    estimate = objective.latest if ours and objective.latest else objective.begin_step()
    return StepInfo(estimate, estimate.gradient, math.nan)
