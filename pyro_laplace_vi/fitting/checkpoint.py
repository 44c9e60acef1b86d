"""A folder from which a fit resumes.

A fit is a function of its seed and its runs. So it resumes by starting again and reading each run
from disk, which ends exactly as an unbroken fit does. If it asks for a run that it did not ask for
before (on another machine, or with other settings), it goes on from the saved state instead.
"""

from collections.abc import Callable
from typing import Any

from ..simulators.journal import Run
from ..simulators.stored import StoredRuns, foreign
from ..storage.folder import MANIFEST, STATE, Folder
from .history import History, Step
from .identity import describe, has_other_coordinates, matches
from .routes import Route

# The history is written whole after each step, so past this it is written without its factors.
MAX_STORED_FACTOR_DIM = 50


class Diverged(Exception):
    """A replay has left the path of the fit that wrote the checkpoint."""


class Checkpoint(StoredRuns):
    """The folder must be locked for as long as this is in use."""

    def __init__(self, folder: Folder, max_runs: int | None) -> None:
        self.saved = folder.read(STATE)
        """The last state written, until this fit has passed it."""
        manifest = folder.read(MANIFEST) or (self.saved or {}).get("manifest")
        self.manifest: dict[str, Any] = manifest or {"seed": None, "solvers": [], "model": None}
        super().__init__(folder, self.manifest["solvers"], max_runs)
        self.is_replaying = False
        self.has_stray_runs = manifest is None and bool(self.earlier)
        """Whether there are runs that no replay may find, as their fit is not on record."""
        if manifest is None:
            self.saved = None
        # Nothing is written into an earlier fit's folder until the model is known to be the same.
        self.withheld: list[tuple[Any, str, Run]] | None = [] if self.manifest["model"] else None

    def choose_seed(self, seed: int | None, new: Callable[[], int]) -> int:
        seed = self.manifest["seed"] if seed is None else seed
        self.manifest["seed"] = new() if seed is None else int(seed)
        return self.manifest["seed"]

    def name_solvers(self) -> None:
        if self.withheld is None:
            self.folder.write(MANIFEST, self.manifest)

    def resume(self, route: Route, history: History) -> None:
        """Check that the folder is this model's, now that the model has been inspected."""
        model = self.manifest["model"]
        if model and has_other_coordinates(model, route.target):
            self.start_over()
            self.has_stray_runs = True
        elif model and (difference := matches(model, route.target, route.guide)) is not None:
            raise foreign(self.folder, difference)
        self.manifest["model"] = self.manifest["model"] or describe(route.target, route.guide)
        self.folder.write(MANIFEST, self.manifest)
        withheld, self.withheld = self.withheld or [], None
        for entry in withheld:
            self.record(*entry)
        if self.saved is not None and self.saved["values"].keys() != history.values.keys():
            self.saved = None  # It is another guide's. The runs are as good as ever.
        self.is_replaying = self.saved is not None or self.has_stray_runs
        if self.is_replaying and not route.target.layout.calls:
            self.skip_to_saved(route, history)  # With no runs to read, a replay would save nothing.

    def start_over(self) -> None:
        """Forget the model and the state, but not the runs."""
        self.manifest["model"], self.saved, self.is_replaying = None, None, False

    def skip_to_saved(self, route: Route, history: History) -> None:
        saved, self.saved, self.is_replaying = self.saved, None, False
        calls = route.target.layout.calls
        for call, simulator in zip(calls, route.target.simulators):
            self.meet(simulator, call.inputs)
            self.recall_all(simulator, call.inputs)
        route.inherits_runs = True
        if saved is None:
            return
        history.steps, history.values = [Step(**step) for step in saved["steps"]], saved["values"]
        history.restore()
        route.resumes = True
        # A search that was cut short may be in a false mode, so it must look around again.
        route.explore &= bool(calls) and not saved.get("has_converged")
        self.num_runs = max(self.num_runs, history.steps[-1].num_runs)

    def save(self, history: History) -> None:
        if self.saved is not None and len(history.steps) < len(self.saved["steps"]):
            return
        if self.remaining < 1 and not history.has_converged:
            return  # The budget may have cut this step's batch short, which a replay would not.
        self.saved, self.is_replaying = None, self.is_replaying and self.saved is None
        large = len(history.steps[-1].loc) > MAX_STORED_FACTOR_DIM
        steps = [vars(step) | ({"scale_tril": None} if large else {}) for step in history.steps]
        state = {"steps": steps, "values": history.values, "has_converged": history.has_converged}
        self.folder.write(STATE, state | {"manifest": self.manifest})

    def reserve(self, count: int, *, are_new: bool = False) -> None:
        if are_new and self.is_replaying and (self.saved is not None or self.unread):
            raise Diverged
        super().reserve(count)

    def record(self, simulator: Any, key: str, run: Run) -> None:
        if self.withheld is None:
            super().record(simulator, key, run)
        else:
            self.withheld.append((simulator, key, run))
