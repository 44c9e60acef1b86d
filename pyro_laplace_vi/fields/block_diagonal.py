"""A field of independent groups that all have the same size."""

from typing import Self

import numpy as np
import scipy
import torch
from torch import Tensor

from ..gaussian.arrowhead import log_det, times
from ..gaussian.corrections import covariance_factor
from .field import Factor, Indices, Pattern, take

# A larger group is likely to have zeros of its own, as a short time series does.
MAX_WIDTH = 8


class BlockDiagonal:
    """Its factor holds each group's covariance factor, as the `Locals` of a nested posterior do.

    :param groups: The number of each coordinate's group.
    """

    def __init__(self, pattern: Pattern, groups: Indices) -> None:
        self.size, self.width = pattern.size, int((groups == groups[0]).sum())
        self.order = torch.as_tensor(groups.argsort(kind="stable"))
        self.ranks = self.order.argsort()
        first, second = self.ranks[pattern.rows], self.ranks[pattern.cols]
        pairs = (first, second), (second, first)
        self.places = [row * self.width + col % self.width for row, col in pairs]
        self.work = 4 * self.size * self.width**2
        self.description = "independent " + (
            f"groups of {self.width}" if self.width > 1 else "values"
        )

    @classmethod
    def of(cls, pattern: Pattern) -> Self | None:
        """None unless the pattern falls into small groups of one size."""
        _, groups = scipy.sparse.csgraph.connected_components(pattern.graph, directed=False)
        sizes = np.bincount(groups)
        return cls(pattern, groups) if sizes.min() == sizes.max() <= MAX_WIDTH else None

    def factorise(self, entries: Tensor) -> tuple[Factor, Tensor]:
        blocks = entries.new_zeros(len(entries), self.size * self.width)
        for places in self.places:
            blocks.scatter_(1, places.expand_as(entries), entries)
        roots = covariance_factor(blocks.view(len(entries), -1, self.width, self.width))
        return [roots], -log_det(roots).nan_to_num(torch.nan, torch.nan, torch.nan)

    def solve(self, factor: Factor, gradients: Tensor) -> Tensor:
        return self._times(factor[0].mT, take(gradients, self.order))

    def solve_transposed(self, factor: Factor, z: Tensor) -> Tensor:
        return take(self._times(factor[0], z), self.ranks)

    def _times(self, blocks: Tensor, vectors: Tensor) -> Tensor:
        return times(blocks[:, None], vectors.unflatten(-1, (-1, self.width))).flatten(-2)
