"""Hamiltonian dynamics on a whitened field, whose Gaussian part is followed exactly.

This is split HMC (Shahbaba, Lan, Johnson and Neal, 2014). The Gaussian part is a rotation, so only
the rest of the force adds to the error in the energy.
"""

import math
from collections.abc import Callable
from typing import Protocol

from torch import Tensor


class Whitened(Protocol):
    """Rows of a whitened field, with their log densities and the gradients of those."""

    @property
    def z(self) -> Tensor: ...

    @property
    def values(self) -> Tensor: ...

    @property
    def gradients(self) -> Tensor: ...


def quarter_turn[State: Whitened](
    start: State, at: Callable[[Tensor], State], momentum: Tensor, steps: int
) -> tuple[State, Tensor]:
    """The state after the time in which a Gaussian forgets its start, and the energy's error."""
    angle, end, first = math.pi / 2 / steps, start, momentum
    for _ in range(steps):
        momentum = momentum + angle / 2 * (end.gradients + end.z)
        z = math.cos(angle) * end.z + math.sin(angle) * momentum
        momentum = math.cos(angle) * momentum - math.sin(angle) * end.z
        end = at(z)
        momentum = momentum + angle / 2 * (end.gradients + end.z)
    return end, (momentum.square() - first.square()).sum(1) / 2 + start.values - end.values
