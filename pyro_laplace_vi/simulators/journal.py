"""Finished runs, so that none is paid for twice."""

import hashlib
from typing import NamedTuple

import numpy as np

from .signature import Signature

# Past this many bytes of runs in memory, the oldest are forgotten.
MAX_BYTES = 2**31


class Run(NamedTuple):
    inputs: np.ndarray
    outputs: np.ndarray | None
    """None if every attempt failed."""
    signature: Signature | None
    """That of the outputs."""
    attempts: int


def key_of(signature: Signature, inputs: np.ndarray) -> str:
    return hashlib.sha256(repr(signature).encode() + inputs.tobytes()).hexdigest()[:32]


class Journal(dict[str, Run]):
    """Runs by the hash of their inputs."""

    held = 0

    def add(self, key: str, run: Run) -> None:
        self[key] = run
        self.held += _size(run)
        while self.held > MAX_BYTES:
            self.held -= _size(self.pop(next(iter(self))))


def _size(run: Run) -> int:
    return 500 + run.inputs.nbytes + (0 if run.outputs is None else run.outputs.nbytes)
