"""Telling whether two modes are one answer under other labels, signs or turns of an angle."""

import math

import torch
from torch import Tensor

from ..gaussian.families import FullGaussian
from ..infer.modes import SAME_MODE, Mode
from ..model.density import Density
from ..model.layout import Layout
from ..model.supports import bijection

# The search finds a mode's place and its log sds to well within this.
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
    """Whether turns lead to the other, or it has the same height, values and sds in any order."""
    q = mode.gaussian
    whole_turns = (angles @ (other.gaussian.loc - q.loc) / (2 * math.pi) ** 2).round()
    other = turned(other, -whole_turns @ angles)
    if q.whiten(other.gaussian.loc).norm() < SAME_MODE:
        return bool(whole_turns.any())
    (sizes, sds), (other_sizes, other_sds) = (_sorted_sizes(layout, m) for m in (mode, other))
    shifts = (sizes - other_sizes) / sds.maximum(other_sds)
    stretches = (sds.sort().values / other_sds.sort().values).log()
    is_as_high = abs(mode.log_joint - other.log_joint) < SLACK**2 / 2
    return is_as_high and bool(torch.cat([shifts, stretches]).abs().max() < SLACK)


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
