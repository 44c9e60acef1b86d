"""Learning a model's layout from a few runs."""

from typing import Any

import pyro.distributions as dist
import torch
from pyro.distributions.util import broadcast_shape
from pyro.infer.autoguide import init_to_sample
from torch import Tensor

from ..errors import CheckpointError, ModelError, SimulatorError
from ..private_api import Message, is_custom_start
from .checks import check_observed, check_shape, has_gaps
from .dependence import drop_masked_entries, mark_moving_supports, mark_simulated
from .enumeration_check import check_enumeration
from .layout import Call, Layout, Site
from .log_joint import is_factor, site_mask
from .program import Program
from .prototype import (
    InitFn,
    Prototype,
    depth_of,
    is_derived,
    is_enumerated,
    is_latent,
    is_subsampled,
    is_unmarked,
    plates_of,
    prototype,
)
from .supports import bijection
from .validity import is_user_defined

# A model that fails on its simulators' outputs gets up to this many runs, while their shapes vary.
MAX_FIRST_RUNS = 8


def inspect(program: Program, init_fn: InitFn, dim: int | None = None) -> tuple[Layout, Tensor]:
    """The model's layout, and the flat point that `init_fn` chooses.

    Given `dim`, the model is read only as far as the site that brings its latents to that size.
    """
    for label, value in program.named_inputs():
        _require_float64(value, f"The model's {label}")
    (messages, drawing, needs_graph, has_promoted), calls = _first_run(program, init_fn, dim)
    drawn = {f.name: f for m in messages.values() for f in plates_of(m) if f.name in drawing}
    frames = {name: plates_of(msg) for name, msg in messages.items()}
    local = [name for name, msg in messages.items() if is_latent(msg) and is_subsampled(msg)]
    has_local_latents = bool(local)
    if calls:
        local += [name for name, msg in messages.items() if drawn and is_subsampled(msg)]
    if local:
        program = program.on_all_rows(even_given=has_local_latents)
        try:
            messages = prototype(program, init_fn, dim, calls).sites
        except (RuntimeError, ValueError, IndexError) as error:
            raise ModelError(
                f"Site {local[0]!r} is in a subsampled plate, and the model fails when "
                "that plate covers all rows. Pass the model all the data, and index it with the "
                "indices that the plate yields."
            ) from error
    latents = {name: msg for name, msg in messages.items() if is_latent(msg)}
    for name, msg in latents.items():
        _require_float64(msg["value"], f"Site {name!r}")
    observed = {n: m for n, m in messages.items() if m["is_observed"] and not is_derived(m)}
    for msg in observed.values():
        _check_data(msg, program, dim)
    supports = {name: program.support_of(msg["fn"]) for name, msg in latents.items()}
    values = [torch.as_tensor(msg["value"]) for msg in [*latents.values(), *observed.values()]]
    if not any(value.is_floating_point() for value in values):
        values.append(torch.zeros((), device=program.device))
    device = next((value.device for value in values if not value.is_cpu), values[0].device)
    starts = {name: _unconstrain(msg, supports[name], device) for name, msg in latents.items()}
    layout = Layout(
        sites={
            name: _site(msg, starts[name], supports[name], frames.get(name, plates_of(msg)))
            for name, msg in latents.items()
        },
        derived={n: m["value"].shape for n, m in messages.items() if is_derived(m)},
        enumerated=tuple(name for name, msg in messages.items() if is_enumerated(msg)),
        unmarked=tuple(name for name, msg in messages.items() if is_unmarked(msg)),
        fillers={n: filler for n, m in observed.items() if (filler := _filler(m)) is not None},
        minibatches=tuple(frame for frame in drawn.values() if frame.size != frame.full_size),
        calls=tuple(calls),
        num_observed=sum(torch.as_tensor(msg["value"]).numel() for msg in observed.values()),
        plate_depth=max(map(depth_of, messages.values()), default=0),
        dtype=max((v.dtype for v in values if v.is_floating_point()), key=lambda t: t.itemsize),
        has_own_densities=any(is_factor(m) or is_user_defined(m["fn"]) for m in messages.values()),
        needs_graph=needs_graph,
        needs_promotion=has_promoted or any(v.dtype == torch.float32 for v in values),
    )
    if not latents:
        check_enumeration(program, layout, nowhere := torch.zeros(0, device=device).double())
        return mark_simulated(program, layout, nowhere), nowhere
    layout = mark_moving_supports(program, layout, _flatten(layout, starts))
    check_enumeration(program, layout, _flatten(layout, starts))
    layout = drop_masked_entries(program, layout, latents, _flatten(layout, starts))
    layout = mark_simulated(program, layout, _flatten(layout, starts))
    return layout, _flatten(layout, starts)


def _require_float64(value: object, subject: str) -> None:
    if isinstance(value, Tensor) and value.device.type == "mps":
        raise ModelError(
            f"{subject} is on an MPS device, which has no float64, and curvature needs that. Put "
            "the model and its data on the CPU."
        )


def _first_run(program: Program, init_fn: InitFn, dim: int | None) -> tuple[Prototype, list[Call]]:
    """A model that fails after a simulator gets another run, in case that one was cut short."""
    seen: list[Any] = []
    while True:
        calls: list[Call] = []
        try:
            first = prototype(program, init_fn, dim, calls, afresh=bool(seen))
            for msg in first.sites.values() if calls else ():
                if msg["is_observed"] and not is_derived(msg):
                    check_shape(msg)
            return first, calls
        except SimulatorError, CheckpointError:
            raise
        except (RuntimeError, ValueError, LookupError) as error:
            shapes = [call.outputs.shapes for call in calls]
            if not calls or seen.count(shapes) == 2 or len(seen) == MAX_FIRST_RUNS:
                if calls:
                    error.add_note(f"The model's simulators had returned the shapes {shapes}.")
                raise
            seen.append(shapes)


def _check_data(msg: Message, program: Program, dim: int | None) -> None:
    """A residual, or a bound that an enumerated count sets, may be valid at another start."""
    check_shape(msg)
    try:
        check_observed(msg, validate=dist.is_validation_enabled())
    except ModelError:
        other = prototype(program, init_to_sample, dim, []).sites[msg["name"]]
        same_values = other["value"].isclose(msg["value"], 0, 0, equal_nan=True).all()
        same_bounds = repr(other["fn"].support) == repr(msg["fn"].support)
        if same_values and (same_bounds or has_gaps(msg["value"])):
            raise


def _unconstrain(msg: Message, support: Any, device: torch.device) -> Tensor:
    name, fn, value = msg["name"], msg["fn"], msg["value"].detach()
    shape = fn.batch_shape + fn.event_shape
    # A prior of one number, such as Normal(0, 1), works with any device, as torch's scalars do.
    if shape and value.device != device:
        raise ModelError(
            f"Site {name!r} is on {value.device}, and other sites are on {device}. Give its prior "
            f"tensors that are on {device}, or call torch.set_default_device first."
        )
    try:
        value = value.expand(shape)
    except RuntimeError:
        raise ModelError(
            f"Site {name!r} has shape {tuple(shape)}, but init_loc_fn gave it a value of shape "
            f"{tuple(value.shape)}."
        ) from None
    start = bijection(support).inv(value.double()).detach().to(device)
    if not start.isfinite().all() and is_custom_start(msg["value"]):
        raise ModelError(f"Site {name!r} starts outside its support. Correct its init_loc_fn.")
    # The median of a very diffuse prior can round to the edge of its support.
    return start.nan_to_num(0.0, 0.0, 0.0)


def _site(msg: Message, start: Tensor, support: Any, frames: tuple[Any, ...]) -> Site:
    fn, value = msg["fn"], msg["value"]
    dtype = value.dtype if value.is_floating_point() else torch.get_default_dtype()
    shape = torch.Size(fn.batch_shape + fn.event_shape)
    return Site(msg["name"], shape, start.shape, fn.event_dim, dtype, support, frames)


def _filler(msg: Message) -> Tensor | None:
    """Any one observation that counts, if some do not."""
    counted, value = site_mask(msg), torch.as_tensor(msg["value"])
    if counted.dim() == 0 or is_factor(msg):
        return None
    event_shape = value.shape[value.dim() - msg["fn"].event_dim :]
    batch_shape = broadcast_shape(counted.shape, value.shape[: value.dim() - len(event_shape)])
    valid = value.expand(batch_shape + event_shape)[counted.expand(batch_shape)]
    return valid[0].clone() if len(valid) else value.new_ones(event_shape)


def _flatten(layout: Layout, starts: dict[str, Tensor]) -> Tensor:
    return torch.cat([site.flatten(starts[name]) for name, site in layout.sites.items()])
