"""A site's coordinates, measured in the mean and sd that it has given the sites before it.

Where a latent sets the scale of others, the posterior is a funnel. Non-centring removes the funnel
if the data are weak, and makes one if they are strong. This lies between, and suits both: what else
is known of each entry is taken as one Gaussian observation, and is joined with the entry's prior.
"""

from typing import Any, NamedTuple

import pyro.distributions as dist
from torch import Tensor
from torch.distributions import Distribution

from .supports import is_real


class Rescaling(NamedTuple):
    """The slope of the rest of the log joint, as `pull + by_loc * loc - precision * (x - loc)`."""

    pull: Tensor
    by_loc: Tensor
    precision: Tensor

    def moments(self, loc: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        variance = 1 / (scale**-2 + self.precision)
        return loc + variance * (self.pull + self.by_loc * loc), variance.sqrt()


def unconstrained_prior(fn: Any) -> tuple[Distribution, Tensor, Tensor] | None:
    """The prior of a site's coordinates with its location and scale, if it has them."""
    while isinstance(fn, dist.Independent) or type(fn) is dist.LogNormal:
        fn = fn.base_dist
    if type(fn) is dist.MultivariateNormal:
        return fn, fn.loc, fn.variance.sqrt()
    if is_real(fn.support) and all(name in fn.arg_constraints for name in ("loc", "scale")):
        return fn, fn.loc, fn.scale
    return None
