"""A sparse field plus a few terms that touch all of it, such as a soft zero sum."""

import torch
from torch import Tensor

from .dense import cholesky
from .field import Factor, Field


class LowRank:
    """The precision is R R' + U' diag(w) U. The weights w follow the inner field's entries.

    Once R has whitened it, that differs from the identity only along a few orthonormal directions.
    """

    def __init__(self, inner: Field, rows: Tensor) -> None:
        self.inner, self.rows = inner, rows
        self.work = inner.work + 8 * rows.numel()
        self.description = f"{inner.description}, under a soft constraint"

    def factorise(self, entries: Tensor) -> tuple[Factor, Tensor]:
        entries, weights = entries.tensor_split([-len(self.rows)], 1)
        inner, log_det = self.inner.factorise(entries)
        whitened = self.inner.solve(inner, self.rows.expand(len(entries), -1, -1))
        basis, lengths = torch.linalg.qr(whitened.mT)
        eye = torch.eye(len(self.rows)).to(entries)
        root, own_log_det = cholesky(eye + lengths * weights[:, None] @ lengths.mT)
        change = torch.linalg.solve_triangular(root, eye, upper=False) - eye
        return [basis, change, *inner], log_det + own_log_det

    def solve(self, factor: Factor, gradients: Tensor) -> Tensor:
        basis, change, *inner = factor
        whitened = self.inner.solve(inner, gradients)
        return whitened + whitened @ basis @ change.mT @ basis.mT

    def solve_transposed(self, factor: Factor, z: Tensor) -> Tensor:
        basis, change, *inner = factor
        return self.inner.solve_transposed(inner, z + z @ basis @ change @ basis.mT)
