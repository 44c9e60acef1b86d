"""A nested guide's locals, where they form a sparse field."""

from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np
import torch
from torch import Tensor

from ...approx.family import Family
from ...approx.field.conditional import FieldConditional
from ...approx.field.posterior import FieldPosterior
from ...approx.field.search import site_numbers
from ...approx.field.table import FieldTable
from ...approx.field.tilt import Tilt
from ...approx.nested.blocks import Blocks
from ...fields.field import Pattern
from ...fields.structure import Structure
from ...model.density import Density
from ...model.joint import Joint
from ...model.layout import Layout
from .nesting import Nesting

if TYPE_CHECKING:
    from .nested import AutoNestedLaplace

# The names under which saved files and param stores hold the field.
PATTERN, DENSE_ROWS = "field_pattern", "field_dense_rows"
ENTRIES, TILT = "field_entries", "field_tilt"


@dataclass(eq=False)
class KeptField:
    blocks: Blocks
    structure: Structure
    conditional: FieldConditional | None = None
    table: FieldTable | None = None

    @classmethod
    def solved_by(cls, solver: FieldConditional) -> Self:
        return cls(solver.split, solver.structure, solver)

    @classmethod
    def stored(cls, blocks: Blocks, layout: Layout, pattern: Tensor, dense_rows: Tensor) -> Self:
        own = Pattern(len(blocks.index), *pattern.numpy().T)
        return cls(blocks, Structure(own, dense_rows, site_numbers(layout, blocks)))

    def add_params(self, guide: AutoNestedLaplace, start: Tensor) -> None:
        guide._add_memory("table", start.new_zeros(0, len(start)))
        guide._add_memory(TILT, start.new_zeros(4, len(self.blocks.globals)))
        guide._add_memory(ENTRIES, start.new_zeros(0))
        for name, value in _as_tensors(self.structure).items():
            guide._add_memory(name, value)

    def read(self, guide: AutoNestedLaplace, family: Family) -> FieldPosterior:
        rows, table = guide.recall("table"), self.table
        if len(rows) and not (table and table.rows.is_set_to(rows)):  # The user has loaded another.
            parts = guide.recall(PATTERN), guide.recall(DENSE_ROWS)
            structure = self.stored(self.blocks, guide.layout, *parts).structure
            entries = guide.recall(ENTRIES).view(-1, structure.num_entries)
            self.table = table = FieldTable(structure, rows, entries)
        known = family, self.blocks, guide.outer.layout, guide.centre(), Tilt(*guide.recall(TILT))
        return FieldPosterior(*known, table if len(rows) else None, self.conditional)

    def values_of(self, guide: AutoNestedLaplace, posterior: FieldPosterior) -> dict[str, Tensor]:
        values = {name: guide.recall(name)[:0] for name in ("table", ENTRIES)}
        if (table := posterior.table) is not None:
            values = {"table": table.rows, ENTRIES: table.entries.flatten()}
            values |= _as_tensors(table.structure)
        values[TILT] = torch.stack(list(posterior.tilt))
        return {f"memory.{name}": value for name, value in values.items()}

    def keep(self, posterior: FieldPosterior) -> None:
        self.conditional, self.table = posterior.conditional, posterior.table

    def training_density(
        self, guide: AutoNestedLaplace, joint: Joint, *, is_noisy: bool
    ) -> Density:
        return self._on_data(guide).marginal(guide.whole())

    def transform(self, guide: AutoNestedLaplace, *, is_training: bool) -> Nesting:
        if is_training:
            posterior = replace(self._on_data(guide), table=None)
        else:
            posterior = cast(FieldPosterior, guide.posterior())
        q = guide.outer.live(None)
        return Nesting(partial(posterior.push_forward, q=q), partial(posterior.pull_back, q=q))

    def _on_data(self, guide: AutoNestedLaplace) -> FieldPosterior:
        self.keep(posterior := self.read(guide, guide.outer.family()).on(guide.whole()))
        return posterior

    def __getstate__(self) -> dict[str, Any]:
        # A pickled guide holds no data, and a copy of the structure has no factorisations.
        unsaved = {"conditional": None, "table": None, "structure": replace(self.structure)}
        return vars(self) | unsaved


def _as_tensors(structure: Structure) -> dict[str, Tensor]:
    pattern = torch.as_tensor(np.stack(structure.pattern[1:], 1))
    return {PATTERN: pattern, DENSE_ROWS: structure.dense_rows}
