"""Looking for modes that the guide has missed, which importance weights can never show."""

from typing import NamedTuple

import torch

from ..fitting.mode import ascend, by_gradients
from ..gaussian.draws import quadrature
from ..gaussian.families import FullGaussian, Gaussian
from ..target.target import Target

NUM_STARTS = 16
# A mode that is nearer than this many sds, by its own scale or the guide's, is the same one.
SAME_MODE = 4.0


class OtherMode(NamedTuple):
    log_mass: float | None
    """A lower bound on its log evidence. None for a mode of some locals, which rivals theirs."""
    site: str
    """Where it differs most from the guide."""
    gaussian: Gaussian | None = None


def heaviest_other_mode(target: Target, q: Gaussian, origin: Gaussian) -> OtherMode | None:
    """Climb from mirror images of the mean, and from points at many distances around it."""
    noise = torch.randn(NUM_STARTS, q.dim).to(q.loc)
    reach = (2 * origin.loc.abs() + q.loc.abs()).maximum(5 * q.sd)
    flips = torch.rand(NUM_STARTS, q.dim).to(q.loc) < 0.5
    flips[0] = True
    mirrored = torch.where(flips, -q.loc, q.loc) + q.sd * noise
    sizes = q.loc.new_tensor([0.5, 1.0, 2.0, 4.0]).repeat(NUM_STARTS // 4)[:, None]
    points = q.loc + sizes * reach * noise
    points[NUM_STARTS // 2 :] = 2 * q.loc - points[: NUM_STARTS // 2]
    points = torch.cat([points, mirrored[:4]])
    if target.layout.enumerated:  # A mixture with merged components is far from every good mode.
        points = torch.cat([points, sizes / 2 * torch.randn_like(noise)])
    z, _ = quadrature(2 * q.dim + 16, q.loc)
    found: list[tuple[Gaussian, float]] = []
    for end in ascend(target, points, by_gradients, every=True).ends:
        other = FullGaussian.from_root(end.loc, end.root)
        gaps = (q.whiten(other.loc).norm(), other.whiten(q.loc).norm())
        is_new = all(known.whiten(other.loc).norm() > SAME_MODE for known, _ in found)
        if min(gaps) > SAME_MODE and is_new:
            ratios = target.log_joint(other.colour(z)) - other.log_density(z)
            found.append((other, float(ratios.mean())))
    if not found:
        return None
    heaviest, log_mass = max(found, key=lambda pair: pair[1])
    site = target.layout.site_of(int(((heaviest.loc - q.loc) / q.sd).abs().argmax()))
    return OtherMode(log_mass, site, heaviest)
