"""A recorded function as a sum of terms that work entry by entry on linear predictors.

The predictors are A x + b with constant sparse A, where x is some of the point's coordinates and b
may be any function of the others. Indexing that follows a nonlinear step is moved in front of it,
as f(u)[i] = f(u[i]). So each entry of a term reads one entry of each of its predictors.
"""

# A class evaluates the annotations of its fields, which would load scipy.sparse on import.
from __future__ import annotations

import operator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import scipy
import torch
from torch import Tensor

from .. import budget
from ..private_api import aten
from .graph import (
    ADD,
    DOT,
    INDEX_SELECT,
    MUL,
    SUB,
    SUM,
    Graph,
    Node,
    elementwise_node,
    is_elementwise,
    reshaped,
)
from .linear_maps import LinearMaps, broadcast_index, name_of, operands_of, selection

# Each predictor of a term takes one more pass back through the function.
MAX_PREDICTORS = 16
# Deeper nonlinear terms come from a recurrence, in which each step depends on all earlier ones.
MAX_DEPTH = 64

_WITHOUT_SLOPE = {"lt", "le", "gt", "ge", "eq", "ne", "isnan", "isinf", "sign", "sgn", "detach"}


class NotSparse(Exception):
    """The function mixes the coordinates in a way that these rules cannot follow."""


@dataclass(eq=False)
class Term:
    predictors: dict[Node, scipy.sparse.csr_array] = field(default_factory=dict)
    """Each is a new node that only this term reads, with its derivative by the coordinates."""
    known: dict[tuple[Node, bytes], Any] = field(default_factory=dict)


class Unfolded:
    """With the terms' predictors as its inputs, `output` has the graph's second derivatives."""

    def __init__(self, graph: Graph, coordinates: np.ndarray) -> None:
        (point,), nodes = graph.inputs, graph.nodes()
        self.slopes: dict[Node, scipy.sparse.csr_array | None] = {
            point: selection(coordinates, point.size).T.tocsr()
        }
        """For each node that depends on the coordinates, its derivative if that is constant."""
        self.maps: dict[Node, list[tuple[Node, scipy.sparse.csr_array]] | None] = {}
        self.terms: list[Term] = []
        linear_maps = LinearMaps(self.slopes.__contains__)
        for node in nodes:
            if self._variables(node) and name_of(node) not in _WITHOUT_SLOPE:
                self._differentiate(node, linear_maps)

        # The outer nodes lead to the output by steps that are linear, given the other coordinates.
        outer = {graph.outputs[0]}
        for node in reversed(nodes):
            if node in outer and self._is_curved(node) and self._is_linear_step(node):
                outer.update(node.parents)
        twins: dict[Node, Node] = {}
        for node in filter(self._is_curved, filter(outer.__contains__, nodes)):
            is_step = self._is_linear_step(node)
            twins[node] = _with_operands(node, twins) if is_step else self._term(node)
        self.output: Node = twins.get(graph.outputs[0], graph.outputs[0])

    def _variables(self, node: Node) -> list[Node]:
        return [parent for parent in operands_of(node) if parent in self.slopes]

    def _is_curved(self, node: Node) -> bool:
        return node in self.slopes and self.slopes[node] is None

    def _differentiate(self, node: Node, linear_maps: LinearMaps) -> None:
        if (
            name_of(node) in ("split", "split_with_sizes", "unbind")
            and node.op is not operator.getitem
        ):
            self.slopes[node] = self.maps[node] = None  # Its items are looked at one by one.
            return
        self.maps[node] = maps = linear_maps.of(node)
        if maps is None or any(self.slopes[parent] is None for parent, _ in maps):
            self.slopes[node] = None
            return
        parts = [_product(matrix, self.slopes[parent]) for parent, matrix in maps]
        if (total := sum(parts[1:], parts[0])).nnz:
            self.slopes[node] = total

    def _is_linear_step(self, node: Node) -> bool:
        name, variables = name_of(node), self._variables(node)
        if name in ("mul", "dot", "mv", "mm", "div"):
            return len(variables) == 1 and (name != "div" or variables[0] is node.args[0])
        return self.maps[node] is not None or name in _SELECTIONS

    def _term(self, node: Node) -> Node:
        self.terms.append(term := Term())
        if node.op is DOT:
            products = elementwise_node(MUL, *node.args)
            self.slopes[products] = self.maps[products] = None
            return Node(SUM, (self._at(products, np.arange(products.size), term),))
        return reshaped(self._at(node, np.arange(node.size), term), node.shape)

    def _at(self, value: Any, index: np.ndarray, term: Term, depth: int = 0) -> Any:
        """These entries of the flattened value. Where the index is -1, any number will do."""
        if type(value) is not Node or value not in self.slopes:
            return _gathered(value, index)
        if (key := (value, index.tobytes())) not in term.known:
            if depth > MAX_DEPTH or len(term.predictors) > MAX_PREDICTORS:
                raise NotSparse
            term.known[key] = self._unfolded(value, index, term, depth + 1)
        return term.known[key]

    def _unfolded(self, node: Node, index: np.ndarray, term: Term, depth: int) -> Node:
        if (slope := self.slopes[node]) is not None:
            rows = torch.as_tensor(index.clip(0))
            predictor = Node(INDEX_SELECT, (reshaped(node, [node.size]), 0, rows), index.shape)
            term.predictors[predictor] = _product(selection(index, node.size), slope)
            return predictor
        source = node.args[0] if node.op is operator.getitem else node
        if is_elementwise(source.op) or name_of(node) == "log_sigmoid_forward":

            def at(arg: Any) -> Any:
                own = broadcast_index(arg.shape, node.shape)[index]
                return self._at(arg, np.where(index < 0, -1, own), term, depth)

            args = [at(arg) if isinstance(arg, Node | Tensor) else arg for arg in source.args]
            twin = Node(source.op, args, index.shape, source.kwargs)
            return twin if source is node else Node(node.op, (twin, node.args[1]), index.shape)
        if (maps := self.maps[node]) is None:
            raise NotSparse
        # The node gives the value. Each entry that it sums gives its share of the derivatives.
        total = _gathered(node, index)
        for parent, matrix in maps:
            for own, factors in _by_position(_product(selection(index, node.size), matrix)):
                part = self._at(parent, own, term, depth)
                if len(maps) == 1 and (factors == 1).all() and matrix.nnz == node.size:
                    return part
                change = elementwise_node(SUB, part, elementwise_node(aten("detach"), part))
                total = elementwise_node(ADD, total, elementwise_node(MUL, change, factors))
        return total


# These are linear in what they choose from, and so are the operations that give a tuple of parts.
_SELECTIONS = {"where", "masked_fill", "split", "split_with_sizes", "unbind"}


def _with_operands(node: Node, twins: dict[Node, Node]) -> Node:
    def twin(arg: Any) -> Any:
        if type(arg) is list:
            return list(map(twin, arg))
        return twins.get(arg, arg) if type(arg) is Node else arg

    return Node(node.op, list(map(twin, node.args)), node.shape, node.kwargs)


def _gathered(value: Node | Tensor, index: np.ndarray) -> Any:
    rows = torch.as_tensor(index.clip(0))
    if isinstance(value, Tensor):
        return value.reshape(()) if value.numel() == 1 else value.flatten()[rows]
    if value.size == 1:
        return reshaped(value, ())
    return Node(INDEX_SELECT, (reshaped(value, [value.size]), 0, rows), index.shape)


def _by_position(matrix: scipy.sparse.csr_array) -> list[tuple[np.ndarray, Tensor]]:
    """The column and the value of each row's first entry, then of its second, and so on."""
    counts, found = np.diff(matrix.indptr), []
    if counts.max() > MAX_PREDICTORS:
        raise NotSparse
    for position in range(counts.max()):
        exists, entries = (
            counts > position,
            (matrix.indptr[:-1] + position).clip(max=matrix.nnz - 1),
        )
        columns = np.where(exists, matrix.indices[entries], -1).astype(np.intp)
        found.append((columns, torch.as_tensor(matrix.data[entries] * exists)))
    return found


def _product(left: scipy.sparse.csr_array, right: Any) -> scipy.sparse.csr_array:
    if np.diff(right.indptr)[left.indices].sum() > budget.MEMORY:
        raise NotSparse
    return left @ right
