"""A Gaussian on the globals and, at each value of them, a sparse one on the field."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from ... import budget
from ...errors import ModelError
from ...fields.structure import Structure
from ...gaussian.draws import SUMMARY_DRAWS, standard_normal
from ...gaussian.families import Gaussian
from ...gaussian.paths import divergence
from ...model.joint import Joint
from ...seeding import seeded
from ..nested.posterior import FINAL_DRIFT, Unsound
from ..nested.table import SPREAD
from ..posterior import LocalFit
from ..with_locals import WithLocals
from .conditional import FieldConditional, Laplace
from .marginal import FieldMarginal
from .search import field_of, is_faithful
from .skew import Skew
from .table import FieldTable
from .tilt import Tilt

# The error in nats that an unfinished solve may leave in the marginal density.
MAX_SOLVE_ERROR = 0.02
MOST_ROWS = 128
ROUGH_ITERATIONS = 6


@dataclass(frozen=True, eq=False)
class FieldPosterior(WithLocals):
    tilt: Tilt
    table: FieldTable | None = None
    conditional: FieldConditional | None = None
    """None where the data are not at hand, and only the table is left."""
    bias: float | None = None
    """About how many sds the tilt leaves the globals off, if that has been measured."""

    @property
    def solver(self) -> FieldConditional:
        assert self.conditional is not None, "`on` must be called first."
        return self.conditional

    @property
    def has_gaussian_globals(self) -> bool:
        return False  # They are tilted.

    @cached_property
    def skew(self) -> Skew:
        """As it is at the median of the globals."""
        if (table := self._final_table) is not None and table.skew is not None:
            return table.skew
        return Skew.at(self.solver, self.gaussian.loc)

    @property
    def _final_table(self) -> FieldTable | None:
        made_for = self.table.made_for if self.table else None
        is_final = made_for is not None and divergence(self.gaussian, made_for) < FINAL_DRIFT
        return self.table if is_final else None

    def solved(self, globals_: Tensor, *, is_rough: bool = False) -> Laplace:
        """Once there is a table, this is a fixed function of the globals.

        A last step changes the log determinant by its product with the shift. A rough solve is for
        draws, and need only come near the mode in each coordinate.
        """
        if self.table is None:
            return self.solver.at(globals_)
        shift, offset, *_ = self.skew
        start, gap = self.table.mean(globals_) - offset, MAX_SOLVE_ERROR * len(shift)
        if is_rough:
            return self.solver.at(globals_, start, gap, ROUGH_ITERATIONS)
        # In many dimensions, little of the step lies along the shift.
        precise = MAX_SOLVE_ERROR**2 * len(shift) ** 0.5 / shift.square().sum()
        return self.solver.at(globals_, start, min(gap, float(precise)))

    # Drawing

    def draw(self, z: Tensor) -> Tensor:
        return self.push_forward(z, self.gaussian)[0]

    def push_forward(self, z: Tensor, q: Gaussian) -> tuple[Tensor, Tensor]:
        """Standard normal rows to draws, with the log Jacobian of each. `q` may have a graph.

        The field has none. As it is near its best Gaussian, the ELBO has no mean slope by it.
        """
        globals_, noise = q.unwhiten(z[:, self.globals]), self.blocks.split(z)[1][..., 0].detach()
        field, log_det = torch.empty_like(noise), noise.new_empty(len(z))
        for rows, structure, found, shift in self._gaussians(globals_.detach()):
            vectors = (noise[rows] + shift).view(len(found.log_det), -1, noise.shape[1])
            offsets = structure.field.solve_transposed(found.factor, vectors)
            field[rows], log_det[rows] = found.loc + offsets.flatten(0, 1), found.log_det
        return self.blocks.join(globals_, field[..., None]), q.log_det - log_det

    def pull_back(self, x: Tensor, q: Gaussian) -> Tensor:
        """The inverse of `push_forward`, as R' d is R^-1 times the precision times d."""
        globals_, field = x[:, self.globals], self.blocks.split(x)[1][..., 0].detach()
        noise = torch.empty_like(field)
        for rows, structure, found, shift in self._gaussians(globals_.detach()):
            slopes = structure.times(found.entries, field[rows] - found.loc)
            vectors = slopes.view(len(found.log_det), -1, field.shape[1])
            noise[rows] = structure.field.solve(found.factor, vectors).flatten(0, 1) - shift
        return self.blocks.join(q.whiten(globals_), noise[..., None])

    def _gaussians(
        self, globals_: Tensor
    ) -> Iterator[tuple[Tensor, Structure, Laplace, Tensor | float]]:
        """Some rows, their Gaussians, which may share a precision, and a whitened shift."""
        if self.table is not None and not self._can_solve_draws:
            means = self.table.mean(globals_)
            for rows, entries, factor, log_det in self.table.by_precision(globals_):
                found = Laplace(means[rows], entries, factor, log_det, log_det.isfinite())
                yield rows, self.table.structure, found, 0.0
        elif self.conditional is None:
            raise ModelError("This nested guide was saved before it had been trained.")
        else:
            for rows in torch.arange(len(globals_)).split(self.solver.plan.chunk):
                found = self.solved(globals_[rows], is_rough=True)
                yield rows, self.solver.structure, found, self.skew.shift

    @property
    def _can_solve_draws(self) -> bool:
        solver = self.conditional
        return solver is not None and SUMMARY_DRAWS * solver.plan.work < budget.THOROUGH_WORK

    @torch.no_grad()
    def with_locals(self, points: Tensor) -> Tensor:
        if points.shape[-1] == self.blocks.dim:
            return points
        noise = torch.randn(len(points), *self.blocks.index.shape).to(points)
        return self.draw(self.blocks.join(self.gaussian.whiten(points), noise))

    def local_fit(self) -> LocalFit:
        skew, bias = self.skew, self.bias
        if bias is None:
            bias = self._bias_of_untested_tilt()
        return LocalFit(
            len(skew.shift),
            skew.variance,
            bias=bias,
            shift=skew.error,
            site=self.solver.joint.layout.site_of(skew.worst),
        )

    def _bias_of_untested_tilt(self) -> float:
        """A tilt that was stored, or never made, is compared with a new one."""
        if self.solver.is_quadratic:
            return 0.0
        tilt, bias = Tilt.around(self.solver, q := self.gaussian)
        return bias + float(q.pull(tilt.slopes - self.tilt.slopes).abs().max())

    # Fitting

    def on(self, joint: Joint) -> Self:
        known = self.conditional
        if known is not None and known.joint is joint:
            return self
        is_same = known is not None and known.joint.program.is_same_data(joint.program)
        if known is not None and is_same and is_faithful(known.found, joint, self.start):
            return replace(self, conditional=FieldConditional(joint, known.found, self.start))
        found = field_of(joint, self.start, self.blocks.sites(joint.layout))
        if found is None:
            raise Unsound(
                f"On these data, the sites {self.blocks.sites(joint.layout)} no longer form a "
                "sparse field. Make a new guide."
            )
        table = self.table and replace(self.table, made_for=None)
        solver = FieldConditional(joint, found, self.start)
        return replace(self, conditional=solver, table=table)

    def marginal(self, joint: Joint) -> FieldMarginal:
        return FieldMarginal(
            self.layout, self.solver.plan, dict(joint.params), self.solver, self.solved, self.tilt
        )

    def enriched(self, joint: Joint, tolerance: float) -> Self:
        """With the marginal density corrected, near the Gaussian, for the field's shape."""
        if self.solver.is_quadratic:
            return self
        tilt, bias = Tilt.around(self.solver, self.gaussian)
        return replace(self, tilt=tilt, bias=bias)

    def is_differentiable(self, joint: Joint) -> bool:
        """Check again what was assumed at the start, and that the field has a mode all around."""
        solver, q = self.solver, self.gaussian
        loc, _, factor, *_ = solver.at(q.loc[None])
        offset = solver.offsets(factor, 3 * torch.randn_like(loc))
        solver.examine(q.loc, torch.cat([loc + offset, loc - offset]))
        around = q.loc + 2 * torch.cat([0 * q.loc[None], q.factor.T, -q.factor.T])
        points = around[:1] if solver.is_quadratic else around
        are_modes = [solver.at(part).is_mode for part in points.split(solver.plan.chunk)]
        x = solver.join(q.loc, loc[0])
        if not (torch.cat(are_modes).all() and is_faithful(solver.found, joint, x)):
            raise solver.unsound()
        return True

    @torch.no_grad()
    def completed(self, joint: Joint) -> Self:
        fixed, q = self.on(joint), self.gaussian
        if fixed._final_table is not None:
            return fixed
        table = fixed._tabulated()
        start = fixed.solver.join(q.loc, table.mean(q.loc[None])[0])
        return replace(fixed, table=table, start=start)

    def _tabulated(self) -> FieldTable:
        """Solves at the centre and at draws of the globals, less any that have no density."""
        solver, q = self.solver, self.gaussian
        count = max(solver.plan.affordable(2 * budget.STAGE_WORK, MOST_ROWS), 4 * q.dim + 4)
        with seeded(0):
            z = SPREAD * standard_normal(count, q.loc).index_fill(0, torch.tensor(0), 0)
        rows, modes = [], []
        for globals_ in q.unwhiten(z).split(solver.plan.chunk):
            loc, _, factor, _, is_mode = solver.at(globals_)
            means = loc + solver.offsets(factor, self.skew.shift.expand_as(loc))
            rows.append(torch.cat([globals_, means], 1)[is_mode])
            modes.append(solver.join(globals_, loc)[is_mode])
        if sum(map(len, rows)) < q.dim + 2:
            self.marginal(solver.joint).explain(q.loc, "near the guide's mean")
        # The factors of all the precisions are held at once.
        room = max(budget.MEMORY // max(solver.field.work, solver.structure.num_entries * 8), 1)
        entries = solver.hessian(torch.cat(modes)[:room])
        return FieldTable(solver.structure, torch.cat(rows), entries, q, self.skew)
