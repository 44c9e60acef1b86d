"""A small normalising flow: a skew in each coordinate, and spreads that follow the scales.

Nothing trains it. Nested guides that were stored in formats 1 and 2 hold one, and need it to open.
"""

from typing import NamedTuple

import torch
from torch import Tensor

# The mean of sqrt(1 + z^2) for a standard normal. Subtracting it keeps the mean where it was.
OFFSET = 1.3545
# With more globals than this, no spread follows a scale.
MAX_FLOW_DIM = 256


class Flow(NamedTuple):
    """With all of `weights` zero, the identity. They act about `centre`, in units of `unit`."""

    centre: Tensor
    unit: Tensor
    is_scale: Tensor
    """The coordinates on which the spread of the others may depend."""
    weights: Tensor

    @staticmethod
    def size(is_scale: Tensor) -> int:
        return len(is_scale) + int(is_scale.sum() * (~is_scale).sum())

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The mapped rows, and the log Jacobian of each."""
        if not (self.weights.requires_grad or self.weights.any()):
            return x, x.new_zeros(len(x))
        z = (x - self.centre) / self.unit
        root, log_spreads = torch.hypot(z, torch.ones_like(z)), self._log_spreads(z)
        mapped = (z + self._skew * (root - OFFSET)) * log_spreads.exp()
        log_jacobian = (self._skew * z / root).log1p() + log_spreads
        return self.centre + self.unit * mapped, log_jacobian.sum(-1)

    def inverse(self, x: Tensor) -> Tensor:
        mapped = (x - self.centre) / self.unit
        # The scales are only skewed, so they can be recovered first.
        log_spreads = self._log_spreads(self._unskewed(mapped))
        return self.centre + self.unit * self._unskewed(mapped / log_spreads.exp())

    @property
    def _skew(self) -> Tensor:
        return self.weights[: len(self.centre)].tanh()

    def _unskewed(self, mapped: Tensor) -> Tensor:
        shifted, rest = mapped + self._skew * OFFSET, 1 - self._skew**2
        return (shifted - self._skew * (shifted**2 + rest).sqrt()) / rest

    def _log_spreads(self, z: Tensor) -> Tensor:
        pairs = self.is_scale[:, None] & ~self.is_scale
        coupling = z.new_zeros(pairs.shape).masked_scatter(pairs, self.weights[len(self.centre) :])
        # A spread levels off where a scale is large and the data take over, so this does too.
        return 3 * torch.tanh(z / 3) @ coupling
