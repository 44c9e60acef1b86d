"""Proving that a recorded function is concave, by the rules of disciplined convex programming."""

import operator
from typing import cast

import torch

from ..private_api import aten
from .graph import (
    CAT,
    DIV,
    DOT,
    EXP,
    EXPAND,
    INDEX_SELECT,
    MUL,
    MV,
    NEG,
    POW,
    RESHAPE,
    SIGNS,
    SUM,
    Graph,
    Node,
)

AFFINE, CONVEX, CONCAVE = 0, 1, -1
# Each entry of their result is a sum of entries of their operands.
_REARRANGEMENTS = {
    *(RESHAPE, EXPAND, CAT, SUM, operator.getitem),
    *map(aten, ["split_with_sizes", "select.int", "slice.Tensor", "stack", "sum.dim_IntList"]),
}
# These are convex in each entry.
_ELEMENTWISE = {EXP, aten("softplus")}


def curvatures(graph: Graph) -> dict[Node, int | None]:
    """Whether each node is affine, convex or concave in the point, or None if no rule says."""
    signs: dict[Node, int | None] = dict.fromkeys(graph.inputs[1:]) | {graph.inputs[0]: AFFINE}
    for node in graph.nodes():
        signs[node] = _curvature(node, [signs[parent] for parent in node.parents])
    return signs


def is_concave(graph: Graph) -> bool:
    """Whether the first output is provably concave. It is then smooth too, and has one mode."""
    return not graph.checks and curvatures(graph).get(graph.outputs[0]) == CONCAVE


def _curvature(node: Node, operands: list[int | None]) -> int | None:
    """None if the rules cannot tell."""
    op, args = node.op, node.args
    if None in operands or node.kwargs or not node.is_batched:
        return None
    if op in _REARRANGEMENTS or (op is INDEX_SELECT and len(operands) == 1):
        return _of_sum(operands)
    if op is NEG or (op in SIGNS and len(args) == 2):
        factors = [sign for sign, arg in zip(SIGNS.get(op, [-1]), args) if type(arg) is Node]
        return _of_sum(list(map(operator.mul, factors, operands)))
    if op in _ELEMENTWISE and operands == [AFFINE] and (not args[1:] or args[1] > 0):
        return CONVEX
    is_square = (op is POW and args[1] == 2) or (op is DOT and args[0] is args[1])
    if is_square and set(operands) == {AFFINE}:
        return CONVEX
    if len(operands) == 1 and (op in (MUL, DOT, MV) or (op is DIV and type(args[0]) is Node)):
        if operands == [AFFINE]:
            return AFFINE
        factor = torch.as_tensor(args[type(args[0]) is Node])
        sign = 1 if factor.min() >= 0 else -1 if factor.max() <= 0 else None
        return sign and sign * cast(int, operands[0])
    return None


def _of_sum(terms: list[int | None]) -> int | None:
    curved = set(terms) - {AFFINE}
    return None if len(curved) > 1 else next(iter(curved), AFFINE)
