"""One call from a model to its posterior."""

import warnings
from collections.abc import Callable
from typing import Any

import pyro
import torch
from pyro.infer import SVI
from pyro.optim import PyroOptim
from tqdm.auto import tqdm

from ..elbo.base import BatchedELBO
from ..elbo.objective import Objective
from ..elbo.pathwise import PathwiseELBO
from ..errors import ConvergenceWarning, ModelError
from ..gaussian.families import FullGaussian, Gaussian
from ..guides import store
from ..guides.gaussian import AutoFullCovariance, GaussianGuide
from ..optim.base import NaturalOptimizer, StepInfo
from ..optim.optimizers import NaturalGradient, NaturalQuasiNewton
from ..target.checks import check_parameters
from ..target.program import Model, Program
from ..target.seeding import new_seed, seeded
from ..target.target import Target
from .result import Result, Step
from .start import find_start
from .status import EXPLANATIONS, Status
from .stopping import FixedDraws, FreshDraws, StoppingRule, runaway

Callback = Callable[[Step], Any]

# The draws that test the answer also refine it, so a cheap model gets this many numbers' worth.
TEST_WORK = 2**20
MAX_HISTORY_NUMBERS = 2**25
RUNAWAY_INTERVAL = 25


def fit(
    model: Model,
    *args: Any,
    model_kwargs: dict[str, Any] | None = None,
    guide: GaussianGuide | None = None,
    loss: Any = None,
    optim: PyroOptim | None = None,
    seed: int | None = None,
    max_steps: int = 1000,
    callback: Callback | None = None,
    progress: bool = True,
) -> Result:
    """Fit `model(*args, **model_kwargs)` and return its approximate posterior.

    :param guide: One of this package's guides. One that has been trained carries on from there.
    :param loss: By default `PathwiseELBO`, with as many draws as the posterior turns out to need.
    :param optim: By default `NaturalQuasiNewton`.
    :param seed: Makes the fit repeatable. By default it is drawn from torch's global generator,
        which is otherwise left alone.
    :param callback: Called with each `Step`. If it returns True, the fit stops.
    :param progress: Whether to show a progress bar.
    """
    if not (guide is None or isinstance(guide, GaussianGuide)):
        raise TypeError(
            f"fit needs an instance of one of this package's guides, not {guide!r}. Pass "
            "guide=AutoFullCovariance(model), or train other guides in a pyro.infer.SVI loop."
        )
    seed = new_seed() if seed is None else seed
    with seeded(seed), torch.enable_grad():
        guide = AutoFullCovariance(model) if guide is None else guide
        explore = guide.prototype_trace is None and not guide.has_given_start
        target = _set_up(Program(model, args, model_kwargs or {}), guide)
        run = _Run(guide, target, loss, optim)
        try:
            with tqdm(desc="fit", unit=" steps", disable=not progress, leave=False) as bar:
                status = run.optimise(explore, max_steps, callback, bar)
        except KeyboardInterrupt:
            status = Status.INTERRUPTED
            guide.move_to(run.last_good)
        sampling_seed = new_seed()
    message = EXPLANATIONS[status].format(site=guide.layout.site_of(run.culprit))
    if status not in (Status.CONVERGED, Status.STOPPED):
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    return Result(guide, status, message, run.history, 0, target, sampling_seed)


def _set_up(program: Program, guide: GaussianGuide) -> Target:
    """Set the guide up on all rows of the data, with the model's params as its own."""
    fresh = guide.prototype_trace is None
    with store.without_earlier_fits():
        if fresh:
            program = _set_up_guide(program, guide)
        guide.leaves()
        target = _target(program, guide)
    for name in target.params:
        if (entry := store.stored(name)) is not None:
            guide.model_params[name] = entry
    guide.leaves()
    return target


def _set_up_guide(program: Program, guide: GaussianGuide) -> Program:
    # A fit must not depend on what an earlier guide of the same name left in the store.
    for name in [n for n in pyro.get_param_store() if n.startswith(f"{guide._pyro_name}.")]:
        del pyro.get_param_store()[name]
    try:
        guide.set_up(*program.args, **program.kwargs)
    except (TypeError, ValueError, AttributeError, RuntimeError):
        if (converted := program.with_tensors()).has_same_inputs(program):
            raise
        program = converted
        guide.set_up(*program.args, **program.kwargs)
    return program


def _target(program: Program, guide: GaussianGuide) -> Target:
    target = Target(program, guide.layout, guide.gaussian().loc)
    if target.plan.subsampled:
        try:
            target = Target(program.on_all_rows(), guide.layout, guide.gaussian().loc)
        except (RuntimeError, ValueError, IndexError) as error:
            raise ModelError(
                f"fit uses all rows of the subsampled plate {target.plan.subsampled[0]!r}, and the "
                "model fails on them. Pass it all the data and index that with the indices that "
                "the plate yields, or train on minibatches in a pyro.infer.SVI loop."
            ) from error
    if target.plan.is_random:
        raise ModelError(
            "The model draws random numbers outside its sample sites, as dropout, a hand-made "
            "minibatch or a blocked site does, so it has no fixed density. Make them sample sites "
            "or a plate's subsample_size, or train in a pyro.infer.SVI loop."
        )
    return target


class _Run:
    """The loop of one fit."""

    def __init__(self, guide: GaussianGuide, target: Target, loss: Any, optim: Any) -> None:
        self.guide, self.target = guide, target
        self.last_good = guide.gaussian()
        self.history: list[Step] = []
        self.culprit = 0
        fixed = loss is None and (optim is None or isinstance(optim, NaturalQuasiNewton))
        particles = _first_particles(self.last_good, target)
        self.loss = PathwiseELBO(particles, resample=not fixed) if loss is None else loss
        # Pyro's losses cannot say how far the optimum is, so one of ours is asked beside them.
        self.judge = self.loss if isinstance(self.loss, BatchedELBO) else PathwiseELBO(particles)
        self.fixed = not getattr(self.loss, "resample", True)
        if optim is None:
            optim = NaturalQuasiNewton() if self.fixed else NaturalGradient()
        self.optim = optim

    def optimise(
        self, explore: bool, max_steps: int, callback: Callback | None, bar: tqdm
    ) -> Status:
        guide, program = self.guide, self.target.program
        initial = self.last_good
        self.last_good = find_start(self.target, self.last_good, explore=explore)
        guide.move_to(self.last_good)
        objective = self.judge.bind(program, guide, self.target)
        rule: StoppingRule = FreshDraws(self.judge, self.last_good)
        if self.fixed:
            work = TEST_WORK + self.target.plan.overhead
            rule = FixedDraws(self.judge, self.last_good, _affordable(work, self.target, 2**14))
        svi = SVI(program.model, guide, self.optim, self.loss)
        for _ in range(max_steps):
            svi.step(*program.args, **program.kwargs)
            info, particles = self._info(objective), self.judge.num_particles
            status = rule.check(info)
            self.culprit = rule.culprit
            step = self._record(objective, info, rule, particles)
            bar.set_postfix(elbo=step.elbo, remaining=step.remaining, refresh=False)
            bar.update()
            with seeded(new_seed()):  # Whatever the callback draws, the fit stays the same.
                stop = callback is not None and callback(step)
            if status is Status.CONVERGED:
                check_parameters(program, guide.layout, step.loc)
            elif status in (Status.STALLED, Status.NOISY) or step.step % RUNAWAY_INTERVAL == 0:
                if (culprit := runaway(self.target, initial, self.last_good)) is not None:
                    status, self.culprit = Status.IMPROPER, culprit
            if status is not None:
                return status
            if stop is True:
                return Status.STOPPED
        return Status.MAX_STEPS

    def _info(self, objective: Objective) -> StepInfo:
        ours = self.judge is self.loss
        if ours and isinstance(self.optim, NaturalOptimizer) and self.optim.last_step:
            return self.optim.last_step
        estimate = objective.latest if ours and objective.latest else objective.begin_step()
        return StepInfo(estimate, estimate.gradient, float("nan"))

    def _record(
        self, objective: Objective, info: StepInfo, rule: StoppingRule, particles: int
    ) -> Step:
        q = self.last_good = self.guide.gaussian()
        latest = objective.latest or info.estimate
        room = q.dim**2 * (len(self.history) + 1) <= MAX_HISTORY_NUMBERS
        self.history.append(
            Step(
                step=len(self.history) + 1,
                elbo=latest.elbo,
                elbo_se=latest.elbo_se,
                loc=q.loc,
                sd=q.sd,
                scale_tril=q.scale_tril if room else None,
                step_size=info.fraction,
                remaining=rule.remaining,
                num_particles=particles,
                num_runs=0,
            )
        )
        return self.history[-1]


def _first_particles(gaussian: Gaussian, target: Target) -> int:
    """Enough draws to see every direction, or more if they cost next to nothing."""
    needed = (
        2 * (gaussian.dim + 6) if isinstance(gaussian, FullGaussian) or gaussian.dim <= 500 else 32
    )
    return max(needed, 32, _affordable(target.plan.overhead, target, 1024))


def _affordable(work: int, target: Target, most: int) -> int:
    """The largest power of two of draws that stays within `work`."""
    return min(2 ** (work // target.plan.work).bit_length() // 2, most)
