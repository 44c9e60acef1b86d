"""How a model is best run, learned from one trial."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from .. import budget
from ..seeding import random_state, seeded
from .batching import Batcher, first_that_works
from .layout import Layout
from .log_joint import log_joint
from .program import Program
from .replay import Replay

# Numbers in a chunk's largest tensor. Elementwise work is fastest while that stays in cache.
CACHED_NUMBERS = 2**18
# Starting one tensor operation takes as long as computing about this many numbers.
OPERATION_WORK = 2**11
TYPICAL_OPERATIONS = 16


@dataclass(frozen=True)
class Plan:
    batcher: Batcher
    chunk: int
    work: int
    """Numbers computed for each point: a repeatable stand-in for time."""
    overhead: int
    """The cost of starting a run's operations, however many points they cover, in those units."""
    accepts_gradients: bool
    """Whether the model runs on latents that require gradients, which `.numpy()` prevents."""
    is_random: bool
    """Whether a run draws random numbers, as a minibatch or dropout does."""
    subsampled: tuple[str, ...]
    """The plates that cover only some of their rows."""

    @property
    def is_costly(self) -> bool:
        """Whether a batch costs about as much as its points would one by one, as on large data."""
        return self.work > self.overhead

    @property
    def pilot_size(self) -> int:
        """Enough draws to show that a costly posterior is Gaussian, if it plainly is."""
        return max(self.affordable(2 * budget.STAGE_WORK, 64), 16)

    def affordable(self, work: int, most: int) -> int:
        """The largest power of two of points that stays within `work`."""
        return min(2 ** (work // self.work).bit_length() // 2, most)


def chunk_for(work: int, largest: int, shared: int) -> int:
    """How many points to run at once, from the size of one's largest tensor and of the data."""
    # Each chunk reads the shared data again, so large data call for larger chunks.
    chunk = min(max(CACHED_NUMBERS, shared // 2), budget.CHUNK) // largest
    return max(1, min(chunk, budget.MEMORY // work))


def make_plan(program: Program, layout: Layout, x: Tensor) -> tuple[Plan, Replay]:
    """Run the log joint on two copies of `x`, and measure what autograd keeps."""
    runs: list[Replay] = []
    points = x.detach().expand(2, -1).clone().requires_grad_()
    own: list[int] = []
    shared: list[int] = []

    def at_point(point: Tensor) -> Tensor:
        runs[:] = [Replay(layout, point).run(program)]
        return log_joint(runs[0])

    def measure(saved: Tensor) -> Tensor:
        (own if saved.requires_grad else shared).append(saved.numel())
        return saved.detach()

    @torch.enable_grad()
    def attempt(batcher: Batcher) -> None:
        if layout.needs_promotion and not batcher.promote:
            raise TypeError("The model would run, but not on its data as they are meant.")
        if layout.needs_graph:  # Values alone must work too.
            with torch.no_grad():
                batcher.map(at_point, points[:1].detach())
        own.clear()
        try:
            with saved_tensors_hooks(measure, lambda saved: saved):
                batcher.map(at_point, points)
        except RuntimeError as error:
            if "saved tensor hooks" not in str(error):
                raise
            batcher.map(at_point, points)  # `torch.func` cannot be measured in that way.
            own[:] = [2 * layout.num_observed] * TYPICAL_OPERATIONS

    with seeded(0):
        before = random_state()
        try:
            batcher, _ = first_that_works(attempt)
        except RuntimeError, TypeError:
            points = points.detach()
            batcher, _ = first_that_works(attempt)
        is_random = not all(map(torch.equal, before, random_state()))
    work = max(sum(own) // 2, len(x), 1)
    largest = max([1, len(x), *(size // 2 for size in own)])
    chunk = chunk_for(work, largest, max(shared, default=0))
    overhead = OPERATION_WORK * (len(own) + TYPICAL_OPERATIONS)
    work = work if batcher.vectorised else work + overhead // 2
    subsampled = tuple(runs[0].subsampled)
    plan = Plan(batcher, chunk, work, overhead, points.requires_grad, is_random, subsampled)
    return plan, runs[0]
