"""Importing the package after Pyro: medians of 5 fresh processes."""

import compileall
import subprocess
import sys
from collections.abc import Iterator

import numpy as np

import pyro_laplace_vi
from benchmarks.output import Record

PROCESSES = 5
SCRIPT = """
from time import perf_counter
start = perf_counter()
import pyro
middle = perf_counter()
import pyro_laplace_vi
print(middle - start, perf_counter() - middle)
"""


def rows() -> Iterator[Record]:
    # As pip does. Otherwise a checkout without bytecode would be timed compiling itself.
    compileall.compile_dir(pyro_laplace_vi.__path__[0], quiet=1)
    outputs = (subprocess.check_output([sys.executable, "-c", SCRIPT]) for _ in range(PROCESSES))
    peer, ours = np.array([output.split() for output in outputs], dtype=float).T
    yield {
        "import pyro, s": np.median(peer),
        "import pyro_laplace_vi, s": np.median(ours),
        "share": f"{np.median(ours / peer):.1%}",
    }
