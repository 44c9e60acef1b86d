"""Running a model in float64, whatever it was written for.

Curvature needs more digits than float32 has, so latents always enter a model as float64. These
contexts let them meet float32, integer and NumPy data as if the user had converted it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from .program import as_tensor

_NARROW = (torch.float32, torch.float16, torch.bfloat16)
_BUFFER_MAKERS = {
    f"{prefix}{kind}{suffix}"
    for kind in ("zeros", "ones", "empty", "full")
    for prefix, suffix in (("", ""), ("", "_like"), ("new_", ""))
}
_IN_PLACE_OPERATORS = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}


@contextmanager
def default_float64() -> Iterator[None]:
    previous = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)


class Promotion(TorchFunctionMode):
    """Widens the other operands of any operation that involves a float64 tensor.

    `copies` keeps the widened data between runs. Given a vmapped `anchor`, new float buffers are
    vmapped too, so that a model may fill them in place.
    """

    def __init__(
        self, copies: WeakIdKeyDictionary | None = None, anchor: Tensor | None = None
    ) -> None:
        super().__init__()
        self.copies = WeakIdKeyDictionary() if copies is None else copies
        self.anchor = anchor

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        if name in _BUFFER_MAKERS:
            return self._buffer(func(*args, **kwargs))
        if len(args) < 2:
            return func(*args, **kwargs)
        args = tuple(as_tensor(arg) if isinstance(arg, np.ndarray) else arg for arg in args)
        if name == "__setitem__" and _is_masked_fill(*args):
            return args[0].masked_fill_(*args[1:])  # vmap has no indexing by a varying mask.
        if name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__")):
            # The destination must stay the same tensor, so the sources take its type.
            return func(args[0], *(_like(arg, args[0]) for arg in args[1:]), **kwargs)
        dtypes = [arg.dtype for arg in args if isinstance(arg, Tensor)]
        if torch.float64 in dtypes:
            args = tuple(self._wide(arg) if _is_narrow(arg) else arg for arg in args)
        try:
            return func(*args, **kwargs)
        except RuntimeError as error:
            try:  # Products and losses refuse integer data.
                wide_args, wide_kwargs = tree_map_only(Tensor, self._wide, (args, kwargs))
                return func(*wide_args, **wide_kwargs)
            except (RuntimeError, IndexError):
                raise error from None

    def _wide(self, tensor: Tensor) -> Tensor:
        if tensor.dtype == torch.float64 or tensor.requires_grad:
            return tensor.double()
        version, copy = self.copies.get(tensor, (None, None))
        if version != tensor._version:
            copy = tensor.double()
            self.copies[tensor] = (tensor._version, copy)
        return copy

    def _buffer(self, buffer: Tensor) -> Tensor:
        if self.anchor is None or not buffer.is_floating_point():
            return buffer
        return self.anchor.new_zeros(buffer.shape) + buffer


def _is_masked_fill(destination: Tensor, index: Any, value: Any) -> bool:
    is_mask = isinstance(index, Tensor) and index.dtype == torch.bool
    return is_mask and index.shape == destination.shape and isinstance(value, int | float)


def _is_narrow(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in _NARROW


def _like(value: Any, destination: Any) -> Any:
    floats = all(isinstance(t, Tensor) and t.is_floating_point() for t in (value, destination))
    return value.to(destination.dtype) if floats else value
