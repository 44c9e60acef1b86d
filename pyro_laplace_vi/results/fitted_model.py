"""A model as one fit left it, whatever has become of its params and its data since."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor
from torch.distributions import transform_to

from ..errors import ModelError
from ..fitting.identity import has_same_readings
from ..model.density import Params
from ..model.joint import Joint
from ..model.program import Program
from ..pyro_api import store
from ..seeding import PROCESS_LOCK
from .categories import Categories


@dataclass(frozen=True, eq=False)
class FittedModel:
    joint: Joint
    entries: dict[str, store.Entry]
    """The tensors that the model read from the param store."""
    params: Params
    """Their values."""
    description: dict[str, Any] | None
    """What the model computed at a few points, unless that would have cost runs."""
    versions: list[Any]
    """The version of each call's simulator."""
    categories: Categories

    @classmethod
    def of(cls, joint: Joint, description: dict[str, Any] | None, given: Program) -> Self:
        """`given` has the arguments as the user gave them."""
        entries = {name: entry for name in joint.params if (entry := store.stored(name))}
        versions = [simulator.version for simulator in joint.simulators]
        categories = Categories.of(given, joint.program)
        return cls(joint.plain, entries, joint.param_values(), description, versions, categories)

    def constrained_params(self) -> dict[str, Tensor]:
        return {
            name: transform_to(entry.constraint)(self.params[name]).clone()
            for name, entry in self.entries.items()
        }

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Give the model the fit's params for a while. Then a module holds what it held before."""
        with PROCESS_LOCK, store.borrowed(self.entries), self.joint.at_params(self.params):
            yield

    def require_same_data(self) -> None:
        """Data that the model reads from outside its arguments may have been edited since."""
        self.joint.plan.batcher.copies.clear()
        if self.description and not has_same_readings(self.description, self.joint):
            raise ModelError(
                "The model no longer gives the log joint that it was fitted to, so its data or its "
                "settings have changed. Put them back or fit again. Data that are passed to fit as "
                "arguments are copied, and may be edited freely."
            )
