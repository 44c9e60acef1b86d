"""Measure pyro_laplace_vi beside its peers. Each command has its own --help."""

import argparse
import importlib
import pkgutil

from benchmarks import cache, commands

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument(
    "--cached-peers", action="store_true", help="reuse the peers' results from an earlier run"
)
parser.add_argument("command", choices=[m.name for m in pkgutil.iter_modules(commands.__path__)])
parser.add_argument("options", nargs=argparse.REMAINDER)
arguments = parser.parse_args()
cache.reuses_peers = arguments.cached_peers
# Import only the chosen command: on Linux a child's peak RSS starts at its parent's, so the
# commands that launch workers must not have torch loaded.
importlib.import_module(f"{commands.__name__}.{arguments.command}").main(arguments.options)
