"""Looking for modes that the guide has missed, which importance weights can never show."""

from typing import NamedTuple

import torch
from torch import Tensor

from .. import budget
from ..gaussian.draws import quadrature
from ..gaussian.families import Gaussian
from ..gaussian.paths import furthest
from ..infer.modes import find_modes, is_same_mode
from ..infer.start import MAX_CLIMBS
from ..model.density import Density

NUM_STARTS = 16
# Further out in a log or a logit, terms such as a Beta's normaliser cancel to rounding error.
MAX_LOG_DISTANCE = 25.0
# Each climb holds a dense Hessian.
MAX_DIM = 300
# A costly model is probed along this many axes, and a cheap one along as many as take this work.
FEWEST_AXES = 8
PROBES_EACH_WAY = 5
FEWEST_SCANNED, MOST_SCANNED = 256, 8192


class OtherMode(NamedTuple):
    log_mass: float
    """A lower bound on its log evidence."""
    site: str
    """Where it differs most from the guide."""
    gaussian: Gaussian | None = None


def heaviest_other_mode(
    density: Density, q: Gaussian, origin: Gaussian, work: int
) -> OtherMode | None:
    """Climb from peaks along the axes, and from a scatter of points if `work` allows each step."""
    if q.dim > MAX_DIM:
        return None
    reach = (2 * origin.loc.abs() + q.loc.abs()).maximum(5 * q.sd)
    points = _peaks_along_axes(density, q, reach)
    cost = NUM_STARTS * (q.dim + 12) * (density.plan.work + q.dim**2) + density.plan.overhead
    if cost <= work:
        points = torch.cat(
            [points, _scatter(q, reach, bool(density.layout.enumerated or len(points)))]
        )
    if not len(points):
        return None
    z, _ = quadrature(2 * q.dim + 16, q.loc)
    found: list[tuple[Gaussian, float]] = []
    for other, _ in find_modes(density, points, gradients=True, every=True, known=q).modes:
        shift = (other.loc - q.loc) * density.layout.constrained(q.loc)
        if shift.abs().max() < MAX_LOG_DISTANCE and not is_same_mode(q, other):
            ratios = density.log_joint(other.unwhiten(z)) - other.log_density(z)
            found.append((other, float(ratios.mean())))
    if not found:
        return None
    heaviest, log_mass = max(found, key=lambda pair: pair[1])
    site = density.layout.site_of(furthest(q, heaviest))
    return OtherMode(log_mass, site, heaviest)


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
    return torch.cat([points, mirrored[:4], anew])


def _peaks_along_axes(density: Density, q: Gaussian, reach: Tensor) -> Tensor:
    """Where the density, moving out from the mean in one coordinate, rises again.

    A few values show whether it does, as it will for a period or a mixture's location. Only then is
    the axis scanned.
    """
    sites = density.layout.sites.values()
    # A constrained coordinate has no units, so its range is known.
    least = density.layout.constrained(q.loc).to(q.loc)
    ranks = torch.cat([torch.arange(site.size) for site in sites]).to(q.loc.device)
    count = max(FEWEST_AXES, budget.STEP_WORK // (2 * PROBES_EACH_WAY * density.plan.work))
    axes = ranks.argsort(stable=True)[:count]
    lines = torch.eye(q.dim).to(q.loc)[axes] * 3 * reach.maximum(least)

    def along(lines: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
        points = q.loc + shares[:, None] * lines[:, None]
        return points, density.log_joint(points.flatten(0, 1)).view(len(lines), -1)

    shares = 0.4 ** torch.arange(PROBES_EACH_WAY).flip(0).to(q.loc)
    _, values = along(torch.cat([lines, -lines]), shares)
    rises = (values - values.cummin(1).values).nan_to_num(0.0, 0.0, 0.0).amax(1).view(2, -1).amax(0)
    rises, rugged = rises.topk(min(MAX_CLIMBS, len(rises)))
    if not len(lines := lines[rugged[rises > 1]]):
        return lines
    count = max(
        density.plan.affordable(budget.STAGE_WORK // len(lines), MOST_SCANNED), FEWEST_SCANNED
    )
    points, values = along(lines, torch.linspace(-1, 1, count).to(q.loc))
    is_peak = (values > values.roll(1, 1)) & (values > values.roll(-1, 1))
    is_peak[:, count // 2 - 1 : count // 2 + 1] = False
    return points[is_peak][values[is_peak].argsort(descending=True)[:MAX_CLIMBS]]
