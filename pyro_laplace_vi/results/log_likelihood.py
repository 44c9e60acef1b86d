"""The log likelihood of each row of the data, as leave-one-out cross-validation needs it."""

import warnings
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import MultivariateNormal

from ..gaussian.families import LOG_2PI
from ..model.batching import map_in_chunks
from ..model.enumeration import Elimination
from ..model.joint import Joint
from ..model.log_joint import (
    by_row,
    counts,
    is_factor,
    pointwise_log_prob,
    site_log_prob,
    site_mask,
)
from ..model.replay import Replay
from ..private_api import Message


class Rows(NamedTuple):
    values: Tensor
    """For each draw, each row's share of the log joint."""
    counted: Tensor
    """Which rows are not masked out."""


def log_likelihood_rows(joint: Joint, x: Tensor, observed: dict[str, Message]) -> dict[str, Rows]:
    """A factor in the plates of another site, as for censoring or truncation, joins its rows."""
    names = [name for name, msg in observed.items() if counts(msg)]
    if lone := [name for name in names if _is_lone_factor(observed[name])]:
        warnings.warn(
            f"The factors {lone} have no rows, so the log likelihood leaves them out, as it does "
            "priors. If they hold data, give them a term for each row, in a plate.",
            stacklevel=4,
        )
    names = sorted((n for n in names if n not in lone), key=lambda name: is_factor(observed[name]))
    found: dict[str, Rows] = {}
    for name, values in _at_draws(joint, x, names).items():
        msg = observed[name]
        counted = site_mask(by_row(msg)).expand(values.shape[1:])
        if counted.numel() == 1 < torch.as_tensor(msg["value"]).numel():
            warnings.warn(
                f"Site {name!r} is one joint observation, so LOO cannot leave out its rows. "
                "Compare such models by diagnosis.log_evidence.",
                stacklevel=4,
            )
        for host, rows in found.items() if is_factor(msg) and _plates(msg) else ():
            if _plates(observed[host]) == _plates(msg) and rows.values.shape == values.shape:
                found[host] = Rows(rows.values + values, rows.counted | counted)
                break
        else:
            found[name] = Rows(values, counted)
    return found


def _is_lone_factor(msg: Message) -> bool:
    return is_factor(msg) and msg["fn"].batch_shape.numel() == 1 and not _plates(msg)


def _plates(msg: Message) -> set[tuple[str, int | None]]:
    """The plates around a site, each with its step if it is sequential."""
    return {(f.name, None if f.vectorized else f.counter) for f in msg["cond_indep_stack"]}


@torch.no_grad()
def _at_draws(joint: Joint, x: Tensor, names: list[str]) -> dict[str, Tensor]:
    def at_point(point: Tensor) -> dict[str, Tensor]:
        run = Replay(joint.layout, point).run(joint.program)
        tied = _summed_out(run, names) if joint.layout.enumerated else {}
        return {name: tied[name] if name in tied else _given_the_rest(run, name) for name in names}

    return map_in_chunks(at_point, x, joint.plan.chunk) if names else {}


def _given_the_rest(run: Replay, name: str) -> Tensor:
    """A single multivariate normal, as in a GP, has each entry's density given the others."""
    msg = by_row(run.sites[name])
    fn, value = msg["fn"], torch.as_tensor(msg["value"])
    is_single = value.dim() == 1 and msg["mask"] is None
    if not (is_single and isinstance(fn, MultivariateNormal) and not fn.batch_shape):
        return pointwise_log_prob(run, name)
    precision = fn.precision_matrix
    own, slope = precision.diagonal(), precision @ (value - fn.loc)
    return msg["scale"] * (own.log() - LOG_2PI - slope.square() / own) / 2


def _summed_out(run: Replay, names: list[str]) -> dict[str, Tensor]:
    """log p(row | other rows) at the sites that depend on enumerated ones.

    It is -log E[1 / p(row | z)] over z given all rows, and the weights of that are a gradient.
    """
    depth = run.layout.plate_depth
    log_probs = {name: site_log_prob(run, name) for name in run.sites}
    tied = {name: log_probs[name] for name in names if log_probs[name].dim() > depth}
    weights = torch.func.grad(lambda some: Elimination(run.sites, log_probs | some).log_density)(
        tied
    )
    found = {}
    for name, log_prob in tied.items():
        msg = run.sites[name]
        ratios = (weights[name] / msg["scale"]).log() - log_prob
        total = ratios.flatten(0, -depth - 1).logsumexp(0)
        plates = [-frame.dim for frame in msg["cond_indep_stack"] if frame.vectorized]
        found[name] = -msg["scale"] * total.reshape(total.shape[depth - max(plates, default=0) :])
    return found
