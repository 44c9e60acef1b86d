"""Telling whether a stored fit is of this model and these data, without running a simulator."""

from typing import Any

import torch
from torch import Tensor

from ..model.format_1 import IGNORES_VALIDITY, switched
from ..model.joint import Joint
from ..model.supports import Image, elementwise
from ..seeding import seeded

PROBES = 4
# Readings may differ by this share, and by this many nats. Processors round differently, which
# shows only in float32. A thousandth of a nat is what a shift of 0.05 sds makes at a mode.
ROUNDING = {"rtol": 1e-11, "atol": 1e-9}
FLOAT32_ROUNDING = {"rtol": 1e-6, "atol": 1e-3}


def describe(joint: Joint, centre: Tensor) -> dict[str, Any]:
    """The model's shapes, and what it computes at a few points near `centre`."""
    with seeded(0):
        x = centre + 0.01 * torch.randn(PROBES, len(centre)).to(centre) * centre.abs().clamp(max=1)
    examples = [call.example for call in joint.layout.calls]
    return {
        "shapes": _shapes(joint),
        "params": joint.param_values(),
        "points": x,
        "examples": examples,
        "readings": _readings(joint, x, examples),
        "declared_supports": joint.program.as_in_format_1,
    }


def is_of_format_1(description: dict[str, Any]) -> bool:
    """Whether the fit was made by the code of format 1, which did not yet write this key."""
    return description.get("declared_supports", True)


def has_other_coordinates(description: dict[str, Any], joint: Joint) -> bool:
    """Whether a site of the same model was then mapped to unconstrained space in another way."""
    supports = (elementwise(site.support) for site in joint.layout.sites.values())
    same_sites = description["shapes"] == _shapes(joint)
    is_mapped = any(isinstance(support, Image) for support in supports)
    return same_sites and is_mapped and is_of_format_1(description)


def matches(description: dict[str, Any], joint: Joint) -> str | None:
    """None if the description is of this model, or else how it differs."""
    for part, shapes in _shapes(joint).items():
        if description["shapes"][part] != shapes:
            return f"its {part} were {description['shapes'][part]}, and are now {shapes}"
    is_same = has_same_readings(description, joint)
    return None if is_same else "the data, priors or likelihood differ"


def has_common_call(description: dict[str, Any], joint: Joint) -> bool:
    """Whether a simulator call of the model has the sizes of one of the stored fit's."""
    stored = description["shapes"]["simulator sizes"]
    return any(sizes in stored for sizes in _shapes(joint)["simulator sizes"])


def has_same_readings(description: dict[str, Any], joint: Joint) -> bool:
    agrees = _agreement(description, joint)
    if joint.program.as_in_format_1:  # It gave many impossible values a density.
        with switched(IGNORES_VALIDITY):
            agrees |= _agreement(description, joint)
    return bool(agrees.all())


def _agreement(description: dict[str, Any], joint: Joint) -> Tensor:
    """Which of the stored readings the model repeats, up to rounding."""
    device = joint.example.device
    with joint.at_params(description["params"]):
        examples = [example.to(device) for example in description["examples"]]
        readings = _readings(joint, description["points"].to(device), examples)
    # The readings end with the log joint. Simulators' inputs have units, so nats do not apply.
    rounding = FLOAT32_ROUNDING if joint.plan.batcher.copies.has_widened else ROUNDING
    sizes = torch.ones_like(readings)
    sizes[:, :-1] = 1e-3 * readings[:, :-1].abs().nan_to_num().amax(0)
    allowed = rounding["rtol"] * readings.abs().nan_to_num() + rounding["atol"] * sizes
    old = description["readings"].to(device)
    return ((readings - old).abs() <= allowed) | readings.isclose(old, 0, 0, equal_nan=True)


def _shapes(joint: Joint) -> dict[str, Any]:
    layout = joint.layout
    return {
        "sites": [[name, list(site.shape)] for name, site in layout.sites.items()],
        "params": [[name, list(leaf.shape)] for name, leaf in joint.params.items()],
        "simulator sizes": [[call.inputs.size, call.outputs.size] for call in layout.calls],
    }


def _readings(joint: Joint, x: Tensor, examples: list[Tensor]) -> Tensor:
    """The simulators' inputs and the log joint at each point, given fixed outputs."""
    rows = torch.cat([x, *(example.expand(len(x), -1) for example in examples)], -1)
    rows = torch.cat([rows, x.new_zeros(len(x), 1)], -1) if examples else x
    with torch.no_grad():
        values = joint.traced(rows)[:, None]
    return torch.cat([*joint.simulator_inputs(rows), values], -1) if examples else values
