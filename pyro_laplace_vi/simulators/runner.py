"""Getting a solver's outputs for a batch of inputs, from earlier runs or from new ones."""

import uuid
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from ..errors import SimulatorError, SimulatorStopped
from .execution import Batch, JobSettings
from .journal import Journal, Run, key_of
from .ledger import current_ledger, open_ledger
from .repeats import is_same_result, is_within_noise
from .signature import Signature, UnusableOutputs, flatten_outputs
from .together import Attempt, Task, together

# After this many inputs in a row have failed, and one that used to work, the solver is down.
MAX_FAILURES_IN_A_ROW = 24
# So many runs at one input show the size of a random solver's noise well enough to compare with.
NOISE_RUNS = 4

RunOutcome = tuple[Signature, np.ndarray] | BaseException


class Runner:
    """The part of a `Simulator` that runs its solver and remembers the results."""

    def __init__(self, simulator: Any) -> None:
        self.simulator = simulator
        self.journals: defaultdict[str | None, Journal] = defaultdict(Journal)
        self.shapes: defaultdict[Signature, dict[Signature, set[str]]] = defaultdict(dict)
        """For each signature of inputs, the runs that have given each signature of outputs."""
        self.may_crash = False
        """Whether the solver is suspected of ending its process, and so runs in a child."""
        self._has_crashed = False
        self._name = uuid.uuid4().hex
        self._period = 0
        self._context: Any = None
        self._failed: set[str] = set()
        self._doubted: set[int] = set()
        self._made: set[str] = set()
        """The runs that have come into memory in this period."""
        self._inherited: dict[Hashable, list[str]] = {}

    @property
    def journal(self) -> Journal:
        return self.journals[self.simulator.version]

    def outputs(
        self, signature: Signature, inputs: np.ndarray, *, afresh: bool = False
    ) -> Task[tuple[Signature, np.ndarray]]:
        """The flat outputs for each row of flat inputs, with NaN where the solver fails."""
        self._enter_period()
        current_ledger().meet(self.simulator, signature)
        keys = [key_of(signature, row) for row in inputs]
        if afresh:  # The model could not take the shapes that have been seen so far.
            self.shapes.pop(signature, None)
        rows = {
            k: r for k, r in zip(keys, inputs) if k not in self._failed and np.isfinite(r).all()
        }
        runs = {key: run for key in rows if not afresh and (run := self.recall(signature, key))}
        wanted = {
            key: row for key, row in rows.items() if not self.is_good(signature, runs.get(key))
        }
        if wanted:
            yield from self._pay_for(signature, wanted, runs)
        if (usual := self.usual_outputs(signature)) is None:
            if isinstance(self.simulator.last_error, UnusableOutputs):
                raise self.simulator.last_error  # No other input would fare better.
            raise SimulatorError(self._all_failed()) from self.simulator.last_error
        outputs = np.full((len(keys), usual.size), np.nan)
        for row, key in zip(outputs, keys):
            if self.is_good(signature, runs.get(key)):
                row[:] = runs[key].outputs
        return usual, outputs

    def recall(self, signature: Signature, key: str) -> Run | None:
        """An earlier run of this solver as it is now. One from disk may be a failure."""
        ledger, journal = current_ledger(), self.journal
        if (run := ledger.recall(self.simulator, signature, key)) is not None:
            if run.outputs is not None:
                self._made.update([] if key in journal.runs else [key])
                journal.add(key, run, self._period, signature)
        elif journal.signatures.get(key) == signature and self._still_holds(
            journal.periods[key], signature
        ):
            run = journal.runs[key]
            if ledger.is_new(self.simulator, key):  # The process that resumes this fit needs it.
                ledger.record(self.simulator, key, run)
        if run is not None:
            self.note_shapes(signature, key, run)
        return run

    def note_shapes(self, signature: Signature, key: str, run: Run) -> None:
        if run.outputs is not None and run.signature is not None:
            for keys in self.shapes[signature].values():
                keys.discard(key)
            self.shapes[signature].setdefault(run.signature, set()).add(key)

    def add(self, signature: Signature, runs: Iterable[Run]) -> None:
        """Take in runs that were made elsewhere, as a period with a negative number."""
        period = min([0, *self.journal.periods.values()]) - 1
        for run in runs:
            self.journal.add(key_of(signature, run.inputs), run, period, signature)

    def earlier_keys(self, signature: Signature, fit: Hashable) -> list[str]:
        """The runs in memory that a fit may learn from.

        The same fit is given the same ones again, so that it repeats its answer at no cost.
        """
        self._enter_period()
        keys = self.journal.keys_of(signature)
        earlier = [key for key in keys if key not in self._made]
        return self._inherited.setdefault((fit, signature, self.simulator.version), earlier)

    def recall_all(self, signature: Signature, keys: Iterable[str]) -> list[Run]:
        """Those of the runs that succeeded and still hold, in a fixed order."""
        self._enter_period()
        current_ledger().meet(self.simulator, signature)
        runs = [self.recall(signature, key) for key in sorted(keys)]
        return [run for run in runs if run and self.is_good(signature, run)]

    def repeats(
        self, signature: Signature, runs: Sequence[Run], *, were_given: bool = False
    ) -> bool | None:
        """Whether the solver still gives the first of these results. None if it seems down."""
        inputs, before, shapes, _ = runs[0]
        for _ in range(self.simulator.retries + 1):
            if isinstance(now := self._once(signature, inputs), BaseException):
                continue
            if now[0] != shapes or is_same_result(now[1], runs, were_given=were_given):
                return now[0] == shapes
            # A random solver never repeats itself. Further runs show how far apart it may be.
            new = [now[1]]
            while len(new) < NOISE_RUNS and (len(new) < 2 or np.ptp(new, axis=0).any()):
                if (
                    isinstance(now := self._once(signature, inputs), BaseException)
                    or now[0] != shapes
                ):
                    return False
                new.append(now[1])
            return before is not None and is_within_noise(before, new)
        # If it works elsewhere, then it has come to refuse that input.
        return None if isinstance(self._once(signature, runs[-1].inputs), BaseException) else False

    def _enter_period(self) -> None:
        """Between one fit and the next, the user may have changed the solver or mended a fault."""
        ledger = open_ledger()
        context = ledger and weakref.ref(ledger), self.simulator.version
        if context != self._context:
            self._context, self._period = context, self._period + 1
            self._failed.clear()
            self._doubted.clear()
            self._made.clear()
            self.shapes.clear()
        elif ledger is None:
            self._failed.clear()
        current_ledger().let_evaluations_off()

    def _still_holds(self, period: int, signature: Signature) -> bool:
        """Whether a period's runs are of this solver. No look at its code could show that."""
        if period == self._period:
            return True
        if period in self._doubted:
            return False
        journal, is_named = self.journal, self.simulator.version is not None
        runs, were_given = list(journal.of_period(period, signature)), period < 0
        holds = is_named or self.repeats(signature, runs, were_given=were_given)
        if holds:
            journal.merge(period, self._period)
        elif holds is None:  # These runs may be good, so they are kept for a later fit.
            self._doubted.add(period)
        else:
            journal.forget(period)
            if were_given:
                warnings.warn(
                    f"Simulator {self.simulator.name!r} does not repeat a run from add_runs, so "
                    f"those {len(runs):,} are not used. Check their columns' order and units.",
                    RuntimeWarning,
                    stacklevel=2,
                )
        return bool(holds)

    def usual_outputs(self, signature: Signature) -> Signature | None:
        """The commonest signature. A tie goes to the later, as a first run may be cut short."""
        seen = self.shapes[signature]
        return max(reversed(seen), key=lambda found: len(seen[found]), default=None)

    def is_good(self, signature: Signature, run: Run | None) -> bool:
        succeeded = run is not None and run.outputs is not None
        return succeeded and run.signature == self.usual_outputs(signature)  # type: ignore[union-attr]

    def _pay_for(
        self, signature: Signature, wanted: dict[str, np.ndarray], runs: dict[str, Run]
    ) -> Task[None]:
        """Add the runs to `runs`. Failures count against their inputs unless the solver is down."""
        ledger = current_ledger()
        is_new = any(ledger.is_new(self.simulator, key) for key in wanted)
        # An input that failed in an earlier fit gets one more attempt, in case the cause has gone.
        yield from self._try_each(signature, wanted, runs, retried=wanted.keys() - runs.keys())
        failed = [key for key in wanted if not self.is_good(signature, runs[key])]
        if len(failed) == len(wanted) > 1 and self._is_down(signature):
            failed = yield from self._outlast_outage(signature, wanted, runs)
        self._failed.update(failed)
        self.may_crash = self._has_crashed or (self.may_crash and not is_new)
        ledger.num_failures += len(failed)
        ledger.num_crashes += sum(runs[key].attempts - 1 for key in wanted.keys() - failed)
        if cut := [runs[key].signature for key in failed if runs[key].outputs is not None]:
            usual = self.usual_outputs(signature)
            self.simulator.last_error = ValueError(
                f"It returned shapes {cut[-1].shapes}, not {usual.shapes}."  # type: ignore[union-attr]
            )

    def _outlast_outage(
        self, signature: Signature, wanted: dict[str, np.ndarray], runs: dict[str, Run]
    ) -> Task[list[str]]:
        """Try the batch until some of it succeeds. Returns the inputs that fail even after that."""
        for _ in range(max((MAX_FAILURES_IN_A_ROW - 1) // len(wanted), 1)):
            yield from self._try_each(signature, wanted, runs, retried=wanted.keys())
            failed = {k: row for k, row in wanted.items() if not self.is_good(signature, runs[k])}
            if len(failed) < len(wanted):
                yield from self._try_each(signature, failed, runs, retried=())
                return [key for key in failed if not self.is_good(signature, runs[key])]
        raise SimulatorStopped(self._all_failed()) from self.simulator.last_error

    def _try_each(
        self,
        signature: Signature,
        wanted: dict[str, np.ndarray],
        runs: dict[str, Run],
        retried: Collection[str],
    ) -> Task[None]:
        """One attempt at each input, and the simulator's retries at those in `retried`."""
        ledger, journal, period = current_ledger(), self.journal, self._period

        def keep(key: str, outcome: RunOutcome) -> None:
            attempts = runs[key].attempts + 1 if key in runs else 1
            runs[key] = Run(wanted[key].copy(), None, None, attempts)
            if not isinstance(outcome, BaseException):
                runs[key] = runs[key]._replace(signature=outcome[0], outputs=outcome[1])
                self.note_shapes(signature, key, runs[key])
                journal.add(key, runs[key], period, signature)
                self._made.add(key)
            ledger.record(self.simulator, key, runs[key])

        todo = list(wanted)
        for attempt in range(self.simulator.retries + 1):
            if not todo:
                break
            is_new = any(ledger.is_new(self.simulator, key) for key in todo)
            # A retry goes row by row, so that one bad sample does not fail the others again.
            rows = {key: wanted[key] for key in todo}
            yield from self._attempt(signature, rows, keep, is_new, whole=not attempt)
            todo = [k for k in wanted if k in retried and not self.is_good(signature, runs[k])]

    def _is_down(self, signature: Signature) -> bool:
        """After a whole batch has failed, whether an input that has just worked fails too."""
        known = next(self.journal.of_period(self._period, signature), None)
        if known is None:
            return False
        return isinstance(self._once(signature, known.inputs), BaseException)

    def _once(self, signature: Signature, inputs: np.ndarray) -> RunOutcome:
        """One attempt that tests the solver, and is not kept."""
        outcomes: dict[str, RunOutcome] = {}
        rows = {key_of(signature, inputs): inputs}
        together([self._attempt(signature, rows, outcomes.__setitem__, is_new=False)])
        return outcomes.popitem()[1]

    def _attempt(
        self,
        signature: Signature,
        rows: dict[str, np.ndarray],
        keep: Callable[[str, RunOutcome], None],
        is_new: bool,
        whole: bool = True,
    ) -> Task[None]:
        """Run the solver once at each row, and hand `keep` each outcome as soon as it is known."""
        simulator, ledger, keys = self.simulator, current_ledger(), list(rows)
        groups = [keys] if simulator.vectorized and whole else [[key] for key in keys]
        inputs = (np.stack([rows[key] for key in group]) for group in groups)
        jobs = [signature.arrays(x if simulator.vectorized else x[0]) for x in inputs]

        def finish(job: int, result: Any) -> None:
            group = groups[job]
            simulator.num_runs += len(group)
            ledger.num_runs += len(group)
            errors = []
            for key, outcome in zip(group, _outcomes(result, len(group), simulator.vectorized)):
                if isinstance(outcome, BaseException):
                    simulator.last_error = outcome
                    self._has_crashed |= isinstance(outcome, ChildProcessError)
                try:
                    keep(key, outcome)
                except OSError as error:  # The disk is full. The other rows must still be kept.
                    errors.append(error)
            if errors:
                raise errors[0]

        settings = JobSettings(simulator.timeout, self.may_crash, self._name)
        batch = Batch(simulator.fn, jobs, simulator.executor, settings, finish)
        yield Attempt(simulator, keys, is_new, batch)

    def _all_failed(self) -> str:
        return (
            f"Every recent run of simulator {self.simulator.name!r} failed, the last with "
            f"{self.simulator.last_error!r}. Earlier runs are kept."
        )

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_context": None}


def _outcomes(result: Any, count: int, vectorized: bool) -> list[RunOutcome]:
    """One job's result as an outcome for each of its rows."""
    if isinstance(result, BaseException):
        return [result] * count
    try:
        found, rows = flatten_outputs(result, count if vectorized else None)
    except UnusableOutputs as error:
        return [error] * count
    not_finite = FloatingPointError("The solver returned NaN or infinity.")
    return [(found, row) if np.isfinite(row).all() else not_finite for row in rows]
