"""The locals as a smooth function of the globals, interpolated from exact solves.

It needs neither the model nor its data, so a trained guide can be sampled, saved and shipped.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from ...gaussian.arrowhead import log_det, times
from ...gaussian.draws import antithetic
from ...gaussian.families import FullGaussian, Gaussian
from ...gaussian.flow import Flow
from ...gaussian.paths import divergence
from ...model.batching import NUMERICAL_ERRORS
from ...roms.gp import regress
from .conditional import Conditional, Locals

# Solves are spread this much wider than the globals' Gaussian, to cover its tails.
SPREAD = 1.4
# The most that any local's mean may be off, in its own sds, or its log sd: a root mean square.
# The rows that measure it then join the table, which leaves the error several times smaller.
TOLERANCE = 0.1
# A table serves until the globals have moved this many nats: in training, and for use.
TRAINING_DRIFT = 2.0
FINAL_DRIFT = 0.01
# A table that loses this many nats narrows the globals by at most twice as much in log sd.
MAX_DEFICIT = 0.02
AUDIT_ROWS = 8
MAX_ROWS = 1024
MAX_NUMBERS = 2**25


class Cover(NamedTuple):
    """The Gaussian on the globals that a table was made for."""

    q: Gaussian
    is_checked: bool
    error: float

    def serves(self, q: Gaussian, *, final: bool) -> bool:
        drift = divergence(q, self.q)
        return self.is_checked and drift < FINAL_DRIFT if final else drift < TRAINING_DRIFT


class Table:
    """Each row holds globals, then the blocks' means, then their factors with log diagonals."""

    def __init__(self, rows: Tensor, shape: torch.Size) -> None:
        self.rows, self.shape = rows, shape
        globals_, values = rows.tensor_split([rows.shape[1] - _width(shape)], 1)
        centred = (globals_ - globals_.mean(0)) / (len(rows) ** 0.5 * SPREAD)
        self.covered = FullGaussian.from_root(globals_.mean(0), centred.T)
        self.regression = regress(self.covered.whiten(globals_), values, near=len(rows))

    def __call__(self, globals_: Tensor) -> Locals:
        return _unpacked(self.regression(self.covered.whiten(globals_)), self.shape)

    def error(self, rows: Tensor) -> float:
        """The worst local's typical error on other solves."""
        globals_, values = rows.tensor_split([self.covered.dim], 1)
        values, guess = values.view(len(rows), self.shape[0], -1), self(globals_)
        sds = times(guess.factor.square(), torch.ones_like(guess.loc)).sqrt()
        misses = values - _packed(guess).view_as(values)
        misses[..., : self.shape[1]] /= sds
        # The solves are wider than the guide, which cares less for the furthest of them.
        weights = (-self.covered.whiten(globals_).square().mean(-1)).softmax(0)
        return float(torch.einsum("n,njk->jk", weights, misses.square()).max().sqrt())


def _width(shape: torch.Size) -> int:
    return shape[0] * shape[1] * (1 + shape[1])


def no_rows(num_globals: int, shape: torch.Size, like: Tensor) -> Tensor:
    return like.new_zeros(0, num_globals + _width(shape))


def _packed(found: Locals) -> Tensor:
    scale = found.factor.diagonal(dim1=-2, dim2=-1)
    raw = (found.factor / scale[..., None]).tril(-1) + scale.log().diag_embed()
    return torch.cat([found.loc, raw.flatten(-2)], -1).flatten(1)


def _unpacked(values: Tensor, shape: torch.Size) -> Locals:
    loc, packed = values.unflatten(1, (shape[0], -1)).tensor_split([shape[1]], -1)
    raw = packed.unflatten(-1, (shape[1], -1))
    scale = raw.diagonal(dim1=-2, dim2=-1).exp()
    return Locals(loc, scale[..., None] * raw.tril(-1) + scale.diag_embed())


@torch.no_grad()
def solve_rows(
    conditional: Conditional, q: Gaussian, flow: Flow, count: int, *, rough: bool = False
) -> Tensor:
    """Exact solves at draws of the globals, less any at which the model has no density."""
    rows = [no_rows(q.dim, conditional.start.shape, q.loc)]
    draws, _ = flow(q.unwhiten(antithetic(count, q.loc)))
    for globals_ in draws.split(conditional.density.plan.chunk):
        with suppress(*NUMERICAL_ERRORS):
            rows.append(torch.cat([globals_, _packed(conditional.at(globals_, rough=rough))], 1))
    table = torch.cat(rows)
    return table[table.isfinite().all(1)]


@torch.no_grad()
def tabulate(
    conditional: Conditional, q: Gaussian, flow: Flow, *, checked: bool
) -> tuple[Table | None, float]:
    """A table for `q`, and its error. If `checked`, it is doubled until that is small."""
    shape, plan = conditional.start.shape, conditional.density.plan
    count = max(2 * q.dim + 8, plan.affordable(plan.overhead, 64))
    rows = solve_rows(conditional, q.scaled(SPREAD), flow, count, rough=not checked)
    if len(rows) < q.dim + 2:
        return None, torch.inf
    table, error = Table(rows, shape), torch.inf
    while checked and error > TOLERANCE:
        more = solve_rows(conditional, q.scaled(SPREAD), flow, len(table.rows))
        error = table.error(more) if len(more) else torch.inf
        table = Table(torch.cat([table.rows, more]), shape)
        if not len(more) or 2 * len(table.rows) > min(MAX_ROWS, MAX_NUMBERS // rows.shape[1]):
            break
    return table, error


@torch.no_grad()
def can_train_on(
    table: Callable[[Tensor], Locals], conditional: Conditional, q: Gaussian, flow: Flow
) -> bool:
    """Whether a table loses so little ELBO that the globals end where exact solves take them."""
    globals_, values = solve_rows(conditional, q, flow, AUDIT_ROWS, rough=True).tensor_split(
        [q.dim], 1
    )
    if not len(globals_):
        return False
    exact, guess = _unpacked(values, conditional.start.shape), table(globals_)
    misses = torch.cat([guess.factor, (guess.loc - exact.loc)[..., None]], -1)
    squares = torch.linalg.solve_triangular(exact.factor, misses, upper=False).square()
    entropy = log_det(guess.factor) - log_det(exact.factor)
    deficits = (squares.sum((1, 2, 3)) - conditional.start.numel()) / 2 - entropy
    return bool(deficits.mean() < MAX_DEFICIT)
