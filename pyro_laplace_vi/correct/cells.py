"""Dividing the space between modes, so that each can be sampled and weighed by itself."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, NoReturn, Self

import torch
from torch import Tensor

from ..gaussian.families import Gaussian
from ..model.density import Density, Evaluation


class Cell(NamedTuple):
    """The points on one mode's side of a plane between it and each other mode."""

    normals: Tensor
    offsets: Tensor

    @classmethod
    def around(cls, mode: Gaussian, others: Sequence[Gaussian]) -> Self:
        """Each plane is Fisher's linear discriminant. Between mirror images it is the mirror."""
        normals, offsets = (
            mode.loc.new_zeros(len(others), mode.dim),
            mode.loc.new_zeros(len(others)),
        )
        for index, other in enumerate(others):
            roots, gap = torch.stack([mode.scale_tril, other.scale_tril]), other.loc - mode.loc
            normals[index] = normal = torch.linalg.solve((roots @ roots.mT).sum(0), gap)
            spreads = (normal @ roots).norm(dim=1)
            offsets[index] = normal @ (mode.loc + gap * spreads[0] / spreads.sum())
        return cls(normals, offsets)

    def holds(self, x: Tensor) -> Tensor:
        return (x @ self.normals.T < self.offsets).all(1)

    def restrict(self, density: Density, coordinates: Tensor | slice = slice(None)) -> Density:
        """:param coordinates: Those of the density that the modes are given in."""
        if not len(self.offsets):
            return density
        return Restricted(density.layout, density.plan, density.params, density, self, coordinates)


@dataclass(frozen=True, eq=False)
class Restricted(Density):
    inner: Density
    cell: Cell
    coordinates: Tensor | slice

    def traced(self, x: Tensor) -> Tensor:
        return self._inside(x, self.inner.traced(x))

    def log_joint(self, x: Tensor) -> Tensor:
        return self._inside(x, self.inner.log_joint(x))

    def evaluate(self, x: Tensor, weights: Tensor | None = None) -> Evaluation:
        found = self.inner.evaluate(x, weights)
        return found._replace(values=self._inside(x, found.values))

    def gradients(self, x: Tensor) -> Tensor:
        return self.inner.gradients(x)

    def _inside(self, x: Tensor, values: Tensor) -> Tensor:
        return values.where(self.cell.holds(x[:, self.coordinates]), -torch.inf)

    def explain(self, x: Tensor, where: str) -> NoReturn:
        self.inner.explain(x, where)

    def with_seed(self, seed: int) -> Self:
        return replace(self, inner=self.inner.with_seed(seed))
