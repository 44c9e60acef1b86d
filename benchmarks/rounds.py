"""Counting the rounds of a fit: how often it waits for its solvers."""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

from pyro_laplace_vi.simulators import together


@contextmanager
def counted_rounds() -> Iterator[list[int]]:
    """Yields a list that gains the number of jobs in each round."""
    rounds, run_jobs = [], together.run_jobs

    def counted(batches: list) -> None:
        rounds.append(sum(len(batch.jobs) for batch in batches))
        run_jobs(batches)

    with patch.object(together, "run_jobs", counted):
        yield rounds
