"""Reading a sparse symmetric matrix off its products with a few vectors."""

from typing import NamedTuple

import torch
from torch import Tensor


class Colouring(NamedTuple):
    """Columns of one colour are probed together, as no row needs two of them.

    A hub, such as a global that touches every group, has a colour to itself. Its column is also its
    row, so the other columns may overlap there.
    """

    pattern: Tensor
    """The entries that may be other than zero."""
    is_hub: Tensor
    colours: Tensor

    @classmethod
    def of(cls, pattern: Tensor) -> Colouring:
        is_hub = _hubs(pattern)
        pattern = pattern | is_hub | is_hub[:, None]
        colours, taken = [], torch.zeros_like(pattern)
        count = 0
        for rows in pattern & (is_hub[:, None] | ~is_hub):
            colours.append(int((taken[: count + 1] & rows).any(1).byte().argmin()))
            taken[colours[-1]] |= rows
            count = max(count, colours[-1] + 1)
        return cls(pattern, is_hub, torch.tensor(colours, device=pattern.device))

    @property
    def probes(self) -> Tensor:
        return torch.nn.functional.one_hot(self.colours).T

    def matrix(self, products: Tensor) -> Tensor:
        """The matrix, from its product with each probe."""
        read = products[self.colours]
        return read.where(self.is_hub[:, None] | ~self.is_hub, read.T).where(self.pattern, 0.0)


def _hubs(pattern: Tensor) -> Tensor:
    """The fullest columns. Each costs a colour, as does each entry of the fullest row left."""
    order = pattern.sum(1).argsort(descending=True, stable=True)
    counts = pattern[order][:, order].flip(1).cumsum(1, dtype=torch.int32).flip(1)
    costs = torch.arange(len(order), device=order.device) + counts.tril().amax(0)
    return order.argsort() < costs.argmin()
