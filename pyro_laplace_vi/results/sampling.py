"""Drawing a model's sites from a fitted posterior."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from .. import budget
from ..errors import require_positive
from ..model.joint import Joint
from ..model.layout import Layout
from ..model.values import site_values

# Unless they are named, larger derived sites are left out of a summary.
MAX_SUMMARY_ENTRIES = 1000


def small_sites(joint: Joint) -> list[str]:
    """The continuous latents, and the derived sites that are worth showing unasked."""
    layout = joint.layout
    sizes = {name: shape.numel() for name, shape in layout.free_derived.items()}
    # A class for each row would bury the unknowns that all rows share.
    limits = dict.fromkeys(layout.enumerated if layout.dim or joint.params else (), 1)
    return [*layout.sites, *(n for n in sizes if sizes[n] <= limits.get(n, MAX_SUMMARY_ENTRIES))]


def shown_sites(joint: Joint) -> list[str]:
    """The same, with a site that has an `obs_mask` shown by its missing entries alone."""
    return [name for name in small_sites(joint) if f"{name}_unobserved" not in joint.layout.sites]


@torch.no_grad()
def sites_at(
    joint: Joint, blocks: Iterable[Tensor], count: int, names: Sequence[str]
) -> dict[str, Tensor]:
    """The named sites at blocks of flat points, of which there are `count` in all."""
    layout, start = joint.layout, 0
    draws: dict[str, Tensor] = {}
    for x in blocks:
        x = joint.solved(x) if layout.simulated & set(names) else x
        for name, value in site_values(joint.program, layout, x, names, joint.plan.work).items():
            dtype = layout.dtype if value.is_floating_point() else value.dtype
            if name not in draws:
                draws[name] = value.new_empty(count, *value.shape[1:], dtype=dtype)
            draws[name][start : start + len(x)] = value
        start += len(x)
    return draws


def check_request(layout: Layout, count: int, names: Sequence[str]) -> None:
    shapes = {name: site.shape for name, site in layout.sites.items()} | layout.derived
    if unknown := [name for name in names if name not in shapes]:
        raise ValueError(f"The model has no site {unknown[0]!r} to draw. It has {list(shapes)}.")
    require_positive(num_samples=count)
    if count * sum(shapes[name].numel() for name in names) > budget.MAX_OUTPUT:
        largest = max(names, key=lambda name: shapes[name].numel())
        raise ValueError(
            f"{count:,} draws would hold over {budget.MAX_OUTPUT:,} numbers, most of them at site "
            f"{largest!r}. Ask for fewer draws, or choose sites with sites=[...]."
        )
