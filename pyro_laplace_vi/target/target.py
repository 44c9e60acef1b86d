"""The log joint of a model, for many points at once."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import ModelError
from .batching import NUMERICAL_ERRORS, Batcher, first_that_works
from .density import log_joint
from .layout import Layout
from .program import Program
from .replay import Replay

# Numbers in a chunk's largest tensor. Elementwise work is fastest while that stays in cache.
CACHED_NUMBERS = 2**18
# The allocator reuses blocks of under 32 MB. Larger ones are faulted in anew, at twice the cost.
REUSED_NUMBERS = 4_100_000
# Numbers that a chunk may keep for its backward pass: 512 MB.
MAX_NUMBERS = 2**26
# Starting one tensor operation takes as long as computing about this many numbers.
OPERATION_WORK = 2**11


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch's CPU generator, and put back its state afterwards."""
    state = torch.get_rng_state()
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        torch.set_rng_state(state)


def new_seed() -> int:
    return int(torch.randint(2**62, ()))


class Evaluation(NamedTuple):
    values: Tensor
    """The log joint at each point: minus infinity wherever it or its gradient is not finite."""
    gradients: Tensor
    """Zero wherever the value is minus infinity."""
    param_gradient: Tensor
    """The gradient by the model's params, flattened, joined, and summed with the weights."""


@dataclass(frozen=True)
class Plan:
    """How a model is best run, learned from one trial."""

    batcher: Batcher
    chunk: int
    work: int
    """Numbers computed for each point: a repeatable stand-in for time."""
    overhead: int
    """The cost of starting a run's operations, however many points they cover, in those units."""
    is_random: bool
    """Whether a run draws random numbers, as a minibatch or dropout does."""
    subsampled: tuple[str, ...]
    """The plates that cover only some of their rows."""


class Target:
    """A program's log joint as a function of flat unconstrained latents, Jacobians included."""

    def __init__(
        self, program: Program, layout: Layout, x: Tensor, plan: Plan | None = None
    ) -> None:
        """`x` is any point at which the model runs. `plan` may come from data of the same shape."""
        self.program = program
        self.layout = layout
        self.params: dict[str, Tensor] = {}
        self.seed = 0
        """Fixes the minibatch, so that all points and all calls see the same one."""
        self.plan = plan or self._make_plan(x)

    def log_joint(self, x: Tensor) -> Tensor:
        """The log joint at each row, or minus infinity where it is not finite."""
        with torch.no_grad():
            return self._in_chunks(lambda rows: self._values_only(x[rows]), x).values

    def evaluate(self, x: Tensor, weights: Tensor | None = None) -> Evaluation:
        """The log joint and its gradient at each row. Given weights, also by the model's params."""

        def on(rows: slice) -> Evaluation:
            return self._with_gradients(x[rows], None if weights is None else weights[rows])

        with torch.enable_grad():
            return self._in_chunks(on, x)

    def traced(self, x: Tensor) -> Tensor:
        """The log joint at each row, in one piece and with its autograd graph."""
        with seeded(self.seed) if self.plan.is_random else nullcontext():
            return self.plan.batcher.map(self._at_point, x)

    def _at_point(self, point: Tensor) -> Tensor:
        run = Replay(self.layout, point).run(self.program)
        self._subsampled = tuple(run.subsampled)
        self.params = {name: leaf for name, leaf in run.params.items() if leaf.requires_grad}
        return log_joint(run)

    def _values_only(self, x: Tensor) -> Evaluation:
        values = self.traced(x).nan_to_num(-torch.inf, -torch.inf, -torch.inf)
        return Evaluation(values, x[:, :0], x.new_zeros(0))

    def _with_gradients(self, x: Tensor, weights: Tensor | None) -> Evaluation:
        x = x.detach().requires_grad_()
        values = self.traced(x)
        leaves = [x] if weights is None else [x, *self.params.values()]
        weights = torch.ones_like(values) if weights is None else weights
        if values.requires_grad:
            # Passing the weights as grad_outputs would import SymPy, which takes longer than a fit.
            gradients, *rest = torch.autograd.grad(values @ weights, leaves, materialize_grads=True)
        else:
            gradients, *rest = map(torch.zeros_like, leaves)
        param_gradient = torch.cat([x.new_zeros(0), *(part.flatten() for part in rest)])
        values, gradients = values.detach(), gradients / weights[:, None]
        valid = (values + gradients.sum(-1)).isfinite()
        if not valid.all():
            values = torch.where(valid, values, -torch.inf)
            gradients = torch.where(valid[:, None], gradients, 0.0)
            if rest and valid.any():
                param_gradient = self._with_gradients(x[valid], weights[valid]).param_gradient
            elif rest:
                param_gradient = torch.zeros_like(param_gradient)
        return Evaluation(values, gradients, param_gradient)

    def _in_chunks(self, fn: Callable[[slice], Evaluation], x: Tensor) -> Evaluation:
        size = math.ceil(len(x) / math.ceil(len(x) / self.plan.chunk))
        pending = [(start, min(start + size, len(x))) for start in range(0, len(x), size)][::-1]
        done: list[Evaluation | None] = []
        while pending:
            start, stop = pending.pop()
            try:
                done.append(fn(slice(start, stop)))
            except ModelError:
                raise
            except NUMERICAL_ERRORS:  # One bad point fails its whole chunk: find it.
                if (middle := (start + stop) // 2) > start:
                    pending += [(middle, stop), (start, middle)]
                else:
                    done.append(None)
        return _join(done, x)

    def _make_plan(self, x: Tensor) -> Plan:
        points = x.detach().expand(2, -1).clone().requires_grad_()
        own: list[int] = []
        shared: list[int] = []

        def measure(saved: Tensor) -> Tensor:
            (own if saved.requires_grad else shared).append(saved.numel())
            return saved.detach()

        def attempt(batcher: Batcher) -> None:
            own.clear()
            with (
                torch.enable_grad(),
                torch.autograd.graph.saved_tensors_hooks(measure, lambda t: t),
            ):
                batcher.map(self._at_point, points)

        before = torch.get_rng_state()
        batcher, _ = first_that_works(attempt)
        is_random = not torch.equal(before, torch.get_rng_state())
        torch.set_rng_state(before)
        work = max(sum(own) // 2, len(x))
        largest = max([len(x), *(size // 2 for size in own)])
        # Each chunk reads the shared data again, so large data call for larger chunks.
        chunk = min(max(CACHED_NUMBERS, max(shared, default=0) // 16), REUSED_NUMBERS) // largest
        chunk = max(1, min(chunk, MAX_NUMBERS // (2 * work)))
        overhead = OPERATION_WORK * (len(own) + 16)
        work = work if batcher.vectorised else work + overhead // 2
        return Plan(batcher, chunk, work, overhead, is_random, self._subsampled)


def _join(parts: list[Evaluation | None], x: Tensor) -> Evaluation:
    """Join the evaluations of chunks, where None is a point at which the model raised."""
    good = [part for part in parts if part is not None]
    if len(parts) == len(good) == 1:
        return good[0]
    like = good[0] if good else Evaluation(x[:1, 0], x, x.new_zeros(0))
    failure = Evaluation(
        x.new_full((1,), -torch.inf),
        torch.zeros_like(like.gradients[:1]),
        torch.zeros_like(like.param_gradient),
    )
    values, gradients, param_gradients = zip(*(part or failure for part in parts))
    return Evaluation(torch.cat(values), torch.cat(gradients), torch.stack(param_gradients).sum(0))
