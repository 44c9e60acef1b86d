"""The categories of a fit's arguments, so that a label keeps its code in every later call."""

import inspect
from annotationlib import Format
from collections.abc import Callable
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from pyro.distributions import OrderedLogistic

from ..errors import ModelError
from ..model.data import as_categorical, is_categorical, is_text
from ..model.joint import Joint
from ..model.log_joint import by_row
from ..model.program import Program
from ..private_api import tree_map_with_path
from .labels import example_sites

Place = tuple[Any, ...]
"""An argument's name, followed by any keys, indices and column name inside it."""


@dataclass(frozen=True, eq=False)
class Column:
    """One of the fit's columns of labels."""

    given: Any
    is_in_frame: bool

    @cached_property
    def values(self) -> Any:
        """A categorical series. Most text in a data frame is never read, so it is made late."""
        return as_categorical(self.given)

    @property
    def name(self) -> Any:
        return getattr(self.given, "name", None)

    @property
    def categories(self) -> Any:
        return self.values.cat.categories

    @property
    def has_known_codes(self) -> bool:
        """A model may code a data frame's plain text in any way."""
        return is_categorical(self.given) or not self.is_in_frame


class Recoded(NamedTuple):
    program: Program
    new_labels: dict[str, list[Any]]
    """For each column whose codes are sure to be the fit's, the labels that are new."""


@dataclass(frozen=True, eq=False)
class Categories:
    given: Program
    """The fit's arguments, as the user gave them."""
    reads_text: bool
    """Whether the model took its arrays of text as they were, and not as codes."""

    @classmethod
    def of(cls, given: Program, fitted: Program) -> Categories:
        return cls(given, any(is_text(v) and not is_categorical(v) for v in fitted.inputs()))

    @cached_property
    def columns(self) -> dict[Place, Column]:
        found = {}

        def note(place: Place, value: Any, is_in_frame: bool) -> Any:
            if is_categorical(value) or ((is_in_frame or not self.reads_text) and is_text(value)):
                found[place] = Column(value, is_in_frame)
            return value

        map_columns(note, self.given)
        return found

    def labels_by_name(self) -> dict[str, list[str]]:
        """The labels of each column, in the order of their codes, under each name that it has."""
        return {
            name: list(map(str, column.categories))
            for place, column in self.columns.items()
            for name in (name_of(place), column.name)
            if column.has_known_codes and is_text(column.given) and isinstance(name, str)
        }

    def check_outcomes(self, joint: Joint) -> None:
        """Sorting would decide which outcome is a success, or put "High" below "Low"."""
        unordered = [
            (place, column)
            for place, column in self.columns.items()
            if is_text(column.given) and not (column.is_in_frame or column.values.cat.ordered)
        ]
        for name, msg in example_sites(joint).items() if unordered else ():
            is_ordinal = isinstance(by_row(msg)["fn"], OrderedLogistic)
            for place, column in unordered if msg["is_observed"] else ():
                is_it = np.array_equal(column.values.cat.codes, torch.as_tensor(msg["value"]).cpu())
                if is_it and (is_ordinal or not is_categorical(column.given)):
                    raise ModelError(
                        f"Site {name!r} observes the labels of {name_of(place)!r}, which have no "
                        "order, and their codes would be alphabetical. Pass pd.Categorical(column, "
                        "categories=[...], ordered=True), with the label for 0 first."
                    )

    def recoded(self, program: Program) -> Recoded:
        """The same call, in which a label has the code that it had. New labels follow the old."""
        new_labels = {}

        def recode(place: Place, value: Any, is_in_frame: bool) -> Any:
            is_named = is_text(np.atleast_1d(value) if isinstance(value, str | list) else value)
            if not (is_named or is_categorical(value) or (is_in_frame and place in self.columns)):
                return value
            if (old := self._match(place, value, is_named and not is_in_frame)) is None:
                if is_named and is_categorical(value) and not is_in_frame:
                    raise _unmatched(place)
                return value
            column, known = as_categorical(value), old.categories
            new = [label for label in column.dropna().unique() if label not in known]
            self._check_new(place, column.name, new, old)
            if old.has_known_codes:
                new_labels[name_of(place)] = new
            return column.cat.set_categories([*known, *new], ordered=old.values.cat.ordered)

        return Recoded(map_columns(recode, program), new_labels)

    def _check_new(self, place: Place, name: Any, labels: list[Any], old: Column) -> None:
        """A slip would pass for a new group, and be drawn from the prior."""
        spellings = {_plain(label): label for label in old.categories} if labels else {}
        others = [own for own in self.columns.values() if name and own.name == name]
        for label in labels:
            if _plain(label) in spellings:
                raise ModelError(
                    f"Argument {name_of(place)!r} has the label {label!r}, where the fit had "
                    f"{spellings[_plain(label)]!r}. Spell it in the same way."
                )
            if name != old.name and any(label in own.categories for own in others):
                raise ModelError(
                    f"Argument {name_of(place)!r} is the column {name!r}, which was another "
                    "argument in the fit. Pass them in the same order."
                )

    def _match(self, place: Place, value: Any, by_labels: bool) -> Column | None:
        """The fit's column in the same place, or else the only one of that name or those labels."""
        if place in self.columns:
            return self.columns[place]
        if isinstance(value, str):  # On its own, it is more likely an option than a label.
            return None
        names = {place[-1], getattr(value, "name", None)}
        tests: list[Callable[[Place, Column], bool]] = [
            lambda own, column: any(isinstance(n, str) for n in names & {own[-1], column.name}),
            lambda _, column: by_labels and column.categories.isin(np.asarray(value)).any(),
        ]
        for test in tests:
            found = [column for own, column in self.columns.items() if test(own, column)]
            if found and all(c.categories.equals(found[0].categories) for c in found):
                return found[0]
        return None


def map_columns(fn: Callable[[Place, Any, bool], Any], program: Program) -> Program:
    """Apply a function to each array among the arguments, and to each column of a data frame."""

    def visit(path: tuple[Any, ...], value: Any) -> Any:
        place = tuple(astuple(step)[0] for step in path)
        if not hasattr(value, "columns") or not hasattr(value, "iloc"):
            return fn(place, value, False)
        frame = value.copy(deep=False)
        for position, (name, column) in enumerate(value.items()):
            if (mapped := fn((*place, name), column, True)) is not column:
                frame.isetitem(position, mapped)
        return frame

    model = getattr(program.model, "forward", program.model)
    try:
        call = inspect.signature(model, annotation_format=Format.STRING).bind_partial(
            *program.args, **program.kwargs
        )
    except TypeError, ValueError:  # The model itself will say what is wrong with the call.
        return program
    call.arguments = tree_map_with_path(visit, call.arguments, is_leaf=_is_flat_list)
    return replace(program, args=call.args, kwargs=call.kwargs)


def _is_flat_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(np.isscalar, value))


def name_of(place: Place) -> str:
    return next(key for key in reversed(place) if isinstance(key, str))


def _plain(label: Any) -> str:
    return str(label).strip().casefold()


def _unmatched(place: Place) -> ModelError:
    return ModelError(
        f"Argument {name_of(place)!r} is a categorical column, but it matches no column of "
        "labels in the fit, so its codes could mean other groups. Pass the same integer codes as "
        "in the fit, or fit again with the labels themselves."
    )
