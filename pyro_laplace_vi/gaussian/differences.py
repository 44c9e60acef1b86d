"""Finite differences, for many points and many directions in one call of the function."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

# A value that changes by less than this share has only been summed in another order.
ROUNDING = 1e-12
# In sds, a step for gradients that is far above rounding, and far below any curvature.
SMALL_STEP = 1e-4


class Differences(NamedTuple):
    """A function at each point, and one step to either side of it: (point, step, *outputs)."""

    centre: Tensor
    ahead: Tensor
    behind: Tensor

    @property
    def first(self) -> Tensor:
        """The derivative along each step. It is one-sided if there are no values behind."""
        return (self.ahead - self.behind) / 2 if self.behind.numel() else self.ahead - self.centre

    @property
    def second(self) -> Tensor:
        return self.ahead - 2 * self.centre + self.behind

    @property
    def changed(self) -> Tensor:
        """Which outputs depend on each step. A finite step also finds what has no slope."""
        return ~self.ahead.double().isclose(
            self.centre.double(), rtol=ROUNDING, atol=0, equal_nan=True
        )


def differences(
    fn: Callable[[Tensor], Tensor], x: Tensor, steps: Tensor, *, central: bool = True
) -> Differences:
    """`steps` has a row for each step, and may begin with a dimension for the points."""
    steps = steps.expand(len(x), -1, -1)
    offsets = torch.cat([torch.zeros_like(x)[:, None], steps, *([-steps] if central else [])], 1)
    values = fn((x[:, None] + offsets).flatten(0, 1)).unflatten(0, offsets.shape[:2])
    return Differences(*values.tensor_split([1, 1 + steps.shape[1]], 1))
