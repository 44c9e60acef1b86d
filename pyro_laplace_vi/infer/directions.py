"""Directions: from an estimate to a proposed step.

A direction's attributes are its settings and its whole state, as plain numbers and tensors. They
are replaced and never written into, so a shallow copy is a direction of its own.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..gaussian.curvature import Curvature, newton_step
from ..gaussian.estimate import MIN_CURVATURE, Estimate, Preconditioner
from ..gaussian.families import product


@dataclass
class Direction(ABC):
    @abstractmethod
    def propose(self, estimate: Estimate) -> Tensor:
        """The step to take from a state that has been accepted."""

    def taken(self, step: Tensor | None) -> None:  # noqa: B027
        """Learn the step that was taken, or that none was."""


@dataclass
class Steepest(Direction):
    """The natural gradient."""

    def propose(self, estimate: Estimate) -> Tensor:
        return estimate.gradient


@dataclass
class Adam(Direction):
    """Adam's componentwise moments of the packed natural gradient, with no transport."""

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    whitened: bool = True
    count: int = 0
    first: Tensor | float = 0.0
    second: Tensor | float = 0.0

    def __post_init__(self) -> None:
        if not all(0 <= beta < 1 for beta in self.betas):
            raise ValueError(f"betas must lie in [0, 1), not {self.betas}.")

    def propose(self, estimate: Estimate) -> Tensor:
        if self.whitened:
            return self.normalise(estimate.gradient)
        # The same in the coordinates (mean, svec(covariance)).
        q, gradient = estimate.gaussian, estimate.gradient
        mean, square = q.unpack(gradient)
        square = 2**0.5 * product(product(q.factor, square), q.factor.t())
        ordinary = q.pack(product(mean, q.factor.t()), square)
        step = self.normalise(torch.cat([ordinary, estimate.param_part(gradient)]))
        mean, square = q.unpack(step)
        local = q.pack(q.whiten(q.loc + mean), q.solve(q.solve(square).t()) / 2**0.5)
        return torch.cat([local, estimate.param_part(step)])

    def normalise(self, gradient: Tensor) -> Tensor:
        (b1, b2), self.count = self.betas, self.count + 1
        self.first = b1 * self.first + (1 - b1) * gradient
        self.second = b2 * self.second + (1 - b2) * gradient.square()
        spread = (self.second / (1 - b2**self.count)).sqrt()
        return self.first / (1 - b1**self.count) / (spread + self.eps)


@dataclass
class Newton(Direction):
    """Newton's step in local coordinates, with the curvature averaged over accepted states."""

    full: bool = True
    averaging: float = 0.25
    regularization: float | None = None
    lagged: tuple[Tensor, tuple[Tensor, Tensor | None, float]] | None = None
    """The last accepted Gaussian's factor, and the average curvature as it whitens it."""

    def propose(self, estimate: Estimate) -> Tensor:
        estimate = estimate if self.regularization else estimate.denoised()
        q, curvature = estimate.gaussian, estimate.curvature()
        if self.lagged is not None and self.averaging:
            factor, average = self.lagged
            earlier = Curvature(*average).transported(type(q)(q.loc, factor), q)
            curvature = earlier.blended(curvature, self.averaging)
        self.lagged = q.factor, (curvature.precision, curvature.higher, curvature.noise)
        floor = self.regularization or max(MIN_CURVATURE, curvature.noise)
        step = newton_step(q, estimate.gradient, curvature, floor, full=self.full)
        return torch.cat([step, estimate.param_part(estimate.gradient) / max(floor, 1.0)])


@dataclass
class QuasiNewton(Direction):
    """L-BFGS on top of the Gaussian preconditioner, learning from steps on the same draws."""

    memory: int = 12
    pairs: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """Past steps, each with the fall in the gradient over it."""
    gradient: Tensor | None = None
    step: Tensor | None = None
    draws: int | None = None
    param_scale: Tensor | None = None

    def propose(self, estimate: Estimate) -> Tensor:
        self._remember(estimate)
        vector, weights = estimate.gradient, []
        for step, fall in reversed(self.pairs):
            weights.append(step @ vector / (step @ fall))
            vector = vector - weights[-1] * fall
        precondition = Preconditioner(estimate)
        vector = precondition(vector)
        if self.pairs:  # Far from a Gaussian, the ELBO is stiffer than the preconditioner knows.
            step, fall = self.pairs[-1]
            vector = vector * (2 * step @ fall / (fall @ precondition(fall))).clamp(max=1)
        for (step, fall), weight in zip(self.pairs, reversed(weights)):
            vector = vector + (weight - fall @ vector / (step @ fall)) * step
        return vector

    def taken(self, step: Tensor | None) -> None:
        self.step = step
        if step is None:
            self.pairs = []

    def _remember(self, estimate: Estimate) -> None:
        same_draws = estimate.draws is not None and estimate.draws == self.draws
        if estimate.param_scale is not self.param_scale or not estimate.is_finite:
            self.pairs = []
        elif same_draws and self.step is not None and self.gradient is not None:
            fall = self.gradient - estimate.gradient
            if self.step @ fall > 0:
                self.pairs = [*self.pairs, (self.step, fall)][-self.memory :]
        self.gradient, self.param_scale = estimate.gradient, estimate.param_scale
        self.draws = estimate.draws if estimate.is_finite else None
