"""What the posteriors share whose Gaussian covers only some of the latents."""

from dataclasses import dataclass

from torch import Tensor

from ..model.joint import Joint
from ..model.layout import Layout
from ..model.values import site_values
from .nested.blocks import Blocks
from .posterior import Posterior


@dataclass(frozen=True, eq=False)
class WithLocals(Posterior):
    blocks: Blocks
    layout: Layout
    """That of the globals alone."""
    start: Tensor
    """A flat point near the centre, from which the locals are first solved."""

    @property
    def centre(self) -> Tensor:
        return self.start

    @property
    def globals(self) -> Tensor:
        return self.blocks.globals

    def globals_at(self, z: Tensor) -> Tensor:
        return self.gaussian.unwhiten(z)

    def global_values(self, joint: Joint, z: Tensor) -> dict[str, Tensor]:
        layout, x = self.layout, self.globals_at(z)
        if layout.moving:  # The model must run, so it needs some locals.
            locals_ = self.blocks.split(self.start)[1].expand(len(x), -1, -1)
            layout, x = joint.layout, self.blocks.join(x, locals_)
        return site_values(joint.program, layout, x, list(self.layout.sites))
