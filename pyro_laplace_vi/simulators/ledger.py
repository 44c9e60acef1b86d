"""One fit's account of its runs."""

import math
import os
from collections.abc import Callable, Hashable, Iterator
from contextlib import (
    AbstractContextManager,
    ExitStack,
    chdir,
    contextmanager,
    nullcontext,
    suppress,
)
from contextvars import ContextVar
from typing import Any

from .journal import Run
from .signature import Signature


class OutOfRuns(Exception):
    """The next runs would pass `max_runs`."""


class Ledger:
    """Counts runs and holds them to a budget. A checkpoint extends it to store them.

    A model with neither a `Simulator` nor gradients pays for each evaluation. That is known only
    after some have been made, so a fit counts them from the start and may then let them off.
    """

    def __init__(self, max_runs: int | None = None) -> None:
        self.max_runs = math.inf if max_runs is None else max_runs
        self.num_runs = 0
        self.num_crashes = 0
        """Failed attempts at inputs that then succeeded."""
        self.num_failures = 0
        """Inputs at which every attempt failed."""
        self.counts_evaluations = False
        self.limits_evaluations = True

    @property
    def remaining(self) -> float:
        return self.max_runs - self.num_runs

    def choose_seed(self, seed: int | None, new: Callable[[], int]) -> int:
        return new() if seed is None else int(seed)

    def reserve(self, count: int, *, are_new: bool = False) -> None:
        """Called before `count` runs. They are new if no earlier process has asked for them."""
        if count > self.remaining:
            raise OutOfRuns

    def reserve_evaluations(self, count: int) -> None:
        if self.counts_evaluations and self.limits_evaluations:
            self.reserve(count)

    def count_evaluations(self, count: int) -> None:
        self.num_runs += count * self.counts_evaluations

    def let_evaluations_off(self) -> None:
        """The model has turned out to have gradients, or a `Simulator`."""
        if self.counts_evaluations:
            self.counts_evaluations, self.num_runs = False, 0

    def figures(self) -> dict[str, Any]:
        """What a progress bar shows of the runs, if any are paid for."""
        failed = self.num_crashes + self.num_failures
        return {"runs": f"{self.num_runs:,}", "failed": f"{failed:,}"} if self.num_runs else {}

    def failures(self) -> str:
        """A sentence on failed runs, if there were any."""
        if not self.num_crashes and not self.num_failures:
            return ""
        return (
            f" Of {self.num_runs} runs, {self.num_crashes} crashed and succeeded when retried. "
            f"At {self.num_failures} inputs every attempt failed: where such inputs form a region, "
            "it counts as zero density. The simulator's last_error holds the last cause."
        )

    def example(self, index: int) -> Any:
        """The signature and flat outputs of an earlier run of the model's n-th call, if known."""
        return None

    def inheritance(self, simulator: Any, signature: Signature, fit: Hashable) -> list[Run]:
        """The runs of earlier fits that this one learns from. `fit` tells it from those."""
        runner = simulator.runner
        return runner.recall_all(signature, runner.earlier_keys(signature, fit))

    # The methods from here to `open` do something only where runs are stored.

    def meet(self, simulator: Any, signature: Signature) -> None:
        """Called before each batch that is asked of a simulator."""

    def recall(self, simulator: Any, signature: Signature, key: str) -> Run | None:
        """A run that an earlier process paid for, the first time that it is asked for."""
        return None

    def is_new(self, simulator: Any, key: str) -> bool:
        """Whether this input has never been stored, not even as a failure."""
        return True

    def record(self, simulator: Any, key: str, run: Run) -> None:
        """Called with each attempt."""

    def running(self, simulator: Any) -> AbstractContextManager[None]:
        """Surrounds each batch of attempts."""
        return nullcontext()

    def start_over(self) -> None:
        """Called if the fit must begin again, with outputs of another shape."""

    def sequel(self) -> AbstractContextManager[Ledger]:
        """Opens a ledger for the runs that are bought after the fit."""
        return Ledger().open()

    @contextmanager
    def open(self) -> Iterator[Ledger]:
        with ExitStack() as stack:
            stack.callback(_current.reset, _current.set(self))
            with suppress(OSError):  # A solver may leave the working directory elsewhere.
                stack.enter_context(chdir(os.getcwd()))
            yield self


_current: ContextVar[Ledger | None] = ContextVar("ledger", default=None)


def open_ledger() -> Ledger | None:
    return _current.get()


def current_ledger() -> Ledger:
    return _current.get() or Ledger()
