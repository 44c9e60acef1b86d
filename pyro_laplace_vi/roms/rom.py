"""The stand-in for one simulator call."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..gaussian.differences import SMALL_STEP, differences
from ..simulators.execution import as_plain_code
from ..simulators.signature import Signature, flatten_outputs
from ..simulators.simulator import Simulator
from ..simulators.worker import copy_of
from .failures import failing_region, log_success
from .gp import NEAR_RUNS, regress
from .space import InputSpace

FOLDS = 3


class Rom:
    """A simulator's runs so far, and a model of them near the guide.

    A user's ROM is never taken at its word: a Gaussian process learns its discrepancy.
    """

    def __init__(self, simulator: Simulator, signature: Signature) -> None:
        self.simulator, self.signature = simulator, signature
        self.batches: list[tuple[Tensor, Tensor]] = []
        self.error = torch.inf
        self.steepness = 1.0
        """Multiplies the logit of success, which moves no edge of a failing region."""
        self._predict: Callable[[Tensor], tuple[Tensor, Tensor]] | None = None

    @property
    def is_trained(self) -> bool:
        return self._predict is not None

    def add(self, inputs: Tensor, outputs: Tensor) -> None:
        valid = inputs.isfinite().all(-1)
        self.batches.append((inputs[valid], outputs[valid]))

    def __call__(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs at each row, and the log of the chance that a run there succeeds."""
        assert self._predict is not None
        return self._predict(inputs)

    def train(self, cloud: Tensor, max_runs: int, spacing: float = 0.0) -> None:
        """Fit the `max_runs` runs nearest to `cloud`, the inputs at draws from the guide.

        With `spacing`, the runs are thinned to that distance in the guide's sds, and all count
        alike. Without, those nearest to the guide count most.
        """
        inputs = torch.cat([batch for batch, _ in self.batches])
        rows = [row for _, outputs in self.batches for row in outputs]
        succeeded = torch.cat([~outputs[:, 0].isnan() for _, outputs in self.batches])
        cloud = cloud[cloud.isfinite().all(-1)]
        if not succeeded.any() or len(cloud) < 2:
            return
        space = InputSpace.around(cloud, inputs)
        points = space(inputs)
        order = points.square().sum(-1).argsort(stable=True)
        usable = _spaced(points, succeeded, spacing) if spacing else succeeded
        chosen = order[usable[order]][:max_runs]
        outputs = torch.stack([rows[i] for i in chosen.tolist()])
        if not points.shape[1]:  # The call does not depend on the latents.
            self.error, self._predict = 0.0, partial(_constant, outputs[0])
            return
        cheap = self._cheap_model(inputs[chosen], outputs, space)
        guesses = self._honest_guesses(inputs[chosen], outputs, space)
        guesses = guesses if guesses is not None and guesses.isfinite().all() else None
        regression = regress(points[chosen], outputs, guesses, max_runs if spacing else NEAR_RUNS)
        wall, self.steepness = failing_region(points, succeeded), 1.0

        def predict(rows: Tensor) -> tuple[Tensor, Tensor]:
            at = space(rows)
            values = regression(at, cheap(rows) if cheap and regression.slope else None)
            if wall is None:
                return values, at.new_zeros(len(at))
            return values, log_success(at, self.steepness * wall)

        self.error, self._predict = regression.error, predict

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


def _spaced(points: Tensor, allowed: Tensor, spacing: float) -> Tensor:
    """Which points remain if each one that is kept, from the last, displaces those near it."""
    kept, is_near = allowed.clone(), torch.cdist(points, points) < spacing
    for index in reversed(range(len(points))):
        if kept[index]:
            kept[:index] &= ~is_near[index, :index]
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
        stretch = torch.where(space.logged, rows[:, space.varying], 1.0)
        steps = rows.new_zeros(len(rows), len(space.directions), rows.shape[1])
        steps[..., space.varying] = SMALL_STEP * stretch[:, None] * space.directions
        changes = differences(ctx.fn, rows, steps, central=False).first
        slopes = (changes * gradient[:, None]).sum(-1) / SMALL_STEP @ space.basis.T / stretch
        return torch.zeros_like(rows).index_add(1, space.varying, slopes), None, None
