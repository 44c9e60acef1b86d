"""Sums over rows, with their linear parts worked out once.

A log likelihood is a sum of a few elementwise terms. Those that are constant or linear in the
latents need no pass over the rows, and neither does a sum of squares of something linear.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from .distinct_rows import on_distinct_rows
from .graph import (
    ADD,
    DIV,
    DOT,
    EXPAND,
    MUL,
    MV,
    NEG,
    POW,
    RESHAPE,
    SIGNS,
    SUM,
    Node,
    elementwise_node,
    reshaped,
    shape_of,
)
from .least_squares import sum_of_squares

# A model's loop can nest sums without end, so they are opened only this far.
MAX_DEPTH = 12
# A shorter sum costs less than the further operations that opening it would start.
MIN_OPENED_SIZE = 64


def total(value: Any, weights: Tensor, depth: int = MAX_DEPTH) -> Any:
    """The sum of `value * weights`, to which the value broadcasts."""
    if type(value) is not Node:
        return (value * weights).sum()
    weights = weights.sum_to_size(value.shape) if value.shape else weights.sum()
    if depth and value.size > 1 and not value.kwargs:
        opened = _opened(value, weights, partial(total, depth=depth - 1))
        if opened is not None:
            return opened
    value, weights = on_distinct_rows(value, weights)
    first = weights.flatten()[:1].sum()
    if not weights.eq(first).all():
        return Node(DOT, (reshaped(value, [value.size]), weights.flatten()))
    summed = reshaped(value, ()) if value.size == 1 else Node(SUM, (value,))
    return summed if first == 1 else elementwise_node(MUL, summed, first)


def _opened(node: Node, weights: Tensor, total: Callable[[Any, Tensor], Any]) -> Any:
    """The same sum in terms of the node's operands, or None if that is no cheaper."""
    if not node.args:
        return None
    op, first, last, is_long = node.op, node.args[0], node.args[-1], node.size >= MIN_OPENED_SIZE
    if op in (EXPAND, NEG):
        return total(first, -weights if op is NEG else weights)
    if op is RESHAPE:
        return total(first, weights.reshape(shape_of(first)))
    if op is POW and last == 2 and is_long and (weights.min() >= 0 or weights.max() <= 0):
        squares = sum_of_squares(first, weights.abs())
        return squares if squares is None or weights.min() >= 0 else elementwise_node(NEG, squares)
    if op is MV and type(first) is not Node:
        return total(last, weights @ first)
    if op in SIGNS and len(node.args) == 2 and (is_long or len(node.parents) == 1):
        return elementwise_node(
            ADD, *(total(part, sign * weights) for part, sign in zip(node.args, SIGNS[op]))
        )
    for part, factor in [(first, last), (last, first)][: {MUL: 2, DIV: 1}.get(op, 0)]:
        if type(factor) is not Node:
            return total(part, op(weights, factor))
        if factor.size == 1:
            return elementwise_node(op, total(part, weights), reshaped(factor, ()))
    return None
