"""A site's draws as labelled columns, which is how tables and plots show them."""

from itertools import compress
from typing import NamedTuple, Self

import numpy as np
from torch import Tensor

from ..model.layout import Layout
from .labels import Labels


class Columns(NamedTuple):
    name: str
    values: np.ndarray
    """A row for each draw, and a column for each entry."""
    entries: list[str] | None
    """The label of each entry, or None if the site is one number."""

    @classmethod
    def of(cls, name: str, draws: Tensor, labels: Labels) -> Self:
        entries = labels.along(name, draws.shape[1:]) if draws.dim() > 1 else None
        return cls(name, draws.reshape(len(draws), -1).cpu().numpy(), entries)

    @property
    def width(self) -> int:
        return self.values.shape[1]

    @property
    def rows(self) -> list[str]:
        """The full name of each entry."""
        if self.entries is None:
            return [self.name]
        return [f"{self.name}[{entry}]" for entry in self.entries]


def columns_of(draws: dict[str, Tensor], layout: Layout, labels: Labels) -> list[Columns]:
    """The entries of a latent that are masked out have no posterior, and are left out."""
    found = []
    for name, values in draws.items():
        own, site = Columns.of(name, values, labels), layout.sites.get(name)
        if site is not None and site.active is not None and own.entries:
            active = site.active_entries.flatten().tolist()
            own = Columns(name, own.values[:, active], list(compress(own.entries, active)))
        found.append(own)
    return [own for own in found if own.values.size]
