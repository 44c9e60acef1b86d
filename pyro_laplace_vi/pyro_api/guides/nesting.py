"""A nested posterior's map from standard normal vectors, as a transform and a distribution."""

from collections.abc import Callable
from functools import cached_property

import pyro.distributions as dist
import torch
from torch import Tensor

from ... import budget
from ...gaussian.draws import SUMMARY_DRAWS, quadrature
from ...seeding import seeded


class Nesting(dist.transforms.Transform):
    """Maps the globals by their Gaussian, and then the locals by theirs.

    :param push_forward: Takes rows to draws, with the log Jacobian of each.
    """

    domain = codomain = dist.constraints.real_vector
    bijective = True

    def __init__(
        self,
        push_forward: Callable[[Tensor], tuple[Tensor, Tensor]],
        pull_back: Callable[[Tensor], Tensor],
    ) -> None:
        super().__init__(cache_size=1)
        self.push_forward, self.pull_back = push_forward, pull_back
        self._drawn_from = self._log_jacobian = torch.empty(0)

    def _call(self, z: Tensor) -> Tensor:
        x, log_jacobian = self.push_forward(z.reshape(-1, z.shape[-1]).double())
        self._drawn_from, self._log_jacobian = z, log_jacobian.view(z.shape[:-1])
        return x.view(z.shape)

    def _inverse(self, x: Tensor) -> Tensor:
        return self.pull_back(x.reshape(-1, x.shape[-1])).view(x.shape)

    def log_abs_det_jacobian(self, z: Tensor, x: Tensor) -> Tensor:
        if self._drawn_from is not z:
            self._call(z)
        return self._log_jacobian


class PushedForward(dist.TransformedDistribution):
    """A standard normal under one transform. Its moments are integrated over fixed draws."""

    @property
    def mean(self) -> Tensor:
        return self._moments[0]

    @property
    def variance(self) -> Tensor:
        return self._moments[1]

    @cached_property
    def _moments(self) -> tuple[Tensor, Tensor]:
        origin = self.base_dist.mean
        with seeded(0), torch.no_grad():
            z, weights = quadrature(min(SUMMARY_DRAWS, budget.MEMORY // len(origin)), origin)
            x = self.transforms[0](z)
        mean = weights @ x / len(x)
        return mean, weights @ (x - mean).square() / len(x)
