"""The stand-in for one simulator call."""

from collections.abc import Callable
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import budget
from ..gaussian.differences import SMALL_STEP, differences
from ..simulators.execution import as_plain_code
from ..simulators.signature import Signature, flatten_outputs
from ..simulators.simulator import Simulator
from ..simulators.worker import copy_of
from .failures import failing_region, log_success
from .gp import NEAR_RUNS, Regression, Slopes, regress
from .noise import Noise, slopes_of_log_sds
from .space import InputSpace

FOLDS = 3
MAX_TRAINING_RUNS = 200
RUNS_PER_DIMENSION = 32
# The most values and derivatives that one Gaussian process is fitted to.
MAX_EQUATIONS = 1024
MAX_NOISY_RUNS = 1536
# In sds. Runs that are nearer than this count as one, wherever clusters would mislead.
SPACING = 0.1
# Runs that are drawn this much wider than a Gaussian still count as being near it.
WIDENING = 1.5
# In sds. Further from its runs a ROM may match the data by chance, and lead samplers astray.
TRUSTED_GAP = 8.0
# A noisy solver with more outputs is run further out, but not so far that no ROM could follow it.
FEW_OUTPUTS, MAX_SPREAD = 12, 4.0


class Focus(Enum):
    """Which runs a ROM learns from, and is tuned to predict."""

    CENTRE = auto()
    """The nearest runs, and above all the nearest two dozen."""
    REGION = auto()
    """More runs, and above all those among the draws. Far from all runs, it gives no density."""
    WAVE = auto()
    """Those among the draws alone, as the far ones would add to the scatter."""
    NOISE = auto()
    """The same, and never on a log scale, where a noisy output would have another mean."""
    WHOLE = auto()
    """All alike, once they are thinned. The cluster at a mode then does not choose the fit."""


class _Trained(NamedTuple):
    space: InputSpace
    points: Tensor
    """Those of all the runs, in the space."""
    regression: Regression
    is_near: Tensor
    """Which of the regression's runs lie among the draws."""
    equations: int
    """How many values and slopes those give."""
    smallest: float


class Rom:
    """A simulator's runs so far, and a model of them near the guide.

    A user's ROM is never taken at its word: a Gaussian process learns its discrepancy.
    """

    def __init__(self, simulator: Simulator, signature: Signature) -> None:
        self.simulator, self.signature = simulator, signature
        self.batches: list[Any] = []
        self.error = torch.inf
        self.steepness = 1.0
        """Multiplies the logit of success, which moves no edge of a failing region."""
        self.has_wall = False
        """Whether the runs show a failing region near by."""
        self._predict: Callable[[Tensor], tuple[Tensor, Tensor]] | None = None
        self._trained: _Trained | None = None

    @property
    def is_trained(self) -> bool:
        return self._predict is not None

    @property
    def runs_near(self) -> int:
        return MAX_EQUATIONS if self._trained is None else self._trained.equations

    def __call__(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs at each row, and the log of the chance that a run there succeeds."""
        assert self._predict is not None
        return self._predict(inputs)

    def train(self, cloud: Tensor, focus: Focus) -> None:
        """Fit the runs nearest to `cloud`, the inputs at draws from the guide."""
        cloud = cloud[cloud.isfinite().all(-1)]
        if not self.batches or len(cloud) < 2 or not (succeeded := self._succeeded).any():
            return
        inputs, rows = self._inputs, [row for batch in self.batches for row in batch.outputs]
        points = (space := InputSpace.around(cloud, inputs))(inputs)
        chosen, is_near = _chosen(points, succeeded, self._reach(space(cloud), focus), focus)
        outputs = torch.stack([rows[i] for i in chosen.tolist()])
        if not points.shape[1]:  # The call does not depend on the latents.
            self.error, self._predict = 0.0, partial(_constant, outputs[0])
            return
        slopes, cheap, guesses = self._slopes(chosen, space, outputs.shape[1]), None, None
        if slopes is None:
            cheap = self._cheap_model(inputs[chosen], outputs, space)
            guesses = self._honest_guesses(inputs[chosen], outputs, space)
            guesses = guesses if guesses is not None and guesses.isfinite().all() else None
        near = {Focus.CENTRE: 0, Focus.WHOLE: len(chosen)}.get(focus, int(is_near.sum()))
        near, may_log = max(near, NEAR_RUNS), focus is not Focus.NOISE
        regression = regress(points[chosen], outputs, guesses, near, slopes, may_log=may_log)
        wall, self.steepness = failing_region(points, succeeded), 1.0

        def predict(rows: Tensor) -> tuple[Tensor, Tensor]:
            at = space(rows)
            values = regression(at, cheap(rows) if cheap and regression.slope else None)
            log_weight = (
                at.new_zeros(len(at)) if wall is None else log_success(at, self.steepness * wall)
            )
            if focus is Focus.REGION:
                log_weight = log_weight - _beyond_trust(at, points[chosen]).square() / 2
            return values, log_weight

        self.error, self._predict, self.has_wall = regression.error, predict, wall is not None
        equations = int(
            is_near.sum() + (is_near[slopes.rows].sum() * points.shape[1] if slopes else 0)
        )
        self._trained = _Trained(
            space, points, regression, is_near, equations, float(outputs.min())
        )

    def count_near(self, cloud: Tensor, focus: Focus) -> int:
        """How many successful runs lie among the draws."""
        cloud = cloud[cloud.isfinite().all(-1)]
        if not self.batches or len(cloud) < 2 or not (succeeded := self._succeeded).any():
            return 0
        space = InputSpace.around(cloud, self._inputs)
        return int(
            _chosen(space(self._inputs), succeeded, self._reach(space(cloud), focus), focus)[
                1
            ].sum()
        )

    def squared_gaps(self, inputs: Tensor) -> Tensor:
        """From each row to the nearest run, in sds."""
        if self._trained is None:
            return inputs.new_zeros(len(inputs))
        return torch.cdist(self._trained.space(inputs), self._trained.points).amin(1).square()

    def is_trusted_at(self, inputs: Tensor) -> bool:
        """Whether all the rows lie near enough to runs for the ROM to give them their density."""
        if (own := self._trained) is None:
            return True
        return not _beyond_trust(own.space(inputs), own.regression.points).any()

    def noise(self, room: int) -> Noise:
        """How the runs among the draws scatter about the ROMs that are made without them."""
        if self._trained is None:
            return Noise.of(0 * self.batches[0].outputs[:1].nan_to_num(), False, -torch.inf, 0)
        space, _, regression, is_near, _, smallest = self._trained
        floor = smallest / 1000 if smallest >= 0 else -torch.inf
        rows = slice(max(int(is_near.sum()), NEAR_RUNS // 2))  # The nearest come first.
        residuals, points = regression.residuals()[rows], regression.points[rows]
        slopes = slopes_of_log_sds(residuals, points - (centre := points.mean(0)))

        def scales(at: Tensor) -> Tensor:
            return ((at - centre) @ slopes).tanh().exp()

        noise = Noise.of(residuals / scales(points), regression.logged, floor, room)
        return noise._replace(scales=lambda inputs: scales(space(inputs)))

    def scatter(self) -> Tensor:
        """The sd of that noise in each output, in the output's own units."""
        return self.noise(0).rest

    @property
    def noisy_spread(self) -> float:
        """How much wider than the posterior the runs of a noisy solver should lie.

        Each output's slope has an error of its own. Those add up, unless runs lie further apart.
        """
        size = self.batches[0].outputs.shape[1]
        return WIDENING * min(max(size / FEW_OUTPUTS, 1.0) ** 0.5, MAX_SPREAD)

    def _reach(self, cloud: Tensor, focus: Focus) -> float:
        """The distance up to which a run counts as lying among the draws."""
        spread = self.noisy_spread if focus is Focus.NOISE else 1.0
        return WIDENING * spread * float(cloud.norm(dim=1).quantile(0.95))

    @property
    def _inputs(self) -> Tensor:
        return torch.cat([batch.inputs for batch in self.batches])

    @property
    def _succeeded(self) -> Tensor:
        return torch.cat([~batch.outputs[:, 0].isnan() for batch in self.batches])

    def _slopes(self, chosen: Tensor, space: InputSpace, size: int) -> Slopes | None:
        """The derivatives along the space's axes, at the nearest runs that have them."""
        matrices = [
            matrix
            for inputs, _, jacobians in self.batches
            for matrix in ([None] * len(inputs) if jacobians is None else jacobians)
        ]
        own = [matrices[index] for index in chosen.tolist()]
        rows = [i for i, matrix in enumerate(own) if matrix is not None and matrix.isfinite().all()]
        dim = len(space.directions)
        rows = rows[: max(min(MAX_EQUATIONS // dim, budget.MEMORY // (dim * size)), 1)]
        if not rows:
            return None
        steps = space.steps(self._inputs[chosen[rows]])
        return Slopes(chosen.new_tensor(rows), steps @ torch.stack([own[i] for i in rows]).mT)

    def _honest_guesses(self, inputs: Tensor, outputs: Tensor, space: InputSpace) -> Tensor | None:
        """The user's ROM at the runs. One built from runs predicts each without having seen it."""
        folds = torch.arange(len(inputs)) % (FOLDS if hasattr(self.simulator.rom, "build") else 1)
        guesses = torch.empty_like(outputs)
        for fold in folds.unique():
            rest = folds != fold if folds.any() else folds == fold
            if (cheap := self._cheap_model(inputs[rest], outputs[rest], space)) is None:
                return None
            guesses[folds == fold] = cheap(inputs[folds == fold])
        return guesses

    def _cheap_model(
        self, inputs: Tensor, outputs: Tensor, space: InputSpace
    ) -> Callable[[Tensor], Tensor] | None:
        rom = self.simulator.rom
        if rom is None:
            return None
        if hasattr(rom, "build"):
            with as_plain_code(0):
                model = rom.build(inputs.cpu().numpy().copy(), outputs.cpu().numpy().copy())
        else:
            model = partial(self._call_like_the_solver, rom, outputs.shape[1])

        def on_tensors(rows: Tensor) -> Tensor:
            with as_plain_code(0):
                values = torch.as_tensor(copy_of(model(rows.cpu().numpy().copy()))[2][0]).to(rows)
            if values.numel() != len(rows) * outputs.shape[1]:
                raise TypeError(
                    f"Simulator {self.simulator.name!r} gives {outputs.shape[1]} values for each "
                    f"sample, but its ROM gives {values.numel() // len(rows)}."
                )
            return values.reshape(len(rows), -1)

        return lambda rows: _ByDifferences.apply(rows, on_tensors, space)

    def _call_like_the_solver(self, rom: Callable[..., Any], size: int, rows: np.ndarray) -> Any:
        if self.simulator.vectorized:
            return flatten_outputs(copy_of(rom(*self.signature.arrays(rows))), len(rows))[1]
        results = []
        for row in rows:
            try:
                results.append(flatten_outputs(copy_of(rom(*self.signature.arrays(row))), None)[1])
            except ArithmeticError, ValueError:
                results.append(np.full((1, size), np.nan))
        return np.concatenate(results)


def _chosen(points: Tensor, succeeded: Tensor, reach: float, focus: Focus) -> tuple[Tensor, Tensor]:
    """The runs to train on, nearest first, and which of them lie among the draws."""
    dim, radii = points.shape[1], points.norm(dim=1)
    most = max(MAX_TRAINING_RUNS, RUNS_PER_DIMENSION * min(dim, 64))
    most = max(most, {Focus.REGION: MAX_EQUATIONS // 2, Focus.NOISE: MAX_NOISY_RUNS}.get(focus, 0))
    order = radii.argsort(stable=True)
    order = order[(_spaced(points, succeeded) if focus is Focus.WHOLE else succeeded)[order]][:most]
    is_near = radii[order] <= reach
    if focus in (Focus.WAVE, Focus.NOISE):
        order = order[: max(int(is_near.sum()), NEAR_RUNS, 4 * dim)]
    return order, is_near[: len(order)]


def _beyond_trust(points: Tensor, runs: Tensor) -> Tensor:
    """By how many sds each point is too far from the nearest run. Two draws are sqrt(2 d) apart."""
    nearest = runs[torch.cdist(points.detach(), runs).argmin(1)]
    return ((points - nearest).norm(dim=1) - (2 * runs.shape[1]) ** 0.5 - TRUSTED_GAP).clamp(min=0)


def _spaced(points: Tensor, allowed: Tensor) -> Tensor:
    """Which points remain if each one that is kept, from the last, displaces those near it."""
    kept = allowed.clone()
    for index in reversed(range(len(points))):
        if kept[index]:
            kept[:index] &= (points[:index] - points[index]).norm(dim=1) >= SPACING
    return kept


def _constant(outputs: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    return outputs.expand(len(rows), -1), rows.new_zeros(len(rows))


class _ByDifferences(torch.autograd.Function):
    """A NumPy function, with gradients along the directions in which the guide varies."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, fn: Callable[[Tensor], Tensor], space: InputSpace
    ) -> Tensor:
        values = fn(rows.detach())
        ctx.save_for_backward(rows)
        ctx.fn, ctx.space = fn, space
        return values

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (rows,), space = ctx.saved_tensors, ctx.space
        steps = SMALL_STEP * space.steps(rows)
        changes = differences(ctx.fn, rows, steps, central=False).first
        stretch = torch.where(space.logged, rows[:, space.varying], 1.0)
        slopes = (changes * gradient[:, None]).sum(-1) / SMALL_STEP @ space.basis.T / stretch
        return torch.zeros_like(rows).index_add(1, space.varying, slopes), None, None
