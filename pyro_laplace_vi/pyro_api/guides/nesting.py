"""A nested posterior's map from standard normal vectors, as a transform."""

from collections.abc import Callable

import pyro.distributions as dist
import torch
from torch import Tensor

from ...approx.nested.blocks import Locals
from ...approx.nested.posterior import NestedPosterior
from ...gaussian.families import Gaussian


class Nesting(dist.transforms.Transform):
    """Maps the globals by their Gaussian and their flow, then each block by its own Gaussian."""

    domain = codomain = dist.constraints.real_vector
    bijective = True

    def __init__(
        self, posterior: NestedPosterior, q: Gaussian, locals_at: Callable[[Tensor], Locals]
    ) -> None:
        super().__init__(cache_size=1)
        self.posterior, self.q, self.locals_at = posterior, q, locals_at
        self._drawn_from = self._log_jacobian = torch.empty(0)

    def _call(self, z: Tensor) -> Tensor:
        rows = z.reshape(-1, z.shape[-1]).double()
        x, log_jacobian = self.posterior.push_forward(rows, self.q, self.locals_at)
        self._drawn_from, self._log_jacobian = z, log_jacobian.view(z.shape[:-1])
        return x.view(z.shape)

    def _inverse(self, x: Tensor) -> Tensor:
        blocks = self.posterior.blocks
        globals_, locals_ = blocks.split(x.reshape(-1, x.shape[-1]))
        found = self.locals_at(globals_)
        offsets = (locals_ - found.loc)[..., None]
        noise = torch.linalg.solve_triangular(found.factor, offsets, upper=False)[..., 0]
        return blocks.join(self.q.whiten(self.posterior.flow.inverse(globals_)), noise).view(
            x.shape
        )

    def log_abs_det_jacobian(self, z: Tensor, x: Tensor) -> Tensor:
        if self._drawn_from is not z:
            self._call(z)
        return self._log_jacobian
