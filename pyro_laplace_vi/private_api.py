"""Every private name of Pyro and torch that the package reads. Check these on an upgrade.

Elsewhere we only override the hooks that their base classes leave to subclasses.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

import pyro
import torch
from pyro.infer.autoguide import AutoContinuous
from pyro.optim import PyroOptim
from pyro.poutine import runtime
from torch import Tensor
from torch._C import _functorch
from torch.distributions.constraints import Constraint
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import (
    tree_flatten_with_path,
    tree_leaves,
    tree_map,
    tree_map_only,
    tree_map_with_path,
)

__all__ = [
    "tree_flatten_with_path",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "tree_map_with_path",
]

Message = dict[str, Any]

# The plates in which Pyro vectorises particles and predictions.
PARTICLE_PLATES = {"num_particles_vectorized", "_num_predictive_samples"}


def version_of(value: object) -> int | None:
    """How often torch has written to a tensor in place."""
    return value._version if isinstance(value, Tensor) and not value.is_inference() else None


def without_function_modes() -> AbstractContextManager[Any]:
    return torch._C.DisableTorchFunction()


def open_handlers() -> list[Any]:
    """Pyro's handlers, outermost first."""
    return runtime._PYRO_STACK


def is_deterministic(msg: Message) -> bool:
    return bool(msg["infer"].get("_deterministic"))


def enumeration_symbol(msg: Message) -> str | None:
    return msg["infer"].get("_enumerate_symbol")


def dimension_symbols(msg: Message) -> dict[int, str]:
    return msg["infer"]["_dim_to_symbol"]


def symbols_of(packed: Any) -> str:
    """The symbol of each dimension of one of Pyro's packed tensors."""
    return packed._pyro_dims


def with_symbols(tensor: Any, symbols: str) -> Tensor:
    tensor._pyro_dims = symbols
    return tensor


def mask_of(masked_distribution: Any) -> Tensor:
    return torch.as_tensor(masked_distribution._mask)


def gamma_concentration(gamma_gaussian_hmm: Any) -> Tensor:
    """That model does not keep its Gamma distribution."""
    return gamma_gaussian_hmm._init.alpha + 1 - gamma_gaussian_hmm.hidden_dim / 2


def is_custom_start(value: Tensor) -> bool:
    """Whether an initial value is the user's, and not from one of Pyro's init functions."""
    return getattr(value, "_pyro_custom_init", True)


def as_default_start(value: Any) -> Tensor:
    value._pyro_custom_init = False
    return value


def unconstrained_leaf(param: Tensor) -> Tensor:
    if hasattr(param, "unconstrained"):
        return param.unconstrained()
    return getattr(param, "_pyro_unconstrained_param", param)


def stored_param(name: str) -> tuple[Tensor, Constraint]:
    """A param's unconstrained tensor and its constraint. `get_state` would copy the whole store."""
    store = pyro.get_param_store()
    return store._params[name], store._constraints[name]


@contextmanager
def whole_plates(even_given: bool) -> Iterator[None]:
    """Make plates ignore their `subsample_size`, and perhaps the rows that they are given.

    No handler can do this: a plate checks the indices it is handed against its `subsample_size`.
    """
    original = pyro.plate._subsample

    def whole(name: str, size: int | None, _size: Any, indices: Any, *rest: Any) -> Any:
        keep = indices is not None and (len(indices) == size or not even_given)
        return original(name, size, None, indices if keep else None, *rest)

    pyro.plate._subsample = staticmethod(whole)
    try:
        yield
    finally:
        pyro.plate._subsample = staticmethod(original)


def waiting_state(optim: PyroOptim) -> dict[str, Any]:
    """What `set_state` has left for params that the optimiser has not yet met, by name."""
    return optim._state_waiting_to_be_consumed


class OpenAutoGuide(AutoContinuous):
    """`AutoContinuous`, with public names for the private members that our guides need."""

    @property
    def prefix(self) -> str:
        """What the names of the guide's params start with."""
        return self._pyro_name

    def full_name(self, name: str) -> str:
        return self._pyro_get_fullname(name)

    def own_params(self) -> dict[str, tuple[Tensor, Constraint]]:
        """Each `PyroParam` as the module holds it, whatever is in the store."""
        return {
            name: (self._parameters[f"{name}_unconstrained"], constraint)
            for name, (constraint, _) in self._pyro_params.items()
        }

    def declare_plates(self, frames: Iterable[Any]) -> None:
        self._prototype_frames = {frame.name: frame for frame in frames}
        self.plates = dict(self._prototype_frames)  # `NeuTraReparam` reads their dims.

    def open_plates(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return self._create_plates(*args, **kwargs)

    def set_model(self, model: Any) -> None:
        self._model = (model,)


def without_model(state: dict[str, Any]) -> dict[str, Any]:
    """The state of an autoguide, for pickling."""
    return state | {"_model": (None,)}


class DispatchMode(TorchDispatchMode):
    """Sees every tensor operation below autograd."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it would import it, which takes longer than a fit.


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that this is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


@cache
def aten(name: str) -> Any:
    """An operation of the dispatcher, such as "add.Tensor". Many have private names."""
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def schema_of(op: Any) -> Any:
    return op._schema


def vmap_last(op: Callable[..., Any], is_batched: Sequence[bool], *args: Any) -> Any:
    """`torch.vmap` of one operation over the last dimension, at a tenth of its overhead."""
    size = next(arg.shape[-1] for arg, mapped in zip(args, is_batched) if mapped)
    level = _functorch._vmap_increment_nesting(size, "error")
    try:
        result = op(
            *(
                _functorch._add_batch_dim(arg, arg.dim() - 1, level) if mapped else arg
                for arg, mapped in zip(args, is_batched)
            )
        )
        parts = (result,) if isinstance(result, Tensor) else result or ()
        parts = [_functorch._remove_batch_dim(part, level, size, part.dim()) for part in parts]
        return parts[0] if isinstance(result, Tensor) else parts
    finally:
        _functorch._vmap_decrement_nesting()


@contextmanager
def without_outer_handlers() -> Iterator[None]:
    """Run a model as if alone. `poutine.block` would leave the open plates their dimensions."""
    allocator = runtime._DIM_ALLOCATOR
    taken, allocator._stack = allocator._stack, []
    try:
        with pyro.poutine.block():
            yield
    finally:
        allocator._stack = taken
