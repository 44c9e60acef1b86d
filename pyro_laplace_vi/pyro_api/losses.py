"""The estimators as Pyro losses."""

from dataclasses import dataclass, replace
from functools import partial
from inspect import Parameter, Signature, signature
from typing import Any, ClassVar

import torch
from pyro import poutine
from pyro.infer import Trace_ELBO
from torch import Tensor

from ..approx.posterior import Posterior
from ..errors import ModelError
from ..infer.estimators.base import Estimator
from ..infer.estimators.multifidelity import MultifidelityEstimator
from ..infer.estimators.pathwise import PathwiseEstimator
from ..infer.estimators.score import ScoreEstimator
from ..infer.objective import Iterate, Objective, State
from ..infer.params import by_param
from ..model.density import Params, assign
from ..model.gradient_check import has_true_gradients_near, wrong_gradients
from ..model.handlers import refuse_enclosing_handlers
from ..model.joint import Joint
from ..model.program import Model, Program
from ..private_api import version_of
from ..simulators.simulator import no_gradients
from .guides.base import BaseGuide, PendingStep

# The arguments of Pyro's own loss that can matter.
TRACE_OPTIONS = (
    "max_plate_nesting",
    "vectorize_particles",
    "strict_enumeration_warning",
    "retain_graph",
)


def _whole_signature(loss: Any) -> Signature:
    """What `help` and Jupyter show: the arguments that each `**options` passes on to a base."""
    own, *bases = (signature(kind.__init__) for kind in loss.__mro__ if issubclass(kind, Estimator))
    found = dict(own.parameters)
    inherited = [parameter for base in bases for parameter in base.parameters.values()]
    for parameter in [
        *inherited,
        *map(signature(Trace_ELBO).parameters.__getitem__, TRACE_OPTIONS),
    ]:
        found.setdefault(parameter.name, parameter.replace(kind=Parameter.KEYWORD_ONLY))
    return Signature([found[name] for name in found if name not in ("self", "options")])


class BatchedELBO(Estimator, Trace_ELBO):
    """A loss that evaluates the model on all particles at once.

    With a guide that is not one of ours it is `Trace_ELBO`.

    :param max_plate_nesting, vectorize_particles, strict_enumeration_warning, retain_graph: As for
        `Trace_ELBO`. They apply only to a guide that is not one of ours.
    """

    _binding: _Binding | None = None
    __signature__: ClassVar[Signature]

    def __init_subclass__(cls) -> None:
        cls.__signature__ = _whole_signature(cls)

    def _joint_for(self, guide: BaseGuide, joint: Joint, is_first: bool) -> Joint:
        """The density that this loss uses for a call. It refuses one that it would get wrong."""
        return joint

    def _bind(self, program: Program, guide: BaseGuide) -> _Binding:
        refuse_enclosing_handlers(type(self).__name__)
        guide.set_up(*program.args, **program.kwargs)
        guide.announce_params()
        joint, last = guide.see(program), self._binding
        if last is not None and (last.guide is not guide or last.model != program.model):
            last = None
        joint = self._joint_for(guide, joint, is_first=last is None)
        if last is None or not joint.program.is_same_data(last.joint.program):
            self.restart()
        if last is None or joint is not last.joint:
            objective = Objective(joint, self) if last is None else last.objective
            last = self._binding = _Binding(guide, program.model, joint, objective)
        return last

    def loss(self, model: Model, guide: Any, *args: Any, **kwargs: Any) -> float:
        if not isinstance(guide, BaseGuide):
            return super().loss(model, guide, *args, **kwargs)
        joint = self._bind(Program(model, args, kwargs), guide).joint
        density = guide.training_density(joint, is_noisy=False)
        return -self.estimate(guide.gaussian(), density, learn=False).elbo

    def differentiable_loss(self, model: Model, guide: Any, *args: Any, **kwargs: Any) -> Tensor:
        if not isinstance(guide, BaseGuide):
            return super().differentiable_loss(model, guide, *args, **kwargs)
        binding = self._bind(Program(model, args, kwargs), guide)
        guide.core.pending = pending = binding.begin_step()
        _announce(binding.joint.params)
        return surrogate_loss(guide, pending.start, pending.params)

    def loss_and_grads(self, model: Model, guide: Any, *args: Any, **kwargs: Any) -> float:
        if not isinstance(guide, BaseGuide):
            return super().loss_and_grads(model, guide, *args, **kwargs)
        with torch.enable_grad():
            loss = self.differentiable_loss(model, guide, *args, **kwargs)
            loss.backward()
        return loss.item()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_binding": None}


class PathwiseELBO(PathwiseEstimator, BatchedELBO):
    """The reparameterised ELBO, from antithetic quasi-random draws evaluated as one batch.

    :param num_particles: Draws for each estimate, rounded up to an even number.
    :param resample: If false, every estimate uses the same draws, adjusted to have unit
        covariance. The ELBO is then a smooth function, and exact on a Gaussian posterior.
    """

    def _joint_for(self, guide: BaseGuide, joint: Joint, is_first: bool) -> Joint:
        if joint.layout.calls:
            raise no_gradients(joint.simulators[0].name)
        if not joint.has_gradients:
            raise ModelError(
                "The model leaves PyTorch, as with .numpy(), so it has no gradients. Use "
                "fit(model) or ScoreELBO, and wrap the solver in a Simulator."
            )
        if is_first and not has_true_gradients_near(joint, guide.centre()):
            raise wrong_gradients()
        return joint


class ScoreELBO(ScoreEstimator, BatchedELBO):
    """The score-function ELBO, for models without gradients.

    :param num_particles: Evaluations of the model for each estimate.
    :param entropy: "joint" puts -log q in the signal, so that the noise vanishes at the exact
        posterior. "analytic" adds the entropy's gradient in closed form.
    :param baseline: "loo" is the mean of the other signals. "optimal" weights them by the squared
        length of their scores. "none" is zero.
    :param sampling: "monte_carlo" or "sobol".
    :param control_variate: Whether to subtract a quadratic fitted to earlier evaluations, and add
        its part back in closed form. The expectation is the same, and the noise far less.
    """

    def _joint_for(self, guide: BaseGuide, joint: Joint, is_first: bool) -> Joint:
        # A minibatch's noise would swamp the differences between draws.
        draws_rows = set(joint.plan.subsampled) - joint.given_rows.keys()
        return (guide.data.whole() if draws_rows else None) or joint


class MultifidelityELBO(MultifidelityEstimator, ScoreELBO):
    """`ScoreELBO` for a model with a `Simulator`, corrected by many cheap ROM evaluations.

    The estimate is unbiased however poor the ROM is.

    :param num_particles: Simulator runs for each estimate.
    :param num_rom_particles: Further draws at which only the ROM is evaluated.
    :param coefficient: How the ROM's correction to the gradient is weighted: by a fitted "scalar",
        "componentwise" or "matrix" coefficient, or by a fixed number.
    :param rom_tolerance: The ROM is rebuilt once its error in the log likelihood, as an sd over a
        batch, passes this many nats.
    :param rom_history: Train on this many of the latest batches. By default, on all of them.
    :param num_rom_substeps: Optimiser steps on the ROM alone, added to each step.
    :param rom_substep_start: The first step, counted from 0, that has them.
    :param rom_substep_end: The first step that no longer has them.
    """

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "surrogate": None, "_pending": []}


@dataclass(eq=False)
class _Binding:
    """A loss's place in a stock loop: what one call of `svi.step` leaves for the next."""

    guide: BaseGuide
    model: Model
    joint: Joint
    objective: Objective
    last: tuple[State, list[Any]] | None = None
    """Where our optimiser's last step led, and the versions of the tensors that it wrote."""

    def begin_step(self) -> PendingStep:
        core, last, self.last = self.guide.core, self.last, None
        is_noisy = self.objective.estimator.resample
        density = self.guide.training_density(self.joint, is_noisy=is_noisy)
        params = self.guide.param_leaves(density)
        is_unchanged = last is not None and last[1] == self._versions(params)
        state = last[0] if last and is_unchanged else read_state(self.guide, params)
        self.objective, start = replace(self.objective, density=density).begin_step(state)
        if start.family is not state.family:  # It has learned from the data.
            core.write(Posterior(start.family))
        return PendingStep(start, params, partial(self._finish, params))

    def _finish(self, params: Params, state: State) -> None:
        self.guide.core.write(Posterior(state.family))
        assign(params, state.params)
        self.last = state, self._versions(params)

    def _versions(self, params: Params) -> list[Any]:
        leaves = [*(leaf for leaf, _ in self.guide.core.own_params().values()), *params.values()]
        return [(leaf.data_ptr(), version_of(leaf)) for leaf in leaves]


def read_state(guide: BaseGuide, params: Params) -> State:
    return State(
        guide.core.family(), {name: leaf.detach().clone() for name, leaf in params.items()}
    )


def surrogate_loss(guide: BaseGuide, start: Iterate, params: Params) -> Tensor:
    """A scalar with the loss as its value, and the loss's gradients by all tensors."""
    linear, estimate = guide.core.linearised(start), start.estimate
    if estimate.param_scale is not None:
        slopes = by_param(estimate.param_part(estimate.gradient) / estimate.param_scale, params)
        linear = linear + sum((leaf * slopes[name]).sum() for name, leaf in params.items())
    return linear.detach() - linear - estimate.elbo


def _announce(params: Params) -> None:
    # A step that reuses the last trial does not run the model, and `SVI` must still see its params.
    for name, leaf in params.items():
        view = leaf.view_as(leaf)
        view.unconstrained = lambda leaf=leaf: leaf  # type: ignore[attr-defined]
        poutine.runtime.effectful(lambda _, view=view: view, type="param")(name, name=name)
