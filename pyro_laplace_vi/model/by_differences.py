"""A density that autograd cannot differentiate, with gradients from central differences."""

from dataclasses import dataclass, replace
from typing import NoReturn, Self

import torch
from torch import Tensor

from ..gaussian.differences import differences
from .density import Density, Evaluation


@dataclass(frozen=True, eq=False)
class ByDifferences(Density):
    inner: Density
    steps: Tensor
    """The step in each coordinate."""

    has_gradients = True

    @classmethod
    def of(cls, inner: Density, steps: Tensor) -> Self:
        return cls(inner.layout, inner.plan, inner.params, inner, steps)

    def traced(self, x: Tensor) -> Tensor:
        return self.inner.traced(x)

    def explain(self, x: Tensor, where: str) -> NoReturn:
        self.inner.explain(x, where)

    def with_seed(self, seed: int) -> Self:
        return replace(self, inner=self.inner.with_seed(seed))

    def evaluate(self, x: Tensor, weights: Tensor | None = None) -> Evaluation:
        found = differences(self.inner.log_joint, x, self.steps.diag())
        valid = torch.cat(found, 1).isfinite().all(1, keepdim=True)
        param_gradient = x.new_zeros(0)
        if weights is not None and self.params:
            param_gradient = self.inner.evaluate(x, weights).param_gradient
        return Evaluation(
            found.centre.where(valid, -torch.inf)[:, 0],
            (found.first / self.steps).where(valid, 0.0),
            param_gradient,
        )
