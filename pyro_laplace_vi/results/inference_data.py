"""A result in ArviZ's form: a DataTree, or an InferenceData before ArviZ 1.0."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..approx.draws import Draws
from ..model.batching import map_in_loop
from ..model.joint import Joint
from ..model.log_joint import by_row, eliminate, is_factor, site_mask
from ..model.replay import Replay
from ..private_api import Message, is_deterministic
from .extras import require
from .log_likelihood import log_likelihood_rows

# ArviZ expects a few long chains, so our many short ones are joined end to end in this many rows.
JOINED_CHAINS = 4


def in_chain_order(draws: Draws | None, count: int) -> tuple[Tensor, dict[str, Tensor]] | None:
    """Evenly spaced draws of Markov chains, with their statistics by row and draw."""
    if draws is None or not draws.chain_stats or count > len(draws.points):
        return None
    chosen = torch.arange(count) * len(draws.points) // count
    rows = math.gcd(count, JOINED_CHAINS)
    return chosen, {
        name: v.flatten()[chosen].view(rows, -1) for name, v in draws.chain_stats.items()
    }


def to_inference_data(
    joint: Joint,
    draws: dict[str, Tensor],
    x: Tensor | None,
    stats: dict[str, Tensor],
    attrs: dict[str, str],
) -> Any:
    """`x` holds the draws' flat points, if the log likelihood is wanted."""
    arviz = require("arviz", "arviz")
    sites, chains = _example_sites(joint), max(map(len, stats.values()), default=1)
    observed = {
        n: m for n, m in sites.items() if m["is_observed"] and n not in joint.layout.derived
    }
    shown = {name: _shown(msg) for name, msg in observed.items() if not is_factor(msg)}
    shapes = {name: v.shape[1:] for name, v in draws.items()} | {
        n: v.shape for n, v in shown.items()
    }
    dims = {name: _dims(name, sites[name], shape) for name, shape in shapes.items()}
    groups = {
        "posterior": _by_chain(draws, chains),
        "sample_stats": {name: value.cpu().numpy() for name, value in stats.items()},
        "observed_data": {name: value.cpu().numpy() for name, value in shown.items()},
    }
    groups = {name: group for name, group in groups.items() if group}
    is_legacy = arviz.__version__.startswith("0.")
    data = arviz.from_dict(**groups, dims=dims) if is_legacy else arviz.from_dict(groups, dims=dims)
    values, own_dims = {}, {}
    for name, (rows, counted) in (
        {} if x is None else log_likelihood_rows(joint, x, observed)
    ).items():
        # A factor's value has one more dimension, which is empty.
        shape = shapes.get(name, torch.Size([*counted.shape, 0]))
        values[name], own_dims[name] = rows, _dims(name, sites[name], shape)[: counted.dim()]
        if not counted.all():  # LOO must not count masked rows.
            values[name], own_dims[name] = rows[:, counted], [f"{name}_counted"]
    if values:
        data["log_likelihood"] = arviz.dict_to_dataset(_by_chain(values, chains), dims=own_dims)
    data.attrs.update(attrs)
    data.posterior.attrs.update(attrs)
    return data


def _by_chain(values: dict[str, Any], chains: int) -> dict[str, Any]:
    return {name: value.unflatten(0, (chains, -1)).cpu().numpy() for name, value in values.items()}


def _example_sites(joint: Joint) -> dict[str, Message]:
    """The sites of one run, with any enumerated ones set to a valid value."""
    found: dict[str, Message] = {}

    def run(point: Tensor) -> Tensor:
        found.update(_replayed(joint, point).sites)
        return point

    with torch.no_grad():
        map_in_loop(run, joint.example[None])
    return found


def _replayed(joint: Joint, point: Tensor) -> Replay:
    run = Replay(joint.layout, point).run(joint.program)
    if not joint.layout.enumerated:
        return run
    return Replay(joint.layout, point, eliminate(run).sample()).run(joint.program)


def _shown(msg: Message) -> Tensor:
    """The observations, with NaN for any that are masked out."""
    msg = by_row(msg)
    value, counted = torch.as_tensor(msg["value"]).detach(), site_mask(msg)
    value = value.expand(
        np.broadcast_shapes(value.shape, msg["fn"].batch_shape + msg["fn"].event_shape)
    )
    return (
        value
        if counted.all()
        else value.where(counted[(..., *[None] * msg["fn"].event_dim)], torch.nan)
    )


def _dims(name: str, msg: Message, shape: torch.Size) -> list[str]:
    dims = [f"{name}_dim_{axis}" for axis in range(len(shape))]
    event_dim = msg["fn"].event_dim
    if is_deterministic(msg) and event_dim == len(shape):
        event_dim = 0  # By default it calls every dimension an event, even those of its plates.
    for frame in msg["cond_indep_stack"]:
        axis = len(shape) - event_dim + frame.dim if frame.vectorized else -1
        if axis >= 0 and shape[axis] == frame.size:
            dims[axis] = frame.name
    return dims
