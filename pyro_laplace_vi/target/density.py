"""The log joint of a replayed run."""

from collections.abc import Iterator
from typing import Any

import pyro.distributions as dist
import torch
from pyro.distributions.util import scale_and_mask
from pyro.ops.special import log_binomial
from torch import Tensor
from torch.distributions.constraints import is_dependent
from torch.nn.functional import softplus

from ..gaussian.families import LOG_2PI
from .enumeration import Elimination
from .replay import Message, Replay
from .supports import has_tensor_bounds

_SILENT_PARAMETERS = {"rate", "probs", "concentration", "concentration0", "concentration1"}


def log_joint(run: Replay) -> Tensor:
    """The log density of the run's point, with enumerated sites summed out."""
    terms = [part.sum() for part in run.log_jacobians]
    for msg in run.sites.values():
        # With validation off, a negative rate or a probability above 1 still gives a number.
        terms += [torch.where(valid, 0.0, -torch.inf) for _, _, valid in parameter_checks(msg)]
    if run.layout.enumerated:
        terms.append(eliminate(run).log_density)
    else:
        for name, msg in run.sites.items():
            if msg["mask"] is not False and not msg["infer"].get("_deterministic"):
                terms.append(_site_total(run, name))
    return sum(terms[1:], terms[0]).double()


def log_terms(run: Replay) -> Tensor:
    """The same as one long vector, split as finely as the model's distributions allow."""
    terms = list(run.log_jacobians)
    if run.layout.enumerated:
        terms.append(eliminate(run).log_density)
    for name, msg in () if run.layout.enumerated else run.sites.items():
        if msg["mask"] is not False and not msg["infer"].get("_deterministic"):
            plain = not isinstance(msg["scale"], Tensor)
            terms.append(msg["scale"] * (pointwise_log_prob if plain else site_log_prob)(run, name))
    return torch.cat([term.double().flatten() for term in terms])


def pointwise_log_prob(run: Replay, name: str) -> Tensor:
    """`site_log_prob`, with a term for each row even where `.to_event` has joined them."""
    msg = run.sites[name]
    while isinstance(msg["fn"], dist.Independent) and msg["mask"] is None:
        msg["fn"] = msg["fn"].base_dist
    return site_log_prob(run, name)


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
    return scale_and_mask(site_log_prob(run, name), scale).sum()


def eliminate(run: Replay) -> Elimination:
    return Elimination(run.sites, {name: site_log_prob(run, name) for name in run.sites})


def site_log_prob(run: Replay, name: str) -> Tensor:
    """A site's log probabilities: masked, but not scaled or summed."""
    msg = run.sites[name]
    fn, value = msg["fn"], torch.as_tensor(msg["value"])
    if name in run.layout.fillers:
        # A mask hides a NaN from the density, but not from its gradient.
        counted = site_mask(msg)[(..., *[None] * fn.event_dim)]
        value = torch.where(counted, value, run.layout.fillers[name])
    if type(fn) is dist.Binomial:
        log_prob = _binomial_log_prob(fn, value)
    else:
        log_prob = fn.log_prob(value, *msg["args"], **msg["kwargs"])
    if msg["is_observed"] and has_moving_support(fn):
        # With validation off, many distributions give a finite number outside their support.
        inside = fn.support.check(value) | ~site_mask(msg)
        log_prob = torch.where(inside, log_prob, -torch.inf)
    return scale_and_mask(log_prob, mask=msg["mask"])


def _binomial_log_prob(fn: dist.Binomial, k: Tensor) -> Tensor:
    """Pyro's form has an abs, which has no curvature at 0, and whose Hessian imports SymPy."""
    n, logits = fn.total_count, fn.logits
    return k * logits - n * softplus(logits, threshold=40) + log_binomial(n, k.to(n))


def parameter_checks(msg: Message, *, every: bool = False) -> Iterator[tuple[str, Any, Tensor]]:
    """Each parameter of an unmasked site, its constraint, and whether it meets that.

    Without `every`, only those whose faults would not make the density NaN anyway.
    """
    fn = msg["fn"]
    while isinstance(fn, dist.Independent):
        fn = fn.base_dist
    if msg["mask"] is not None or isinstance(fn, dist.MaskedDistribution):
        return
    for name, constraint in getattr(fn, "arg_constraints", {}).items():
        value, wanted = vars(fn).get(name), every or name in _SILENT_PARAMETERS
        if wanted and isinstance(value, Tensor) and not is_dependent(constraint):
            yield name, constraint, constraint.check(value).all()


def has_moving_support(fn: dist.Distribution) -> bool:
    try:
        return fn.support is not None and has_tensor_bounds(fn.support)
    except (AttributeError, NotImplementedError):
        return False


def site_mask(msg: Message) -> Tensor:
    """Which entries of the batch shape count, by `poutine.mask` and by `Distribution.mask`."""
    mask = torch.as_tensor(True if msg["mask"] is None else msg["mask"])
    return mask & msg["fn"]._mask if isinstance(msg["fn"], dist.MaskedDistribution) else mask
