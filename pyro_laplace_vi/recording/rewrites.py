"""Cheaper forms of single operations, chosen as each one is recorded."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..private_api import aten
from .graph import (
    ADD,
    ALL,
    DIV,
    EXP,
    EXPAND,
    INDEX,
    INDEX_SELECT,
    MUL,
    POW,
    SUB,
    SUM,
    Node,
    elementwise_node,
    is_elementwise,
    reshaped,
    shape_of,
)
from .sums import total

_RESHAPES = {"view", "_unsafe_view", "squeeze", "unsqueeze", "alias", "clone"}
_NEUTRAL = {ADD: 0, SUB: 0, MUL: 1, DIV: 1, POW: 1, aten("mul.Scalar"): 1, aten("div.Scalar"): 1}


def simplified(
    op: Any,
    operands: list[Any],
    kwargs: dict[str, Any],
    args: Sequence[Any],
    result: Tensor,
    is_final: bool,
) -> Any:
    """A node or a constant with the value of `result`. `args` are the operands' own values."""
    name, first = op.overloadpacket.__name__, operands[0]
    if name in _RESHAPES or (name == "detach" and is_final):
        return reshaped(first, result.shape)
    if name == "zero" or (name in ("copy", "fill") and type(operands[1]) is not Node):
        return result.detach().clone()
    if name in ("copy", "fill"):
        source = operands[1]
        if args[1].dtype != result.dtype:
            source = elementwise_node(aten("_to_copy"), source, dtype=result.dtype)
        return _expanded(source, result.shape)
    if name == "select" and _unexpanded(first).size == 1:
        return _expanded(reshaped(_unexpanded(first), ()), result.shape)
    if op is EXPAND:
        return _expanded(_unexpanded(first), result.shape)
    if op is SUM and result.dtype == args[0].dtype == torch.float64:
        return total(first, result.new_ones(()).expand(first.shape))
    if op is ALL or op is aten("_is_all_true"):
        return Node(ALL, (_unexpanded(first),))
    if op is INDEX and len(operands[1]) == 1 and _is_vector_of_indices(args[1][0]):
        # Its gradient is `index_add`, which is several times faster than that of indexing.
        rows = elementwise_node(aten("remainder.Scalar"), operands[1][0], len(args[0]))
        return Node(INDEX_SELECT, (first, 0, rows), result.shape)
    if name == "unfold":  # Its gradient has no rule for a batch.
        index = op(torch.arange(first.size, device=result.device).view(first.shape), *args[1:])
        flat = Node(
            INDEX_SELECT, (reshaped(first, [first.size]), 0, index.flatten()), [index.numel()]
        )
        return reshaped(flat, result.shape)
    if is_elementwise(op):
        value = _elementwise(op, [_unexpanded(part) for part in operands], kwargs, args, result)
        return _expanded(value, result.shape)
    return Node(op, operands, result.shape, kwargs)


def _elementwise(
    op: Any, operands: list[Any], kwargs: dict[str, Any], args: Sequence[Any], result: Tensor
) -> Any:
    first, last = operands[0], operands[-1]
    if (
        op in (ADD, SUB, MUL, DIV)
        and result.dtype == torch.float64
        and isinstance(last, int | float)
    ):
        operands = [first, last := result.new_tensor(last)]  # Torch would wrap it at every call.
    if op in _NEUTRAL and len(operands) == 2 and not kwargs:
        if _is(last, _NEUTRAL[op]) and args[0].dtype == result.dtype:
            return first
        if op in (ADD, MUL) and _is(first, _NEUTRAL[op]) and args[1].dtype == result.dtype:
            return last
    if op is aten("where.self") and _is(first, 1) and args[1].dtype == result.dtype:
        return operands[1]
    # Distributions take the log of a rate or a scale, and test its sign, just after an exp.
    if op is aten("log") and first.op is EXP:
        return first.args[0]
    if op is aten("xlogy.Tensor") and type(last) is Node and last.op is EXP:
        return elementwise_node(MUL, first, last.args[0])
    if op is aten("ge.Scalar") and first.op is EXP and last == 0:
        return result.new_ones(())
    return elementwise_node(op, *operands, **kwargs)


def _is(value: Any, number: int) -> bool:
    return type(value) is not Node and math.prod(shape_of(value)) == 1 and float(value) == number


def _is_vector_of_indices(index: Tensor) -> bool:
    return index.dim() == 1 and index.dtype == torch.long


def _unexpanded(value: Any) -> Any:
    """The value without the copies that broadcasting has made, so that each is worked on once."""
    if type(value) is Node:
        return value.args[0] if value.op is EXPAND else value
    if isinstance(value, Tensor) and not all(value.stride()):
        return value[tuple(slice(None if stride else 1) for stride in value.stride())]
    return value


def _expanded(value: Any, shape: Sequence[int]) -> Any:
    if type(value) is not Node:
        return value.expand(shape)
    if value.size == math.prod(shape):
        return reshaped(value, shape)
    return Node(EXPAND, (value, tuple(shape)), shape)
