"""What the estimators share."""

import math
from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor

from ...gaussian.estimate import Estimate
from ...gaussian.families import Gaussian
from ...model.density import Density

# A draw with no density counts as this many nats worse than the worst that has one.
INVALID_PENALTY = 2.0


class Estimator(ABC):
    """Turns a Gaussian and a density into an `Estimate`, from one batch of draws."""

    resample = True
    """Whether each estimate takes new draws."""

    def __init__(self, num_particles: int, **options: Any) -> None:
        if not isinstance(num_particles, int) or num_particles < 1:
            raise ValueError(f"num_particles must be a positive integer, not {num_particles!r}.")
        super().__init__(**options)  # A subclass may be one of Pyro's losses too.
        self.num_particles = num_particles

    @abstractmethod
    def estimate(self, gaussian: Gaussian, density: Density, *, learn: bool = True) -> Estimate:
        """The ELBO at a Gaussian, with the gradient by the density's params in their own units.

        Without `learn`, the evaluations leave no trace in later estimates.
        """

    def accept(self, gaussian: Gaussian) -> None:  # noqa: B027
        """A step is about to be taken from here."""

    def restart(self) -> None:  # noqa: B027
        """Forget what was learned about the density, which has changed."""

    def substeps(self, step: int) -> tuple[int, Estimator, Density] | None:
        """How many cheap steps should follow this one, by which estimator and on which density."""
        return None

    def redraw(self, num_particles: int) -> None:
        """Use this many new draws from now on."""
        self.num_particles = num_particles

    def is_current(self, estimate: Estimate) -> bool:
        """Whether an earlier estimate is as good as one made now."""
        return True


def standard_error(signal: Tensor) -> float:
    return float(signal.std()) / math.sqrt(len(signal)) if len(signal) > 1 else 0.0


def fill_invalid(signal: Tensor, max_share: float, weights: Tensor | float = 1.0) -> Tensor:
    """Give a value to draws that have no density, as where a tail crosses a hard limit.

    If they are more than `max_share` of all, the ELBO stays at minus infinity.
    """
    valid = signal.isfinite()
    if valid.all() or (weights * ~valid).double().mean() > max_share:
        return signal
    return signal.where(valid, signal[valid].min() - INVALID_PENALTY)
