"""A site's support, and the bijection onto it from unconstrained space."""

from collections.abc import Iterable
from typing import Any

import pyro.distributions as dist
import torch
from pyro.distributions.torch_distribution import ExpandedDistribution
from pyro.distributions.transforms import CholeskyTransform
from torch import Tensor
from torch.distributions import (
    ComposeTransform,
    IndependentTransform,
    Transform,
    TransformedDistribution,
    biject_to,
    constraints,
)


class Image(constraints.Constraint):
    """What a transform makes of a support."""

    def __init__(self, base: constraints.Constraint, transform: Transform) -> None:
        self.base, self.transform = base, transform
        shape_change = transform.codomain.event_dim - transform.domain.event_dim
        self.event_dim = max(base.event_dim + shape_change, transform.codomain.event_dim)
        self.is_discrete = base.is_discrete

    def check(self, value: Tensor) -> Tensor:
        original = self.transform.inv(value)
        inside = within_bounds(self.base, original)
        if inside is None:
            inside = self.base.check(original)
        return all_rightmost(inside, max(self.transform.domain.event_dim - self.base.event_dim, 0))

    def __repr__(self) -> str:
        return f"Image({self.base} under {', '.join(map(str, _steps([self.transform])))})"


def support_of(fn: Any) -> constraints.Constraint:
    """Where a distribution has mass.

    A transformed distribution declares the whole range of its last transform. A shifted exponential
    so claims the real line, and its density below the shift is finite and wrong.
    """
    if isinstance(fn, torch.distributions.Independent):
        return constraints.independent(support_of(fn.base_dist), fn.reinterpreted_batch_ndims)
    if isinstance(fn, dist.MaskedDistribution | ExpandedDistribution):
        return support_of(fn.base_dist)
    if getattr(type(fn), "support", None) is not TransformedDistribution.support:
        return fn.support
    steps, base = _steps(fn.transforms), support_of(fn.base_dist)
    reached = [base, *(step.codomain for step in steps)]
    fills_range = all(_is_same(support, step.domain) for support, step in zip(reached, steps))
    if fills_range or not all(step.bijective for step in steps):
        return fn.support
    return Image(base, ComposeTransform(steps))


def _steps(transforms: Iterable[Transform]) -> list[Transform]:
    groups = (_steps(t.parts) if isinstance(t, ComposeTransform) else [t] for t in transforms)
    return [step for group in groups for step in group]


def _is_same(support: constraints.Constraint, other: constraints.Constraint) -> bool:
    """Whether two supports differ in nothing but their event dimensions and their end points."""
    support, other = elementwise(support), elementwise(other)
    if support is other or has_tensor_bounds(support) or has_tensor_bounds(other):
        return support is other
    return _bounds(support) == _bounds(other) != (None, None)


def _bounds(support: constraints.Constraint) -> tuple[Any, Any]:
    if support is constraints.boolean:
        return 0, 1
    return getattr(support, "lower_bound", None), getattr(support, "upper_bound", None)


def elementwise(support: constraints.Constraint) -> constraints.Constraint:
    """The support without the wrappers that only join its entries into events."""
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return support


def within_bounds(support: constraints.Constraint, value: Tensor) -> Tensor | None:
    """Which events lie between the bounds of a support or on them, or None if it has no bounds."""
    inner = elementwise(support)
    if isinstance(inner, Image):
        return all_rightmost(inner.check(value), support.event_dim - inner.event_dim)
    low, high = _bounds(inner)
    if inner.event_dim or (low is None and high is None):
        return None
    above = True if low is None else value >= low
    return all_rightmost(above if high is None else above & (value <= high), support.event_dim)


def all_rightmost(flags: Any, dims: int) -> Any:
    """Whether all flags hold, over the last dimensions. None stays None."""
    if flags is None or not dims:
        return flags
    return flags.flatten(-dims).all(-1) if flags.dim() > dims else flags.all()


def bijection(support: constraints.Constraint) -> Transform:
    """`biject_to`, extended to the supports that it lacks."""
    if isinstance(support, constraints.independent):
        inner = bijection(support.base_constraint)
        return IndependentTransform(inner, support.reinterpreted_batch_ndims)
    if isinstance(support, Image):
        return ComposeTransform([bijection(support.base), support.transform])
    if isinstance(support, constraints.MixtureSameFamilyConstraint):
        return bijection(support.base_constraint)
    if support is constraints.lower_cholesky:
        return _LowerTriangle()
    if support is constraints.positive_definite:
        return ComposeTransform([_LowerTriangle(), CholeskyTransform().inv])
    return biject_to(support)


def is_real(support: constraints.Constraint) -> bool:
    return elementwise(support) is constraints.real


def has_tensor_bounds(support: constraints.Constraint) -> bool:
    """Whether a continuous support has bounds that other sites could move."""
    support = elementwise(support)
    may_move = isinstance(support, Image) or any(isinstance(b, Tensor) for b in _bounds(support))
    return may_move and not support.is_discrete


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
