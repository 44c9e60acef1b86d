"""The record of a fit's steps."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor

from .. import budget
from ..approx.posterior import Posterior
from ..infer.descent import Report
from ..model.density import Params, assign
from ..pyro_api.guides.base import BaseGuide
from ..simulators.ledger import Ledger
from .analysis import Analysis


@dataclass(frozen=True, eq=False)
class Step:
    """The state of a fit after one step."""

    step: int
    """Its number, from 1."""
    elbo: float
    """The latest estimate of the ELBO, made at this state or the one before it."""
    elbo_se: float
    """Its standard error."""
    step_size: float
    """The share of the proposed step that was taken."""
    remaining: float
    """The estimated distance to the optimum before the step, in posterior sds."""
    num_particles: int
    """The draws behind the estimate."""
    num_runs: int
    """The runs that have been paid for so far."""
    loc: Tensor = field(repr=False)
    """The guide's mean, in unconstrained space. For a nested guide, that of the globals."""
    sd: Tensor = field(repr=False)
    """Its standard deviations."""
    scale_tril: Tensor | None = field(repr=False)
    """Its Cholesky factor, or None past 256 MB in all and for a large mean-field guide."""


class History:
    """A fit's steps, and the last good state, which is the one after the last of them."""

    def __init__(self, analysis: Analysis, start: Posterior, ledger: Ledger) -> None:
        self.guide, self.joint, self.ledger = analysis.guide, analysis.joint, ledger
        self.steps: list[Step] = []
        self.last = Report(start, -math.inf, math.inf, 0.0, math.inf, 0)
        self.params = self.joint.param_values()

    def record(self, report: Report) -> Step:
        q = report.posterior.gaussian
        room = q.dim**2 * (len(self.steps) + 1) <= budget.MEMORY
        scale_tril = q.scale_tril if room and q.affords_matrices else None
        step = Step(
            len(self.steps) + 1, *report[1:6], self.ledger.num_runs, q.loc, q.sd, scale_tril
        )
        self.steps, self.last, self.params = [*self.steps, step], report, self.joint.param_values()
        return step

    def values(self) -> dict[str, Tensor]:
        """The last good state, as it is stored."""
        return stored_values(self.guide, self.last.posterior, self.params)

    def write_guide(self) -> None:
        """Put the last good state into the guide's params and the model's."""
        self.guide.write(self.last.posterior)
        assign(self.joint.params, self.params)

    def go_to(self, steps: list[Step], values: dict[str, Tensor]) -> Posterior:
        """Take up a state that was stored."""
        self.guide.load_values(values)
        self.steps, self.params = steps, self.joint.param_values()
        self.last = Report(self.guide.read().on(self.joint), *self.last[1:6])
        return self.last.posterior


def stored_values(guide: BaseGuide, posterior: Posterior, params: Params) -> dict[str, Tensor]:
    return guide.values_of(posterior) | {f"model.{name}": value for name, value in params.items()}


def is_same_guide(values: Mapping[str, Tensor], guide: BaseGuide) -> bool:
    """Format 1 stored the model's params a second time, under a nested guide's globals."""
    return {
        name for name in values if not name.startswith("outer.model.")
    } == guide.all_leaves().keys()
