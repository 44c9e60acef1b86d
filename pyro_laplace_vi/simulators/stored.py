"""A ledger that keeps its runs in a folder."""

import faulthandler
import re
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from typing import Any

from ..errors import CheckpointError, SimulatorStopped
from ..storage.folder import MANIFEST, Folder
from .journal import Run, key_of
from .ledger import Ledger
from .signature import Signature

# What the manifest calls a solver that has no `version`.
UNVERSIONED = "unversioned"
# So many of the latest runs show what shapes the outputs usually have.
RECENT_RUNS = 5
CRASHED = "crashed"


class StoredRuns(Ledger):
    """Simulators are told apart by the order in which the model first calls them."""

    def __init__(self, folder: Folder, versions: list[Any], max_runs: int | None = None) -> None:
        super().__init__(max_runs)
        self.folder, self.versions = folder, versions
        self.simulators: list[Any] = []
        self.earlier = folder.run_names()
        self.unread, self.stored = set(self.earlier), set(self.earlier)
        self.inherited: set[str] = set()
        self.counted: dict[str, int] = {}
        """The attempts of each stored run that has been added to `num_runs`."""
        self._checked: set[tuple[int, Signature]] = set()
        self._has_died: dict[int, bool] = {}

    def meet(self, simulator: Any, signature: Signature) -> None:
        if simulator not in self.simulators:
            self.simulators.append(simulator)
        position = self.simulators.index(simulator)
        if position not in self._has_died:
            self._read_marker(simulator, position)
        if (position, signature) not in self._checked:
            self._check_solver(simulator, position, signature)
            self._checked.add((position, signature))

    def _check_solver(self, simulator: Any, position: int, signature: Signature) -> None:
        """The stored runs must be of the same version, or else the solver must repeat one."""
        version, runner = simulator.version, simulator.runner
        old = self.versions[position] if position < len(self.versions) else None
        recent = dict(islice(self._successes(position, signature), RECENT_RUNS))
        for key, run in recent.items():
            runner.note_shapes(signature, key, run)
        usual = [run for run in recent.values() if runner.is_good(signature, run)]
        is_same: bool | None = not recent or (version is not None and str(version) == str(old))
        if not is_same and (version is None or not _is_version(old)):
            is_same = runner.repeats(signature, usual)
        if is_same is None:
            raise SimulatorStopped(
                f"Simulator {simulator.name!r} fails with {simulator.last_error!r} at inputs where "
                f"it worked for the checkpoint {self.folder.path}. If it is down, fit again later. "
                "If it has changed, choose a new path."
            ) from simulator.last_error
        if not is_same and self.is_established and len(recent) > 1:
            raise foreign(
                self.folder,
                f"simulator {simulator.name!r} has changed. To use the old runs all the same, "
                f"pass Simulator(..., version={old or UNVERSIONED!r})",
            )
        if not is_same:  # First runs may have been cut short, and are no reason to refuse.
            for key in dict(self._successes(position, signature)):
                self._discard(self.name_of(simulator, key))
            runner.shapes.clear()
        if version is not None or old is None or not (recent and is_same):
            self.versions += [None] * (position + 1 - len(self.versions))
            self.versions[position] = UNVERSIONED if version is None else version
            self.name_solvers()

    @property
    def is_established(self) -> bool:
        """Whether a model has taken the stored runs' outputs."""
        return True

    def name_solvers(self) -> None:
        """Called when `versions` has changed."""

    def _successes(self, position: int, signature: Signature) -> Iterator[tuple[str, Run]]:
        for name in self.earlier:
            run = self._read(name) if name.startswith(f"{position}-") else None
            key = run and key_of(signature, run.inputs)
            if run and key and run.outputs is not None and name == f"{position}-{key}.npz":
                yield key, run

    def recall(self, simulator: Any, signature: Signature, key: str) -> Run | None:
        if (name := self.name_of(simulator, key)) not in self.unread:
            return None
        run = self._read(name)
        if run is not None and key != key_of(signature, run.inputs):
            return None  # It belongs to a call with other shapes.
        self.unread.discard(name)
        if run is not None and name not in self.inherited:
            self.counted[name] = run.attempts
            self.num_runs += run.attempts
            self.num_crashes += 0 if run.outputs is None else run.attempts - 1
        return run

    def inherit(self, names: Collection[str]) -> None:
        """Take these files as other fits' runs, which this one has not paid for."""
        self.inherited |= set(names)
        self.num_runs -= sum(self.counted.pop(name, 0) for name in names)

    def recall_all(self, simulator: Any, signature: Signature, names: Collection[str]) -> list[Run]:
        """The successful runs among these files, which are put into the simulator's memory."""
        simulator.runner.recall_all(signature, ())  # This tests the solver.
        prefix = f"{self.simulators.index(simulator)}-"
        keys = [
            name[len(prefix) :].removesuffix(".npz") for name in names if name.startswith(prefix)
        ]
        return simulator.runner.recall_all(signature, keys)

    def is_new(self, simulator: Any, key: str) -> bool:
        return self.name_of(simulator, key) not in self.stored

    def record(self, simulator: Any, key: str, run: Run) -> None:
        self.folder.write(f"runs/{(name := self.name_of(simulator, key))}", run)
        self.stored.add(name)

    def name_of(self, simulator: Any, key: str) -> str:
        return f"{self.simulators.index(simulator)}-{key}.npz"

    def _read(self, name: str) -> Run | None:
        if name not in self.unread or (content := self.folder.read(f"runs/{name}")) is None:
            self.unread.discard(name)
            return None
        inputs, outputs, signature, attempts = content
        outputs = None if outputs is None else outputs.numpy()
        return Run(inputs.numpy(), outputs, signature and Signature.from_json(signature), attempts)

    def _discard(self, name: str) -> None:
        (self.folder.path / "runs" / name).unlink()
        self.unread.discard(name)

    # A solver that crashes its process would do so at the same input on every resume. So a marker
    # file exists while it runs, and one that is left behind says how the last process ended.

    @contextmanager
    def running(self, simulator: Any) -> Iterator[None]:
        position = self.simulators.index(simulator)
        marker = self.folder.path / f".running-{position}"
        try:
            with ExitStack() as stack:
                file = stack.enter_context(marker.open("w"))
                if self._has_died[position]:
                    print(len(self.earlier), file=file, flush=True)
                if not faulthandler.is_enabled():
                    faulthandler.enable(file, all_threads=False)
                    stack.callback(faulthandler.disable)
                yield
        finally:
            with suppress(OSError):
                marker.write_text(CRASHED) if simulator.runner.may_crash else marker.unlink()

    def _read_marker(self, simulator: Any, position: int) -> None:
        """A kill leaves the marker too. A crash writes into it, or comes twice at one run."""
        marker = self.folder.path / f".running-{position}"
        self._has_died[position] = marker.exists()
        lines = marker.read_text(errors="replace").splitlines() if marker.exists() else []
        if any(not line.isdigit() or int(line) == len(self.earlier) for line in lines):
            simulator.runner.may_crash = True

    @contextmanager
    def sequel(self) -> Iterator[Ledger]:
        with ExitStack() as stack:
            ledger = Ledger()
            if (self.folder.path / MANIFEST).exists():
                with suppress(CheckpointError, OSError):  # It is in use, or can only be read.
                    stack.enter_context(self.folder.locked())
                    ledger = _Sequel(self)
            yield stack.enter_context(ledger.open())


class _Sequel(StoredRuns):
    """Adds to a finished fit's runs, unless the solver has changed since."""

    def __init__(self, fit: StoredRuns) -> None:
        manifest = fit.folder.read(MANIFEST) or {}
        super().__init__(fit.folder, manifest.get("solvers", []))
        self.simulators, self._changed = list(fit.simulators), set[Any]()

    def _check_solver(self, simulator: Any, position: int, signature: Signature) -> None:
        try:
            super()._check_solver(simulator, position, signature)
        except CheckpointError:
            self._changed.add(simulator)
            self.unread = {name for name in self.unread if not name.startswith(f"{position}-")}

    def record(self, simulator: Any, key: str, run: Run) -> None:
        if simulator not in self._changed:
            super().record(simulator, key, run)


def _is_version(name: Any) -> bool:
    """Whether a manifest's name for a solver is the user's. Format 1 had a hash for the default."""
    return name not in (None, UNVERSIONED) and not re.fullmatch("[0-9a-f]{16}", str(name))


def foreign(folder: Folder, difference: str) -> CheckpointError:
    return CheckpointError(
        f"The checkpoint {folder.path} is from another fit: {difference}. It was left as it is. "
        "Choose a new path, or delete it to start afresh."
    )
