"""A sum over rows of which many are alike, as with categorical predictors, over distinct ones."""

from typing import Any

import torch
from torch import Tensor

from .graph import EXPAND, INDEX_SELECT, MV, Node, is_elementwise, shape_of

# A shorter sum costs little more than starting its operations.
MIN_ROWS = 1024
MAX_NODES = 64


def on_distinct_rows(value: Node, weights: Tensor) -> tuple[Node, Tensor]:
    """A value and weights with the same weighted sum, and at most half as many rows if possible."""
    if len(value.shape) != 1 or value.size < MIN_ROWS or not (data := _data_by_row(value)):
        return value, weights
    # Continuous predictors show themselves in the first few rows, which spares sorting them all.
    if len(_keys([part[:MIN_ROWS] for part in data]).unique()) == MIN_ROWS:
        return value, weights
    distinct, groups = _keys(data).unique(return_inverse=True)
    every = torch.arange(value.size, device=groups.device)
    rows = groups.new_zeros(len(distinct)).scatter_reduce(0, groups, every, "amax")
    if 2 * len(rows) > value.size or not all(part[rows[groups]].equal(part) for part in data):
        return value, weights
    return _at_rows(value, rows, {}), weights.new_zeros(len(rows)).index_add(0, groups, weights)


def _row_data(node: Node) -> int | None:
    """Which operand has a constant row for each of the node's, if it is a gather or a product."""
    place = {INDEX_SELECT: 2, MV: 0}.get(node.op)
    return None if place is None or type(node.args[place]) is Node else place


def _data_by_row(value: Node) -> list[Tensor] | None:
    """All the constants that tell one row from another. None if anything else does."""
    data, seen, pending = [], set[Node](), list[Any]([value])
    while pending:
        if shape_of(part := pending.pop()) != value.shape or (type(part) is Node and part in seen):
            continue
        if type(part) is not Node:
            data.append(part)
            continue
        seen.add(part)
        if (place := _row_data(part)) is not None:
            data.append(part.args[place])
        elif len(seen) < MAX_NODES and (part.op is EXPAND or is_elementwise(part.op)):
            pending += part.args
        else:
            return None
    return data


def _keys(data: list[Tensor]) -> Tensor:
    """A number for each row, which rows that differ are all but sure not to share."""
    columns = torch.cat([part.reshape(len(part), -1).double() for part in data], 1)
    factors = torch.arange(2, columns.shape[1] + 2).to(columns).sin()
    return (columns * factors).sum(1)


def _at_rows(value: Any, rows: Tensor, known: dict[Node, Node]) -> Any:
    if shape_of(value) in ((), (1,)):
        return value
    if type(value) is not Node:
        return value[rows]
    if value not in known:
        args = list(value.args)
        if (place := _row_data(value)) is not None:
            args[place] = args[place][rows]
        elif value.op is EXPAND:
            args[1] = (len(rows),)
        else:
            args = [_at_rows(arg, rows, known) for arg in args]
        known[value] = Node(value.op, args, [len(rows)], value.kwargs)
    return known[value]
