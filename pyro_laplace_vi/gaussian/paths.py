"""Distances and paths between two Gaussians of one family."""

import torch

from .families import Gaussian, diagonal


def divergence(q: Gaussian, reference: Gaussian) -> float:
    """KL(q || reference)."""
    change = reference.solve(q.factor)
    squares = change.square().sum() + reference.whiten(q.loc).square().sum()
    return max(float((squares - q.dim) / 2 - diagonal(change).log().sum()), 0.0)


def toward(start: Gaussian, goal: Gaussian, radius: float) -> tuple[Gaussian, float]:
    """The furthest point within `radius` of KL from `start` on the path start^(1 - t) goal^t.

    On this path, as in tempering, the mean arrives in each direction before the variance shrinks.
    """
    if divergence(goal, start) <= radius:
        return goal, 1.0
    change, shift = start.solve(goal.factor), start.whiten(goal.loc)
    basis, sds = None, change
    if change.dim() == 2:
        basis, sds, _ = torch.linalg.svd(change)
        shift = shift @ basis
    shares = torch.linspace(-80, 20, 1001).to(shift).sigmoid()[:, None]
    pulls = shares / sds.square().clamp(min=1e-300)
    variances = 1 / (1 - shares + pulls)
    means = variances * pulls * shift
    within = (variances + means.square() - 1 - variances.log()).sum(-1) / 2 <= radius
    best = max(int(within.cumprod(0).sum()) - 1, 0)
    mean, root = means[best], variances[best].sqrt()
    if basis is None:
        return type(start)(start.unwhiten(mean), start.factor * root), float(shares[best])
    moved = start.from_root(start.unwhiten(basis @ mean), start.factor @ basis * root)
    return moved, float(shares[best])


def distance(q: Gaussian, other: Gaussian) -> float:
    """The largest difference in a mean, in sds of `q`, or in a log sd. Tolerances bound this."""
    return float(((q.loc - other.loc) / q.sd).abs().maximum((q.sd / other.sd).log().abs()).max())


def furthest(q: Gaussian, other: Gaussian) -> int:
    """The coordinate in which the means differ most, in sds of `q`."""
    return int(((other.loc - q.loc) / q.sd).abs().argmax())
