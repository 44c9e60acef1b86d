"""Which guide `fit` takes if it is given none, and why."""

from contextlib import suppress
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from ..approx.field.conditional import FieldConditional
from ..approx.field.search import MAX_GLOBALS, field_of, find_hierarchy
from ..approx.nested.blocks import MIN_GROUPS, Blocks, are_independent, find_blocks
from ..model.gradient_check import close_to
from ..model.hessians import is_twice_differentiable
from ..model.joint import Joint
from ..pyro_api.guides.base import BaseGuide
from ..pyro_api.guides.gaussian import MAX_DENSE_DIM, AutoFullCovariance, AutoMeanField
from ..pyro_api.guides.kept_blocks import KeptBlocks
from ..pyro_api.guides.kept_field import KeptField
from ..pyro_api.guides.nested import AutoNestedLaplace
from ..seeding import seeded
from ..simulators.ledger import OutOfRuns

# Independent coordinates get a diagonal covariance from this many on.
MIN_DIAGONAL_DIM = 100
# Up to this size, a dense guide and plain chains cost less than locals that are hard to solve for.
MAX_CHEAP_DENSE_DIM = 512
MAX_LISTED = 8
# Log scales and slopes that vary by this much keep a product near its value at the centre.
START_SD = 0.3


class Nest(IntEnum):
    """The most structure that the choice may use."""

    NOTHING = 0
    BLOCKS = 1
    FIELD = 2


class Choice(NamedTuple):
    guide: BaseGuide
    reason: str
    is_funnel: bool = False
    """Whether a climb from the guide's start would lead down a funnel, which is slow to leave."""


def choose(joint: Joint, start: Tensor, nesting: Nest) -> Choice:
    model = joint.program.model
    if not joint.layout.dim:
        return Choice(AutoMeanField(model), "which is empty, as no latent is continuous")
    if nesting and not joint.layout.calls:
        with suppress(RuntimeError, OutOfRuns):
            blocks = find_blocks(joint, start)
            # A field is fitted from values, which tell too little about a model's params.
            tries_field = nesting is Nest.FIELD and not joint.params
            found = _for_field(joint, start, blocks) if tries_field else None
            if found := found or _for_blocks(joint, start, blocks):
                return found
    if joint.layout.dim > MAX_DENSE_DIM:
        return Choice(AutoMeanField(model), "as there are too many latents for a dense covariance")
    return Choice(AutoFullCovariance(model), "the default")


def _for_field(joint: Joint, start: Tensor, blocks: Blocks | None) -> Choice | None:
    blocks = blocks if blocks and _hold_most(blocks) else None
    if (hierarchy := find_hierarchy(joint, start, blocks)) is None:
        return None
    if hierarchy.is_bilinear:
        is_crossed = blocks is not None and len(blocks.globals) > MAX_GLOBALS
        is_small = joint.layout.dim <= MAX_CHEAP_DENSE_DIM
        return _for_products(joint, start) if is_crossed and is_small else None
    if (field := field_of(joint, start, hierarchy.local_sites)) is None:
        return None
    solver = FieldConditional(joint, field, start)
    globals_ = start[field.split.globals] * start.new_tensor([[1.0], [0.0]])
    if not any(solver.log_marginal(row, solver.at(row)).isfinite() for row in globals_.split(1)):
        return None  # It has no smooth mode, as under a prior with a kink.
    if joint.layout.dim <= MAX_CHEAP_DENSE_DIM and any(map(solver.has_heavy_tails, globals_)):
        return None
    guide = AutoNestedLaplace.of_locals(joint.program.model, KeptField.solved_by(solver))
    shape = f"{len(field.split.index):,} values given the rest: {field.structure.field.description}"
    return Choice(guide, f"as {_listed(hierarchy.local_sites)} form a field of {shape}")


def _for_products(joint: Joint, start: Tensor) -> Choice | None:
    """Start near zero, which is where effects are and where scales are 1.

    It is not zero itself, where a product has no slope.
    """
    with seeded(0):
        loc = START_SD * torch.randn_like(start) / 3
    if not joint.log_joint(loc[None]).isfinite():
        return None
    covariance = START_SD**2 * torch.eye(len(loc)).to(loc)
    guide = AutoFullCovariance(joint.program.model, init_loc=loc, init_covariance=covariance)
    return Choice(guide, "as the crossed effects multiply each other", is_funnel=True)


def _for_blocks(joint: Joint, start: Tensor, blocks: Blocks | None) -> Choice | None:
    layout, model = joint.layout, joint.program.model
    if blocks is None or len(blocks.index) < MIN_GROUPS:
        return None
    singles = Blocks(torch.arange(layout.dim, device=start.device)[:, None], layout.dim)
    if layout.dim >= MIN_DIAGONAL_DIM and are_independent(joint, start, singles):
        return Choice(AutoMeanField(model), "as the latents are independent of each other")
    is_nested = 0 < len(blocks.globals) <= MAX_DENSE_DIM and _hold_most(blocks)
    if not (is_nested and is_twice_differentiable(joint, close_to(start))):
        return None
    groups = f"{len(blocks.index):,} groups that are independent given the rest"
    guide = AutoNestedLaplace.of_locals(model, KeptBlocks(blocks))
    return Choice(guide, f"as {_listed(blocks.sites(layout))} form {groups}")


def _hold_most(blocks: Blocks) -> bool:
    return len(blocks.globals) <= blocks.index.numel()


def _listed(names: list[str]) -> str:
    shown, more = ", ".join(map(repr, names[:MAX_LISTED])), len(names) - MAX_LISTED
    return f"{shown} and {more:,} more sites" if more > 0 else shown
