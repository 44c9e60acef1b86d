"""A hash that changes when a solver may have."""

import ast
import hashlib
import inspect
import textwrap
from functools import partial
from typing import Any

import numpy as np
import torch

MAX_DEPTH = 4


def fingerprint(fn: Any) -> str:
    """Covers the code, less comments and layout, its bound arguments, and the floats, arrays and
    functions that it reads."""
    return hashlib.sha256(repr(_describe(fn, MAX_DEPTH)).encode()).hexdigest()[:16]


def _describe(value: Any, depth: int) -> Any:
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().numpy()
    if isinstance(value, np.ndarray) and value.dtype != object:
        return hashlib.sha256(value.tobytes()).hexdigest()
    if isinstance(value, int | float | str | np.number):
        return value
    if isinstance(value, tuple):
        return [_describe(part, depth) for part in value]
    if not callable(value) or not depth:
        return None  # Lists, dicts and the like are often logs that change as the solver runs.
    if isinstance(value, partial):
        return _describe((value.func, *value.args, *value.keywords.items()), depth - 1)
    if inspect.isclass(value):
        return value.__qualname__
    if inspect.isfunction(value):
        names = inspect.getclosurevars(value)
        defaults = _describe(value.__defaults__ or (), depth - 1)
        return _source(value), defaults, _surroundings({**names.globals, **names.nonlocals}, depth)
    owner = getattr(value, "__self__", value)
    if isinstance(owner, np.ndarray):
        return _describe(owner, depth)
    code = value if inspect.isroutine(value) else type(value)
    state = {} if inspect.ismodule(owner) else getattr(owner, "__dict__", {})
    return _source(code), getattr(value, "__name__", None), _surroundings(state, depth)


def _surroundings(names: dict[str, Any], depth: int) -> list[Any]:
    # Here integers and strings are mostly counters, switches and paths, which differ between runs.
    kept = [name for name in sorted(names) if not isinstance(names[name], int | str | None)]
    return [(name, _describe(names[name], depth - 1)) for name in kept]


def _source(code: Any) -> str:
    try:
        return ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(code))))
    except (OSError, TypeError, SyntaxError):
        compiled = getattr(code, "__code__", None)
        constants = [c for c in getattr(compiled, "co_consts", ()) if not inspect.iscode(c)]
        return repr((code.__qualname__, getattr(compiled, "co_code", None), constants))
