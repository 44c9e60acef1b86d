"""Making an information matrix positive definite. Leading dimensions are a batch of matrices."""

from collections.abc import Callable

import torch
from torch import Tensor

Correction = Callable[[Tensor, Tensor], Tensor]
"""From an information matrix and psi to M, or to M's diagonal."""

# Keeps the dominance strict where the exponentials underflow. It is relative, so it has no units.
MARGIN = 1e-9
# Below this, for each dimension, an eigenvalue of a matrix with unit diagonal is rounding error.
SINGULAR = 1e-13


def diagonal_dominance(information: Tensor, psi: Tensor) -> Tensor:
    """The positive diagonal that makes `information` strictly diagonally dominant.

    It is a smooth maximum of 0 and each row's shortfall, and psi is how smooth.

    :param information: A symmetric matrix.
    :param psi: A positive number for each of its rows.
    """
    own = information.diagonal(dim1=-2, dim2=-1)
    others = (information - own.diag_embed()).abs().sum(-1)
    shortfalls = torch.stack([torch.zeros_like(own), -own, others - own])
    # The largest is taken out first: a huge shortfall over a tiny psi would overflow.
    largest = shortfalls.detach().amax(0)
    smooth = largest + psi * ((shortfalls - largest) / psi).clamp(min=-1e3).logsumexp(0)
    return smooth + MARGIN * (own.abs() + others)


def corrected(information: Tensor, psi: Tensor, correction: Correction) -> Tensor:
    added = correction(information, psi)
    return information + (added.diag_embed() if added.dim() < information.dim() else added)


def covariance_factor(precision: Tensor) -> Tensor:
    """The lower Cholesky factor of the inverse, or NaN where there is none."""
    if precision.shape[-1] == 1:
        return precision.rsqrt()
    flipped, failed = torch.linalg.cholesky_ex(precision.flip(-2, -1))
    eye = torch.eye(precision.shape[-1]).to(precision)
    factor = torch.linalg.solve_triangular(flipped.flip(-2, -1).mT, eye, upper=False)
    return factor.masked_fill(failed[..., None, None] > 0, torch.nan)


def positive(eigenvalues: Tensor, floor: float) -> Tensor:
    """The one repair of a curvature: it loses its sign, and is kept above a floor."""
    return eigenvalues.abs().clamp(min=floor)


def positive_definite(matrices: Tensor, floor: float, flat: float | None = None) -> Tensor:
    """The matrices with `positive` eigenvalues. Those under the floor may be set to `flat`."""
    if matrices.shape[-1] == 1 and flat is None:
        return positive(matrices, floor)
    # Most matrices need no repair, and this test is far cheaper than the eigenvalues.
    shifted = matrices - floor * torch.eye(matrices.shape[-1]).to(matrices)
    faulty = torch.linalg.cholesky_ex(shifted).info > 0
    values, vectors = torch.linalg.eigh(matrices[faulty])
    values = positive(values, floor)
    values = values if flat is None else values.where(values > floor, flat)
    repaired = matrices.clone()
    repaired[faulty] = (vectors * values[..., None, :]) @ vectors.mT
    return repaired


def absolute(information: Tensor) -> Tensor:
    """A positive definite matrix like `information`: its eigenvalues without their signs.

    Directions with no curvature get that of the coordinates around them, or else 1.
    """
    information = information.nan_to_num(0.0, 0.0, 0.0)
    own = information.diagonal(dim1=-2, dim2=-1).abs()
    scale = torch.where(own > 0, own, 1.0).sqrt()
    if information.shape[-1] == 1:
        return scale.square()[..., None]
    scales = scale[..., None] * scale[..., None, :]
    return scales * positive_definite(information / scales, SINGULAR * scale.shape[-1], flat=1.0)
