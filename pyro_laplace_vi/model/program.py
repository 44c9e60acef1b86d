"""A model bound to its arguments."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

import numpy as np
import pyro
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.distributions.constraints import Constraint

from ..private_api import tree_flatten_with_path, tree_leaves, tree_map, whole_plates
from .data import as_categorical, as_tensor, is_text, signature_of
from .format_1 import IGNORES_MASKS, switched
from .supports import support_of

Model = Callable[..., Any]


@dataclass(frozen=True, eq=False)
class Program:
    model: Model
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    as_in_format_1: bool = False
    """Whether to read the model as the files of format 1 did, which is how they can be opened.

    That is with a transformed prior's support as torch declares it, on all of a plate's rows, and
    with no regard to NumPy's masks.
    """
    signature: list[tuple[Any, ...]] = field(init=False)
    """For each input as it was at the call, its shape and what changes whenever it does."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "signature", [signature_of(value) for value in self.inputs()])

    def __call__(self) -> Any:
        with switched(IGNORES_MASKS, self.as_in_format_1):
            return self.model(*self.args, **self.kwargs)

    def support_of(self, fn: Any) -> Constraint:
        """The support that a latent site with this distribution is mapped onto."""
        return fn.support if self.as_in_format_1 else support_of(fn)

    def inputs(self) -> list[Any]:
        return tree_leaves((self.args, self.kwargs))

    @property
    def device(self) -> torch.device:
        """Where a latent starts if its distribution does not say."""
        devices = [value.device for value in self.inputs() if isinstance(value, Tensor)]
        return next((d for d in devices if d.type != "cpu"), torch.get_default_device())

    def named_inputs(self) -> Iterator[tuple[str, Any]]:
        for position, argument in [*enumerate(self.args, 1), *self.kwargs.items()]:
            for path, leaf in tree_flatten_with_path(argument)[0]:
                yield f"argument {position!r}{''.join(map(str, path))}", leaf

    def is_same_data(self, other: Program) -> bool:
        return self.signature == other.signature

    def has_same_shapes(self, other: Program) -> bool:
        return [part[0] for part in self.signature] == [part[0] for part in other.signature]

    def with_tensors(self) -> Program:
        """The same program with NumPy and pandas arguments as tensors."""
        args, kwargs = tree_map(as_tensor, (self.args, self.kwargs))
        return replace(self, args=args, kwargs=kwargs)

    def forms(self, *, codes_text: bool = False) -> Iterator[Program]:
        """As it is, and then with its arrays, its lists of numbers and its text as tensors."""
        yield self
        yield (program := self.with_tensors())
        yield (program := program._converted(np.array, _is_list_of_numbers).with_tensors())
        if codes_text:
            yield program._converted(as_categorical, is_text).with_tensors()

    def _converted(self, convert: Callable[[Any], Any], is_due: Callable[[Any], bool]) -> Program:
        def visit(value: Any) -> Any:
            return convert(value) if is_due(value) else value

        args, kwargs = tree_map(visit, (self.args, self.kwargs), is_leaf=is_due)
        return replace(self, args=args, kwargs=kwargs)

    def on_all_rows(self, *, even_given: bool = False) -> Program:
        """The same program, with no plate drawing a minibatch.

        Rows that the model passes as `subsample` may be a training set, so by default they stay.
        """
        return replace(self, model=_OnAllRows(self.model, even_given))

    def before_simulators(self) -> Program:
        """The same program, with what it observes after its first simulator call masked out."""
        return replace(self, model=_MaskAfterSimulator()(self.model))


def _is_list_of_numbers(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(v, Real) for v in value)


class _MaskAfterSimulator(Messenger):
    def __enter__(self) -> Messenger:
        self.after = False
        return super().__enter__()

    def _pyro_simulate(self, msg: dict[str, Any]) -> None:
        self.after = True

    def _pyro_sample(self, msg: dict[str, Any]) -> None:
        # An observed Delta is a reparameterised prior.
        if (
            self.after
            and msg["is_observed"]
            and not isinstance(msg["fn"], pyro.distributions.Delta)
        ):
            msg["mask"] = False


@dataclass(frozen=True)
class _OnAllRows:
    model: Model
    even_given: bool = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with whole_plates(self.even_given):
            return self.model(*args, **kwargs)
