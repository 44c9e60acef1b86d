"""Finding, and saying, what is wrong with a model's data."""

from typing import Any, NoReturn

import numpy as np
import pyro.distributions as dist
import torch
from pyro.distributions.util import broadcast_shape
from torch import Tensor

from ..errors import ModelError
from .density import has_moving_support, parameter_checks, site_log_prob, site_mask
from .layout import Layout
from .program import Program, as_tensor
from .promotion import Promotion, default_float64
from .prototype import plates_of
from .replay import Message, Replay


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
    counted = site_mask(msg)
    broken = ~value.isfinite() & counted[(..., *[None] * fn.event_dim)]
    if broken.any():
        raise ModelError(
            f"Site {name!r} observes {int(broken.sum())} NaN or infinite values, the first at "
            f"index {broken.nonzero()[0].tolist()}. Drop those rows, or mark them as missing with "
            "obs_mask= or poutine.mask."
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
        return None if has_moving_support(fn) else fn.support
    except (AttributeError, NotImplementedError):
        return None


def explain_non_finite(program: Program, layout: Layout, x: Tensor, where: str) -> NoReturn:
    """Raise the most specific reason why the density or its gradient is not finite at `x`."""
    point = x.detach().clone().requires_grad_()
    run = _run(program, layout, point)
    remedy = "Check the data that feed it for NaN, or give the guide a start with init_loc_fn."
    for label, argument in program.named_inputs():
        if has_gaps(argument):
            remedy = (
                f"The model's {label} holds NaN or infinite values. Drop or fill them, even in "
                "rows that are masked out."
            )
    for name, msg in run.sites.items():
        if msg["infer"].get("_deterministic"):
            continue
        if msg["is_observed"]:
            check_observed(msg, validate=False)
        with default_float64(), Promotion():
            log_prob = site_log_prob(run, name).sum()
        if (fault := _invalid_parameter(msg)) is not None:
            cause = fault
        elif not log_prob.isfinite():
            cause = f"its log density is {log_prob.item()}"
            if (count := _count_on_edge(msg)) > 0:
                cause = f"{count} observations lie exactly on the edge of its support"
                remedy = "Move them just inside it, or choose a distribution that can reach it."
        elif log_prob.requires_grad and not _gradient(log_prob, point).isfinite().all():
            cause = "the gradient of its log density is not finite"
        else:
            continue
        raise ModelError(f"Site {name!r} cannot be evaluated {where}: {cause}. {remedy}")
    raise ModelError(f"The model has no finite log density {where}. {remedy}")


def _run(program: Program, layout: Layout, x: Tensor) -> Replay:
    with default_float64(), Promotion(), dist.util.validation_enabled(False):
        return Replay(layout, x).run(program)


def _gradient(log_prob: Tensor, point: Tensor) -> Tensor:
    return torch.autograd.grad(log_prob, point, retain_graph=True, materialize_grads=True)[0]


def has_gaps(argument: Any) -> bool:
    argument = as_tensor(argument)
    if isinstance(argument, float):
        return not np.isfinite(argument)
    return isinstance(argument, Tensor) and not argument.isfinite().all()


def _count_on_edge(msg: Message) -> int:
    """Observations at a bound where the density is zero or infinite, such as 0 under a Beta."""
    support = _fixed_support(msg["fn"])
    while isinstance(support, dist.constraints.independent):
        support = support.base_constraint
    if not msg["is_observed"] or support is None or support.is_discrete:
        return 0
    low, high = (getattr(support, end, torch.nan) for end in ("lower_bound", "upper_bound"))
    return int(((msg["value"] == low) | (msg["value"] == high)).sum())


def _invalid_parameter(msg: Message) -> str | None:
    for name, constraint, valid in parameter_checks(msg, every=True):
        if not valid:
            return f"its parameter {name!r} is outside {constraint}"
    return None
