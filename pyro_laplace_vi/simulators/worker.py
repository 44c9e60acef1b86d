"""What runs on a worker. It is sent by value, so a worker needs neither torch nor this package."""

import ctypes
import os
import pickle
import signal
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np

Outputs = tuple[tuple[str, ...] | None, bool, list[np.ndarray]]
"""A solver's result as plain data: the parts' names, whether they were a dict, and the parts."""


class TimeIsUp(BaseException):
    """Ends a run. A solver's own `except Exception` does not catch it."""


def attempt(
    fn: Callable[..., Any],
    arrays: list[Any],
    timeout: float | None,
    isolate: bool = False,
    owner: str | None = None,
) -> Outputs | BaseException:
    """A copy of the solver's result, or the exception that it raised.

    :param isolate: Run in a child process, so that a crash ends only that.
    :param owner: Names the simulator, if other threads may be running it at the same time.
    """
    call: Callable[[], Any] = partial(fn, *arrays)
    if timeout is not None:  # Timed here, the clock starts when the run does, on any executor.
        call = partial(_within, timeout, call)
    try:
        if isolate and hasattr(os, "fork"):
            return _in_child(call)
        return copy_of(call()) if owner is None else _taking_turns(call, owner)
    except (Exception, SystemExit) as error:
        return error


def attempt_remotely(_nonce: str, *args: Any) -> bytes:
    """`_nonce` keeps an executor that memoises from answering a retry with the failure."""
    return _pickled(attempt(*args))


def copy_of(result: Any) -> Outputs:
    """The solver may write its next result into the same memory."""
    names, parts = _split(result)
    if result is None:
        raise ValueError("The solver returned None.")
    dtypes = [np.complex128 if np.iscomplexobj(part) else np.float64 for part in parts]
    arrays = [np.array(_unmasked(part), dtype) for part, dtype in zip(parts, dtypes)]
    return names, isinstance(result, dict), arrays


def _unmasked(part: Any) -> Any:
    return np.where(part.mask, np.nan, part) if type(part).__name__ == "MaskedArray" else part


def _split(result: Any) -> tuple[tuple[str, ...] | None, list[Any]]:
    names, parts = None, [result]
    if isinstance(result, dict):
        names, parts = tuple(result), list(result.values())
    elif isinstance(result, tuple):
        names, parts = getattr(result, "_fields", ()), list(result)
    return names, [p.detach().cpu().numpy() if hasattr(p, "detach") else p for p in parts]


def _taking_turns(call: Callable[[], Any], owner: str) -> Outputs:
    """Run one at a time until it is clear that threads do not share the solver's output arrays."""
    # Each task brings its own copy of this module, so what must outlast a task is kept elsewhere.
    shared = sys.modules.setdefault("_pyro_laplace_vi_turns", ModuleType("_pyro_laplace_vi_turns"))
    state = vars(shared).setdefault(owner, {"lock": threading.Lock(), "last": None, "free": False})
    with state["lock"]:
        if not state["free"]:
            result = call()
            outputs, thread = copy_of(result), threading.get_ident()
            roots = [_root(part) for part in _split(result)[1] if isinstance(part, np.ndarray)]
            del result
            roots = _still_held(roots)
            last_thread, last_roots = state["last"] or (thread, [])
            overlaps = any(np.may_share_memory(new, old) for new in roots for old in last_roots)
            state["free"] = not roots or (thread != last_thread and not overlaps)
            state["last"] = None if state["free"] else (thread, roots)
            return outputs
    return copy_of(call())


def _root(array: np.ndarray) -> np.ndarray:
    return _root(array.base) if isinstance(array.base, np.ndarray) else array


def _still_held(roots: list[np.ndarray]) -> list[np.ndarray]:
    """Let go of arrays, and return those whose memory something else still refers to."""
    borrowed = [root for root in roots if not root.flags.owndata]
    references = [weakref.ref(root) for root in roots if root.flags.owndata]
    roots.clear()
    return borrowed + [root for reference in references if (root := reference()) is not None]


def _within(seconds: float, call: Callable[[], Any]) -> Any:
    """Stop a run that takes too long, so that it cannot go on beside the next one."""
    has_alarms = hasattr(signal, "setitimer")
    can_interrupt = has_alarms and threading.current_thread() is threading.main_thread()
    try:
        return (_until_alarm if can_interrupt else _in_thread)(seconds, call)
    except TimeIsUp:
        raise TimeoutError(f"The run took over {seconds} s.") from None


def _until_alarm(seconds: float, call: Callable[[], Any]) -> Any:
    def ring(*_: Any) -> None:
        raise TimeIsUp

    handler = signal.signal(signal.SIGALRM, ring)
    earlier = signal.setitimer(signal.ITIMER_REAL, seconds, seconds)
    try:
        return call()
    finally:
        try:
            signal.setitimer(signal.ITIMER_REAL, *earlier)
        finally:
            signal.signal(signal.SIGALRM, handler or signal.SIG_DFL)


def _in_thread(seconds: float, call: Callable[[], Any]) -> Any:
    """No signal reaches a thread. It is sent an exception, which ends it at its next line."""
    results: list[Any] = []
    errors: list[BaseException] = []

    def run() -> None:
        try:
            results.append(call())
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(seconds)
    if results:
        return results.pop()
    if errors:
        raise errors[0]
    interrupt = ctypes.pythonapi.PyThreadState_SetAsyncExc
    interrupt(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(TimeIsUp))
    thread.join(seconds)
    raise TimeIsUp


def _in_child(call: Callable[[], Any]) -> Outputs | BaseException:
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            if "torch" in sys.modules:  # Its pool of threads does not survive a fork.
                sys.modules["torch"].set_num_threads(1)
            with open(writer, "wb") as pipe:
                pipe.write(_pickled(attempt(call, [], None)))
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb") as pipe:
        payload = pipe.read()
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status or not payload:
        return ChildProcessError(f"The solver ended its process, with exit status {status}.")
    return pickle.loads(payload)


def _pickled(outcome: Outputs | BaseException) -> bytes:
    """An exception that does not survive pickling would break a whole pool."""
    import cloudpickle

    if not isinstance(outcome, BaseException):
        return pickle.dumps(outcome)
    with suppress(Exception):
        pickle.loads(payload := cloudpickle.dumps(outcome))
        return payload
    return pickle.dumps(RuntimeError(repr(outcome)))


def unpack_solver(payload: bytes, initializer: Any, names: set[str]) -> Callable[..., Any]:
    """A solver that was sent by value, with the globals that the pool's initializer has set."""
    fn, script = pickle.loads(payload)
    here = getattr(initializer, "__globals__", {})
    script.__globals__.update({name: here[name] for name in names & here.keys()})
    return fn
