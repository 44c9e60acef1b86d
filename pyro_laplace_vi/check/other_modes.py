"""Looking for modes that the guide has missed, which importance weights can never show."""

import math
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from .. import budget
from ..gaussian.families import Gaussian
from ..gaussian.paths import furthest
from ..infer.descent import OtherMode
from ..infer.modes import RIVAL_NATS, SAME_MODE, Mode, find_modes, is_same_mode
from ..infer.start import MAX_CLIMBS
from ..model.density import Density
from .importance import weigh
from .symmetry import is_copy, turned, turns

NUM_STARTS = 16
# Further out in a log or a logit, terms such as a Beta's normaliser cancel to rounding error.
MAX_LOG_DISTANCE = 25.0
# Each climb holds a dense Hessian.
MAX_DIM = 300
# A costly model is probed along this many axes, and a cheap one along as many as take this work.
FEWEST_AXES = 8
PROBES_EACH_WAY = 5
FEWEST_SCANNED, MOST_SCANNED = 256, 8192
# A mode this far below the best holds about one of a thousand effective draws.
NEGLIGIBLE_NATS = 7.0


class Modes(NamedTuple):
    own: Gaussian | None = None
    """The Laplace approximation of the guide's mode, if there are others."""
    others: tuple[OtherMode, ...] = ()
    """The heaviest comes first."""
    neighbours: tuple[Gaussian, ...] = ()
    """Peaks that no deep valley parts from the guide's mode, so that chains can cross to them."""

    @property
    def rivals(self) -> list[OtherMode]:
        return [mode for mode in self.others if not mode.is_copy]


def find_other_modes(
    density: Density, q: Gaussian, origin: Gaussian, log_evidence: float, work: int
) -> Modes:
    """Climb from peaks along the axes, and from a scatter of points if `work` allows each step."""
    if q.dim > MAX_DIM:
        return Modes()
    reach = (2 * origin.loc.abs() + q.loc.abs()).maximum(5 * q.sd)
    points = _peaks_along_axes(density, q, reach)
    cost = NUM_STARTS * (q.dim + 12) * (density.plan.work + q.dim**2) + density.plan.overhead
    if cost <= work:
        points = torch.cat(
            [points, _scatter(q, reach, bool(density.layout.enumerated or len(points)))]
        )
    if not len(points):
        return Modes()
    found: list[tuple[float, Mode]] = []
    for mode in find_modes(density, points, gradients=True, every=True, known=q).modes:
        other = mode.gaussian
        shift = (other.loc - q.loc) * density.layout.constrained(q.loc)
        if shift.abs().max() < MAX_LOG_DISTANCE and not is_same_mode(q, other):
            count = 2 * q.dim + 16
            log_mass = float(weigh(density, other, count).log_ratios.logsumexp(0)) - math.log(count)
            found += [(log_mass, mode)] * (log_mass > log_evidence - NEGLIGIBLE_NATS)
    return _classified(density, q, found) if found else Modes()


def _classified(density: Density, q: Gaussian, found: list[tuple[float, Mode]]) -> Modes:
    distinct = find_modes(density, q.loc[None], gradients=True, every=True).modes[:1]
    own, angles, others, neighbours = q, q.loc.new_zeros(0, q.dim), [], []
    if distinct and is_same_mode(q, distinct[0].gaussian):
        own, angles = distinct[0].gaussian, turns(density, distinct[0], [mode for _, mode in found])
    else:
        distinct = []
    for log_mass, mode in sorted(found, key=lambda pair: -pair[0]):
        is_known = any(is_copy(density.layout, known, mode, angles) for known in distinct)
        if not is_known and _depth_of_valley(density, own.loc, mode.gaussian.loc) < RIVAL_NATS:
            neighbours.append(mode.gaussian)
            continue
        distinct += [] if is_known else [mode]
        site = density.layout.site_of(furthest(q, mode.gaussian))
        others.append(OtherMode(log_mass, site, mode.gaussian, is_known))
    # The nearest copies bound each mode, and the search may have passed over them.
    for mode, step in product(distinct, [*angles, *-angles]):
        others.append(OtherMode(-math.inf, "", turned(mode, step).gaussian, is_copy=True))
    return Modes(own, tuple(others), tuple(neighbours))


def _depth_of_valley(density: Density, start: Tensor, end: Tensor) -> float:
    values = density.log_joint(start.lerp(end, torch.linspace(0, 1, 33).to(start)[:, None]))
    return float(values[[0, -1]].min() - values.min())


def _scatter(q: Gaussian, reach: Tensor, is_rugged: bool) -> Tensor:
    """Mirror images of the mean, and points at many distances around it."""
    noise = torch.randn(NUM_STARTS, q.dim).to(q.loc)
    flips = torch.rand(NUM_STARTS, q.dim).to(q.loc) < 0.5
    flips[0] = True
    mirrored = torch.where(flips, -q.loc, q.loc) + q.sd * noise
    sizes = q.loc.new_tensor([0.5, 1.0, 2.0, 4.0]).repeat(NUM_STARTS // 4)[:, None]
    points = q.loc + sizes * reach * noise
    points[NUM_STARTS // 2 :] = 2 * q.loc - points[: NUM_STARTS // 2]
    # A mixture with merged components is far from every good mode.
    anew = sizes / 2 * torch.randn_like(noise) if is_rugged else points[:0]
    # A mode at the end of a ridge lies just past the guide's own draws.
    near = q.unwhiten(2.5 * torch.cat([noise, -noise]))
    return torch.cat([points, mirrored[:4], anew, near])


def _peaks_along_axes(density: Density, q: Gaussian, reach: Tensor) -> Tensor:
    """Where the density, moving out from the mean in one coordinate, rises again.

    A few probes show whether it does, as it will for a period or a mixture's location. Only then is
    the axis scanned.
    """
    # A constrained coordinate has no units, so its range is known.
    least = density.layout.constrained(q.loc).to(q.loc)
    count = max(FEWEST_AXES, budget.STEP_WORK // (2 * PROBES_EACH_WAY * density.plan.work))
    axes = density.layout.leading(count)
    lines = torch.eye(q.dim).to(q.loc)[axes] * 3 * reach.maximum(least)

    both_ways = torch.cat([lines, -lines])[:, None]
    steps = 0.5 ** torch.arange(PROBES_EACH_WAY).flip(0).to(q.loc)[:, None] * both_ways
    values, gradients, _ = density.evaluate(q.loc + steps.flatten(0, 1))
    values = values.view(len(steps), -1)
    # The slope leads outwards from halfway to another mode on, so some probe sees that it does.
    slopes = (gradients.view_as(steps) * steps).sum(-1) * ((steps / q.sd).norm(dim=-1) > SAME_MODE)
    rises = (values - values.cummin(1).values).nan_to_num(0.0, 0.0, 0.0).maximum(slopes)
    rises = rises.amax(1).view(2, -1).amax(0)
    rises, rugged = rises.topk(min(MAX_CLIMBS, len(rises)))
    if not len(lines := lines[rugged[rises > 1]]):
        return lines
    count = max(
        density.plan.affordable(budget.STAGE_WORK // len(lines), MOST_SCANNED), FEWEST_SCANNED
    )
    points = q.loc + torch.linspace(-2, 2, count).to(q.loc)[:, None] * lines[:, None]
    values = density.log_joint(points.flatten(0, 1)).view(len(lines), -1)
    is_peak = (values > values.roll(1, 1)) & (values > values.roll(-1, 1))
    is_peak[:, count // 2 - 1 : count // 2 + 1] = False
    return points[is_peak][values[is_peak].argsort(descending=True)[:MAX_CLIMBS]]
