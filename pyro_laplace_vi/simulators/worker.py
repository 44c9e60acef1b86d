"""What runs on a worker. It is sent by value, so a worker needs neither torch nor this package."""

import ctypes
import io
import os
import pickle
import signal
import sys
import threading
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
    """Run one at a time for as long as threads may share the memory of the solver's results."""
    # Each task brings its own copy of this module, so what must outlast a task is kept elsewhere.
    shared = sys.modules.setdefault("_pyro_laplace_vi_turns", ModuleType("_pyro_laplace_vi_turns"))
    first = {"lock": threading.Lock(), "last": None, "is_fresh": False, "is_safe": False}
    state = vars(shared).setdefault(owner, first)
    with state["lock"]:
        if not (state["is_fresh"] or state["is_safe"]):
            (outputs, held), thread = _copy_and_held(call), threading.get_ident()
            if held:
                last_thread, last_held = state["last"] or (thread, [])
                overlaps = any(_overlap(new, old) for new in held for old in last_held)
                state["is_safe"] = thread != last_thread and not overlaps
                state["last"] = thread, held
            state["is_fresh"] = state["last"] is None
            return outputs
    outputs, held = _copy_and_held(call)
    if held and not state["is_safe"]:
        state["is_fresh"], state["last"] = False, (threading.get_ident(), held)
        raise RuntimeError("The solver kept its result, which another thread may have changed.")
    return outputs


def _copy_and_held(call: Callable[[], Any]) -> tuple[Outputs, list[Any]]:
    """A copy of the result, and those of its lists and arrays that the solver still refers to."""
    result = call()
    outputs = copy_of(result)
    roots = list({id(root): root for root in map(_root, _split(result)[1])}.values())
    del result
    roots.append([])  # Nothing else refers to this one, so its count is the one to compare with.
    counts = [sys.getrefcount(root) for root in roots]
    return outputs, [
        root
        for root, count in zip(roots, counts)
        if isinstance(root, list | np.ndarray) and (count > counts[-1] or _is_borrowed(root))
    ]


def _root(part: Any) -> Any:
    """The array that owns a part's memory."""
    part = np.asarray(part) if hasattr(part, "__array__") else part
    return _root(part.base) if isinstance(getattr(part, "base", None), np.ndarray) else part


def _is_borrowed(root: Any) -> bool:
    return isinstance(root, np.ndarray) and not root.flags.owndata


def _overlap(new: Any, old: Any) -> bool:
    are_arrays = isinstance(new, np.ndarray) and isinstance(old, np.ndarray)
    return bool(np.may_share_memory(new, old)) if are_arrays else new is old


def _within(seconds: float, call: Callable[[], Any]) -> Any:
    """Stop a run that takes too long, so that it cannot go on beside the next one."""
    has_alarms = hasattr(signal, "setitimer")
    can_interrupt = has_alarms and threading.current_thread() is threading.main_thread()
    try:
        return (_until_alarm if can_interrupt else _in_thread)(seconds, call)
    except TimeIsUp:
        raise TimeoutError(f"The run took over {seconds} s.") from None


def _until_alarm(seconds: float, call: Callable[[], Any]) -> Any:
    import psutil

    process = psutil.Process()
    earlier_programs = set(process.children(recursive=True))

    def ring(*_: Any) -> None:
        for program in set(process.children(recursive=True)) - earlier_programs:
            with suppress(psutil.Error):
                program.kill()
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
    here = initializer.__globals__ if initializer else vars(sys.modules["__main__"])

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, name: str) -> Any:
            return here[name]

    fn, script = Unpickler(io.BytesIO(payload)).load()
    script.__globals__.update({name: here[name] for name in names & here.keys()})
    return fn
