"""A folder from which a fit resumes.

A fit is a function of its seed and its runs. So it resumes by starting again and reading each run
from disk, which ends exactly as an unbroken fit does. If it asks for a run that it did not ask for
before (on another machine, or with other settings), it goes on from the saved state instead.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import CheckpointError
from ..simulators.fingerprint import fingerprint
from ..simulators.journal import Run
from ..simulators.ledger import Ledger
from ..simulators.signature import Signature
from ..storage import archive
from ..target.target import Target
from .history import History, Step
from .identity import describe, matches
from .routes import Route

# The history is written whole after each step, so past this it is written without its factors.
MAX_STORED_FACTOR_DIM = 50


class Diverged(Exception):
    """A replay has left the path of the fit that wrote the checkpoint."""


class Checkpoint(Ledger):
    def __init__(self, path: str | os.PathLike[str], max_runs: int | None) -> None:
        super().__init__(max_runs)
        self.path = Path(path)
        manifest, state = self.path / "manifest.npz", self.path / "state.npz"
        self.manifest: dict[str, Any] = {"seed": None, "solvers": [], "model": None}
        if manifest.exists():
            self.manifest = archive.read(manifest)
        elif self.path.is_file() or any(f.suffix != ".partial" for f in self.path.glob("*")):
            raise CheckpointError(f"{self.path} exists and is not a checkpoint. Choose a new path.")
        self.saved = archive.read(state) if state.exists() else None
        """The last state written, until this fit has passed it."""
        self.unread = {file.name for file in self.path.glob("runs/*.npz")}
        self.simulators: list[Any] = []
        self.versions: list[str] = []
        self.served: list[tuple[Any, str]] = []
        # Nothing is written into an earlier fit's folder until the model is known to be the same.
        self.withheld: list[tuple[str, Run]] | None = [] if self.manifest["model"] else None

    def choose_seed(self, seed: int | None, new: Callable[[], int]) -> int:
        seed = super().choose_seed(self.manifest["seed"] if seed is None else seed, new)
        self.manifest["seed"] = seed
        return seed

    def resume(self, route: Route, history: History) -> None:
        """Check that the folder is this model's, now that the model has been inspected."""
        model = self.manifest["model"]
        try:
            if model and (difference := matches(model, route.target, route.guide)) is not None:
                raise self._foreign(difference)
            self._check_solvers(route.target)
        except CheckpointError:
            for simulator, key in self.served:
                simulator.journal.pop(key, None)
            raise
        model = model or describe(route.target, route.guide)
        self.manifest.update(model=model, solvers=self.versions)
        self._write("manifest.npz", self.manifest)
        withheld, self.withheld = self.withheld or [], None
        for name, run in withheld:
            self._write_run(name, run)
        if self.saved is not None and self.saved["values"].keys() != history.values.keys():
            self.saved = None  # It is another guide's. The runs are as good as ever.
        if self.saved is not None and not route.target.layout.calls:
            self.skip_to_saved(route, history)  # With no runs to read, a replay would save nothing.

    def skip_to_saved(self, route: Route, history: History) -> None:
        saved, self.saved = self.saved, None
        assert saved is not None
        history.steps, history.values = [Step(**step) for step in saved["steps"]], saved["values"]
        history.restore()
        route.explore = False
        for call, simulator in zip(route.target.layout.calls, route.target.simulators):
            prefix = self._name(simulator, "").removesuffix(".npz")
            for name in sorted(name for name in self.unread if name.startswith(prefix)):
                simulator.recall(call.inputs, name.removeprefix(prefix).removesuffix(".npz"))
        self.num_runs = max(self.num_runs, history.steps[-1].num_runs)
        route.inherits_runs = True

    def save(self, history: History) -> None:
        if self.saved is not None and len(history.steps) < len(self.saved["steps"]):
            return
        self.saved = None
        large = len(history.steps[-1].loc) > MAX_STORED_FACTOR_DIM
        steps = [vars(step) | ({"scale_tril": None} if large else {}) for step in history.steps]
        self._write("state.npz", {"steps": steps, "values": history.values})

    def reserve(self, count: int, unrecorded: int = 0) -> None:
        if self.saved is not None and self.withheld is None:
            raise Diverged
        super().reserve(count, unrecorded)

    def recall(self, simulator: Any, key: str) -> Run | None:
        name = self._name(simulator, key)
        if name not in self.unread:
            # A run from before this fit must be on disk too, for the process that resumes it.
            if key in simulator.journal and not (self.path / "runs" / name).exists():
                self._write_run(name, simulator.journal[key])
            return None
        self.unread.remove(name)
        run = _read_run(self.path / "runs" / name)
        self.count(run)
        self.served.append((simulator, key))
        return run

    def record(self, simulator: Any, key: str, run: Run) -> None:
        super().record(simulator, key, run)
        self._write_run(self._name(simulator, key), run)

    def retract(self, simulator: Any, key: str) -> None:
        (self.path / "runs" / self._name(simulator, key)).unlink(missing_ok=True)

    def _name(self, simulator: Any, key: str) -> str:
        """Simulators are told apart by the order in which the model first calls them."""
        if simulator not in self.simulators:
            self.simulators.append(simulator)
            self.versions.append(simulator.version or fingerprint(simulator.fn))
            if self.withheld is None and len(self.versions) > len(self.manifest["solvers"]):
                self.manifest["solvers"].append(self.versions[-1])
                self._write("manifest.npz", self.manifest)
        return f"{self.simulators.index(simulator)}-{key}.npz"

    def _check_solvers(self, target: Target) -> None:
        """A solver that looks edited must still give what it gave for one stored input."""
        signatures = dict(zip(target.simulators, (call.inputs for call in target.layout.calls)))
        for position, (simulator, old) in enumerate(zip(self.simulators, self.manifest["solvers"])):
            if self.versions[position] == old:
                continue
            signature = signatures[simulator]
            runs = (_read_run(file) for file in sorted(self.path.glob(f"runs/{position}-*.npz")))
            usable = (r for r in runs if r.outputs is not None and r.inputs.size == signature.size)
            if (run := next(usable, None)) is None:
                continue
            now = None if simulator.version else simulator.rerun(signature, run.inputs)
            if now is None or not np.allclose(now, run.outputs, rtol=1e-9, atol=0):  # type: ignore[arg-type]
                raise self._foreign(
                    f"simulator {simulator.name!r} has changed. To use the old runs all the same, "
                    f"pass Simulator(..., version={old!r})"
                )

    def _write_run(self, name: str, run: Run) -> None:
        if self.withheld is None:
            self._write(f"runs/{name}", run)
        else:
            self.withheld.append((name, run))

    def _write(self, name: str, content: Any) -> None:
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        archive.write(self.path / name, content)

    def _foreign(self, difference: str) -> CheckpointError:
        return CheckpointError(
            f"The checkpoint {self.path} is from another fit: {difference}. It was left as it is. "
            "Choose a new path, or delete it to start afresh."
        )


def _read_run(path: Path) -> Run:
    inputs, outputs, signature, attempts = archive.read(path)
    outputs = None if outputs is None else outputs.numpy()
    return Run(inputs.numpy(), outputs, signature and Signature.from_json(signature), attempts)
