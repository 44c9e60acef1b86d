"""A user's function for the conditional mode, applied to flat globals."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...errors import ModelError
from ...model.joint import Joint
from ...model.supports import bijection
from .blocks import Blocks

ModeFn = Callable[..., dict[str, Tensor]]


def given_mode(fn: ModeFn, blocks: Blocks, joint: Joint, globals_: Tensor) -> Tensor:
    """The blocks' modes at each row of globals."""
    layout, program = joint.layout, joint.program
    local = set(blocks.site_names(layout))
    transforms = {name: bijection(site.support) for name, site in layout.sites.items()}

    def at_point(point: Tensor) -> Tensor:
        parts = layout.split(blocks.join(point, point.new_zeros(blocks.index.shape)))
        values = {name: transforms[name](u) for name, u in parts.items() if name not in local}
        modes = fn(values, *program.args, **program.kwargs)
        if modes.keys() != local:
            raise ModelError(f"conditional_mode must return exactly the locals, {sorted(local)}.")
        parts |= {name: transforms[name].inv(mode) for name, mode in modes.items()}
        return torch.cat([site.flatten(parts[n]) for n, site in layout.sites.items()])[blocks.index]

    return joint.plan.batcher.map(at_point, globals_)
