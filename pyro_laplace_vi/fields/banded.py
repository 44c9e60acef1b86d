"""A field whose coordinates can be put in a row, so that each touches only near ones."""

import scipy
import torch
from torch import Tensor

from .field import Factor, Pattern, take


class Banded:
    """By LAPACK's banded Cholesky factorisation, in the reverse Cuthill-McKee order."""

    def __init__(self, pattern: Pattern) -> None:
        size, rows, cols = pattern
        self.order = torch.as_tensor(
            scipy.sparse.csgraph.reverse_cuthill_mckee(pattern.graph).copy()
        ).long()
        self.ranks = self.order.argsort()
        first, second = self.ranks[rows], self.ranks[cols]
        self.size, self.width = size, int((first - second).abs().max())
        self.places = first.minimum(second) * (self.width + 1) + (first - second).abs()
        self.work = size * (8 + 2 * self.width + self.width**2 // 48)

    @property
    def description(self) -> str:
        return "a chain" if self.width == 1 else f"a band of width {self.width:,}"

    def factorise(self, entries: Tensor) -> tuple[Factor, Tensor]:
        bands = entries.new_zeros(len(entries), self.size * (self.width + 1))
        bands = bands.index_copy_(1, self.places, entries).view(len(entries), self.size, -1)
        failed = [
            scipy.linalg.lapack.dpbtrf(band.T, lower=1, overwrite_ab=1)[1] for band in bands.numpy()
        ]
        return [bands], bands[..., 0].log().sum(1).where(torch.tensor(failed) == 0, torch.nan)

    def solve(self, factor: Factor, gradients: Tensor) -> Tensor:
        return _solved_in_place(factor[0], take(gradients, self.order), "N")

    def solve_transposed(self, factor: Factor, z: Tensor) -> Tensor:
        copy = z.clone(memory_format=torch.contiguous_format)
        return take(_solved_in_place(factor[0], copy, "T"), self.ranks)


def _solved_in_place(bands: Tensor, vectors: Tensor, transposed: str) -> Tensor:
    for band, rows in zip(bands.numpy(), vectors.numpy()):
        scipy.linalg.lapack.dtbtrs(band.T, rows.T, uplo="L", trans=transposed, overwrite_b=1)
    return vectors
