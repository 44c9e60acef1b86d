"""The shape of a field's precision matrices, as a value that can be stored."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from .choice import choose_field
from .field import Factor, Field, Indices, Pattern, take
from .low_rank import LowRank

# The shares of each row's absolute sum that are added to its diagonal, until a matrix factorises.
DAMPINGS = (1e-10, 1e-6, 1e-3, 0.03, 0.3, 2.0)


@dataclass(frozen=True, eq=False)
class Structure:
    """A precision is a row of entries: one for each place in the pattern, and each dense row."""

    pattern: Pattern
    dense_rows: Tensor
    """Each adds its outer product, times its entry."""
    sites: Indices

    @property
    def num_entries(self) -> int:
        return len(self.pattern.rows) + len(self.dense_rows)

    @cached_property
    def field(self) -> Field:
        inner = choose_field(self.pattern, self.sites)
        return LowRank(inner, self.dense_rows) if len(self.dense_rows) else inner

    def factorise(self, entries: Tensor) -> tuple[Factor, Tensor]:
        """As `Field.factorise`, but each matrix is damped until it is positive definite."""
        factor, log_det = self.field.factorise(entries)
        for damping in DAMPINGS:
            failed = (~log_det.isfinite() & entries.sum(1).isfinite()).numpy()
            if not failed.any():
                break
            damped, count = entries[failed], len(self.pattern.rows)
            sums = self.pattern.incidence @ damped[:, :count].abs().numpy().T
            damped[:, self.pattern.diagonal] += damping * torch.as_tensor(sums.T)
            parts, log_det[failed] = self.field.factorise(damped)
            for whole, part in zip(factor, parts):
                whole[failed] = part
        return factor, log_det

    def times(self, entries: Tensor, vectors: Tensor) -> Tensor:
        """Each precision times one vector."""
        rows, cols = map(torch.as_tensor, self.pattern[1:])
        entries, weights = entries.tensor_split([len(rows)], 1)
        product = vectors @ self.dense_rows.T * weights @ self.dense_rows
        product.index_add_(1, rows, entries * take(vectors, cols))
        return product.index_add_(1, cols, entries * take(vectors, rows) * (rows != cols))
