"""Finished runs, so that none is paid for twice."""

import hashlib
import tempfile
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .. import budget
from .signature import Signature


class Run(NamedTuple):
    inputs: np.ndarray
    outputs: np.ndarray | None
    """None if every attempt failed."""
    signature: Signature | None
    """That of the outputs."""
    attempts: int


def key_of(signature: Signature, inputs: np.ndarray) -> str:
    return hashlib.sha256(repr(signature).encode() + inputs.tobytes()).hexdigest()[:32]


class Journal:
    """The successful runs of one version of a solver, by the hash of their inputs.

    Each run belongs to a period, such as one fit. The solver may have changed between two periods.
    """

    def __init__(self) -> None:
        self.runs: dict[str, Run] = {}
        self.periods: dict[str, int] = {}
        self.signatures: dict[str, Signature] = {}
        """That of each run's inputs."""
        self._held = 0

    def add(self, key: str, run: Run, period: int, signature: Signature) -> None:
        assert run.outputs is not None
        self.periods[key], self.signatures[key], self.runs[key] = period, signature, run
        self._held += run.outputs.size
        if self._held > budget.MAX_OUTPUT:
            self._move_to_disk()

    def keys_of(self, signature: Signature) -> list[str]:
        return [key for key, own in self.signatures.copy().items() if own == signature]

    def of_period(self, period: int, signature: Signature) -> Iterator[Run]:
        """The runs of one period that have inputs of this signature, latest first."""
        for key, run in reversed(self.runs.copy().items()):
            if self.periods[key] == period and self.signatures[key] == signature:
                yield run

    def merge(self, period: int, into: int) -> None:
        self.periods |= {key: into for key, own in self.periods.copy().items() if own == period}

    def forget(self, period: int) -> None:
        for key in [key for key, own in self.periods.copy().items() if own == period]:
            del self.runs[key], self.periods[key], self.signatures[key]

    def _move_to_disk(self) -> None:
        held = {k: r.outputs for k, r in self.runs.copy().items() if type(r.outputs) is np.ndarray}
        with tempfile.TemporaryFile() as file:
            for outputs in held.values():
                file.write(outputs.tobytes())
            file.flush()
            mapped = np.memmap(file, np.float64, "r")
        ends = np.cumsum([outputs.size for outputs in held.values()])
        for key, outputs in zip(held, np.split(mapped, ends[:-1])):
            self.runs[key] = self.runs[key]._replace(outputs=outputs)
        self._held = 0
