"""How a field departs from its Laplace approximation, to first order, from antithetic draws."""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ... import budget
from ...gaussian.draws import antithetic
from ...gaussian.families import Gaussian
from ...seeding import seeded
from .conditional import FieldConditional

ITERATIONS = 4
# The gap is taken as constant past this many sds of the globals, so that no tail turns upward.
TILT_RANGE = 3.0


class Skew(NamedTuple):
    shift: Tensor
    """From the mode to the mean, whitened. At the mean, the gradient averages to zero."""
    offset: Tensor
    """The same in the field's own coordinates."""
    variance: float = 0.0
    """That of the log ratio to the Gaussian at the mean."""
    error: float = 0.0
    """About how far the worst coordinate's log sd is still off."""
    worst: int = 0

    @classmethod
    @torch.no_grad()
    def at(cls, solver: FieldConditional, globals_: Tensor) -> Self:
        shift = torch.zeros_like(solver.start)
        if solver.is_quadratic:
            return cls(shift, shift)
        (loc, _, factor, *_), field, z = solver.at(globals_[None]), solver.field, _draws(solver)
        offsets = field.solve_transposed(factor, z[None])[0]
        best, height = cls(shift, shift, math.inf, math.inf), -math.inf
        for _ in range(ITERATIONS):
            mean = loc + solver.offsets(factor, shift[None])
            values, gradients = solver.gradients(globals_, mean + offsets)
            if not (ratios := values + z.square().sum(1) / 2).mean() > height:
                shift = (shift + best.shift) / 2
                continue
            # Newton's step from each draw would lead back to the mode if the field were Gaussian.
            misses = field.solve(factor, gradients[None]) + z
            step, misses = misses[0].mean(0), field.solve_transposed(factor, misses)[0]
            error, worst = _errors_of_log_sds(offsets, misses).max(0)
            is_near = step.abs().max() < len(z) ** -0.5  # The draws can tell no more.
            found, height = shift + step * is_near, float(ratios.mean())
            figures = float(ratios.var()), float(error), int(solver.index[worst])
            best = cls(found, solver.offsets(factor, found[None])[0], *figures)
            if is_near:
                break
            shift = shift + step
        return best


class Tilt(NamedTuple):
    """The gap between Laplace's marginal density and the true one, as a line in the globals."""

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
    def around(cls, solver: FieldConditional, q: Gaussian, shift: Tensor) -> Self:
        """By central differences on shared draws. Two cumulants of the log ratio give each gap."""
        z, gaps = _draws(solver) + shift, []
        for globals_ in q.loc + torch.cat([q.factor.T, -q.factor.T]):
            loc, _, factor, *_ = solver.at(globals_[None])
            field = torch.cat([loc, loc + solver.field.solve_transposed(factor, z[None])[0]])
            values = solver.joint.log_joint(solver.join(globals_, field))
            ratios = values[1:] - values[0] + (z - shift).square().sum(1) / 2
            gaps.append(ratios.mean() + ratios.var() / 2)
        ahead, behind = torch.stack(gaps).nan_to_num(0.0, 0.0, 0.0).chunk(2)
        slopes = torch.linalg.solve(q.factor.T, (ahead - behind) / 2)
        return cls(q.loc, q.sd, slopes, (ahead + behind) / 2 / q.dim)


def _errors_of_log_sds(offsets: Tensor, misses: Tensor) -> Tensor:
    """Kurtosis and skew each add a term. Where they cancel, some of the skew's is left."""
    of_kurtosis, of_skew = (misses * offsets).mean(0), misses.var(0)
    return (of_kurtosis + of_skew).abs().maximum(of_skew / 2) / (2 * offsets.square().mean(0))


def _draws(solver: FieldConditional) -> Tensor:
    count = max(solver.joint.plan.affordable(budget.STAGE_WORK, 512), 64)
    with seeded(0):
        return antithetic(count, solver.start)
