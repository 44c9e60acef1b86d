"""A result in ArviZ's form: a DataTree, or an InferenceData before ArviZ 1.0."""

import math
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..approx.draws import Draws
from ..model.batching import NUMERICAL_ERRORS
from ..model.joint import Joint
from ..model.log_joint import by_row, is_factor, site_mask
from ..private_api import Message
from .extras import require
from .labels import Labels, dims_of, example_sites
from .log_likelihood import log_likelihood_rows
from .prediction import predict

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
    labels: Labels,
    predictive: bool,
) -> Any:
    """`x` holds the draws' flat points, if the log likelihood is wanted."""
    arviz = require("arviz", "arviz")
    sites, chains = example_sites(joint), max(map(len, stats.values()), default=1)
    observed = {
        n: m for n, m in sites.items() if m["is_observed"] and n not in joint.layout.derived
    }
    shown = {name: _shown(msg) for name, msg in observed.items() if not is_factor(msg)}
    shapes = {name: v.shape[1:] for name, v in draws.items()} | {
        n: v.shape for n, v in shown.items()
    }
    dims = {name: dims_of(name, sites[name], shape) for name, shape in shapes.items()}
    dims |= {name: own for name, own in labels.dims.items() if len(own) == len(dims.get(name, ()))}
    groups = {
        "posterior": _by_chain(draws, chains),
        "sample_stats": {name: value.cpu().numpy() for name, value in stats.items()},
        "observed_data": {name: value.cpu().numpy() for name, value in shown.items()},
    }
    if predictive:
        groups |= _predictive_groups(joint, sites, draws, shown, chains)
    groups = {name: group for name, group in groups.items() if group}
    is_legacy = arviz.__version__.startswith("0.")
    axes = {"dims": dims, "coords": labels.coords}
    data = arviz.from_dict(**groups, **axes) if is_legacy else arviz.from_dict(groups, **axes)
    values, own_dims = {}, {}
    for name, (rows, counted) in (
        {} if x is None else log_likelihood_rows(joint, x, observed)
    ).items():
        # A factor's value has one more dimension, which is empty.
        shape = shapes.get(name, torch.Size([*counted.shape, 0]))
        values[name], own_dims[name] = (
            rows,
            dims.get(name, dims_of(name, sites[name], shape))[: counted.dim()],
        )
        if not counted.all():  # LOO must not count masked rows.
            values[name], own_dims[name] = rows[:, counted], [f"{name}_counted"]
    if values:
        data["log_likelihood"] = arviz.dict_to_dataset(
            _by_chain(values, chains), dims=own_dims, coords=labels.coords
        )
    data.attrs.update(attrs)
    data.posterior.attrs.update(attrs)
    return data


def _predictive_groups(
    joint: Joint,
    sites: dict[str, Message],
    draws: dict[str, Tensor],
    observed: dict[str, Tensor],
    chains: int,
) -> dict[str, Any]:
    """Those that the model can be run forward for. It cannot draw from a flat prior or a factor."""
    layout, groups = joint.layout, {}
    latents = {name: draws[name] for name in [*layout.sites, *layout.enumerated] if name in draws}
    count, names = len(next(iter(draws.values()))), list(observed)
    shapes = {n: v.shape[1:] for n, v in draws.items()} | {n: v.shape for n, v in observed.items()}

    def drawn(given: dict[str, Tensor], wanted: list[str]) -> dict[str, Tensor]:
        found = predict(joint.program, [given], count, wanted, layout.dtype)
        return {name: value for name, value in found.items() if value.shape[1:] == shapes[name]}

    with suppress(RuntimeError, *NUMERICAL_ERRORS):
        groups["posterior_predictive"] = _by_chain(drawn(latents, names), chains)
    is_proper = all(
        not is_factor(m) and site_mask(m).any() for n, m in sites.items() if n not in layout.derived
    )
    with suppress(RuntimeError, *NUMERICAL_ERRORS):
        prior = _by_chain(drawn({}, [*draws, *names]) if is_proper else {}, 1)
        groups["prior"] = {name: prior[name] for name in prior if name in draws}
        groups["prior_predictive"] = {name: prior[name] for name in prior if name in observed}
    return groups


def _by_chain(values: dict[str, Any], chains: int) -> dict[str, Any]:
    return {name: value.unflatten(0, (chains, -1)).cpu().numpy() for name, value in values.items()}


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
