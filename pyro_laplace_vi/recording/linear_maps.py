"""The sparse matrix of an operation that is linear in some of its operands."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy
import torch

from .graph import DIV, DOT, MUL, MV, NEG, SIGNS, Node, shape_of

# Each entry of their result is an entry of their first operand.
_REARRANGEMENTS = {
    *("reshape", "expand", "select", "slice", "index_select", "index", "gather", "diagonal"),
    *("permute", "t", "transpose", "flip", "roll", "repeat", "cat", "stack"),
    *("split", "split_with_sizes", "unbind"),
}


def name_of(node: Node) -> str:
    """An item of a tuple goes by the operation that made the tuple."""
    node = node.args[0] if node.op is operator.getitem else node
    return getattr(node.op, "overloadpacket", node.op).__name__


def operands_of(node: Node) -> list[Node]:
    return node.parents[0].parents if node.op is operator.getitem else node.parents


class LinearMaps:
    """:param varies: Says which nodes are the variables. All others count as constants."""

    def __init__(self, varies: Callable[[Node], bool]) -> None:
        self.varies = varies
        self._tuples: dict[Node, Any] = {}

    def of(self, node: Node) -> list[tuple[Node, scipy.sparse.csr_array]] | None:
        """Each variable operand, and the derivative by it. None unless those are constant."""
        op, args, name = node.op, node.args, name_of(node)
        own = [(i, arg) for i, arg in enumerate(args) if type(arg) is Node and self.varies(arg)]
        if name in _REARRANGEMENTS or name == "index_copy":
            return self._rearrangement(node)
        if node.kwargs.keys() - {"alpha"}:
            return None
        if op is NEG or (op in SIGNS and len(args) == 2):
            signs = np.array(SIGNS.get(op, (-1, 0))) * (1, node.kwargs.get("alpha", 1))
            return [(arg, _broadcast(arg, node, signs[i])) for i, arg in own]
        if name in ("sum", "mean"):
            return [(args[0], _reduction(node, name == "mean"))]
        if len(node.parents) > 1:
            return None
        ((position, variable),) = own
        if op is MUL or (op is DIV and position == 0):
            factor = np.asarray(args[1 - position])
            return [(variable, _broadcast(variable, node, factor if op is MUL else 1 / factor))]
        if op is DOT or (op is MV and position == 1):
            return [(variable, scipy.sparse.csr_array(np.atleast_2d(args[1 - position])))]
        if name == "mm":
            constant, size = (
                scipy.sparse.csr_array(args[1 - position].numpy()),
                variable.shape[position],
            )
            eye = scipy.sparse.eye_array(size)
            product = (
                scipy.sparse.kron(constant, eye) if position else scipy.sparse.kron(eye, constant.T)
            )
            return [(variable, scipy.sparse.csr_array(product))]
        return None

    def _rearrangement(self, node: Node) -> list[tuple[Node, scipy.sparse.csr_array]] | None:
        """Run the operation on the entries' numbers, which count from 1 across its variables."""
        source = node.args[0] if node.op is operator.getitem else node
        data = [0, 3] if name_of(node) == "index_copy" else [0]
        if any(_has_nodes(arg) for i, arg in enumerate(source.args) if i not in data):
            return None
        variables = [part for part in dict.fromkeys(source.parents) if self.varies(part)]
        starts = dict(zip(variables, np.cumsum([1, *(part.size for part in variables)]).tolist()))

        def numbers(arg: Any) -> Any:
            if type(arg) is list:
                return list(map(numbers, arg))
            if type(arg) is Node and arg in starts:
                return torch.arange(starts[arg], starts[arg] + arg.size).view(arg.shape)
            return torch.zeros(shape_of(arg), dtype=torch.long)

        if (result := self._tuples.get(source)) is None:
            args = [numbers(arg) if i in data else arg for i, arg in enumerate(source.args)]
            result = source.op(*args, **source.kwargs)
        if source is not node:
            self._tuples[source], result = result, result[node.args[1]]
        picked = result.flatten().numpy()
        return [(part, selection(picked - start, part.size)) for part, start in starts.items()]


def selection(index: np.ndarray, size: int, factors: Any = 1.0) -> scipy.sparse.csr_array:
    """The matrix that picks these entries of a vector. An index outside it picks zero."""
    is_inside = (index >= 0) & (index < size)
    data = np.broadcast_to(factors, index.shape)[is_inside].astype(float)
    return scipy.sparse.csr_array(
        (data, index[is_inside], np.append(0, is_inside.cumsum())), (len(index), size)
    )


def broadcast_index(shape: Sequence[int], result: Sequence[int]) -> np.ndarray:
    """For each entry of the result, the flat index that it is broadcast from."""
    return np.broadcast_to(np.arange(np.prod(shape, dtype=int)).reshape(shape), result).ravel()


def _broadcast(operand: Node, node: Node, factors: Any) -> scipy.sparse.csr_array:
    index = broadcast_index(operand.shape, node.shape)
    return selection(index, operand.size, np.broadcast_to(factors, node.shape).ravel())


def _reduction(node: Node, is_mean: bool) -> scipy.sparse.csr_array:
    shape = node.args[0].shape
    dims = (
        {dim % len(shape) for dim in node.args[1]}
        if shape and node.args[1:] and node.args[1]
        else None
    )
    kept = [1 if dims is None or axis in dims else size for axis, size in enumerate(shape)]
    factor = node.size / node.args[0].size if is_mean else 1.0
    return scipy.sparse.csr_array(selection(broadcast_index(kept, shape), node.size, factor).T)


def _has_nodes(arg: Any) -> bool:
    return type(arg) is Node or (type(arg) is list and any(map(_has_nodes, arg)))
