"""Telling whether a stored fit is of this model and these data, without running a simulator."""

from typing import Any

import torch
from torch import Tensor

from ..guides.base import BaseGuide
from ..target.seeding import seeded
from ..target.target import Target

PROBES = 4


def describe(target: Target, guide: BaseGuide) -> dict[str, Any]:
    """The model's shapes, and what it computes at a few points."""
    centre = guide.centre()
    with seeded(0):
        x = centre + 0.01 * torch.randn(PROBES, len(centre)).to(centre) * centre.abs().clamp(max=1)
    examples = [call.example for call in target.layout.calls]
    return {
        "shapes": _shapes(target),
        "params": {name: leaf.detach().clone() for name, leaf in target.params.items()},
        "points": x,
        "examples": examples,
        "readings": _readings(target, x, examples),
    }


def matches(description: dict[str, Any], target: Target, guide: BaseGuide) -> str | None:
    """None if the description is of this model, or else how it differs."""
    for part, shapes in _shapes(target).items():
        if description["shapes"][part] != shapes:
            return f"its {part} were {description['shapes'][part]}, and are now {shapes}"
    now = {name: leaf.detach().clone() for name, leaf in target.params.items()}
    device = guide.centre().device
    _assign(target, description["params"])
    try:
        examples = [example.to(device) for example in description["examples"]]
        readings = _readings(target, description["points"].to(device), examples).cpu()
    finally:
        _assign(target, now)
    if not torch.allclose(readings, description["readings"], rtol=1e-11, atol=0, equal_nan=True):
        return "the data, priors or likelihood differ"
    return None


def _shapes(target: Target) -> dict[str, Any]:
    layout = target.layout
    return {
        "sites": [[name, list(site.shape)] for name, site in layout.sites.items()],
        "params": [[name, list(leaf.shape)] for name, leaf in target.params.items()],
        "simulator sizes": [[call.inputs.size, call.outputs.size] for call in layout.calls],
    }


def _readings(target: Target, x: Tensor, examples: list[Tensor]) -> Tensor:
    """The simulators' inputs and the log joint at each point, given fixed outputs."""
    rows = torch.cat([x, *(example.expand(len(x), -1) for example in examples)], -1)
    rows = torch.cat([rows, x.new_zeros(len(x), 1)], -1) if examples else x
    with torch.no_grad():
        values = target.traced(rows)[:, None]
    return torch.cat([target.rehearsed_inputs(rows), values], -1) if examples else values


@torch.no_grad()
def _assign(target: Target, values: dict[str, Tensor]) -> None:
    for name, leaf in target.params.items():
        leaf.copy_(values[name])
