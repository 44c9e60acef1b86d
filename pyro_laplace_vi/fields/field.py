"""What every kind of field gives, and the pattern that it is built from."""

from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
import scipy
from numpy.typing import NDArray
from torch import Tensor

Indices = NDArray[np.intp]
Factor = list[Any]
"""Arrays with a row for each matrix of a batch. Only the field that made them can read them."""


class Field(Protocol):
    """Factorises precisions that share a pattern, each as R R'.

    Vectors are laid out as (matrix, vector, coordinate). Whitened ones have the field's order.
    """

    @property
    def description(self) -> str:
        """The structure in plain words."""

    @property
    def work(self) -> int:
        """The cost of one factorisation, in the units of `budget`."""

    def factorise(self, entries: Tensor) -> tuple[Factor, Tensor]:
        """From a row of entries for each matrix, R and log det R.

        The latter is NaN where the matrix is not positive definite.
        """

    def solve(self, factor: Factor, gradients: Tensor) -> Tensor:
        """R^-1 times each vector, which whitens a gradient."""

    def solve_transposed(self, factor: Factor, z: Tensor) -> Tensor:
        """R'^-1 times each vector, which turns standard normal vectors into draws."""


class _Entries(NamedTuple):
    size: int
    rows: Indices
    cols: Indices


class Pattern(_Entries):
    """Where a symmetric matrix has entries. Each pair stands once, and the diagonal is whole."""

    @classmethod
    def covering(cls, size: int, rows: Indices, cols: Indices) -> tuple[Pattern, Indices]:
        """The pattern that holds these pairs, which may repeat, and the entry that each one is."""
        keys = np.maximum(rows, cols).astype(np.intp) * size + np.minimum(rows, cols)
        keys = np.concatenate([np.arange(size) * (size + 1), keys])
        if size**2 < 8 * len(keys):  # Marking a table is then far quicker than sorting.
            is_used = np.bincount(keys, minlength=size**2) > 0
            distinct, places = np.flatnonzero(is_used), (is_used.cumsum() - 1)[keys]
        else:
            distinct, places = np.unique(keys, return_inverse=True)
        return cls(size, *np.divmod(distinct, size)), places[size:]

    @cached_property
    def diagonal(self) -> Indices:
        """The entry of each coordinate with itself."""
        entries = np.flatnonzero(self.rows == self.cols)
        return entries[self.rows[entries].argsort()]

    @cached_property
    def incidence(self) -> scipy.sparse.csr_array:
        """For each coordinate, a one at each entry of its row of the matrix."""
        every, off = np.arange(len(self.rows)), np.flatnonzero(self.rows != self.cols)
        places = np.concatenate([self.rows, self.cols[off]]), np.concatenate([every, off])
        return scipy.sparse.csr_array((np.ones(len(places[0])), places), (self.size, len(every)))

    @property
    def graph(self) -> scipy.sparse.csr_matrix:
        """An edge for each entry, in one direction only."""
        places = self.rows, self.cols
        return scipy.sparse.csr_matrix((np.ones(len(self.rows)), places), (self.size, self.size))

    @property
    def density(self) -> float:
        return (2 * len(self.rows) - self.size) / max(self.size, 1) ** 2

    def within(self, is_kept: NDArray[np.bool_]) -> tuple[Pattern, Indices]:
        """The pattern of some coordinates, and which of the entries are its own."""
        entries, ranks = (
            np.flatnonzero(is_kept[self.rows] & is_kept[self.cols]),
            is_kept.cumsum() - 1,
        )
        rows, cols = ranks[self.rows[entries]], ranks[self.cols[entries]]
        return Pattern(int(is_kept.sum()), rows, cols), entries

    def between(self, is_first: NDArray[np.bool_]) -> tuple[Indices, Indices, Indices]:
        """The entries that join two sets of coordinates, and the rank of each end in its set."""
        entries = np.flatnonzero(is_first[self.rows] != is_first[self.cols])
        rows, cols = self.rows[entries], self.cols[entries]
        first, second = np.where(is_first[rows], [rows, cols], [cols, rows])
        return entries, (is_first.cumsum() - 1)[first], ((~is_first).cumsum() - 1)[second]


def take(vectors: Tensor, index: Tensor) -> Tensor:
    """The same as `vectors[..., index]`, in a fifth of the time."""
    return vectors.gather(-1, index.expand(*vectors.shape[:-1], -1))


def pairs_by_row(left: Indices, right: Indices) -> tuple[Indices, Indices, Indices]:
    """For two CSR matrices' `indptr`, each row with every pair of one entry from each matrix."""
    widths = np.diff(right)
    counts = np.diff(left).astype(np.intp) * widths
    rows = np.repeat(np.arange(len(counts)), counts)
    ranks = np.arange(len(rows)) - (counts.cumsum() - counts)[rows]
    first, second = np.divmod(ranks, widths[rows])
    return rows, left[rows] + first, right[rows] + second
