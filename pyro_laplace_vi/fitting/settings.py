"""What a user has asked of one fit."""

from collections.abc import Callable
from typing import NamedTuple

from pyro.infer import ELBO
from pyro.optim import PyroOptim

from .history import Step

Callback = Callable[[Step], object]


class Settings(NamedTuple):
    """The arguments of `fit`, with None wherever the choice is left to it."""

    loss: ELBO | None
    optim: PyroOptim | None
    tolerance: float | None
    max_steps: int
    callback: Callback | None
    progress: bool
