"""Derivatives by autograd."""

from collections.abc import Sequence

import torch
from torch import Tensor


def slope(value: Tensor, x: Tensor, *, graph: bool) -> Tensor:
    """The gradient of a scalar by `x`, which is zero if it does not depend on it."""
    if not value.requires_grad:
        return torch.zeros_like(x)
    options = {"create_graph": graph, "retain_graph": True, "materialize_grads": True}
    return torch.autograd.grad(value, x, **options)[0]  # type: ignore[call-overload]


def block_derivatives(value: Tensor, x: Tensor, index: Tensor, *, graph: bool) -> Sequence[Tensor]:
    """The gradient (J, k) and the information (J, k, k) of blocks that do not interact.

    :param index: The coordinates of `x`, with a row for each block.
    """

    def by_block(flat: Tensor) -> Tensor:
        return flat.index_select(-1, index.flatten()).unflatten(-1, index.shape)

    gradient = by_block(slope(value, x, graph=True))
    rows = [by_block(slope(-part.sum(), x, graph=graph)) for part in gradient.unbind(-1)]
    return gradient, torch.stack(rows, -2)
