"""The ELBO as a function of a family's member and of the model's params."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..approx.family import Family
from ..gaussian.draws import antithetic
from ..gaussian.estimate import Estimate
from ..gaussian.families import identity_like
from ..gaussian.svec import SQRT2
from ..model.density import Density, Params
from ..seeding import new_seed, seeded
from .estimators.base import Estimator
from .params import by_param, param_scales

# What changes slowly, such as the params' scales, is measured again after this many steps.
REVIEW_INTERVAL = 16


class State(NamedTuple):
    family: Family
    params: Params
    estimate: Estimate | None = None
    """The ELBO here, if a trial has already measured it."""


class Iterate(NamedTuple):
    """A state that has been accepted, with the estimate from which the next step is taken."""

    family: Family
    params: Params
    estimate: Estimate
    objective: Objective | None
    """None if the estimate came from one of Pyro's losses, which can make no trials."""

    def retract(self, step: Tensor) -> State:
        params, scale = self.params, self.estimate.param_scale
        if scale is not None:
            changes = by_param(self.estimate.param_part(step) * scale, params)
            params = {name: value + changes[name] for name, value in params.items()}
        return State(self.family.retract(step), params)


@dataclass(frozen=True, eq=False)
class Objective:
    density: Density
    estimator: Estimator
    max_fraction: float = math.inf
    """The most of a proposed step that may be taken. `fit` lowers it to average out noise."""
    param_scale: Tensor | None = None
    num_steps: int = 0

    def evaluate(self, state: State) -> Iterate:
        estimate_at = partial(self.estimator.estimate, density=self.density)
        with self.density.at_params(state.params):
            family, estimate = state.family.estimate(
                self.density, estimate_at, is_noisy=self.estimator.resample
            )
        if self.param_scale is not None:
            gradient = estimate.gradient.clone()
            estimate.param_part(gradient).mul_(self.param_scale)
            estimate = replace(estimate, gradient=gradient, param_scale=self.param_scale)
        return Iterate(family, state.params, estimate, self)

    def begin_step(self, state: State) -> tuple[Objective, Iterate]:
        """Accept a state. The objective moves on to a new minibatch, if it is on minibatches."""
        density, known = self.density, state.estimate
        if density.plan.is_random:
            density, known = density.with_seed(new_seed()), None
        scale = self._param_scale_at(state, density)
        objective = replace(self, density=density, param_scale=scale, num_steps=self.num_steps + 1)
        if known is not None and known.param_scale is scale and self.estimator.is_current(known):
            iterate = Iterate(state.family, state.params, known, objective)
        else:
            iterate = objective.evaluate(state)
        self.estimator.accept(iterate.estimate.gaussian)
        if not iterate.estimate.is_finite:
            with density.at_params(state.params):
                iterate = iterate._replace(estimate=_retreat(iterate.estimate, density))
        return objective, iterate

    def _param_scale_at(self, state: State, density: Density) -> Tensor | None:
        old, q = self.param_scale, state.family.gaussian
        if not density.params or self.num_steps % REVIEW_INTERVAL:
            return old
        with seeded(self.num_steps), density.at_params(state.params):
            x = q.unwhiten(antithetic(8, q.loc))[: density.plan.chunk]
            # One run of any simulators is enough to find a scale.
            new = param_scales(density, q.loc[None] if density.layout.calls else x)
        # A new scale costs the optimiser its memory, so one within a factor of 2 is not worth it.
        return old if old is not None and (new / old).log2().abs().max() < 1 else new


def _retreat(estimate: Estimate, density: Density) -> Estimate:
    """Too many draws had no density. If the mean has one, the way back is to narrow."""
    q = estimate.gaussian
    centre = density.evaluate(q.loc[None], q.loc.new_ones(1))
    if not (centre.values.sum() + centre.param_gradient.sum()).isfinite():
        density.explain(q.loc, "at the guide's mean")
    ones, gradient = identity_like(q.factor), torch.zeros_like(estimate.gradient)
    gradient[: q.size] = q.pack(torch.zeros_like(q.loc), -ones / SQRT2)
    narrower = Estimate(q, -math.inf, estimate.elbo_se, gradient, ones, noise=estimate.noise)
    return replace(narrower, param_scale=estimate.param_scale, draws=estimate.draws)
