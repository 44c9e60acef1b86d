"""A weighted sum of squares of many rows that are linear in a few values, by one QR factorisation.

With one effect for each group, the other columns are first centred within the groups, which leaves
one row for each group and one for each column.
"""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import budget
from .graph import (
    ADD,
    CAT,
    DIV,
    DOT,
    EXPAND,
    INDEX_SELECT,
    MUL,
    MV,
    NEG,
    SIGNS,
    Node,
    elementwise_node,
    reshaped,
)


class _Term(NamedTuple):
    """One part of a linear function. Its tensors broadcast to that function's shape."""

    source: Node | None
    """None for the constant."""
    coefficients: Tensor
    """With a last dimension for the source's entries, or of size 1 if `entries` picks one."""
    entries: Tensor | None = None

    @property
    def width(self) -> int:
        return 1 if self.source is None else self.source.size


def sum_of_squares(node: Node, weights: Tensor) -> Node | None:
    """None if that would take at least half as many rows as there are."""
    terms = sorted(
        _terms(node, weights, 8), key=lambda term: (term.entries is not None, term.width)
    )
    effect = terms.pop() if terms[-1].entries is not None and terms[-1].width > 1 else None
    columns, groups = sum(term.width for term in terms), effect.width if effect else 0
    if 2 * (columns + groups) > node.size or node.size * columns > budget.MEMORY or not columns:
        return None
    root = weights.sqrt().reshape(-1, 1)
    terms.sort(key=lambda term: term.source is None)
    design = torch.cat([_columns(term, node.shape) for term in terms], 1) * root
    if not design.isfinite().all():
        return None
    parts = []
    if effect is not None:
        assert effect.source is not None and effect.entries is not None
        group = effect.entries.expand(node.shape).flatten()
        own = effect.coefficients.expand(*node.shape, 1).reshape(-1, 1) * root
        lengths = own.new_zeros(groups, 1).index_add(0, group, own.square()).sqrt()
        own = own / lengths.clamp(min=1e-300)[group]
        means = design.new_zeros(groups, columns).index_add(0, group, own * design)
        design = design - own * means[group]
        scaled = elementwise_node(MUL, reshaped(effect.source, [groups]), lengths[:, 0])
        parts.append(elementwise_node(ADD, scaled, _applied(means, terms)))
    parts.append(_applied(torch.linalg.qr(design, mode="r").R, terms))
    sums = [Node(DOT, (part, part)) if type(part) is Node else part @ part for part in parts]
    return reduce(partial(elementwise_node, ADD), sums)


def _terms(value: Any, like: Tensor, depth: int) -> list[_Term]:
    """A value as a sum of terms that are linear in earlier nodes."""
    if type(value) is not Node:
        return [
            _Term(None, torch.as_tensor(value, dtype=like.dtype, device=like.device)[..., None])
        ]

    def scaled(part: Any, factor: Any) -> list[_Term]:
        factor = torch.as_tensor(factor, dtype=like.dtype, device=like.device)[..., None]
        return [
            t._replace(coefficients=t.coefficients * factor) for t in _terms(part, like, depth - 1)
        ]

    op, args = value.op if depth and not value.kwargs and value.size > 1 else None, value.args
    if op in SIGNS and len(args) == 2:
        return scaled(args[0], SIGNS[op][0]) + scaled(args[1], SIGNS[op][1])
    if op in (EXPAND, NEG):
        return scaled(args[0], -1 if op is NEG else 1)
    if op in (MUL, DIV) and type(args[1]) is not Node:
        return scaled(args[0], op(like.new_ones(()), args[1]))
    if op is MUL and type(args[0]) is not Node:
        return scaled(args[1], args[0])
    if op is MV and type(args[0]) is not Node:
        return [_Term(args[1], args[0])]
    is_gather = op is INDEX_SELECT and type(args[2]) is not Node
    source = args[0] if is_gather else value
    index = torch.arange(source.size, device=like.device).view(source.shape)
    return [_Term(source, like.new_ones(1), index.index_select(*args[1:]) if is_gather else index)]


def _columns(term: _Term, shape: Sequence[int]) -> Tensor:
    coefficients = term.coefficients
    if term.entries is not None:
        coefficients = coefficients * torch.nn.functional.one_hot(term.entries, term.width)
    return coefficients.expand(*shape, -1).reshape(-1, term.width)


def _applied(matrix: Tensor, terms: list[_Term]) -> Any:
    """The matrix times the terms' sources, which come before the constants."""
    sources = [reshaped(term.source, [term.width]) for term in terms if term.source is not None]
    width = sum(source.size for source in sources)
    if not sources:
        return matrix.sum(1)
    joined = Node(CAT, (sources,), [width]) if sources[1:] else sources[0]
    product = Node(MV, (matrix[:, :width].contiguous(), joined), [len(matrix)])
    return elementwise_node(ADD, product, matrix[:, width:].sum(1))
