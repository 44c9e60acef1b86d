"""A folder from which a fit resumes.

A fit is a function of its seed and its runs. So it resumes by starting again and reading each run
from disk, which ends exactly as an unbroken fit does. If it asks for a run that it did not ask for
before (on another machine, or with other settings), it restarts from the saved state instead. That
restart is saved too, and later replays begin there.

Fits of the same solvers share a folder's runs. The first keeps its manifest and its state at the
top, and each later one under `fits/`.
"""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import torch

from ..infer.status import Status
from ..model.joint import Joint
from ..seeding import reseed
from ..simulators.journal import Run, key_of
from ..simulators.signature import Signature
from ..simulators.stored import StoredRuns, foreign
from ..storage.folder import MANIFEST, STATE, Folder
from .history import History, Step, is_same_guide
from .identity import describe, has_common_call, has_other_coordinates, matches
from .problem import Problem

# The history is written whole after each step, so past this each factor gets a file of its own.
MAX_STORED_FACTOR_DIM = 50


class ReplayMismatch(Exception):
    """A replay has left the path of the fit that wrote the checkpoint."""


class Checkpoint(StoredRuns):
    """The folder must be locked for as long as this is in use."""

    def __init__(self, folder: Folder, max_runs: int | None) -> None:
        self.saved = folder.read(STATE)
        """The last state written, until this fit has passed it."""
        manifest = folder.read(MANIFEST) or (self.saved or {}).get("manifest")
        self.first: dict[str, Any] = manifest or {"seed": None, "solvers": [], "model": None}
        """The manifest of the folder's first fit, which also names the solvers."""
        self.manifest, self.place = self.first, ""
        """This fit's manifest, and the subfolder that holds it."""
        super().__init__(folder, self.first["solvers"], max_runs)
        self.seed, self.is_seed_given, self.is_fresh = 0, False, False
        self.is_replaying = False
        self.initial_values: dict[str, torch.Tensor] = {}
        self.restart: dict[str, Any] | None = None
        """The step, params and runs from which the fit last began again."""
        self.has_stray_runs = manifest is None and bool(self.earlier)
        """Whether there are runs that no replay may find, as their fit is not on record."""
        if manifest is None:
            self.saved = None
        # Nothing is written into an earlier fit's folder until the model is known to be the same.
        self.withheld: list[tuple[Any, str, Run]] | None = [] if self.manifest["model"] else None

    def choose_seed(self, seed: int | None, new: Callable[[], int]) -> int:
        self.is_seed_given = seed is not None
        self.seed = super().choose_seed(self.first["seed"] if seed is None else seed, new)
        if self.first["model"] is None:
            self.first["seed"] = self.seed
        return self.seed

    @property
    def is_established(self) -> bool:
        return self.manifest["model"] is not None or self.has_stray_runs

    def name_solvers(self) -> None:
        if self.withheld is None:
            self.folder.write(MANIFEST, self.first)

    def resume(self, problem: Problem, history: History) -> Problem:
        """Check that the folder is this model's, and say where the fit now starts."""
        model, joint = self.manifest["model"], problem.joint.plain
        if model and has_other_coordinates(model, joint):
            self.start_over()
            self.has_stray_runs = True
        elif model and joint.layout.calls:
            self._find_place(joint)
        elif model and (difference := matches(model, joint)) is not None:
            raise foreign(self.folder, difference)
        self.is_fresh = self.manifest["model"] is None
        self.manifest["model"] = self.manifest["model"] or describe(joint, problem.start.centre)
        self.inherit(self.manifest.get("inherited", []))
        self.folder.write(MANIFEST, self.first)
        self.folder.write(self.place + MANIFEST, self.manifest)
        withheld, self.withheld = self.withheld or [], None
        for entry in withheld:
            self.record(*entry)

        if self.saved is not None and not is_same_guide(self.saved["values"], history.guide):
            self.saved = None  # It is another guide's. The runs are as good as ever.
        self.is_replaying = self.saved is not None or self.has_stray_runs
        self.initial_values = {name: value.clone() for name, value in history.values().items()}
        if self.saved is not None and not joint.layout.calls:
            return self.restart_from_saved(problem, history)  # A replay would save no runs.
        if self.saved is not None and self.saved.get("restart"):
            self.restart = self.saved["restart"]
            problem = self._go_to_restart(problem, history, self.saved["steps"])
            if len(history.steps) == len(self.saved["steps"]):  # There is nothing more to replay.
                self.saved, self.is_replaying = None, False
        return problem

    def _find_place(self, joint: Joint) -> None:
        """Go on with the fit that has this model and seed, or begin one with all the runs."""
        places = [f"fits/{number}/" for number in self.folder.fit_numbers()]
        manifests = {"": self.first} | {
            place: self.folder.read(place + MANIFEST) for place in places
        }
        same = [p for p, own in manifests.items() if own and matches(own["model"], joint) is None]
        seeded = [place for place in same if manifests[place]["seed"] == self.seed]
        if found := seeded or same * (not self.is_seed_given):
            self.place, self.manifest = found[-1], manifests[found[-1]]
            self.saved = self.folder.read(self.place + STATE) if self.place else self.saved
        elif has_common_call(self.first["model"], joint):
            self.place, self.saved = f"fits/{max(self.folder.fit_numbers(), default=0) + 1}/", None
            self.manifest = {"seed": self.seed, "model": None, "inherited": sorted(self.earlier)}
        else:
            raise foreign(self.folder, "its simulators had other sizes")

    def inheritance(self, simulator: Any, signature: Signature, fit: Hashable) -> list[Run]:
        """A fit that begins here also stores the runs in memory, as its replay will need them."""
        if self.is_fresh:
            runs = super().inheritance(simulator, signature, fit)
            self.inherit([self.name_of(simulator, key_of(signature, run.inputs)) for run in runs])
            self.manifest["inherited"] = sorted(self.inherited)
            self.folder.write(self.place + MANIFEST, self.manifest)
        names = self.restart["runs"] if self.restart else self.inherited
        return self.recall_all(simulator, signature, names)

    def end_replay(self) -> None:
        """The steps are over. Any later runs are read if they are stored, and else made."""
        self.is_replaying = False

    def start_over(self) -> None:
        self.manifest["model"], self.saved, self.is_replaying = None, None, False

    def restart_from_saved(self, problem: Problem, history: History) -> Problem:
        saved = self.saved or {"steps": [], "values": self.initial_values}
        self.saved, self.is_replaying = None, False
        self.restart = {
            "step": len(saved["steps"]),
            "values": saved["values"],
            "has_converged": saved.get("has_converged", False),
            "runs": sorted(self.stored),
        }
        problem = self._go_to_restart(problem, history, saved["steps"])
        self._write_state(history, self.restart["has_converged"])
        return problem

    def _go_to_restart(
        self, problem: Problem, history: History, steps: list[dict[str, Any]]
    ) -> Problem:
        restart, calls = self.restart, problem.joint.layout.calls
        assert restart is not None
        for call, simulator in zip(calls, problem.joint.simulators):
            self.recall_all(simulator, call.inputs, set(restart["runs"]))
        taken = [self._with_factor(Step(**step)) for step in steps[: restart["step"]]]
        start = history.go_to(taken, restart["values"])
        reseed(self.manifest["seed"] + 1 + len(restart["runs"]))
        self.num_runs = max([self.num_runs, *(step.num_runs for step in taken[-1:])])
        # A search that was cut short may be in a false mode, so it must look around again.
        explore = problem.explore and bool(calls) and not restart["has_converged"]
        return replace(problem, start=start, explore=explore, resumes=bool(taken))

    def _with_factor(self, step: Step) -> Step:
        if step.scale_tril is not None:
            return step
        return replace(step, scale_tril=self.folder.read(f"{self.place}factors/{step.step}.npz"))

    def save(self, history: History) -> None:
        if self.saved is not None and len(history.steps) < len(self.saved["steps"]):
            return
        self.saved, self.is_replaying = None, self.is_replaying and self.saved is None
        # A spent budget may have cut this step's batch short, which a replay would not.
        if self.remaining >= 1:
            self._write_state(history, history.last.status is Status.CONVERGED)

    def _write_state(self, history: History, has_converged: bool) -> None:
        large = any(len(step.loc) > MAX_STORED_FACTOR_DIM for step in history.steps[:1])
        steps = [vars(step) | ({"scale_tril": None} if large else {}) for step in history.steps]
        for step in history.steps[-1:] if large else ():
            self.folder.write(f"{self.place}factors/{step.step}.npz", step.scale_tril)
        state = {"steps": steps, "values": history.values(), "has_converged": has_converged}
        self.folder.write(
            self.place + STATE, state | {"manifest": self.manifest, "restart": self.restart}
        )

    def reserve(self, count: int, *, are_new: bool = False) -> None:
        if are_new and self.is_replaying and (self.saved is not None or self.unread):
            raise ReplayMismatch
        super().reserve(count)

    def record(self, simulator: Any, key: str, run: Run) -> None:
        if self.withheld is None:
            super().record(simulator, key, run)
        else:
            self.withheld.append((simulator, key, run))
