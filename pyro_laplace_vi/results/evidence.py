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
from .importance import Weighted, weigh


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

    def paid_for(self, guide: BaseGuide) -> Weighted:
        q = guide.gaussian()
        x, values = self.last_batch or (q.loc[None][:0], q.loc[:0])
        return Weighted(q.whiten(x), values - q.log_density(q.whiten(x)))

    def bought(self, guide: BaseGuide, count: int) -> Weighted:
        return weigh(guide.marginal(self.target), guide.gaussian(), count)

    @torch.no_grad()
    def local_variance(self, guide: BaseGuide, count: int = 32) -> float:
        """The variance of the log ratio over a nested guide's locals, at its median globals."""
        if not isinstance(guide, AutoNestedLaplace) or not guide.local_sites or guide.nuisance:
            return 0.0
        z = standard_normal(count, guide.centre(), sobol=False).index_fill(
            1, guide.blocks.globals, 0
        )
        ratios = self.target.log_joint(guide.draw(z)) + z.square().sum(-1) / 2
        return float(ratios.var().nan_to_num(torch.inf))
