"""Libraries that only some methods need."""

import importlib
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"This needs an optional library. Install it with: pip install {extra}"
        ) from error
