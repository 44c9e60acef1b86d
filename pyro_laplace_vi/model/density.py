"""The log joint of a model, for many points at once."""

import copy
import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple, NoReturn, Self

import torch
from torch import Tensor

from ..errors import CheckpointError, ModelError, SimulatorError
from ..seeding import seeded
from ..simulators.signature import Signature
from ..simulators.simulator import Simulator
from .batching import NUMERICAL_ERRORS
from .checks import explain_non_finite, has_gaps
from .layout import Layout
from .log_joint import log_joint, log_terms
from .plan import Plan, make_plan
from .program import Program
from .replay import Replay

Solver = Callable[[int, Simulator, Signature, Tensor], tuple[Tensor, Tensor]]
"""Answers a model's n-th simulator call for rows of inputs, with outputs and log weights."""


class OutputsChanged(SimulatorError):
    """Most runs have another shape than the first one had."""


def run_simulator(
    index: int, simulator: Simulator, signature: Signature, inputs: Tensor
) -> tuple[Tensor, Tensor]:
    outputs = simulator.run(signature, inputs)[1]
    return outputs, torch.where(outputs.isnan().any(-1), -torch.inf, 0.0).to(outputs)


class Evaluation(NamedTuple):
    values: Tensor
    """The log joint at each point: minus infinity wherever it or its gradient is not finite."""
    gradients: Tensor
    """Zero wherever the value is minus infinity."""
    param_gradient: Tensor
    """The gradient by the model's params, flattened, joined, and summed with the weights."""


class Density:
    """A program's log joint as a function of flat unconstrained latents, Jacobians included.

    A model's simulators are answered first, for the whole batch. Their outputs then ride in further
    columns of each point, so the model is vmapped or looped like any other.

    Nothing outside sets its attributes. Each `with_` method gives a variant.
    """

    extra_params: Mapping[str, Tensor] = MappingProxyType({})
    """Params of a guide that a derived density depends on."""

    def __init__(
        self, program: Program, layout: Layout, x: Tensor, like: "Density | None" = None
    ) -> None:
        """`x` is any point at which the model runs. `like` has data of the same shape, if given."""
        # Simulator calls have the shapes that they have on all rows.
        self.program = program.on_all_rows() if layout.calls and layout.minibatches else program
        self.layout, self.example = layout, x.detach()
        self.solver: Solver = run_simulator
        self.seed = 0
        """Fixes the minibatch, so that all points and all calls see the same one."""
        self.indices: dict[str, Tensor] = {}
        """Minibatches that a guide has drawn, by plate."""
        self.last_run: dict[str, Any] = dict(like.last_run) if like else {}
        self.plan: Plan = (
            like.plan
            if like
            else make_plan(self._at_point, layout.with_example_outputs(x), self.last_run, layout)
        )

    @property
    def params(self) -> dict[str, Tensor]:
        """The unconstrained params that the model reads."""
        return self.last_run["params"]

    @property
    def simulators(self) -> list[Simulator]:
        """The simulator behind each of the model's calls."""
        return self.last_run["simulators"]

    def has_same_rows(self, other: "Density") -> bool:
        """Whether both models last passed the same indices as their plates' `subsample`."""
        rows, others = self.last_run["given_rows"], other.last_run["given_rows"]
        return rows.keys() == others.keys() and all(rows[n].equal(others[n]) for n in rows)

    @property
    def has_gradients(self) -> bool:
        return self.plan.accepts_gradients

    def with_solver(self, solver: Solver) -> Self:
        return self._with(solver=solver)

    def with_seed(self, seed: int) -> Self:
        """On another random minibatch."""
        return self._with(seed=seed)

    def with_minibatch(self, indices: dict[str, Tensor]) -> Self:
        return self._with(indices=indices)

    def with_no_other_rows(self) -> Self:
        """The rows that its plates are given are all the data that there are."""
        return self._with(plan=replace(self.plan, subsampled=()))

    def _with(self, **changes: Any) -> Self:
        twin = copy.copy(self)
        vars(twin).update(changes)
        return twin

    def example_solver(
        self, index: int, simulator: Simulator, signature: Signature, inputs: Tensor
    ) -> tuple[Tensor, Tensor]:
        """A solver that spends no runs, and always gives the same outputs."""
        example = self.layout.calls[index].example
        return example.expand(len(inputs), -1), inputs.new_zeros(len(inputs))

    @torch.no_grad()
    def simulator_inputs(self, x: Tensor) -> Tensor:
        """The inputs of all simulator calls at each row, joined, at no cost in runs."""
        calls = range(len(self.layout.calls))
        return torch.cat([self._map(partial(self._inputs_at, index), x) for index in calls], -1)

    def prior(self) -> "Density":
        """What is known before any simulator runs."""
        program = self.program.before_simulators()
        return self._with(solver=self.example_solver, program=program, last_run=dict(self.last_run))

    def explain(self, x: Tensor, where: str) -> NoReturn:
        """Raise the reason why the density is not finite at a point."""
        explain_non_finite(self.program, self.layout, self.solved(x[None])[0], where)

    def has_gaps(self) -> bool:
        return any(map(has_gaps, self.program.inputs()))

    def log_joint(self, x: Tensor) -> Tensor:
        """The log joint at each row, or minus infinity where it is not finite."""
        with torch.no_grad():
            x = self._paid_for(x)
            return self._in_chunks(lambda rows: self._values_only(x[rows]), x, 0).values

    def evaluate(self, x: Tensor, weights: Tensor | None = None) -> Evaluation:
        """The log joint and its gradient at each row. Given weights, also by the model's params."""
        x = self._paid_for(x)

        def on(rows: slice) -> Evaluation:
            return self._with_gradients(x[rows], None if weights is None else weights[rows])

        with torch.enable_grad():
            return self._in_chunks(on, x, self.layout.dim)

    def values_and_param_gradient(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The log joint at each row, and the gradient of its mean by the model's params."""
        if not self.params:
            return self.log_joint(x), x.new_zeros(0)
        values, _, param_gradient = self.evaluate(x, x.new_full((len(x),), 1 / len(x)))
        return values, param_gradient

    def traced(self, x: Tensor) -> Tensor:
        """The log joint at each row, in one piece and with its autograd graph."""
        x = self.solved(x)
        values = self._map(self._at_point, x)
        return values + x[:, -1] if self.layout.calls else values

    def terms(self, x: Tensor) -> Tensor:
        """The elementwise terms that add up to `traced`."""
        return self._map(lambda point: log_terms(Replay(self.layout, point).run(self.program)), x)

    def solved(self, x: Tensor) -> Tensor:
        """Each row followed by its simulator outputs and their log weight, if it lacks them."""
        if not self.layout.calls or x.shape[-1] > self.layout.dim:
            return x
        log_weight = x.new_zeros(len(x))
        for index, call in enumerate(self.layout.calls):
            inputs = self._map(partial(self._inputs_at, index), x)
            outputs, weight = self.solver(index, self.simulators[index], call.inputs, inputs)
            if outputs.shape[-1] != call.outputs.size:
                raise OutputsChanged(
                    f"Simulator {self.simulators[index].name!r} gave {call.outputs.size} numbers "
                    f"at first, and now gives {outputs.shape[-1]}. Make a new guide."
                )
            x, log_weight = torch.cat([x, outputs], -1), log_weight + weight
        return torch.cat([x, log_weight[:, None]], -1)

    def _paid_for(self, x: Tensor) -> Tensor:
        # Real runs go as one batch. A stand-in is cheap, and is asked chunk by chunk.
        return self.solved(x.detach()) if self.solver is run_simulator else x

    def _map(self, fn: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        with seeded(self.seed) if self.plan.is_random else nullcontext():
            return self.plan.batcher.map(fn, x)

    def _at_point(self, point: Tensor) -> Tensor:
        run = Replay(self.layout, point, indices=self.indices).run(self.program)
        self.last_run.update(
            params={name: leaf for name, leaf in run.params.items() if leaf.requires_grad},
            simulators=run.simulators,
            subsampled=tuple(run.subsampled),
            given_rows={n: rows for n, rows in run.given_rows.items() if n in run.subsampled},
        )
        return log_joint(run)

    def _inputs_at(self, index: int, point: Tensor) -> Tensor:
        return Replay(self.layout, point).inputs_of_call(self.program, index)

    def _values_only(self, x: Tensor) -> Evaluation:
        values = self.traced(x).nan_to_num(-torch.inf, -torch.inf, -torch.inf)
        return Evaluation(values, x[:, :0], x.new_zeros(0))

    def _with_gradients(self, x: Tensor, weights: Tensor | None) -> Evaluation:
        x = x.detach().requires_grad_()
        values = self.traced(x if self.plan.accepts_gradients else x.detach())
        leaves = [x] if weights is None else [x, *self.params.values()]
        weights = torch.ones_like(values) if weights is None else weights
        if values.requires_grad:
            # Passing the weights as grad_outputs would import SymPy, which takes longer than a fit.
            gradients, *rest = torch.autograd.grad(values @ weights, leaves, materialize_grads=True)
        else:
            gradients, *rest = map(torch.zeros_like, leaves)
        param_gradient = torch.cat([x.new_zeros(0), *(part.flatten() for part in rest)])
        values, gradients = values.detach(), gradients[:, : self.layout.dim] / weights[:, None]
        valid = (values + gradients.sum(-1)).isfinite()
        if not valid.all():
            values = torch.where(valid, values, -torch.inf)
            gradients = torch.where(valid[:, None], gradients, 0.0)
            if rest and valid.any():
                param_gradient = self._with_gradients(x[valid], weights[valid]).param_gradient
            elif rest:
                param_gradient = torch.zeros_like(param_gradient)
        return Evaluation(values, gradients, param_gradient)

    def _in_chunks(self, fn: Callable[[slice], Evaluation], x: Tensor, width: int) -> Evaluation:
        """A point at which the model raises has no density. `width` is that of the gradients."""
        size = math.ceil(len(x) / math.ceil(len(x) / self.plan.chunk))
        pending = [(start, min(start + size, len(x))) for start in range(0, len(x), size)][::-1]
        # Filled in place: small results that outlive their chunk would pin its memory in the heap.
        values, gradients = x.new_full((len(x),), -torch.inf), x.new_zeros(len(x), width)
        param_gradient = x.new_zeros(0)
        while pending:
            start, stop = pending.pop()
            try:
                part = fn(slice(start, stop))
            except (ModelError, CheckpointError):
                raise
            except NUMERICAL_ERRORS:  # One bad point fails its whole chunk: find it.
                if (middle := (start + stop) // 2) > start:
                    pending += [(middle, stop), (start, middle)]
                continue
            values[start:stop], gradients[start:stop] = part.values, part.gradients
            param_gradient = part.param_gradient + (param_gradient if len(param_gradient) else 0)
            del part
        return Evaluation(values, gradients, param_gradient)


class ByDifferences(Density):
    """A density whose gradients come from central differences with the given steps."""

    has_gradients = True

    def __init__(self, density: Density, steps: Tensor) -> None:
        vars(self).update(vars(density))
        self.steps = steps

    def evaluate(self, x: Tensor, weights: Tensor | None = None) -> Evaluation:
        steps = self.steps
        offsets = torch.cat([steps.new_zeros(1, len(steps)), steps.diag(), -steps.diag()])
        values = self.log_joint((x[:, None] + offsets).flatten(0, 1)).view(len(x), -1)
        centre, ahead, behind = values.split([1, len(steps), len(steps)], 1)
        valid = values.isfinite().all(1, keepdim=True)
        gradients = torch.where(valid, (ahead - behind) / (2 * steps), 0.0)
        param_gradient = x.new_zeros(0)
        if weights is not None and self.params:
            with torch.enable_grad():
                param_gradient = self._with_gradients(x, weights).param_gradient
        return Evaluation(centre.where(valid, -torch.inf)[:, 0], gradients, param_gradient)
