"""Running a solver on several inputs, here or through an executor."""

import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import (
    BrokenExecutor,
    Executor,
    ThreadPoolExecutor,
    as_completed,
)
from typing import Any

import numpy as np

from ..errors import SimulatorError
from . import worker


def outcomes(
    fn: Callable[..., Any],
    jobs: list[list[np.ndarray]],
    executor: Executor | None,
    timeout: float | None,
) -> Iterator[tuple[int, Any]]:
    """Each job's position with its result or exception, as soon as it finishes."""
    if executor is None:
        for position, arrays in enumerate(jobs):
            yield position, worker.attempt(fn, arrays, timeout, "")
        return
    attempt: Callable[..., Any] = worker.attempt
    solver = fn
    if not isinstance(executor, ThreadPoolExecutor):
        attempt, solver = _ByValue(attempt), _ByValue(fn)
    pending = {
        executor.submit(attempt, solver, arrays, timeout, uuid.uuid4().hex): position
        for position, arrays in enumerate(jobs)
    }
    broken = None
    try:
        for future in as_completed(pending):
            position = pending.pop(future)
            if isinstance(error := future.exception(), BrokenExecutor):
                broken = error  # That says nothing about the input. Collect what did finish.
            else:
                yield position, error or future.result()
    except KeyboardInterrupt:
        for future, position in pending.items():
            if future.done() and not future.cancelled() and future.exception() is None:
                yield position, future.result()
        raise
    finally:
        for future in pending:
            future.cancel()
    if broken is not None:
        raise SimulatorError(
            "A worker process died, which makes its executor unusable. Finished runs are kept: set "
            "a new executor on the Simulator and fit again. A solver that can crash its process is "
            "safer in a subprocess, or on Dask, which replaces workers."
        ) from broken


class _ByValue:
    """Unpickles as the function itself, even one from a notebook, a lambda or a closure."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        import cloudpickle

        cloudpickle.register_pickle_by_value(worker)
        self.fn, self.payload = fn, cloudpickle.dumps(fn)

    def __call__(self, *args: Any) -> Any:
        return self.fn(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle

        return cloudpickle.loads, (self.payload,)
