"""A Gaussian for each block of locals, given values of the globals.

The log joint is a sum over blocks. So one gradient serves them all, k Hessian products give every
k x k block, and one small quadrature rule, applied to all blocks at once, integrates each of them.
"""

from collections.abc import Callable, Sequence
from copy import copy
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from ...gaussian.arrowhead import Arrowhead, compose, corrected_factor, times
from ...gaussian.corrections import covariance_factor, positive_definite
from ...gaussian.derivatives import block_derivatives, slope
from ...gaussian.draws import gauss_hermite, quadrature
from ...gaussian.newton import newton
from ...model.hessians import hessian_products
from ...model.joint import Joint
from ...seeding import seeded
from .attribution import Attribution, find_owners
from .blocks import Blocks, Locals

MAX_ITERATIONS = 40
# In nats, summed over blocks: how far a solve may be from its answer.
TOLERANCE = 1e-4
ROUGH_TOLERANCE = 1e-2
MODE_TOLERANCE = 1e-12
# A longer step in a log or a logit may land where rounding leaves no slope to come back by.
FIRST_REACH = 4.0
# Below this, three nodes integrate a scalar block as well as five.
MILD_NONLINEARITY = 0.6


class Recipe(NamedTuple):
    """How the locals are found."""

    refine: bool
    noisy: Tensor
    """Which positions of a block are drawn. The others stay at their mode."""
    mode: Callable[[Joint, Tensor], Tensor] | None


class Conditional:
    """Solves for the locals. It remembers its last answer, only as a warm start."""

    def __init__(self, joint: Joint, blocks: Blocks, recipe: Recipe, x: Tensor) -> None:
        """`x` is any point with a density. Its locals are the first warm start."""
        self.joint, self.blocks, self.recipe = joint, blocks, recipe
        globals_, self.start = blocks.split(x.detach())
        has_no_units = blocks.split(joint.layout.constrained(x))[1].all(-1, keepdim=True)
        self.reach = torch.where(has_no_units, FIRST_REACH, torch.inf).to(x)
        """How far each block's first step may go."""
        self.nonlinearity = torch.inf
        """How far the slope of any block is from a Gaussian's, two sds from its mode."""
        self.unsettled: int | None = None
        """A coordinate that the latest solve could not settle."""
        self.follows = True
        """Whether the warm start follows the best point of each batch, as it should in a fit."""
        self.examine(globals_)

    def on(self, joint: Joint, *, follows: bool = True) -> Conditional:
        """The same solver, with its warm start, for another form of the same model and data."""
        twin = copy(self)
        twin.joint, twin.follows = joint, follows
        return twin

    @property
    def attribution(self) -> Attribution | None:
        """The log joint by block, if the blocks are not Gaussian and the model's terms allow it."""
        if not self.recipe.refine or self.is_quadratic or self._owners is None:
            return None
        return Attribution(self.joint, self.blocks, self._owners)

    @cached_property
    def _owners(self) -> Tensor | None:
        found = self._newton(self._examined_at[None], MAX_ITERATIONS, ROUGH_TOLERANCE)
        return find_owners(self.joint, self.blocks, self._examined_at, found)

    @property
    def is_quadratic(self) -> bool:
        """Whether the locals are exactly Gaussian. Then one Newton step is enough."""
        return self.nonlinearity < 1e-6

    @property
    def is_exact(self) -> bool:
        """Whether the Gaussians that it finds are the locals' posterior itself."""
        return self.is_quadratic and self.recipe.refine

    def examine(self, globals_: Tensor) -> None:
        """Find out how near to Gaussian the locals are."""
        self.nonlinearity, self._examined_at = torch.inf, globals_
        loc, factor = self._newton(globals_[None], MAX_ITERATIONS, ROUGH_TOLERANCE)
        with seeded(0):
            z = 2 * torch.randn(2, *self.start.shape).to(loc)
        gradient = self._gradient(globals_.expand(2, -1), loc + times(factor, z))
        squares = (z.square().sum(-1, keepdim=True) / 4).clamp(min=1)
        self.nonlinearity = float(
            ((times(factor.mT, gradient) + z) / squares).abs().nan_to_num(torch.inf).max()
        )
        if (loc + factor.sum(-1)).isfinite().all():
            self.start, self.reach = loc[0], 4 * factor[0].norm(dim=(-2, -1))[:, None]

    @torch.no_grad()
    def other_mode(self, globals_: Tensor) -> int | None:
        """A local coordinate with a second mode of like height, found by starting elsewhere."""
        if self.is_quadratic or not self.recipe.refine or self.recipe.mode is not None:
            return None
        loc, factor = self._newton(globals_[None], MAX_ITERATIONS, MODE_TOLERANCE * 1e6)
        starts = torch.cat(
            [-loc, loc + (loc.abs() + 3 * self.reach) * torch.randn(3, *loc.shape[1:]).to(loc)]
        )
        ends = self._newton(
            globals_.expand(4, -1), MAX_ITERATIONS, MODE_TOLERANCE * 1e6, starts
        ).loc
        flat = times(factor.mT, self._gradient(globals_.expand(4, -1), ends)).norm(dim=-1) < 0.01
        distances = torch.linalg.solve_triangular(factor, (ends - loc)[..., None], upper=False)
        moved = flat & (distances[..., 0].norm(dim=-1) > 4)
        points = torch.cat([loc, torch.where(moved[..., None], ends, loc)])
        values = self.joint.log_joint(self.blocks.join(globals_, points))
        rivals = moved & (values[1:] - values[0] > -3 * moved.sum(1))[:, None]
        return int(self.blocks.index[rivals.nonzero()[0, 1], 0]) if rivals.any() else None

    @property
    def rule(self) -> tuple[Tensor, Tensor]:
        nodes, weights = _rule(
            self.start.shape[-1], self.is_quadratic, self.nonlinearity < MILD_NONLINEARITY
        )
        return nodes.to(self.start) * self.recipe.noisy, weights.to(self.start)

    def at(self, globals_: Tensor, psi: Tensor, *, rough: bool = False) -> Locals:
        """The locals at each row.

        Refined locals maximise the ELBO, so it has no slope by them and they carry no graph.
        """
        iterations = MAX_ITERATIONS
        if not self.recipe.refine:
            loc = self._mode(globals_, iterations)
            with torch.enable_grad():
                information = block_derivatives(
                    *self._traced(globals_, loc), self.blocks.index, graph=True
                )[1]
            return Locals(loc, corrected_factor(self._of_noisy(information), psi))
        with torch.no_grad():
            found = self._newton(globals_.detach(), iterations, None)
            if self.is_quadratic:
                return found
            return self._refined(
                globals_.detach(), found, iterations, ROUGH_TOLERANCE if rough else TOLERANCE
            )

    def information(self, globals_: Tensor, basis: Tensor) -> Arrowhead:
        """The information at the conditional mode, with the globals in a basis of columns."""
        x = self.blocks.join(globals_, self._mode(globals_[None], MAX_ITERATIONS)[0])
        size, (count, width) = len(globals_), self.start.shape
        units = torch.eye(width).to(x)[:, None].expand(-1, count, -1)
        along_globals = self.blocks.join(basis.T, x.new_zeros(size, count, width))
        vectors = torch.cat([along_globals, self.blocks.join(0 * globals_.detach(), units)])
        by_globals, by_locals = self.blocks.split(-hessian_products(self.joint, x, vectors))
        border, blocks = by_locals.movedim(0, -1).split([size, width], -1)
        return Arrowhead(by_globals[:size] @ basis, border, blocks)

    def _of_noisy(self, information: Tensor) -> Tensor:
        noisy = self.recipe.noisy
        return torch.where(
            noisy & noisy[:, None], information, torch.eye(len(noisy)).to(information)
        )

    def _mode(self, globals_: Tensor, iterations: int) -> Tensor:
        """The conditional mode, differentiable by the globals."""
        if self.recipe.mode is not None:
            return self.recipe.mode(self.joint, globals_)
        with torch.no_grad():
            loc, factor = self._newton(globals_.detach(), iterations, MODE_TOLERANCE)
        # One more step goes nowhere, but by the implicit function theorem has the mode's slope.
        with torch.enable_grad():
            gradient = slope(*self._traced(globals_, loc), graph=True)[:, self.blocks.index]
        return loc + times(factor, times(factor.mT, gradient))

    def _gradient(self, globals_: Tensor, locals_: Tensor) -> Tensor:
        """By the locals, and NaN where there is no density."""
        values, gradients, _ = self.joint.evaluate(self.blocks.join(globals_, locals_))
        return gradients.where(values.isfinite()[:, None], torch.nan)[:, self.blocks.index]

    def _derivatives(self, globals_: Tensor, locals_: Tensor) -> Sequence[Tensor]:
        return self.joint.block_derivatives(self.blocks.join(globals_, locals_), self.blocks.index)

    @torch.enable_grad()
    def _traced(self, globals_: Tensor, locals_: Tensor) -> tuple[Tensor, Tensor]:
        """The summed log joint with its graph, and the flat points that it is a function of."""
        x = self.blocks.join(globals_, locals_)
        x = x if x.requires_grad else x.requires_grad_()
        return self.joint.traced(x).sum(), x

    def _newton(
        self,
        globals_: Tensor,
        iterations: int,
        tolerance: float | None,
        starts: Tensor | None = None,
    ) -> Locals:
        """The mode of every block. With no tolerance, it stops within 0.3 sds of it."""
        anchor = self.start.expand(len(globals_), -1, -1) if starts is None else starts
        if self.recipe.mode is not None:
            anchor = self.recipe.mode(self.joint, globals_).detach()

        def is_near(rise: Tensor) -> bool:
            return bool(rise.max() < 0.1 if tolerance is None else rise.sum(1).max() < tolerance)

        derivatives = partial(self._derivatives, globals_)
        if self.is_quadratic:
            gradient, information = derivatives(anchor)
            factor = covariance_factor(information)
            return Locals(anchor + times(factor, times(factor.mT, gradient)), factor)
        return Locals(*newton(derivatives, anchor, self.reach, iterations, is_near))

    def _refined(
        self, globals_: Tensor, found: Locals, iterations: int, tolerance: float
    ) -> Locals:
        """From the Laplace approximation of each block to its best Gaussian.

        These are Newton steps again, on the slope and curvature averaged over the Gaussian itself.
        """
        (nodes, weights), (loc, factor) = self.rule, (part.clone() for part in found)
        eye, rows = torch.eye(loc.shape[-1]).to(loc), torch.arange(len(loc), device=loc.device)
        rate, last = torch.ones_like(loc[..., :1]), torch.full_like(loc[..., :1], torch.inf)
        for _ in range(iterations):
            here = Locals(loc[rows], factor[rows])
            gradients = self._gradient(*here.around(globals_[rows], nodes[:, None]))
            whitened = times(here.factor.mT[:, None], gradients.unflatten(0, (len(rows), -1)))
            mean = torch.einsum("q,nqjk->njk", weights, whitened)
            lower = -torch.einsum("ql,nqjk->njkl", weights[:, None] * nodes, whitened).tril()
            precision = lower + lower.tril(-1).mT
            error = (mean.square() + (precision - eye).square().sum(-1) / 2).sum(-1, keepdim=True)
            # Nodes without a density call for a narrower Gaussian, and a rising error for damping.
            valid = error.isfinite()
            rate = torch.where(error > last, rate / 2, (1.2 * rate).clamp(max=1))
            precision = positive_definite(torch.where(valid[..., None], precision, 4 * eye), 0.25)
            change = covariance_factor(eye.lerp(precision, rate[..., None]))
            factor[rows] = compose(here.factor, change)
            loc[rows] += times(factor[rows], times(change.mT, rate * mean.where(valid, 0.0)))
            # The step just taken should cut the error by nearly as much as the one before it.
            total, before = error.sum((1, 2)), last.sum((1, 2))
            cut = (10 * total / before).clamp(0.01, 1).where(before.isfinite(), 1.0)
            going = ~(cut * total < tolerance) & loc[rows].isfinite().all(-1).all(-1)
            rows, rate, last = rows[going], rate[going], error[going]
            if not len(rows):
                break
        worst = last.nan_to_num(0.0).amax((0, 2)) if len(rows) else None
        failed = worst is not None and worst.max() > 0.1
        self.unsettled = int(self.blocks.index[worst.argmax(), 0]) if failed else None  # type: ignore[union-attr]
        return Locals(loc, factor)


@lru_cache
def _rule(size: int, is_quadratic: bool, is_mild: bool) -> tuple[Tensor, Tensor]:
    """Nodes and weights for a standard normal in `size` dimensions."""
    eye = torch.eye(size, dtype=torch.float64)
    if is_quadratic:
        return size**0.5 * torch.cat([eye, -eye]), eye.new_full((2 * size,), 0.5 / size)
    if size <= 3:
        return gauss_hermite(5 if size == 1 and not is_mild else 3, size)
    with seeded(0):
        nodes, weights = quadrature(2 * size + 24, eye[0])
    return nodes, weights / len(weights)
