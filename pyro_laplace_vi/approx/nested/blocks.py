"""Splitting the latents into globals and blocks of locals that are independent given them.

Plates only suggest a split: they speak of the prior, and of nothing that is indexed later. So each
way of lining sites up in groups is tested on the log joint itself.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ...errors import ModelError
from ...fields.field import take
from ...gaussian.arrowhead import times
from ...gaussian.differences import differences
from ...model.density import Density
from ...model.layout import Layout, Site
from ...seeding import seeded

MAX_BLOCK_SIZE = 32
# Fewer groups than this are not worth nesting.
MIN_GROUPS = 3


@dataclass(frozen=True, eq=False)
class Blocks:
    index: Tensor
    """The flat coordinates of the locals, with a row for each block."""
    dim: int

    @cached_property
    def globals(self) -> Tensor:
        is_global = torch.ones(self.dim, dtype=torch.bool, device=self.index.device)
        return is_global.index_fill(0, self.index.flatten(), False).nonzero()[:, 0]

    @cached_property
    def _order(self) -> Tensor:
        return torch.cat([self.globals, self.index.flatten()]).argsort()

    def split(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return take(x, self.globals), take(x, self.index.flatten()).unflatten(-1, self.index.shape)

    def join(self, globals_: Tensor, locals_: Tensor) -> Tensor:
        parts = [globals_.expand(*locals_.shape[:-2], -1), locals_.flatten(-2)]
        return take(torch.cat(parts, -1), self._order)

    def site_names(self, layout: Layout) -> list[str]:
        """The site at each position of a block."""
        return [layout.site_of(int(i)) for i in self.index[0]] if self.index.numel() else []

    def sites(self, layout: Layout) -> list[str]:
        is_local = torch.ones(self.dim, dtype=torch.bool).index_fill(0, self.globals.cpu(), False)
        flags = is_local.split(layout.sizes)
        return [name for name, own in zip(layout.sites, flags) if own.any()]


class Locals(NamedTuple):
    """For each row of globals, the mean (J, k) and covariance factor (J, k, k) of the blocks."""

    loc: Tensor
    factor: Tensor

    def around(self, globals_: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
        """The globals and locals at whitened points (row, point, block, k), flattened together."""
        points = self.loc[:, None] + times(self.factor[:, None], z)
        return globals_.repeat_interleave(points.shape[1], 0), points.flatten(0, 1)


def find_blocks(density: Density, x: Tensor, names: Collection[str] | None = None) -> Blocks | None:
    """The split with the most locals, or the one whose locals are exactly the named sites."""
    layout, found = density.layout, []
    if unknown := set(names or ()) - layout.sites.keys():
        raise ModelError(f"{sorted(unknown)} are not latent sites. Those are {list(layout.sites)}.")
    for options in _line_ups(layout, names, x.device):
        kept: dict[str, Tensor] = {}
        for name, index in sorted(options, key=lambda option: -option[1].numel()):
            trial = Blocks(torch.cat([*kept.values(), index], 1), layout.dim)
            fits = name not in kept and trial.index.shape[1] <= MAX_BLOCK_SIZE
            if fits and are_independent(density, x, trial):
                kept[name] = index
        if len(kept) == len(layout.sites) > 1 and names is None:
            kept.popitem()  # Something must be global.
        if kept and (names is None or kept.keys() == set(names)):
            found.append(torch.cat([kept[name] for name in layout.sites if name in kept], 1))
    if found:
        return Blocks(max(found, key=lambda index: (index.numel(), len(index))), layout.dim)
    if names:
        raise ModelError(
            f"The sites {sorted(names)} do not fall into independent blocks of at most "
            f"{MAX_BLOCK_SIZE} numbers, given the other sites. Name fewer of them as locals, or "
            "let the guide find them."
        )
    return None


def _line_ups(
    layout: Layout, names: Collection[str] | None, device: torch.device
) -> Iterator[list[tuple[str, Tensor]]]:
    """For each number of groups, the sites that could have that many, with their coordinates."""
    by_count = defaultdict(list)
    coordinates = torch.arange(layout.dim, device=device).split(layout.sizes)
    for site, own in zip(layout.sites.values(), coordinates):
        if site.size and (names is None or site.name in names):
            for index in _groupings(site, own, whole=names is not None):
                by_count[len(index)].append((site.name, index))
    yield from by_count.values()


def _groupings(site: Site, own: Tensor, *, whole: bool) -> list[Tensor]:
    counts = {site.size, *([] if site.active is not None else [site.batch_shape.numel()])}
    if site.active is not None:
        counts.add(int(site.active.sum()))
    groupings = [own.view(count, -1) for count in sorted(counts, reverse=True) if count > 1]
    if site.active is None and len(shape := site.unconstrained_shape) > 1:
        axes = (axis for axis, size in enumerate(shape) if 1 < size < site.size)
        groupings += [own.view(shape).movedim(axis, 0).flatten(1) for axis in axes]
    return [*groupings, own[None]] if whole else groupings


def bit_masks(count: int, device: torch.device) -> Tensor:
    """For each bit of a block's number, which blocks have it set: (bits, blocks, 1)."""
    bits = torch.arange((count - 1).bit_length(), device=device)
    return (torch.arange(count, device=device) >> bits[:, None] & 1).bool()[..., None]


def are_independent(density: Density, x: Tensor, blocks: Blocks) -> bool:
    """Whether moving some blocks leaves the gradient of all others as it was.

    Any two blocks differ in some bit of their numbers, so one probe for each bit tries every pair.
    The moves are finite, so they also find couplings with no curvature, such as |a[1] - a[0]|.
    """

    def gradients_of_locals(points: Tensor) -> Tensor:
        values, gradients, _ = density.evaluate(points)
        return gradients.where(values.isfinite()[:, None], torch.nan)[:, blocks.index]

    moved = bit_masks(len(blocks.index), x.device)
    with seeded(0):
        offset, shift = torch.randn(2, blocks.dim).to(x)
    shifts = blocks.join(0 * x[blocks.globals], shift[blocks.index] * moved)
    for size in (0.5, 1e-3, 1e-6, 1e-9):
        points = (x + size * offset)[None]
        found = differences(gradients_of_locals, points, size * shifts, central=False)
        if torch.cat(found, 1).isfinite().all():
            return bool((moved | ~found.changed).all())
    return False
