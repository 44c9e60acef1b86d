"""Choosing the loss, the optimiser and the start that suit a model."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from ..blackbox.search import Search
from ..errors import ModelError
from ..gaussian.draws import antithetic, standard_normal
from ..gaussian.families import FullGaussian, Gaussian
from ..infer.descent import Report, descend
from ..infer.estimators.base import BatchedELBO
from ..infer.estimators.multifidelity import MultifidelityELBO
from ..infer.estimators.pathwise import PathwiseELBO
from ..infer.estimators.score import ScoreELBO
from ..infer.start import find_start, prior_gaussian
from ..infer.status import Status
from ..infer.stopping import (
    DEFAULT_TOLERANCE,
    MAX_SHIFT,
    OPTIMISER_SHARE,
    PAID_TOLERANCE,
    AveragedDraws,
    FixedDraws,
    FreshDraws,
    StoppingRule,
)
from ..model.density import Density
from ..model.gradient_check import has_true_gradients, wrong_gradients
from ..model.misfit import is_misfit
from ..pyro_api.guides.base import BaseGuide
from ..pyro_api.guides.nested import FLOW, AutoNestedLaplace
from ..pyro_api.optimizers import NaturalGradient, NaturalNewton, NaturalQuasiNewton
from ..roms.surrogate import Surrogate
from ..simulators.ledger import current_ledger
from ..simulators.simulator import no_gradients
from .settings import Settings

# The draws that test the answer also refine it, so a cheap model gets this many numbers' worth.
TEST_WORK = 2**20
# A mean-field guide of up to this dimension gets enough draws to see its whole Hessian.
MAX_SEEN_DIM = 500
MAX_BIAS_WORK = 2**22
MAX_FLOW_WORK = 2**28
DRAWS_PER_WEIGHT = 4
REFINEMENT_SLACK = 2.0


class Unsound(ModelError):
    """What made the nested guide look right at the start does not hold near the posterior."""


@dataclass
class Route:
    """The way that one fit takes from its start to an optimum."""

    guide: BaseGuide
    density: Density
    choice: str
    """Why this guide."""
    is_smooth: bool
    """Whether the model's gradients looked true at its start."""
    settings: Settings
    explore: bool
    """Whether the start may be sought away from the guide's own."""
    inherits_runs: bool = False
    """Whether ROMs should learn from all the runs of a checkpoint."""
    resumes: bool = False
    """Whether the guide holds a checkpoint's last state."""
    has_moved: bool = False
    method: str = ""
    search: Search | None = None

    def __post_init__(self) -> None:
        self.loss, self.optim = self.settings.loss, self.settings.optim
        self.origin = self.guide.gaussian()

    @property
    def tolerance(self) -> float:
        is_paid = bool(self.density.layout.calls) or isinstance(self.loss, ScoreELBO)
        return self.settings.tolerance or (PAID_TOLERANCE if is_paid else DEFAULT_TOLERANCE)

    @property
    def reason(self) -> str:
        sentences = [self.choice, self.method]
        if self.search is not None and self.search.fallback is not None:
            sentences.append("No ROM became accurate, so it went on by multifidelity VI.")
        if self.has_moved:
            sentences.append("It began again from a heavier mode than the first that it found.")
        return " ".join(filter(None, sentences))

    def from_mode(self, mode: Gaussian) -> "Route":
        """The same way, from another start."""
        self.guide.move_to(type(self.guide.gaussian()).from_root(mode.loc, mode.factor))
        return replace(self, explore=False, has_moved=True)

    def steps(self) -> Iterator[Report]:
        origin = self.guide.gaussian()
        if self.density.layout.calls:
            return self._with_simulators(origin)
        if isinstance(self.guide, AutoNestedLaplace):
            return self._nested(self.guide, origin)
        ledger, start = current_ledger(), None
        if not isinstance(self.loss, ScoreELBO):
            needs_gradients = self.loss is not None or isinstance(self.optim, NaturalQuasiNewton)
            if not (self.is_smooth or needs_gradients):
                start = find_start(self.density, origin, explore=self.explore, gradients=False)
            if (smooth_start := self._start_by_gradients(origin, start)) is not None:
                is_ours = isinstance(self.loss, BatchedELBO | None)
                kind = "Pathwise VI" if is_ours else f"Pyro's {type(self.loss).__name__}"
                self.method = f"{kind}, as the model has gradients."
                ledger.let_evaluations_off()
                self.guide.move_to(smooth_start)
                return self._descend(self._pathwise_loss(smooth_start), origin)
            if needs_gradients:
                raise wrong_gradients()
        ledger.limits_evaluations = True
        start = start or find_start(self.density, origin, explore=self.explore, gradients=False)
        self.guide.move_to(start)
        cause = "asked" if self.loss else "the model's gradients are missing or wrong"
        self.method = f"Score-function VI, as {cause}."
        return self._descend_by_values(max(32, 4 * origin.dim), origin)

    def _descend_by_values(self, num_particles: int, origin: Gaussian) -> Iterator[Report]:
        """Each draw is paid for, so a loss of the user's keeps the batch that it was given."""
        is_ours, self.loss = self.loss is None, self.loss or ScoreELBO(num_particles)
        rule = AveragedDraws(self.loss, self.guide.gaussian(), self.tolerance, may_grow=is_ours)
        optim = self.optim or NaturalNewton()
        return descend(self.guide, self.density, self.loss, optim, rule, origin)

    def stand_ins(self) -> tuple[Surrogate | None, tuple[Tensor, Tensor] | None]:
        """ROMs that can stand in for the simulators, or else the last batch of a score loss."""
        if self.search is not None and self.search.fallback is None:
            surrogate = self.search.rounds.surrogate
            return (surrogate if surrogate.is_trained else None), None
        loss = self.search.fallback if self.search is not None else self.loss
        return None, loss.last_batch if isinstance(loss, ScoreELBO) else None

    def rival(self) -> tuple[float, str] | None:
        """The log mass of a simulator's heaviest other mode, and the site where it differs most."""
        if self.search is None or (mode := self.search.rival) is None:
            return None
        q = self.guide.gaussian()
        furthest = int(((mode.q.loc - q.loc) / q.sd).abs().argmax())
        return mode.log_mass, self.density.layout.site_of(furthest)

    def is_misfit(self) -> bool:
        """Whether the last runs of a converged fit are far from the data."""
        _, last_batch = self.stand_ins()
        if self.search is not None and self.search.best is not None:
            row = self.search.best.best_run
        elif last_batch is not None and self.density.layout.num_observed:
            row = self.density.solved(last_batch[0])[last_batch[1].argmax()]  # These are paid for.
        else:
            return False
        return row is not None and is_misfit(self.density, row)

    def _nested(self, guide: AutoNestedLaplace, origin: Gaussian) -> Iterator[Report]:
        self.method = "Pathwise VI on the globals, with the locals integrated out."
        current_ledger().let_evaluations_off()
        guide.move_to(origin)
        guide.move_to(
            start := find_start(guide.marginal(self.density), origin, explore=self.explore)
        )
        if not guide.is_sound():
            raise Unsound(
                f"Near the posterior, the locals {guide.local_sites} are not independent, not "
                "twice differentiable, or not held in place by a proper prior. Give them one, or "
                "use AutoFullCovariance."
            )
        is_decided = self.loss is not None
        for report in self._descend(self._pathwise_loss(start), origin):
            # A Gaussian that is about to be improved on needs no polishing.
            if not is_decided and (
                report.status is Status.CONVERGED
                or report.remaining < OPTIMISER_SHARE * self.tolerance
            ):
                if self._can_improve(guide):
                    yield report._replace(status=None)
                    break
                is_decided = True
            yield report
        loss = self._pathwise_loss(start)
        extra = sum(leaf.numel() for leaf in guide.marginal(self.density).extra_params.values())
        loss.redraw(max(report.num_particles, DRAWS_PER_WEIGHT * extra))
        yield from self._descend(loss, origin, REFINEMENT_SLACK)

    def _can_improve(self, guide: AutoNestedLaplace) -> bool:
        """Turn on exact integration of the blocks, and the flow, if either would matter."""
        q, bound = guide.gaussian(), guide.marginal(self.density)
        z = standard_normal(max(bound.plan.affordable(bound.plan.overhead, 256), 16), q.loc)
        log_ratios = bound.log_joint(q.unwhiten(z)) - q.log_density(z)
        if guide.attribution() is not None:
            x = q.unwhiten(antithetic(max(bound.plan.affordable(MAX_BIAS_WORK, 8), 2), q.loc))
            slopes = bound.evaluate(x).gradients
            guide.integrates_exactly = True
            gap = (guide.marginal(self.density).evaluate(x).gradients - slopes).mean(0)
            bias = (q.unwhiten(q.pull(gap)) - q.loc) / q.sd
            guide.integrates_exactly = bool(
                bias.abs().max() > (1 - OPTIMISER_SHARE) * self.tolerance
            )
        work = DRAWS_PER_WEIGHT * guide.leaves()[FLOW].numel() * bound.plan.work
        # The log ratios' sd bounds what the check could find in a mean or an sd.
        worthwhile = log_ratios.std() > MAX_SHIFT * self.tolerance and work < MAX_FLOW_WORK
        has_flow = bool(worthwhile) and guide.start_flow()
        return has_flow or guide.integrates_exactly

    def _with_simulators(self, origin: Gaussian) -> Iterator[Report]:
        if self.loss is None and self.optim is None:
            self.method = (
                "Pathwise VI on a ROM that real runs confirm, as the model calls a Simulator."
            )
            self.search = Search(
                self.guide,
                self.density,
                self.tolerance,
                explore=self.explore,
                resumes=self.resumes,
                inherits_runs=self.inherits_runs,
            )
            return self.search.steps()
        if not isinstance(self.loss, ScoreELBO | None):
            raise no_gradients(self.density.simulators[0].name)
        kind = "Multifidelity" if isinstance(self.loss, MultifidelityELBO) else "Score-function"
        self.method = f"{kind} VI with the given parts, as the model calls a Simulator."
        if self.explore and not self.resumes:
            self.guide.move_to(prior_gaussian(self.density, origin)[0].scaled(0.1))
        return self._descend_by_values(16, origin)

    def _start_by_gradients(self, origin: Gaussian, found: Gaussian | None) -> Gaussian | None:
        """None if the gradients are wrong near the posterior. `found` is a start from values."""
        if not self.density.plan.accepts_gradients:
            return None
        try:
            if found is not None and not has_true_gradients(self.density, found):
                return None
            start = find_start(self.density, origin, explore=self.explore)
            return start if has_true_gradients(self.density, start) else None
        except ModelError:
            # A gradient that is NaN where the density is fine is just a wrong gradient.
            if self.density.log_joint(origin.loc[None]).isfinite() and not self.density.has_gaps():
                return None
            raise
        except RuntimeError:  # Autograd refuses the model, as after writing over what it needs.
            self.density.log_joint(origin.loc[None])
            return None

    def _pathwise_loss(self, start: Gaussian) -> Any:
        if self.loss is not None:
            return self.loss
        fixed = self.optim is None or isinstance(self.optim, NaturalQuasiNewton)
        return PathwiseELBO(self._first_particles(start), resample=not fixed)

    def _first_particles(self, q: Gaussian) -> int:
        """Enough draws to see every direction, or more if they cost next to nothing."""
        needed = 2 * (q.dim + 6) if isinstance(q, FullGaussian) or q.dim <= MAX_SEEN_DIM else 0
        plan = self.guide.marginal(self.density).plan
        return max(needed, 32, plan.affordable(plan.overhead, 1024))

    def _descend(self, loss: Any, origin: Gaussian, slack: float = 1.0) -> Iterator[Report]:
        start, plan = self.guide.gaussian(), self.guide.marginal(self.density).plan
        tolerance = slack * self.tolerance
        judge = (
            loss if isinstance(loss, BatchedELBO) else PathwiseELBO(self._first_particles(start))
        )
        rule: StoppingRule = FreshDraws(judge, start, tolerance)
        optim: Any = NaturalNewton() if judge is loss else NaturalGradient()
        if isinstance(judge, PathwiseELBO) and not judge.resample:
            rule = FixedDraws(
                judge,
                start,
                tolerance,
                plan.affordable(TEST_WORK + plan.overhead, 2 ** min(8 + start.dim, 14)),
            )
            optim = NaturalQuasiNewton()
        return descend(self.guide, self.density, loss, self.optim or optim, rule, origin)
