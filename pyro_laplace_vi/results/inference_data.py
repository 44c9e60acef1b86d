"""A result as ArviZ's InferenceData."""

from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor

from ..target.batching import Batcher, map_in_chunks
from ..target.density import eliminate, site_log_prob, site_mask
from ..target.layout import Layout
from ..target.replay import Message, Replay
from ..target.target import Target
from .extras import require

# The draws are split into this many chains, which ArviZ's summaries expect.
CHAINS = 4


def to_inference_data(target: Target, draws: dict[str, Tensor], x: Tensor | None) -> Any:
    """`x` holds the draws' flat points, if the log likelihood is wanted."""
    arviz = require("arviz", '"arviz<1"')
    sites = _example_sites(target)
    observed = {name: msg for name, msg in sites.items() if _is_data(name, msg, target.layout)}
    dims = {name: _dims(name, sites[name]) for name in [*draws, *observed]}
    likelihoods = {} if x is None else _log_likelihoods(target, x, list(observed))

    def chained(values: dict[str, Tensor]) -> dict[str, Any]:
        return {n: v.unflatten(0, (CHAINS, -1)).cpu().numpy() for n, v in values.items()}

    data = arviz.from_dict(
        posterior=chained(draws),
        observed_data={n: _shown(msg).cpu().numpy() for n, msg in observed.items()} or None,
        dims=dims,
    )
    if likelihoods:
        own_dims = {name: dims[name][: value.dim() - 1] for name, value in likelihoods.items()}
        data.add_groups(log_likelihood=arviz.dict_to_dataset(chained(likelihoods), dims=own_dims))
    return data


def _example_sites(target: Target) -> dict[str, Message]:
    """The sites of one run, with any enumerated ones set to a valid value."""
    found: dict[str, Message] = {}

    def run(point: Tensor) -> Tensor:
        found.update(_replayed(target, point).sites)
        return point

    with torch.no_grad():
        Batcher(vectorised=False, promote=True).map(run, target.example[None])
    return found


def _replayed(target: Target, point: Tensor) -> Replay:
    run = Replay(target.layout, point).run(target.program)
    if not target.layout.enumerated:
        return run
    return Replay(target.layout, point, eliminate(run).sample()).run(target.program)


def _is_data(name: str, msg: Message, layout: Layout) -> bool:
    return (
        msg["is_observed"] and name not in layout.derived and not isinstance(msg["fn"], dist.Unit)
    )


def _shown(msg: Message) -> Tensor:
    """The observations, with NaN for any that are masked out."""
    value, counted = torch.as_tensor(msg["value"]), site_mask(msg)
    value = value.expand(
        np.broadcast_shapes(value.shape, msg["fn"].batch_shape + msg["fn"].event_shape)
    )
    return (
        value
        if counted.all()
        else value.where(counted[(..., *[None] * msg["fn"].event_dim)], torch.nan)
    )


def _dims(name: str, msg: Message) -> list[str]:
    size = _shown(msg).dim() if msg["is_observed"] else msg["value"].dim()
    dims = [f"{name}_dim_{axis}" for axis in range(size)]
    # `pyro.deterministic` calls all dimensions events by default, even those of its plates.
    event_dim = (
        0
        if msg["infer"].get("_deterministic") and msg["fn"].event_dim == size
        else msg["fn"].event_dim
    )
    for frame in msg["cond_indep_stack"]:
        axis = size - event_dim + frame.dim if frame.vectorized else -1
        if axis >= 0 and _shown(msg).shape[axis] == frame.size:
            dims[axis] = frame.name
    return dims


@torch.no_grad()
def _log_likelihoods(target: Target, x: Tensor, names: list[str]) -> dict[str, Tensor]:
    def at_point(point: Tensor) -> dict[str, Tensor]:
        run = _replayed(target, point)
        for msg in (run.sites[name] for name in names):
            # Leave-one-out needs a term for each row, even where `.to_event` has joined them.
            while isinstance(msg["fn"], dist.Independent) and msg["mask"] is None:
                msg["fn"] = msg["fn"].base_dist
        return {name: site_log_prob(run, name) for name in names}

    return map_in_chunks(at_point, x, target.plan.chunk) if names else {}
