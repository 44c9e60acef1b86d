"""Gaussians and their local coordinates.

A *step* is one vector (a, A), packed by the family. It leads from N(m, L L^T) to
N(m + L a, L exp(sqrt(2) A) L^T). The Fisher metric is the identity in these coordinates, so a
gradient in them is a natural gradient, and half a step's squared length is its KL to second order.

A *square* is a symmetric matrix as the family holds it: whole, or just its diagonal.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from .. import budget
from .svec import SQRT2, smat, svec, svec_outer

LOG_2PI = math.log(2 * math.pi)


def lower_factor(root: Tensor) -> Tensor:
    """The Cholesky factor of `root @ root.T`, without squaring the condition number."""
    upper = torch.linalg.qr(root.mT, mode="r").R
    return upper.mT * upper.diagonal(dim1=-2, dim2=-1).sign().unsqueeze(-2)


def map_spectrum(square: Tensor, fn: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply `fn` to the eigenvalues of a square."""
    if square.dim() == 1:
        return fn(square)
    values, vectors = torch.linalg.eigh(square)
    return vectors * fn(values) @ vectors.mT


def product(left: Tensor, square: Tensor) -> Tensor:
    """`left` times a square."""
    return left * square if square.dim() == 1 else left @ square


def diagonal(square: Tensor) -> Tensor:
    return square if square.dim() == 1 else square.diagonal()


def identity_like(square: Tensor) -> Tensor:
    ones = square.new_ones(square.shape[-1])
    return ones if square.dim() == 1 else ones.diag()


@dataclass(frozen=True, eq=False)
class Gaussian(ABC):
    """An immutable Gaussian: a mean, and a factor L of the covariance."""

    loc: Tensor
    factor: Tensor

    @property
    def dim(self) -> int:
        return self.loc.shape[-1]

    @property
    def log_det(self) -> Tensor:
        """The log determinant of L."""
        return diagonal(self.factor).log().sum()

    def unwhiten(self, z: Tensor) -> Tensor:
        """Standard normal rows to draws."""
        return self.loc + product(z, self.factor.t())

    def pull(self, gradient: Tensor) -> Tensor:
        """Gradients by x to gradients by z."""
        return product(gradient, self.factor)

    def log_density(self, z: Tensor) -> Tensor:
        """The log density at `unwhiten(z)`."""
        return -(z.square().sum(-1) + self.dim * LOG_2PI) / 2 - self.log_det

    @property
    def affords_matrices(self) -> bool:
        """Whether dense matrices of its size are in proportion, which for a diagonal ends soon."""
        return self.factor.dim() == 2 or self.dim**2 <= budget.STEP_WORK

    @property
    def entropy(self) -> Tensor:
        return self.log_det + self.dim * (1 + LOG_2PI) / 2

    def scores(self, z: Tensor) -> Tensor:
        """The gradient of log q at each draw. Their covariance is the identity."""
        ones = self._to_vector(identity_like(self.factor))
        return torch.cat([z, (self.pack_outer(z, z) - ones) / SQRT2], -1)

    def score_sum(self, z: Tensor, weights: Tensor) -> Tensor:
        """`weights @ scores(z)`, without a row for each draw."""
        second = len(z) * self.cross_moment(z * weights[:, None], z)
        return self.pack(weights @ z, (second - weights.sum() * identity_like(second)) / SQRT2)

    def scaled(self, by: float) -> Self:
        return type(self)(self.loc, self.factor * by)

    def pack(self, mean: Tensor, square: Tensor) -> Tensor:
        return torch.cat([mean, self._to_vector(square)], -1)

    def unpack(self, step: Tensor) -> tuple[Tensor, Tensor]:
        """A step's two parts. Anything that follows them in the vector is ignored."""
        return step[..., : self.dim], self._to_square(step[..., self.dim : self.size])

    def first_order(self, nearby: Gaussian, gradient: Tensor) -> Tensor:
        """`gradient` times the step to `nearby`, to first order and up to a constant."""
        mean, square = self.unpack(gradient)
        # A change dL of the factor is the step A = (S + S^T) / sqrt(2), where S = L^-1 dL.
        return mean @ self.whiten(nearby.loc) + SQRT2 * (square * self.solve(nearby.factor)).sum()

    def step_size(self, step: Tensor) -> float:
        """The most that a step changes any mean, in sds, or any log sd, to first order.

        Both marginal and conditional moments count. Correlations count by their root mean square,
        at a quarter of the weight: there are too many of them to ask that each one be settled.
        """
        mean, square = self.unpack(step)
        unit = self.factor / (self.sd if self.factor.dim() == 1 else self.sd[:, None])
        stretch = diagonal(product(product(unit, square), unit.t()))
        means = torch.cat([mean, product(mean, unit.t())])
        log_sds = torch.cat([diagonal(square), stretch]) / SQRT2
        spread = square.norm() / math.sqrt(self.dim) / 4
        return float(torch.cat([means, log_sds, spread[None]]).abs().max())

    @property
    @abstractmethod
    def size(self) -> int:
        """The length of a step."""

    @property
    @abstractmethod
    def sd(self) -> Tensor:
        """Marginal standard deviations."""

    @property
    @abstractmethod
    def scale_tril(self) -> Tensor:
        """L as a matrix."""

    @classmethod
    @abstractmethod
    def from_root(cls, loc: Tensor, root: Tensor) -> Self:
        """The member nearest, in KL from it, to N(loc, root root^T). A vector is a diagonal."""

    @abstractmethod
    def solve(self, factor: Tensor) -> Tensor:
        """L^-1 times another factor, or times columns."""

    @abstractmethod
    def whiten(self, x: Tensor) -> Tensor:
        """The inverse of `unwhiten`."""

    @abstractmethod
    def restrict(self, square: Tensor) -> Tensor:
        """Any square as this family holds it."""

    @abstractmethod
    def cross_moment(self, left: Tensor, right: Tensor) -> Tensor:
        """The mean over rows of `left right^T`, as a square. It need not be symmetric."""

    @abstractmethod
    def pack_outer(self, left: Tensor, right: Tensor) -> Tensor:
        """The symmetrised outer product of each pair of rows, packed as a step's second part."""

    @abstractmethod
    def log_step(self, step: Tensor) -> float:
        """The largest change that a step makes to the log of the variance in any direction."""

    @abstractmethod
    def retract(self, step: Tensor) -> Self:
        """The Gaussian that a step leads to."""

    @abstractmethod
    def _to_vector(self, square: Tensor) -> Tensor: ...

    @abstractmethod
    def _to_square(self, vector: Tensor) -> Tensor: ...


class FullGaussian(Gaussian):
    """`factor` is lower triangular with a positive diagonal."""

    @classmethod
    def of_draws(cls, x: Tensor) -> Self:
        return cls.from_root(x.mean(0), (x - x.mean(0)).T / math.sqrt(len(x)))

    @property
    def size(self) -> int:
        return self.dim * (self.dim + 3) // 2

    @property
    def sd(self) -> Tensor:
        return self.factor.norm(dim=-1)

    @property
    def scale_tril(self) -> Tensor:
        return self.factor

    @classmethod
    def from_root(cls, loc: Tensor, root: Tensor) -> Self:
        return cls(loc, root.diag() if root.dim() == 1 else lower_factor(root))

    def solve(self, factor: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(self.factor, factor, upper=False)

    def whiten(self, x: Tensor) -> Tensor:
        return self.solve((x - self.loc).reshape(-1, self.dim).T).T.reshape(x.shape)

    def restrict(self, square: Tensor) -> Tensor:
        return square.diag() if square.dim() == 1 else square

    def cross_moment(self, left: Tensor, right: Tensor) -> Tensor:
        return left.mT @ right / len(left)

    def pack_outer(self, left: Tensor, right: Tensor) -> Tensor:
        return svec_outer(left, right)

    def log_step(self, step: Tensor) -> float:
        return SQRT2 * float(torch.linalg.eigvalsh(self.unpack(step)[1]).abs().max())

    def retract(self, step: Tensor) -> Self:
        mean, square = self.unpack(step)
        values, vectors = torch.linalg.eigh(square)
        stretch = lower_factor(vectors * (values / SQRT2).exp())
        return type(self)(self.unwhiten(mean), self.factor @ stretch)

    def _to_vector(self, square: Tensor) -> Tensor:
        return svec(square)

    def _to_square(self, vector: Tensor) -> Tensor:
        return smat(vector)


class DiagonalGaussian(Gaussian):
    """`factor` is the vector of standard deviations."""

    @property
    def size(self) -> int:
        return 2 * self.dim

    @property
    def sd(self) -> Tensor:
        return self.factor

    @property
    def scale_tril(self) -> Tensor:
        return self.factor.diag()

    @classmethod
    def from_root(cls, loc: Tensor, root: Tensor) -> Self:
        if root.dim() == 1:
            return cls(loc, root)
        eye = identity_like(root)
        inverse = torch.linalg.solve_triangular(lower_factor(root), eye, upper=False)
        return cls(loc, 1 / inverse.norm(dim=0))

    def solve(self, factor: Tensor) -> Tensor:
        return factor / self.factor

    def whiten(self, x: Tensor) -> Tensor:
        return (x - self.loc) / self.factor

    def restrict(self, square: Tensor) -> Tensor:
        return diagonal(square)

    def cross_moment(self, left: Tensor, right: Tensor) -> Tensor:
        return (left * right).mean(0)

    def pack_outer(self, left: Tensor, right: Tensor) -> Tensor:
        return left * right

    def log_step(self, step: Tensor) -> float:
        return SQRT2 * float(self.unpack(step)[1].abs().max())

    def retract(self, step: Tensor) -> Self:
        mean, square = self.unpack(step)
        return type(self)(self.unwhiten(mean), self.factor * (square / SQRT2).exp())

    def _to_vector(self, square: Tensor) -> Tensor:
        return square

    def _to_square(self, vector: Tensor) -> Tensor:
        return vector
