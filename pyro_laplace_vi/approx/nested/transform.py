"""The map from standard normal vectors to a nested guide's flat unconstrained draws."""

from collections.abc import Callable

import torch
from pyro.distributions import constraints, transforms
from torch import Tensor

from ...gaussian.arrowhead import log_det, times
from ...gaussian.families import LOG_2PI, Gaussian
from ...gaussian.flow import Flow
from .blocks import Blocks
from .conditional import Locals


class Nesting(transforms.Transform):
    """Maps the globals by their Gaussian and their flow, then each block by its own Gaussian."""

    domain = codomain = constraints.real_vector
    bijective = True

    def __init__(
        self,
        blocks: Blocks,
        outer: Gaussian,
        flow: Flow,
        locals_at: Callable[[Tensor], Locals],
        noisy: Tensor,
    ) -> None:
        super().__init__(cache_size=1)
        self.blocks, self.outer, self.flow = blocks, outer, flow
        self.locals_at, self.noisy = locals_at, noisy
        self._drawn_from = self._log_jacobian = torch.empty(0)

    def _call(self, z: Tensor) -> Tensor:
        head, noise = self.blocks.split(z.reshape(-1, z.shape[-1]).double())
        globals_, log_flow = self.flow(self.outer.unwhiten(head))
        found = self.locals_at(globals_)
        # The noise that nuisance sites do not use must not count in the density either.
        unused = ((noise.square() + LOG_2PI) * ~self.noisy).sum((-2, -1)) / 2
        log_jacobian = self.outer.log_det + log_flow + log_det(found.factor) - unused
        self._drawn_from, self._log_jacobian = z, log_jacobian.view(z.shape[:-1])
        locals_ = found.loc + times(found.factor, noise * self.noisy)
        return self.blocks.join(globals_, locals_).view(z.shape)

    def _inverse(self, x: Tensor) -> Tensor:
        globals_, locals_ = self.blocks.split(x.reshape(-1, x.shape[-1]))
        found = self.locals_at(globals_)
        offsets = (locals_ - found.loc)[..., None]
        noise = torch.linalg.solve_triangular(found.factor, offsets, upper=False)[..., 0]
        head = self.outer.whiten(self.flow.inverse(globals_))
        return self.blocks.join(head, noise).view(x.shape)

    def log_abs_det_jacobian(self, z: Tensor, x: Tensor) -> Tensor:
        if self._drawn_from is not z:
            self._call(z)
        return self._log_jacobian
