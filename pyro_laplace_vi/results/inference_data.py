"""A result in ArviZ's form: a DataTree, or an InferenceData before ArviZ 1.0."""

import math
import warnings
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import compress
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
from .prediction import Request, predict

# ArviZ expects a few long chains, so our many short ones are joined end to end in this many rows.
JOINED_CHAINS = 4

Group = dict[str, Tensor]


def in_chain_order(draws: Draws | None, count: int) -> tuple[Tensor, Group] | None:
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
    draws: Group,
    count: int,
    x: Tensor | None,
    stats: Group,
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
    data = {name: _observations(msg) for name, msg in observed.items() if not is_factor(msg)}
    groups = {"posterior": draws, "observed_data": {n: value[None] for n, value in data.items()}}
    if predictive:
        groups |= _predictive_groups(joint, sites, draws, data, count)
    counted = {name: _counted_rows(observed[name], value) for name, value in data.items()}
    if x is not None:
        rows = log_likelihood_rows(joint, x, observed)
        groups["log_likelihood"] = {name: own.values for name, own in rows.items()}
        counted |= {name: own.counted for name, own in rows.items()}

    axes = _Axes(labels, sites)
    datasets = {"sample_stats": _dataset(arviz, stats, {}, {})} if stats else {}
    for title, group in groups.items():
        masks = {} if title in ("posterior", "prior") else counted
        group, dims = axes.labelled(_blanked(joint, group), masks, data)
        if title not in ("posterior", "prior", "log_likelihood"):
            group = {name: _typed(observed[name], values) for name, values in group.items()}
        shape = () if title == "observed_data" else (1 if "prior" in title else chains, -1)
        arrays = {n: v.unflatten(0, shape) if shape else v[0] for n, v in group.items()}
        if arrays:
            datasets[title] = _dataset(arviz, arrays, dims, axes.coords, has_draws=bool(shape))
    return _joined(arviz, datasets, attrs)


@dataclass
class _Axes:
    """The names and labels of each site's dimensions, which must agree between the groups."""

    labels: Labels
    sites: dict[str, Message]
    coords: dict[str, list[str]] = field(init=False)

    def __post_init__(self) -> None:
        self.coords = dict(self.labels.coords)

    def labelled(
        self, group: Group, counted: Group, data: Group
    ) -> tuple[Group, dict[str, list[str]]]:
        """The group less its masked rows, which checks and LOO must not count, and its dims."""
        kept, dims = {}, {}
        for name, values in group.items():
            own = self._dims(name, values.shape[1:], data)[: values.dim() - 1]
            if name in counted and not (mask := counted[name]).all():
                rows = f"{name}_counted"
                entries = self.labels.along(name, mask.shape)
                self.coords[rows] = list(compress(entries, mask.flatten().tolist()))
                values, own = values[:, mask], [rows, *own[mask.dim() :]]
            kept[name], dims[name] = values, own
        return kept, dims

    def _dims(self, name: str, shape: torch.Size, data: Group) -> list[str]:
        if name in data and name not in self.labels.dims:
            shape = data[name].shape
        elif is_factor(self.sites[name]):  # Its value has one more dimension, which is empty.
            shape = torch.Size([*shape, 0])
        given = self.labels.dims.get(name, [])
        return given if len(given) >= len(shape) else dims_of(name, self.sites[name], shape)


def _predictive_groups(
    joint: Joint, sites: dict[str, Message], draws: Group, data: Group, count: int
) -> dict[str, Group]:
    """A model cannot be run forward from a flat prior or a factor, so it then has no prior."""
    layout = joint.layout
    latents = {name: draws[name] for name in [*layout.sites, *layout.enumerated] if name in draws}

    def drawn(title: str, given: Group, names: list[str]) -> Group:
        try:
            found = predict(joint.program, [given], Request(count, names, layout.dtype))
        except (RuntimeError, *NUMERICAL_ERRORS) as error:
            warnings.warn(f"The {title} is left out, as it raised {error!r}.", stacklevel=5)
            return {}
        for name in found.keys() & data.keys():
            if found[name].shape[1:] != data[name].shape:
                warnings.warn(f"The {title} of {name!r} does not have its shape.", stacklevel=5)
                del found[name]
        return found

    groups = {"posterior_predictive": drawn("posterior predictive", latents, list(data))}
    own = (msg for name, msg in sites.items() if name not in layout.derived)
    if all(not is_factor(msg) and site_mask(msg).any() for msg in own):
        prior = drawn("prior", {}, [*draws, *data])
        groups["prior"] = {name: prior[name] for name in prior if name in draws}
        groups["prior_predictive"] = {name: prior[name] for name in prior if name in data}
    return groups


def _observations(msg: Message) -> Tensor:
    """The observations, with NaN for any that are masked out."""
    msg = by_row(msg)
    fn, value, counted = msg["fn"], torch.as_tensor(msg["value"]).detach(), site_mask(msg)
    value = value.expand(np.broadcast_shapes(value.shape, fn.batch_shape + fn.event_shape))
    return (
        value if counted.all() else value.where(counted[(..., *[None] * fn.event_dim)], torch.nan)
    )


def _typed(msg: Message, values: Tensor) -> Tensor:
    """ArviZ tells counts from continuous data by their type."""
    with suppress(NotImplementedError):  # A distribution need not declare its support.
        if msg["fn"].support.is_discrete and values.eq(values.long()).all():
            return values.long()
    return values if values.is_floating_point() else values.double()


def _counted_rows(msg: Message, value: Tensor) -> Tensor:
    msg = by_row(msg)
    return site_mask(msg).expand(value.shape[: value.dim() - msg["fn"].event_dim])


def _blanked(joint: Joint, group: Group) -> Group:
    """NaN for the entries of a latent that are masked out, such as those of `obs_mask`."""
    sites = (site for site in joint.layout.sites.values() if site.active is not None)
    return group | {
        site.name: group[site.name].where(site.active_entries, torch.nan)
        for site in sites
        if site.name in group
    }


def _dataset(
    arviz: Any,
    group: Group,
    dims: dict[str, list[str]],
    coords: dict[str, list[str]],
    has_draws: bool = True,
) -> Any:
    arrays = {name: value.cpu().numpy() for name, value in group.items()}
    leading = {
        "default_dims" if _is_legacy(arviz) else "sample_dims": ["chain", "draw"] * has_draws
    }
    return arviz.dict_to_dataset(arrays, dims=dims, coords=coords, **leading)


def _joined(arviz: Any, datasets: dict[str, Any], attrs: dict[str, str]) -> Any:
    xarray = require("xarray", "arviz")
    if "posterior" in datasets:
        datasets["posterior"].attrs.update(attrs)
    is_legacy = _is_legacy(arviz)
    data = arviz.InferenceData(**datasets) if is_legacy else xarray.DataTree.from_dict(datasets)
    data.attrs.update(attrs)
    return data


def _is_legacy(arviz: Any) -> bool:
    return arviz.__version__.startswith("0.")
