"""Plain `fit` in this process, with its time and its warnings."""

import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from benchmarks.output import Record
from benchmarks.scores import NUM_DRAWS
from pyro_laplace_vi import Result, fit

DTYPES = {"float32": torch.float32, "float64": torch.float64}


class Trial(NamedTuple):
    result: Result
    seconds: float
    messages: list[str]  # of the warnings

    @property
    def warned(self) -> bool:
        return bool(self.messages)

    def record(self) -> Record:
        return {
            "seconds": self.seconds,
            "status": self.result.status.value,
            "warned": self.warned,
            "warnings": " ".join(self.messages),
        }


def try_fit(model: Callable[..., None], *args: Any, seed: int) -> Trial:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        start = time.perf_counter()
        result = fit(model, *args, seed=seed, progress=False)
        seconds = time.perf_counter() - start
    return Trial(result, seconds, [str(warning.message) for warning in caught])


def held_draws(result: Result) -> int:
    """How many draws to score. Asking for more than a correction holds would run it again."""
    is_corrected = "corrected" in result.reason
    return min(NUM_DRAWS, result.diagnosis.num_draws) if is_corrected else NUM_DRAWS
