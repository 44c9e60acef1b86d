"""The score-function ELBO with a ROM as a further control variate."""

import math
from copy import copy
from typing import Any

import torch
from torch import Tensor

from ...errors import require_choice, require_positive
from ...gaussian.families import Gaussian
from ...model.density import Density
from ...model.joint import Joint
from ...roms.surrogate import Runs, Surrogate
from .base import standard_error
from .baselines import grouped_draws
from .coefficients import Coefficient, slopes, through_matrices
from .quadratic import Quadratic
from .score import Batch, ScoreEstimator, Sums, score_lengths


class MultifidelityEstimator(ScoreEstimator):
    """The score-function estimator with a ROM. `MultifidelityELBO` describes its options."""

    def __init__(
        self,
        num_particles: int = 16,
        num_rom_particles: int = 64,
        *,
        coefficient: Coefficient | float = "scalar",
        rom_tolerance: float = 0.01,
        rom_history: int | None = None,
        num_rom_substeps: int = 0,
        rom_substep_start: int = 0,
        rom_substep_end: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(num_particles, **options)
        if isinstance(coefficient, str):
            require_choice(coefficient=(coefficient, Coefficient))
        require_positive(rom_history=rom_history)
        if min(num_rom_particles, num_rom_substeps, rom_substep_start, rom_tolerance) < 0:
            raise ValueError("The ROM's counts, steps and tolerance must not be negative.")
        self.num_rom_particles, self.coefficient = num_rom_particles, coefficient
        self.rom_tolerance, self.rom_history = rom_tolerance, rom_history
        self.num_rom_substeps = num_rom_substeps
        self.rom_substep_start, self.rom_substep_end = rom_substep_start, rom_substep_end
        self.surrogate: Surrogate | None = None
        self.rom_error = torch.inf
        """The sd of the ROM's error in the log likelihood, over the last batch."""
        self._pending: list[Runs] = []

    def redraw(self, num_particles: int) -> None:
        self.num_rom_particles = self.num_rom_particles * num_particles // self.num_particles
        super().redraw(num_particles)

    def accept(self, gaussian: Gaussian) -> None:
        # Only now may the ROM see these runs: trained on the batch that it corrects, it would have
        # no error there, and the estimate would silently be its own.
        if self.surrogate is None or not self._pending:
            return
        for runs in self._pending:
            self.surrogate.add(runs, self.rom_history)
        self._pending = []
        if not self.rom_error <= self.rom_tolerance:
            self.surrogate.train(gaussian)

    def substeps(self, step: int) -> tuple[int, ScoreEstimator, Density] | None:
        ended = self.rom_substep_end is not None and step >= self.rom_substep_end
        if self.surrogate is None or not self.surrogate.is_trained or not self.num_rom_substeps:
            return None
        if step < self.rom_substep_start or ended:
            return None
        loss = ScoreEstimator(
            self.num_particles + self.num_rom_particles,
            entropy=self.entropy,
            baseline=self.baseline,
            sampling=self.sampling,
            control_variate=self.control_variate,
        )
        loss.evaluations = copy(self.evaluations)
        return self.num_rom_substeps, loss, self.surrogate.joint

    def _measure(
        self,
        q: Gaussian,
        density: Density,
        quadratic: Quadratic,
        z: Tensor,
        groups: Tensor,
        learn: bool,
    ) -> tuple[Tensor, Tensor, Sums]:
        uses_rom = density.layout.calls and (self.num_rom_particles or self.num_rom_substeps)
        if not (uses_rom and isinstance(density, Joint)):
            return super()._measure(q, density, quadratic, z, groups, learn)
        surrogate, x = self._surrogate_of(density), q.unwhiten(z)
        rows, runs = surrogate.run(x)
        if learn:
            self._pending.append(runs)
        if not surrogate.is_trained:
            values, param_gradient = density.values_and_param_gradient(rows)
            return (
                values,
                param_gradient,
                self._sums(q, self._batch(q, quadratic, z, groups, values)),
            )
        with torch.no_grad():
            guesses = surrogate.joint.solved(x)
        # A failed run is replaced by the ROM's, whose last column carries the chance of failing.
        # Where most runs fail nothing confirms the ROM, so there a failure stays one.
        if (succeeded := rows[:, -1:].isfinite()).double().mean() >= 0.5:
            rows = torch.where(succeeded, rows, guesses)
            rows[:, -1] = guesses[:, -1]
        values, param_gradient = density.values_and_param_gradient(rows)
        cheap = density.log_joint(guesses)
        if learn:
            self.rom_error = float((values - cheap).std()) if len(values) > 1 else torch.inf
        high = self._batch(q, quadratic, z, groups, values)
        if not self.num_rom_particles:
            return values, param_gradient, self._sums(q, high)
        more, more_groups = grouped_draws(self.num_rom_particles, q.loc, self.sampling)
        low = self._cheap_batch(q, quadratic, z, groups, cheap)
        extra = self._cheap_batch(
            q, quadratic, more, more_groups, surrogate.joint.log_joint(q.unwhiten(more))
        )
        return values, param_gradient, self._corrected(q, high, low, extra)

    def _surrogate_of(self, joint: Joint) -> Surrogate:
        if self.surrogate is None or self.surrogate.exact is not joint:
            earlier, self.surrogate = self.surrogate, Surrogate(joint)
            # New data change the likelihood, but not what the simulators return.
            if earlier is not None and earlier.exact.simulators == joint.simulators:
                self.surrogate.roms = earlier.roms
            else:
                self._pending = []
        return self.surrogate

    def _cheap_batch(
        self, q: Gaussian, quadratic: Quadratic, z: Tensor, groups: Tensor, values: Tensor
    ) -> Batch:
        """Where the ROM has no density the quadratic stands in. Any fixed rule adds no bias."""
        log_q = q.log_density(z) if self.entropy == "joint" else 0.0
        return self._batch(
            q, quadratic, z, groups, values.where(values.isfinite(), quadratic(z) + log_q)
        )

    def _corrected(self, q: Gaussian, high: Batch, low: Batch, extra: Batch) -> Sums:
        """The high-fidelity sums, plus a coefficient times (the pool's less the subset's)."""
        sums, count = self._sums(q, high), len(high.z)
        share = len(extra.z) / (count + len(extra.z))
        gaps = q.score_sum(extra.z, self._weights(extra, extra.signal))
        scores = q.scores(high.z)
        gaps = gaps - self._against(low.signal, extra.signal)[:, None] * scores
        if self.coefficient == "matrix":
            gaps = through_matrices(high.signal, low.signal, scores, high.groups, gaps)
        else:
            squares = scores.square()
            importance = (
                squares if self.coefficient == "componentwise" else squares.sum(-1, keepdim=True)
            )
            gaps = gaps * self._slopes(high.signal, low.signal, importance, high.groups)
        # The Hessian has far more entries than there are draws, so it gets one coefficient.
        importance = score_lengths(high.z)[:, None] ** 2
        coefficient = (
            share
            * self._slopes(high.curvature_signal, low.curvature_signal, importance, high.groups)[
                :, 0
            ]
        )
        own = coefficient * self._against(low.curvature_signal, extra.curvature_signal) / count
        pooled = coefficient.mean() * self._weights(extra, extra.curvature_signal)
        level = (
            share
            * self._slopes(high.signal, low.signal, torch.ones_like(importance), high.groups)[:, 0]
        )
        terms = high.signal - level * (low.signal - extra.signal.mean())
        return Sums(
            float(terms.mean()),
            math.hypot(standard_error(terms), float(level.mean()) * standard_error(extra.signal)),
            sums.gradient + share * gaps.mean(0),
            torch.cat([high.z, extra.z]),
            torch.cat([sums.curvature_weights - own, pooled]),
        )

    def _against(self, signal: Tensor, extra: Tensor) -> Tensor:
        """The subset's low-fidelity signal, less a baseline that is independent of it."""
        return signal if self.baseline == "none" else signal - extra.mean()

    def _slopes(self, high: Tensor, low: Tensor, importance: Tensor, groups: Tensor) -> Tensor:
        if isinstance(self.coefficient, str):
            return slopes(high - high.mean(), low - low.mean(), importance, groups)
        return torch.full_like(importance, self.coefficient)
