"""What runs on a worker. It is sent by value, so a worker needs neither torch nor this package."""

import threading
from collections.abc import Callable
from typing import Any


def attempt(fn: Callable[..., Any], arrays: list[Any], timeout: float | None, _nonce: str) -> Any:
    """The solver's result, or the exception that it raised.

    `_nonce` keeps an executor that memoises from answering a retry with the failure.
    """
    outcome: list[Any] = []

    def run() -> None:
        try:
            outcome.append(fn(*arrays))
        except (Exception, SystemExit) as error:
            outcome.append(error)

    if timeout is None:
        run()
    else:  # Timed here, the clock starts when the run does, on any executor.
        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        thread.join(timeout)
    return outcome[0] if outcome else TimeoutError(f"The run took over {timeout} s.")
