"""Repeatable randomness that leaves the user's own alone."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from threading import RLock

import torch
from torch import Tensor

# The generator, like Pyro's handlers and torch's default dtype, is shared by all threads.
PROCESS_LOCK = RLock()


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch's generators, and put back their states afterwards. Threads take turns."""
    with PROCESS_LOCK, ExitStack() as stack:
        for generator in _generators():
            stack.callback(generator.set_state, generator.get_state())
        reseed(seed)
        yield


def reseed(seed: int) -> None:
    for generator in _generators():
        generator.manual_seed(seed)


def random_state() -> list[Tensor]:
    return [generator.get_state() for generator in _generators()]


def _generators() -> list[torch.Generator]:
    """Those of the GPUs exist once a tensor has been put on one."""
    return [torch.default_generator, *torch.cuda.default_generators]


def new_seed() -> int:
    return int(torch.randint(2**62, ()))
