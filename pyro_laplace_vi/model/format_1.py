"""The ways in which format 1 read a model otherwise, which its files need in order to open."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

IGNORES_MASKS = ContextVar("ignores_masks", default=False)
"""Whether what a NumPy mask hides counts as data."""
IGNORES_VALIDITY = ContextVar("ignores_validity", default=False)
"""Whether impossible parameters and values keep the density that their formula gives them."""


@contextmanager
def switched(switch: ContextVar[bool], is_on: bool = True) -> Iterator[None]:
    token = switch.set(is_on or switch.get())
    try:
        yield
    finally:
        switch.reset(token)
