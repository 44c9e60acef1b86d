"""Common subexpression elimination: a model's loop often computes one thing at every turn."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from .graph import Graph, Node


def without_repeats(graph: Graph) -> Graph:
    twins = {node: node for node in graph.inputs}
    known: dict[Hashable, Node] = {}

    def twin(value: Any) -> Any:
        if type(value) is list:
            return list(map(twin, value))
        return twins[value] if type(value) is Node else value

    for node in graph.nodes():
        args = list(map(twin, node.args))
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.op, "tags", ())
        key = node if is_random else (node.op, node.shape, _key(args), *node.kwargs.items())
        if key not in known:
            known[key] = Node(node.op, args, node.shape, node.kwargs)
        twins[node] = known[key]
    return Graph(graph.inputs, twin(graph.outputs), twin(graph.checks))


def _key(value: Any) -> Hashable:
    """Equal only for operands that are sure to be equal at every replay."""
    if type(value) is Node:
        return value
    if isinstance(value, list | tuple):
        return tuple(map(_key, value))
    if not isinstance(value, Tensor):
        return type(value).__name__, value
    is_number = value.numel() == 1 and not value.requires_grad
    return (value.dtype, value.shape, value.item()) if is_number else id(value)
