"""The log density of the globals, with the locals integrated out."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import NoReturn, Self, cast

import torch
from torch import Tensor

from ... import budget
from ...gaussian.arrowhead import log_det
from ...gaussian.families import LOG_2PI
from ...gaussian.flow import Flow
from ...model.density import Density
from ...model.joint import Joint
from ...model.plan import Plan
from .attribution import Attribution
from .blocks import Locals
from .conditional import Conditional

# The marginal's own param, under a name that no model would give to one of its own.
PSI_PARAM = "<log psi>"


@dataclass(frozen=True, eq=False)
class Marginal(Density):
    """At each value of the globals, the ELBO of the locals."""

    joint: Joint
    """The model, perhaps on minibatches."""
    conditional: Conditional
    flow: Flow
    """Lies between the Gaussian's draws and the globals."""
    log_psi: Tensor
    table: Callable[[Tensor], Locals] | None
    """Gives the locals, in place of solving for them on all rows."""
    attribution: Attribution | None
    """Makes this the marginal density itself, and not a lower bound on it."""

    @staticmethod
    def plan_for(joint: Joint, conditional: Conditional, attribution: Attribution | None) -> Plan:
        joint = joint if attribution is None else joint.plain  # Its terms are not recorded.
        nodes = len(conditional.rule[0])
        passes = nodes * (2 if conditional.is_quadratic else 8)
        if attribution is not None:
            nodes, passes = attribution.num_nodes, passes + 2 * attribution.num_nodes
        room = max(1, budget.MEMORY // (2 * joint.plan.work * nodes))
        return replace(
            joint.plan,
            chunk=min(joint.plan.chunk, room),
            work=passes * joint.plan.work,
            overhead=2 * joint.plan.overhead,
        )

    @property
    def whitened_params(self) -> Collection[str]:
        return (PSI_PARAM,)

    def with_seed(self, seed: int) -> Self:
        return replace(self, joint=self.joint.with_seed(seed))

    def traced(self, x: Tensor) -> Tensor:
        conditional, rough = self.conditional, not torch.is_grad_enabled()
        x, log_jacobian = self.flow(x)
        found = self.table(x) if self.table else conditional.at(x, self.log_psi.exp(), rough=rough)
        if self.attribution is not None:
            values = self.attribution.log_marginal(x, found)
        else:
            values = self._locals_elbo(x, found)
        finite = values.detach().nan_to_num(-torch.inf, -torch.inf)
        if conditional.follows and not rough and finite.max().isfinite():
            conditional.start = found.loc[finite.argmax()].detach()
        return values + log_jacobian

    def _locals_elbo(self, globals_: Tensor, found: Locals) -> Tensor:
        (nodes, weights), noisy = self.conditional.rule, self.conditional.recipe.noisy
        z = nodes[:, None].expand(-1, found.loc.shape[1], -1)
        if self.conditional.is_exact and not (self.table or torch.is_grad_enabled()):
            z, weights = 0 * z[:1], weights.new_ones(1)  # The log ratio is the same at every node.
        elif self.table and len(nodes) > 2:
            # A table's slopes carry the locals along, so one pair of draws leaves little noise.
            z = (torch.randn_like(found.loc) * noisy)[:, None]
            z, weights = torch.cat([z, -z], 1), weights.new_full((2,), 0.5)
        values = self.joint.linearised(self.conditional.blocks.join(*found.around(globals_, z)))
        log_q = -((z.square() + LOG_2PI) * noisy).sum((-2, -1)) / 2
        return (values.view(len(globals_), -1) - log_q) @ weights + log_det(found.factor)

    def explain(self, x: Tensor, where: str) -> NoReturn:
        self.joint.explain(self.conditional.blocks.join(x, self.conditional.start), where)


def schur_information(
    density: Density, x: Tensor, basis: Tensor, known: Tensor | None = None
) -> Tensor:
    """The globals' information, as the Schur complement of the blocks'."""
    marginal = cast(Marginal, density)
    return marginal.conditional.information(x, basis).schur(marginal.log_psi.exp())
