"""Measure one fit in a fresh process.

The worker imports this module before its timed fit, so it must stay free of heavy imports.
"""

import multiprocessing
import os
import pkgutil
import resource
import signal
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from math import nan
from typing import Any

from benchmarks import methods
from benchmarks.cache import peer_result
from benchmarks.isolation import in_fresh_process
from benchmarks.problems import Problem
from benchmarks.scores import Errors, Moments, moment_errors, site_moments

TIMED_OUT = "timed out"
MIN_EFFECTIVE_SIZE = 400
OUTRUN = 3  # A metric that is this many times slower than an adequate one is given up.
_METHODS = methods.METHODS | methods.REGRESSION_METHODS
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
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
    threads: int = 0  # for BLAS and OpenMP; 0 for the libraries' defaults


@dataclass(frozen=True)
class Measurement:
    status: str
    converged: bool | None = None
    seconds: float = nan
    warm_seconds: float = nan
    process_seconds: float = nan  # from the launch to the end of the first fit
    peak_gb: float = nan  # up to the end of the first fit
    moments: dict[str, Moments] | None = None
    warned: bool | None = None

    def record(self, reference: Mapping[str, Moments] | None) -> dict[str, object]:
        """A flat row of results, with errors in place of the moments."""
        row = vars(self).copy()
        moments = row.pop("moments")
        errors = moment_errors(moments, reference) if moments and reference else Errors(nan, nan)
        return row | errors._asdict()


@dataclass(frozen=True)
class Sampling(Measurement):
    """One run of a compiled sampler. Its ``seconds`` leave out the compilation."""

    metric: str = "-"
    seed: int = 0
    compile_seconds: float = nan
    effective_size: float = nan


def measure(job: Job) -> Measurement:
    return _measure(job) if _METHODS[job.method].is_ours else peer_result(_measure, job)


def _measure(job: Job) -> Measurement:
    """A job that fails gets a status, so that the jobs after it still run."""
    launched = time.time()
    with (
        _threads(job.threads),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        work = pool.submit(_work, job, launched)
        error = work.exception()
    if error is None:
        return work.result()
    if 0 < job.time_limit < time.time() - launched:
        return Measurement(TIMED_OUT)
    return Measurement(f"failed: {error!r}")


@contextmanager
def _threads(count: int) -> Iterator[None]:
    """Limit the processes that start inside. Their libraries read the variables as they load."""
    saved = os.environ.copy()
    os.environ.update(dict.fromkeys(_THREAD_VARIABLES if count else (), str(count)))
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(saved)


def _work(job: Job, launched: float) -> Measurement:
    method = _METHODS[job.method]
    fit = _prepare(method.prepare, job.load_problem)

    # Left unhandled, the alarm ends the process even in the middle of a compiled loop.
    signal.alarm(job.time_limit)
    fitted, seconds = _timed(fit, job.seed)
    signal.alarm(0)
    process_seconds = time.time() - launched
    peak_gb = peak_memory_gb()

    moments = _moments(fitted)
    warm_seconds = _timed(fit, job.seed)[1] if job.warm_fit and method.warms_up else nan
    times = seconds, warm_seconds, process_seconds
    return Measurement(fitted.status, fitted.converged, *times, peak_gb, moments, fitted.warned)


def measure_sampler(
    load_problem: Callable[[], Problem], sampler: str, seeds: int
) -> list[Sampling]:
    """Compile once in a fresh process, and then run each of the sampler's metrics on each seed."""
    try:
        return peer_result(_measure_sampler, load_problem, sampler, seeds)
    except Exception as error:  # As in `_measure`, the jobs after this one should still run.
        return [Sampling(f"failed: {error!r}")]


def _measure_sampler(
    load_problem: Callable[[], Problem], sampler: str, seeds: int
) -> list[Sampling]:
    return in_fresh_process(_sample, load_problem, sampler, seeds)


def _sample(load_problem: Callable[[], Problem], sampler: str, seeds: int) -> list[Sampling]:
    fits, compile_seconds = _timed(_prepare(methods.SAMPLERS[sampler], load_problem))
    runs: list[Sampling] = []
    for seed in range(seeds):
        for metric, fit in list(fits.items()):
            try:
                with _time_limit(_patience(metric, runs)):
                    fitted, seconds = _timed(fit, seed)
            except TimeoutError:
                del fits[metric]
                runs = [run for run in runs if run.metric != metric]
                continue
            runs.append(
                Sampling(
                    fitted.status,
                    seconds=seconds,
                    moments=_moments(fitted),
                    metric=metric,
                    seed=seed,
                    compile_seconds=compile_seconds,
                    effective_size=fitted.effective_size(),
                )
            )
    return runs


def _patience(metric: str, runs: list[Sampling]) -> float:
    """The seconds after which a metric has clearly lost to another, or 0 if none is adequate."""
    others = [run for run in runs if run.metric != metric]
    if others and all(run.effective_size >= MIN_EFFECTIVE_SIZE for run in others):
        return OUTRUN * max(run.seconds for run in others)
    return 0.0


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """Raise ``TimeoutError`` inside after that long. A limit of 0 is none."""

    def expire(*_: object) -> None:
        raise TimeoutError

    signal.signal(signal.SIGALRM, expire)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def _prepare(name: str, load_problem: Callable[[], Problem]) -> Any:
    return pkgutil.resolve_name(f"{methods.__name__}.{name}")(load_problem())


def _moments(fitted: methods.Fitted) -> dict[str, Moments] | None:
    return site_moments(fitted.draw()) if fitted.draw else fitted.moments


def _timed[T](function: Callable[..., T], *args: Any) -> tuple[T, float]:
    start = time.perf_counter()
    return function(*args), time.perf_counter() - start
