"""Which kind of field suits a pattern."""

from functools import partial

import numpy as np

from .. import budget
from .banded import Banded
from .block_diagonal import BlockDiagonal
from .bordered import Bordered
from .crossed import Crossed
from .dense import Dense
from .field import Field, Indices, Pattern
from .general import GeneralSparse

# Up to this size, starting the operations of any other kind takes longer than a dense one does.
SMALL = 64
# The factor of a matrix that is fuller than this has hardly any zeros.
MAX_DENSITY = 0.1


def choose_field(pattern: Pattern, sites: Indices) -> Field:
    """:param sites: The number of each coordinate's site, as a factor's level is one site."""
    size, degrees = pattern.size, np.diff(pattern.incidence.indptr)
    if blocks := BlockDiagonal.of(pattern):
        return blocks
    if size <= SMALL:
        return Dense(pattern)
    # Minimum-degree orderings also put rows aside from 10 sqrt(n) entries on.
    is_hub = degrees > min(10 * size**0.5, size / 8)
    inner = pattern.within(~is_hub)[0]
    is_hub &= is_hub.sum() < size / 3 and inner.density < MAX_DENSITY
    band = Banded(inner if is_hub.any() else pattern)
    is_narrow = band.width**2 < size / 4
    is_level = sites == _largest_independent_site(pattern, sites)
    has_level = is_level.sum() > size / 3 and (degrees[is_level] ** 2.0).sum() < budget.MEMORY
    if has_level and degrees[is_level].mean() - 1 > MAX_DENSITY * (~is_level).sum() > 0:
        return Bordered(pattern, ~is_level, partial(choose_field, sites=sites[is_level]))
    if has_level and not is_narrow:
        return Crossed(pattern, is_level, partial(choose_field, sites=sites[~is_level]))
    if is_hub.any():
        return Bordered(pattern, is_hub, partial(choose_field, sites=sites[~is_hub]))
    if is_narrow or pattern.density > MAX_DENSITY:
        return band if is_narrow else Dense(pattern)
    options: list[Field] = [GeneralSparse(pattern), Dense(pattern)]
    options += [band] * (size * band.width < budget.MEMORY // 4)
    return min(options, key=lambda field: field.work)


def _largest_independent_site(pattern: Pattern, sites: Indices) -> int:
    """Or -1, if the coordinates of every site touch each other."""
    _, rows, cols = pattern
    sizes = np.bincount(sites)
    sizes[sites[rows[(sites[rows] == sites[cols]) & (rows != cols)]]] = 0
    return int(sizes.argmax()) if sizes.any() else -1
