"""What one step needs of a variational family."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, Protocol, Self

from torch import Tensor

from ..gaussian.estimate import Estimate
from ..gaussian.families import Gaussian
from ..model.density import Density

EstimateAt = Callable[[Gaussian], Estimate]


class Family(Protocol):
    """One member of a family of Gaussians."""

    covariance_follows_mean: ClassVar[bool]
    """Whether a step may change the covariance by more than its own size shows."""

    @property
    def gaussian(self) -> Gaussian: ...

    def estimate(
        self, density: Density, estimate_at: EstimateAt, *, is_noisy: bool
    ) -> tuple[Self, Estimate]:
        """The member with what it has learned from the density, and the ELBO there.

        The gradient is pulled back to the coordinates in which `retract` takes its step.
        """

    def retract(self, step: Tensor) -> Self:
        """The member that a step leads to."""

    def nearest(self, gaussian: Gaussian, density: Density) -> Self:
        """The member that is most like a Gaussian."""

    def completed(self, density: Density) -> Self:
        """The same member, with nothing in it left over from earlier steps."""


@dataclass(frozen=True, eq=False)
class FreeGaussian:
    """A full or diagonal Gaussian, whose mean and covariance are both free."""

    gaussian: Gaussian

    covariance_follows_mean: ClassVar[bool] = False

    def estimate(
        self, density: Density, estimate_at: EstimateAt, *, is_noisy: bool
    ) -> tuple[Self, Estimate]:
        return self, estimate_at(self.gaussian)

    def retract(self, step: Tensor) -> Self:
        return replace(self, gaussian=self.gaussian.retract(step))

    def nearest(self, gaussian: Gaussian, density: Density) -> Self:
        if type(gaussian) is not type(self.gaussian):
            gaussian = self.gaussian.from_root(gaussian.loc, gaussian.factor)
        return replace(self, gaussian=gaussian)

    def completed(self, density: Density) -> Self:
        return self
