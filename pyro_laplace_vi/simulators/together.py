"""Letting several solvers make their runs at the same time.

A task is a generator that yields whenever it needs a solver to run. All tasks are advanced to that
point, and their runs go out as one round.
"""

from collections.abc import Generator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from .execution import Batch, WorkerDied, as_plain_code, run_jobs
from .ledger import current_ledger


class Attempt(NamedTuple):
    simulator: Any
    keys: list[str]
    """One for each run."""
    are_new: bool
    """Whether it has runs that no earlier process has asked for."""
    batch: Batch


type Task[T] = Generator[Attempt, None, T]


def together[T](tasks: Sequence[Task[T]]) -> list[T]:
    """The result of each task."""
    results: dict[int, T] = {}
    while len(results) < len(tasks):
        attempts = []
        for index, task in enumerate(tasks):
            try:
                attempts += [] if index in results else [next(task)]
            except StopIteration as end:
                results[index] = end.value
        if attempts:
            _run(attempts)
    return [results[index] for index in range(len(tasks))]


def _run(attempts: list[Attempt]) -> None:
    ledger, simulators = current_ledger(), dict.fromkeys(attempt.simulator for attempt in attempts)
    count = sum(len(attempt.keys) for attempt in attempts)
    ledger.reserve(count, are_new=any(attempt.are_new for attempt in attempts))
    with ExitStack() as stack:
        for simulator in simulators:
            stack.enter_context(ledger.running(simulator))
        stack.enter_context(as_plain_code(int(attempts[0].keys[0][:15], 16)))
        try:
            run_jobs([attempt.batch for attempt in attempts])
        except WorkerDied:
            for simulator in simulators:
                simulator.runner.may_crash = True
            raise
