"""One fit's account of its runs."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from .journal import Run


class OutOfRuns(Exception):
    """The next runs would pass `max_runs`."""


class Ledger:
    """Counts runs and holds them to a budget. A checkpoint extends it to store them."""

    def __init__(self, max_runs: int | None = None) -> None:
        self.max_runs = math.inf if max_runs is None else max_runs
        self.num_runs = 0
        self.num_crashes = 0
        """Failed attempts at inputs that then succeeded."""
        self.num_failures = 0
        """Inputs at which every attempt failed."""

    @property
    def remaining(self) -> float:
        return self.max_runs - self.num_runs

    def choose_seed(self, seed: int | None, new: Callable[[], int]) -> int:
        return new() if seed is None else int(seed)

    def save(self, history: Any) -> None:
        """Called after each step."""

    def failures(self) -> str:
        """A sentence on failed runs, if there were any."""
        if not self.num_crashes and not self.num_failures:
            return ""
        return (
            f" Of {self.num_runs} runs, {self.num_crashes} crashed and succeeded when retried. "
            f"At {self.num_failures} inputs every attempt failed: where such inputs form a region, "
            "it counts as zero density. The simulator's last_error holds the last cause."
        )

    def reserve(self, count: int, unrecorded: int = 0) -> None:
        """Called before `count` new runs, with the failed attempts that are awaiting a retry."""
        if count + unrecorded > self.remaining:
            self.num_runs += unrecorded
            raise OutOfRuns

    def spend(self, count: int) -> None:
        """Count evaluations of a black box that has no `Simulator`."""
        self.reserve(count)
        self.num_runs += count

    def recall(self, simulator: Any, key: str) -> Run | None:
        """A run that an earlier process paid for."""
        return None

    def example(self, index: int) -> Any:
        """The signature and flat outputs of an earlier run of the model's n-th call, if known."""
        return None

    def record(self, simulator: Any, key: str, run: Run) -> None:
        self.count(run)

    def retract(self, simulator: Any, key: str) -> None:
        """A failure turned out to be the solver's, not the input's."""

    def count(self, run: Run) -> None:
        self.num_runs += run.attempts
        self.num_failures += run.outputs is None
        self.num_crashes += 0 if run.outputs is None else run.attempts - 1

    @contextmanager
    def open(self) -> Iterator["Ledger"]:
        token = _current.set(self)
        try:
            yield self
        finally:
            _current.reset(token)


_current: ContextVar[Ledger | None] = ContextVar("ledger", default=None)


def current_ledger() -> Ledger:
    return _current.get() or Ledger()
