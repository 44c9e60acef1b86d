"""Block-arrowhead matrices: a dense corner, a border, and blocks that touch only that border."""

from typing import NamedTuple

import torch
from torch import Tensor

from .corrections import absolute, corrected, covariance_factor, diagonal_dominance


def times(blocks: Tensor, vectors: Tensor) -> Tensor:
    """Each block times its vector. For tiny blocks this is much faster than `matmul`."""
    return (blocks * vectors[..., None, :]).sum(-1)


def compose(left: Tensor, right: Tensor) -> Tensor:
    return left * right if left.shape[-1] == 1 else left @ right


def corrected_factor(blocks: Tensor, psi: Tensor) -> Tensor:
    """The covariance factor of each block of information, corrected in its own whitened basis."""
    basis = covariance_factor(absolute(blocks.detach()))
    whitened = compose(basis.mT, compose(blocks, basis))
    return compose(basis, covariance_factor(corrected(whitened, psi, diagonal_dominance)))


class Arrowhead(NamedTuple):
    """An information matrix over g globals and J blocks of k locals."""

    corner: Tensor
    """(g, g)"""
    border: Tensor
    """(J, k, g)"""
    blocks: Tensor
    """(J, k, k)"""

    def schur(self, psi: Tensor) -> Tensor:
        """The globals' information once the corrected blocks are integrated out."""
        reduced = compose(corrected_factor(self.blocks, psi).mT, self.border).flatten(0, 1)
        return self.corner - reduced.T @ reduced


def log_det(factors: Tensor) -> Tensor:
    """The summed log determinant of the triangular blocks along dimension -3."""
    return torch.diagonal(factors, dim1=-2, dim2=-1).log().sum((-2, -1))
