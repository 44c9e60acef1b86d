"""Finding, and saying, what is wrong with a model's data."""

from typing import Any, NoReturn

import numpy as np
import pyro.distributions as dist
import torch
from pyro.distributions.util import broadcast_shape
from torch import Tensor

from ..errors import ModelError
from ..private_api import Message
from .batching import map_in_loop
from .data import as_tensor
from .layout import Layout
from .log_joint import counts, is_factor, or_masked, site_log_prob, site_mask
from .program import Program
from .prototype import plates_of
from .replay import Replay
from .supports import elementwise, has_tensor_bounds, support_of
from .validity import TOO_LARGE, parameter_checks, within_support


def check_shape(msg: Message) -> None:
    """Refuse data that meet every row of their distribution, and not just their own."""
    fn, value = msg["fn"], torch.as_tensor(msg["value"])
    shape = torch.Size(fn.batch_shape + fn.event_shape)
    try:
        joint = torch.Size(broadcast_shape(value.shape, shape))
    except ValueError:
        lines_up = False
    else:
        batch, plates = joint[: len(joint) - fn.event_dim], {f.dim for f in plates_of(msg)}
        has_stray_dim = any(batch[dim] > 1 for dim in set(range(-len(batch), 0)) - plates)
        lines_up = joint.numel() == value.numel() or not (
            value.numel() == shape.numel() or (has_stray_dim and len(value.unique()) > 1)
        )
    if not lines_up:
        raise ModelError(
            f"Site {msg['name']!r} observes data of shape {tuple(value.shape)} with a distribution "
            f"of shape {tuple(shape)}, so rows do not line up. Make the shapes agree, for example "
            "with .squeeze(-1)."
        )


def check_observed(msg: Message, *, validate: bool) -> None:
    """Refuse observations that no value of the latents could make sense of."""
    name, fn, value = msg["name"], msg["fn"], torch.as_tensor(msg["value"])
    if is_factor(msg):  # A factor observes nothing.
        return
    counted = site_mask(msg)
    broken = ~value.isfinite() & counted[(..., *[None] * fn.event_dim)]
    if broken.any():
        raise ModelError(
            f"Site {name!r} observes {int(broken.sum())} NaN or infinite values, the first at "
            f"index {broken.nonzero()[0].tolist()}. Drop those rows, or mark them as missing with "
            "obs_mask= or poutine.mask. A NumPy masked array keeps its mask only if it is passed "
            "whole as obs=."
        )
    support = _fixed_support(fn)
    if validate and support is not None and (outside := ~support.check(value) & counted).any():
        raise ModelError(
            f"Site {name!r} observes {int(outside.sum())} values outside the support {support} of "
            f"its distribution, the first at index {outside.nonzero()[0].tolist()}. Correct the "
            "data or choose another distribution."
        )


def _fixed_support(fn: dist.Distribution) -> Any:
    try:
        return None if has_tensor_bounds(support := support_of(fn)) else support
    except AttributeError, NotImplementedError:
        return None


def explain_non_finite(program: Program, layout: Layout, x: Tensor, where: str) -> NoReturn:
    """Raise the most specific reason why the density or its gradient is not finite at `x`."""
    remedy = "Check the data that feed it for NaN, or give the guide a start with init_loc_fn."
    for label, argument in program.named_inputs():
        if has_gaps(argument):
            remedy = (
                f"The model's {label} holds NaN, infinite or masked values. Drop or fill them, "
                "even in rows that are masked out."
            )

    def explain(point: Tensor) -> NoReturn:
        run = Replay(layout, point).run(program)
        for name in (name for name, msg in run.sites.items() if counts(msg)):
            if (fault := _fault(run, name, point, remedy)) is not None:
                raise ModelError(f"Site {name!r} cannot be evaluated {where}: {fault}")
        raise ModelError(f"The model has no finite log density {where}. {remedy}")

    with torch.enable_grad():
        try:
            map_in_loop(explain, x.detach()[None].requires_grad_())
        except RuntimeError, TypeError:  # The model takes no gradients.
            map_in_loop(explain, x.detach()[None])
    raise AssertionError("Every path above raises.")


def _fault(run: Replay, name: str, point: Tensor, remedy: str) -> str | None:
    """What is wrong with one site, and what to do about it."""
    msg = run.sites[name]
    if msg["is_observed"]:
        check_observed(msg, validate=False)
    for parameter, constraint, valid in parameter_checks(msg["fn"], every=True):
        if not or_masked(valid, msg).all() and not is_factor(msg):
            return f"its parameter {parameter!r} is outside {constraint}. {remedy}"
    inside = within_support(msg["fn"], torch.as_tensor(msg["value"]))
    if inside is not None and (count := int((~or_masked(inside, msg)).sum())):
        return (
            f"{count} of its values lie outside its support. Correct the data, or give the "
            "latents that bound the support a prior which the data allow."
        )
    log_prob = site_log_prob(run, name).sum()
    if not log_prob.isfinite() and (count := _count_on_edge(msg)):
        return (
            f"{count} observations lie exactly on the edge of its support. Move them just inside "
            "it, or choose a distribution that can reach it."
        )
    if log_prob.isfinite() and log_prob.abs() > TOO_LARGE:
        return (
            "it takes the log_prob of a value outside a distribution's support, or of a "
            "distribution with an impossible parameter. Mask those entries, or correct them."
        )
    if not log_prob.isfinite():
        return f"its log density is {log_prob.item()}. {remedy}"
    has_graph = point.requires_grad and log_prob.requires_grad
    if has_graph and not _gradient(log_prob, point).isfinite().all():
        return f"the gradient of its log density is not finite. {remedy}"
    return None


def _gradient(log_prob: Tensor, point: Tensor) -> Tensor:
    return torch.autograd.grad(log_prob, point, retain_graph=True, materialize_grads=True)[0]


def has_gaps(argument: Any) -> bool:
    argument = as_tensor(argument)
    if isinstance(argument, float):
        return not np.isfinite(argument)
    return isinstance(argument, Tensor) and not argument.isfinite().all()


def _count_on_edge(msg: Message) -> int:
    """Observations at a bound where the density is zero or infinite, such as 0 under a Beta."""
    support = elementwise(_fixed_support(msg["fn"]))
    if not msg["is_observed"] or support is None or support.is_discrete:
        return 0
    low, high = (getattr(support, end, torch.nan) for end in ("lower_bound", "upper_bound"))
    return int(((msg["value"] == low) | (msg["value"] == high)).sum())
