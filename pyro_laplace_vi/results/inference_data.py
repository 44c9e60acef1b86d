"""A result as ArviZ's InferenceData."""

from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor

from ..target.batching import Batcher, map_in_chunks
from ..target.density import eliminate, pointwise_log_prob, site_log_prob, site_mask
from ..target.enumeration import Elimination
from ..target.layout import Layout
from ..target.replay import Message, Replay
from ..target.target import Target
from .extras import require

# The draws are split into this many chains, which ArviZ's summaries expect.
CHAINS = 4


def to_inference_data(target: Target, draws: dict[str, Tensor], x: Tensor | None) -> Any:
    """`x` holds the draws' flat points, if the log likelihood is wanted."""
    arviz = require("arviz", '"arviz<1"')
    layout = target.layout
    sites = _example_sites(target)
    observed = {name: msg for name, msg in sites.items() if _is_data(name, msg, layout)}
    shown = {name: _shown(msg) for name, msg in observed.items()}
    shapes = {name: v.shape[1:] for name, v in draws.items()} | {
        n: v.shape for n, v in shown.items()
    }
    dims = {name: _dims(name, sites[name], shape) for name, shape in shapes.items()}
    likelihoods = {} if x is None else _log_likelihoods(target, x, list(observed))
    own_dims = {name: dims[name][: value.dim() - 1] for name, value in likelihoods.items()}
    for name, value in likelihoods.items():
        if not (counted := site_mask(observed[name])).all():  # LOO must not count masked rows.
            likelihoods[name] = value[:, counted.expand(value.shape[1:])]
            own_dims[name] = [f"{name}_counted"]

    def chained(values: dict[str, Tensor]) -> dict[str, Any]:
        return {n: v.unflatten(0, (CHAINS, -1)).cpu().numpy() for n, v in values.items()}

    data = arviz.from_dict(
        posterior=chained(draws),
        observed_data={name: value.cpu().numpy() for name, value in shown.items()} or None,
        dims=dims,
    )
    if likelihoods:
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


def _dims(name: str, msg: Message, shape: torch.Size) -> list[str]:
    dims = [f"{name}_dim_{axis}" for axis in range(len(shape))]
    event_dim = msg["fn"].event_dim
    if msg["infer"].get("_deterministic") and event_dim == len(shape):
        event_dim = 0  # By default it calls every dimension an event, even those of its plates.
    for frame in msg["cond_indep_stack"]:
        axis = len(shape) - event_dim + frame.dim if frame.vectorized else -1
        if axis >= 0 and shape[axis] == frame.size:
            dims[axis] = frame.name
    return dims


@torch.no_grad()
def _log_likelihoods(target: Target, x: Tensor, names: list[str]) -> dict[str, Tensor]:
    def at_point(point: Tensor) -> dict[str, Tensor]:
        run = Replay(target.layout, point).run(target.program)
        tied = _summed_out(run, names) if target.layout.enumerated else {}
        return {
            name: tied[name] if name in tied else pointwise_log_prob(run, name) for name in names
        }

    return map_in_chunks(at_point, x, target.plan.chunk) if names else {}


def _summed_out(run: Replay, names: list[str]) -> dict[str, Tensor]:
    """log p(row | other rows) at the sites that depend on enumerated ones.

    It is -log E[1 / p(row | z)] over z given all rows, and the weights of that are a gradient.
    """
    depth = run.layout.plate_depth
    log_probs = {name: site_log_prob(run, name) for name in run.sites}
    tied = {name: log_probs[name] for name in names if log_probs[name].dim() > depth}
    weights = torch.func.grad(lambda some: Elimination(run.sites, log_probs | some).log_density)(
        tied
    )
    found = {}
    for name, log_prob in tied.items():
        total = (weights[name].log() - log_prob).flatten(0, -depth - 1).logsumexp(0)
        plates = [-frame.dim for frame in run.sites[name]["cond_indep_stack"] if frame.vectorized]
        found[name] = -total.reshape(total.shape[depth - max(plates, default=0) :])
    return found
