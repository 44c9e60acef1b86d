"""Recording the tensor operations that a function makes on one point."""

import operator
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..private_api import DispatchMode, aten, base_of, schema_of
from .graph import INDEX, INDEX_SELECT, SUM, Graph, Node, nodes_in, require_branch, reshaped
from .repeats import without_repeats
from .rewrites import simplified
from .sums import total

# These take only a shape and a dtype from their operand.
_FACTORIES = {
    f"{prefix}{kind}{suffix}"
    for kind in ("zeros", "ones", "empty", "full")
    for prefix, suffix in (("", "_like"), ("new_", ""))
} | {"zero", "is_same_size"}
_TO_PYTHON = aten("_local_scalar_dense")
# These hand a tensor's values to other code, and no operation is dispatched for them.
_EXPORTS = {"numpy", "tolist", "__array__", "__dlpack__", "data_ptr", "untyped_storage"}
# A constant up to this size is copied, as it may be part of a buffer that is written to later.
MAX_COPIED_SIZE = 4096


class Unrecordable(Exception):
    """What the function does depends on its input in a way that a graph cannot hold."""


def record(
    fn: Callable[..., Sequence[Tensor]],
    *inputs: Tensor,
    is_final: bool = False,
    opens_sums: bool = True,
) -> Graph:
    """Run `fn` once, and keep what depends on the inputs, on params or on random numbers.

    :param inputs: A point, and then any other tensors that a replay is to be given.
    :param is_final: Whether the graph will never be differentiated.
    :param opens_sums: Whether to work out the linear parts of sums, which can hide their sparsity.
    """
    recorder = _Recorder(inputs, is_final, opens_sums)
    with torch.enable_grad(), recorder, nullcontext() if is_final else _Exports(recorder):
        outputs = list(map(recorder.operand, fn(*inputs)))
    if recorder.refusal is not None:  # The function may have caught it.
        raise recorder.refusal
    return without_repeats(Graph(list(recorder.inputs.values()), outputs, recorder.checks))


class _Traits(NamedTuple):
    functional: Any
    """The operation itself, or its twin that does not write in place."""
    is_factory: bool
    is_random: bool
    is_opaque: bool
    """Whether its operands' values reach Python, as a number or as a shape."""


@cache
def _traits(op: Any) -> _Traits:
    name, functional = op.overloadpacket.__name__, op
    if schema_of(op).is_mutable:
        name, overload = name.removesuffix("_"), op.__name__.partition(".")[2]
        functional = getattr(getattr(torch.ops.aten, name, None), overload, None)
    tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags)
    is_opaque = functional is None or schema_of(functional).is_mutable or (tags and name != "index")
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    return _Traits(functional, name in _FACTORIES, is_random, bool(is_opaque))


class _Recorder(DispatchMode):
    """Each tensor that it makes carries its node, so that no tensor is kept alive for its sake."""

    def __init__(self, inputs: Sequence[Tensor], is_final: bool, opens_sums: bool) -> None:
        super().__init__()
        self.inputs = {id(tensor): Node(None, shape=tensor.shape) for tensor in inputs}
        self.inputs[id(inputs[0])].is_batched = True
        self.is_final, self.opens_sums, self.token = is_final, opens_sums, object()
        self.device = inputs[0].device
        self.checks: list[Node] = []
        self.refusal: Unrecordable | None = None
        self.writes = 0

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, traits = kwargs or {}, _traits(op)
        operands = [self.operand(arg) for arg in args]
        parents, writes = nodes_in(operands), traits.functional is not op
        if not (parents or traits.is_random) or (traits.is_factory and not writes):
            return op(*args, **kwargs)

        if op is _TO_PYTHON and args[0].dtype == torch.bool:
            self.checks.append(Node(require_branch, (operands[0], taken := op(*args))))
            return taken
        is_masked = op is INDEX and any(
            type(node) is Node and index.dtype == torch.bool
            for node, index in zip(operands[1], args[1])
        )
        if (
            traits.is_opaque
            or is_masked
            or nodes_in([self.operand(value) for value in kwargs.values()])
        ):
            self.refuse(f"{op} cannot be replayed")
        # A custom autograd function runs like this too, and its backward pass would be lost.
        if parents and not (self.is_final or torch.is_grad_enabled()):
            self.refuse(f"{op} is hidden from autograd")
        operands = [self._frozen(operand) for operand in operands]
        before = self._frozen(self.operand(base_of(args[0]))) if writes else None
        result = op(*args, **kwargs)
        if result is None:
            self.checks.append(Node(op, operands, kwargs=kwargs))
        elif not isinstance(result, Tensor):
            whole = Node(traits.functional, operands, kwargs=kwargs)
            for index, part in enumerate(result):
                self._bind(part, Node(operator.getitem, (whole, index), part.shape))
        elif op is SUM and not self.opens_sums and result.dtype == args[0].dtype == torch.float64:
            self._bind(result, total(operands[0], result.new_ones(()).expand(args[0].shape), 0))
        else:
            value = simplified(traits.functional, operands, kwargs, args, result, self.is_final)
            if writes and torch.Tag.inplace_view not in op.tags:
                self._write(result, before, value)
            self._bind(result, value)
        return result

    def operand(self, value: Any) -> Any:
        """The node of a value, or the value itself if it is constant."""
        if not isinstance(value, Tensor):
            is_list = isinstance(value, list | tuple)
            return [self.operand(part) for part in value] if is_list else value
        token, node, writes = vars(value).get("recorded", (None, None, 0))
        base = base_of(value) if self.writes else value
        is_live_view = base is not value and self._is_written(base)
        if is_live_view and (token is not self.token or writes < vars(base)["recorded"][2]):
            flat = reshaped(self.operand(base), [base.numel()])
            gathered = Node(INDEX_SELECT, (flat, 0, _positions(value)), [value.numel()])
            return reshaped(gathered, value.shape)
        if token is self.token:
            return node
        if id(value) in self.inputs:
            return self.inputs[id(value)]
        # A param is read anew at each replay.
        return Node(aten("alias"), (value,), value.shape) if value.requires_grad else value

    def _bind(self, tensor: Tensor, value: Any) -> None:
        vars(tensor)["recorded"] = self.token, value, self.writes

    def _is_written(self, base: Tensor) -> bool:
        token, node, _ = vars(base).get("recorded", (None, None, 0))
        return token is self.token and type(node) is Node

    def _write(self, view: Tensor, before: Any, value: Any) -> None:
        """A write makes a new value of the whole base, from which its other views are then read."""
        base, self.writes = base_of(view), self.writes + 1
        if id(base) in self.inputs or (base.is_leaf and base.requires_grad):
            self.refuse("An input is written to")
        if base is not view:
            old, new = (
                reshaped(part, [part.size]) if type(part) is Node else part.flatten()
                for part in (before, value)
            )
            flat = Node(aten("index_copy"), (old, 0, _positions(view), new), [base.numel()])
            self._bind(base, reshaped(flat, base.shape))

    def _frozen(self, value: Any) -> Any:
        if type(value) is list:
            return [self._frozen(part) for part in value]
        is_small = isinstance(value, Tensor) and value.numel() <= MAX_COPIED_SIZE
        if not (is_small and all(value.stride())):
            return value
        # A scalar on the CPU can meet a GPU's tensors only until a replay gives it a batch shape.
        return value.clone() if value.dim() else value.to(self.device, copy=True)

    def refuse(self, reason: str) -> NoReturn:
        self.refusal = Unrecordable(reason)
        raise self.refusal


class _Exports(TorchFunctionMode):
    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(
        self, fn: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if fn.__name__ in _EXPORTS and type(self.recorder.operand(args[0])) is Node:
            self.recorder.refuse(f"{fn.__name__} takes a value out of torch")
        return fn(*args, **(kwargs or {}))


def _positions(view: Tensor) -> Tensor:
    """Where the entries of a view lie in its base."""
    base = base_of(view)
    places = base.new_empty_strided(base.shape, base.stride(), dtype=torch.long)
    places.copy_(torch.arange(base.numel(), device=base.device).view(base.shape))
    offset = view.storage_offset() - base.storage_offset()
    return places.as_strided(view.shape, view.stride(), offset).flatten()
