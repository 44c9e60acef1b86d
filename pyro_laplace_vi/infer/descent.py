"""A fit's steps as a generator: the step of an SVI loop, watched by a stopping rule."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from pyro.infer import ELBO, SVI
from pyro.optim import PyroOptim

from ..gaussian.families import Gaussian
from ..model.density import Density
from ..model.program import Program
from ..pyro_api.guides.base import BaseGuide
from ..pyro_api.optimizer_base import NaturalOptimizer, StepInfo
from .estimators.base import BatchedELBO
from .objective import Objective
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
    guide: BaseGuide,
    density: Density,
    loss: ELBO,
    optim: PyroOptim,
    rule: StoppingRule,
    origin: Gaussian,
) -> Iterator[Report]:
    """Step for ever. `rule` judges by its own loss, since Pyro's cannot tell how far is left."""
    program, judge = density.program, rule.loss
    objective = judge.bind(program, guide, density)
    take_step = _stepper(guide, program, objective, loss, optim)
    for step in range(1, 2**62):
        particles = judge.num_particles
        info = take_step()
        status, culprit = rule.check(info), rule.culprit
        objective.max_fraction = math.inf if rule.batches == 1 else 1 / rule.batches
        suspect = status in (Status.STALLED, Status.NOISY) or step % RUNAWAY_INTERVAL == 0
        if suspect and status is not Status.CONVERGED and not density.layout.calls:
            leading = runaway(objective.density, origin, guide.gaussian())
            status, culprit = (status, culprit) if leading is None else (Status.IMPROPER, leading)
        latest = objective.latest or info.estimate
        yield Report(
            latest.elbo, latest.elbo_se, info.fraction, rule.remaining, particles, status, culprit
        )


def _stepper(
    guide: BaseGuide, program: Program, objective: Objective, loss: ELBO, optim: PyroOptim
) -> Callable[[], StepInfo]:
    """Our loss and optimiser meet directly. Any of Pyro's parts needs `SVI` between them."""

    def natural_step() -> StepInfo:
        guide.refresh()
        objective.begin_step()
        return optim.step_on(objective)

    def stock_step() -> StepInfo:
        SVI(program.model, guide, optim, loss).step(*program.args, **program.kwargs)
        estimate = objective.latest if is_ours and objective.latest else objective.begin_step()
        return StepInfo(estimate, estimate.gradient, math.nan)

    is_ours = isinstance(loss, BatchedELBO)
    return natural_step if is_ours and isinstance(optim, NaturalOptimizer) else stock_step
