"""An `Optimiser` as one of Pyro's."""

from collections.abc import Iterable
from copy import deepcopy
from dataclasses import replace
from typing import Any, ClassVar, cast

import pyro
import torch
from pyro.optim import PyroOptim
from torch import Tensor

from ..approx.posterior import Posterior
from ..infer.controls import Control, Rate
from ..infer.directions import Adam, Direction
from ..infer.step import Optimiser, Outcome
from ..private_api import waiting_state
from .guides.base import FamilyGuide, PendingStep
from .store import guide_of

# Params that come with a gradient alone take Adam steps of at most this size.
PLAIN_PARAM_LR = 0.1


class NaturalOptimizer(PyroOptim):
    """Moves our guides in their local coordinates, and any other param by Adam.

    :param max_covariance_log_step: The most that a step may change the log of the variance in any
        direction.
    :param max_mean_step: The most that a first step may move the mean, in sds.
    """

    needs_objective: ClassVar[bool] = False
    """Whether gradients alone, as Pyro's losses leave them, are too little."""

    def __init__(self, direction: Direction, control: Control) -> None:
        super().__init__(torch.optim.Adam, {})
        self.initial = Optimiser(direction, control)
        self.last_step: Outcome | None = None
        self._optimisers: dict[object, tuple[str, Optimiser]] = {}
        """For each guide and each other param, its name and its optimiser."""

    def __call__(self, params: Iterable[Tensor], *args: Any, **kwargs: Any) -> None:
        plain = set(params)
        for guide in {owner.core for owner in map(guide_of, plain) if owner is not None}:
            pending, guide.pending = guide.pending or self._from_gradients(guide), None
            plain -= {*guide.parameters(), *pending.params.values()}
            outcome = self._optimiser(guide, guide.prefix, self.initial).step(pending.start)
            pending.finish(outcome.state)
            self._optimisers[guide] = guide.prefix, cast(Optimiser, outcome.optimiser)
            self.last_step = outcome
        for leaf in plain:
            self._step_plain(leaf)

    @torch.no_grad()
    def _step_plain(self, leaf: Tensor) -> None:
        if leaf.grad is None:
            return
        name = pyro.get_param_store().param_name(leaf)
        _require_finite(leaf.grad, name)
        own = self._optimiser(leaf, name, Optimiser(Adam(), Rate(lr=PLAIN_PARAM_LR)))
        adam, rate = cast(Adam, own.direction), cast(Rate, own.control)
        leaf -= rate.lr * rate.share(leaf.grad) ** 0.5 * adam.normalise(leaf.grad)
        self._optimisers[leaf] = name, own

    def _from_gradients(self, guide: FamilyGuide) -> PendingStep:
        if self.needs_objective:
            raise TypeError(
                f"{type(self).__name__} needs curvature and trial values, which Pyro's losses and "
                "composite guides do not give. Use PathwiseELBO with a single guide, or use "
                "NaturalGradient or NaturalAdam."
            )
        start = guide.from_gradients()
        _require_finite(start.estimate.gradient, guide.prefix)
        return PendingStep(start, {}, lambda state: guide.write(Posterior(state.family)))

    def _optimiser(self, key: object, name: str, initial: Optimiser) -> Optimiser:
        if (saved := waiting_state(self).pop(name, None)) is None:
            return self._optimisers.get(key, (name, initial))[1]
        direction, control = (deepcopy(state) for state in saved)
        return Optimiser(
            replace(initial.direction, **direction), replace(initial.control, **control), initial
        )

    def get_state(self) -> dict[str, Any]:
        live = {n: [vars(own.direction), vars(own.control)] for n, own in self._optimisers.values()}
        return deepcopy(live | waiting_state(self))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_optimisers": {}, "last_step": None, "state": self.get_state()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        saved = state.pop("state")
        self.__dict__.update(state)
        self.set_state(saved)

    def load(self, filename: str, map_location: Any = None) -> None:
        """Load the state that `save` wrote. Unlike Pyro's, this runs no code from the file."""
        self.set_state(torch.load(filename, map_location=map_location, weights_only=True))


def _require_finite(gradient: Tensor, name: str) -> None:
    if not gradient.isfinite().all():
        raise ValueError(
            f"The gradient of {name!r} is not finite, so it was left as it was. Check the data for "
            "NaN, or use PathwiseELBO, which names the site at fault."
        )
