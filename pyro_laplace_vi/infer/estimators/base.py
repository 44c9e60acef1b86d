"""What our losses share: binding to a model, and speaking Pyro's ELBO interface."""

import math
from abc import abstractmethod
from typing import Any

import torch
from pyro import poutine
from pyro.infer import Trace_ELBO
from torch import Tensor

from ...gaussian.estimate import Estimate
from ...gaussian.families import Gaussian
from ...model.density import Density
from ...model.handlers import refuse_enclosing_handlers
from ...model.program import Model, Program
from ...pyro_api.guides.base import BaseGuide
from ..objective import Objective

# Up to this share of draws may have no density, as where a Gaussian tail crosses a hard limit.
MAX_INVALID_SHARE = 0.05


class BatchedELBO(Trace_ELBO):
    """A loss that evaluates the model on all particles at once.

    With a guide that is not one of ours it is `Trace_ELBO`.
    """

    resample = True
    """Whether each estimate takes new draws."""

    def __init__(self, num_particles: int, **options: Any) -> None:
        if not isinstance(num_particles, int) or num_particles < 1:
            raise ValueError(f"num_particles must be a positive integer, not {num_particles!r}.")
        super().__init__(num_particles=num_particles, **options)
        self._objective: Objective | None = None
        self._density: Density | None = None
        self._model: Model | None = None
        self._signature: list[Any] = []

    @abstractmethod
    def estimate(self, gaussian: Gaussian, density: Density, *, learn: bool = True) -> Estimate:
        """The ELBO at a Gaussian, with the gradient by the model's params in their own units.

        Without `learn`, the evaluations leave no trace in later estimates.
        """

    def accept(self, gaussian: Gaussian) -> None:
        """A step is about to be taken from here."""

    def substeps(self, step: int) -> tuple[int, Any, Density] | None:
        """How many cheap steps should follow this one, on which loss and which density."""
        return None

    def redraw(self, num_particles: int) -> None:
        """Use this many new draws from now on."""
        self.num_particles = num_particles
        if self._objective is not None:
            self._objective.forget()

    def restart(self) -> None:
        """Forget what was learned about the log joint, which has changed."""

    def make_density(self, program: Program, guide: BaseGuide, last: Density | None) -> Density:
        """`last` is the density of a call with arguments of the same shapes, if there was one."""
        return Density(program, guide.layout, guide.centre(), last)

    def check_model(self, density: Density, guide: BaseGuide) -> None:
        """Refuse a model that this loss would get wrong. `fit` makes its own check."""

    def bind(self, program: Program, guide: BaseGuide, density: Density | None = None) -> Objective:
        """The objective for a call: the last one, if the call is the same."""
        refuse_enclosing_handlers(type(self).__name__)
        guide.set_up(*program.args, **program.kwargs)
        guide.announce_params()
        last, signature = self._objective, program.signature
        if last is None or last.guide is not guide.core or self._model != program.model or density:
            self._objective = None
            if density is None:
                self.check_model(density := self.make_density(program, guide, None), guide)
            self._density = density
            last = self._objective = Objective(
                guide.core, guide.marginal(self._density, is_noisy=self.resample), self
            )
            self.restart()
        elif signature != self._signature:
            alike = [key[0] for key in signature] == [key[0] for key in self._signature]
            self._density = self.make_density(program, guide, self._density if alike else None)
            last.density = guide.marginal(self._density, is_noisy=self.resample)
            last.forget()
            self.restart()
        self._model, self._signature = program.model, signature
        assert self._density is not None
        self._density.plan.batcher.copies.clear()
        return last

    def loss(self, model: Model, guide: Any, *args: Any, **kwargs: Any) -> float:
        if not isinstance(guide, BaseGuide):
            return super().loss(model, guide, *args, **kwargs)
        if self.bind(Program(model, args, kwargs), guide).density.plan.subsampled:
            guide.refresh()
        assert self._density is not None
        return -self.estimate(guide.gaussian(), guide.marginal(self._density), learn=False).elbo

    def differentiable_loss(self, model: Model, guide: Any, *args: Any, **kwargs: Any) -> Tensor:
        if not isinstance(guide, BaseGuide):
            return super().differentiable_loss(model, guide, *args, **kwargs)
        objective = self.bind(Program(model, args, kwargs), guide)
        guide.refresh()
        estimate = objective.begin_step()
        guide.core.objective = objective
        _announce(objective.density.params)
        return objective.surrogate(estimate)

    def loss_and_grads(self, model: Model, guide: Any, *args: Any, **kwargs: Any) -> float:
        if not isinstance(guide, BaseGuide):
            return super().loss_and_grads(model, guide, *args, **kwargs)
        with torch.enable_grad():
            loss = self.differentiable_loss(model, guide, *args, **kwargs)
            loss.backward()
        return loss.item()

    def __getstate__(self) -> dict[str, Any]:
        return {
            **vars(self),
            "_objective": None,
            "_density": None,
            "_model": None,
            "_signature": [],
        }


def _announce(params: dict[str, Tensor]) -> None:
    # A step that reuses the last trial does not run the model, and `SVI` must still see its params.
    for name, leaf in params.items():
        view = leaf.view_as(leaf)
        view.unconstrained = lambda leaf=leaf: leaf  # type: ignore[attr-defined]
        poutine.runtime.effectful(lambda _, view=view: view, type="param")(name, name=name)


def standard_error(signal: Tensor) -> float:
    return float(signal.std()) / math.sqrt(len(signal)) if len(signal) > 1 else 0.0


def fill_invalid(log_ratios: Tensor, weights: Tensor) -> Tensor:
    """Give rare draws that have no density the worst log ratio among the others."""
    valid = log_ratios.isfinite()
    if valid.all() or (weights * ~valid).mean() > MAX_INVALID_SHARE:
        return log_ratios
    return torch.where(valid, log_ratios, log_ratios[valid].min())
