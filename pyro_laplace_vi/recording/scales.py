"""Which sites of a model scale which, from the products in its graph."""

import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from .graph import DIV, MUL, MV, Graph, Node

Sites = frozenset[int]


class Product(NamedTuple):
    scales: Sites
    """The side whose coordinates are each multiplied by more others, all over the graph."""
    scaled: Sites
    """The sites on the other side whose entries reach it one by one.

    A site does not if a matrix of data mixes it, or if it is a number that is added to all rows.
    """


def find_products(graph: Graph, sizes: Sequence[int]) -> list[Product]:
    """Sites go by their numbers, in the order in which the point is split into them."""
    every: dict[Node, Sites] = defaultdict(frozenset)
    direct: dict[Node, Sites] = defaultdict(frozenset)
    pairs, partners = [], defaultdict[int, set[int]](set)
    for node in graph.nodes():
        if node.op is operator.getitem and graph.inputs[0] in node.parents[0].parents:
            every[node] = direct[node] = frozenset([node.args[1]])
            continue
        every[node] = frozenset().union(*(every[parent] for parent in node.parents))
        kept = (p for p in node.parents if node.op is not MV and not p.size == 1 < node.size)
        direct[node] = frozenset().union(*(direct[parent] for parent in kept))
        if node.op in (MUL, DIV) and len(node.parents) == 2:
            left, right = (every[parent] for parent in node.parents)
            if left and right and left != right:
                pairs.append(node.parents)
                for own, other in ((left, right), (right, left)):
                    for site in own:
                        partners[site] |= other
    reach = {
        site: sum(sizes[other] for other in others - {site}) / sizes[site]
        for site, others in partners.items()
    }
    products = []
    for pair in pairs:  # In a tie, a divisor is the scale.
        scaled, scale = sorted(pair, key=lambda node: min(reach[site] for site in every[node]))
        products.append(Product(every[scale], direct[scaled] - every[scale]))
    return products
