"""A solver without gradients, callable from a Pyro model."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from typing import Any

import numpy as np
import torch
from pyro.poutine.runtime import effectful, get_plates
from torch import Tensor

from ..errors import ModelError, SimulatorError
from .execution import outcomes
from .journal import Journal, Run, key_of
from .ledger import current_ledger
from .signature import Signature, flatten_outputs

# The plates in which Pyro vectorises particles and predictions.
PARTICLE_PLATES = {"num_particles_vectorized", "_num_predictive_samples"}
# After this many inputs in a row have failed, the solver is taken to be down.
MAX_FAILURES_IN_A_ROW = 24


class Simulator:
    """Makes a NumPy function or an external solver callable with tensors, inside a model.

    :param fn: Takes one array for each tensor of one sample. Returns an array, or a tuple or dict
        of arrays. A UM-Bridge model also works.
    :param rom: A cheap approximation of `fn`, called in the same way; or a builder of one from
        runs, which has a `build(inputs, outputs)` method. By default, a Gaussian process.
    :param executor: Where runs happen. By default, here and one at a time.
    :param vectorized: Whether `fn` takes and returns whole batches, along a first dimension.
    :param timeout: Seconds after which a run counts as failed. Python cannot stop it, so it ends in
        the background: give an external program its own time limit instead.
    :param retries: How often a failed run is tried again before its input gets zero density.
    :param version: Tells a checkpoint which solver its runs are from. By default, a checkpoint
        notices a change in `fn`, and repeats one run to see whether it matters.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        *,
        rom: Any = None,
        executor: Executor | None = None,
        vectorized: bool = False,
        timeout: float | None = None,
        retries: int = 1,
        version: str | None = None,
    ) -> None:
        if not callable(fn):
            raise TypeError(f"Simulator needs a function, not {fn!r}.")
        if not (rom is None or callable(rom) or hasattr(rom, "build")):
            raise TypeError(f"rom must be a function or have a build method, but is {rom!r}.")
        if retries < 0 or not (timeout is None or timeout > 0):
            raise ValueError("retries must not be negative, and timeout must be positive.")
        self.fn = _UMBridge(fn) if hasattr(fn, "get_input_sizes") else fn
        self.rom, self.executor, self.vectorized = rom, executor, vectorized
        self.timeout, self.retries, self.version = timeout, retries, version
        self.name = getattr(fn, "__name__", None) or getattr(fn, "name", type(fn).__name__)
        self.num_runs = 0
        """Samples that `fn` has been run on, failed attempts included."""
        self.last_error: BaseException | None = None
        self.journal = Journal()
        self._outputs: dict[Signature, Signature] = {}
        self._sample_dims: list[int] | None = None
        self._failed_in_a_row: list[str] = []

    def __call__(self, *inputs: Any) -> Any:
        return _simulate(self, [self._as_tensor(value) for value in inputs])

    def _as_tensor(self, value: Any) -> Tensor:
        if isinstance(value, list | tuple) and any(isinstance(part, Tensor) for part in value):
            return torch.stack([self._as_tensor(part) for part in value])
        try:
            return torch.as_tensor(value)
        except (TypeError, ValueError, RuntimeError):
            raise TypeError(
                f"Simulator {self.name!r} takes only tensors and numbers, not {value!r}. Bind "
                "other settings first, as in Simulator(functools.partial(fn, method=...))."
            ) from None

    def run(self, signature: Signature, rows: Tensor) -> tuple[Signature, Tensor]:
        """The flat outputs for each row of flat inputs, with NaN where the solver fails."""
        inputs = rows.detach().double().cpu().numpy()
        keys = [key_of(signature, row) for row in inputs]
        runs = {key: self.recall(signature, key) for key in keys}
        wanted = {k: row for k, row in zip(keys, inputs) if not runs[k] and np.isfinite(row).all()}
        runs |= self._pay_for(signature, wanted)
        if signature not in self._outputs or self._is_down(signature):
            self._give_up()
        outputs = np.full((len(keys), self._outputs[signature].size), np.nan)
        for row, key in zip(outputs, keys):
            if (run := runs[key]) and run.outputs is not None:
                row[:] = run.outputs
        return self._outputs[signature], torch.from_numpy(outputs).to(rows.device)

    def recall(self, signature: Signature, key: str) -> Run | None:
        stored = current_ledger().recall(self, key)
        if stored is not None:
            self.journal.add(key, stored)
        run = self.journal.get(key)
        if run is not None and run.signature is not None:
            self._outputs.setdefault(signature, run.signature)
        return run

    def _pay_for(self, signature: Signature, wanted: dict[str, np.ndarray]) -> dict[str, Run]:
        ledger = current_ledger()
        runs: dict[str, Run] = {}
        for attempt in range(1, self.retries + 2):
            todo = [key for key in wanted if key not in runs]
            if not todo:
                break
            ledger.reserve(len(todo), unrecorded=(attempt - 1) * len(todo))
            rows = np.array([wanted[key] for key in todo])
            for position, result in self._attempt(signature, rows, whole=attempt == 1):
                self.num_runs += 1
                key = todo[position]
                if isinstance(result, BaseException):
                    self.last_error = result
                    if attempt <= self.retries:
                        continue
                outputs = None if isinstance(result, BaseException) else result
                runs[key] = Run(wanted[key].copy(), outputs, self._outputs.get(signature), attempt)
                self.journal.add(key, runs[key])
                ledger.record(self, key, runs[key])
        if any(run.outputs is not None for run in runs.values()):
            self._failed_in_a_row = []
        else:
            self._failed_in_a_row += runs
        return runs

    def _attempt(
        self, signature: Signature, rows: np.ndarray, whole: bool
    ) -> Iterator[tuple[int, np.ndarray | BaseException]]:
        """Each row's position with its flat outputs or its error, as soon as that is known."""
        # A retry goes row by row, so that one bad sample does not fail the others again.
        positions = list(range(len(rows)))
        groups = (
            [positions] if self.vectorized and whole and positions else [[i] for i in positions]
        )
        jobs = [signature.arrays(rows[g] if self.vectorized else rows[g[0]]) for g in groups]
        for job, result in outcomes(self.fn, jobs, self.executor, self.timeout):
            group = groups[job]
            result = TypeError("The solver returned None.") if result is None else result
            if isinstance(result, BaseException):
                yield from ((position, result) for position in group)
                continue
            found, outputs = flatten_outputs(result, len(group) if self.vectorized else None)
            for position, row in zip(group, outputs):
                if not np.isfinite(row).all():
                    yield position, FloatingPointError("The solver returned NaN or infinity.")
                elif self._outputs.setdefault(signature, found) != found:
                    expected = self._outputs[signature].shapes
                    yield (
                        position,
                        ValueError(f"It returned shapes {found.shapes}, not {expected}."),
                    )
                else:
                    yield position, row

    def _is_down(self, signature: Signature) -> bool:
        """After many failures in a row, whether an input that used to work fails too."""
        if len(self._failed_in_a_row) < MAX_FAILURES_IN_A_ROW or current_ledger().remaining < 1:
            return False
        runs = (run for key, run in self.journal.items() if key == key_of(signature, run.inputs))
        known = next((run for run in runs if run.outputs is not None), None)
        if known is None or self.rerun(signature, known.inputs) is None:
            return True
        self._failed_in_a_row = []
        return False

    def rerun(self, signature: Signature, inputs: np.ndarray) -> np.ndarray | None:
        """One attempt that passes the journal by, to test the solver. None if it fails."""
        current_ledger().num_runs += 1
        self.num_runs += 1
        ((_, result),) = self._attempt(signature, inputs[None], whole=True)
        return None if isinstance(result, BaseException) else result

    def _give_up(self) -> None:
        # The solver is at fault rather than these inputs, so they may be tried again.
        for key in self._failed_in_a_row:
            self.journal.pop(key, None)
            current_ledger().retract(self, key)
        self._failed_in_a_row = []
        raise SimulatorError(
            f"Every recent run of simulator {self.name!r} failed, the last with "
            f"{self.last_error!r}. Earlier runs are kept."
        ) from self.last_error

    def run_directly(self, inputs: Sequence[Tensor]) -> Any:
        """Serve a call that no fit is watching: Pyro's own, or the user's."""
        dims = [value.dim() for value in inputs]
        if self._sample_dims is None or not PARTICLE_PLATES & {f.name for f in get_plates()}:
            self._sample_dims = dims
        cuts = [max(dim - own, 0) for dim, own in zip(dims, self._sample_dims)]
        batch = np.broadcast_shapes(*(value.shape[:cut] for value, cut in zip(inputs, cuts)))
        samples = [value.expand(batch + value.shape[cut:]) for value, cut in zip(inputs, cuts)]
        signature = Signature.of_inputs([value[(0,) * len(batch)] for value in samples])
        flat = torch.cat([value.double().reshape(*batch, -1) for value in samples], -1)
        found, outputs = self.run(signature, flat.reshape(-1, signature.size))
        if not batch and outputs.isnan().any():
            raise SimulatorError(
                f"Simulator {self.name!r} fails at this input: {self.last_error!r}."
            ) from self.last_error
        wide = any(value.dtype == torch.float64 for value in inputs)
        outputs = outputs.to(torch.float64 if wide else torch.get_default_dtype())
        return found.tensors(_NoGradient.apply(outputs.reshape(*batch, -1), flat, self.name))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "executor": None, "last_error": None}


@effectful(type="simulate")
def _simulate(simulator: Simulator, inputs: list[Tensor]) -> Any:
    return simulator.run_directly(inputs)


class _NoGradient(torch.autograd.Function):
    """Ties outputs to inputs, so that asking for a gradient fails rather than giving zero."""

    @staticmethod
    def forward(ctx: Any, outputs: Tensor, inputs: Tensor, name: str) -> Tensor:
        ctx.name_ = name
        return outputs.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        raise no_gradients(ctx.name_)


def no_gradients(name: str) -> ModelError:
    return ModelError(
        f"Simulator {name!r} has no gradients, so this loss would return the prior. Use "
        "fit(model), or ScoreELBO or MultifidelityELBO with AutoFullCovariance or AutoMeanField."
    )


class _UMBridge:
    """Calls a UM-Bridge model, which takes and returns lists of lists."""

    def __init__(self, model: Any) -> None:
        self.model, self.address = model, (getattr(model, "url", ""), getattr(model, "name", ""))

    def __call__(self, *arrays: np.ndarray) -> Any:
        outputs = self.model([array.ravel().tolist() for array in arrays])
        return outputs[0] if len(outputs) == 1 else tuple(outputs)
