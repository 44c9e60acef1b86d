"""Applying a function that runs a model to many points at once."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, TypeVar

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.utils._pytree import tree_map
from torch.utils.weak import WeakIdKeyDictionary

from ..errors import ModelError
from .promotion import Promotion, default_float64

T = TypeVar("T")

# What a model raises when its numbers, rather than its code, are at fault.
NUMERICAL_ERRORS = (torch.linalg.LinAlgError, ArithmeticError, ValueError)


@dataclass(frozen=True, eq=False)
class Batcher:
    """One way to map a function over the rows of a tensor."""

    vectorised: bool
    promote: bool
    batch_buffers: bool = False
    copies: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)

    def __reduce__(self) -> tuple[Any, ...]:
        return Batcher, (self.vectorised, self.promote, self.batch_buffers)

    def map(self, fn: Callable[[Tensor], Any], x: Tensor, randomness: str = "same") -> Any:
        def prepared(point: Tensor) -> Any:
            if not self.promote:
                return fn(point)
            with Promotion(self.copies, point if self.batch_buffers else None):
                return fn(point)

        with ExitStack() as stack:
            stack.enter_context(default_float64())
            # Validation branches on values, which vmap forbids. `checks` covers what it would.
            stack.enter_context(dist.util.validation_enabled(False))
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "There is a performance drop|Converting a tensor")
            if not self.vectorised:
                return tree_map(lambda *rows: torch.stack(rows), *map(prepared, x))
            return torch.vmap(prepared, randomness=randomness)(x)


def first_that_works(attempt: Callable[[Batcher], T]) -> tuple[Batcher, T]:
    """Try ever more forgiving batchers. If all fail, raise what the last, plain loop raised."""
    ladder = [Batcher(True, True), Batcher(True, True, True), Batcher(False, True)]
    if torch.get_default_dtype() == torch.float64:
        ladder.insert(0, Batcher(True, False))
    for batcher in ladder[:-1]:
        try:
            return batcher, attempt(batcher)
        except ModelError:
            raise
        except Exception:
            continue
    return ladder[-1], attempt(ladder[-1])


def map_in_chunks(
    fn: Callable[[Tensor], dict[str, Tensor]], x: Tensor, size: int
) -> dict[str, Tensor]:
    """Named tensors for each row, from a function that may draw random numbers."""
    first, *rest = x.split(size)
    batcher, head = first_that_works(lambda batcher: batcher.map(fn, first, "different"))
    chunks = [head, *(batcher.map(fn, rows, "different") for rows in rest)]
    return {name: torch.cat([chunk[name] for chunk in chunks]) for name in head}
