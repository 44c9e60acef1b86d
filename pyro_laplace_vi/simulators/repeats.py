"""Whether a solver still gives the results that it gave before."""

from collections.abc import Sequence

import numpy as np

from ..gaussian.differences import ROUNDING
from .journal import Run

# A repeated result may differ by float32's rounding, which depends on the processor, but only if
# that is small beside what the inputs change.
FLOAT32_ROUNDING, SHARE_OF_SPREAD = 1e-6, 1e-3
# Runs that were made elsewhere may have been written out with four digits.
TEXT_ROUNDING = 1e-3
# An old run of a random solver may be this many times as far from new ones as they are apart.
MAX_NOISE_RATIO = 8.0


def is_same_result(now: np.ndarray, runs: Sequence[Run], *, were_given: bool) -> bool:
    """Whether outputs are those of the first run."""
    before = np.array([run.outputs for run in runs[:8] if run.signature == runs[0].signature])
    sizes = np.abs(before[0])
    allowed = np.minimum(FLOAT32_ROUNDING * sizes, SHARE_OF_SPREAD * np.ptp(before, axis=0))
    allowed += (TEXT_ROUNDING if were_given else ROUNDING) * sizes.max()
    return bool((np.abs(now - before[0]) <= allowed).all())


def is_within_noise(before: np.ndarray, new: Sequence[np.ndarray]) -> bool:
    """Whether an old result could be one more draw like the new ones at the same inputs."""
    noise = np.linalg.norm(np.std(new, axis=0, ddof=1))
    return bool(np.linalg.norm(before - np.mean(new, axis=0)) < MAX_NOISE_RATIO * noise)
