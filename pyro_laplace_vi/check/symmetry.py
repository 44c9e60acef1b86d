"""Telling whether two modes are one answer under other labels, signs or turns of an angle."""

import math

import torch
from torch import Tensor

from ..gaussian.families import FullGaussian
from ..infer.modes import SAME_MODE, Mode
from ..model.density import Density
from ..model.layout import Layout
from ..model.supports import bijection

# The search places a mode well within this many sds, and its height within this many nats.
SLACK = 0.3


def turns(density: Density, mode: Mode, others: list[Mode]) -> Tensor:
    """A row for each angle, which moves it by 2 pi.

    A coordinate is an angle if the mode is still a peak after a whole turn either way.
    """
    q = mode.gaussian
    differs = sum(
        ((other.gaussian.loc - q.loc).abs() > SAME_MODE * q.sd for other in others), 0 * q.loc
    )
    steps = (
        2 * math.pi * torch.eye(q.dim).to(q.loc)[(differs > 0) & (SAME_MODE * q.sd < 2 * math.pi)]
    )
    if not len(steps):
        return steps
    values, gradients, _ = density.evaluate(q.loc + torch.cat([steps, -steps]))
    is_peak = values.isfinite() & (q.pull(gradients).norm(dim=1) < 1)
    return steps[is_peak.view(2, -1).all(0)]


def turned(mode: Mode, step: Tensor) -> Mode:
    return mode._replace(gaussian=FullGaussian(mode.gaussian.loc + step, mode.gaussian.factor))


def is_copy(layout: Layout, mode: Mode, other: Mode, angles: Tensor) -> bool:
    """Whether turns lead to the other, or it is as high and has the same values in any order."""
    q = mode.gaussian
    whole_turns = (angles @ (other.gaussian.loc - q.loc) / (2 * math.pi) ** 2).round()
    other = turned(other, -whole_turns @ angles)
    if q.whiten(other.gaussian.loc).norm() < SAME_MODE:
        return True
    (sizes, sds), (other_sizes, other_sds) = (_sorted_sizes(layout, m) for m in (mode, other))
    is_as_high = (
        abs(mode.log_joint - other.log_joint) < SLACK
        and abs(mode.log_mass - other.log_mass) < SLACK
    )
    return is_as_high and bool(((sizes - other_sizes).abs() < SLACK * sds.maximum(other_sds)).all())


def _sorted_sizes(layout: Layout, mode: Mode) -> tuple[Tensor, Tensor]:
    """The mode's values without their signs or order, and their sds.

    A simplex is taken at its own values, as its coordinates single out the last component.
    """
    q = mode.gaussian
    parts = layout.split(torch.cat([q.loc[None], q.loc + q.factor.T]))
    for name, site in layout.sites.items():
        if not site.moves and site.shape != site.unconstrained_shape:
            parts[name] = bijection(site.support)(parts[name])
    values = torch.cat([part.reshape(q.dim + 1, -1) for part in parts.values()], 1)
    sizes, order = values[0].abs().sort()
    return sizes, (values[1:] - values[0]).norm(dim=0)[order] + 1e-12
