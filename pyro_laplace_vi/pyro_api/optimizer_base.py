"""The one loop that joins a direction and a control, as a Pyro optimiser."""

import math
from collections.abc import Iterable
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import pyro
import torch
from pyro.optim import PyroOptim
from torch import Tensor

from ..gaussian.estimate import Estimate
from ..infer.controls import Control, Rate
from ..infer.directions import Adam, Direction
from .guides.base import BaseGuide
from .store import guide_of

# Params that come with a gradient alone take Adam steps of at most this size.
PLAIN_PARAM_LR = 0.1


class StepInfo(NamedTuple):
    """What a step on a guide saw and did."""

    estimate: Estimate
    proposal: Tensor
    fraction: float


class Stepper(NamedTuple):
    direction: Any
    control: Any


class NaturalOptimizer(PyroOptim):
    """Moves our guides in their local coordinates, and any other param by Adam."""

    needs_objective: ClassVar[bool] = False
    """Whether gradients alone, as Pyro's losses leave them, are too little."""

    def __init__(self, direction: Direction, control: Control) -> None:
        super().__init__(torch.optim.Adam, {})
        self._template = Stepper(direction, control)
        self._steppers: dict[Any, tuple[str, Stepper]] = {}
        self.last_step: StepInfo | None = None

    def __call__(self, params: Iterable[Tensor], *args: Any, **kwargs: Any) -> None:
        plain = set(params)
        for guide in {owner.core for owner in map(guide_of, plain) if owner is not None}:
            objective, guide.objective = guide.objective, None
            if objective is None:
                objective = self._from_gradients(guide)
            else:
                plain -= set(objective.density.params.values())
            plain -= set(guide.leaves().values())
            self.step_on(objective)
        for leaf in plain:
            self._step_plain(leaf)

    def step_on(self, objective: Any) -> StepInfo:
        """Take one step from the objective's latest estimate."""
        guide = objective.guide
        stepper = self._stepper(guide, guide._pyro_name, self._template)
        self.last_step = self._step(stepper, objective)
        return self.last_step

    def _step(self, stepper: Stepper, objective: Any) -> StepInfo:
        estimate = objective.latest
        proposal = stepper.direction.propose(estimate)

        def move(fraction: float, with_substeps: bool = True) -> None:
            objective.move(estimate, fraction * proposal)
            if with_substeps and (substeps := objective.substeps()) is not None:
                count, cheap = substeps
                inner = deepcopy(self._template)  # The same settings, and none of the state.
                for _ in range(count):
                    cheap.begin_step()
                    self._step(inner, cheap)

        fraction = stepper.control.take(objective, estimate, proposal, move)
        stepper.direction.taken(fraction * proposal if fraction else None)
        return StepInfo(estimate, proposal, fraction)

    @torch.no_grad()
    def _step_plain(self, leaf: Tensor) -> None:
        if leaf.grad is None:
            return
        name = pyro.get_param_store().param_name(leaf)
        _require_finite(leaf.grad, name)
        adam, rate = self._stepper(leaf, name, Stepper(Adam(), Rate(lr=PLAIN_PARAM_LR)))
        leaf -= rate.lr * rate.share(leaf.grad) ** 0.5 * adam.normalise(leaf.grad)

    def _from_gradients(self, guide: BaseGuide) -> "_Gradients":
        if self.needs_objective:
            raise TypeError(
                f"{type(self).__name__} needs curvature and trial values, which Pyro's losses and "
                "composite guides do not give. Use PathwiseELBO with a single guide, or use "
                "NaturalGradient or NaturalAdam."
            )
        estimate = guide.from_gradients()
        _require_finite(estimate.gradient, guide._pyro_name)
        return _Gradients(guide, estimate)

    def _stepper(self, key: Any, name: str, template: Stepper) -> Stepper:
        if key not in self._steppers:
            self._steppers[key] = name, deepcopy(template)
        stepper = self._steppers[key][1]
        for part, state in zip(stepper, self._state_waiting_to_be_consumed.pop(name, ())):
            vars(part).update(deepcopy(state))
        return stepper

    def get_state(self) -> dict[str, Any]:
        steppers = self._steppers.values()
        live = {name: [vars(part) for part in stepper] for name, stepper in steppers}
        return deepcopy(live | self._state_waiting_to_be_consumed)

    def __getstate__(self) -> dict[str, Any]:
        waiting = self.get_state()
        return {
            **vars(self),
            "_steppers": {},
            "last_step": None,
            "_state_waiting_to_be_consumed": waiting,
        }

    def load(self, filename: str, map_location: Any = None) -> None:
        """Load the state that `save` wrote. Unlike Pyro's, this runs no code from the file."""
        self.set_state(torch.load(filename, map_location=map_location, weights_only=True))


@dataclass
class _Gradients:
    """The part of an objective that can be rebuilt from gradients."""

    guide: BaseGuide
    latest: Estimate
    needs_trials = False
    max_fraction = math.inf

    def move(self, estimate: Estimate, step: Tensor) -> None:
        self.guide.take(estimate, step)

    def substeps(self) -> None:
        return None


def _require_finite(gradient: Tensor, name: str) -> None:
    if not gradient.isfinite().all():
        raise ValueError(
            f"The gradient of {name!r} is not finite, so it was left as it was. Check the data for "
            "NaN, or use PathwiseELBO, which names the site at fault."
        )
