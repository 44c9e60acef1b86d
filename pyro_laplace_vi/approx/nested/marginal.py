"""The log density of the globals, with the locals integrated out."""

from collections.abc import Callable
from dataclasses import replace
from typing import NoReturn, Self

import torch
from torch import Tensor

from ...gaussian.arrowhead import log_det
from ...gaussian.families import LOG_2PI
from ...gaussian.flow import Flow
from ...model.density import Density
from ...model.layout import Layout
from ...model.plan import MAX_NUMBERS, REUSED_NUMBERS
from .attribution import Attribution
from .conditional import Conditional, Locals


class Marginal(Density):
    """At each value of the globals, the ELBO of the locals. A Gaussian on it completes the guide.

    :param joint: The model, perhaps on minibatches.
    :param table: Gives the locals, in place of solving for them on all rows.
    :param flow: Gives the flow between the Gaussian's draws and the globals.
    :param extra_params: Params of the guide to train along with the model's.
    :param attribution: Makes this the marginal density itself, and not a lower bound on it.
    """

    def __init__(
        self,
        joint: Density,
        layout: Layout,
        conditional: Conditional,
        table: Callable[[Tensor], Locals] | None,
        flow: Callable[[], Flow],
        extra_params: dict[str, Tensor],
        attribution: Attribution | None,
    ) -> None:
        super().__init__(joint.program, layout, conditional.start, like=joint)
        self.joint, self.conditional, self.table = joint, conditional, table
        self.flow, self.extra_params = flow, extra_params
        self.attribution = attribution
        nodes = len(conditional.rule[0])
        passes = nodes * (2 if conditional.is_quadratic else 8)
        if attribution is not None:
            nodes, passes = attribution.num_nodes, passes + 2 * attribution.num_nodes
        room = max(1, min(MAX_NUMBERS // 4, 8 * REUSED_NUMBERS) // (joint.plan.work * nodes))
        self.plan = replace(
            joint.plan,
            chunk=min(joint.plan.chunk, room),
            work=passes * joint.plan.work,
            overhead=2 * joint.plan.overhead,
        )

    @property
    def params(self) -> dict[str, Tensor]:
        return {**self.joint.params, **self.extra_params}

    def with_seed(self, seed: int) -> Self:
        return self._with(seed=seed, joint=self.joint.with_seed(seed))

    def traced(self, x: Tensor) -> Tensor:
        conditional, rough = self.conditional, not torch.is_grad_enabled()
        x, log_jacobian = self.flow()(x)
        found = self.table(x) if self.table else conditional.at(x, rough=rough)
        if self.attribution is not None:
            values = self.attribution.log_marginal(x, found)
        else:
            values = self._locals_elbo(x, found)
        finite = values.detach().nan_to_num(-torch.inf, -torch.inf)
        if not rough and finite.max().isfinite():
            conditional.start = found.loc[finite.argmax()].detach()
        return values + log_jacobian

    def _locals_elbo(self, globals_: Tensor, found: Locals) -> Tensor:
        (nodes, weights), noisy = self.conditional.rule, self.conditional.recipe.noisy
        z = nodes[:, None].expand(-1, found.loc.shape[1], -1)
        if self.table and len(nodes) > 2:
            # A table's slopes carry the locals along, so one pair of draws leaves little noise.
            z = (torch.randn_like(found.loc) * noisy)[:, None]
            z, weights = torch.cat([z, -z], 1), weights.new_full((2,), 0.5)
        values = self.joint.traced(self.conditional.blocks.join(*found.around(globals_, z)))
        log_q = -((z.square() + LOG_2PI) * noisy).sum((-2, -1)) / 2
        return (values.view(len(globals_), -1) - log_q) @ weights + log_det(found.factor)

    def explain(self, x: Tensor, where: str) -> NoReturn:
        self.joint.explain(self.conditional.blocks.join(x, self.conditional.start), where)
