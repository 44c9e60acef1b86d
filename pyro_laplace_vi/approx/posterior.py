"""An approximate posterior, as a value that needs no guide and no param store."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from torch import Tensor

from ..gaussian.families import Gaussian
from ..model.density import Density, Params
from ..model.gradient_check import has_true_gradients
from ..model.joint import Joint
from ..model.values import site_values
from ..tolerance import CORRECTION_SHARE
from .family import Family


class LocalFit(NamedTuple):
    """How well the locals match their posterior, at the median of the globals."""

    num_groups: int = 1
    variance: float = 0.0
    """What the locals add to the variance of the log ratio."""
    gap: float = 0.0
    """How far the density that the globals were fitted to lies below their marginal, in nats."""
    bias: float = 0.0
    """About how many sds that moves the globals."""
    shift: float = 0.0
    """The largest error in a local's mean, in sds, or in its log sd."""
    site: str = ""
    can_resample: bool = False
    other_mode: str | None = None
    """A local site that has a second mode of like height."""

    def is_near(self, tolerance: float) -> bool:
        return max(self.shift, self.bias) < CORRECTION_SHARE * tolerance


@dataclass(frozen=True, eq=False)
class Posterior:
    """A Gaussian on the globals, which here are all the latents. `NestedPosterior` adds locals.

    Each `joint` is the model on all its data.
    """

    family: Family

    @property
    def gaussian(self) -> Gaussian:
        return self.family.gaussian

    @property
    def centre(self) -> Tensor:
        """A flat unconstrained point at or near the centre."""
        return self.gaussian.loc

    @property
    def globals(self) -> Tensor | slice:
        """The flat coordinates that the Gaussian covers."""
        return slice(None)

    @property
    def has_gaussian_globals(self) -> bool:
        """Whether the globals are drawn from the Gaussian itself, with no further map."""
        return True

    # Drawing

    def draw(self, z: Tensor) -> Tensor:
        """Standard normal rows to flat unconstrained draws."""
        return self.gaussian.unwhiten(z)

    def global_values(self, joint: Joint, z: Tensor) -> dict[str, Tensor]:
        """Standard normal rows of the Gaussian to the values of its sites."""
        return site_values(joint.program, joint.layout, self.draw(z), list(joint.layout.sites))

    def with_locals(self, points: Tensor) -> Tensor:
        """Whole flat points, from rows that may hold the globals alone."""
        return points

    @property
    def has_true_marginal(self) -> bool:
        """Whether `marginal` gives the globals' own density, and not a bound on it."""
        return True

    def local_fit(self) -> LocalFit:
        return LocalFit()

    # Fitting

    def on(self, joint: Joint) -> Self:
        """The same posterior, ready to be fitted to these data."""
        return self

    def marginal(self, joint: Joint) -> Density:
        """The density that the Gaussian approximates."""
        return joint

    def moved_to(self, gaussian: Gaussian, joint: Joint) -> Self:
        return replace(self, family=self.family.nearest(gaussian, self.marginal(joint)))

    def after_step(self, family: Family, params: Params) -> Self:
        """`params` are those of the marginal."""
        return replace(self, family=family)

    def is_differentiable(self, joint: Joint) -> bool:
        """Whether the gradients that fitting needs are true where the Gaussian has its mass."""
        return has_true_gradients(joint, self.gaussian)

    def enriched(self, joint: Joint, tolerance: float) -> Self | None:
        """The same posterior in a wider family, if that would fit noticeably better."""
        return None

    def completed(self, joint: Joint) -> Self:
        """The same posterior at full accuracy, ready to be drawn from."""
        return replace(self, family=self.family.completed(self.marginal(joint)))
