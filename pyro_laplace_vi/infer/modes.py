"""The search for modes: Newton's method from several points at once.

Each climb keeps a root W of its current inverse curvature and measures the next Hessian by
differences along W's columns. That makes it blind to units.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..gaussian.corrections import positive
from ..gaussian.differences import Differences, differences
from ..gaussian.families import LOG_2PI, FullGaussian, Gaussian
from ..model.density import Density

MAX_ITERATIONS = 60
# A climb ends when its Laplace evidence has not risen for this long, as on the way down a funnel.
PATIENCE = 8
PROBE = 1e-2
VALUE_PROBE = 0.2
# In one iteration a root may stretch or shrink by at most this factor.
MAX_STRETCH = 1e4
# Climbs end when Newton's step would gain less than this many nats.
GAIN_TOLERANCE = 0.02
# A longer step in a log or a logit may leap to where the density is only rounding error.
MAX_LOG_STEP = 8.0
STEP_LENGTHS = (1.0, 2.0, 0.5, 4.0, 0.25, 16.0, 0.1, 1e-2, 1e-3, 1e-4, 1e-6, 1e-9)


# A mode that is nearer than this many sds, by its own scale or the other's, is the same one.
SAME_MODE = 4.0
# A mode this far below the best holds 5% as much mass.
RIVAL_NATS = 3.0


class Mode(NamedTuple):
    """A point with its Laplace approximation."""

    gaussian: FullGaussian
    log_joint: float

    @property
    def log_mass(self) -> float:
        return self.log_joint + float(self.gaussian.log_det) + self.gaussian.dim * LOG_2PI / 2


class _Climbs(NamedTuple):
    """The approximations N(loc, root root^T), one for each climb."""

    loc: Tensor
    root: Tensor
    log_joint: Tensor

    def select(self, which: Tensor) -> "_Climbs":
        return _Climbs(*(part[which] for part in self))

    def mode(self, index: Tensor) -> Mode:
        gaussian = FullGaussian.from_root(self.loc[index], self.root[index])
        return Mode(gaussian, float(self.log_joint[index]))


class Ascent(NamedTuple):
    modes: list[Mode]
    """All the distinct modes that were reached, highest first."""
    path: list[Mode]
    """Places passed on the way, which serve where there is no mode."""


def is_same_mode(q: Gaussian, other: Gaussian) -> bool:
    return bool(min(q.whiten(other.loc).norm(), other.whiten(q.loc).norm()) < SAME_MODE)


def find_modes(density: Density, points: Tensor, *, gradients: bool, every: bool) -> Ascent:
    """Climb from each row of `points`, until the highest climb has ended, or `every` one."""
    measure = _by_gradients if gradients else _by_values
    eye = torch.eye(points.shape[-1], dtype=points.dtype, device=points.device)
    x, root = points, eye.expand(len(points), -1, -1)
    best = points.new_full((len(points),), -torch.inf)
    idle = torch.zeros_like(best)
    ends: list[Mode] = []
    path: list[Mode] = []
    patience = PATIENCE
    for iteration in range(MAX_ITERATIONS):
        value, slope, hessian = measure(density, x, root)
        change, curvature, settled = _whitening(hessian)
        root, slope = root @ change, (slope[:, None] @ change)[:, 0]
        here = _Climbs(x, root, value)
        step = slope / curvature.abs().clamp(min=1)
        gain = (slope * step).sum(-1) / 2
        # On a saddle the slope vanishes, and the way on is along the negative curvature.
        step = step + (curvature < 0) * torch.ones_like(step).copysign(slope)
        converged = settled & value.isfinite() & (gain < GAIN_TOLERANCE) & (curvature > 0).all(-1)
        evidence = value + torch.linalg.slogdet(root).logabsdet
        rising = (evidence > best) & (gain > GAIN_TOLERANCE)
        idle, best = torch.where(rising, 0, idle + 1), best.maximum(evidence)
        if iteration & (iteration - 1) == 0:
            path.append(here.mode(value.argmax()))
        polished = here._replace(loc=x + (root @ step[..., None])[..., 0], log_joint=value + gain)
        ends += [polished.mode(index) for index in converged.nonzero()[:, 0]]
        going = ~converged & (idle < PATIENCE) & value.isfinite()
        summit = max((end.log_joint for end in ends), default=-torch.inf)
        if every:  # Climbs that lag far behind the first to arrive are not worth the wait.
            patience -= bool(ends)
            summit = -torch.inf if patience else torch.inf
        if not (going & (value > summit + 1)).any():
            break
        x = _search(density, here.select(going), step[going])
        root, best, idle = root[going], best[going], idle[going]
    path.append(here.mode(value.argmax()))
    modes: list[Mode] = []
    for end in sorted(ends, key=lambda end: -end.log_joint):
        if not any(is_same_mode(end.gaussian, mode.gaussian) for mode in modes):
            modes.append(end)
    return Ascent(modes, path)


def _by_gradients(density: Density, x: Tensor, root: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each climb's value, whitened gradient and whitened curvature, from d + 1 gradients."""

    def value_and_gradient(points: Tensor) -> Tensor:
        values, gradients, _ = density.evaluate(points)
        return torch.cat([values[:, None], gradients], 1)

    found = differences(value_and_gradient, x, PROBE * root.mT, central=False)
    hessian = _mended(-found.first[..., 1:] @ root / PROBE, found.ahead[..., 0])
    return found.centre[:, 0, 0], (found.centre[..., 1:] @ root)[:, 0], hessian


def _by_values(density: Density, x: Tensor, root: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The same from values alone, with longer probes to rise above a solver's noise."""
    dim, steps = x.shape[1], VALUE_PROBE * root.mT
    rows, cols = torch.tril_indices(dim, dim, -1)
    steps = torch.cat([steps, -steps, steps[:, rows] + steps[:, cols]], 1)
    centre, others, _ = differences(density.log_joint, x, steps, central=False)
    ahead, behind, pairs = others.split([dim, dim, len(rows)], 1)
    along = Differences(centre, ahead, behind)
    hessian = -along.second.diag_embed()
    mixed = (ahead[:, rows] + ahead[:, cols] - pairs - centre).nan_to_num(0.0, 0.0, 0.0)
    hessian[:, rows, cols] = hessian[:, cols, rows] = mixed
    slope = (along.first / VALUE_PROBE).nan_to_num(0.0, 0.0, 0.0)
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
    stretch = positive(eigenvalues, MAX_STRETCH**-2).rsqrt()
    change = balance.clamp(min=1 / MAX_STRETCH)[..., None] * basis * stretch[:, None]
    curvature = eigenvalues * stretch.square()
    sizes = change.norm(dim=1)
    settled = (sizes.amax(-1) < 10) & (sizes.amin(-1) > 0.1)
    return change, curvature, settled


def _search(density: Density, here: _Climbs, step: Tensor) -> Tensor:
    """The best of several lengths of each climb's step, tried in one batch if that is cheap."""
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
