"""A solver without gradients, callable from a Pyro model."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import Any

import numpy as np
import torch
from pyro.poutine.runtime import effectful, get_plates
from torch import Tensor

from ..errors import ModelError, SimulatorError
from ..private_api import PARTICLE_PLATES
from .runner import Runner
from .signature import Signature


class Simulator:
    """Makes a NumPy function or an external solver callable with tensors, inside a model.

    :param fn: Takes one array for each tensor of one sample. Returns an array, or a tuple or dict
        of arrays. A UM-Bridge model also works.
    :param rom: A cheap approximation of `fn`, called in the same way; or a builder of one from
        runs, which has a `build(inputs, outputs)` method. By default, a Gaussian process.
    :param executor: Where runs happen. By default, here and one at a time.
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
        self.fn = _call_of(fn) if hasattr(fn, "get_input_sizes") else fn
        self.rom, self.executor, self.vectorized = rom, executor, vectorized
        self.timeout, self.retries, self.version = timeout, retries, version
        self.name = getattr(fn, "__name__", None) or getattr(fn, "name", type(fn).__name__)
        self.num_runs = 0
        """Samples that `fn` has been run on, failed attempts included."""
        self.last_error: BaseException | None = None
        self.runner = Runner(self)
        self._sample_dims: list[int] | None = None

    def __call__(self, *inputs: Any) -> Any:
        tensors = [self._as_tensor(value) for value in inputs]
        device = next((value.device for value in tensors if not value.is_cpu), None)
        return _simulate(self, [value.to(device=device) for value in tensors])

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
        found, outputs = self.runner.outputs(signature, inputs, afresh=afresh)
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
