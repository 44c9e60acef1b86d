"""The log joint of a replayed run."""

from contextlib import nullcontext
from typing import Any

import pyro.distributions as dist
import torch
from pyro.distributions.util import scale_and_mask, sum_rightmost
from pyro.ops.special import log_binomial
from torch import Tensor
from torch.nn.functional import softplus

from ..gaussian.families import LOG_2PI
from ..private_api import Message, is_deterministic, mask_of
from .enumeration import Elimination
from .replay import Replay
from .validity import (
    TOO_LARGE,
    checked_distributions,
    may_leave_support,
    parameter_checks,
    within_support,
)


def log_joint(run: Replay) -> Tensor:
    """The log density of the run's point, with enumerated sites summed out."""
    terms = [part.sum() for part in run.log_jacobians]
    names = [name for name, msg in run.sites.items() if counts(msg)]
    flags = [flag for name in names for flag in _parameter_flags(run.sites[name])]
    if run.layout.enumerated:  # A value that one enumerated state rules out may suit another.
        terms.append(eliminate(run).log_density)
    else:
        terms += [_site_total(run, name) for name in names]
        flags += [flag for name in names for flag in _support_flags(run.sites[name])]
    total = (sum(terms[1:], terms[0]) if terms else run.outputs[:0].sum()).double()
    if run.layout.has_own_densities:
        flags.append(total.abs() < TOO_LARGE)
    if not flags:
        return total
    return total.where(torch.stack([flag.all() for flag in flags]).all(), -torch.inf)


def counts(msg: Message) -> bool:
    """Whether a site has any part in the log joint."""
    return msg["mask"] is not False and not is_deterministic(msg)


def is_factor(msg: Message) -> bool:
    return isinstance(msg["fn"], dist.Unit)


def log_terms(run: Replay) -> Tensor:
    """The same as one long vector, split as finely as the model's distributions allow."""
    terms = list(run.log_jacobians)
    if run.layout.enumerated:
        terms.append(eliminate(run).log_density)
    else:
        terms += [pointwise_log_prob(run, name) for name, msg in run.sites.items() if counts(msg)]
    return torch.cat([term.double().flatten() for term in terms])


def pointwise_log_prob(run: Replay, name: str) -> Tensor:
    """A site's share of the log joint for each row, even where `.to_event` has joined them."""
    msg = run.sites[name] = by_row(run.sites[name])
    return msg["scale"] * site_log_prob(run, name)


def by_row(msg: Message) -> Message:
    """The same site without its `.to_event`, unless a mask or a scale covers whole events."""
    fn = msg["fn"]
    while isinstance(fn, dist.Independent) and msg["mask"] is None:
        fn = fn.base_dist
    return msg if isinstance(msg["scale"], Tensor) and msg["scale"].dim() else {**msg, "fn": fn}


def _site_total(run: Replay, name: str) -> Tensor:
    msg = run.sites[name]
    fn, value, scale = msg["fn"], torch.as_tensor(msg["value"]), msg["scale"]
    fn = fn.base_dist if type(fn) is dist.Independent else fn
    plain = msg["mask"] is None and not isinstance(scale, Tensor)
    if plain and type(fn) is dist.Normal and fn.scale.numel() > 1 and not any(fn.scale.stride()):
        # The commonest likelihood: one sd for all rows. `log_prob` would take its log for each.
        sd, residuals = fn.scale[(0,) * fn.scale.dim()], fn.loc - value
        constant = residuals.numel() * (sd.log() + LOG_2PI / 2)
        return -scale * (residuals.square().sum() / (2 * sd.square()) + constant)
    return scale_and_mask(_unchecked_log_prob(run, name), scale).sum()


def eliminate(run: Replay) -> Elimination:
    return Elimination(run.sites, {name: site_log_prob(run, name) for name in run.sites})


def site_log_prob(run: Replay, name: str) -> Tensor:
    """A site's log probabilities: masked, but not scaled or summed."""
    msg, log_prob = run.sites[name], _unchecked_log_prob(run, name)
    for flag in _parameter_flags(msg) + _support_flags(msg) if counts(msg) else ():
        log_prob = log_prob.where(flag, -torch.inf)
    return log_prob


def _unchecked_log_prob(run: Replay, name: str) -> Tensor:
    msg = run.sites[name]
    fn, value = msg["fn"], torch.as_tensor(msg["value"])
    if name in run.layout.fillers:
        # A mask hides a NaN from the density, but not from its gradient.
        counted = site_mask(msg)[(..., *[None] * fn.event_dim)]
        value = torch.where(counted, value, run.layout.fillers[name])
    with checked_distributions() if run.layout.has_own_densities else nullcontext():
        log_prob = _log_prob(fn, value, *msg["args"], **msg["kwargs"])
    return scale_and_mask(log_prob, mask=msg["mask"])


def _log_prob(fn: Any, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if type(fn) is dist.Independent:
        return sum_rightmost(_log_prob(fn.base_dist, value), fn.reinterpreted_batch_ndims)
    if type(fn) is dist.MixtureSameFamily:
        return _mixture_log_prob(fn, value)
    if type(fn) is dist.Bernoulli:  # A sum of its first term needs no pass over the rows.
        return value * fn.logits - softplus(fn.logits, threshold=40)
    if type(fn) is dist.Binomial:
        return _binomial_log_prob(fn, value)
    return fn.log_prob(value, *args, **kwargs)


def _mixture_log_prob(fn: dist.MixtureSameFamily, value: Tensor) -> Tensor:
    """The components may have different supports, so each one needs its own check."""
    components, value = fn.component_distribution, value.unsqueeze(-1 - fn.event_dim)
    log_probs = _log_prob(components, value)
    if (inside := within_support(components, value)) is not None:
        log_probs = log_probs.where(inside, -torch.inf)
    return (log_probs + fn.mixture_distribution.logits.log_softmax(-1)).logsumexp(-1)


def _binomial_log_prob(fn: dist.Binomial, k: Tensor) -> Tensor:
    """Pyro's form has an abs, which has no curvature at 0, and whose Hessian imports SymPy."""
    n, logits = fn.total_count, fn.logits
    return k * logits - n * softplus(logits, threshold=40) + log_binomial(n, k.to(n))


def _parameter_flags(msg: Message) -> list[Tensor]:
    return [or_masked(check.valid, msg) for check in parameter_checks(msg["fn"])]


def _support_flags(msg: Message) -> list[Tensor]:
    """Most latents lie in their support by construction. An observed value may not."""
    if not (msg["is_observed"] or may_leave_support(msg["fn"])):
        return []
    inside = within_support(msg["fn"], torch.as_tensor(msg["value"]))
    return [] if inside is None else [or_masked(inside, msg)]


def or_masked(valid: Tensor, msg: Message) -> Tensor:
    """Flags over a site's batch, with those of its masked-out entries set."""
    return valid if msg["mask"] is None else valid | ~torch.as_tensor(msg["mask"])


def site_mask(msg: Message) -> Tensor:
    """Which entries of the batch shape count, by `poutine.mask` and by `Distribution.mask`."""
    fn, device = msg["fn"], torch.as_tensor(msg["value"]).device
    mask = torch.as_tensor(True if msg["mask"] is None else msg["mask"], device=device)
    while isinstance(fn, dist.MaskedDistribution):
        mask, fn = mask & mask_of(fn), fn.base_dist
    return mask
