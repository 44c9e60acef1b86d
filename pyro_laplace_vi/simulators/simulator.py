"""A solver without gradients, callable from a Pyro model."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import Any

import numpy as np
import torch
from pyro.poutine.runtime import effectful, get_plates
from torch import Tensor

from ..errors import ModelError, SimulatorError, require_positive
from ..private_api import PARTICLE_PLATES
from .jacobian import Jacobian
from .run_arrays import arrays_of, runs_from
from .runner import Runner
from .signature import Signature
from .together import together


class Simulator:
    """Makes a NumPy function or an external solver callable with tensors, inside a model.

    :param fn: Takes one array for each tensor of one sample. Returns an array, or a tuple or dict
        of arrays. A UM-Bridge model also works.
    :param jacobian: Takes the same arrays, and returns the derivatives of the outputs by them: an
        array of shape `output.shape + input.shape`, or a tuple with one for each input. Each call
        counts as a run.
    :param rom: A cheap approximation of `fn`, called in the same way; or a builder of one from
        runs, which has a `build(inputs, outputs)` method. By default, a Gaussian process.
    :param executor: Where runs happen. By default, here and one at a time.
    :param batch_size: How many runs `fit` should make in each round, such as the number of workers.
        It then takes fewer rounds, and more runs. By default it takes as few runs as it can.
    :param vectorized: Whether `fn` takes and returns whole batches, along a first dimension.
    :param timeout: Seconds after which a run is stopped, and counts as failed.
    :param retries: How often a failed run is tried again before its input gets zero density.
    :param version: Names the solver. Runs are reused only under the same name. Without one, a fit
        that reuses runs first repeats one of them, to see whether the solver has changed.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        *,
        jacobian: Callable[..., Any] | None = None,
        rom: Any = None,
        executor: Executor | None = None,
        batch_size: int | None = None,
        vectorized: bool = False,
        timeout: float | None = None,
        retries: int = 1,
        version: str | None = None,
    ) -> None:
        if not callable(fn):
            raise TypeError(f"Simulator needs a function, not {fn!r}.")
        if not (rom is None or callable(rom) or hasattr(rom, "build")):
            raise TypeError(f"rom must be a function or have a build method, but is {rom!r}.")
        if not (jacobian is None or callable(jacobian)):
            raise TypeError(f"jacobian must be a function, but is {jacobian!r}.")
        require_positive(batch_size=batch_size)
        if retries < 0 or not (timeout is None or timeout > 0):
            raise ValueError("retries must not be negative, and timeout must be positive.")
        self.fn = _call_of(fn) if hasattr(fn, "get_input_sizes") else fn
        self.rom, self.executor, self.vectorized = rom, executor, vectorized
        self.timeout, self.retries, self.version = timeout, retries, version
        self.name = getattr(fn, "__name__", None) or getattr(fn, "name", type(fn).__name__)
        self.num_runs = 0
        """Samples that `fn` has been run on, failed attempts included."""
        self.last_error: BaseException | None = None
        """The cause of the latest failed run."""
        self.batch_size = batch_size
        self.runner = Runner(self)
        self.jacobian = jacobian and Jacobian(jacobian, self)
        self._sample_dims: list[int] | None = None

    def __call__(self, *inputs: Any) -> Any:
        tensors = [self._as_tensor(value) for value in inputs]
        device = next((value.device for value in tensors if not value.is_cpu), None)
        return _simulate(self, [value.to(device=device) for value in tensors])

    def add_runs(self, inputs: Any, outputs: Any) -> None:
        """Hand in runs that were made elsewhere, for later fits to learn from.

        Without a `version`, the next fit repeats one of them to test them. Runs whose outputs are
        not finite are left out.

        :param inputs: An array with a first dimension for the runs, or a tuple with such an array
            for each argument of `fn`.
        :param outputs: What `fn` returns, with a first dimension for the runs in each array.
        """
        self.runner.add(*runs_from(inputs, outputs))

    def get_runs(self) -> tuple[Any, Any]:
        """The inputs and outputs of all successful runs, as NumPy arrays for `add_runs`."""
        return arrays_of(self.runner.journal, self.name)

    def _as_tensor(self, value: Any) -> Tensor:
        if isinstance(value, list | tuple) and any(isinstance(part, Tensor) for part in value):
            return torch.stack([self._as_tensor(part) for part in value])
        try:
            return torch.as_tensor(value)
        except TypeError, ValueError, RuntimeError:
            raise TypeError(
                f"Simulator {self.name!r} takes only tensors and numbers, not {value!r}. Bind "
                "other settings first, as in Simulator(functools.partial(fn, method=...))."
            ) from None

    def run(
        self, signature: Signature, rows: Tensor, *, afresh: bool = False
    ) -> tuple[Signature, Tensor]:
        """The flat outputs for each row of flat inputs, with NaN where the solver fails.

        :param afresh: Run the solver even where an earlier run would do.
        """
        inputs = rows.detach().double().cpu().numpy()
        ((found, outputs),) = together([self.runner.outputs(signature, inputs, afresh=afresh)])
        return found, torch.from_numpy(outputs).to(rows.device)

    def run_once(self, inputs: Sequence[Tensor], *, afresh: bool) -> tuple[Signature, Tensor]:
        """The flat outputs for one sample, which must not fail."""
        flat = torch.cat([value.double().reshape(1, -1) for value in inputs], -1)
        found, (outputs,) = self.run(Signature.of_inputs(inputs), flat, afresh=afresh)
        self._require_success(outputs)
        return found, outputs

    def _require_success(self, outputs: Tensor) -> None:
        if outputs.isnan().any():
            raise SimulatorError(
                f"Simulator {self.name!r} fails at this input: {self.last_error!r}."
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
        if not batch:
            self._require_success(outputs)
        outputs = outputs.to(output_dtype(inputs))
        return found.tensors(_NoGradient.apply(outputs.reshape(*batch, -1), flat, self.name))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "executor": None, "last_error": None}


def run_together(calls: Sequence[tuple[Any, Signature, Tensor]]) -> list[Tensor]:
    """The flat outputs of several calls, each a simulator with rows of inputs, in one round."""
    groups: defaultdict[tuple[Any, Signature], list[int]] = defaultdict(list)
    for index, (simulator, signature, _) in enumerate(calls):
        groups[simulator, signature].append(index)
    inputs = (
        torch.cat([calls[i][2] for i in group]).detach().double() for group in groups.values()
    )
    tasks = [
        simulator.runner.outputs(signature, rows.cpu().numpy())
        for (simulator, signature), rows in zip(groups, inputs)
    ]
    found: dict[int, Tensor] = {}
    for group, (_, outputs) in zip(groups.values(), together(tasks)):
        found |= zip(group, torch.from_numpy(outputs).split([len(calls[i][2]) for i in group]))
    return [found[index].to(rows.device) for index, (*_, rows) in enumerate(calls)]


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


def output_dtype(inputs: Sequence[Tensor]) -> torch.dtype:
    is_wide = any(value.dtype == torch.float64 for value in inputs)
    return torch.float64 if is_wide else torch.get_default_dtype()


def no_gradients(name: str) -> ModelError:
    return ModelError(
        f"Simulator {name!r} has no gradients, so this loss would return the prior. Use "
        "fit(model), or ScoreELBO or MultifidelityELBO with AutoFullCovariance or AutoMeanField."
    )


def _call_of(model: Any) -> Callable[..., Any]:
    """A UM-Bridge model as a solver. The model takes and returns lists of lists."""

    def solver(*arrays: np.ndarray) -> Any:
        outputs = model([array.ravel().tolist() for array in arrays], {})
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    return solver
