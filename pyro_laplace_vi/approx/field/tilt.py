"""The gap between Laplace's marginal density of the globals and the true one."""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ... import budget
from ...gaussian.draws import antithetic
from ...gaussian.families import Gaussian
from ...seeding import seeded
from .conditional import FieldConditional, Laplace
from .rotation import quarter_turn
from .skew import Skew

# The gap is taken as constant past this many sds of the globals, so that no tail turns upward.
TILT_RANGE = 3.0
TURNS, STEPS = 2, 4
# With that many steps, the dynamics fall short of the true slope by about this share.
STEP_ERROR = 0.06


class Tilt(NamedTuple):
    """The gap as a line in the globals."""

    loc: Tensor
    sd: Tensor
    slopes: Tensor
    levels: Tensor
    """The gap at `loc`, in equal shares."""

    def __call__(self, globals_: Tensor) -> Tensor:
        reach = TILT_RANGE * self.sd
        return (globals_ - self.loc).clamp(-reach, reach) @ self.slopes + self.levels.sum()

    @classmethod
    @torch.no_grad()
    def around(cls, solver: FieldConditional, q: Gaussian) -> tuple[Self, float]:
        """The line through one sd on either side, and about how many sds it leaves the globals off.

        Draws of the true field at the centre keep their whitened values at the sides. The mean of
        their importance weights there is the ratio of the gaps.
        """
        with seeded(0):
            draws, level = _true_draws(solver, q.loc)
        sides = q.loc + torch.cat([q.factor.T, -q.factor.T])
        changes = torch.stack([_heights(solver, side, draws.z) for side in sides]) - draws.values
        ahead, behind = (changes.logsumexp(1) - math.log(len(draws.z))).chunk(2)
        by_pair = torch.sub(*changes.chunk(2)).view(q.dim, 2, -1).mean(1) / 2
        slopes, noise = (ahead - behind) / 2, by_pair.std(1) / by_pair.shape[1] ** 0.5
        # The gap's curvature changes the sds, and the slope wherever the line moves the globals to.
        bend = (ahead + behind) * (0.5 + slopes.norm())
        errors = torch.stack([bend, 2 * noise, STEP_ERROR * slopes]).norm(dim=0)
        slopes = torch.linalg.solve(q.factor.T, slopes.nan_to_num(0.0, 0.0, 0.0))
        levels = level.nan_to_num(0.0, 0.0, 0.0).expand(q.dim) / q.dim
        return cls(q.loc, q.sd, slopes, levels), float(errors.nan_to_num(math.inf).max())


class _Draws(NamedTuple):
    z: Tensor
    values: Tensor
    """Log densities, less that of the mode."""
    gradients: Tensor


def _true_draws(solver: FieldConditional, globals_: Tensor) -> tuple[_Draws, Tensor]:
    """Antithetic pairs of the field, whitened from its mode, and the gap itself.

    No Metropolis test is made, as it would reject nearly every move of a large field.
    """
    found = solver.at(globals_[None])
    peak = solver.joint.log_joint(solver.join(globals_, found.loc))

    def at(z: Tensor) -> _Draws:
        values, gradients = solver.gradients(globals_, _field(solver, found, z + shift))
        return _Draws(z, values - peak, solver.field.solve(found.factor, gradients[None])[0])

    count = max(solver.joint.plan.affordable(budget.STAGE_WORK // 4, 64), 32)
    z = antithetic(count, solver.start)
    shift = Skew.by_newton(solver, globals_, found, z, 0 * z[0]).shift
    draws = at(z)
    ratios = [draws.values + z.square().sum(1) / 2]
    for _ in range(TURNS):
        end, error = quarter_turn(draws, at, antithetic(count, shift), STEPS)
        stays = ~(error.abs() < 1 + len(shift) ** 0.5)  # The trajectory has diverged.
        for new, old in zip(end, draws):
            new[stays] = old[stays]
        draws = end
    ratios.append(draws.values + draws.z.square().sum(1) / 2)
    # The mean log ratio is below the gap under the Gaussian, and as far above it under the truth.
    gap = torch.stack(ratios).nan_to_num(neginf=torch.nan).nanmean()
    return draws._replace(z=draws.z + shift), gap


def _field(solver: FieldConditional, found: Laplace, z: Tensor) -> Tensor:
    return found.loc + solver.field.solve_transposed(found.factor, z[None])[0]


def _heights(solver: FieldConditional, globals_: Tensor, z: Tensor) -> Tensor:
    """The log densities of whitened fields, less that of the mode."""
    found = solver.at(globals_[None])
    field = torch.cat([found.loc, _field(solver, found, z)])
    values = solver.joint.log_joint(solver.join(globals_, field))
    return values[1:] - values[0]
