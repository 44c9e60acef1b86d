"""Symmetric matrices as vectors whose dot product is the Frobenius product."""

import math
from functools import lru_cache

import torch
from torch import Tensor

SQRT2 = math.sqrt(2.0)


@lru_cache(maxsize=4)
def _triangle(dim: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    rows, cols = torch.tril_indices(dim, dim, device=device)
    weights = torch.full(rows.shape, SQRT2, dtype=torch.float64, device=device)
    return rows, cols, weights.masked_fill_(rows == cols, 1.0)


def svec(matrix: Tensor) -> Tensor:
    """Pack the lower triangle, row by row, with off-diagonal entries scaled by sqrt(2)."""
    rows, cols, weights = _triangle(matrix.shape[-1], matrix.device)
    return matrix[..., rows, cols] * weights


def svec_outer(left: Tensor, right: Tensor) -> Tensor:
    """`svec` of the symmetrised outer product of each pair of rows, never forming the product."""
    rows, cols, weights = _triangle(left.shape[-1], left.device)
    return (left[..., rows] * right[..., cols] + left[..., cols] * right[..., rows]) * weights / 2


def smat(vector: Tensor) -> Tensor:
    """The inverse of `svec`."""
    dim = math.isqrt(2 * vector.shape[-1])
    rows, cols, weights = _triangle(dim, vector.device)
    matrix = vector.new_empty(*vector.shape[:-1], dim, dim)
    matrix[..., rows, cols] = matrix[..., cols, rows] = vector / weights
    return matrix
