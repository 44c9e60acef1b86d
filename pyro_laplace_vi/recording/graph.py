"""A computation as a graph of tensor operations, and running it as straight-line code."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..private_api import aten

ADD, SUB, RSUB, MUL, DIV = map(
    aten, ["add.Tensor", "sub.Tensor", "rsub.Scalar", "mul.Tensor", "div.Tensor"]
)
NEG, EXP, POW, SUM, DOT, MV = map(aten, ["neg", "exp", "pow.Tensor_Scalar", "sum", "dot", "mv"])
EXPAND, RESHAPE, CAT, ALL = map(aten, ["expand", "reshape", "cat", "all"])
INDEX, INDEX_SELECT = map(aten, ["index.Tensor", "index_select"])


SIGNS = {ADD: (1, 1), SUB: (1, -1), RSUB: (-1, 1)}


class Node:
    """A value that changes between replays. Any other operand is a constant.

    :param op: None for an input.
    :param args: Nodes, constants, and lists of those.
    :param shape: That of one point's value.
    """

    __slots__ = ("args", "is_batched", "kwargs", "op", "parents", "shape")

    def __init__(
        self,
        op: Any,
        args: Sequence[Any] = (),
        shape: Sequence[int] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        self.op, self.args, self.shape, self.kwargs = op, args, tuple(shape), kwargs or {}
        self.parents = nodes_in(args)
        self.is_batched: bool = any(parent.is_batched for parent in self.parents)
        """Whether it depends on the point, and not only on params, data or random numbers."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Graph(NamedTuple):
    inputs: list[Node]
    """The point, and then any other arguments."""
    outputs: list[Any]
    checks: list[Node]
    """Operations that return nothing, and are run because they may raise, as at a branch."""

    def nodes(self) -> list[Node]:
        """The operations that are needed, each after its operands."""
        seen, ordered = set(self.inputs), []
        pending = [(node, False) for node in nodes_in(self.outputs) + self.checks]
        while pending:  # A model's loop can make a chain too long for recursion.
            node, is_ready = pending.pop()
            if is_ready:
                ordered.append(node)
            elif node not in seen:
                seen.add(node)
                pending.append((node, True))
                pending += [(parent, False) for parent in node.parents if parent not in seen]
        return ordered


def nodes_in(args: Sequence[Any]) -> list[Node]:
    found = []
    for arg in args:
        if type(arg) is Node:
            found.append(arg)
        elif type(arg) is list:
            found += [part for part in arg if type(part) is Node]
    return found


def shape_of(value: Any) -> tuple[int, ...]:
    return tuple(getattr(value, "shape", ()))


@cache
def is_elementwise(op: Any) -> bool:
    if not hasattr(op, "overloadpacket"):
        return False
    name = op.overloadpacket.__name__
    return torch.Tag.pointwise in op.tags or name in ("_to_copy", "masked_fill", "detach")


def elementwise_node(op: Any, *args: Any, **kwargs: Any) -> Any:
    """An operation that broadcasts, which is done at once if its operands are all constant."""
    if not nodes_in(args):
        return op(*args, **kwargs)
    shapes = {shape for arg in args if (shape := shape_of(arg))}
    return Node(
        op, args, np.broadcast_shapes(*shapes) if len(shapes) != 1 else shapes.pop(), kwargs
    )


def reshaped(node: Node, shape: Sequence[int]) -> Node:
    node = node.args[0] if node.op is RESHAPE else node
    return node if node.shape == tuple(shape) else Node(RESHAPE, (node, tuple(shape)), shape)


class OtherBranch(Exception):
    """At some of the points, the function would not have taken the branch that was recorded."""


def require_branch(conditions: Tensor, taken: bool) -> None:
    if not (conditions == taken).all():
        raise OtherBranch


class Tape:
    """A graph as a list of calls, which read and write numbered slots."""

    def __init__(self, graph: Graph) -> None:
        nodes = graph.nodes()
        last_use = {parent: node for node in nodes for parent in node.parents}
        last_use |= dict.fromkeys(nodes_in(graph.outputs))  # type: ignore[arg-type]
        place = {node: index for index, node in enumerate(graph.inputs)}
        self.slots: list[Any] = [None] * len(place)
        self.calls: list[tuple[Callable[..., Any], Callable[[list[Any]], Any], int]] = []
        free: list[int] = []

        def slot_of(value: Any) -> int:
            if type(value) is Node:
                return place[value]
            self.slots.append(value)
            return len(self.slots) - 1

        for node in nodes:
            fn, args = flat_call(node)
            sources = list(map(slot_of, args))
            # A value's slot is used again after its last use, which frees its memory.
            free += {place[parent] for parent in node.parents if last_use[parent] is node}
            place[node] = free.pop() if free else slot_of(None)
            one = slice(sources[0], sources[0] + 1)
            self.calls.append((fn, itemgetter(*sources if sources[1:] else [one]), place[node]))
        self.outputs = list(map(slot_of, graph.outputs))

    def __call__(self, *inputs: Any) -> list[Any]:
        slots = [*inputs, *self.slots[len(inputs) :]]
        for fn, operands, place in self.calls:
            slots[place] = fn(*operands(slots))
        return [slots[place] for place in self.outputs]


def flat_call(node: Node) -> tuple[Callable[..., Any], Sequence[Any]]:
    """The node's operation as a function of operands that are not in lists, and those operands."""
    fn, args = _fastest(node.op), node.args
    fn = partial(fn, **node.kwargs) if node.kwargs else fn
    at = next((i for i, arg in enumerate(args) if type(arg) is list and nodes_in(arg)), None)
    if at is None:
        return fn, args
    end, flat = at + len(args[at]), (*args[:at], *args[at], *args[at + 1 :])
    return lambda *parts: fn(*parts[:at], parts[at:end], *parts[end:]), flat


def _fastest(op: Any) -> Callable[..., Any]:
    """Torch's own function takes half as long to call as the dispatcher's handle on it."""
    if not hasattr(op, "overloadpacket"):
        return op
    function = vars(torch).get(op.overloadpacket.__name__)
    return function if inspect.isbuiltin(function) else op.op
