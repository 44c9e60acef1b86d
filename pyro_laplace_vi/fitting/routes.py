"""Choosing the loss, the optimiser and the start that suit a model."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..elbo.base import BatchedELBO
from ..elbo.pathwise import PathwiseELBO
from ..elbo.score import ScoreELBO
from ..errors import ModelError
from ..gaussian.families import FullGaussian, Gaussian
from ..guides.base import BaseGuide
from ..optim.optimizers import NaturalGradient, NaturalNewton, NaturalQuasiNewton
from ..simulators.simulator import no_gradients
from ..target.gradient_check import has_true_gradients
from ..target.target import Target
from .descent import Report, descend
from .search import Search
from .start import find_start, prior_gaussian
from .stopping import FixedDraws, FreshDraws, StoppingRule

# The draws that test the answer also refine it, so a cheap model gets this many numbers' worth.
TEST_WORK = 2**20
# A mean-field guide of up to this dimension gets enough draws to see its whole Hessian.
MAX_SEEN_DIM = 500


@dataclass
class Route:
    """The way that one fit takes. `loss` and `optim` are the user's, or None."""

    guide: BaseGuide
    target: Target
    loss: Any
    optim: Any
    explore: bool
    """Whether the start may be sought away from the guide's own."""
    inherits_runs: bool = False
    """Whether ROMs should learn from all runs that the simulators remember."""
    reason: str = ""

    def steps(self) -> Iterator[Report]:
        origin = self.guide.gaussian()
        if self.target.layout.calls:
            return self._with_simulators(origin)
        if isinstance(self.loss, ScoreELBO):
            self.reason = "Score-function VI, as asked."
        elif (start := self._start_by_gradients(origin)) is not None:
            self.reason = "Pathwise VI, as the model has gradients."
            self.guide.move_to(start)
            return self._descend(self._pathwise_loss(start), origin)
        elif self.loss is not None or isinstance(self.optim, NaturalQuasiNewton):
            raise ModelError(
                "The model's gradients are missing or wrong, as after .detach(), .item() or .numpy() "
                "or at a jump, so this loss would ignore part of it. Leave loss= and optim= out, or "
                "pass loss=ScoreELBO()."
            )
        else:
            self.reason = "Score-function VI, as the model's gradients are missing or wrong."
        self.target.is_metered = True
        self.guide.move_to(find_start(self.target, origin, explore=self.explore, gradients=False))
        return self._descend(self.loss or ScoreELBO(max(32, 4 * origin.dim)), origin)

    def _with_simulators(self, origin: Gaussian) -> Iterator[Report]:
        if self.loss is None and self.optim is None:
            self.reason = "Multifidelity VI, as the model calls a Simulator."
            search = Search(self.guide, self.target, self.explore)
            if self.inherits_runs:
                search.surrogate.inherit()
            return search.steps()
        if not isinstance(self.loss, ScoreELBO | None):
            raise no_gradients(self.target.simulators[0].name)
        self.reason = "Score-function VI with the given parts, as the model calls a Simulator."
        if self.explore:
            self.guide.move_to(prior_gaussian(self.target, origin)[0].scaled(0.1))
        return self._descend(self.loss or ScoreELBO(), origin)

    def _start_by_gradients(self, origin: Gaussian) -> Gaussian | None:
        if not self.target.plan.accepts_gradients:
            return None
        try:
            start = find_start(self.target, origin, explore=self.explore)
            return start if has_true_gradients(self.target, start) else None
        except ModelError:
            # A gradient that is NaN where the density is fine is just a wrong gradient.
            if self.target.log_joint(origin.loc[None]).isfinite() and not self.target.has_gaps():
                return None
            raise
        except RuntimeError:  # Autograd refuses the model, as after writing over what it needs.
            self.target.log_joint(origin.loc[None])
            return None

    def _pathwise_loss(self, start: Gaussian) -> Any:
        if self.loss is not None:
            return self.loss
        fixed = self.optim is None or isinstance(self.optim, NaturalQuasiNewton)
        return PathwiseELBO(self._first_particles(start), resample=not fixed)

    def _first_particles(self, q: Gaussian) -> int:
        """Enough draws to see every direction, or more if they cost next to nothing."""
        needed = 2 * (q.dim + 6) if isinstance(q, FullGaussian) or q.dim <= MAX_SEEN_DIM else 0
        return max(needed, 32, self.target.plan.affordable(self.target.plan.overhead, 1024))

    def _descend(self, loss: Any, origin: Gaussian) -> Iterator[Report]:
        start, plan = self.guide.gaussian(), self.target.plan
        judge = (
            loss if isinstance(loss, BatchedELBO) else PathwiseELBO(self._first_particles(start))
        )
        rule: StoppingRule = FreshDraws(judge, start)
        optim: Any = NaturalNewton() if judge is loss else NaturalGradient()
        if isinstance(judge, PathwiseELBO) and not judge.resample:
            rule = FixedDraws(judge, start, plan.affordable(TEST_WORK + plan.overhead, 2**14))
            optim = NaturalQuasiNewton()
        return descend(self.guide, self.target, loss, self.optim or optim, rule, origin)
