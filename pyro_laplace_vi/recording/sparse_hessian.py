"""The information of some coordinates as A' W A, with a fixed sparse pattern.

Only W changes from point to point. So the entries are one sparse matrix times the weights.
"""

from collections.abc import Sequence

import numpy as np
import scipy
import torch
from torch import Tensor

from .. import budget
from ..fields.field import Pattern, pairs_by_row
from .function import RecordedFunction
from .graph import Graph, Node, Tape
from .recorder import record
from .unfolding import NotSparse, Unfolded

# A few rows of A that are fuller than this are kept apart, as each would fill the matrix.
DENSE_ROW, MAX_DENSE_ROWS = 64, 32


class SparseHessian:
    def __init__(self, graph: Graph, coordinates: Tensor, example: Tensor) -> None:
        unfolded = Unfolded(graph, coordinates.numpy())
        self._terms = [list(term.predictors) for term in unfolded.terms]
        slopes = {n: matrix for term in unfolded.terms for n, matrix in term.predictors.items()}
        self._predict = Tape(Graph(graph.inputs, list(slopes), []))
        self._finish = Tape(Graph([*graph.inputs, *slopes], [unfolded.output], []))
        self._pairs: list[tuple[Node, Node]] = []
        self.weights = RecordedFunction(record(self._weights, example.clone(), is_final=True))

        left, right = (
            scipy.sparse.vstack([slopes[n] for n in side], "csr") for side in zip(*self._pairs)
        )
        is_square = np.repeat([a is b for a, b in self._pairs], [a.size for a, _ in self._pairs])
        self.is_square = torch.as_tensor(is_square)
        """Which weights are those of a predictor with itself."""
        is_dense = is_square & (np.diff(left.indptr) > DENSE_ROW)
        is_dense &= is_dense.sum() <= MAX_DENSE_ROWS
        self.dense_rows = torch.as_tensor(left[is_dense].toarray())
        left = scipy.sparse.csr_array(scipy.sparse.diags_array(1.0 * ~is_dense) @ left)
        self.pattern, assembly = _assembly(left, right, is_square)
        picks = scipy.sparse.eye_array(len(is_dense), format="csr")[is_dense]
        self.assembly = scipy.sparse.vstack([assembly, picks], "csc")

    def __call__(self, x: Tensor) -> Tensor:
        """For each row, the entries of the pattern and then the weights of the dense rows."""
        with torch.inference_mode():
            weights = self.weights(x)[0].T.numpy()
        return torch.as_tensor(self.assembly @ weights).T.contiguous()

    def _weights(self, x: Tensor) -> Sequence[Tensor]:
        """Minus the second derivatives by pairs of predictors. No two terms share a predictor, so
        one pass back serves the n-th predictor of all of them."""
        nodes = [node for term in self._terms for node in term]
        at = {node: part.detach().requires_grad_() for node, part in zip(nodes, self._predict(x))}
        first, weights = _slopes(self._finish(x, *at.values())[0], at, graph=True), []
        for position in range(max(map(len, self._terms), default=0)):
            terms = [term[position:] for term in self._terms if term[position:]]
            terms = [term for term in terms if term[0] in first]
            total = sum((first[term[0]].sum() for term in terms), x.new_zeros(()))
            second = _slopes(-total, {n: at[n] for term in terms for n in term}, graph=False)
            pairs = [(term[0], node) for term in terms for node in term if node in second]
            self._pairs += pairs
            weights += [second[node] for _, node in pairs]
        if not weights:
            raise NotSparse
        return [torch.cat(weights)]


def _slopes(value: Tensor, by: dict[Node, Tensor], *, graph: bool) -> dict[Node, Tensor]:
    """Those that are not zero by construction."""
    if not value.requires_grad:
        return {}
    options = {"create_graph": graph, "retain_graph": True, "allow_unused": True}
    found = torch.autograd.grad(value, list(by.values()), **options)  # type: ignore[call-overload]
    return {node: slope for node, slope in zip(by, found) if slope is not None}


def _assembly(
    left: scipy.sparse.csr_array, right: scipy.sparse.csr_array, is_square: np.ndarray
) -> tuple[Pattern, scipy.sparse.csc_array]:
    """Each weight multiplies the outer product of a row of each matrix, and its transpose."""
    if np.diff(left.indptr).astype(float) @ np.diff(right.indptr) > budget.MEMORY:
        raise NotSparse
    weights, first, second = pairs_by_row(left.indptr, right.indptr)
    # A row's product with itself is its own transpose, so its lower triangle is all of it.
    counts = ~is_square[weights] | (left.indices[first] >= right.indices[second])
    weights, first, second = weights[counts], first[counts], second[counts]
    rows, cols = left.indices[first], right.indices[second]
    values = left.data[first] * right.data[second] * (1 + ((rows == cols) & ~is_square[weights]))
    pattern, entries = Pattern.covering(left.shape[1], rows, cols)
    starts = np.searchsorted(weights, np.arange(len(is_square) + 1))
    return pattern, scipy.sparse.csc_array(
        (values, entries, starts), (len(pattern.rows), len(is_square))
    )
