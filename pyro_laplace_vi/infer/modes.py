"""Newton's method toward the mode, from several points at once.

Each chain keeps a root W of its current inverse curvature and measures the next Hessian by
differences along W's columns. That makes it blind to units.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..model.density import Density

MAX_ITERATIONS = 60
# A chain ends when its Laplace evidence has not risen for this long, as on the way down a funnel.
PATIENCE = 8
PROBE = 1e-2
VALUE_PROBE = 0.2
# In one iteration a root may stretch or shrink by at most this factor.
MAX_STRETCH = 1e4
# Chains end when Newton's step would gain less than this many nats.
GAIN_TOLERANCE = 0.02
# A longer step in a log or a logit may leap to where the density is only rounding error.
MAX_LOG_STEP = 8.0
STEP_LENGTHS = (1.0, 2.0, 0.5, 4.0, 0.25, 16.0, 0.1, 1e-2, 1e-3, 1e-4, 1e-6, 1e-9)

Measure = Callable[[Density, Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]


class Laplace(NamedTuple):
    """The approximations N(loc, root root^T), one for each chain."""

    loc: Tensor
    root: Tensor
    log_joint: Tensor

    def select(self, chains: Tensor | int) -> "Laplace":
        return Laplace(*(field[chains] for field in self))


class Ascent(NamedTuple):
    ends: list[Laplace]
    """Where the chains that converged ended, best first."""
    path: list[Laplace]
    """Places passed on the way."""


def ascend(density: Density, points: Tensor, measure: Measure, *, every: bool = False) -> Ascent:
    """Climb from each row of `points`, until the highest chain has ended, or `every` one."""
    eye = torch.eye(points.shape[-1], dtype=points.dtype, device=points.device)
    x, root = points, eye.expand(len(points), -1, -1)
    best = points.new_full((len(points),), -torch.inf)
    idle = torch.zeros_like(best)
    ends: list[Laplace] = []
    path: list[Laplace] = []
    patience = PATIENCE
    for iteration in range(MAX_ITERATIONS):
        value, slope, hessian = measure(density, x, root)
        change, curvature, settled = _whitening(hessian)
        root, slope = root @ change, (slope[:, None] @ change)[:, 0]
        here = Laplace(x, root, value)
        step = slope / curvature.abs().clamp(min=1)
        gain = (slope * step).sum(-1) / 2
        # On a saddle the slope vanishes, and the way on is along the negative curvature.
        step = step + (curvature < 0) * torch.ones_like(step).copysign(slope)
        converged = settled & value.isfinite() & (gain < GAIN_TOLERANCE) & (curvature > 0).all(-1)
        evidence = value + torch.linalg.slogdet(root).logabsdet
        rising = (evidence > best) & (gain > GAIN_TOLERANCE)
        idle, best = torch.where(rising, 0, idle + 1), best.maximum(evidence)
        if iteration & (iteration - 1) == 0:
            path.append(here.select(int(value.argmax())))
        polished = here._replace(loc=x + (root @ step[..., None])[..., 0], log_joint=value + gain)
        ends += [polished.select(chain) for chain in converged.nonzero()[:, 0]]
        going = ~converged & (idle < PATIENCE) & value.isfinite()
        summit = max((float(end.log_joint) for end in ends), default=-torch.inf)
        if every:  # Chains that lag far behind the first to arrive are not worth the wait.
            patience -= bool(ends)
            summit = -torch.inf if patience else torch.inf
        if not (going & (value > summit + 1)).any():
            break
        x = _search(density, here.select(going), step[going])
        root, best, idle = root[going], best[going], idle[going]
    path.append(here.select(int(value.argmax())))
    return Ascent(sorted(ends, key=lambda end: -float(end.log_joint)), path)


def by_gradients(density: Density, x: Tensor, root: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each chain's value, whitened gradient and whitened curvature, from d + 1 gradients."""
    chains, dim = x.shape
    probes = torch.cat([x[:, None], x[:, None] + PROBE * root.mT], 1)
    values, gradients, _ = density.evaluate(probes.flatten(0, 1))
    values, gradients = values.view(chains, -1), gradients.view(chains, -1, dim)
    hessian = (gradients[:, :1] - gradients[:, 1:]) @ root / PROBE
    return values[:, 0], (gradients[:, :1] @ root)[:, 0], _mended(hessian, values[:, 1:])


def by_values(density: Density, x: Tensor, root: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The same from values alone, with longer probes to rise above a solver's noise."""
    chains, dim = x.shape
    steps, (rows, cols) = VALUE_PROBE * root.mT, torch.tril_indices(dim, dim, -1)
    offsets = torch.cat([0 * x[:, None], steps, -steps, steps[:, rows] + steps[:, cols]], 1)
    values = density.log_joint((x[:, None] + offsets).flatten(0, 1)).view(chains, -1)
    centre, ahead, behind, pairs = values.split([1, dim, dim, len(rows)], 1)
    hessian = (2 * centre - ahead - behind).diag_embed()
    mixed = (ahead[:, rows] + ahead[:, cols] - pairs - centre).nan_to_num(0.0, 0.0, 0.0)
    hessian[:, rows, cols] = hessian[:, cols, rows] = mixed
    slope = ((ahead - behind) / (2 * VALUE_PROBE)).nan_to_num(0.0, 0.0, 0.0)
    return centre[:, 0], slope, _mended(hessian / VALUE_PROBE**2, ahead + behind)


def _mended(hessian: Tensor, probed: Tensor) -> Tensor:
    """A probe that found no density went too far: treat its direction as very stiff."""
    lost = ~probed.isfinite()
    hessian = hessian.nan_to_num().clamp(-1e150, 1e150)
    return hessian.masked_fill(lost[:, None] | lost[..., None], 0) + (lost * 1e8).diag_embed()


def _whitening(hessian: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The change of root that whitens each Hessian, and the curvature along the new columns.

    The curvature is 1 or -1 unless the root could not stretch far enough. The last result says
    whether the change is small enough for the measurement to be trusted.
    """
    # Of two readings of one entry, trust the one from the probe that stayed nearer.
    stiffness = hessian.diagonal(dim1=1, dim2=2).abs().clamp(min=1)
    weight = stiffness[:, None] / (stiffness[:, None] + stiffness[..., None])
    hessian = weight * hessian + (weight * hessian).mT
    balance = stiffness.rsqrt()
    # A column that cannot shrink far enough yet would swamp any column that it was mixed into.
    free = balance > 1 / MAX_STRETCH
    mixes = (free[:, None] & free[..., None]) | torch.eye(len(free.T)).to(free)
    eigenvalues, basis = torch.linalg.eigh(hessian * mixes * balance[:, None] * balance[..., None])
    stretch = eigenvalues.abs().clamp(min=MAX_STRETCH**-2).rsqrt()
    change = balance.clamp(min=1 / MAX_STRETCH)[..., None] * basis * stretch[:, None]
    curvature = eigenvalues * stretch.square()
    sizes = change.norm(dim=1)
    settled = (sizes.amax(-1) < 10) & (sizes.amin(-1) > 0.1)
    return change, curvature, settled


def _search(density: Density, here: Laplace, step: Tensor) -> Tensor:
    """The best of several lengths of each chain's step, tried in one batch if that is cheap."""
    lengths = step.new_tensor(STEP_LENGTHS)[:, None]
    move = step[:, None] @ here.root.mT
    room = MAX_LOG_STEP / (move * density.layout.constrained(move)).abs().amax(-1, keepdim=True)
    trials = here.loc[:, None] + (lengths * room.clamp(max=1)).minimum(room) * move
    is_costly = len(trials) * density.plan.work > density.plan.overhead
    values = here.loc.new_zeros(len(trials), 0)
    for part in trials.tensor_split([3] if is_costly else [], 1):
        values = torch.cat([values, density.log_joint(part.flatten(0, 1)).view(len(part), -1)], 1)
        if (values.argmax(1) == 0).all() and (values[:, 0] > here.log_joint).all():
            break
    value, index = values.max(1)
    better = (value > here.log_joint)[:, None]
    return torch.where(better, trials[torch.arange(len(trials)), index], here.loc)
