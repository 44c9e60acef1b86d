"""One call from a model to its posterior."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from copy import copy, deepcopy
from functools import partial
from typing import Any, Never
from weakref import WeakSet

import pyro
import torch
from pyro.infer import ELBO
from pyro.optim import PyroOptim

from .approx.nested.posterior import Unsound
from .check.check import Check
from .check.diagnosis import Findings
from .errors import ConvergenceWarning, PoorFitWarning, refuse_keywords, require_positive
from .fitting.analysis import analyse
from .fitting.checkpoint import Checkpoint
from .fitting.choice import Nest
from .fitting.identity import describe
from .fitting.optimisation import Ending, Optimisation
from .fitting.problem import Callback, Problem, Settings
from .fitting.progress import ShowProgress, progress_line
from .infer.estimators.base import Estimator
from .infer.estimators.score import ScoreEstimator
from .infer.params import param_of
from .infer.status import EXPLANATIONS, Status
from .model.data import private_copy
from .model.handlers import refuse_enclosing_handlers
from .model.joint import Joint, OutputsChanged
from .model.misfit import is_misfit
from .model.program import Model, Program
from .model.threads import threads_for
from .private_api import tree_map
from .pyro_api.guides.base import BaseGuide
from .results.answer import Answer
from .results.categories import Categories
from .results.fitted_model import FittedModel
from .results.labels import Labels
from .results.result import Result
from .seeding import PROCESS_LOCK, new_seed, seeded
from .simulators.ledger import Ledger, OutOfRuns, current_ledger
from .storage.folder import Folder

# How often a fit may move on to a heavier mode.
MAX_MOVES = 5

Labeller = Callable[[Joint, Mapping[str, list[str]]], Labels]

_results: WeakSet[Result] = WeakSet()


def fit(
    model: Model,
    *args: Any,
    model_kwargs: dict[str, Any] | None = None,
    guide: BaseGuide | None = None,
    loss: ELBO | None = None,
    optim: PyroOptim | None = None,
    tolerance: float | None = None,
    correct: bool = True,
    coords: Mapping[str, Iterable[Any]] | None = None,
    dims: Mapping[str, Sequence[str]] | None = None,
    seed: int | None = None,
    max_steps: int = 1000,
    max_runs: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    callback: Callback | None = None,
    progress: bool = True,
    **misplaced: Never,
) -> Result:
    """Fit `model(*args, **model_kwargs)`, and return its posterior as a `Result`.

    The result keeps its own copy of each array, tensor and data frame that it was given, up to 33
    million numbers each. If other data that the model reads change later, its methods raise
    `ModelError`.

    :param model: A Pyro model.
    :param args: The model's arguments. NumPy arrays and pandas columns become tensors if it needs
        that, and columns of labels become integer codes.
    :param model_kwargs: The model's keyword arguments.
    :param guide: One of this package's guides. One that has been trained carries on from there, and
        an earlier result keeps a copy of it as it was. By default `AutoNestedLaplace` if the model
        has groups or a field, and else `AutoFullCovariance`.
    :param loss: By default, chosen by whether the model has gradients and simulators. The fit works
        on a copy.
    :param optim: By default, the one that suits the loss. The fit works on a copy.
    :param tolerance: The error aimed at: in sds for a mean, and as a log ratio for an sd. By
        default 0.1, or 0.2 for a model with a `Simulator` or without gradients.
    :param correct: Whether to go on from a guide that misses the tolerance, by importance sampling
        or Markov chains, until the answer is within it.
    :param coords: Labels for the entries of each plate or other dimension, by its name.
    :param dims: Names for the last dimensions of a site, where those are not plates.
    :param seed: Makes the fit repeatable. By default it is drawn from torch's global generator,
        which is otherwise left alone.
    :param max_steps: The most steps of the optimiser.
    :param max_runs: The most simulator runs to spend, or evaluations of a model without gradients.
    :param checkpoint: A folder that keeps every run and step. The same call resumes from it.
    :param callback: Called with each `Step`. If it returns True, the fit stops.
    :param progress: Whether a fit that lasts over a second shows its stage on one line.
    """
    refuse_keywords("fit", misplaced)
    if not (guide is None or isinstance(guide, BaseGuide)):
        raise TypeError(
            f"fit needs an instance of one of this package's guides, not {guide!r}. Pass "
            "guide=AutoFullCovariance(model), or train other guides in a pyro.infer.SVI loop."
        )
    require_positive(tolerance=tolerance, max_steps=max_steps, max_runs=max_runs)
    # Losses and optimisers learn as they go, so the fit works on copies.
    loss = deepcopy(loss) if isinstance(loss, Estimator) else copy(loss)
    with _open_fit(checkpoint, max_runs, seed) as ledger, progress_line(progress) as show:
        settings = Settings(loss, deepcopy(optim), tolerance, correct, max_steps, callback, show)
        for earlier in _results:
            if guide is not None:
                earlier.let_go_of(guide)
        program = Program(model, *tree_map(private_copy, (args, model_kwargs or {})))
        label = partial(Labels.of, coords=coords, dims=dims)
        result = _run_stages(program, guide, settings, ledger, label)
    if result.status not in (Status.CONVERGED, Status.STOPPED):
        warnings.warn(result.message, ConvergenceWarning, stacklevel=2)
    elif result.num_failures:
        warnings.warn(result.message, RuntimeWarning, stacklevel=2)
    if result.diagnosis is not None and result.diagnosis.adequate is False:
        warnings.warn(result.diagnosis.verdict, PoorFitWarning, stacklevel=2)
    _results.add(result)
    return result


def _run_stages(
    program: Program,
    guide: BaseGuide | None,
    settings: Settings,
    ledger: Ledger,
    label: Labeller,
) -> Result:
    """Analyse, optimise, wrap, check and correct. Go round again from any far heavier mode."""
    seed = new_seed()
    may_move = guide is None or (guide.prototype_trace is None and not guide.has_given_start)
    optimisation, ending, labels = _analyse_and_optimise(
        program, guide, settings, ledger, may_move, label
    )
    for moves in range(MAX_MOVES + 1):
        result = _wrap(optimisation, ending, program, labels, seed, has_moved=moves > 0)
        if not optimisation.problem.joint.layout.dim:  # There is no guide to check.
            result.diagnose()
            return result
        may_correct = optimisation.problem.corrects
        settings.show_progress("checking the guide", {})
        findings = _check(result, may_correct)
        if not (findings and findings.heavier_mode and may_move) or moves == MAX_MOVES:
            break
        optimisation.move_to(findings.heavier_mode)
        ending = optimisation.run()
    if findings and may_correct:
        _correct(result, settings.show_progress)
    return result


def _analyse_and_optimise(
    program: Program,
    guide: BaseGuide | None,
    settings: Settings,
    ledger: Ledger,
    explore: bool,
    label: Labeller,
) -> tuple[Optimisation, Ending, Labels]:
    """The first steps can show the analysis to be wrong, in two ways. It is then made again."""
    nesting = Nest.FIELD if settings.loss is settings.optim is None else Nest.BLOCKS
    if isinstance(settings.loss, ScoreEstimator):  # It takes no second derivatives.
        nesting = Nest.NOTHING
    may_reshape = guide is None or guide.prototype_trace is None
    while True:
        settings.show_progress("reading the model", {})
        analysis = analyse(program, guide, nesting=nesting)
        # A wrong label should not wait for the fit to end.
        categories = Categories.of(program, analysis.joint.program)
        categories.check_outcomes(analysis.joint)
        labels = label(analysis.joint, categories.labels_by_name())
        start = analysis.guide.read().on(analysis.joint)
        try:
            optimisation = Optimisation(Problem(analysis, settings, start, explore), ledger)
            return optimisation, optimisation.run(), labels
        except Unsound:  # The structure does not hold near the posterior.
            if guide is not None:
                raise
            nesting = Nest(nesting - 1)
        except OutputsChanged:  # The very first run was cut short, and the model did not notice.
            if not may_reshape:
                raise
            may_reshape, analysis.guide.prototype_trace = False, None
            ledger.start_over()


def _wrap(
    optimisation: Optimisation,
    ending: Ending,
    program: Program,
    labels: Labels,
    seed: int,
    has_moved: bool,
) -> Result:
    problem, history = optimisation.problem, optimisation.history
    (guide, joint, choice, *_), ledger, last = problem.analysis, history.ledger, history.last
    posterior, misfit, description = last.posterior, False, None
    if ending.status is not Status.INTERRUPTED:
        with suppress(KeyboardInterrupt, OutOfRuns), threads_for(joint):
            guide.adopt(posterior := posterior.completed(joint))
            if ending.status is Status.CONVERGED and last.paid.best_run is not None:
                misfit = is_misfit(joint, last.paid.best_run)
            if not ledger.counts_evaluations:
                description = describe(joint.plain, posterior.centre)
    if joint.layout.dim:
        site = posterior.marginal(joint).layout.site_of(ending.culprit)
    else:
        site = param_of(ending.culprit, joint.params)
    message = EXPLANATIONS[ending.status].format(site=site) + ledger.failures()
    move = "It began again from a heavier mode than the first that it found." * has_moved
    outcome = guide, ending.status, message, " ".join(filter(None, [choice, last.method, move]))
    check = Check(joint, problem.start.gaussian, problem.tolerance, last.paid, misfit)
    return Result(
        *outcome,
        history.steps,
        Answer(posterior, check),
        FittedModel.of(joint, description, program),
        ledger,
        seed,
        _labels=labels,
    )


def _check(result: Result, may_correct: bool) -> Findings | None:
    """Diagnose a guide that has converged, or that is near enough to be corrected."""
    is_near = may_correct and result.status in (Status.STALLED, Status.NOISY)
    with suppress(KeyboardInterrupt), Ledger().open():  # The check counts its own evaluations.
        return result.check_quickly() if result.converged or is_near else None
    return None


def _correct(result: Result, show_progress: ShowProgress) -> None:
    """Ctrl-C keeps the draws of the last whole round."""
    show_progress("correcting the guide", {})
    try:
        with closing(result.correct()) as rounds:
            for draws in rounds:
                figures = current_ledger().figures() | {"effective draws": round(draws.ess)}
                show_progress(f"correcting the guide by {draws.method}", figures)
    except KeyboardInterrupt:
        result.status, result.message = Status.INTERRUPTED, EXPLANATIONS[Status.INTERRUPTED]
    result.conclude()


@contextmanager
def _open_fit(
    checkpoint: str | os.PathLike[str] | None, max_runs: int | None, seed: int | None
) -> Iterator[Ledger]:
    """Set what a fit needs of the process, whatever the caller had set, and put it back after."""
    with ExitStack() as stack:
        ledger = Ledger(max_runs)
        if checkpoint is not None:
            stack.enter_context((folder := Folder(checkpoint)).locked())
            ledger = Checkpoint(folder, max_runs)
        ledger.counts_evaluations = True
        stack.enter_context(PROCESS_LOCK)
        refuse_enclosing_handlers("fit")
        stack.enter_context(seeded(ledger.choose_seed(seed, new_seed)))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        # Params are found through the store, which module-local params would bypass.
        stack.enter_context(pyro.settings.context(module_local_params=False))
        yield stack.enter_context(ledger.open())
