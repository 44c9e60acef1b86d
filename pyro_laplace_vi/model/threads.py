"""How many threads a model's tensor operations get."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from threadpoolctl import ThreadpoolController

from .. import budget
from .density import Density

_controller = cache(ThreadpoolController)


def threads_for(density: Density) -> AbstractContextManager[Any]:
    """Keep a small model to one thread: on a busy machine, more are three times slower.

    This limits OpenMP itself, because `torch.set_num_threads` changes MKL's state for good.
    """
    is_small = density.plan.work * density.layout.dim < 2 * budget.STEP_WORK
    # A user's solver may want the threads itself.
    if not is_small or density.layout.calls or torch.get_num_threads() == 1:
        return nullcontext()
    return _controller().limit(limits=1, user_api="openmp")
