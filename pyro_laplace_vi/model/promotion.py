"""Running a model in float64, whatever it was written for.

Curvature needs more digits than float32 has, so latents always enter a model as float64. These
contexts let them meet float32, integer and NumPy data as if the user had converted it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ..private_api import tree_map_only, version_of
from .data import as_array, as_tensor, hides_entries

_NARROW = (torch.float32, torch.float16, torch.bfloat16)
_NARROW_INTEGERS = (torch.int8, torch.uint8, torch.int16, torch.int32, torch.uint16, torch.uint32)
_CONVERTERS = {"tensor", "as_tensor", "asarray", "new_tensor"}
_BUFFER_MAKERS = {
    f"{prefix}{kind}{suffix}"
    for kind in ("zeros", "ones", "empty", "full")
    for prefix, suffix in (("", ""), ("", "_like"), ("new_", ""))
} | {"new"}
_IN_PLACE_OPERATORS = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}


@contextmanager
def default_float64() -> Iterator[None]:
    previous = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)


class Copies(WeakIdKeyDictionary):
    """Data widened to float64, kept between runs.

    A write through NumPy goes unnoticed here, so whoever starts a new step must clear this.
    """

    has_widened = False
    """Whether any float32 number has taken part, with its rounding error."""

    def wide(self, tensor: Tensor) -> Tensor:
        self.has_widened |= _is_narrow(tensor)
        if tensor.dtype == torch.float64 or tensor.requires_grad:
            return tensor.double()
        version, copy = self.get(tensor, (None, None))
        if copy is None or version != version_of(tensor):
            copy = tensor.double()
            self[tensor] = (version_of(tensor), copy)
        return copy


class Promotion(TorchFunctionMode):
    """Widens the other operands of any operation that involves a float64 tensor.

    :param anchor: If it is vmapped, so are new float buffers, which a model may then fill in place.
    :param hides_float32: Narrow tensors claim to be float64 already. Some modules, such as
        `nn.GRU`, refuse an input whose dtype is not that of their weights.
    """

    def __init__(
        self,
        copies: Copies | None = None,
        anchor: Tensor | None = None,
        *,
        hides_float32: bool = False,
    ) -> None:
        super().__init__()
        self.copies = Copies() if copies is None else copies
        self.anchor, self.hides_float32 = anchor, hides_float32
        self.has_unmasked = False

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        if name in _BUFFER_MAKERS:
            return self._buffer(func(*args, **kwargs))
        if name in _CONVERTERS and args and (array := as_array(args[-1])) is not None:
            self.has_unmasked |= hides_entries(args[-1])
            return func(*args[:-1], array, **kwargs)
        if self.hides_float32 and getattr(func, "__self__", None) is Tensor.dtype:
            return torch.float64 if _is_narrow(args[0]) else func(*args)
        if len(args) < 2:
            return func(*args, **kwargs)
        args = tuple(arg if isinstance(arg, Tensor) else _with_tensors(arg) for arg in args)
        if name == "__setitem__" and _is_masked_fill(*args):
            return args[0].masked_fill_(*args[1:])  # vmap has no indexing by a varying mask.
        if name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__")):
            # The destination must stay the same tensor, so the sources take its type.
            return _forgivingly(func, args[:1], [_like(arg, args[0]) for arg in args[1:]], kwargs)
        dtypes = [arg.dtype for arg in args if isinstance(arg, Tensor)]
        if torch.float64 in dtypes:
            args = tuple(self.copies.wide(arg) if _is_narrow(arg) else arg for arg in args)
        return _forgivingly(func, (), args, kwargs, self.copies.wide)

    def _buffer(self, buffer: Tensor) -> Tensor:
        if self.anchor is None or not buffer.is_floating_point():
            return buffer
        return self.anchor.new_zeros(buffer.shape) + buffer


def _forgivingly(
    func: Callable, fixed: tuple, args: Any, kwargs: dict, widen: Callable | None = None
) -> Any:
    """Call `func`. If it refuses, try it on ordinary tensors, and then on widened ones."""
    try:
        return func(*fixed, *args, **kwargs)
    except (RuntimeError, IndexError) as error:
        for convert in filter(None, [_ordinary, widen]):  # Products and losses refuse integers.
            args, kwargs = tree_map_only(Tensor, convert, (args, kwargs))
            with suppress(RuntimeError, IndexError):
                return func(*fixed, *args, **kwargs)
        raise error from None


def _ordinary(tensor: Tensor) -> Tensor:
    """Narrow integers cannot index, and autograd cannot keep what `inference_mode` has made."""
    if tensor.dtype in _NARROW_INTEGERS:
        return tensor.long()
    return tensor.clone() if tensor.is_inference() else tensor


def _with_tensors(arg: Any) -> Any:
    """An operand, or a tuple of indices, with tensors in place of NumPy and pandas data."""
    return tuple(map(as_tensor, arg)) if type(arg) is tuple else as_tensor(arg)


def _is_masked_fill(destination: Tensor, index: Any, value: Any) -> bool:
    is_mask = isinstance(index, Tensor) and index.dtype == torch.bool
    return is_mask and index.shape == destination.shape and isinstance(value, int | float)


def _is_narrow(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in _NARROW


def _like(value: Any, destination: Any) -> Any:
    floats = all(isinstance(t, Tensor) and t.is_floating_point() for t in (value, destination))
    return value.to(destination.dtype) if floats else value
