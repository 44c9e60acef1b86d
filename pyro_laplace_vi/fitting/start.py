"""Where a fit starts: the Laplace approximation if it is good, or else the best thing seen.

In a hierarchical model the joint mode is far from the mass, or absent. So every candidate is judged
by its ELBO, and none is trusted.
"""

import torch
from torch import Tensor

from ..gaussian.draws import quadrature
from ..gaussian.families import LOG_2PI, FullGaussian, Gaussian
from ..target.checks import explain_non_finite
from ..target.target import Target
from .mode import Laplace, ascend

MAX_CHAINS = 4
# Extra chains are run only while all of them together compute no more numbers than this.
CHAIN_WORK = 2**19
# The mode search needs dense matrices, which a mean-field guide should not pay for past this.
MAX_SEARCH_DIM_FOR_MEAN_FIELD = 1000
JUDGING_DRAWS = 14
# The Laplace approximation is accepted if its ELBO is this near to the evidence that it implies.
MAX_SHORTFALL = 1.0


def find_start(target: Target, initial: Gaussian, *, explore: bool) -> Gaussian:
    """A Gaussian to optimise from. Without `explore`, it is sought only uphill of `initial`."""
    points = _starting_points(target, initial.loc, explore)
    family, candidates = type(initial), [initial]
    z, _ = quadrature(JUDGING_DRAWS, initial.loc)
    if family is FullGaussian or initial.dim <= MAX_SEARCH_DIM_FOR_MEAN_FIELD:
        ends, path = ascend(target, points)
        ends = _distinct(ends)
        modes: list[Gaussian] = [FullGaussian.from_root(end.loc, end.root) for end in ends]
        if modes:
            elbos = _elbos(target, modes, z)
            best = int(elbos.argmax())
            implied = ends[best].log_joint + modes[best].log_det + initial.dim * LOG_2PI / 2
            if elbos[best] > implied - MAX_SHORTFALL - 0.01 * initial.dim:
                return family.from_root(ends[best].loc, ends[best].root)
        candidates += [family.from_root(place.loc, place.root) for place in [*ends, *path]]
    candidates.append(family(points[0], initial.factor))
    for narrowing in (1.0, 1e-3, 1e-6, 1e-9):
        scaled = [q.scaled(narrowing * by) for q in candidates for by in (1.0, 0.3, 0.03)]
        elbos = _elbos(target, scaled, z)
        if elbos.max() > -torch.inf:
            return scaled[int(elbos.argmax())]
    return candidates[-1]


def _starting_points(target: Target, loc: Tensor, explore: bool) -> Tensor:
    """The best of a scatter of points, then a few good ones far apart."""
    if not explore and target.evaluate(loc[None]).values.isfinite():
        return loc[None]
    # Priors can be far wider than anything the likelihood allows, and predictors can be in any
    # units. So mix the initial point with zero, site by site, and add noise of many sizes.
    radii = loc.new_tensor([2.0] * 6 + [0.5] * 4 + [1e-1, 1e-2, 1e-3, 1e-5, 1e-7, 1e-9])
    keep = torch.rand(len(radii), len(target.layout.sizes), device=loc.device) < 0.5
    keep = keep.repeat_interleave(torch.tensor(target.layout.sizes, device=loc.device), 1)
    keep[1::2] = False
    noise = radii[:, None] * (2 * torch.rand_like(keep, dtype=loc.dtype) - 1)
    points = torch.cat([loc * keep + noise, loc[None]])
    values = target.evaluate(points).values
    if not values.isfinite().any():
        points = torch.cat([loc + noise, loc + 10 * noise, loc + 100 * noise])
        values = target.evaluate(points).values
    if not values.isfinite().any():
        explain_non_finite(target.program, target.layout, loc, "at any starting point tried")
    chains = min(MAX_CHAINS, max(1, CHAIN_WORK // (target.plan.work * len(loc))))
    first = int(values.argmax())
    others = [i for i in values[:10].argsort(descending=True).tolist() if i != first]
    return points[[first, *(i for i in others[: chains - 1] if values[i].isfinite())]]


def _distinct(ends: list[Laplace]) -> list[Laplace]:
    """One end for each height: the rest are the same mode, or a mirror image of it."""
    return [
        end
        for end, higher in zip(ends, [None, *ends])
        if higher is None or higher.log_joint - end.log_joint > 0.05
    ]


def _elbos(target: Target, candidates: list[Gaussian], z: Tensor) -> Tensor:
    values = target.log_joint(torch.cat([q.colour(z) for q in candidates]))
    log_densities = torch.stack([q.log_density(z) for q in candidates])
    return (
        (values.view_as(log_densities) - log_densities)
        .mean(1)
        .nan_to_num(-torch.inf, -torch.inf, -torch.inf)
    )
