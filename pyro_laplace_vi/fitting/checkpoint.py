"""A folder from which a fit resumes.

A fit is a function of its seed and its runs. So it resumes by starting again and reading each run
from disk, which ends exactly as an unbroken fit does. If it asks for a run that it did not ask for
before (on another machine, or with other settings), it goes on from the saved state instead.
"""

import ast
import hashlib
import inspect
import os
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..errors import CheckpointError
from ..simulators.journal import Run
from ..simulators.ledger import Ledger
from ..simulators.signature import Signature
from ..storage import archive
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
        # Nothing is written into an earlier fit's folder until the model is known to be the same.
        self.withheld: list[tuple[str, Run]] | None = [] if self.manifest["model"] else None

    def choose_seed(self, seed: int | None, new: Callable[[], int]) -> int:
        seed = super().choose_seed(self.manifest["seed"] if seed is None else seed, new)
        self.manifest["seed"] = seed
        return seed

    def resume(self, route: Route, history: History) -> None:
        """Check that the folder is this model's, now that the model has been inspected."""
        if self.manifest["model"] is None:
            self.manifest["model"] = describe(route.target, route.guide)
            self._write("manifest.npz", self.manifest)
        elif (difference := matches(self.manifest["model"], route.target, route.guide)) is not None:
            raise self._foreign(difference)
        withheld, self.withheld = self.withheld or [], None
        for name, run in withheld:
            self._write_run(name, run)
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

    def reserve(self, count: int) -> None:
        if self.saved is not None and self.withheld is None:
            raise Diverged
        super().reserve(count)

    def recall(self, simulator: Any, key: str) -> Run | None:
        name = self._name(simulator, key)
        if name not in self.unread:
            # A run from before this fit must be on disk too, for the process that resumes it.
            if key in simulator.journal and not (self.path / "runs" / name).exists():
                self._write_run(name, simulator.journal[key])
            return None
        self.unread.remove(name)
        inputs, outputs, signature, attempts = archive.read(self.path / "runs" / name)
        outputs = None if outputs is None else outputs.numpy()
        run = Run(inputs.numpy(), outputs, signature and Signature.from_json(signature), attempts)
        self.count(run)
        return run

    def record(self, simulator: Any, key: str, run: Run) -> None:
        super().record(simulator, key, run)
        self._write_run(self._name(simulator, key), run)

    def retract(self, simulator: Any, key: str) -> None:
        (self.path / "runs" / self._name(simulator, key)).unlink(missing_ok=True)

    def _name(self, simulator: Any, key: str) -> str:
        if simulator not in self.simulators:
            position, solvers = len(self.simulators), self.manifest["solvers"]
            version = simulator.version or _source_hash(simulator.fn)
            if position == len(solvers) and not self.manifest["model"]:
                solvers.append(version)
                self._write("manifest.npz", self.manifest)
            elif position == len(solvers):
                return f"other-{key}.npz"
            elif solvers[position] != version and any(self.path.glob(f"runs/{position}-*")):
                raise self._foreign(
                    f"simulator {simulator.name!r} has changed. If it still gives the same outputs, "
                    f"pass Simulator(..., version={solvers[position]!r})"
                )
            solvers[position] = version
            self.simulators.append(simulator)
        return f"{self.simulators.index(simulator)}-{key}.npz"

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


def _source_hash(fn: Any) -> str:
    """A hash of a function's code that ignores comments and layout, or else of its name."""
    fn = getattr(fn, "func", fn)
    code = fn if inspect.isroutine(fn) else type(fn)
    try:
        text = ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(code))))
    except (OSError, TypeError, SyntaxError):
        text = code.__qualname__
    return hashlib.sha256(text.encode()).hexdigest()[:12]
