"""Sharing Pyro's global param store.

Two guides of one class use the same param names, and so may two models. Each tensor is therefore
recorded with the guide that it belongs to, and a guide puts its own tensors back whenever it runs.
A tensor with no owner was put in the store by the user, and wins.
"""

import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import pyro
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.distributions.constraints import Constraint
from torch.utils.weak import WeakIdKeyDictionary

from ..private_api import stored_param


class Entry(NamedTuple):
    leaf: Tensor
    constraint: Constraint


class Owner(NamedTuple):
    guide: weakref.ref
    model_id: int | None
    """Identifies the guide's model, or is None for a param of the model itself."""


owners: WeakIdKeyDictionary = WeakIdKeyDictionary()


def stored(name: str) -> Entry | None:
    return Entry(*stored_param(name)) if name in pyro.get_param_store() else None


def put(name: str, entry: Entry) -> None:
    store = pyro.get_param_store()
    if name in store:
        del store[name]
    store.set_state({"params": {name: entry.leaf}, "constraints": {name: entry.constraint}})


@contextmanager
def borrowed(entries: Mapping[str, Entry]) -> Iterator[None]:
    """Put entries into the store for a while, and then those that they displaced."""
    displaced = {name: stored(name) for name in entries}
    try:
        for name, entry in entries.items():
            put(name, entry)
        yield
    finally:
        for name, before in displaced.items():
            put(name, before or entries[name])


def claim(name: str, entry: Entry, owner: Owner, *, any_rows: bool = False) -> Entry:
    """Make sure that the store holds `entry`, unless the user has loaded another, and return it."""
    current = stored(name)
    if current is None or (current.leaf is not entry.leaf and current.leaf in owners):
        put(name, entry)
    elif current.leaf is not entry.leaf:
        if current.leaf.shape[any_rows:] != entry.leaf.shape[any_rows:]:
            raise ValueError(
                f"The param store holds {name!r} with shape {tuple(current.leaf.shape)}, but this "
                f"guide needs {tuple(entry.leaf.shape)}. It was saved for another model: load the "
                "right file, or call pyro.clear_param_store()."
            )
        entry = current
    owners[entry.leaf] = owner
    return entry


class ModelParams(dict[str, Entry]):
    """A model's params as one fit trained them.

    A module's tensors are the same objects in every fit, so one fit's values are parked while
    another fit's are in them.
    """

    def __init__(self) -> None:
        super().__init__()
        self.parked: dict[str, Tensor] = {}

    def claim(self, guide: Any) -> None:
        for name, entry in self.items():
            holder = owners[entry.leaf].guide() if entry.leaf in owners else None
            if holder is not None and holder.model_params is not self:
                holder.model_params.parked[name] = entry.leaf.detach().clone()
            if name in self.parked:
                entry.leaf.detach().copy_(self.parked.pop(name))
            self[name] = claim(name, entry, Owner(weakref.ref(guide), None))

    def __deepcopy__(self, memo: dict[int, Any]) -> ModelParams:
        twin = ModelParams()
        twin.update(self)
        twin.parked = {n: self.parked.get(n, e.leaf).detach().clone() for n, e in self.items()}
        return twin


def guide_of(leaf: Tensor) -> Any:
    """The guide that `leaf` is a param of, if it is one of ours."""
    owner = owners.get(leaf)
    return None if owner is None or owner.model_id is None else owner.guide()


@contextmanager
def without_earlier_fits() -> Iterator[None]:
    """Let a model initialise its params afresh where an earlier `fit` has used their names."""
    store = pyro.get_param_store()
    aside = {}
    for name, leaf in list(store.named_parameters()):
        if leaf in owners and owners[leaf].model_id is None:
            aside[name] = Entry(*stored_param(name))
            del store[name]
    try:
        with _ReadsOf(aside):
            yield
    finally:
        for name in aside.keys() - store.keys():
            put(name, aside[name])


class _ReadsOf(Messenger):
    """Puts a param back if a model reads it without giving an initial value."""

    def __init__(self, aside: dict[str, Entry]) -> None:
        super().__init__()
        self.aside = aside

    def _pyro_param(self, msg: dict[str, Any]) -> None:
        name = msg["name"]
        if len(msg["args"]) == 1 and name in self.aside and stored(name) is None:
            put(name, self.aside[name])
