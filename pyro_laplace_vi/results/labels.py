"""Names for the dimensions of a model's sites, and for the entries along them."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from ..model.batching import map_in_loop
from ..model.joint import Joint
from ..model.log_joint import eliminate, is_factor
from ..model.replay import Replay
from ..private_api import Message, is_deterministic
from ..seeding import seeded


class Labels(NamedTuple):
    coords: dict[str, list[str]]
    """The entries along each labelled dimension."""
    dims: dict[str, list[str]]
    """The dimensions of each site. It is empty if the user has labelled nothing."""

    @classmethod
    def of(
        cls,
        joint: Joint,
        columns: Mapping[str, list[str]],
        coords: Mapping[str, Iterable[Any]] | None,
        dims: Mapping[str, Sequence[str] | str] | None,
    ) -> Self:
        """Plates name their own dimensions, and `dims` names the last ones of a site.

        :param columns: The labels of each argument that has any, by its name. They also label a
            plate of that name.
        """
        sizes = {frame.name: frame.full_size for frame in joint.layout.frames}
        entries = {name: own for name, own in columns.items() if sizes.get(name) == len(own)}
        if not (entries or coords or dims):
            return cls({}, {})
        entries |= {name: _as_text(values) for name, values in (coords or {}).items()}
        sites = {name: msg for name, msg in example_sites(joint).items() if not is_factor(msg)}
        shapes = {name: torch.as_tensor(msg["value"]).shape for name, msg in sites.items()}
        found = {name: dims_of(name, msg, shapes[name]) for name, msg in sites.items()}
        for name, own in (dims or {}).items():
            own = [own] if isinstance(own, str) else list(own)
            if name not in sites:
                raise ValueError(f"dims names {name!r}, but the model's sites are {list(sites)}.")
            if len(own) > len(shapes[name]):
                raise ValueError(
                    f"dims gives site {name!r} the dimensions {own}, but its shape is "
                    f"{tuple(shapes[name])}."
                )
            found[name][len(shapes[name]) - len(own) :] = own
        for dim, values in entries.items():
            _check(dim, values, found, shapes)
            _check_order(dim, values, columns)
        return cls(entries, found)

    def along(self, site: str, shape: Sequence[int]) -> list[str]:
        """A label for each entry of a site, without the site's name."""
        dims = self.dims.get(site) or [""] * len(shape)
        axes = [self.coords.get(dim) or map(str, range(size)) for dim, size in zip(dims, shape)]
        return [", ".join(index) for index in product(*axes)]


def _as_text(labels: Any) -> list[str]:
    is_dates = getattr(getattr(labels, "dtype", None), "kind", None) == "M"
    return list(map(str, labels.astype(str) if is_dates else labels))  # Days then show no time.


def _check_order(dim: str, values: list[str], columns: Mapping[str, list[str]]) -> None:
    """`column.unique()` has the right labels, in another order than their codes."""
    same = [name for name, own in columns.items() if sorted(own) == sorted(values)]
    if same and not any(columns[name] == values for name in same):
        raise ValueError(
            f"coords has the labels of {same[0]!r} for {dim!r}, but not in the order of their "
            f"codes, which begins {columns[same[0]][:3]}. Pass the column's "
            ".astype('category').cat.categories, or give it categories in your order."
        )


def _check(
    dim: str, values: list[str], dims: dict[str, list[str]], shapes: dict[str, torch.Size]
) -> None:
    sizes = {site: shapes[site][own.index(dim)] for site, own in dims.items() if dim in own}
    if not sizes:
        known = sorted({name for site, own in dims.items() for name in own if "_dim_" not in name})
        raise ValueError(
            f"coords names {dim!r}, which is no site's dimension. Use one of {known}, or give a "
            f"site that dimension with dims={{site: [{dim!r}]}}."
        )
    for site, size in sizes.items():
        if size != len(values):
            raise ValueError(
                f"coords has {len(values):,} labels for {dim!r}, but site {site!r} has {size:,} "
                "entries along it. Give one label for each, in the order of their indices."
            )
    if len(set(values)) < len(values):
        raise ValueError(f"coords repeats a label of {dim!r}. Give each entry its own.")


def example_sites(joint: Joint) -> dict[str, Message]:
    """The sites of one run, with any enumerated ones set to a valid value."""
    found: dict[str, Message] = {}

    def run(point: Tensor) -> Tensor:
        found.update(_replayed(joint, point).sites)
        return point

    with torch.no_grad(), seeded(0):
        map_in_loop(run, joint.example[None])
    return found


def _replayed(joint: Joint, point: Tensor) -> Replay:
    run = Replay(joint.layout, point).run(joint.program)
    if not joint.layout.enumerated:
        return run
    return Replay(joint.layout, point, eliminate(run).sample()).run(joint.program)


def dims_of(name: str, msg: Message, shape: torch.Size) -> list[str]:
    dims = [f"{name}_dim_{axis}" for axis in range(len(shape))]
    event_dim = msg["fn"].event_dim
    if is_deterministic(msg) and event_dim == len(shape):
        event_dim = 0  # By default it calls every dimension an event, even those of its plates.
    for frame in msg["cond_indep_stack"]:
        axis = len(shape) - event_dim + frame.dim if frame.vectorized else -1
        if axis >= 0 and shape[axis] == frame.size:
            dims[axis] = frame.name
    return dims
