"""Looking for a simulator's other modes, on a ROM of the whole prior.

Such a ROM is too rough to give a mode's height, but it shows where modes may be, at no cost. One
real run at each of those places then improves the ROM just there. A place is dropped once the ROM
has foreseen its run well enough to know that it lies far below the best mode.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..gaussian.draws import standard_normal
from ..gaussian.families import LOG_2PI, FullGaussian, Gaussian
from ..roms.surrogate import Surrogate
from ..target.seeding import new_seed, seeded
from .mode import ascend, by_gradients, by_values

# In the prior's sds. Runs that are nearer than this count as one, so that the cluster at a known
# mode does not choose the ROM's hyperparameters.
SPACING = 0.1
# A ROM that misses less than this share of the outputs' spread needs no more draws of the prior.
ACCURATE = 0.05
MOST_STARTS, FEWEST_STARTS = 32, 4
SEARCH_WORK = 2**22
# Two modes are one if they are within this many sds, beyond the typical distance of a draw.
SAME_MODE = 3.0
# The ROM is not asked further than this many of the prior's sds beyond that distance.
REACH = 4.0


class Peak(NamedTuple):
    """A mode of the ROM, with its Laplace approximation."""

    q: Gaussian
    log_joint: float

    @property
    def log_mass(self) -> float:
        return self.log_joint + float(self.q.log_det) + self.q.dim * LOG_2PI / 2


class Survey:
    def __init__(self, surrogate: Surrogate, prior: Gaussian, has_autograd: bool) -> None:
        self.runs, self.prior = surrogate, prior
        self.rom = Surrogate(surrogate.exact)
        self.measure = by_gradients if has_autograd else by_values
        self.dropped: list[Tensor] = []
        self.seed = new_seed()

    def retrain(self) -> None:
        for rom, source in zip(self.rom.roms, self.runs.roms):
            rom.batches = list(source.batches)
        self.rom.train(self.prior, SPACING)

    @property
    def is_accurate(self) -> bool:
        return self.rom.error < ACCURATE

    def peaks(self, known: list[Gaussian]) -> list[Peak]:
        """The ROM's modes, highest first, less those that are known or have been dropped."""
        prior, plan = self.prior, self.rom.target.plan
        per_start = prior.dim if self.measure is by_gradients else prior.dim**2
        count = max(plan.affordable(SEARCH_WORK // per_start, MOST_STARTS), FEWEST_STARTS)
        with seeded(self.seed):
            starts = prior.scaled(1.5).colour(standard_normal(count, prior.loc))
        # A known mode lies a little elsewhere on this ROM.
        known = [*known, *(peak.q for peak in self._climb(torch.stack([q.loc for q in known])))]
        found = []
        for peak in self._climb(starts):
            z = prior.whiten(peak.q.loc)
            is_dropped = any((z - other).norm() < 3 * SPACING for other in self.dropped)
            is_known = any(is_same_mode(peak.q, q) for q in known)
            if not (is_dropped or is_known) and z.norm() < prior.dim**0.5 + REACH:
                found.append(peak)
                known.append(peak.q)
        return found

    def _climb(self, starts: Tensor) -> list[Peak]:
        ends = ascend(self.rom.target, starts, self.measure, every=True).ends
        return [Peak(FullGaussian.from_root(e.loc, e.root), float(e.log_joint)) for e in ends]

    def judge(self, peak: Peak, real: float, bar: float) -> bool:
        """Given the real log joint at a peak, whether its mass may reach `bar`."""
        surprise = real - peak.log_joint
        if peak.log_mass + surprise > bar:
            return True
        if real == -torch.inf or 4 * abs(surprise) < bar - peak.log_mass:
            self.drop(peak)
        return False

    def drop(self, peak: Peak) -> None:
        self.dropped.append(self.prior.whiten(peak.q.loc))


def is_same_mode(q: Gaussian, other: Gaussian) -> bool:
    distance = min(q.whiten(other.loc).norm(), other.whiten(q.loc).norm())
    return bool(distance < q.dim**0.5 + SAME_MODE)
