"""The locals as a smooth function of the globals, interpolated from exact solves.

It needs neither the model nor its data, so a trained guide can be sampled, saved and shipped.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from ... import budget
from ...gaussian.arrowhead import log_det, times
from ...gaussian.families import FullGaussian, Gaussian
from ...gaussian.paths import divergence
from ...roms.gp import Regression, regress
from .blocks import Locals

# Solves are spread this much wider than the globals' Gaussian, to cover its tails.
SPREAD = 1.4
# The most that any local's mean may be off, in its own sds, or its log sd: a root mean square.
# The rows that measure it then join the table, which leaves the error several times smaller.
MAX_TABLE_ERROR = 0.1
MAX_ROWS = 1024

Solve = Callable[[int], Tensor]
"""Makes up to this many rows, by exact solves at new draws of the globals."""


@dataclass(frozen=True, eq=False)
class Table:
    rows: Tensor
    """Each holds globals, then the blocks' means, then their factors with log diagonals."""
    shape: torch.Size
    made_for: Gaussian | None = None
    """The Gaussian on the globals that the rows cover, if they are of the data at hand."""
    error: float | None = None
    """As measured on other solves, if it has been."""

    def drift(self, q: Gaussian) -> float:
        """How many nats the globals have moved since the table was made."""
        return math.inf if self.made_for is None else divergence(q, self.made_for)

    def __call__(self, globals_: Tensor) -> Locals:
        covered, regression = self._fit
        return _unpacked(regression(covered.whiten(globals_)), self.shape)

    @cached_property
    def _fit(self) -> tuple[Gaussian, Regression]:
        globals_, values = self._columns(self.rows)
        centred = (globals_ - globals_.mean(0)) / (len(values) ** 0.5 * SPREAD)
        covered = FullGaussian.from_root(globals_.mean(0), centred.T)
        return covered, regress(covered.whiten(globals_), values, near=len(values))

    def _columns(self, rows: Tensor) -> Sequence[Tensor]:
        return rows.tensor_split([rows.shape[1] - _width(self.shape)], 1)

    def checked(self, solve: Solve) -> Table:
        """The table doubled until it predicts new solves well, or has no room to grow."""
        more = solve(len(self.rows))
        error = self._error_on(more) if len(more) else math.inf
        table = replace(self, rows=torch.cat([self.rows, more]), error=error)
        has_room = 2 * len(table.rows) <= min(MAX_ROWS, budget.MEMORY // self.rows.shape[1])
        return table.checked(solve) if error > MAX_TABLE_ERROR and len(more) and has_room else table

    def _error_on(self, rows: Tensor) -> float:
        """The worst local's typical error on other solves."""
        globals_, values = self._columns(rows)
        values, guess = values.view(len(rows), self.shape[0], -1), self(globals_)
        sds = times(guess.factor.square(), torch.ones_like(guess.loc)).sqrt()
        misses = values - _packed(guess).view_as(values)
        misses[..., : self.shape[1]] /= sds
        # The solves are wider than the guide, which cares less for the furthest of them.
        weights = (-self._fit[0].whiten(globals_).square().mean(-1)).softmax(0)
        return float(torch.einsum("n,njk->jk", weights, misses.square()).max().sqrt())

    def elbo_lost_on(self, rows: Tensor) -> float:
        """The mean KL from the table's locals to those of other solves."""
        globals_, values = self._columns(rows)
        exact, guess = _unpacked(values, self.shape), self(globals_)
        misses = torch.cat([guess.factor, (guess.loc - exact.loc)[..., None]], -1)
        squares = torch.linalg.solve_triangular(exact.factor, misses, upper=False).square()
        entropy = log_det(guess.factor) - log_det(exact.factor)
        return float(((squares.sum((1, 2, 3)) - self.shape.numel()) / 2 - entropy).mean())


def as_rows(globals_: Tensor, found: Locals) -> Tensor:
    return torch.cat([globals_, _packed(found)], 1)


def no_rows(num_globals: int, shape: torch.Size, like: Tensor) -> Tensor:
    return like.new_zeros(0, num_globals + _width(shape))


def _width(shape: torch.Size) -> int:
    return shape[0] * shape[1] * (1 + shape[1])


def _packed(found: Locals) -> Tensor:
    scale = found.factor.diagonal(dim1=-2, dim2=-1)
    raw = (found.factor / scale[..., None]).tril(-1) + scale.log().diag_embed()
    return torch.cat([found.loc, raw.flatten(-2)], -1).flatten(1)


def _unpacked(values: Tensor, shape: torch.Size) -> Locals:
    loc, packed = values.unflatten(1, (shape[0], -1)).tensor_split([shape[1]], -1)
    raw = packed.unflatten(-1, (shape[1], -1))
    scale = raw.diagonal(dim1=-2, dim2=-1).exp()
    return Locals(loc, scale[..., None] * raw.tril(-1) + scale.diag_embed())
