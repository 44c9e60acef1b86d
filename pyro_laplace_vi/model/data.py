"""Users' data as tensors: NumPy arrays, masked arrays and pandas columns."""

import math
from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor

from .. import budget
from ..errors import ModelError
from ..private_api import is_deterministic, version_of
from .format_1 import IGNORES_MASKS

# Data are watched for changes at about this many entries, however large they are.
WATCHED_ENTRIES = 1024


def as_array(value: Any) -> np.ndarray | None:
    """Numeric data as an array that torch can use, or None for anything else.

    Masked entries become NaN, and named categories become their codes.
    """
    if isinstance(value, Tensor | np.generic | type) or not hasattr(value, "__array__"):
        return None
    array = np.asarray(value)
    if is_categorical(value) and is_text(value):
        array = _codes(value)
    if array.dtype.kind not in "biuf":
        return None
    if hides_entries(value):
        array = np.where(value.mask, np.nan, array)
    # Torch indexes only with wide integers. It takes unsigned bytes for a mask, which they may be.
    is_mask = array.dtype == np.uint8 and array.max(initial=0) <= 1
    dtype = np.int64 if array.dtype.kind in "iu" and not is_mask else array.dtype.newbyteorder("=")
    return np.require(array, dtype, ["C", "W"])


def as_tensor(value: Any) -> Any:
    """Numeric data as a tensor, sharing memory where it can. Anything else is unchanged."""
    if (array := as_array(value)) is None:
        return value
    tensor: Any = torch.as_tensor(array)
    if hides_entries(value):
        tensor.is_present = torch.as_tensor(~value.mask)  # `observe` reads it.
    return tensor


def private_copy(value: Any) -> Any:
    """Data that a result can keep, whatever the user does to theirs. Anything else is unchanged.

    A masked array gets NaN under its mask, so that no conversion can turn those entries into data.
    Very large data are not copied, which would double the memory that a fit needs.
    """
    if hides_entries(value) and (array := as_array(value)) is not None:
        return np.ma.array(array, mask=value.mask.copy())
    is_tensor = type(value) is Tensor and not value.requires_grad
    is_data = is_tensor or isinstance(value, np.ndarray) or hasattr(type(value), "iloc")
    if not is_data or math.prod(value.shape) > budget.MEMORY:
        return value
    return value.clone() if is_tensor else value.copy()


def hides_entries(value: Any) -> bool:
    is_masked = isinstance(value, np.ndarray) and isinstance(getattr(value, "mask", 0), np.ndarray)
    is_read = is_masked and value.dtype.names is None and not IGNORES_MASKS.get()
    return is_read and bool(value.mask.any())


def is_categorical(value: Any) -> bool:
    return hasattr(getattr(value, "dtype", None), "categories")


def is_text(value: Any) -> bool:
    """Whether it is a column of labels, such as names, whether or not it is a categorical one."""
    if is_categorical(value):
        return value.dtype.categories.dtype.kind not in "biuf"
    if getattr(getattr(value, "dtype", None), "kind", None) not in ("O", "U", "T"):
        return False
    return value.ndim == 1 and any(isinstance(entry, str) for entry in value)


def as_categorical(column: Any) -> Any:
    """A categorical series. Labels that have no order yet are sorted, as pandas sorts them."""
    import pandas as pd  # Importing it takes longer than most fits.

    return pd.Series(column).astype("category")


def _codes(column: Any) -> np.ndarray:
    codes = np.asarray(getattr(column, "cat", column).codes)
    if (codes < 0).any():
        name = getattr(column, "name", None)
        subject = "A categorical column" if name is None else f"The categorical column {name!r}"
        raise ModelError(
            f"{subject} has {(codes < 0).sum()} "
            "missing values. Drop those rows, or give them a category of their own."
        )
    return codes


def observe(msg: dict[str, Any]) -> None:
    """Make a site's data a tensor, and mask out whatever a NumPy mask hides in them."""
    msg["value"] = as_tensor(msg["value"])
    present, fn = getattr(msg["value"], "is_present", None), msg["fn"]
    if present is None or is_deterministic(msg):
        return
    joined = 0
    while isinstance(fn, dist.Independent):
        fn, joined = fn.base_dist, joined + fn.reinterpreted_batch_ndims
    if fn.event_dim:  # An event with only some entries masked keeps its NaN, and is refused.
        present = present.flatten(-fn.event_dim).any(-1)
    # Any value that counts will do in place of the NaN, which would spoil the gradient.
    counted = present[(..., *[None] * fn.event_dim)]
    filler = msg["value"][present][0] if present.any() else 0.0
    msg.update(value=msg["value"].where(counted, filler), fn=fn.mask(present).to_event(joined))


def signature_of(value: Any) -> tuple[Any, ...]:
    """An argument's shape, and then what changes whenever the argument does."""
    if isinstance(value, bool | int | float | str | None):
        return type(value), value
    return getattr(value, "shape", None), id(value), version_of(value), _some_entries(value)


def _some_entries(value: Any) -> bytes | None:
    """A write through NumPy leaves no mark on an array or on a tensor, except in its entries."""
    if isinstance(value, Tensor):
        try:
            value = value.numpy()
        except RuntimeError, TypeError:  # NumPy cannot reach it.
            return None
    if not isinstance(value, np.ndarray):
        return None
    return np.asarray(value).flat[:: (value.size // WATCHED_ENTRIES) | 1].tobytes()
