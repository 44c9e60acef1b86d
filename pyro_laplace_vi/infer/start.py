"""Where a fit starts: the Laplace approximation if it is good, or else the best thing seen.

In a hierarchical model the joint mode is far from the mass, or absent. So every candidate is judged
by its ELBO, and none is trusted.
"""

import math

import torch
from torch import Tensor

from .. import budget
from ..gaussian.draws import quadrature
from ..gaussian.families import FullGaussian, Gaussian
from ..model.density import Density
from ..model.joint import Joint
from .improper import is_unbounded, require_bounded
from .modes import Mode, find_modes

# Without gradients the check cannot look for other modes. So there are more climbs, and all finish.
MAX_CLIMBS, MAX_CLIMBS_BY_VALUES = 4, 8
# Without gradients, each Hessian takes d^2 / 2 evaluations.
MAX_SEARCH_DIM_BY_VALUES = 100
JUDGING_DRAWS = 14
# The Laplace approximation is accepted if its ELBO is this near to the evidence that it implies.
MAX_SHORTFALL = 1.0


def find_start(
    density: Density, initial: Gaussian, *, explore: bool, gradients: bool = True
) -> Gaussian:
    """A Gaussian to optimise from. Without `explore`, it is sought only uphill of `initial`."""
    points = _starting_points(density, initial.loc, explore, gradients)
    family, candidates = type(initial), [initial]
    z, _ = quadrature(JUDGING_DRAWS, initial.loc)

    def in_family(mode: Mode) -> Gaussian:
        q = mode.gaussian
        return q if family is FullGaussian else family.from_root(q.loc, q.factor)

    if initial.affords_matrices and (gradients or initial.dim <= MAX_SEARCH_DIM_BY_VALUES):
        modes, path = find_modes(density, points, gradients=gradients, every=not gradients)
        if not modes and family is not FullGaussian:  # It would sit on a ridge without noticing.
            last = path[-1].gaussian
            require_bounded(last, last.factor.diagonal().maximum(last.loc.abs().clamp(max=1)))
        if modes and density.is_concave and density.plan.is_costly:
            return in_family(modes[0])  # So much data leave no doubt that is worth the draws.
        if modes and all(place.log_joint < modes[0].log_joint + 1 for place in path):
            elbo, best = _elbos(density, [mode.gaussian for mode in modes], z).max(0)
            if elbo > modes[best].log_mass - MAX_SHORTFALL - 0.01 * initial.dim:
                return in_family(modes[best])
        candidates += [in_family(place) for place in modes + path if math.isfinite(place.log_joint)]
    candidates.append(family(points[0], initial.factor))
    for narrowing in (1.0, 1e-3, 1e-6, 1e-9):
        scaled = [q.scaled(narrowing * by) for q in candidates for by in (1.0, 0.3, 0.03)]
        elbos = _elbos(density, scaled, z)
        if elbos.max() > -torch.inf:
            return scaled[int(elbos.argmax())]
    return candidates[-1]


def prior_gaussian(joint: Joint, initial: Gaussian) -> tuple[Gaussian, bool]:
    """A Gaussian like the prior, at no cost in runs, and whether the prior is proper.

    Flat coordinates get unit scale.
    """
    prior = find_start(
        joint.prior(), initial, explore=False, gradients=joint.plan.accepts_gradients
    )
    flat = is_unbounded(prior, initial.loc.abs().clamp(min=1))
    if not flat.any():
        return prior, True
    return prior.from_root(initial.loc.where(flat, prior.loc), prior.sd.where(~flat, 1.0)), False


def _starting_points(density: Density, loc: Tensor, explore: bool, gradients: bool) -> Tensor:
    """The best of a scatter of points, then a few good ones far apart."""

    def heights(points: Tensor) -> Tensor:
        return density.evaluate(points).values if gradients else density.log_joint(points)

    if not explore and heights(loc[None]).isfinite():
        return loc[None]
    if density.is_concave:  # Any start leads to the mode.
        points = torch.stack([loc, torch.zeros_like(loc)])
        if (values := density.log_joint(points)).isfinite().any():
            return points[values.argmax()][None]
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
    most = MAX_CLIMBS if gradients else MAX_CLIMBS_BY_VALUES
    climbs = min(most, max(1, budget.STEP_WORK // 2 // (density.plan.work * len(loc))))
    first = int(values.argmax())
    others = [i for i in values[:10].argsort(descending=True).tolist() if i != first]
    return points[[first, *(i for i in others[: climbs - 1] if values[i].isfinite())]]


def _elbos(density: Density, candidates: list[Gaussian], z: Tensor) -> Tensor:
    values = density.log_joint(torch.cat([q.unwhiten(z) for q in candidates]))
    log_densities = torch.stack([q.log_density(z) for q in candidates])
    return (
        (values.view_as(log_densities) - log_densities)
        .mean(1)
        .nan_to_num(-torch.inf, -torch.inf, -torch.inf)
    )
