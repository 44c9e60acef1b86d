"""Repeatable randomness that leaves the user's own alone."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import RLock

import torch

# The generator, like Pyro's handlers and torch's default dtype, is shared by all threads.
PROCESS_LOCK = RLock()


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch's CPU generator, and put back its state afterwards. Threads take turns."""
    with PROCESS_LOCK:
        state = torch.get_rng_state()
        torch.default_generator.manual_seed(seed)
        try:
            yield
        finally:
            torch.set_rng_state(state)


def new_seed() -> int:
    return int(torch.randint(2**62, ()))
