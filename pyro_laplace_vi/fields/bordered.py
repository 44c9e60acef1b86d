"""A sparse field with a few coordinates that touch most others, such as shared coefficients."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .dense import cholesky
from .field import Factor, Field, Pattern, take


class Bordered:
    """Factorises the others first, which leaves a small dense Schur complement."""

    def __init__(
        self, pattern: Pattern, is_border: NDArray[np.bool_], choose: Callable[[Pattern], Field]
    ) -> None:
        (inner, entries), (corner, corners) = pattern.within(~is_border), pattern.within(is_border)
        links, own, other = pattern.between(is_border)
        self.inner, self.width, self.size = choose(inner), corner.size, pattern.size
        self.order = torch.as_tensor(is_border.argsort(kind="stable"))
        self.ranks = self.order.argsort()
        # The border's rows of the matrix, with the columns in that order.
        rows = np.append(own, np.maximum(corner.rows, corner.cols))
        cols = np.append(other, inner.size + np.minimum(corner.rows, corner.cols))
        self.places = torch.as_tensor(rows * self.size + cols)
        self.entries, self.border = map(torch.as_tensor, (entries, np.append(links, corners)))
        self.work = self.inner.work + self.size * self.width * (3 + self.width // 32)
        self.description = f"{self.inner.description}, with {self.width:,} shared by many"

    def factorise(self, entries: Tensor) -> tuple[Factor, Tensor]:
        inner, log_det = self.inner.factorise(take(entries, self.entries))
        rows = entries.new_zeros(len(entries), self.width * self.size)
        rows = rows.index_copy_(1, self.places, take(entries, self.border))
        links, corner = rows.view(-1, self.width, self.size).tensor_split([-self.width], -1)
        links = self.inner.solve(inner, links)
        root, own_log_det = cholesky(corner - links @ links.mT)
        return [links, root, *inner], log_det + own_log_det

    def solve(self, factor: Factor, gradients: Tensor) -> Tensor:
        links, root, *inner = factor
        first, last = take(gradients, self.order).tensor_split([-self.width], -1)
        first = self.inner.solve(inner, first)
        last = torch.linalg.solve_triangular(root, (last - first @ links.mT).mT, upper=False).mT
        return torch.cat([first, last], -1)

    def solve_transposed(self, factor: Factor, z: Tensor) -> Tensor:
        (links, root, *inner), (first, last) = factor, z.tensor_split([-self.width], -1)
        last = torch.linalg.solve_triangular(root.mT, last.mT, upper=True).mT
        first = self.inner.solve_transposed(inner, first - last @ links)
        return take(torch.cat([first, last], -1), self.ranks)
