"""Checking a guide against the posterior, on whatever costs no runs."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..errors import ModelError
from ..fitting.identity import has_same_readings
from ..gaussian.families import Gaussian
from ..model.density import Density
from ..pyro_api.guides.base import BaseGuide
from ..pyro_api.guides.nested import AutoNestedLaplace
from ..roms.surrogate import Surrogate
from ..simulators.ledger import Ledger
from .comparison import FEW_DRAWS, Comparison
from .importance import Weighted, weigh, weigh_widely
from .other_modes import OtherMode, heaviest_other_mode

# Numbers that the check inside `fit` may compute for its first set of draws, and for its last.
FIRST_WORK = 2**20
QUICK_WORK = 2**24
FEWEST_DRAWS = 32
MOST_DRAWS = 4096
# Numbers that a check or a resampling that the user asks for may compute.
THOROUGH_WORK = 2**28
# The same two limits for each of the dozens of steps in a search for modes.
QUICK_SEARCH_WORK = 2**19
THOROUGH_SEARCH_WORK = 2**25


@dataclass(eq=False)
class Check:
    density: Density
    origin: Gaussian
    """The guide before the fit."""
    tolerance: float
    surrogate: Surrogate | None = None
    """ROMs that were accurate on the last runs."""
    last_batch: tuple[Tensor, Tensor] | None = None
    """The points and log joints of the last batch of a score-function fit."""
    rival: tuple[float, str] | None = None
    """The log mass and the site of another mode that simulator runs have confirmed."""
    is_misfit: bool = False
    """Whether the last runs were far from the data, in a fit whose runs are paid for."""
    description: dict[str, Any] | None = None
    """What the model computed at a few points when the fit ended."""
    versions: list[Any] = field(init=False)
    """The version that each call's simulator had during the fit."""

    def __post_init__(self) -> None:
        self.versions = [simulator.version for simulator in self.density.simulators]

    def require_same_model(self, guide: BaseGuide) -> None:
        """Data that the model reads from outside its arguments may have been edited since."""
        self.density.plan.batcher.copies.clear()
        if self.description and not has_same_readings(self.description, self.density, guide):
            raise ModelError(
                "The model no longer gives the log joint that it was fitted to, so its data or its "
                "settings have changed. Put them back or fit again. Data that are passed to fit as "
                "arguments are copied, and may be edited freely."
            )

    def free_density(self, guide: BaseGuide) -> Density | None:
        """The density that the guide's Gaussian approximates, if it costs no runs."""
        if not self.density.layout.calls:
            return guide.marginal(self.density)
        return None if self.surrogate is None else self.surrogate.density

    def compare(self, guide: BaseGuide, num_draws: int, num_runs: int) -> Comparison:
        """On new runs if any are asked for, else on free draws if there are any."""
        if num_runs and self.density.layout.calls:
            paid = weigh(self.density, guide.gaussian(), num_runs)
            return Comparison(guide, paid, paid, self.tolerance)
        if (density := self.free_density(guide)) is None:
            return self._on_last_batch(guide)
        room = max(density.plan.affordable(THOROUGH_WORK, num_draws), 256)
        return self._on_free_draws(guide, density, min(num_draws, room))

    def compare_quickly(self, guide: BaseGuide, ledger: Ledger) -> Comparison:
        """On ever more draws, until the answer is clear or they cost too much."""
        if (density := self.free_density(guide)) is None:
            return self._on_last_batch(guide)
        if self.last_batch is not None:
            return self._on_spare_runs(guide, ledger)
        count = max(density.plan.affordable(FIRST_WORK, 1024), FEWEST_DRAWS)
        while not (comparison := self._on_free_draws(guide, density, count)).is_clear:
            most = max(density.plan.affordable(QUICK_WORK, MOST_DRAWS), comparison.draws_owed)
            if count >= most:
                break
            count = min(4 * count, most)
        return comparison

    def _on_free_draws(self, guide: BaseGuide, density: Density, count: int) -> Comparison:
        q = guide.gaussian()
        own, wide = weigh(density, q, count), weigh_widely(density, q, count)
        return Comparison(guide, own, wide, self.tolerance)

    def _on_spare_runs(self, guide: BaseGuide, ledger: Ledger) -> Comparison:
        """A model without gradients may be slow, so its check costs at most half of its fit."""
        count = int(min(ledger.num_runs / 2, max(ledger.remaining, 0), MOST_DRAWS)) // 2
        if count < FEW_DRAWS:
            return self._on_last_batch(guide)
        ledger.num_runs += 2 * count
        return self._on_free_draws(guide, guide.marginal(self.density), count)

    def _on_last_batch(self, guide: BaseGuide) -> Comparison:
        q = guide.gaussian()
        x, values = self.last_batch or (q.loc[None][:0], q.loc[:0])
        paid = Weighted(q.whiten(x), values - q.log_density(q.whiten(x)), torch.zeros_like(values))
        return Comparison(guide, paid, paid, self.tolerance)

    def other_mode(self, guide: BaseGuide, work: int) -> OtherMode | None:
        """The search needs gradients far from the guide. With simulators, the fit has made it."""
        if self.density.layout.calls or self.last_batch is not None:
            return self.rival and OtherMode(*self.rival)
        if isinstance(guide, AutoNestedLaplace) and (local := guide.other_local_mode()) is not None:
            return OtherMode(None, guide.layout.site_of(local))
        return heaviest_other_mode(
            guide.marginal(self.density), guide.gaussian(), self.origin, work
        )
