"""Crossed or nested effects, of which the largest level is independent given the others."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .field import Factor, Field, Pattern, pairs_by_row, take


class Crossed:
    """Eliminates that level, and leaves its Schur complement to another field.

    :param is_level: Flags coordinates of which no two touch.
    """

    def __init__(
        self, pattern: Pattern, is_level: NDArray[np.bool_], choose: Callable[[Pattern], Field]
    ) -> None:
        links, own, other = pattern.between(is_level)
        by_level = own.argsort(kind="stable")
        links, own, other = links[by_level], own[by_level], other[by_level]
        starts = np.searchsorted(own, np.arange(is_level.sum() + 1))
        _, left, right = pairs_by_row(starts, starts)
        left, right = left[left <= right], right[left <= right]
        rest, entries = pattern.within(~is_level)
        rows, cols = np.append(rest.rows, other[left]), np.append(rest.cols, other[right])
        filled, places = Pattern.covering(rest.size, rows, cols)

        self.rest, self.num_filled = choose(filled), len(filled.rows)
        self.level, self.others = (
            torch.as_tensor(np.flatnonzero(f)) for f in (is_level, ~is_level)
        )
        self.ranks = torch.cat([self.level, self.others]).argsort()
        self.diagonal, self.entries = map(torch.as_tensor, (pattern.diagonal[is_level], entries))
        self.links, self.own, self.other = map(torch.as_tensor, (links, own, other))
        self.left, self.right, self.places = map(torch.as_tensor, (left, right, places))
        self.work = self.rest.work + len(places) + 4 * len(links)
        self.description = f"{len(self.level):,} independent values tied to {self.rest.description}"

    def factorise(self, entries: Tensor) -> tuple[Factor, Tensor]:
        roots = take(entries, self.diagonal).sqrt()
        links = take(entries, self.links) / take(roots, self.own)
        filled = entries.new_zeros(len(entries), self.num_filled)
        own_places, fill_places = self.places.tensor_split([len(self.entries)])
        filled[:, own_places] = take(entries, self.entries)
        for row, link in zip(filled, links):  # The pairs may be too many to hold for a whole batch.
            row.index_add_(
                0, fill_places, take(link, self.left).mul_(take(link, self.right)), alpha=-1
            )
        rest, log_det = self.rest.factorise(filled)
        return [roots[:, None], links[:, None], *rest], log_det + roots.log().sum(1)

    def solve(self, factor: Factor, gradients: Tensor) -> Tensor:
        roots, links, *rest = factor
        first = take(gradients, self.level) / roots
        passed = links * take(first, self.own)
        left = take(gradients, self.others).index_add_(-1, self.other, passed, alpha=-1)
        return torch.cat([first, self.rest.solve(rest, left)], -1)

    def solve_transposed(self, factor: Factor, z: Tensor) -> Tensor:
        (roots, links, *rest), (first, last) = factor, z.tensor_split([len(self.level)], -1)
        last = self.rest.solve_transposed(rest, last)
        first = first.index_add(-1, self.own, links * take(last, self.other), alpha=-1) / roots
        return take(torch.cat([first, last], -1), self.ranks)
