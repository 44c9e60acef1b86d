"""Measure pyro_laplace_vi beside its peers. Each command has its own --help."""

import argparse
import importlib
import pkgutil

from benchmarks import commands

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("command", choices=[m.name for m in pkgutil.iter_modules(commands.__path__)])
parser.add_argument("options", nargs=argparse.REMAINDER)
arguments = parser.parse_args()
# Import only the chosen command: on Linux a child's peak RSS starts at its parent's, so the
# commands that launch workers must not have torch loaded.
importlib.import_module(f"{commands.__name__}.{arguments.command}").main(arguments.options)
