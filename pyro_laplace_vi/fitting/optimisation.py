"""The loop that takes a fit's steps, records them, and says how they ended."""

from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch

from ..gaussian.families import Gaussian
from ..infer.improper import Improper
from ..infer.status import Status
from ..model.threads import threads_for
from ..seeding import new_seed, seeded
from ..simulators.ledger import Ledger, OutOfRuns
from .checkpoint import Checkpoint, ReplayMismatch
from .history import History, Step
from .problem import Problem
from .routes import route


class Ending(NamedTuple):
    status: Status
    culprit: int = 0
    """The coordinate to blame if the status is a failure."""


class Optimisation:
    """All the steps of one call of `fit`, which share its `max_steps` and its history."""

    def __init__(self, problem: Problem, ledger: Ledger) -> None:
        self.history = History(problem.analysis, problem.start, ledger)
        self.checkpoint = ledger if isinstance(ledger, Checkpoint) else None
        self.problem = self.checkpoint.resume(problem, self.history) if self.checkpoint else problem
        self.steps_left = problem.settings.max_steps

    def move_to(self, mode: Gaussian) -> None:
        """Let the next steps start from another mode."""
        start = self.history.last.posterior.moved_to(mode, self.problem.joint)
        self.problem = replace(self.problem, start=start, explore=False)

    def run(self) -> Ending:
        """Take steps until one ends the route. However it ends, the guide is in a good state."""
        settings = self.problem.settings
        settings.show_progress("looking for a start", {})
        with threads_for(self.problem.joint):
            try:
                try:
                    return self._take_steps()
                except ReplayMismatch:
                    assert self.checkpoint is not None
                    self.problem = self.checkpoint.restart_from_saved(self.problem, self.history)
                    self.steps_left = settings.max_steps
                    return self._take_steps()
            except Improper as improper:
                return Ending(Status.IMPROPER, improper.args[0])
            except OutOfRuns:
                return Ending(Status.MAX_RUNS)
            except KeyboardInterrupt:
                return Ending(Status.INTERRUPTED)
            finally:
                self.history.write_guide()
                if self.checkpoint is not None:
                    self.checkpoint.end_replay()

    def _take_steps(self) -> Ending:
        for report in islice(route(self.problem), self.steps_left):
            self.steps_left -= 1
            step = self.history.record(report)
            if self.checkpoint is not None:
                self.checkpoint.save(self.history)
            figures = self.history.ledger.figures() or {"elbo": step.elbo}
            figures |= {"remaining": step.remaining}
            self.problem.settings.show_progress(f"step {step.step}", figures)
            is_stopped = self._call_back(step)
            if report.status is not None:
                return Ending(report.status, report.culprit)
            if is_stopped:
                return Ending(Status.STOPPED)
        return Ending(Status.MAX_STEPS)

    def _call_back(self, step: Step) -> bool:
        with seeded(new_seed()):  # Whatever the callback draws, the fit stays the same.
            if (callback := self.problem.settings.callback) is None:
                return False
            self.history.write_guide()
            answer = callback(step)
        return isinstance(answer, bool | torch.Tensor | np.bool_) and bool(answer)
