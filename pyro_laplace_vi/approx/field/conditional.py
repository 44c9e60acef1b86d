"""The Laplace approximation of a field, given values of the globals."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ... import budget
from ...fields.field import Factor, take
from ...gaussian.families import LOG_2PI
from ...model.joint import Joint
from ...model.plan import Plan
from ...seeding import seeded
from ..nested.posterior import Unsound
from .search import SparseField, plausible_start

MAX_ITERATIONS = 40
# The squared length of a last Newton step, in sds. The log determinant is as accurate as its root.
PRECISE = 1e-4
# The most steps that are taken with one factorisation.
MAX_REUSES = 8


class Laplace(NamedTuple):
    """For each row of globals, the field's mode, its precision and the factor of that."""

    loc: Tensor
    entries: Tensor
    factor: Factor
    log_det: Tensor
    """That of the factor."""
    is_mode: Tensor
    """Where this is false, the rest is from the last of Newton's steps."""


class FieldConditional:
    """Solves for the field. It remembers its highest answer, only as a warm start."""

    def __init__(self, joint: Joint, found: SparseField, x: Tensor) -> None:
        self.joint, self.found = joint, found
        self.split, self.structure, self.hessian = found
        self.field, self.index = self.structure.field, self.split.index[:, 0]
        x = plausible_start(joint, self.split, x.detach())
        self.start, self._height = x[self.index], -math.inf
        self.is_quadratic = True
        """Whether the field is exactly Gaussian. Then one Newton step is enough."""
        with seeded(0):
            self.examine(
                x[self.split.globals], torch.stack([self.start, torch.randn_like(self.start)])
            )

    def examine(self, globals_: Tensor, pair: Tensor) -> None:
        """Test at two values of the field that it is still Gaussian. Only slopes show a kink."""
        points, (values, gradients) = self.join(globals_, pair), self.gradients(globals_, pair)
        # Summed into entries, a stiff prior's weights could swamp those that change.
        (weights,), entries = self.hessian.weights(points), self.hessian(points)
        level = gradients + self.structure.times(entries, pair)
        rounding = 1e-9 * (gradients.abs() + self.structure.times(entries.abs(), pair.abs()).abs())
        is_linear = (level.diff(dim=0).abs() <= rounding.sum(0)).all() and values.isfinite().all()
        self.is_quadratic &= bool(is_linear) and torch.equal(*weights)

    def has_heavy_tails(self, globals_: Tensor) -> bool:
        """Whether some term curves upward, as a Student-t does. That can give many modes."""
        sizes = self.start.new_tensor([1e-3, 1.0, 1e3])[:, None]
        with seeded(0):
            field = self.start + sizes * torch.randn_like(self.start)
        weights = self.hessian.weights(self.join(globals_, field))[0][:, self.hessian.is_square]
        return bool(
            (weights < -1e-6 * weights.abs().nan_to_num(0.0, 0.0).mean(1, keepdim=True)).any()
        )

    @property
    def plan(self) -> Plan:
        """That of one precise solve."""
        plan, steps = self.joint.plan, 1 if self.is_quadratic else 3
        work = self._factor_work + 3 * plan.work
        chunk = max(4 * budget.CHUNK // work, 1)
        return replace(plan, chunk=chunk, work=steps * work, overhead=4 * steps * plan.overhead)

    @property
    def _factor_work(self) -> int:
        return self.field.work + self.hessian.assembly.nnz // 4 + self.joint.plan.work

    def unsound(self) -> Unsound:
        names = self.split.sites(self.joint.layout)
        return Unsound(
            f"Near the posterior, the field of {names[:8]} has no smooth mode. Give it a proper "
            "prior with no kink, or use AutoFullCovariance."
        )

    def join(self, globals_: Tensor, field: Tensor) -> Tensor:
        return self.split.join(globals_, field[..., None])

    def gradients(self, globals_: Tensor, field: Tensor) -> tuple[Tensor, Tensor]:
        values, gradients, _ = self.joint.evaluate(self.join(globals_, field))
        return values, take(gradients, self.index)

    def offsets(self, factor: Factor, z: Tensor) -> Tensor:
        """One standard normal vector for each factor, as a distance from the mode."""
        return self.field.solve_transposed(factor, z[:, None])[:, 0]

    def whitened(self, factor: Factor, gradients: Tensor) -> Tensor:
        return self.field.solve(factor, gradients[:, None])[:, 0]

    def log_marginal(self, globals_: Tensor, found: Laplace) -> Tensor:
        """Laplace's approximation to the log density of the globals."""
        values = self.joint.log_joint(self.join(globals_, found.loc)) - found.log_det
        values = values.where(found.is_mode, torch.nan).nan_to_num(
            -torch.inf, -torch.inf, -torch.inf
        )
        if values.max() > self._height:
            self.start, self._height = found.loc[values.argmax()], float(values.max())
        return values + len(self.index) * LOG_2PI / 2

    @torch.no_grad()
    def at(
        self,
        globals_: Tensor,
        start: Tensor | None = None,
        gap: float = PRECISE,
        iterations: int = MAX_ITERATIONS,
    ) -> Laplace:
        """By Newton's method. Each row's answer depends on that row and its start alone.

        :param gap: It ends with a step whose squared length, in sds, is under this.
        """
        x = (self.start.expand(len(globals_), -1) if start is None else start).clone()
        rows, found = torch.arange(len(x)), None
        values, gradients = self.gradients(globals_, x)
        lengths = torch.ones_like(values)
        for _ in range(iterations):
            here = globals_[rows]
            entries = self.hessian(self.join(here, x))
            factor, log_det = self.structure.factorise(entries)
            whitened = self.whitened(factor, gradients)
            step = self.offsets(factor, whitened)
            is_near = (whitened.square().sum(1) < gap) | self.is_quadratic
            latest = Laplace(x + step * is_near[:, None], entries, factor, log_det, is_near)
            found = latest if found is None else _overwritten(found, rows, latest)
            going = ~is_near & (log_det + values).isfinite() & (lengths > 1e-9)
            if not going.any():
                break
            factor = factor if going.all() else [part[going.numpy()] for part in factor]
            rows, state = rows[going], (part[going] for part in (x, values, gradients, lengths))
            x, values, gradients, lengths = self._climb(
                here[going], factor, step[going], gap, *state
            )
        assert found is not None
        return found

    def _climb(
        self, globals_: Tensor, factor: Factor, step: Tensor, gap: float, *state: Tensor
    ) -> tuple[Tensor, ...]:
        """Steps that reuse a factor, until they have cost as much as a new one would.

        A step that goes down is not taken, and the next is shorter.
        """
        x, values, gradients, lengths = state
        reuses = min(self._factor_work // (3 * self.joint.plan.work), MAX_REUSES)
        for left in range(reuses, -1, -1):
            trial = x + lengths[:, None] * step
            new_values, new_gradients = self.gradients(globals_, trial)
            rises = new_values >= values - 1e-12 * values.abs()
            x, gradients = (
                trial.where(rises[:, None], x),
                new_gradients.where(rises[:, None], gradients),
            )
            values = new_values.where(rises, values)
            lengths = torch.where(rises, (2 * lengths).clamp(max=1), lengths / 4)
            if (
                not left
                or (whitened := self.whitened(factor, gradients)).square().sum(1).max() < gap
            ):
                break
            step = self.offsets(factor, whitened)
        return x, values, gradients, lengths


def _overwritten(old: Laplace, rows: Tensor, new: Laplace) -> Laplace:
    for whole, part in zip(*([*found[:2], *found.factor, *found[3:]] for found in (old, new))):
        whole[rows.numpy()] = part
    return old
