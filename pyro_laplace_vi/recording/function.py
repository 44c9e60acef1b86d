"""A recorded function of one point, for batches of points and for its derivatives."""

from collections.abc import Callable, Sequence
from functools import cached_property

from torch import Tensor

from .graph import Graph, Tape
from .recorder import record
from .vectorise import vectorise


class RecordedFunction:
    """Maps rows to the rows of each output. Autograd can follow a call, to any order."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.tape = graph, Tape(vectorise(graph))

    def __call__(self, x: Tensor, *others: Tensor) -> list[Tensor]:
        return [part.movedim(-1, 0) for part in self.tape(len(x), x.T.contiguous(), *others)]

    @cached_property
    def without_first(self) -> RecordedFunction:
        """The other outputs, with none of the work that only the first needs."""
        return RecordedFunction(self.graph._replace(outputs=self.graph.outputs[1:]))

    def derived(
        self, derive: Callable[[Tensor, Tensor], Sequence[Tensor]], point: Tensor, *others: Tensor
    ) -> RecordedFunction:
        """Record what `derive` makes of the first output and the point, with autograd's help."""
        single = Tape(self.graph)

        def run(x: Tensor, *rest: Tensor) -> Sequence[Tensor]:
            return derive(single(x, *rest)[0], x)

        x = point.detach().clone().requires_grad_()
        return RecordedFunction(record(run, x, *others, is_final=True))
