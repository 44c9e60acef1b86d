"""The loop that takes a fit's steps, records them, and says how they ended."""

from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from tqdm import tqdm

from ..infer.status import Status
from ..infer.stopping import Improper
from ..model.threads import threads_for
from ..seeding import new_seed, seeded
from ..simulators.ledger import OutOfRuns
from .checkpoint import ReplayMismatch
from .history import History
from .routes import Route
from .settings import Settings


class Ending(NamedTuple):
    status: Status
    culprit: int = 0
    """The coordinate to blame if the status is a failure."""


class Optimisation:
    """All the steps of one call of `fit`, which share its `max_steps` and its history."""

    def __init__(self, history: History, settings: Settings) -> None:
        self.history, self.settings = history, settings
        self.steps_left = settings.max_steps

    def follow(self, route: Route) -> Ending:
        """Take steps until one ends the route. However it ends, the guide is in a good state."""
        bar = tqdm(desc="fit", unit=" steps", disable=not self.settings.progress, leave=False)
        with bar, threads_for(route.density):
            try:
                try:
                    return self._take_steps(route, bar)
                except ReplayMismatch:
                    self.history.ledger.restart_from_saved(route, self.history)
                    self.steps_left = self.settings.max_steps
                    return self._take_steps(route, bar)
            except Improper as improper:
                return Ending(Status.IMPROPER, improper.args[0])
            except BaseException as error:
                self.history.restore()
                if not isinstance(error, KeyboardInterrupt | OutOfRuns):
                    raise
                is_spent = isinstance(error, OutOfRuns)
                return Ending(Status.MAX_RUNS if is_spent else Status.INTERRUPTED)

    def _take_steps(self, route: Route, bar: tqdm) -> Ending:
        callback = self.settings.callback
        for report in islice(route.steps(), self.steps_left):
            self.steps_left -= 1
            step = self.history.record(report)
            bar.set_postfix(elbo=step.elbo, remaining=step.remaining, refresh=False)
            bar.update()
            with seeded(new_seed()):  # Whatever the callback draws, the fit stays the same.
                stop = callback(step) if callback is not None else False
            if report.status is not None:
                return Ending(report.status, report.culprit)
            if isinstance(stop, bool | torch.Tensor | np.bool_) and stop:
                return Ending(Status.STOPPED)
        return Ending(Status.MAX_STEPS)
