"""A Gaussian on the globals and, at each value of them, one on each block of locals."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self, cast

import torch
from torch import Tensor

from ... import budget
from ...errors import ModelError
from ...gaussian.arrowhead import log_det, times
from ...gaussian.draws import antithetic, standard_normal
from ...gaussian.families import LOG_2PI, DiagonalGaussian, Gaussian
from ...gaussian.flow import Flow
from ...model.batching import NUMERICAL_ERRORS
from ...model.density import Params
from ...model.hessians import is_twice_differentiable
from ...model.joint import Joint
from ...seeding import seeded
from ...tolerance import OPTIMISER_SHARE
from ..family import Family
from ..posterior import LocalFit
from ..with_locals import WithLocals
from .attribution import Candidates
from .blocks import Locals, are_independent
from .conditional import Conditional, Recipe
from .marginal import PSI_PARAM, Marginal
from .table import MAX_TABLE_ERROR, SPREAD, Table, as_rows, no_rows

# A finished table serves until the globals have moved this many nats.
FINAL_DRIFT = 0.01


class Unsound(ModelError):
    """What made the latents look nested at the start does not hold near the posterior."""


@dataclass(frozen=True, eq=False)
class NestedPosterior(WithLocals):
    recipe: Recipe
    flow: Flow
    """The identity, except in files of formats 1 and 2."""
    log_psi: Tensor
    is_exact: bool = False
    """Whether the globals are fitted to their marginal density, and not to a bound on it."""
    table: Table | None = None
    conditional: Conditional | None = None
    """None where the data are not at hand, and only the table is left."""

    @property
    def solver(self) -> Conditional:
        assert self.conditional is not None, "`on` must be called first."
        return self.conditional

    @property
    def has_gaussian_globals(self) -> bool:
        return not self.flow.weights.any()

    def locals_at(self, globals_: Tensor) -> Locals:
        """From the table, unless it is rough and the data are at hand for exact solves."""
        table = self.table
        if table is not None and (self.conditional is None or self._is_accurate(table)):
            return table(globals_)
        if self.conditional is None:
            raise ModelError("This nested guide was saved before it had been trained.")
        chunks = globals_.detach().split(self.solver.joint.plan.chunk)
        parts = (self.solver.at(chunk, self.log_psi.exp()) for chunk in chunks)
        return Locals(*map(torch.cat, zip(*parts)))

    def solved_locals(self, globals_: Tensor) -> Locals:
        """Exact locals. The ELBO has no mean slope by them, so the table's only cancel noise."""
        guess = cast(Table, self.table)(globals_)
        exact = self.solver.at(globals_.detach(), self.log_psi.exp(), rough=True)
        return Locals(*(part + (true - part).detach() for part, true in zip(guess, exact)))

    def _is_final(self, table: Table | None) -> bool:
        return bool(table and table.error is not None and table.drift(self.gaussian) < FINAL_DRIFT)

    def _is_accurate(self, table: Table) -> bool:
        return self._is_final(table) and cast(float, table.error) <= 1.5 * MAX_TABLE_ERROR

    @torch.no_grad()
    def draw(self, z: Tensor) -> Tensor:
        return self.push_forward(z, self.gaussian, self.locals_at)[0]

    def push_forward(
        self, z: Tensor, q: Gaussian, locals_at: Callable[[Tensor], Locals]
    ) -> tuple[Tensor, Tensor]:
        """Standard normal rows to draws, with the log Jacobian of each. `q` may have a graph."""
        head, noise = self.blocks.split(z)
        globals_, log_flow = self.flow(q.unwhiten(head))
        found, noisy = locals_at(globals_), self.recipe.noisy
        # The noise that nuisance sites do not use must not count in the density either.
        unused = ((noise.square() + LOG_2PI) * ~noisy).sum((-2, -1)) / 2
        x = self.blocks.join(globals_, found.loc + times(found.factor, noise * noisy))
        return x, q.log_det + log_flow + log_det(found.factor) - unused

    def pull_back(self, x: Tensor, q: Gaussian, locals_at: Callable[[Tensor], Locals]) -> Tensor:
        """The inverse of `push_forward`."""
        globals_, locals_ = self.blocks.split(x)
        found = locals_at(globals_)
        offsets = (locals_ - found.loc)[..., None]
        noise = torch.linalg.solve_triangular(found.factor, offsets, upper=False)[..., 0]
        return self.blocks.join(q.whiten(self.flow.inverse(globals_)), noise)

    def globals_at(self, z: Tensor) -> Tensor:
        return self.flow(self.gaussian.unwhiten(z))[0]

    @property
    def has_true_marginal(self) -> bool:
        return self.is_exact or self.solver.is_exact

    @torch.no_grad()
    def with_locals(self, points: Tensor) -> Tensor:
        if points.shape[-1] == self.blocks.dim:
            return points
        noise = torch.randn(len(points), *self.blocks.index.shape).to(points)
        noise = noise if self._skewed_noise is None else self._skewed_noise.draw(len(points))
        # The table covers only the Gaussian's own range, so the locals are solved if that is cheap.
        work = len(points) * Marginal.plan_for(self.solver.joint, self.solver, None).work
        source = replace(self, table=None) if work < budget.THOROUGH_WORK else self
        return source.draw(self.blocks.join(self.gaussian.whiten(points), noise))

    @cached_property
    def _skewed_noise(self) -> Candidates | None:
        """The shape that the locals have at the median of the globals."""
        if (attribution := self.solver.attribution) is None:
            return None
        median, _ = self.flow(self.gaussian.loc[None])
        with seeded(0):
            return attribution.candidates(median, self.locals_at(median))

    @torch.no_grad()
    def local_fit(self) -> LocalFit:
        joint, attribution = self.solver.joint, self.solver.attribution
        other = self.solver.other_mode(self.gaussian.loc)
        found = LocalFit(len(self.blocks.index), can_resample=attribution is not None)
        if other is not None:
            return found._replace(other_mode=joint.layout.site_of(other))
        if self.solver.is_exact or not self.recipe.noisy.all():
            return found
        count = max(joint.plan.affordable(budget.STAGE_WORK // 2, 1024), 32)
        z = standard_normal(count, self.start, sobol=False).index_fill(1, self.globals, 0)
        ratios = joint.log_joint(x := self.draw(z)) + z.square().sum(-1) / 2
        variance = float(ratios.var().nan_to_num(torch.inf))
        # To second order, the locals' ELBO is short of their marginal by half of that variance.
        gap = 0.0 if self.is_exact else variance / 2
        found = found._replace(variance=variance, gap=gap, bias=gap / found.num_groups**0.5)
        if attribution is None:
            return found
        median = x[:1, self.globals]
        shift, coordinate = attribution.largest_shift(median, self.locals_at(median))
        return found._replace(shift=shift, site=joint.layout.site_of(coordinate))

    def on(self, joint: Joint) -> Self:
        known = self.conditional
        if known is not None and known.joint.program.is_same_data(joint.program):
            return self if known.joint is joint else replace(self, conditional=known.on(joint))
        conditional = Conditional(joint, self.blocks, self.recipe, self.start)
        table = self.table and replace(self.table, made_for=None)
        return replace(self, conditional=conditional, table=table)

    def marginal(self, joint: Joint, table: Callable[[Tensor], Locals] | None = None) -> Marginal:
        """With a `table` of the locals, `joint` may be on minibatches."""
        flow, log_psi, params = self.flow, self.log_psi, dict(joint.params)
        if not self.recipe.refine and table is None:
            params[PSI_PARAM] = log_psi = log_psi.clone().requires_grad_()
        exact = self.solver.attribution if self.is_exact and not joint.plan.subsampled else None
        plan = Marginal.plan_for(joint, self.solver, exact)
        return Marginal(self.layout, plan, params, joint, self.solver, flow, log_psi, table, exact)

    def moved_to(self, gaussian: Gaussian, joint: Joint) -> Self:
        flow = self.flow._replace(weights=torch.zeros_like(self.flow.weights))
        plain = replace(self, flow=flow, is_exact=False, table=None)
        return replace(plain, family=self.family.nearest(gaussian, plain.marginal(joint)))

    def after_step(self, family: Family, params: Params) -> Self:
        return replace(self, family=family, log_psi=params.get(PSI_PARAM, self.log_psi))

    def is_differentiable(self, joint: Joint) -> bool:
        """Check again what was assumed at the start. Values alone cannot fit this family."""
        solver, q = self.solver, self.gaussian
        solver.examine(q.loc)
        with torch.no_grad():
            found = solver.at(q.loc[None], self.log_psi.exp())
        x = self.blocks.join(q.loc, found.loc[0])
        sds = self.blocks.join(q.factor.diagonal(), found.factor[0].diagonal(dim1=-2, dim2=-1))
        if (
            solver.unsettled is None
            and (x + sds).isfinite().all()
            and are_independent(joint, x, self.blocks)
            and is_twice_differentiable(joint, DiagonalGaussian(x, sds / 2))
        ):
            return True
        raise Unsound(
            f"Near the posterior, the locals {self.blocks.sites(joint.layout)} are not "
            "independent, not twice differentiable, or not held in place by a proper prior. Give "
            "them one, or use AutoFullCovariance."
        )

    def enriched(self, joint: Joint, tolerance: float) -> Self | None:
        """Turn on exact integration of the blocks, if that would matter."""
        matters = self._bias_of(self.marginal(joint)) > (1 - OPTIMISER_SHARE) * tolerance
        return replace(self, is_exact=True) if matters else None

    def _bias_of(self, bound: Marginal) -> float:
        """How many sds a global would move, if the blocks were integrated exactly."""
        if self.solver.attribution is None:
            return 0.0
        q, exact = self.gaussian, replace(self, is_exact=True).marginal(bound.joint)
        x = q.unwhiten(antithetic(max(bound.plan.affordable(budget.STAGE_WORK // 4, 8), 2), q.loc))
        gap = (exact.evaluate(x).gradients - bound.evaluate(x).gradients).mean(0)
        return float(((q.unwhiten(q.pull(gap)) - q.loc) / q.sd).abs().max())

    def completed(self, joint: Joint) -> Self:
        fixed = self.on(joint)
        # The check visits far places, whose locals would be a bad start for later draws.
        fixed = replace(fixed, conditional=fixed.solver.on(joint, follows=False))
        fixed = replace(fixed, family=self.family.completed(fixed.marginal(joint)))
        return fixed if fixed._is_final(fixed.table) else fixed.tabulated(is_final=True)

    @torch.no_grad()
    def tabulated(self, *, is_final: bool) -> Self:
        """With a new table. A final one is tested, and grown until it is accurate."""
        q, joint = self.gaussian, self.solver.joint
        solve = partial(self.solve_rows, q.scaled(SPREAD), rough=not is_final)
        with seeded(0):
            rows = solve(max(2 * q.dim + 8, joint.plan.affordable(joint.plan.overhead, 64)))
            if len(rows) < q.dim + 2:
                self.marginal(joint).explain(q.loc, "near the guide's mean")
            table = Table(rows, self.blocks.index.shape, q)
            start = self.blocks.join(q.loc, table(q.loc[None]).loc[0])
            return replace(self, table=table.checked(solve) if is_final else table, start=start)

    @torch.no_grad()
    def solve_rows(self, q: Gaussian, count: int, *, rough: bool) -> Tensor:
        """Rows of a table at draws of the globals, less any at which the model has no density."""
        rows = [no_rows(q.dim, self.blocks.index.shape, q.loc)]
        draws, _ = self.flow(q.unwhiten(antithetic(count, q.loc)))
        for chunk in draws.split(self.solver.joint.plan.chunk):
            with suppress(*NUMERICAL_ERRORS):
                rows.append(as_rows(chunk, self.solver.at(chunk, self.log_psi.exp(), rough=rough)))
        table = torch.cat(rows)
        return table[table.isfinite().all(1)]
