"""The shapes of what goes into and comes out of a solver, and their flat form."""

import math
from collections import namedtuple
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .worker import Outputs


class UnusableOutputs(TypeError):
    """A solver's result has a form that no model can take."""


class Signature(NamedTuple):
    """Several arrays, as they lie in one float64 vector."""

    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[str, ...]
    names: tuple[str, ...] | None = None
    """None for a single array, empty for a tuple, or the names in a dict or a named tuple."""
    is_dict: bool = False

    @classmethod
    def of_inputs(cls, values: Sequence[Tensor]) -> Signature:
        dtypes = ("float64" if v.is_floating_point() else _integer_type(v) for v in values)
        return cls(tuple(tuple(value.shape) for value in values), tuple(dtypes), ())

    @property
    def size(self) -> int:
        return sum(math.prod(shape) for shape in self.shapes)

    def arrays(self, flat: np.ndarray) -> list[np.ndarray]:
        """New arrays from flat rows, keeping any leading dimensions."""
        ends = np.cumsum([math.prod(shape) for shape in self.shapes])[:-1]
        parts = zip(np.split(flat, ends, axis=-1), self.shapes, self.dtypes)
        return [part.reshape(flat.shape[:-1] + shape).astype(dtype) for part, shape, dtype in parts]

    def tensors(self, flat: Tensor) -> Any:
        """A tensor, tuple or dict from flat rows, keeping any leading dimensions."""
        parts = flat.split([math.prod(shape) for shape in self.shapes], -1)
        values = [part.reshape(flat.shape[:-1] + shape) for part, shape in zip(parts, self.shapes)]
        if self.names is None:
            return values[0]
        if self.is_dict:
            return dict(zip(self.names, values))
        return namedtuple("Outputs", self.names)(*values) if self.names else tuple(values)

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> Signature:
        shapes, dtypes, names, is_dict = fields
        return cls(
            tuple(map(tuple, shapes)),
            tuple(dtypes),
            None if names is None else tuple(names),
            is_dict,
        )


def _integer_type(value: Tensor) -> str:
    return "bool" if value.dtype == torch.bool else "int64"


def flatten_outputs(outputs: Outputs, rows: int | None) -> tuple[Signature, np.ndarray]:
    """What a solver returned, as flat rows. `rows` is None if it was given a single sample."""
    names, is_dict, arrays = outputs
    if any(np.iscomplexobj(array) for array in arrays):
        raise UnusableOutputs("The solver returned complex numbers. Return (u.real, u.imag).")
    if rows is None:
        arrays = [array[None] for array in arrays]
    elif any(array.shape[:1] != (rows,) for array in arrays):
        raise UnusableOutputs(
            f"A vectorised solver given {rows} samples must return arrays with a first dimension "
            f"of {rows}, but their shapes are {[array.shape for array in arrays]}."
        )
    shapes = tuple(array.shape[1:] for array in arrays)
    signature = Signature(shapes, ("float64",) * len(arrays), names, is_dict)
    return signature, np.concatenate([array.reshape(len(array), -1) for array in arrays], axis=1)
