"""Any sparse field, such as a map."""

# A class evaluates the annotations of its fields, which would load scipy.sparse on import.
from __future__ import annotations

import math
import weakref
from dataclasses import dataclass

import numpy as np
import qdldl
import scipy
import torch
from torch import Tensor

from .field import Factor, Pattern


@dataclass(frozen=True, eq=False)
class _Root:
    """R is P (I + L) times the roots of the pivots.

    QDLDL solves only with the whole matrix, so each solve with R takes a product with it too.
    """

    solver: qdldl.Solver
    lower: scipy.sparse.csc_array
    upper: scipy.sparse.csr_array
    roots: np.ndarray


class GeneralSparse:
    """By QDLDL's L D L' factorisation, in an approximate minimum-degree order."""

    description = "a sparse graph"

    def __init__(self, pattern: Pattern) -> None:
        size, rows, cols = pattern
        places = np.minimum(rows, cols), np.maximum(rows, cols)
        self.matrix = scipy.sparse.csc_matrix((np.arange(1, len(rows) + 1.0), places), (size, size))
        self.entries = self.matrix.data.astype(np.intp) - 1
        # The pattern alone sets the order and the fill, so any positive definite matrix shows them.
        dominant = -np.ones(len(rows))
        dominant[pattern.diagonal] = np.diff(pattern.incidence.indptr)
        self.matrix.data = dominant[self.entries]
        self.spare = [qdldl.Solver(self.matrix, upper=True)]
        """Solvers that no factor holds. A new one would spend most of its time on the order."""
        lower, _, self.order = self.spare[0].factors()
        self.ranks, counts = self.order.argsort(), np.diff(lower.indptr).astype(float)
        self.work = int(16 * size + 6 * counts.sum() + counts @ counts / 8)

    def factorise(self, entries: Tensor) -> tuple[Factor, Tensor]:
        found, log_dets = np.full(len(entries), None), entries.new_full((len(entries),), math.nan)
        for index, row in enumerate(entries.numpy()):
            solver = self.spare.pop() if self.spare else qdldl.Solver(self.matrix, upper=True)
            parts = row[self.entries], self.matrix.indices, self.matrix.indptr
            solver.update(scipy.sparse.csc_matrix(parts, self.matrix.shape), upper=True)
            lower, pivots, _ = solver.factors()
            roots = np.sqrt(np.where(pivots > 0, pivots, math.nan))
            found[index], log_dets[index] = (
                _Root(solver, lower, lower.T, roots),
                np.log(roots).sum(),
            )
            weakref.finalize(found[index], self.spare.append, solver)
        return [found], log_dets

    def solve(self, factor: Factor, gradients: Tensor) -> Tensor:
        solved = torch.empty_like(gradients)
        for root, rows, out in zip(factor[0], gradients.numpy(), solved.numpy()):
            for index, row in enumerate(rows):
                step = root.solver.solve(row)[self.order]
                out[index] = (step + root.upper @ step) * root.roots
        return solved

    def solve_transposed(self, factor: Factor, z: Tensor) -> Tensor:
        solved = torch.empty_like(z)
        for root, rows, out in zip(factor[0], z.numpy(), solved.numpy()):
            for index, row in enumerate(rows):
                scaled = row * root.roots
                out[index] = root.solver.solve((scaled + root.lower @ scaled)[self.ranks])
        return solved
