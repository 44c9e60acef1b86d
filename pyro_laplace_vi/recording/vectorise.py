"""From the graph of one point to that of many.

The points lie along a new last dimension. Broadcasting then still lines up, and most operations
need no change beyond counting their dimensions from the left.
"""

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..private_api import schema_of, vmap_last
from .graph import (
    ALL,
    DOT,
    EXPAND,
    MV,
    RESHAPE,
    SUM,
    Graph,
    Node,
    flat_call,
    is_elementwise,
    require_branch,
    shape_of,
)

# These work along the dimensions that they are given, and leave any others alone.
_ALONG_DIMS = {
    *("sum.dim_IntList", "mean.dim", "amax.default", "logsumexp.default", "all.dim", "any.dim"),
    *("select.int", "slice.Tensor", "split.Tensor", "split_with_sizes.default", "unbind.int"),
    *("index_select.default", "cumsum.default", "flip.default"),
}
# These work entry by entry, but do not broadcast.
_SAME_SHAPE = {"log_sigmoid_forward", "log_sigmoid_backward", "softplus_backward"}


def vectorise(graph: Graph) -> Graph:
    """Its first input is the number of points, and its second the points as columns."""
    count = Node(None)
    twins = {node: Node(None, shape=node.shape) for node in graph.inputs}
    rules = _Rules(twins, count)
    for node in graph.nodes():
        twins[node] = rules.batched(node) if node.is_batched else rules.same(node, node.args)
    outputs = [rules.full(output) for output in graph.outputs]
    inputs = [count, *(twins[node] for node in graph.inputs)]
    return Graph(inputs, outputs, [twins[node] for node in graph.checks])


class _Rules:
    def __init__(self, twins: dict[Node, Node], count: Node) -> None:
        self.twins, self.count = twins, count

    def twin(self, value: Any) -> Any:
        if type(value) is list:
            return [self.twin(part) for part in value]
        return self.twins[value] if type(value) is Node else value

    def same(self, node: Node, args: Sequence[Any]) -> Node:
        return Node(node.op, [self.twin(arg) for arg in args], kwargs=node.kwargs)

    def aligned(self, value: Any) -> Any:
        """An operand that broadcasts against batched ones."""
        if _is_batched(value) or not shape_of(value):
            return self.twin(value)
        return (
            Node(torch.unsqueeze, (self.twins[value], -1))
            if type(value) is Node
            else value[..., None]
        )

    def full(self, value: Any) -> Any:
        """An operand with an entry for each point, even if they are all the same."""
        if _is_batched(value):
            return self.twins[value]
        return Node(Tensor.expand, (self.aligned(value), *shape_of(value), self.count))

    def batched(self, node: Node) -> Node:
        op, args, first = node.op, node.args, node.args[0]
        if op in (operator.getitem, require_branch):
            return self.same(node, args)
        if is_elementwise(op):
            return Node(op, [self.aligned(arg) for arg in args], kwargs=node.kwargs)
        if op.overloadpacket.__name__ in _SAME_SHAPE:
            return Node(op, [self.full(a) if isinstance(a, Node | Tensor) else a for a in args])
        if op in (RESHAPE, EXPAND):
            method = Tensor.reshape if op is RESHAPE else Tensor.expand
            return Node(method, (self.twins[first], *node.shape, self.count))
        if op in (SUM, ALL):
            dims = tuple(range(len(first.shape)))
            reduction = torch.sum if op is SUM else torch.all
            return (
                Node(reduction, (self.twins[first], dims), (), node.kwargs)
                if dims
                else self.twins[first]
            )
        if op is DOT:
            left, right = sorted(args, key=_is_batched)
            if _is_batched(left):
                return Node(torch.sum, (Node(torch.mul, self.twin(list(args))), 0))
            return Node(torch.matmul, (self.twin(left), self.twins[right]))
        if op is MV and not _is_batched(first):
            return Node(_product, self.twin(list(args)))
        return self._along_dims(node) or self._mapped(node)

    def _along_dims(self, node: Node) -> Node | None:
        op, args, name = node.op, node.args, node.op.__name__
        if name in ("cat.default", "stack.default"):
            # Torch lets an empty vector be joined to a tensor of any shape.
            parts = [self.full(part) for part in args[0] if shape_of(part) != (0,)]
            return Node(op, (parts, (args[1] if args[1:] else 0) % len(node.shape)))
        if name in ("select_backward.default", "slice_backward.default"):
            sizes = [*node.shape, self.count]
            return Node(op, (self.twins[args[0]], sizes, args[2] % len(node.shape), *args[3:]))
        if name == "index_add.default" and node.shape and not _is_batched(args[2]):
            dim, index = args[1] % len(node.shape), self.twin(args[2])
            return Node(op, (self.full(args[0]), dim, index, self.full(args[3])), (), node.kwargs)
        if name not in _ALONG_DIMS or any(map(_is_batched, args[1:])) or not args[0].shape:
            return None
        position = next(
            i for i, arg in enumerate(schema_of(op).arguments) if arg.name in ("dim", "dims")
        )
        if position >= len(args):
            return self.same(node, args)
        rank, dims = len(args[0].shape), args[position]
        dims = dims % rank if isinstance(dims, int) else [d % rank for d in dims or range(rank)]
        return self.same(node, [*args[:position], dims, *args[position + 1 :]])

    def _mapped(self, node: Node) -> Node:
        """Any other operation follows vmap's rule for it."""
        fn, args = flat_call(node)
        return Node(partial(vmap_last, fn, list(map(_is_batched, args))), self.twin(list(args)))


def _is_batched(value: Any) -> bool:
    return type(value) is Node and value.is_batched


def _product(matrix: Tensor, columns: Tensor) -> Tensor:
    """A few long columns are stored one by one, so that later operations run along their rows."""
    is_long = max(matrix.shape) > 64 * columns.shape[1]
    return (columns.T @ matrix.T).T if is_long else matrix @ columns
