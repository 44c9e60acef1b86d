"""A nested guide's locals, where they fall into independent blocks."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import torch
from pyro.distributions import constraints
from torch import Tensor

from ...approx.family import Family
from ...approx.nested.blocks import Blocks, Locals
from ...approx.nested.conditional import Conditional, Recipe
from ...approx.nested.given_mode import given_mode
from ...approx.nested.posterior import NestedPosterior
from ...approx.nested.table import Table, no_rows
from ...gaussian.flow import MAX_FLOW_DIM, Flow
from ...infer.objective import REVIEW_INTERVAL
from ...model.density import Density
from ...model.joint import Joint
from ...seeding import seeded
from .nesting import Nesting

if TYPE_CHECKING:
    from .nested import AutoNestedLaplace

# In training, a table serves until the globals have moved this many nats.
TRAINING_DRIFT = 2.0
# A table that loses this many nats narrows the globals by at most twice as much in log sd.
MAX_DEFICIT = 0.02
INIT_PSI = 0.1
# The names under which saved files and param stores hold the globals' flow.
FLOW, FLOW_FRAME = "bend", "bend_frame"


@dataclass(eq=False)
class KeptBlocks:
    blocks: Blocks
    conditional: Conditional | None = None
    table: Table | None = None
    steps: int = 0
    trusts_table: bool = False

    def add_params(self, guide: AutoNestedLaplace, start: Tensor) -> None:
        names, centre = self.blocks.site_names(guide.layout), start[self.blocks.globals]
        self.noisy = start.new_tensor([n not in guide.nuisance for n in names] or [1]).bool()
        is_scale = guide.layout.constrained(start)[self.blocks.globals]
        self.is_scale = is_scale & (len(centre) <= MAX_FLOW_DIM)
        guide._add_param("psi", start.new_full(self.noisy.shape, INIT_PSI), constraints.positive)
        guide._add_param(FLOW, centre.new_zeros(Flow.size(self.is_scale)))
        guide._add_memory("is_exact", torch.tensor(False))
        guide._add_memory("table", no_rows(len(centre), self.blocks.index.shape, start))
        guide._add_memory(FLOW_FRAME, torch.stack([centre, torch.ones_like(centre)]))

    def read(self, guide: AutoNestedLaplace, family: Family) -> NestedPosterior:
        values = {name: leaf.detach().clone() for name, leaf in guide.leaves().items()}
        rows, table = guide.recall("table"), self.table
        if table is None or not table.rows.is_set_to(rows):  # The user has loaded another.
            table = Table(rows, self.blocks.index.shape) if len(rows) else None
        mode = guide.conditional_mode and partial(given_mode, guide.conditional_mode, self.blocks)
        centre, unit = guide.recall(FLOW_FRAME)
        return NestedPosterior(
            family,
            self.blocks,
            guide.outer.layout,
            guide.centre(),
            Recipe(guide.refine, self.noisy, mode),
            Flow(centre, unit, self.is_scale, values[FLOW]),
            values["psi"],
            is_exact=bool(guide.recall("is_exact")),
            table=table,
            conditional=self.conditional,
        )

    def values_of(self, guide: AutoNestedLaplace, posterior: NestedPosterior) -> dict[str, Tensor]:
        flow, table = posterior.flow, posterior.table
        return {
            "guide.psi": posterior.log_psi,
            f"guide.{FLOW}": flow.weights,
            f"memory.{FLOW_FRAME}": torch.stack([flow.centre, flow.unit]),
            "memory.is_exact": torch.tensor(posterior.is_exact),
            "memory.table": table.rows if table else guide.recall("table")[:0],
        }

    def keep(self, posterior: NestedPosterior) -> None:
        self.conditional, self.table = posterior.conditional, posterior.table

    def training_density(
        self, guide: AutoNestedLaplace, joint: Joint, *, is_noisy: bool
    ) -> Density:
        if not guide.uses_schur and (joint.plan.subsampled or (is_noisy and guide.refine)):
            posterior, locals_at = self._training_locals(guide)
            return posterior.marginal(joint, locals_at)
        return self._on_data(guide).marginal(guide.whole())

    def transform(self, guide: AutoNestedLaplace, *, is_training: bool) -> Nesting:
        if is_training:
            posterior, locals_at = self._training_locals(guide)
        else:
            locals_at = (posterior := cast(NestedPosterior, guide.posterior())).locals_at
        uses_data = is_training and guide.uses_schur
        q = guide.outer.live(posterior.marginal(guide.whole()) if uses_data else None)
        known: dict[str, Any] = {"q": q, "locals_at": locals_at}
        return Nesting(
            partial(posterior.push_forward, **known), partial(posterior.pull_back, **known)
        )

    def _on_data(self, guide: AutoNestedLaplace) -> NestedPosterior:
        self.keep(posterior := self.read(guide, guide.outer.family()).on(guide.whole()))
        return posterior

    def _training_locals(
        self, guide: AutoNestedLaplace
    ) -> tuple[NestedPosterior, Callable[[Tensor], Locals]]:
        """A table for one more step, with exact solves where its errors would bias the globals."""
        posterior, self.steps = self._on_data(guide), self.steps + 1
        is_due = self.steps % REVIEW_INTERVAL == 0 and bool(guide.whole().params)
        table = posterior.table
        if is_due or table is None or table.drift(posterior.gaussian) > TRAINING_DRIFT:
            posterior = posterior.tabulated(is_final=False)
        if self.steps.bit_count() == 1:
            self.trusts_table = self._can_train_on(posterior)
            if not self.trusts_table:
                posterior = posterior.tabulated(is_final=False)
                self.trusts_table = self._can_train_on(posterior)
        if posterior.table is not table:
            guide.write(posterior)
        locals_at = cast(Table, posterior.table) if self.trusts_table else posterior.solved_locals
        return posterior, locals_at

    def _can_train_on(self, posterior: NestedPosterior) -> bool:
        with seeded(self.steps):
            rows = posterior.solve_rows(posterior.gaussian, 8, rough=True)
        return len(rows) > 0 and cast(Table, posterior.table).elbo_lost_on(rows) < MAX_DEFICIT

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"conditional": None, "table": None}  # A pickled guide holds no data.
