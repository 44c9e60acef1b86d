"""Measure one fit in a fresh process.

The worker imports this module before its timed fit, so it must stay free of heavy imports.
"""

import multiprocessing
import pkgutil
import resource
import signal
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from math import nan

from benchmarks import methods
from benchmarks.cache import peer_result
from benchmarks.problems import Problem
from benchmarks.scores import Errors, Moments, moment_errors, site_moments

TIMED_OUT = "timed out"
_RSS_UNITS_PER_GB = 1e9 if sys.platform == "darwin" else 1e9 / 1024


def peak_memory_gb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / _RSS_UNITS_PER_GB


@dataclass(frozen=True)
class Job:
    load_problem: Callable[[], Problem]  # called in the worker, so large data are never copied
    method: str
    seed: int = 0
    warm_fit: bool = False
    time_limit: int = 0  # seconds for the first fit; 0 for no limit


@dataclass(frozen=True)
class Measurement:
    status: str
    converged: bool | None = None
    seconds: float = nan
    warm_seconds: float = nan
    process_seconds: float = nan  # from the launch to the end of the first fit
    peak_gb: float = nan  # up to the end of the first fit
    moments: dict[str, Moments] | None = None

    def record(self, reference: Mapping[str, Moments] | None) -> dict[str, object]:
        """A flat row of results, with errors in place of the moments."""
        row = vars(self).copy()
        moments = row.pop("moments")
        errors = moment_errors(moments, reference) if moments and reference else Errors(nan, nan)
        return row | errors._asdict()


def measure(job: Job) -> Measurement:
    return _measure(job) if methods.METHODS[job.method].is_ours else peer_result(_measure, job)


def _measure(job: Job) -> Measurement:
    """A job that fails gets a status, so that the jobs after it still run."""
    launched = time.time()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        work = pool.submit(_work, job, launched)
        error = work.exception()
    if error is None:
        return work.result()
    if 0 < job.time_limit < time.time() - launched:
        return Measurement(TIMED_OUT)
    return Measurement(f"failed: {error!r}")


def _work(job: Job, launched: float) -> Measurement:
    method = methods.METHODS[job.method]
    fit = pkgutil.resolve_name(f"{methods.__name__}.{method.prepare}")(job.load_problem())

    # Left unhandled, the alarm ends the process even in the middle of a compiled loop.
    signal.alarm(job.time_limit)
    fitted, seconds = _timed(fit, job.seed)
    signal.alarm(0)
    process_seconds = time.time() - launched
    peak_gb = peak_memory_gb()

    moments = site_moments(fitted.draw())
    warm_seconds = _timed(fit, job.seed)[1] if job.warm_fit and method.warms_up else nan
    return Measurement(
        fitted.status, fitted.converged, seconds, warm_seconds, process_seconds, peak_gb, moments
    )


def _timed(fit: methods.Fit, seed: int) -> tuple[methods.Fitted, float]:
    start = time.perf_counter()
    return fit(seed), time.perf_counter() - start
