"""The categories of a fit's arguments, so that a label keeps its code in every later call."""

import inspect
from annotationlib import Format
from collections.abc import Callable
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..errors import ModelError
from ..model.data import as_categorical, is_categorical, is_text
from ..model.program import Program
from ..private_api import tree_map_with_path

Place = tuple[Any, ...]
"""An argument's name, followed by any keys, indices and column name inside it."""


class Recoded(NamedTuple):
    program: Program
    new_labels: dict[str, list[Any]]
    """For each column that was recoded, the labels that the fit did not have."""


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
    def columns(self) -> dict[Place, Any]:
        """Each column of labels, as a categorical series."""
        return self._columns(text_in_frames=True)

    def _columns(self, *, text_in_frames: bool) -> dict[Place, Any]:
        found = {}

        def note(place: Place, value: Any, is_in_frame: bool) -> Any:
            counts_text = text_in_frames if is_in_frame else not self.reads_text
            if is_categorical(value) or (counts_text and is_text(value)):
                found[place] = as_categorical(value)
            return value

        _map_columns(note, self.given)
        return found

    def recoded(self, program: Program, *, text_in_frames: bool = True) -> Recoded:
        """The same call, in which a label has the code that it had. New labels follow the old."""
        new_labels = {}

        def recode(place: Place, value: Any, is_in_frame: bool) -> Any:
            is_named = is_text(np.atleast_1d(value) if isinstance(value, str | list) else value)
            if not (is_named or is_categorical(value) or (is_in_frame and place in self.columns)):
                return value
            if is_in_frame and not (text_in_frames or is_categorical(value)):
                return value
            if (old := self._match(place, value, is_named and not is_in_frame)) is None:
                if is_named and is_categorical(value) and not is_in_frame:
                    raise _unmatched(place)
                return value
            column, known = as_categorical(value), old.cat.categories
            new = [label for label in column.dropna().unique() if label not in known]
            new_labels[_name(place)] = new
            return column.cat.set_categories([*known, *new], ordered=old.cat.ordered)

        return Recoded(_map_columns(recode, program), new_labels)

    def _match(self, place: Place, value: Any, by_labels: bool) -> Any:
        """The fit's column in the same place, or else the only one of that name or those labels."""
        if place in self.columns:
            return self.columns[place]
        if isinstance(value, str):  # On its own, it is more likely an option than a label.
            return None
        names = {place[-1], getattr(value, "name", None)}
        tests: list[Callable[[Place, Any], bool]] = [
            lambda own, column: any(isinstance(n, str) for n in names & {own[-1], column.name}),
            lambda _, column: by_labels and column.cat.categories.isin(np.asarray(value)).any(),
        ]
        for test in tests:
            found = [column for own, column in self.columns.items() if test(own, column)]
            if found and all(c.cat.categories.equals(found[0].cat.categories) for c in found):
                return found[0]
        return None

    def labels_by_name(self) -> dict[str, list[str]]:
        """The labels of each column, in the order of their codes, under each name that it has.

        A data frame's plain text is left out, as the model may code it in any way.
        """
        return {
            name: list(map(str, column.cat.categories))
            for place, column in self._columns(text_in_frames=False).items()
            for name in (_name(place), column.name)
            if is_text(column) and isinstance(name, str)
        }


def _map_columns(fn: Callable[[Place, Any, bool], Any], program: Program) -> Program:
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
    call.arguments = tree_map_with_path(visit, call.arguments, is_leaf=_is_list_of_labels)
    return replace(program, args=call.args, kwargs=call.kwargs)


def _is_list_of_labels(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(v, str) for v in value)


def _name(place: Place) -> str:
    return next(key for key in reversed(place) if isinstance(key, str))


def _unmatched(place: Place) -> ModelError:
    return ModelError(
        f"Argument {_name(place)!r} is a categorical column, but it matches no column of labels in "
        "the fit, so its codes could mean other groups. Pass the same integer codes as in the fit, "
        "or fit again with the labels themselves."
    )
