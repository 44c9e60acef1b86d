"""A field's Gaussian as a function of the globals, from solves at some values of them.

It needs neither the model nor its data, so a trained guide can be sampled, saved and shipped.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ...fields.field import Factor
from ...fields.structure import Structure
from ...gaussian.families import FullGaussian, Gaussian
from ...roms.gp import Regression, regress
from .skew import Skew


@dataclass(frozen=True, eq=False)
class FieldTable:
    """The mean is interpolated. The precision is the nearest solve's, so it is a valid one."""

    structure: Structure
    rows: Tensor
    """Each holds globals, and then the field's mean."""
    entries: Tensor
    """The precisions of the first rows."""
    made_for: Gaussian | None = None
    """The Gaussian on the globals that the rows cover, if they are of the data at hand."""
    skew: Skew | None = None
    """What moved the means from the modes, if it has not been lost in saving."""

    def mean(self, globals_: Tensor) -> Tensor:
        """It stays level past the solves, as a field does once a scale is tiny or huge."""
        inside = globals_.clamp(self._globals.amin(0), self._globals.amax(0))
        return self._regression(self._covered.whiten(inside))

    def by_precision(self, globals_: Tensor) -> Iterator[tuple[Tensor, Tensor, Factor, Tensor]]:
        """For each precision, the rows that take it, its entries, factor and log determinant."""
        own = self._covered.whiten(self._globals[: len(self.entries)])
        nearest = torch.cdist(self._covered.whiten(globals_), own).argmin(1)
        factor, log_dets = self._factors
        for index in nearest.unique().tolist():
            one = slice(index, index + 1)
            yield nearest == index, self.entries[one], [part[one] for part in factor], log_dets[one]

    @property
    def _globals(self) -> Tensor:
        return self.rows[:, : -self.structure.pattern.size]

    @cached_property
    def _covered(self) -> Gaussian:
        return FullGaussian.of_draws(self._globals)

    @cached_property
    def _regression(self) -> Regression:
        means = self.rows[:, -self.structure.pattern.size :]
        return regress(self._covered.whiten(self._globals), means, near=len(means))

    @cached_property
    def _factors(self) -> tuple[Factor, Tensor]:
        return self.structure.factorise(self.entries)
