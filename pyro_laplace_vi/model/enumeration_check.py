"""Refusing a model whose discrete latents cannot be summed out in parallel.

Enumeration gives a site all its values at once, along a new dimension. A model that was not written
for that may fail, or may run and compute something else.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from pyro import poutine
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .. import budget
from ..errors import ModelError
from ..seeding import seeded
from .batching import map_in_loop
from .layout import Layout
from .log_joint import counts, eliminate, site_log_prob
from .program import Program
from .replay import Replay

# One draw of the states may be one for which a wrong sum happens to be right.
TRIALS = 3
_RULES = (
    "Use such a site only in tensor operations that broadcast on the left, such as torch.where and "
    "indexing. Do not branch on it, slice with it, or combine the entries of its plate, and run a "
    "loop over steps with pyro.markov."
)
_SMALLER = (
    "Let each site depend on fewer of them, or train on minibatches with TraceEnum_ELBO in a "
    "pyro.infer.SVI loop."
)


def check_enumeration(program: Program, layout: Layout, x: Tensor) -> None:
    """Compare each site's table with a plain run of the model, in a few states."""
    if not layout.enumerated or program.as_in_format_1:  # What was saved then must still open.
        return
    try:
        with seeded(0), poutine.block():
            map_in_loop(partial(_compare, program, layout), x[None])
    except ModelError:
        raise
    except (RuntimeError, ValueError, LookupError, TypeError, AssertionError) as error:
        raise _refusal(layout, f"the model then raises {error!r}") from error


def _compare(program: Program, layout: Layout, point: Tensor) -> Tensor:
    with _SizeLimit(layout):
        with seeded(0):
            run = Replay(layout, point).run(program)
        elimination = eliminate(run)
    for _ in range(TRIALS if elimination.log_density.isfinite() else 0):
        states = elimination.sample_states()
        with seeded(0):
            plain = Replay(layout, point, elimination.values_at(states), run.indices).run(program)
        for name in (name for name, msg in plain.sites.items() if counts(msg)):
            summed, own = elimination.log_prob_at(name, states), site_log_prob(plain, name).sum()
            if not summed.double().isclose(own.double(), atol=1e-5):
                raise _refusal(layout, f"site {name!r} then has another density than it should")
    return point


def _refusal(layout: Layout, cause: str, remedy: str = _RULES) -> ModelError:
    first, *others = layout.enumerated
    subject = f"{first!r} and {len(others):,} more" if others else repr(first)
    return ModelError(
        f"The model's discrete latents ({subject}) are summed out by giving each all its values at "
        f"once, but {cause}. {remedy} See https://pyro.ai/examples/enumeration.html."
    )


class _SizeLimit(TorchFunctionMode):
    """Each site that a value depends on multiplies its size, so a few dozen would fill memory."""

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.layout = layout

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.numel() > budget.MAX_STATES:
            cause = f"that makes a table of over {budget.MAX_STATES:,} numbers"
            raise _refusal(self.layout, cause, _SMALLER)
        return result
