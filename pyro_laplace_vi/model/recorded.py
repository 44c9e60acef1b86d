"""A model's log joint, recorded once and replayed without Pyro, vmap or autograd."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from copy import copy
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from .. import budget
from ..gaussian.derivatives import block_derivatives, slope
from ..recording.convexity import is_concave
from ..recording.function import RecordedFunction
from ..recording.graph import EXPAND, MV, RESHAPE, Graph, OtherBranch, shape_of
from ..recording.linear_predictors import LinearPredictors
from ..recording.recorder import Unrecordable, record
from ..seeding import seeded
from ..simulators.ledger import OutOfRuns, current_ledger
from .batching import NUMERICAL_ERRORS, Batcher
from .density import Evaluation
from .joint import Joint
from .plan import OPERATION_WORK, TYPICAL_OPERATIONS, Plan, chunk_for
from .program import Program

# A replay may differ from the model by this share, as it adds in another order.
REPLAY_ROUNDING = 1e-9


@dataclass(frozen=True, eq=False, kw_only=True)
class Recorded(Joint):
    """It holds only while the model's data and Python state stay as they were: see `is_current`."""

    original: Joint
    function: RecordedFunction
    data: Sequence[Tensor]
    """The model's tensor arguments, if they are inputs of the recording and not constants."""
    _derivatives: dict[Any, RecordedFunction | int] = field(default_factory=dict)
    """Each derivative's recording or, until there is one, how often it has been asked for."""

    @property
    def plain(self) -> Joint:
        return self.original.with_seed(self.seed)

    @cached_property
    def is_concave(self) -> bool:
        return is_concave(self.function.graph)

    @cached_property
    def linear_predictors(self) -> LinearPredictors | None:
        found = LinearPredictors(self.function.graph) if self.is_concave and not self.data else None
        return found if found and found.size <= budget.MEMORY else None

    def with_arguments(self, program: Program) -> Joint:
        original = self.original.with_arguments(program)
        data = _tensors(program)
        if not self.data or [t.dtype for t in data] != [t.dtype for t in self.data]:
            return original
        return replace(self, program=program, original=original, data=data)

    @torch.no_grad()
    def is_current(self, x: Tensor) -> bool:
        points = _scatter(x, 1)
        with suppress(*NUMERICAL_ERRORS):
            with self._on_its_minibatch():
                value = self.plan.batcher.call(self.at_point, points[0])
            return _agree(self.traced(points), value[None])
        return False

    def traced(self, x: Tensor) -> Tensor:
        found = self._run(self.function, x, graph=torch.is_grad_enabled())
        return self.plain.traced(x) if found is None else found[0]

    def gradients(self, x: Tensor) -> Tensor:
        both = self._derivatives.get("gradient")
        if isinstance(both, RecordedFunction):
            with suppress(*NUMERICAL_ERRORS):
                parts = [self._run(both.without_first, rows) for rows in x.split(self.plan.chunk)]
                if all(parts):
                    return torch.cat([part[0] for part in parts if part]).nan_to_num_(0.0, 0.0, 0.0)
        return super().gradients(x)

    def block_derivatives(self, x: Tensor, index: Tensor) -> Sequence[Tensor]:
        function = self._recording(index, partial(block_derivatives, index=index, graph=False))
        return self._run(function, x) or super().block_derivatives(x, index)

    def _with_gradients(self, x: Tensor, weights: Tensor | None) -> Evaluation:
        needs_params = weights is not None and self.params
        found = None if needs_params else self._run(self._recording("gradient", _gradient), x)
        if found is None:
            return super()._with_gradients(x, weights)
        return Evaluation(found[0], found[1], x.new_zeros(0)).where_finite()

    def _recording(
        self, key: Any, derive: Callable[[Tensor, Tensor], Sequence[Tensor]]
    ) -> RecordedFunction | None:
        known = self._derivatives.get(key, 0)
        if isinstance(known, int):
            self._derivatives[key] = known + 1
            # Recording takes as long as autograd wastes in a few calls, or more on a long tape.
            wait = 0 if self.plan.is_costly else max(4, len(self.function.tape.calls) // 32)
            if known == wait:
                with suppress(Unrecordable, OtherBranch, *NUMERICAL_ERRORS), seeded(0):
                    self._derivatives[key] = self.function.derived(derive, self.example, *self.data)
        known = self._derivatives[key]
        return None if isinstance(known, int) else known

    def _run(
        self, function: RecordedFunction | None, x: Tensor, *, graph: bool = False
    ) -> list[Tensor] | None:
        """None if there is no recording, or if it does not hold at all of the points."""
        if function is None:
            return None
        (ledger := current_ledger()).reserve_evaluations(len(x))
        try:
            with self._on_its_minibatch(), nullcontext() if graph else torch.inference_mode():
                outputs = function(x, *self.data)
        except OtherBranch:
            return None
        ledger.count_evaluations(len(x))
        return [output.clone(memory_format=torch.contiguous_format) for output in outputs]

    def __reduce__(self) -> tuple[Any, ...]:
        return copy, (self.original,)


def recorded(joint: Joint, *, data_vary: bool = False) -> Joint:
    """The same log joint from a recording, if one can be made and agrees with the model.

    :param data_vary: Whether the model's tensor arguments are to be inputs of the recording.
    """
    plan = joint.plan
    if joint.layout.calls or plan.batcher.last_resort or not plan.accepts_gradients:
        return joint
    data = _tensors(joint.program) if data_vary else []
    with suppress(Unrecordable, OutOfRuns, RuntimeError, TypeError, IndexError, *NUMERICAL_ERRORS):
        function = RecordedFunction(record_log_joint(joint, data))
        parts = {part.name: getattr(joint, part.name) for part in fields(joint)}
        parts["plan"] = _plan_of(function.graph, plan)
        candidate = Recorded(**parts, original=joint, function=function, data=data)
        if _is_faithful(candidate):
            return candidate
    return joint


def record_log_joint(joint: Joint, data: Sequence[Tensor], *, opens_sums: bool = True) -> Graph:
    batcher = Batcher(vectorised=False, promote=joint.plan.batcher.promote)

    def run(point: Tensor, *_: Tensor) -> list[Tensor]:
        return [batcher.call(joint.at_point, point)]

    (ledger := current_ledger()).reserve_evaluations(1)
    ledger.count_evaluations(1)
    with seeded(0):
        return record(run, joint.example.clone(), *data, opens_sums=opens_sums)


def _plan_of(graph: Graph, plain: Plan) -> Plan:
    if not plain.batcher.vectorised:  # Any batch may meet another branch, and be looped.
        return plain
    nodes = [node for node in graph.nodes() if node.is_batched]
    sizes = [node.size for node in nodes if node.op not in (EXPAND, RESHAPE)]
    sizes.append(graph.inputs[0].size)
    constants = (arg for node in nodes for arg in node.args if isinstance(arg, Tensor))
    shared = max(map(torch.numel, constants), default=0)
    # A product of matrices does dozens of multiplications in the time of one elementwise number.
    products = sum(node.size * shape_of(node.args[1])[0] for node in nodes if node.op is MV)
    work = max(sum(sizes) // 2, sizes[-1]) + products // 64
    overhead = OPERATION_WORK * (len(nodes) // 4 + TYPICAL_OPERATIONS)
    return replace(plain, chunk=chunk_for(work, max(sizes), shared), work=work, overhead=overhead)


def _is_faithful(candidate: Recorded) -> bool:
    """Compare values and gradients at new points, with other values of the params too."""
    with seeded(0):
        # A vague prior's start may have no density, so the origin is tried too.
        x = torch.cat([_scatter(candidate.example, 1), _scatter(0 * candidate.example, 1)])
        params = {name: _scatter(value, 1)[0] for name, value in candidate.param_values().items()}
    with candidate.at_params(params):
        ours, theirs = (joint.evaluate(x, x.new_ones(2)) for joint in (candidate, candidate.plain))
    return bool(theirs.values.isfinite().any()) and all(map(_agree, ours, theirs))


def _scatter(x: Tensor, count: int) -> Tensor:
    return x + 0.1 * torch.randn(count, *x.shape).to(x) * x.abs().clamp(1e-3, 1)


def _agree(ours: Tensor, theirs: Tensor) -> bool:
    """Each row is held to its own size."""
    sizes = theirs.nan_to_num(0.0, 0.0, 0.0).abs()
    sizes = 1 + (sizes.amax(-1, keepdim=True) if sizes.dim() > 1 else sizes)
    return bool(((ours == theirs) | ((ours - theirs).abs() <= REPLAY_ROUNDING * sizes)).all())


def _tensors(program: Program) -> list[Tensor]:
    return [value for value in program.inputs() if isinstance(value, Tensor)]


def _gradient(value: Tensor, x: Tensor) -> Sequence[Tensor]:
    return value, slope(value, x, graph=False)
