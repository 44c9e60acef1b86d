"""A result as ArviZ's InferenceData."""

import warnings
from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor

from ..target.batching import map_in_chunks, map_in_loop
from ..target.density import by_row, counts, eliminate, pointwise_log_prob, site_log_prob, site_mask
from ..target.enumeration import Elimination
from ..target.replay import Message, Replay
from ..target.target import Target
from .extras import require


def to_inference_data(
    target: Target, draws: dict[str, Tensor], x: Tensor | None, attrs: dict[str, str]
) -> Any:
    """`x` holds the draws' flat points, if the log likelihood is wanted."""
    arviz = require("arviz", '"arviz<1"')
    sites = _example_sites(target)
    observed = {
        n: m for n, m in sites.items() if m["is_observed"] and n not in target.layout.derived
    }
    shown = {name: _shown(msg) for name, msg in observed.items() if not _is_factor(msg)}
    shapes = {name: v.shape[1:] for name, v in draws.items()} | {
        n: v.shape for n, v in shown.items()
    }
    dims = {name: _dims(name, sites[name], shape) for name, shape in shapes.items()}
    data = arviz.from_dict(
        posterior=_as_one_chain(draws),
        observed_data={name: value.cpu().numpy() for name, value in shown.items()} or None,
        dims=dims,
    )
    if x is not None and (rows := _rows(target, x, observed, dims)):
        values, own_dims = ({name: pair[i] for name, pair in rows.items()} for i in (0, 1))
        data.add_groups(log_likelihood=arviz.dict_to_dataset(_as_one_chain(values), dims=own_dims))
    data.attrs.update(attrs)
    data.posterior.attrs.update(attrs)
    return data


def _as_one_chain(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value[None].cpu().numpy() for name, value in values.items()}


def _rows(
    target: Target, x: Tensor, observed: dict[str, Message], dims: dict[str, list[str]]
) -> dict[str, tuple[Tensor, list[str]]]:
    """The log likelihood of each row of each site, with the names of its dimensions.

    A factor in the plates of an earlier or later site, as for censoring or truncation, is part of
    that site's rows.
    """
    observed = {name: msg for name, msg in observed.items() if counts(msg)}
    if lone := [name for name, msg in observed.items() if _is_lone_factor(msg)]:
        warnings.warn(
            f"The factors {lone} have no rows, so the log likelihood leaves them out, as it does "
            "priors. If they hold data, give them a term for each row, in a plate.",
            stacklevel=4,
        )
    names = sorted(
        observed.keys() - lone, key=lambda n: (_is_factor(observed[n]), list(observed).index(n))
    )
    values = _log_likelihoods(target, x, names)
    counted = {
        name: site_mask(by_row(observed[name])).expand(v.shape[1:]) for name, v in values.items()
    }
    for name in [name for name in names if _is_factor(observed[name])]:
        hosts = (
            other
            for other in names[: names.index(name)]
            if other in values
            and _plates(observed[other]) == _plates(observed[name]) != set()
            and values[other].shape == values[name].shape
        )
        if (host := next(hosts, None)) is not None:
            values[host] = values[host] + values.pop(name)
            counted[host] = counted[host] | counted[name]
    rows = {}
    for name, value in values.items():
        own = dims.get(name) or _dims(name, observed[name], torch.Size([*value.shape[1:], 0]))
        rows[name] = value, own[: value.dim() - 1]
        if not counted[name].all():  # LOO must not count masked rows.
            rows[name] = value[:, counted[name]], [f"{name}_counted"]
    return rows


def _is_factor(msg: Message) -> bool:
    return isinstance(msg["fn"], dist.Unit)


def _is_lone_factor(msg: Message) -> bool:
    return _is_factor(msg) and msg["fn"].batch_shape.numel() == 1 and not msg["cond_indep_stack"]


def _plates(msg: Message) -> set[tuple[str, int]]:
    return {
        (frame.name, frame.counter * (not frame.vectorized)) for frame in msg["cond_indep_stack"]
    }


def _example_sites(target: Target) -> dict[str, Message]:
    """The sites of one run, with any enumerated ones set to a valid value."""
    found: dict[str, Message] = {}

    def run(point: Tensor) -> Tensor:
        found.update(_replayed(target, point).sites)
        return point

    with torch.no_grad():
        map_in_loop(run, target.example[None])
    return found


def _replayed(target: Target, point: Tensor) -> Replay:
    run = Replay(target.layout, point).run(target.program)
    if not target.layout.enumerated:
        return run
    return Replay(target.layout, point, eliminate(run).sample()).run(target.program)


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
            name: tied[name] * run.sites[name]["scale"]
            if name in tied
            else pointwise_log_prob(run, name)
            for name in names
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
        total = (
            ((weights[name] / run.sites[name]["scale"]).log() - log_prob)
            .flatten(0, -depth - 1)
            .logsumexp(0)
        )
        plates = [-frame.dim for frame in run.sites[name]["cond_indep_stack"] if frame.vectorized]
        found[name] = -total.reshape(total.shape[depth - max(plates, default=0) :])
    return found
