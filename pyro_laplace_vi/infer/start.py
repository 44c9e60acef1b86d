"""Where a fit starts: the Laplace approximation if it is good, or else the best thing seen.

In a hierarchical model the joint mode is far from the mass, or absent. So every candidate is judged
by its ELBO, and none is trusted.
"""

import torch
from torch import Tensor

from ..gaussian.draws import quadrature
from ..gaussian.families import LOG_2PI, FullGaussian, Gaussian
from ..model.density import Density
from .modes import Laplace, ascend, by_gradients, by_values
from .stopping import MAX_SPREAD, Improper

# Without gradients the check cannot look for other modes. So there are more climbs, and all finish.
MAX_CHAINS, MAX_CHAINS_BY_VALUES = 4, 8
# Extra chains are run only while all of them together compute no more numbers than this.
CHAIN_WORK = 2**19
# The mode search needs dense matrices, which a mean-field guide should not pay for past this.
MAX_SEARCH_DIM_FOR_MEAN_FIELD = 1000
# Without gradients, each Hessian takes d^2 / 2 evaluations.
MAX_SEARCH_DIM_BY_VALUES = 100
JUDGING_DRAWS = 14
# A prior this wide is improper, and says nothing about the scale.
FLAT_SD = 1e15
# The Laplace approximation is accepted if its ELBO is this near to the evidence that it implies.
MAX_SHORTFALL = 1.0


def find_start(
    density: Density, initial: Gaussian, *, explore: bool, gradients: bool = True
) -> Gaussian:
    """A Gaussian to optimise from. Without `explore`, it is sought only uphill of `initial`."""
    points = _starting_points(density, initial.loc, explore, gradients)
    family, candidates = type(initial), [initial]
    z, _ = quadrature(JUDGING_DRAWS, initial.loc)
    limit = MAX_SEARCH_DIM_FOR_MEAN_FIELD if family is not FullGaussian else initial.dim
    if initial.dim <= (limit if gradients else MAX_SEARCH_DIM_BY_VALUES):
        measure = by_gradients if gradients else by_values
        ends, path = ascend(density, points, measure, every=not gradients)
        ends = _distinct(ends)
        if not ends and family is not FullGaussian:
            _refuse_a_ridge(path[-1])
        modes: list[Gaussian] = [FullGaussian.from_root(end.loc, end.root) for end in ends]
        if ends and all(place.log_joint < ends[0].log_joint + 1 for place in path):
            elbos = _elbos(density, modes, z)
            best = int(elbos.argmax())
            implied = ends[best].log_joint + modes[best].log_det + initial.dim * LOG_2PI / 2
            if elbos[best] > implied - MAX_SHORTFALL - 0.01 * initial.dim:
                return family.from_root(ends[best].loc, ends[best].root)
        candidates += [
            family.from_root(place.loc, place.root)
            for place in [*ends, *path]
            if place.log_joint.isfinite()
        ]
    candidates.append(family(points[0], initial.factor))
    for narrowing in (1.0, 1e-3, 1e-6, 1e-9):
        scaled = [q.scaled(narrowing * by) for q in candidates for by in (1.0, 0.3, 0.03)]
        elbos = _elbos(density, scaled, z)
        if elbos.max() > -torch.inf:
            return scaled[int(elbos.argmax())]
    return candidates[-1]


def prior_gaussian(density: Density, initial: Gaussian) -> tuple[Gaussian, bool]:
    """A Gaussian like the prior, at no cost in runs, and whether the prior is proper.

    Flat coordinates get unit scale.
    """
    prior = find_start(
        density.prior(), initial, explore=False, gradients=density.plan.accepts_gradients
    )
    flat = ~(prior.sd < FLAT_SD)
    if not flat.any():
        return prior, True
    return prior.from_root(initial.loc.where(flat, prior.loc), prior.sd.where(~flat, 1.0)), False


def _starting_points(density: Density, loc: Tensor, explore: bool, gradients: bool) -> Tensor:
    """The best of a scatter of points, then a few good ones far apart."""

    def heights(points: Tensor) -> Tensor:
        return density.evaluate(points).values if gradients else density.log_joint(points)

    if not explore and heights(loc[None]).isfinite():
        return loc[None]
    # Priors can be far wider than anything the likelihood allows, and predictors can be in any
    # units. So mix the initial point with zero, site by site, and add noise of many sizes.
    radii = loc.new_tensor([2.0] * 6 + [0.5] * 4 + [1e-1, 1e-2, 1e-3, 1e-5, 1e-7, 1e-9])
    keep = torch.rand(len(radii), len(density.layout.sizes), device=loc.device) < 0.5
    keep = keep.repeat_interleave(torch.tensor(density.layout.sizes, device=loc.device), 1)
    keep[1::2] = False
    noise = radii[:, None] * (2 * torch.rand_like(keep, dtype=loc.dtype) - 1)
    points = torch.cat([loc * keep + noise, loc[None]])
    values = heights(points)
    if not values.isfinite().any():
        points = torch.cat([loc + noise, loc + 10 * noise, loc + 100 * noise])
        values = heights(points)
    if not values.isfinite().any():
        density.explain(loc, "at any starting point tried")
    most = MAX_CHAINS if gradients else MAX_CHAINS_BY_VALUES
    chains = min(most, max(1, CHAIN_WORK // (density.plan.work * len(loc))))
    first = int(values.argmax())
    others = [i for i in values[:10].argsort(descending=True).tolist() if i != first]
    return points[[first, *(i for i in others[: chains - 1] if values[i].isfinite())]]


def _refuse_a_ridge(place: Laplace) -> None:
    """A mean-field guide would sit on an endless ridge without noticing."""
    q = FullGaussian.from_root(place.loc, place.root)
    spread = q.sd / q.factor.diagonal().maximum(q.loc.abs().clamp(max=1))
    if spread.max() > MAX_SPREAD:
        raise Improper(int(spread.argmax()))


def _distinct(ends: list[Laplace]) -> list[Laplace]:
    """One end for each height: the rest are the same mode, or a mirror image of it."""
    return [
        end
        for end, higher in zip(ends, [None, *ends])
        if higher is None or higher.log_joint - end.log_joint > 0.05
    ]


def _elbos(density: Density, candidates: list[Gaussian], z: Tensor) -> Tensor:
    values = density.log_joint(torch.cat([q.unwhiten(z) for q in candidates]))
    log_densities = torch.stack([q.log_density(z) for q in candidates])
    return (
        (values.view_as(log_densities) - log_densities)
        .mean(1)
        .nan_to_num(-torch.inf, -torch.inf, -torch.inf)
    )
