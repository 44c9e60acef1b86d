"""A smooth monotone bend of each coordinate, which gives a Gaussian's marginals some skew."""

from typing import NamedTuple

import torch
from torch import Tensor

# The mean of sqrt(1 + z^2) for a standard normal. Subtracting it keeps the mean where it was.
OFFSET = 1.3545


class Skew(NamedTuple):
    """Far from `centre`, in units of `scale`, the slope is 1 - amount below and 1 + amount above."""

    centre: Tensor
    scale: Tensor
    amount: Tensor

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The bent rows, and the log Jacobian of each."""
        z = (x - self.centre) / self.scale
        root = torch.hypot(z, torch.ones_like(z))
        bent = x + self.scale * self.amount * (root - OFFSET)
        return bent, (self.amount * z / root).log1p().sum(-1)

    def inverse(self, bent: Tensor) -> Tensor:
        shifted, rest = (bent - self.centre) / self.scale + self.amount * OFFSET, 1 - self.amount**2
        z = (shifted - self.amount * (shifted**2 + rest).sqrt()) / rest
        return self.centre + self.scale * z
