"""A field that is small, or has too few zeros to be worth a sparse factorisation."""

import scipy
import torch
from torch import Tensor

from .field import Factor, Pattern


class Dense:
    description = "a dense block"

    def __init__(self, pattern: Pattern) -> None:
        self.size, rows, cols = pattern.size, *map(torch.as_tensor, pattern[1:])
        self.places = rows.maximum(cols) * self.size + rows.minimum(cols)
        self.work = self.size**2 + self.size**3 // 512

    def factorise(self, entries: Tensor) -> tuple[Factor, Tensor]:
        lower = entries.new_zeros(len(entries), self.size**2).index_copy_(1, self.places, entries)
        roots = lower.view(-1, self.size, self.size)
        # LAPACK sees each matrix transposed. It works in place, where torch would copy twice.
        failed = [
            scipy.linalg.lapack.dpotrf(root.T, overwrite_a=1, clean=0)[1] for root in roots.numpy()
        ]
        log_det = roots.diagonal(dim1=1, dim2=2).log().sum(1)
        return [roots], log_det.where(torch.tensor(failed) == 0, torch.nan)

    def solve(self, factor: Factor, gradients: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(factor[0], gradients.mT, upper=False).mT

    def solve_transposed(self, factor: Factor, z: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(factor[0].mT, z.mT, upper=True).mT


def cholesky(lower: Tensor) -> tuple[Tensor, Tensor]:
    """From the lower triangles, the factors and their log determinants, or NaN for a failure."""
    root, failed = torch.linalg.cholesky_ex(lower)
    return root, root.diagonal(dim1=1, dim2=2).log().sum(1).where(failed == 0, torch.nan)
