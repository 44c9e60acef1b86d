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

    def select(self, which: Tensor) -> _Climbs:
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


def find_modes(
    density: Density, points: Tensor, *, gradients: bool, every: bool, known: Gaussian | None = None
) -> Ascent:
    """Climb from each row of `points`, until the highest climb has ended, or `every` one.

    :param known: A mode that is not wanted. A climb that heads into it is dropped.
    """
    measure = _by_gradients if gradients else _by_values
    eye = torch.eye(points.shape[-1], dtype=points.dtype, device=points.device)
    x, root = points, eye.expand(len(points), -1, -1)
    best = points.new_full((len(points),), -torch.inf)
    idle = torch.zeros_like(best)
    ends: list[Mode] = []
    path: list[Mode] = []
    patience, last, returned = PATIENCE, None, 0
    saves_points = gradients and density.plan.is_costly
    for iteration in range(MAX_ITERATIONS):
        secant = _by_secant(density, x, root, *last) if last is not None else None
        value, slope, hessian = secant or measure(density, x, root)
        change, curvature, settled = _whitening(hessian)
        root, slope = root @ change, (slope[:, None] @ change)[:, 0]
        here = _Climbs(x, root, value)
        step = slope / curvature.abs().clamp(min=1)
        gain = (slope * step).sum(-1) / 2
        # On a saddle the slope vanishes, and the way on is along the negative curvature.
        step = step + (curvature < 0) * torch.ones_like(step).copysign(slope)
        converged = (
            (secant is None)
            & settled
            & value.isfinite()
            & (gain < GAIN_TOLERANCE)
            & (curvature > 0).all(-1)
        )
        evidence = value + torch.linalg.slogdet(root).logabsdet
        rising = (evidence > best) & (gain > GAIN_TOLERANCE)
        idle, best = torch.where(rising, 0, idle + 1), best.maximum(evidence)
        if iteration & (iteration - 1) == 0:
            path.append(here.mode(value.argmax()))
        polished = here._replace(loc=x + (root @ step[..., None])[..., 0], log_joint=value + gain)
        ends += [polished.mode(index) for index in converged.nonzero()[:, 0]]
        going = ~converged & (idle < PATIENCE) & value.isfinite()
        summit = max((end.log_joint for end in ends), default=-torch.inf)
        if known is not None:
            has_returned = settled & (known.whiten(polished.loc).norm(dim=-1) < SAME_MODE)
            going, returned = going & ~has_returned, returned + int(has_returned.sum())
        if every:  # Climbs that lag far behind the others are not worth the wait.
            patience -= bool(ends) or 2 * returned >= len(points)
            summit = -torch.inf if patience else torch.inf
        if not (going & (value > summit + 1)).any():
            break
        x, lengths = _search(density, here.select(going), step[going], gain[going])
        root, best, idle = root[going], best[going], idle[going]
        # While Newton's steps are about right, the last Hessian needs only an update.
        is_regular = saves_points and (lengths.log2().abs() <= 1).all() and (curvature > 0).all()
        last = (lengths[:, None] * step[going], slope[going]) if is_regular else None
    path.append(here.mode(value.argmax()))
    modes: list[Mode] = []
    for end in sorted(ends, key=lambda end: -end.log_joint):
        if not any(is_same_mode(end.gaussian, mode.gaussian) for mode in modes):
            modes.append(end)
    return Ascent(modes, path)


def _by_gradients(density: Density, x: Tensor, root: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each climb's value, whitened gradient and whitened curvature, from d + 1 gradients."""
    if density.plan.is_costly and (predictors := density.linear_predictors) is not None:
        parts = zip(*(predictors.information(point, graph=False) for point in x))
        value, gradient, information = map(torch.stack, parts)
        hessian = _mended(root.mT @ information @ root, value[:, None].expand_as(x))
        return value.nan_to_num(-torch.inf), (gradient.nan_to_num()[:, None] @ root)[:, 0], hessian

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


def _by_secant(
    density: Density, x: Tensor, root: Tensor, step: Tensor, last_slope: Tensor
) -> tuple[Tensor, Tensor, Tensor] | None:
    """The same from one gradient, by the BFGS update of the identity along the last step.

    None if that fails, or once the mode is near, where the Hessian itself is wanted.
    """
    values, gradients, _ = density.evaluate(x)
    slope = (gradients[:, None] @ root)[:, 0]
    fall = last_slope - slope
    stiffness = (step * fall).sum(-1, keepdim=True)
    if not ((stiffness > 0).all() and (slope.square().sum(-1) / 2 > GAIN_TOLERANCE).all()):
        return None
    gained, lost = fall / stiffness.sqrt(), step / step.norm(dim=-1, keepdim=True)
    update = gained[:, None] * gained[..., None] - lost[:, None] * lost[..., None]
    return values, slope, torch.eye(x.shape[1]).to(x) + update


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


def _search(density: Density, here: _Climbs, step: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
    """The best of several lengths of each climb's step, tried in one batch if that is cheap."""
    lengths = step.new_tensor(STEP_LENGTHS)[:, None]
    move = step[:, None] @ here.root.mT
    room = MAX_LOG_STEP / (move * density.layout.constrained(move)).abs().amax(-1, keepdim=True)
    lengths = (lengths * room.clamp(max=1)).minimum(room)
    trials = here.loc[:, None] + lengths * move
    is_costly = len(trials) * density.plan.work > density.plan.overhead
    values = here.loc.new_zeros(len(trials), 0)
    for part in trials.tensor_split([1, 3] if is_costly else [], 1):
        values = torch.cat([values, density.log_joint(part.flatten(0, 1)).view(len(part), -1)], 1)
        (best, index), is_first = values.max(1), values.shape[1] == 1
        # The whole step is enough if it rose as foreseen. Later, any that beats the doubled one is.
        is_enough = (best - here.log_joint - gain).abs() < gain / 4 if is_first else index != 1
        if (is_enough & (best > here.log_joint)).all():
            break
    climbs, better = torch.arange(len(trials)), best > here.log_joint
    return trials[climbs, index].where(better[:, None], here.loc), lengths[
        climbs, index, 0
    ] * better
