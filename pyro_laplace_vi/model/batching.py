"""Applying a function that runs a model to many points at once."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor

from ..errors import ModelError
from ..private_api import tree_map
from ..simulators.ledger import OutOfRuns, current_ledger
from .promotion import Copies, Promotion, default_float64

# What a model raises when its numbers, rather than its code, are at fault.
NUMERICAL_ERRORS = (torch.linalg.LinAlgError, ArithmeticError, ValueError)


@dataclass(frozen=True, eq=False)
class Batcher:
    """One way to map a function over the rows of a tensor."""

    vectorised: bool
    promote: bool
    batch_buffers: bool = False
    last_resort: bool = False
    """Whether latents always require gradients, and float32 tensors pass for float64."""
    copies: Copies = field(default_factory=Copies)

    def __reduce__(self) -> tuple[Any, ...]:
        return Batcher, (self.vectorised, self.promote, self.batch_buffers, self.last_resort)

    def call[T](self, fn: Callable[[Tensor], T], point: Tensor) -> T:
        """Run the function on one point."""
        with _as_for_batches():
            return self._promoted(fn, point)

    def _promoted[T](self, fn: Callable[[Tensor], T], point: Tensor) -> T:
        if not self.promote:
            return fn(point)
        anchor = point if self.batch_buffers else None
        with Promotion(self.copies, anchor, hides_float32=self.last_resort):
            return fn(point)

    def map(self, fn: Callable[[Tensor], Any], x: Tensor, randomness: str = "same") -> Any:
        promoted = partial(self._promoted, fn)

        @torch.enable_grad()  # The model may call autograd itself, which vmap does not allow.
        def looped(point: Tensor) -> Any:
            if self.last_resort and not (point.requires_grad and keeps_graph):
                point = point.detach().requires_grad_()
            ledger.count_evaluations(1)
            return promoted(point)

        keeps_graph, ledger = torch.is_grad_enabled(), current_ledger()
        ledger.reserve_evaluations(len(x))
        with _as_for_batches():
            if not self.vectorised:
                return tree_map(lambda *rows: torch.stack(rows), *map(looped, x))
            ledger.count_evaluations(1)  # If vmap refuses the model, that is all that it cost.
            values = torch.vmap(promoted, randomness=randomness)(x)
            ledger.count_evaluations(len(x) - 1)
            return values


@contextmanager
def _as_for_batches() -> Iterator[None]:
    # Validation would raise for all points at once. `validity` covers what it would find.
    with default_float64(), dist.util.validation_enabled(False), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop|Converting a tensor")
        yield


def first_that_works[T](attempt: Callable[[Batcher], T]) -> tuple[Batcher, T]:
    """Try ever more forgiving batchers. If all fail, raise what the plain loop raised."""
    vectorised = [Batcher(True, True), Batcher(True, True, batch_buffers=True)]
    if torch.get_default_dtype() == torch.float64:
        vectorised.insert(0, Batcher(True, False))
    return _first_of([*vectorised, *_loops()], attempt)


def map_in_loop(fn: Callable[[Tensor], Any], x: Tensor) -> Any:
    """For a few points, or for a function that must see ordinary tensors."""
    return _first_of(_loops(), lambda batcher: batcher.map(fn, x))[1]


def _loops() -> list[Batcher]:
    return [Batcher(False, True), Batcher(False, True, last_resort=True)]


def _first_of[T](ladder: Sequence[Batcher], attempt: Callable[[Batcher], T]) -> tuple[Batcher, T]:
    errors = []
    for batcher in ladder:
        try:
            return batcher, attempt(batcher)
        except ModelError, OutOfRuns:
            raise
        except Exception as error:
            errors.append(error)
    raise errors[-2]


def map_in_chunks(
    fn: Callable[[Tensor], dict[str, Tensor]], x: Tensor, size: int
) -> dict[str, Tensor]:
    """Named tensors for each row, from a function that may draw random numbers."""
    first, *rest = x.split(size)
    batcher, head = first_that_works(lambda batcher: batcher.map(fn, first, "different"))
    chunks = [head, *(batcher.map(fn, rows, "different") for rows in rest)]
    return {name: torch.cat([chunk[name] for chunk in chunks]) for name in head}
