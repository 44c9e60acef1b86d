"""Running a solver on several inputs, here or through an executor."""

import inspect
import io
import pickle
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import (
    BrokenExecutor,
    CancelledError,
    Executor,
    Future,
    ThreadPoolExecutor,
    wait,
)
from contextlib import contextmanager, suppress
from functools import partial
from queue import SimpleQueue
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from pyro import poutine

from ..errors import SimulatorStopped
from . import worker

Keep = Callable[[int, worker.Outputs | BaseException], None]
"""Takes a job's position and its outcome, as soon as that is known."""


class WorkerDied(SimulatorStopped):
    """The solver may have crashed a worker's process."""


class JobSettings(NamedTuple):
    """The arguments of `worker.attempt` that all of a batch's jobs share."""

    timeout: float | None
    isolate: bool
    owner: str | None


class Batch(NamedTuple):
    """Some jobs of one solver."""

    fn: Callable[..., Any]
    jobs: list[list[np.ndarray]]
    executor: Executor | None
    settings: JobSettings
    keep: Keep


@contextmanager
def as_plain_code(seed: int) -> Iterator[None]:
    """Let a user's solver run as it would outside a fit, and keep it from the fit's draws."""
    with (
        torch.random.fork_rng(devices=[]),
        torch.inference_mode(False),
        torch.enable_grad(),
        poutine.block(),
    ):
        torch.default_generator.manual_seed(seed)
        yield


def run_jobs(batches: Sequence[Batch]) -> None:
    """Send all the jobs off, run those that have no executor, and then wait for the others.

    However this ends, `keep` gets every run that finishes, even one that finishes later.
    """
    faults: list[BaseException] = []
    pending: dict[Future, Callable[[Any], None]] = {}
    finished: SimpleQueue[Future] = SimpleQueue()

    def collect(future: Future) -> None:
        error = CancelledError() if future.cancelled() else future.exception()
        if isinstance(error, BrokenExecutor | CancelledError | KeyboardInterrupt):
            faults.append(error)
            return
        outcome = error or future.result()
        pending[future](pickle.loads(outcome) if isinstance(outcome, bytes) else outcome)

    def collect_late(future: Future) -> None:
        with suppress(OSError):  # The disk may be full. The run is in memory by then.
            collect(future)

    try:
        for fn, jobs, executor, settings, keep in batches:
            if executor is not None:
                submit = _submitter(fn, executor, settings)
                for position, arrays in enumerate(jobs):
                    pending[future := submit(arrays)] = partial(keep, position)
                    future.add_done_callback(finished.put)
        for fn, jobs, executor, settings, keep in batches:
            for position, arrays in enumerate(jobs if executor is None else ()):
                keep(position, worker.attempt(fn, arrays, *settings._replace(owner=None)))
        while pending:
            collect(future := finished.get())
            del pending[future]
            if faults and isinstance(faults[-1], KeyboardInterrupt):
                raise faults[-1]
    except BaseException as error:
        started = [future for future in pending if not future.cancel()]
        if not isinstance(error, KeyboardInterrupt):
            wait(started)
        for future in started:
            future.add_done_callback(collect_late)
        raise
    if faults:
        raise _explained(faults[0]) from faults[0]


def _explained(fault: BaseException) -> SimulatorStopped:
    if isinstance(fault, BrokenExecutor):
        return WorkerDied(
            "A worker process died, which makes its executor unusable. Finished runs are kept: set "
            "a new executor on the Simulator and fit again. The runs that were under way are then "
            "repeated in processes of their own, where a crash counts as a failed run."
        )
    return SimulatorStopped(
        "The executor cancelled a run, as it does when it is shut down or its cluster restarts. "
        "Finished runs are kept: fit again, with a working executor on the Simulator."
    )


def _submitter(
    fn: Callable[..., Any], executor: Executor, settings: JobSettings
) -> Callable[[list[np.ndarray]], Future]:
    is_local = isinstance(executor, ThreadPoolExecutor)
    if not is_local:
        attempt, fn = _ByValue(worker.attempt_remotely), _solver_by_value(fn, executor)

    def submit(arrays: list[np.ndarray]) -> Future:
        try:
            if is_local:
                return executor.submit(worker.attempt, fn, arrays, *settings)
            return executor.submit(attempt, uuid.uuid4().hex, fn, arrays, *settings)
        except Exception as error:
            raise SimulatorStopped(
                f"The Simulator's executor takes no runs: {error!r}. Finished runs are kept: set "
                "a new executor on the Simulator and fit again."
            ) from error

    return submit


class _ByValue:
    """Unpickles as the function itself, even one from a notebook, a lambda or a closure."""

    def __init__(self, fn: Callable[..., Any], recipe: tuple[Any, ...] | None = None) -> None:
        self.fn, self.recipe = fn, recipe or (pickle.loads, (_dumps(fn),))

    def __call__(self, *args: Any) -> Any:
        return self.fn(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.recipe


def _solver_by_value(fn: Callable[..., Any], executor: Executor) -> _ByValue:
    """A function of the main script is sent with this process's values of the script's globals.

    Those that a pool's initializer touches must be the worker's own.
    """
    import cloudpickle

    functions = _script_functions(getattr(executor, "_initializer", None))
    if not functions:
        return _ByValue(fn)
    namespace, names = functions[0].__globals__, set[str]()
    for function in functions:
        _names_used(function.__code__, namespace, names)
    classes = {id(namespace[n]): n for n in names if inspect.isclass(namespace.get(n))}

    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, value: Any) -> str | None:
            return classes.get(id(value))  # Sent by value, it would overwrite the worker's.

    # Functions that are pickled together share their globals, so this one gives access to them.
    script = FunctionType((lambda: None).__code__, namespace)
    Pickler(payload := io.BytesIO()).dump((fn, script))
    # A worker finds its copy of the script's globals through any function that it can import.
    importable = next((f for f in functions if "<" not in f.__qualname__), None)
    return _ByValue(fn, (_ByValue(worker.unpack_solver), (payload.getvalue(), importable, names)))


def _script_functions(value: Any) -> list[Any]:
    """The functions of the main script that calling a function, method or object may run."""
    if isinstance(value, partial):
        return _script_functions(value.func)
    owner = getattr(value, "__self__", value)
    members = vars(owner if inspect.isclass(owner) else type(owner)).values()
    functions = (getattr(member, "__func__", member) for member in [value, *members])
    return [f for f in functions if inspect.isfunction(f) and f.__module__ == "__main__"]


def _names_used(code: CodeType, namespace: dict[str, Any], found: set[str]) -> set[str]:
    """The names in some code, and in the functions of the same script that it calls."""
    inner = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    for name in set(code.co_names) - found:
        found.add(name)
        inner += [function.__code__ for function in _script_functions(namespace.get(name))]
    for part in inner:
        _names_used(part, namespace, found)
    return found


def _dumps(value: Any) -> bytes:
    import cloudpickle

    cloudpickle.register_pickle_by_value(worker)
    return cloudpickle.dumps(value)
