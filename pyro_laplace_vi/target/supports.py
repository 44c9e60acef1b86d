"""Bijections from unconstrained space onto a site's support."""

import torch
from pyro.distributions.transforms import CholeskyTransform
from torch import Tensor
from torch.distributions import ComposeTransform, Transform, biject_to, constraints


def bijection(support: constraints.Constraint) -> Transform:
    """`biject_to`, extended to the matrix supports that it lacks."""
    if isinstance(support, constraints.independent) and _is_matrix(support.base_constraint):
        inner = bijection(support.base_constraint)
        return torch.distributions.IndependentTransform(inner, support.reinterpreted_batch_ndims)
    if isinstance(support, constraints.MixtureSameFamilyConstraint):
        return bijection(support.base_constraint)
    if support is constraints.lower_cholesky:
        return _LowerTriangle()
    if support is constraints.positive_definite:
        return ComposeTransform([_LowerTriangle(), CholeskyTransform().inv])
    return biject_to(support)


def _is_matrix(support: constraints.Constraint) -> bool:
    return support is constraints.lower_cholesky or support is constraints.positive_definite


def is_real(support: constraints.Constraint) -> bool:
    return getattr(support, "base_constraint", support) is constraints.real


def has_tensor_bounds(support: constraints.Constraint) -> bool:
    """Whether a continuous support has bounds that other sites could move."""
    if isinstance(support, constraints.independent):
        return has_tensor_bounds(support.base_constraint)
    bounds = (getattr(support, side, None) for side in ("lower_bound", "upper_bound"))
    return not support.is_discrete and any(isinstance(bound, Tensor) for bound in bounds)


class _LowerTriangle(Transform):
    """A vector to a lower triangular matrix, with the diagonal exponentiated."""

    domain = constraints.real_vector
    codomain = constraints.lower_cholesky
    bijective = True

    def _call(self, x: Tensor) -> Tensor:
        size = int((2 * x.shape[-1]) ** 0.5)
        line = torch.arange(size, device=x.device)
        matrix = x[..., (line * (line + 1) // 2)[:, None] + line.minimum(line[:, None])]
        return matrix.tril(-1) + matrix.diagonal(dim1=-2, dim2=-1).exp().diag_embed()

    def _inverse(self, y: Tensor) -> Tensor:
        rows, cols = torch.tril_indices(y.shape[-1], y.shape[-1], device=y.device)
        matrix = y.tril(-1) + y.diagonal(dim1=-2, dim2=-1).log().diag_embed()
        return matrix[..., rows, cols]

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return y.diagonal(dim1=-2, dim2=-1).log().sum(-1)
