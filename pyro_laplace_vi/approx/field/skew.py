"""How far a field's mean is from its mode, to first order, from antithetic draws."""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ... import budget
from ...gaussian.draws import antithetic
from ...seeding import seeded
from .conditional import FieldConditional, Laplace

ITERATIONS = 4
FEWEST_DRAWS = 32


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
        """A few draws come near the answer, and many then take the last step."""
        shift = torch.zeros_like(solver.start)
        if solver.is_quadratic:
            return cls(shift, shift)
        found = solver.at(globals_[None])
        count = max(solver.joint.plan.affordable(budget.STAGE_WORK, 512), 2 * FEWEST_DRAWS)
        with seeded(0):
            few, many = antithetic(FEWEST_DRAWS, shift), antithetic(count, shift)
        rough = cls.by_newton(solver, globals_, found, few, shift)
        return cls.by_newton(solver, globals_, found, many, rough.shift)

    @classmethod
    def by_newton(
        cls, solver: FieldConditional, globals_: Tensor, found: Laplace, z: Tensor, shift: Tensor
    ) -> Self:
        """Newton's steps from `shift`, on the gradient averaged over the whitened draws `z`."""
        (loc, _, factor, *_), field = found, solver.field
        offsets = field.solve_transposed(factor, z[None])[0]
        best, height = cls(0 * shift, 0 * shift, math.inf, math.inf), -math.inf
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
            # A step leaves an error of about its own square, and the draws can tell no more.
            is_near = step.square().max() < len(z) ** -0.5
            moved, height = shift + step * is_near, float(ratios.mean())
            figures = float(ratios.var()), float(error), int(solver.index[worst])
            best = cls(moved, solver.offsets(factor, moved[None])[0], *figures)
            if is_near:
                break
            shift = shift + step
        return best


def _errors_of_log_sds(offsets: Tensor, misses: Tensor) -> Tensor:
    """Kurtosis and skew each add a term. Where they cancel, some of the skew's is left."""
    of_kurtosis, of_skew = (misses * offsets).mean(0), misses.var(0)
    return (of_kurtosis + of_skew).abs().maximum(of_skew / 2) / (2 * offsets.square().mean(0))
