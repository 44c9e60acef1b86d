"""The rise in peak memory over one call."""

import ctypes
import gc
import re
from contextlib import suppress
from math import nan
from pathlib import Path


def reset_peak() -> None:
    gc.collect()
    with suppress(OSError):
        # Memory that the allocator has kept could be reused without raising the peak.
        ctypes.CDLL("libc.so.6").malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")


def peak_mb() -> float:
    """NaN except on Linux."""
    status = Path("/proc/self/status")
    if not status.exists():
        return nan
    return int(re.search(r"VmHWM:\s*(\d+)", status.read_text())[1]) * 1024 / 1e6
