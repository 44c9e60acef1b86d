"""The log density of the globals, with a field integrated out by Laplace's method."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn, Self

import torch
from torch import Tensor

from ... import budget
from ...model.density import Density
from .conditional import FieldConditional, Laplace
from .tilt import Tilt


@dataclass(frozen=True, eq=False)
class FieldMarginal(Density):
    """Its values are smooth, but an exact gradient would need the derivative of a factorisation.

    So `fit` goes by the values. A stock loop gets the log joint's gradient, averaged over draws of
    the field, which by Fisher's identity is the marginal's.
    """

    conditional: FieldConditional
    solve: Callable[[Tensor], Laplace]
    tilt: Tilt

    has_gradients = False

    def traced(self, x: Tensor) -> Tensor:
        conditional = self.conditional
        found = self.solve(x.detach())
        values = conditional.log_marginal(x.detach(), found) + self.tilt(x.detach())
        if not torch.is_grad_enabled():
            return values
        joint = conditional.joint
        pairs = max(joint.plan.affordable(budget.STAGE_WORK // 4 // len(x), 8), 1)
        z = torch.randn(len(x), pairs, len(conditional.index)).to(x)
        with torch.no_grad():
            offsets = conditional.field.solve_transposed(found.factor, z)
            field = found.loc[:, None] + torch.cat([offsets, -offsets], 1)
            # One Newton step on the draws' mean gradient takes them from the mode to the mean.
            if not conditional.is_quadratic:
                rows = x.repeat_interleave(2 * pairs, 0)
                gradients = conditional.gradients(rows, field.flatten(0, 1))[1].view_as(field)
                whitened = conditional.whitened(found.factor, gradients.mean(1))
                field = field + conditional.offsets(found.factor, whitened)[:, None]
        points = conditional.join(x[:, None], field).flatten(0, 1)
        mean = joint.linearised(points).view(len(x), -1).mean(1)
        return values + (mean - mean.detach())

    def explain(self, x: Tensor, where: str) -> NoReturn:
        joint, point = self.conditional.joint, self.conditional.join(x, self.conditional.start)
        if joint.log_joint(point[None]).isfinite():
            raise self.conditional.unsound()
        joint.explain(point, where)

    def with_seed(self, seed: int) -> Self:
        return self  # A field is always solved on all rows.
