"""The record of a fit's steps."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..infer.descent import Report
from ..infer.status import Status
from ..pyro_api.guides.base import BaseGuide

# The history keeps Cholesky factors while they total no more numbers than this: 256 MB.
MAX_HISTORY_NUMBERS = 2**25
MAX_DIAGONAL_MATRIX_DIM = 200


@dataclass(frozen=True, eq=False)
class Step:
    """The state of a fit after one step."""

    step: int
    elbo: float
    """The latest estimate, made at this state or the one before it."""
    elbo_se: float
    step_size: float
    """The share of the proposed step that was taken."""
    remaining: float
    """The estimated distance to the optimum before the step, in posterior sds."""
    num_particles: int
    num_runs: int
    loc: Tensor = field(repr=False)
    sd: Tensor = field(repr=False)
    scale_tril: Tensor | None = field(repr=False)
    """None once the factors would take over 256 MB, and for a large mean-field guide."""


class History:
    """Records steps, and can put the params back as they were after the last one."""

    def __init__(self, guide: BaseGuide, ledger: Any) -> None:
        self.guide, self.ledger = guide, ledger
        self.steps: list[Step] = []
        self.values = self._snapshot()
        self.has_converged = False

    def record(self, report: Report) -> Step:
        q = self.guide.gaussian()
        room = q.dim**2 * (len(self.steps) + 1) <= MAX_HISTORY_NUMBERS
        worthwhile = q.factor.dim() == 2 or q.dim <= MAX_DIAGONAL_MATRIX_DIM
        scale_tril = q.scale_tril if room and worthwhile else None
        step = Step(len(self.steps) + 1, *report[:5], self.ledger.num_runs, q.loc, q.sd, scale_tril)
        self.steps, self.values = [*self.steps, step], self._snapshot()
        self.has_converged = report.status is Status.CONVERGED
        self.ledger.save(self)
        return step

    @torch.no_grad()
    def restore(self) -> None:
        for name, leaf in self.guide.all_leaves().items():
            leaf.data = self.values[name].to(leaf.device, copy=True)

    def _snapshot(self) -> dict[str, Tensor]:
        return {name: leaf.detach().clone() for name, leaf in self.guide.all_leaves().items()}
