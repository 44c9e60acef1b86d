"""Finding a sparse field in a model as it is written, and verifying it."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...fields.structure import Structure
from ...model.batching import NUMERICAL_ERRORS
from ...model.hessians import hessian_products
from ...model.joint import Joint
from ...model.layout import Layout
from ...model.recorded import Recorded, record_log_joint
from ...recording.recorder import Unrecordable
from ...recording.scales import find_products
from ...recording.sparse_hessian import SparseHessian
from ...recording.unfolding import NotSparse
from ...seeding import seeded
from ..nested.blocks import MIN_GROUPS, Blocks

# The globals are fitted from values alone, at a cost that grows with the square of their number.
MAX_GLOBALS = 12


class SparseField(NamedTuple):
    split: Blocks
    """Each coordinate of the field counts as a block."""
    structure: Structure
    hessian: SparseHessian


class Hierarchy(NamedTuple):
    local_sites: list[str]
    is_bilinear: bool
    """Whether some of them multiply others, as slopes do abilities in an item response model."""


def find_field(joint: Joint, x: Tensor, blocks: Blocks | None) -> SparseField | None:
    """The field of a hierarchical model, unless independent blocks already cover it."""
    hierarchy = find_hierarchy(joint, x, blocks)
    # The joint mode of a product is far from its mass, which Laplace's method would miss.
    if hierarchy is None or hierarchy.is_bilinear:
        return None
    return field_of(joint, x, hierarchy.local_sites)


def find_hierarchy(joint: Joint, x: Tensor, blocks: Blocks | None) -> Hierarchy | None:
    """None unless a few sites scale many others, of which some are outside the blocks."""
    layout = joint.layout
    if not isinstance(joint, Recorded) or layout.enumerated or not joint.plan.batcher.vectorised:
        return None
    names, sizes = list(layout.sites), layout.sizes

    def size_of(sites: Iterable[int]) -> int:
        return sum(sizes[site] for site in sites)

    products = find_products(joint.function.graph, sizes)
    globals_ = {
        site for product in products for site in product.scales if sizes[site] <= MAX_GLOBALS
    }
    scaled = {site for product in products if product.scales & globals_ for site in product.scaled}
    covered = {names.index(name) for name in blocks.sites(layout)} if blocks else set()
    if size_of(scaled - globals_ - covered) < MIN_GROUPS:
        return None
    # A bounded number, such as a dispersion, is seldom near Gaussian.
    is_bounded = [bool(flags.any()) for flags in layout.constrained(x).split(sizes)]
    globals_ |= {site for site, size in enumerate(sizes) if is_bounded[site] and size == 1} - scaled
    if size_of(globals_) > min(MAX_GLOBALS, layout.dim / 3):
        return None
    local_sites = [name for site, name in enumerate(names) if site not in globals_]
    return Hierarchy(local_sites, any(product.scales - globals_ for product in products))


def field_of(joint: Joint, x: Tensor, names: Collection[str]) -> SparseField | None:
    """The named sites as a field, if their information can be read off the model's graph."""
    layout = joint.layout
    is_local = np.repeat([name in names for name in layout.sites], layout.sizes)
    if x.device.type != "cpu" or is_local.all():  # The factorisations are SciPy's.
        return None
    split = Blocks(torch.as_tensor(np.flatnonzero(is_local))[:, None], layout.dim)
    with suppress(NotSparse, Unrecordable, RuntimeError, *NUMERICAL_ERRORS), seeded(0):
        x = plausible_start(joint, split, x)
        graph = record_log_joint(joint.plain, [], opens_sums=False)
        hessian = SparseHessian(graph, split.index[:, 0], x)
        structure = Structure(hessian.pattern, hessian.dense_rows, site_numbers(layout, split))
        found = SparseField(split, structure, hessian)
        if is_faithful(found, joint, x + 0.01 * torch.randn_like(x)):
            return found
    return None


def plausible_start(joint: Joint, split: Blocks, x: Tensor) -> Tensor:
    """A vague prior's draws can be so far out that no derivative is finite. Zero may then serve."""
    points = torch.stack([x, x.index_fill(0, split.index[:, 0], 0), 0 * x])
    return points[joint.log_joint(points).argmax()]


def site_numbers(layout: Layout, split: Blocks) -> np.ndarray:
    return np.repeat(np.arange(len(layout.sites)), layout.sizes)[split.index[:, 0].numpy()]


@torch.no_grad()
def is_faithful(found: SparseField, joint: Joint, x: Tensor) -> bool:
    """Whether a random product with the sparse matrix is that of autograd with the whole model."""
    index = found.split.index[:, 0]
    vector = torch.zeros_like(x).index_copy(0, index, torch.randn_like(x[index]))[None]
    true = -hessian_products(joint, x, vector)[:, index]
    entries = found.hessian(x[None])
    errors = (found.structure.times(entries, vector[:, index]) - true).abs()
    sizes = found.structure.times(entries.abs(), vector[:, index].abs()).abs()
    return bool((errors <= 1e-6 * (sizes + sizes.mean())).all())
