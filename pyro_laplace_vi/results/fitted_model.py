"""A model as one fit left it, whatever has become of its params and its data since."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ..errors import ModelError
from ..fitting.identity import has_same_readings
from ..model.data import is_categorical, private_copy
from ..model.density import Params
from ..model.joint import Joint
from ..model.program import Program
from ..private_api import tree_map
from ..pyro_api import store
from ..seeding import PROCESS_LOCK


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
    categories: dict[int | str, Any]
    """Those of each argument that was a categorical column, by its position or its name."""

    @classmethod
    def of(cls, joint: Joint, description: dict[str, Any] | None, given: Program) -> Self:
        """`given` has the arguments as the user gave them."""
        entries = {name: entry for name in joint.params if (entry := store.stored(name))}
        versions = [simulator.version for simulator in joint.simulators]
        arguments: list[tuple[int | str, Any]] = [*enumerate(given.args), *given.kwargs.items()]
        categories = {
            key: value.dtype.categories for key, value in arguments if is_categorical(value)
        }
        return cls(joint.plain, entries, joint.param_values(), description, versions, categories)

    def coded_as_in_the_fit(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Copies, in which a category has the code that it had. New categories follow the old."""

        def coded(key: int | str, value: Any) -> Any:
            known: Any = self.categories.get(key)
            if known is None or not (is_categorical(value) or np.asarray(value).dtype.kind in "OU"):
                return tree_map(private_copy, value)
            import pandas as pd

            new = (
                pd.Index(pd.Series(value).dropna().tolist()).unique().difference(known, sort=False)
            )
            return pd.Series(pd.Categorical(np.asarray(value), known.append(new)))

        coded_args = tuple(coded(position, value) for position, value in enumerate(args))
        return coded_args, {name: coded(name, value) for name, value in kwargs.items()}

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
