"""What a result can compare its guide with, at no cost in runs."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..gaussian.draws import standard_normal
from ..gaussian.families import Gaussian
from ..guides.base import BaseGuide
from ..guides.nested import AutoNestedLaplace
from ..roms.surrogate import Surrogate
from ..target.target import Target
from .importance import Weighted, weigh, weigh_widely
from .modes import NUM_STARTS, OtherMode, heaviest_other_mode

# Where draws are costly, the check in `fit` skips the tails if the log ratios vary less than this.
EXACT_SPREAD = 0.1
# Numbers that the check inside `fit` may compute for one set of draws.
QUICK_WORK = 2**23
# Numbers that a check or a resampling that the user asks for may compute.
THOROUGH_WORK = 2**28
# The same for each of the dozens of steps in a search for modes.
MAX_SEARCH_WORK = 2**25


@dataclass(eq=False)
class Evidence:
    target: Target
    origin: Gaussian
    """The guide before the fit."""
    surrogate: Surrogate | None = None
    """ROMs that were accurate on the last runs."""
    last_batch: tuple[Tensor, Tensor] | None = None
    """The points and log joints of the last batch of a score-function fit."""

    def free_target(self, guide: BaseGuide) -> Target | None:
        """The density that the guide's Gaussian approximates, if it costs no runs."""
        if not self.target.layout.calls:
            return guide.marginal(self.target)
        return None if self.surrogate is None else self.surrogate.target

    def draws(
        self, guide: BaseGuide, num_draws: int, num_runs: int, work: int
    ) -> tuple[Weighted, Weighted]:
        """Draws from the guide, and draws that reach its tails better if those cost nothing.

        They are new runs if any are asked for, else free ones if there are any, else the last runs.
        """
        target, q = self.free_target(guide), guide.gaussian()
        if num_runs and self.target.layout.calls:
            paid = weigh(self.target, q, num_runs)
        elif target is not None and (self.last_batch is None or work == THOROUGH_WORK):
            count = min(num_draws, max(target.plan.affordable(THOROUGH_WORK, num_draws), 256))
            own = weigh(target, q, count)
            is_costly = 4 * count * target.plan.work > QUICK_WORK
            if work < THOROUGH_WORK and is_costly and own.log_ratios.std() < EXACT_SPREAD:
                return own, own
            return own, weigh_widely(target, q, count)
        else:
            x, values = self.last_batch or (q.loc[None][:0], q.loc[:0])
            paid = Weighted(q.whiten(x), values - q.log_density(q.whiten(x)))
        return paid, paid

    def other_mode(self, guide: BaseGuide, work: int) -> OtherMode | None:
        """The search needs gradients far from the guide, where a ROM knows nothing."""
        if self.target.layout.calls or self.last_batch is not None:
            return None
        if isinstance(guide, AutoNestedLaplace) and (local := guide.other_local_mode()) is not None:
            return OtherMode(None, guide.layout.site_of(local))
        target, q = guide.marginal(self.target), guide.gaussian()
        cost = NUM_STARTS * (q.dim + 12) * (target.plan.work + q.dim**2) + target.plan.overhead
        return (
            heaviest_other_mode(target, q, self.origin)
            if cost <= min(work, MAX_SEARCH_WORK)
            else None
        )

    @torch.no_grad()
    def local_variance(self, guide: BaseGuide) -> float:
        """The variance of the log ratio over a nested guide's locals, at its median globals."""
        if not isinstance(guide, AutoNestedLaplace) or not guide.local_sites or guide.nuisance:
            return 0.0
        count = max(self.target.plan.affordable(2**23, 1024), 32)
        z = standard_normal(count, guide.centre(), sobol=False).index_fill(
            1, guide.blocks.globals, 0
        )
        ratios = self.target.log_joint(guide.draw(z)) + z.square().sum(-1) / 2
        return float(ratios.var().nan_to_num(torch.inf))
