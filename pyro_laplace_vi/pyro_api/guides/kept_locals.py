"""What a nested guide asks of the part that keeps its locals."""

from typing import TYPE_CHECKING, Any, Protocol

from torch import Tensor

from ...approx.family import Family
from ...approx.nested.blocks import Blocks
from ...approx.with_locals import WithLocals
from ...model.density import Density
from ...model.joint import Joint
from .nesting import Nesting

if TYPE_CHECKING:
    from .nested import AutoNestedLaplace


class KeptLocals(Protocol):
    """Stores the locals in the guide's params, and holds their solver between calls."""

    blocks: Blocks

    def add_params(self, guide: AutoNestedLaplace, start: Tensor) -> None: ...

    def read(self, guide: AutoNestedLaplace, family: Family) -> WithLocals:
        """The posterior that the params hold, with this family on the globals."""

    def values_of(self, guide: AutoNestedLaplace, posterior: Any) -> dict[str, Tensor]:
        """What they would hold for a posterior of the kind that `read` gives."""

    def keep(self, posterior: Any) -> None:
        """Hold on to what has been computed for it."""

    def training_density(
        self, guide: AutoNestedLaplace, joint: Joint, *, is_noisy: bool
    ) -> Density: ...

    def transform(self, guide: AutoNestedLaplace, *, is_training: bool) -> Nesting: ...
