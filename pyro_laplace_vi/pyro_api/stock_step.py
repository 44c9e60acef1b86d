"""A step of `fit` that one of Pyro's losses or optimisers takes, on the guide's own params."""

import math
from dataclasses import dataclass

import pyro
from pyro.infer import ELBO, SVI
from pyro.optim import PyroOptim

from ..approx.posterior import Posterior
from ..infer.objective import Iterate
from ..infer.step import Outcome
from ..model.program import Program
from .guides.base import BaseGuide
from .losses import read_state, surrogate_loss


@dataclass(frozen=True, eq=False)
class StockStep:
    guide: BaseGuide
    program: Program
    loss: ELBO | None
    """One of Pyro's, or None to follow the estimate that the step starts from."""
    optim: PyroOptim

    def step(self, start: Iterate) -> Outcome:
        assert start.objective is not None
        guide, program = self.guide, self.program
        params = guide.param_leaves(start.objective.density)
        guide.core.write(Posterior(start.family))
        if self.loss is not None:
            SVI(program.model, guide, self.optim, self.loss).step(*program.args, **program.kwargs)
        else:
            surrogate_loss(guide, start, params).backward()
            self.optim(leaves := {*guide.core.leaves().values(), *params.values()})
            pyro.infer.util.zero_grads(leaves)
        return Outcome(
            read_state(guide, params), self, start.estimate, start.estimate.gradient, math.nan
        )
