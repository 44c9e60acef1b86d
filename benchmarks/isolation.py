"""Keep a measurement apart from earlier work, and from the solver's own time."""

import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np


def in_fresh_process[T](function: Callable[..., T], *args: Any) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


@dataclass
class Metered:
    """A solver that counts its runs and their time, in the same way for every method."""

    solver: Callable[..., np.ndarray]
    runs: int = 0
    seconds: float = 0.0

    def __call__(self, *inputs: np.ndarray) -> np.ndarray:
        return self.other(self.solver, *inputs)

    def other(self, function: Callable[..., np.ndarray], *inputs: np.ndarray) -> np.ndarray:
        """A call of another function, such as a Jacobian, that counts as a run too."""
        start = time.perf_counter()
        try:
            return function(*inputs)
        finally:
            self.runs += 1
            self.seconds += time.perf_counter() - start

    def own_clock(self) -> float:
        """A clock that stands still while the solver runs."""
        return time.perf_counter() - self.seconds
