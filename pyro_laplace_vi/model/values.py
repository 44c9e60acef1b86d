"""From flat points to the values of a model's sites."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from .. import budget
from .batching import first_that_works, map_in_chunks
from .layout import Layout
from .log_joint import eliminate
from .program import Program
from .replay import Replay
from .supports import bijection


def site_values(
    program: Program | None, layout: Layout, x: Tensor, names: Sequence[str], work: int = 0
) -> dict[str, Tensor]:
    """The named latent and derived sites at each row of `x`.

    The model runs only if it must, and only as far as it must. `work` is its size for one point.
    """
    fixed = {n for n in names if n in layout.sites and not layout.sites[n].moves}
    parts = layout.split(x)
    values = {name: bijection(layout.sites[name].support)(parts[name]) for name in fixed}
    if rest := [name for name in names if name not in fixed]:
        assert program is not None
        at_point = partial(_at_point, program, layout, rest)
        values |= map_in_chunks(at_point, x, max(1, budget.CHUNK // 2 // max(work, x.shape[-1])))
    return {name: values[name] for name in names}


def as_seen(layout: Layout, x: Tensor) -> Tensor:
    """Flat points with each coordinate constrained, where that can be done one by one."""
    parts = []
    for site, part in zip(layout.sites.values(), x.split(layout.sizes, -1)):
        if not site.moves and site.shape == site.unconstrained_shape:
            part = bijection(site.support)(site.unflatten(part)).reshape(len(x), -1)
            part = part if site.positions is None else part[:, site.positions]
        parts.append(part)
    return torch.cat(parts, -1)


def constrain(program: Program, layout: Layout, x: Tensor) -> dict[str, tuple[Tensor, Tensor]]:
    """The value and log Jacobian, at each row of `x`, of each site whose support moves."""

    def at_point(point: Tensor) -> dict[str, tuple[Tensor, Tensor]]:
        run = Replay(layout, point).run(program, until=layout.moving)
        sites = {}
        for name in layout.moving:
            site, msg = layout.sites[name], run.sites[name]
            transform, value = bijection(site.support_in(msg["fn"])), msg["value"]
            sites[name] = value, site.log_jacobian(transform, run.unconstrained[name], value)
        return sites

    return first_that_works(lambda batcher: batcher.map(at_point, x))[1]


def _at_point(program: Program, layout: Layout, names: list[str], x: Tensor) -> dict[str, Tensor]:
    discrete = None
    if layout.enumerated and any(name in layout.derived for name in names):
        discrete = eliminate(Replay(layout, x).run(program)).sample()
    run = Replay(layout, x, discrete).run(program, until=names)
    return {name: run.sites[name]["value"] for name in names}
