"""The Python in the manual runs as it is written, and its reference is that of the code."""

import os
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

import pyro_laplace_vi
from docs import make_api
from tests.simulators.test_simulator import umbridge_server

ROOT = Path(__file__).parents[1]
EXAMPLE_SERVER = "http://127.0.0.1:4242"


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if code_of(page)]


def test_the_api_reference_is_current_and_whole():
    text = make_api.PAGE.read_text()
    assert text == make_api.page(), "Run python docs/make_api.py."
    assert set(re.findall(r"^### (\w+)$", text, re.M)) == set(pyro_laplace_vi.__all__)
    assert "**options" not in text


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_pages_examples_run(page, tmp_path):
    code = code_of(page)
    if "def model(" not in code:  # It continues the README's example.
        code = code_of(ROOT / "README.md") + code
    with ExitStack() as stack:
        if EXAMPLE_SERVER in code:  # Ours is on whichever port is free.
            decay = "[a * math.exp(-b * 2 * i / 11) for i in range(12)]"
            code = code.replace(EXAMPLE_SERVER, stack.enter_context(umbridge_server(decay)))
        # Run as a notebook runs it: new processes do not import it again.
        command = [sys.executable, "-c", code]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        ended = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
    assert ended.returncode == 0, ended.stderr
    assert "ConvergenceWarning" not in ended.stderr
