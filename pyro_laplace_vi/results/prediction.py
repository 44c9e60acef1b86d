"""Running a model forward from posterior draws, many draws at once."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from .. import budget
from ..errors import ModelError
from ..model.batching import Batcher, first_that_works
from ..model.checks import has_gaps
from ..model.conversion import first_that_runs
from ..model.program import Program
from ..private_api import tree_leaves, tree_map
from .categories import Categories
from .forward import Forward

RETURN = "_RETURN"


@dataclass(frozen=True)
class Request:
    """What to predict, and how to return it."""

    count: int
    sites: Sequence[str] | None
    """None stands for all the sites that are not fitted latents."""
    dtype: torch.dtype


@torch.no_grad()
def predict(
    program: Program,
    blocks: Iterable[dict[str, Tensor]],
    request: Request,
    categories: Categories | None = None,
) -> dict[str, Any]:
    """The predictions for blocks of draws of the latents.

    :param categories: Those of the fit, if the program has other arguments than the fit had.
    """
    blocks = iter(blocks)
    example = next(blocks)
    predictor, first = _prepare(program, example, request, categories)
    found, start = _room_for(first, request), 0
    chunk = max(budget.CHUNK // 4 // _size_of([first, predictor.program.inputs()]), 1)
    for block in chain([example], blocks):
        for rows in _as_rows(block, request.count).split(chunk):
            for whole, values in zip(tree_leaves(found), tree_leaves(predictor(rows))):
                whole[start : start + len(rows)] = values
            start += len(rows)
    return found


@dataclass(frozen=True)
class _Predictor:
    """A function from rows of latents, flattened and joined, to their predictions."""

    program: Program
    example: Mapping[str, Tensor]
    sites: Sequence[str] | None
    may_shorten: bool
    batcher: Batcher

    def __call__(self, rows: Tensor) -> dict[str, Any]:
        return self.batcher.map(lambda point: self._at_point(point)[0], rows, "different")

    def tried_on(self, row: Tensor) -> dict[str, Any]:
        """Predict twice from one draw, to see whether new latents have a prior beyond their own."""
        found, terms = self.batcher.map(self._at_point, row.repeat(2, 1), "different")
        for name, (first, second) in terms.items():
            if not first.isclose(second, 0, 0, equal_nan=True).all():
                raise ModelError(
                    f"The term {name!r} depends on latents that were not fitted, so it is part of "
                    "their prior, and they cannot be drawn from their own sites alone. Draw them "
                    "from their full distribution, in a function that you pass as model=."
                )
        return tree_map(lambda values: values[:1], found)

    def _at_point(self, point: Tensor) -> tuple[dict[str, Any], dict[str, Tensor]]:
        parts = point.split([v[0].numel() for v in self.example.values()] or [1])
        known = {
            name: part.view(v.shape[1:]).to(part.dtype if v.is_floating_point() else v.dtype)
            for (name, v), part in zip(self.example.items(), parts)
        }
        with Forward(known, self.may_shorten) as run:
            returned = self.program()
        values, leaves = dict(run.values), tree_leaves(returned)
        if leaves and all(isinstance(leaf, Tensor) for leaf in leaves):
            values[RETURN] = returned
        names = (run.new or [RETURN]) if self.sites is None else self.sites
        if unknown := [name for name in names if name not in values]:
            raise ModelError(f"The model has no site {unknown[0]!r}. It has {list(values)}.")
        found = {name: tree_map(torch.as_tensor, values[name]) for name in names}
        return found, run.terms_of_priors()


def _prepare(
    program: Program, example: dict[str, Tensor], request: Request, categories: Categories | None
) -> tuple[_Predictor, dict[str, Any]]:
    """The first form of the call and way of batching it that work, and one prediction."""
    row = _as_rows(example, 1)[:1]
    recoded, new_labels = categories.recoded(program) if categories else (program, {})

    def attempt(form: Program) -> tuple[_Predictor, dict[str, Any]]:
        # Only codes that come from labels are sure to count the same groups as in the fit.
        whole, may_shorten = form.on_all_rows(), bool(new_labels)
        predictor = _Predictor(whole, example, request.sites, may_shorten, Batcher(False, True))
        batcher, first = first_that_works(lambda b: replace(predictor, batcher=b).tried_on(row))
        return replace(predictor, batcher=batcher), first

    try:
        return first_that_runs(recoded.forms(), attempt)
    except Exception as error:
        for note in _likely_causes(program, new_labels, error):
            error.add_note(note)
        raise


def _likely_causes(
    program: Program, new_labels: Mapping[str, list[Any]], error: Exception
) -> Iterator[str]:
    for label, value in program.named_inputs():
        if not hasattr(value, "cat") and has_gaps(value):
            yield f"The model's {label} holds NaN, infinite or masked values."
    for name, labels in new_labels.items():
        if labels and isinstance(error.__cause__ or error, IndexError):
            yield f"{name!r} has new labels, such as {labels[0]!r}, so its plate must be longer."
    if isinstance(error, TypeError) and "positional argument" in str(error):
        yield "To predict with another function than the one that was fitted, pass it as model=."


def _as_rows(block: Mapping[str, Tensor], count: int) -> Tensor:
    """With no latents, there are `count` rows of one unused number."""
    parts = [values.reshape(len(values), -1).double() for values in block.values()]
    return torch.cat(parts, 1) if parts else torch.zeros(count, 1, dtype=torch.float64)


def _room_for(first: dict[str, Any], request: Request) -> dict[str, Any]:
    if request.count * _size_of(first) > budget.MAX_OUTPUT:
        raise ValueError(
            f"{request.count:,} predictions would hold over {budget.MAX_OUTPUT:,} numbers. Ask for "
            "fewer, or choose sites with sites=[...]."
        )

    def empty(value: Tensor) -> Tensor:
        dtype = request.dtype if value.is_floating_point() else value.dtype
        return value.new_empty(request.count, *value.shape[1:], dtype=dtype)

    return tree_map(empty, first)


def _size_of(tree: Any) -> int:
    return max(sum(torch.Size(getattr(leaf, "shape", ())).numel() for leaf in tree_leaves(tree)), 1)
