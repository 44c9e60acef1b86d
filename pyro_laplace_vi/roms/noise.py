"""A model whose simulator outputs are a ROM's plus Gaussian noise, which is integrated out.

The noise is that of a random solver, or the error of a rough ROM. Around the likeliest noise, the
log joint is taken as quadratic in it. That is exact for a Gaussian likelihood.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from itertools import islice
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ..gaussian.families import map_spectrum
from ..model.joint import Joint

# Each direction of the noise costs four or more evaluations of the model at every point.
MAX_DIRECTIONS = 64
# A direction that changes the log joint by less than this many nats is left out.
NEGLIGIBLE = 1e-3
# Newton's steps end once the integral is within so many nats. Each is tried at these lengths.
MAX_STEPS, SETTLED, SHARES = 8, 0.05, (1.0, 0.5, 0.2, 0.05)


class Noise(NamedTuple):
    """That of one call's outputs, or of their logs."""

    is_logged: bool
    floor: float
    """No output may fall below it. A count or a rate that turned negative would have no density."""
    root: Tensor
    """A column for each direction of the noise that outputs share."""
    rest: Tensor
    """The sd of what each output has besides."""
    scales: Callable[[Tensor], Tensor] | None = None
    """From rows of the call's inputs to what each output's noise is multiplied by there."""

    @classmethod
    def of(cls, residuals: Tensor, is_logged: bool, floor: float, room: int) -> Self:
        """From rows of residuals, with at most `room` columns."""
        (count, size), sd = residuals.shape, residuals.square().mean(0).sqrt()
        z = (residuals / sd).nan_to_num(0.0, 0.0, 0.0)
        if size <= room:
            # Schaefer and Strimmer's shrinkage removes the correlations that chance would give.
            correlation, eye = z.T @ z / count, torch.eye(size).to(z)
            variances = (z.square().T @ z.square() / count - correlation.square()) / count
            share = (variances * (1 - eye)).sum() / (correlation.square() * (1 - eye)).sum()
            shrunk = correlation.lerp(eye, share.nan_to_num(1.0).clamp(0, 1))
            root = map_spectrum(shrunk, lambda values: values.clamp(min=0).sqrt())
            return cls(is_logged, floor, sd[:, None] * root, 0 * sd)
        _, sizes, directions = torch.linalg.svd(z / count**0.5, full_matrices=False)
        # Independent noise gives no singular value past the edge of the Marchenko-Pastur law.
        shared = min(int((sizes > 1 + (size / count) ** 0.5).sum()), room)
        root = directions[:shared].T * sizes[:shared]
        rest = (1 - root.square().sum(1)).clamp(min=0).sqrt()
        return cls(is_logged, floor, sd[:, None] * root, sd * rest)


def slopes_of_log_sds(residuals: Tensor, points: Tensor) -> Tensor:
    """How each output's noise grows along each coordinate of centred points.

    The slopes are shrunk by the share of their squares that chance would give.
    """
    excess = (residuals.square() / residuals.square().mean(0) - 1).nan_to_num(0.0) / 2
    inverse = torch.linalg.pinv(points.T @ points)
    slopes = inverse @ points.T @ excess
    chance = inverse.trace() * excess.square().mean(0).sum()
    return slopes * (1 - chance / slopes.square().sum()).nan_to_num(0.0, 0.0, 0.0).clamp(min=0)


@dataclass(frozen=True, eq=False, kw_only=True)
class NoisyJoint(Joint):
    """The tensors have an entry or a row for each output of all the calls."""

    is_logged: Tensor
    floors: Tensor
    root: Tensor
    """Its columns are such that the log joint has no mixed second derivatives at the centre."""
    rest: Tensor
    noises: Sequence[Noise]
    is_whole: bool = True
    """Whether it has all the noise, and not only that which outputs share."""
    steps: int = 2
    """How many of Newton's steps find the likeliest noise."""
    influence: float = 0.0
    """The most that the noise's variance is beside the data's, in any of those columns."""

    @classmethod
    @torch.no_grad()
    def around(cls, joint: Joint, noises: Sequence[Noise], centre: Tensor) -> Self:
        is_logged = torch.cat([torch.full_like(n.rest, n.is_logged).bool() for n in noises])
        floors = torch.cat([torch.full_like(n.rest, n.floor) for n in noises])
        root = torch.block_diag(*(noise.root for noise in noises))
        rest = torch.cat([noise.rest for noise in noises])
        parts = {part.name: getattr(joint, part.name) for part in fields(joint)}
        noisy = cls(
            **parts, is_logged=is_logged, floors=floors, root=root, rest=rest, noises=noises
        )
        row, own = noisy._with_scales(centre[None]), 0 * rest
        if rest.any():
            with suppress(RuntimeError):
                own = noisy._without_rest(row, own[None])[1][0] - 1
            if not own.any():  # Autograd cannot follow the outputs.
                noisy = replace(noisy, rest=own, is_whole=False)
        slopes, curvature = noisy._quadratic(row)
        sizes, directions = torch.linalg.eigh(curvature)
        kept = sizes.abs() + (slopes @ directions).square() > NEGLIGIBLE
        influence = float(torch.cat([sizes, own]).max())
        noisy = replace(noisy, root=root @ directions[:, kept], influence=influence)
        # On a Gaussian likelihood the first step finds the peak, and the second shows that.
        heights = torch.cat([step[0] for step in islice(noisy._newton(row), MAX_STEPS)])
        steps = max(int(((heights - heights[-1]).abs() > SETTLED).sum()) + 1, 2)
        copies, plan = steps * (2 * int(kept.sum()) + 1 + len(SHARES)), joint.plan
        plan = replace(plan, work=copies * plan.work, chunk=max(4 * plan.chunk // copies, 1))
        return replace(noisy, plan=plan, steps=steps)

    def traced(self, x: Tensor) -> Tensor:
        rows = self._with_scales(x)
        with torch.no_grad():
            *_, (_, noise, precision) = islice(self._newton(rows), self.steps - 1)
        return self._laplace(rows, noise, precision)[0]

    def _newton(self, rows: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """What `_laplace` gives after each step from no noise."""
        noise = rows.new_zeros(len(rows), self.root.shape[1])
        found: tuple[Tensor, ...] = noise, noise, torch.ones_like(noise)
        while True:
            yield (found := self._laplace(rows, *found[1:]))

    def _with_scales(self, x: Tensor) -> Tensor:
        """Each row with its outputs and their log weight, and then the scales of their noise."""
        rows = self.solved(x)
        scales = [
            noise.scales(inputs) if noise.scales else rows.new_ones(len(rows), len(noise.rest))
            for noise, inputs in zip(self.noises, self._inputs(len(self.noises) - 1, rows))
        ]
        return torch.cat([rows, *scales], 1)

    def _laplace(self, rows: Tensor, noise: Tensor, precision: Tensor) -> tuple[Tensor, ...]:
        """The log integral by differences around `noise`, and the peak and precision found."""
        lengths = precision.rsqrt()
        eye = torch.eye(noise.shape[1]).to(noise)
        steps = torch.cat([eye.new_zeros(1, len(eye)), eye, -eye]) * lengths[:, None]
        values = self._at(rows, noise[:, None] + steps)
        centre, ahead, behind = values.tensor_split([1, 1 + noise.shape[1]], 1)
        is_known = (ahead + behind + centre).isfinite()
        ahead, behind = ((side - centre).where(is_known, 0.0) for side in (ahead, behind))
        slope = (ahead - behind) / (2 * lengths) - noise
        precision = 1 - ((ahead + behind) * precision).clamp(max=0)
        # The directions may interact, or the likelihood steepen, so shorter steps are tried too.
        trials = noise[:, None] + noise.new_tensor(SHARES)[:, None] * (slope / precision)[:, None]
        heights = self._at(rows, trials).nan_to_num(-torch.inf, -torch.inf, -torch.inf)
        trials, heights = torch.cat([trials, noise[:, None]], 1), torch.cat([heights, centre], 1)
        peak, best = (heights - trials.square().sum(2) / 2).max(1)
        return peak - precision.log().sum(1) / 2, trials[torch.arange(len(rows)), best], precision

    def _quadratic(self, row: Tensor) -> tuple[Tensor, Tensor]:
        """The slopes by the noise at one row, and minus the second derivatives."""
        eye = torch.eye(self.root.shape[1]).to(row) / 4
        first, second = torch.tril_indices(len(eye), len(eye), -1)
        steps = torch.cat([eye.new_zeros(1, len(eye)), eye, -eye, eye[first] + eye[second]])
        values = torch.cat([self._at(row, part[None])[0] for part in steps.split(self.plan.chunk)])
        ahead, behind, pairs = (values[1:] - values[0]).split([len(eye), len(eye), len(first)])
        curvature = -(ahead + behind).diag()
        curvature[first, second] = curvature[second, first] = ahead[first] + ahead[second] - pairs
        return (2 * (ahead - behind)).nan_to_num(0, 0, 0), 16 * curvature.nan_to_num(0, 0, 0)

    def _at(self, rows: Tensor, noise: Tensor) -> Tensor:
        """The log joint at each row under each of its noises, which are (row, noise, direction)."""
        changes = (noise @ self.root.T).flatten(0, 1)
        rows = rows.repeat_interleave(noise.shape[1], 0)
        values = (
            self._without_rest(rows, changes)[0]
            if self.rest.any()
            else self._changed(rows, changes)
        )
        return values.view(noise.shape[:2])

    def _without_rest(self, rows: Tensor, changes: Tensor) -> tuple[Tensor, Tensor]:
        """The log joint with each output's own noise integrated out, and the precision of that.

        Each output is taken to enter the likelihood by itself, so that one product with the Hessian
        gives its diagonal.
        """
        keeps_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            own = torch.zeros_like(changes, requires_grad=True)
            values = self._changed(rows, changes + own * self.rest) + 0 * own.square().sum(1)
            (slopes,) = torch.autograd.grad(values.sum(), own, create_graph=True)
            (bends,) = torch.autograd.grad(slopes.sum(), own, None, True, keeps_graph)
        precision = 1 - bends.clamp(max=0)
        step = slopes / precision
        peak = self._changed(rows, changes + step * self.rest) - step.square().sum(1) / 2
        return peak.where(peak > values, values) - precision.log().sum(1) / 2, precision

    def _changed(self, rows: Tensor, changes: Tensor) -> Tensor:
        size = len(self.rest)
        x, outputs, log_weight, scales = rows.split([self.layout.dim, size, 1, size], 1)
        changes = changes * scales
        scaled = outputs * changes.where(self.is_logged, 0.0).exp()
        outputs = (scaled + changes.where(~self.is_logged, 0.0)).maximum(self.floors)
        return super().traced(torch.cat([x, outputs, log_weight], 1))
