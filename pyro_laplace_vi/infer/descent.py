"""A fit's steps as a generator, watched by a stopping rule."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from ..approx.posterior import Posterior
from ..gaussian.families import Gaussian, diagonal
from ..model.density import assign
from ..model.joint import Joint
from ..roms.surrogate import Surrogate
from .estimators.score import ScoreEstimator
from .improper import require_bounded, require_falling
from .objective import REVIEW_INTERVAL, Objective, State
from .status import Status
from .step import Stepper
from .stopping import MAX_PARTICLES, FreshDraws, StoppingRule


class OtherMode(NamedTuple):
    log_mass: float
    """A rough log evidence, which errs low."""
    site: str
    """Where it differs most from the guide."""
    gaussian: Gaussian | None = None
    is_copy: bool = False
    """Whether it is the guide's mode, or a heavier one, under other labels, signs or turns."""


class PaidRuns(NamedTuple):
    """What a fit whose runs are paid for leaves to its check, which can afford no more."""

    surrogate: Surrogate | None = None
    """ROMs that were accurate on the last runs."""
    last_batch: tuple[Tensor, Tensor] | None = None
    """The points and log joints of the last batch of a score-function fit."""
    best_run: Tensor | None = None
    """The highest point of the last runs, with any simulator outputs that are known."""
    rivals: tuple[OtherMode, ...] = ()
    """The other modes that runs have confirmed."""
    is_noisy: bool = False
    """Whether a solver is random or rough, so that its noise is part of the likelihood."""
    rank: int = 1
    """How many directions the simulators' inputs vary in."""
    batch: int = 0
    """How many points a round runs."""
    tested_gap: float = 0.0
    """How far from its runs the ROM has been seen to be accurate."""

    def density(self, q: Gaussian) -> Joint | None:
        """The model on the ROMs, which were last trained near `q`."""
        if self.surrogate is None:
            return None
        return self.surrogate.with_noise(q.loc) if self.is_noisy else self.surrogate.joint


class Report(NamedTuple):
    """Where one step of a fit has led, and what it saw."""

    posterior: Posterior
    elbo: float
    elbo_se: float
    step_size: float
    remaining: float
    num_particles: int
    status: Status | None = None
    culprit: int = 0
    """The coordinate to blame if the status is a failure."""
    method: str = ""
    """A sentence on how the step was taken."""
    paid: PaidRuns = PaidRuns()


def descend(
    start: Posterior, joint: Joint, rule: StoppingRule, optimiser: Stepper, origin: Gaussian
) -> Iterator[Report]:
    """Step for ever. After each step the model's params hold their new values."""
    density, estimator = start.marginal(joint), rule.estimator
    objective, state = Objective(density, estimator), State(start.family, density.param_values())
    while True:
        particles = estimator.num_particles
        objective, iterate = objective.begin_step(state)
        state, optimiser, *_ = outcome = optimiser.step(iterate)
        assign(density.params, state.params)

        q = iterate.estimate.gaussian
        require_bounded(q, start.gaussian.sd.minimum(diagonal(q.factor)))
        status = rule.check(outcome)
        is_due = (
            objective.num_steps % REVIEW_INTERVAL == 0
            if status is None
            else status is not Status.CONVERGED
        )
        if is_due and not joint.layout.calls:
            require_falling(density, origin, state.family.gaussian)
        if rule.batches > 1:
            objective = replace(objective, max_fraction=1 / rule.batches)

        latest, posterior = state.estimate or iterate.estimate, start.after_step(*state[:2])
        figures = latest.elbo, latest.elbo_se, outcome.fraction, rule.remaining, particles
        yield Report(posterior, *figures, status, rule.culprit)


def descend_by_values(
    start: Posterior,
    joint: Joint,
    estimator: ScoreEstimator,
    optimiser: Stepper,
    tolerance: float,
    origin: Gaussian,
    *,
    may_grow: bool,
    most_particles: int = MAX_PARTICLES,
) -> Iterator[Report]:
    """The same where each draw is paid for. Without `may_grow`, the batch keeps its size."""
    # Past 8 steps in a test the batch grows, so that `max_steps` is not reached.
    rule = FreshDraws(estimator, tolerance, 8 if may_grow else math.inf)
    rule.most_particles = most_particles
    for report in descend(start, joint, rule, optimiser, origin):
        assert estimator.last_batch is not None
        x, values = estimator.last_batch
        best = x[values.argmax()] if x.shape[1] == joint.layout.dim else None  # It has no locals.
        yield report._replace(paid=PaidRuns(last_batch=(x, values), best_run=best))
