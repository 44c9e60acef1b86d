"""Running a model forward from posterior draws, many draws at once."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from .. import budget
from ..errors import ModelError
from ..model.batching import first_that_works
from ..model.data import as_tensor
from ..model.log_joint import is_factor
from ..model.program import Program
from ..model.prototype import plates_of
from ..private_api import Message, tree_leaves, tree_map

RETURN = "_RETURN"
# What a model raises when it is given an array where it needs a tensor.
_TYPE_ERRORS = (TypeError, ValueError, AttributeError, RuntimeError, LookupError)


class Forward(Messenger):
    """Gives a model one draw of its latents, and draws all its other sites, observed ones too."""

    def __init__(self, known: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.known = known
        self.values: dict[str, Any] = {}
        self.new: list[str] = []
        """The sites that are not just a copy of a known value."""
        self.lengthened: str | None = None
        """A site that has grown along a dimension that is not a plate's."""

    def _process_message(self, msg: Message) -> None:
        msg["stop"] = msg["type"] != "param"
        if msg["type"] != "sample" or site_is_subsample(msg):
            return
        name, fn = msg["name"], msg["fn"]
        if is_factor(msg):
            if self.lengthened is not None:
                raise ModelError(
                    f"Site {self.lengthened!r} is longer than in the fit, but its new entries "
                    f"cannot be drawn, as the factor {name!r} may shape them. Draw future steps "
                    "as sites of their own, in a function that you pass as model=."
                )
            return
        base = fn.base_dist if isinstance(fn, dist.MaskedDistribution) else fn
        if name in self.known and not msg["is_observed"]:
            msg["value"] = self._from_known(msg, self.known[name])
        elif not (msg["is_observed"] and isinstance(base, dist.Delta)):
            msg["value"] = _drawn(fn, as_tensor(msg["value"]))
        self.values[name] = msg["value"]
        self.new += [name] * (msg["value"] is not self.known.get(name))

    def _from_known(self, msg: Message, known: Tensor) -> Tensor:
        name, fn = msg["name"], msg["fn"]
        shape = fn.batch_shape + fn.event_shape
        if shape == known.shape:
            return known
        if not known.is_floating_point():  # These are the labels of other rows.
            return _drawn(fn)
        base = fn
        while isinstance(base, dist.Independent):
            base = base.base_dist
        grown = [i for i, (now, then) in enumerate(zip(shape, known.shape)) if now != then]
        is_longer = len(shape) == known.dim() and all(
            known.shape[i] < shape[i] and i < len(base.batch_shape) for i in grown
        )
        if not is_longer:
            raise ModelError(
                f"Site {name!r} had shape {tuple(known.shape)} in the fit, and has {tuple(shape)} "
                "now. Keep the fitted groups or steps, and put any new ones after them. If none of "
                "its entries is an old one, give the site another name, and it is drawn anew."
            )
        plates = {len(fn.batch_shape) + frame.dim for frame in plates_of(msg)}
        self.lengthened = self.lengthened if set(grown) <= plates else name
        padding = [n for now, then in zip(shape[::-1], known.shape[::-1]) for n in (0, now - then)]
        is_old = torch.nn.functional.pad(torch.ones_like(known, dtype=torch.bool), padding)
        return torch.nn.functional.pad(known, padding).where(is_old, _drawn(fn))


def _drawn(fn: Any, observed: Any = None) -> Tensor:
    """As many values as were observed, where one distribution has served them all."""
    rows = observed.shape[: observed.dim() - fn.event_dim] if isinstance(observed, Tensor) else ()
    with suppress(ValueError):  # The observations may be those of other rows.
        if (batch := np.broadcast_shapes(rows, fn.batch_shape)) != fn.batch_shape:
            fn = fn.expand(batch)
    while isinstance(fn, dist.Independent):
        fn = fn.base_dist
    if type(fn) is dist.Beta:  # Torch's own sampler of these two does not run under vmap.
        pair = torch.stack([fn.concentration1, fn.concentration0], -1)
        return _normalised_gammas(pair)[..., 0]
    if type(fn) is dist.Binomial:  # Under vmap, its counts must be batched if its chances are.
        return dist.Binomial(fn.total_count + 0 * fn.probs, fn.probs).sample()
    is_dirichlet = type(fn) is dist.Dirichlet
    return _normalised_gammas(fn.concentration) if is_dirichlet else fn.sample()


def _normalised_gammas(concentration: Tensor) -> Tensor:
    gammas = dist.Gamma(concentration, 1.0).sample()
    return gammas / gammas.sum(-1, keepdim=True)


@torch.no_grad()
def predict(
    program: Program,
    blocks: Iterable[dict[str, Tensor]],
    count: int,
    sites: Sequence[str] | None,
    dtype: torch.dtype,
) -> dict[str, Any]:
    """The named sites, or else all new ones, for `count` draws of the latents, in blocks."""
    found: dict[str, Any] = {}
    start, run, chunk = 0, None, 0
    for block in blocks:
        size = len(next(iter(block.values()))) if block else count
        rows = torch.cat(
            [v.reshape(size, -1).double() for v in block.values()] or [torch.zeros(size, 1)], 1
        )
        if run is None:
            run, first = _runner(program, block, rows[:1], sites)
            found = _room_for(first, count, dtype)
            chunk = max(budget.CHUNK // 4 // _size_of([first, program.inputs()]), 1)
        for part in rows.split(chunk):
            for whole, values in zip(tree_leaves(found), tree_leaves(run(part))):
                whole[start : start + len(part)] = values
            start += len(part)
    return found


def _runner(
    program: Program, example: Mapping[str, Tensor], row: Tensor, sites: Sequence[str] | None
) -> tuple[Any, dict[str, Any]]:
    """A function from rows of latents to their predictions, and its result for one row."""

    def at_point(point: Tensor) -> dict[str, Any]:
        parts = point.split([v[0].numel() for v in example.values()] or [1])
        known = {
            name: part.view(v.shape[1:]).to(part.dtype if v.is_floating_point() else v.dtype)
            for (name, v), part in zip(example.items(), parts)
        }
        with Forward(known) as run:
            returned = program()
        leaves = tree_leaves(returned)
        if leaves and all(isinstance(leaf, Tensor) for leaf in leaves):
            run.values[RETURN] = returned
        names = (run.new or [RETURN]) if sites is None else sites
        if unknown := [name for name in names if name not in run.values]:
            raise ModelError(f"The model has no site {unknown[0]!r}. It has {list(run.values)}.")
        return {name: tree_map(torch.as_tensor, run.values[name]) for name in names}

    def attempt(batcher: Any) -> dict[str, Any]:
        return batcher.map(at_point, row, "different")

    try:
        batcher, first = first_that_works(attempt)
    except ModelError:
        raise
    except _TYPE_ERRORS:  # The arguments go in as they came, and as tensors only if they must.
        if (converted := program.with_tensors()).is_same_data(program):
            raise
        program = converted
        batcher, first = first_that_works(attempt)
    return lambda rows: batcher.map(at_point, rows, "different"), first


def _room_for(first: dict[str, Any], count: int, dtype: torch.dtype) -> dict[str, Any]:
    if count * _size_of(first) > budget.MAX_OUTPUT:
        raise ValueError(
            f"{count:,} predictions would hold over {budget.MAX_OUTPUT:,} numbers. Ask for fewer, "
            "or choose sites with sites=[...]."
        )

    def empty(value: Tensor) -> Tensor:
        own = dtype if value.is_floating_point() else value.dtype
        return value.new_empty(count, *value.shape[1:], dtype=own)

    return tree_map(empty, first)


def _size_of(tree: Any) -> int:
    return max(sum(torch.Size(getattr(leaf, "shape", ())).numel() for leaf in tree_leaves(tree)), 1)
