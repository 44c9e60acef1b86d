"""What depends on what in a model, found by running it at two points."""

from collections.abc import Collection
from dataclasses import replace

import torch
from pyro import poutine
from torch import Tensor

from ..errors import ModelError
from ..gaussian.differences import Differences
from ..private_api import Message
from .batching import map_in_loop
from .layout import Call, Layout
from .log_joint import log_joint, site_mask
from .program import Program
from .replay import Replay
from .supports import bijection, has_tensor_bounds


def _nearby(x: Tensor) -> Tensor:
    """A point close to `x` with none of its symmetries."""
    offsets = torch.arange(1, len(x) + 1, dtype=x.dtype, device=x.device).sin()
    return x + 0.01 * offsets * (1 + x.abs())


def _changes(pair: Tensor) -> bool:
    return bool(Differences(pair[:1], pair[1:], pair[:0]).changed.any())


def mark_moving_supports(program: Program, layout: Layout, x: Tensor) -> Layout:
    suspects = [name for name, site in layout.sites.items() if has_tensor_bounds(site.support)]
    if not suspects:
        return layout

    def centres(point: Tensor) -> list[Tensor]:
        run = Replay(layout, point).run(program, until=suspects)
        supports = {name: layout.sites[name].support_in(run.sites[name]["fn"]) for name in suspects}
        return [bijection(supports[n])(torch.ones_like(run.unconstrained[n])) for n in suspects]

    with torch.enable_grad(), poutine.block():
        pairs = map_in_loop(centres, torch.stack([x, _nearby(x)]))
    sites = dict(layout.sites)
    for name, pair in zip(suspects, pairs):
        if pair.shape[1:] != sites[name].shape:
            raise ModelError(
                f"The support of site {name!r} depends on an enumerated site. Sample it on a "
                "fixed support and transform the value."
            )
        sites[name] = replace(sites[name], moves=pair.requires_grad or _changes(pair))
    return replace(layout, sites=sites)


def mark_simulated(program: Program, layout: Layout, x: Tensor) -> Layout:
    """Find what depends on simulator outputs, and refuse what would need their gradients."""
    if not layout.calls:
        return layout

    def values(point: Tensor) -> dict[str, Tensor]:
        run = Replay(layout, point).run(program)
        inputs = Replay(layout, point).inputs_up_to(program, len(layout.calls) - 1)
        for simulator, own in zip(run.simulators, inputs):
            if run.params and own.requires_grad:
                raise ModelError(
                    f"Simulator {simulator.name!r} takes a pyro.param, which needs gradients to be "
                    "trained. Make it a sample site with a wide prior."
                )
        return {name: run.sites[name]["value"] for name in [*layout.sites, *layout.derived]}

    row = layout.with_example_outputs(x)
    other = torch.cat([x, _nearby(row[len(x) :])])
    with torch.enable_grad(), poutine.block():
        pairs = map_in_loop(values, torch.stack([row, other]))
    changed = {name for name, pair in pairs.items() if _changes(pair)}
    if bounded := sorted(changed & layout.sites.keys()):
        raise ModelError(
            f"The support of site {bounded[0]!r} depends on a simulator's outputs. Sample it on a "
            "fixed support and transform the value."
        )
    simulated = frozenset(layout.derived if layout.enumerated else changed)
    return replace(layout, simulated=simulated, calls=_with_depths(program, layout, _nearby(x)))


def _with_depths(program: Program, layout: Layout, x: Tensor) -> tuple[Call, ...]:
    """Change each call's outputs in turn, and see which calls then get other inputs."""
    calls = list(layout.calls)

    def inputs_given(fed: Collection[int]) -> list[Tensor]:
        outputs = [_nearby(c.example) if i in fed else c.example for i, c in enumerate(calls)]
        rows = torch.stack([layout.with_example_outputs(x), torch.cat([x, *outputs])])
        with torch.enable_grad(), poutine.block():
            return map_in_loop(
                lambda row: Replay(layout, row).inputs_up_to(program, len(calls) - 1), rows
            )

    is_chained = len(calls) > 1 and any(map(_changes, inputs_given(range(len(calls)))))
    for first in range(len(calls) - 1 if is_chained else 0):
        for index, pair in enumerate(inputs_given([first])):
            if _changes(pair) and calls[index].depth <= calls[first].depth:
                calls[index] = calls[index]._replace(depth=calls[first].depth + 1)
    return tuple(calls)


def drop_masked_entries(
    program: Program, layout: Layout, latents: dict[str, Message], x: Tensor
) -> Layout:
    """Give no coordinate to latent entries that neither have a prior nor affect anything."""
    masks = {name: site_mask(msg) for name, msg in latents.items()}
    masks = {name: mask for name, mask in masks.items() if mask.dim() and not mask.all()}
    # `obs_mask` never uses the entries it masks. A user's own mask may mean a flat prior.
    doubtful = [name for name in masks if not name.endswith("_unobserved")]
    slopes = layout.split(_slope_without_jacobians(program, layout, x)) if doubtful else {}
    sites = dict(layout.sites)
    for name, mask in masks.items():
        active = mask.expand(sites[name].batch_shape)
        if name in doubtful:
            active = active | (slopes[name] != 0).reshape(*active.shape, -1).any(-1)
        sites[name] = replace(sites[name], active=active.clone())
    layout = replace(layout, sites=sites)
    if not layout.dim:
        raise ModelError(f"Every entry of {sorted(sites)} is masked out: there is nothing to fit.")
    return layout


def _slope_without_jacobians(program: Program, layout: Layout, x: Tensor) -> Tensor:
    def without_jacobians(point: Tensor) -> Tensor:
        run = Replay(layout, point).run(program)
        run.log_jacobians.clear()
        return log_joint(run)

    points = _nearby(x)[None].requires_grad_()
    with torch.enable_grad(), poutine.block():
        value = map_in_loop(without_jacobians, points)
        return torch.autograd.grad(value.sum(), points)[0][0]
