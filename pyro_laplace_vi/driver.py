"""One call from a model to its posterior."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from copy import deepcopy
from functools import partial
from itertools import islice
from typing import Any, Never
from weakref import WeakSet

import numpy as np
import pyro
import torch
from pyro.optim import PyroOptim
from torch.utils._pytree import tree_map
from tqdm import tqdm

from .elbo.score import ScoreELBO
from .errors import ConvergenceWarning, PoorFitWarning, require_positive
from .fitting.checkpoint import Checkpoint, ReplayMismatch
from .fitting.history import History, Step
from .fitting.preparation import prepare
from .fitting.routes import Route, Unsound
from .fitting.status import EXPLANATIONS, Status
from .fitting.stopping import Improper
from .guides.base import BaseGuide
from .guides.gaussian import MAX_DENSE_DIM
from .results.evidence import Evidence
from .results.result import Result
from .simulators.ledger import Ledger, OutOfRuns
from .storage.folder import Folder
from .target.data import with_nan_under_mask
from .target.handlers import refuse_enclosing_handlers
from .target.program import Model, Program
from .target.seeding import PROCESS_LOCK, new_seed, seeded
from .target.target import OutputsChanged
from .target.threads import threads_for

Callback = Callable[[Step], Any]

# How often a fit may move on to a heavier mode.
MAX_MOVES = 5

_results: WeakSet[Result] = WeakSet()


def fit(
    model: Model,
    *args: Any,
    model_kwargs: dict[str, Any] | None = None,
    guide: BaseGuide | None = None,
    loss: Any = None,
    optim: PyroOptim | None = None,
    seed: int | None = None,
    max_steps: int = 1000,
    max_runs: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    callback: Callback | None = None,
    progress: bool = True,
    **misplaced: Never,
) -> Result:
    """Fit `model(*args, **model_kwargs)` and return its approximate posterior.

    :param guide: One of this package's guides. One that has been trained carries on from there. By
        default `AutoNestedLaplace` if the model has groups, and else `AutoFullCovariance`.
    :param loss: By default, chosen by whether the model has gradients and simulators.
    :param optim: By default, the one that suits the loss.
    :param seed: Makes the fit repeatable. By default it is drawn from torch's global generator,
        which is otherwise left alone.
    :param max_runs: The most simulator runs to spend, or evaluations of a model without gradients.
    :param checkpoint: A folder that keeps every run and step. The same call resumes from it.
    :param callback: Called with each `Step`. If it returns True, the fit stops.
    :param progress: Whether to show a progress bar.
    """
    if misplaced:
        name = next(iter(misplaced))
        raise TypeError(
            f"fit has no argument {name!r}. If it is the model's, pass it by position or as "
            f"model_kwargs={{{name!r}: ...}}."
        )
    if not (guide is None or isinstance(guide, BaseGuide)):
        raise TypeError(
            f"fit needs an instance of one of this package's guides, not {guide!r}. Pass "
            "guide=AutoFullCovariance(model), or train other guides in a pyro.infer.SVI loop."
        )
    require_positive(max_steps=max_steps, max_runs=max_runs)
    program = Program(model, *tree_map(with_nan_under_mask, (args, model_kwargs or {})))
    with _ledger_for(checkpoint, max_runs) as ledger, PROCESS_LOCK, torch.inference_mode(False):
        refuse_enclosing_handlers("fit")
        for earlier in _results:
            if earlier.guide is guide:  # It keeps its answer, while this guide moves on.
                earlier.guide = deepcopy(earlier.guide)
        seed = ledger.choose_seed(seed, new_seed)
        optimise = partial(
            _optimise, program, loss, optim, ledger, seed, max_steps, callback, progress
        )
        result = _best_mode(optimise, guide, ledger, MAX_MOVES if checkpoint is None else 0)
    if result.status not in (Status.CONVERGED, Status.STOPPED):
        warnings.warn(result.message, ConvergenceWarning, stacklevel=2)
    elif result.num_failures:
        warnings.warn(result.message, RuntimeWarning, stacklevel=2)
    if result.diagnosis is not None and result.diagnosis.adequate is False:
        warnings.warn(result.diagnosis.verdict, PoorFitWarning, stacklevel=2)
    _results.add(result)
    return result


@contextmanager
def _ledger_for(
    checkpoint: str | os.PathLike[str] | None, max_runs: int | None
) -> Iterator[Ledger]:
    with ExitStack() as stack:
        ledger = Ledger(max_runs)
        if checkpoint is not None:
            stack.enter_context((folder := Folder(checkpoint)).locked())
            ledger = Checkpoint(folder, max_runs)
        ledger.counts_evaluations = True
        yield ledger


def _best_mode(
    optimise: Callable[[BaseGuide | None, bool], Result],
    guide: BaseGuide | None,
    ledger: Ledger,
    max_moves: int,
) -> Result:
    """Fit and check, and begin again from any far heavier mode that the check finds."""
    is_new = guide is None or guide.prototype_trace is None
    explore = guide is None or (is_new and not guide.has_given_start)
    try:
        result = optimise(guide, explore)
    except OutputsChanged:  # The very first run was cut short, and the model did not notice.
        if not is_new:
            raise
        if guide is not None:
            guide.prototype_trace = None
        ledger.start_over()
        result = optimise(guide, explore)
    reason = result.reason
    for moves_left in range(max_moves if explore else 0, -1, -1):
        heavier = None
        if result.converged:
            with suppress(KeyboardInterrupt):
                heavier = result.check_quickly()
        if heavier is None or not moves_left:
            break
        result.guide.move_to(type(result.guide.gaussian()).from_root(heavier.loc, heavier.factor))
        result = optimise(result.guide, False)
        result.reason = f"{reason} It began again from a heavier mode than the first that it found."
    return result


def _optimise(
    program: Program,
    loss: Any,
    optim: PyroOptim | None,
    ledger: Ledger,
    seed: int,
    max_steps: int,
    callback: Callback | None,
    progress: bool,
    guide: BaseGuide | None,
    explore: bool,
) -> Result:
    """Fit one mode. With `explore`, the start may be sought away from the guide's own."""
    # `SVI` finds params through the store, which module-local params would bypass.
    global_params = pyro.settings.context(module_local_params=False)
    with seeded(seed), torch.enable_grad(), global_params, ledger.open():
        sampling_seed = new_seed()
        # Second derivatives are of no use to a loss that takes none.
        for may_nest in (not isinstance(loss, ScoreELBO), False):
            chosen, target, reason, is_smooth = prepare(program, guide, may_nest=may_nest)
            route = Route(chosen, target, loss, optim, explore, is_smooth)
            history = History(chosen, ledger)
            origin = chosen.gaussian()
            if isinstance(ledger, Checkpoint):
                ledger.resume(route, history)
            try:
                bar = tqdm(desc="fit", unit=" steps", disable=not progress, leave=False)
                with bar, threads_for(target):
                    status, culprit = _follow(route, history, max_steps, callback, bar)
                break
            except Unsound:
                if guide is not None or target.layout.dim > MAX_DENSE_DIM:
                    raise
        evidence = Evidence(target, origin, *route.leftovers(), route.rival())
        if status is not Status.INTERRUPTED:
            with suppress(KeyboardInterrupt, OutOfRuns), threads_for(target):
                chosen.finish()
                evidence.is_misfit = status is Status.CONVERGED and route.is_misfit()
    explanation = EXPLANATIONS[status].format(site=chosen.core.layout.site_of(culprit))
    message, reason = explanation + ledger.failures(), f"{reason} {route.reason}"
    return Result(chosen, status, message, reason, history.steps, ledger, evidence, sampling_seed)


def _follow(
    route: Route, history: History, max_steps: int, callback: Callback | None, bar: tqdm
) -> tuple[Status, int]:
    """Take steps until one ends the fit. However it ends, the guide holds the last good state."""
    try:
        for report in islice(route.steps(), max_steps):
            step = history.record(report)
            bar.set_postfix(elbo=step.elbo, remaining=step.remaining, refresh=False)
            bar.update()
            with seeded(new_seed()):  # Whatever the callback draws, the fit stays the same.
                stop = callback(step) if callback is not None else False
            if report.status is not None:
                return report.status, report.culprit
            if isinstance(stop, bool | torch.Tensor | np.bool_) and stop:
                return Status.STOPPED, 0
        return Status.MAX_STEPS, 0
    except Improper as improper:
        return Status.IMPROPER, improper.args[0]
    except ReplayMismatch:
        history.ledger.restart_from_saved(route, history)
        return _follow(route, history, max_steps, callback, bar)
    except BaseException as error:
        history.restore()
        if not isinstance(error, KeyboardInterrupt | OutOfRuns):
            raise
        return Status.MAX_RUNS if isinstance(error, OutOfRuns) else Status.INTERRUPTED, 0
