"""The log joint of a Pyro model, as a density."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import NoReturn, Self

import torch
from torch import Tensor

from ..errors import SimulatorError
from ..gaussian.derivatives import block_derivatives
from ..seeding import seeded
from ..simulators.signature import Signature
from ..simulators.simulator import Simulator
from .checks import explain_non_finite, has_gaps
from .density import Density
from .layout import Layout
from .log_joint import log_joint, log_terms
from .plan import make_plan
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


@dataclass(frozen=True, eq=False)
class Joint(Density):
    """A program's log joint as a function of flat unconstrained latents, Jacobians included.

    A model's simulators are answered first, for the whole batch. Their outputs then ride in further
    columns of each point, so the model is vmapped or looped like any other.
    """

    program: Program
    example: Tensor
    """A point at which the model runs."""
    simulators: Sequence[Simulator]
    """The simulator behind each of the model's calls."""
    given_rows: Mapping[str, Tensor]
    """The rows that the model itself passes as a plate's `subsample`, if they are not all."""
    solver: Solver = run_simulator
    seed: int = 0
    """Fixes the minibatch, so that all points and all calls see the same one."""
    minibatch: Mapping[str, Tensor] = field(default_factory=dict)
    """The rows that a guide has drawn, by plate."""

    @classmethod
    def of(cls, program: Program, layout: Layout, x: Tensor) -> Self:
        """Learn from a trial at `x` what the model reads, and how it is best run."""
        if layout.calls and layout.minibatches:  # Its calls have the shapes they have on all rows.
            program = program.on_all_rows()
        plan, run = make_plan(program, layout, layout.with_example_outputs(x))
        params = {name: leaf for name, leaf in run.params.items() if leaf.requires_grad}
        rows = {name: rows for name, rows in run.given_rows.items() if name in run.subsampled}
        return cls(layout, plan, params, program, x.detach(), run.simulators, rows)

    @property
    def has_gradients(self) -> bool:
        return self.plan.accepts_gradients and not self._runs_simulators

    def has_same_rows(self, other: Joint) -> bool:
        rows, others = self.given_rows, other.given_rows
        return rows.keys() == others.keys() and all(rows[n].equal(others[n]) for n in rows)

    def has_gaps(self) -> bool:
        return any(map(has_gaps, self.program.inputs()))

    @property
    def plain(self) -> Joint:
        """The form that runs the model itself at every call."""
        return self

    def is_current(self, x: Tensor) -> bool:
        """Whether it gives the model's own value near `x`, whatever has changed since."""
        return True

    def with_arguments(self, program: Program) -> Joint:
        """The same model, called with other data of the same shapes."""
        return replace(self, program=program)

    def with_seed(self, seed: int) -> Self:
        return replace(self, seed=seed)

    def with_solver(self, solver: Solver) -> Self:
        return replace(self, solver=solver)

    def prior(self) -> Self:
        """What is known before any simulator runs."""
        return replace(self, solver=self.example_solver, program=self.program.before_simulators())

    def example_solver(
        self, index: int, simulator: Simulator, signature: Signature, inputs: Tensor
    ) -> tuple[Tensor, Tensor]:
        """A solver that spends no runs, and always gives the same outputs."""
        example = self.layout.calls[index].example
        return example.expand(len(inputs), -1), inputs.new_zeros(len(inputs))

    def explain(self, x: Tensor, where: str) -> NoReturn:
        explain_non_finite(self.program, self.layout, self.solved(x[None])[0], where)

    def traced(self, x: Tensor) -> Tensor:
        x = self.solved(x)
        values = self._map(self.at_point, x)
        return values + x[:, -1] if self.layout.calls else values

    @torch.enable_grad()
    def block_derivatives(self, x: Tensor, index: Tensor) -> Sequence[Tensor]:
        """At each row, the gradient and the information of each block of coordinates."""
        x = x.detach().requires_grad_()
        gradient, information = block_derivatives(self.traced(x).sum(), x, index, graph=False)
        return gradient.detach(), information

    def at_point(self, point: Tensor) -> Tensor:
        """One run of the model, as a batcher makes it."""
        return log_joint(self._replay(point).run(self.program))

    def terms(self, x: Tensor) -> Tensor:
        """The elementwise terms that add up to `traced`."""
        return self._map(lambda point: log_terms(self._replay(point).run(self.program)), x)

    @torch.no_grad()
    def simulator_inputs(self, x: Tensor) -> Tensor:
        """The inputs of all simulator calls at each row, joined, at no cost in runs."""
        return torch.cat([self._inputs(index, x) for index in range(len(self.layout.calls))], -1)

    def solved(self, x: Tensor) -> Tensor:
        """Each row followed by its simulator outputs and their log weight, if it lacks them."""
        if not self.layout.calls or x.shape[-1] > self.layout.dim:
            return x
        log_weight = x.new_zeros(len(x))
        for index, call in enumerate(self.layout.calls):
            inputs = self._inputs(index, x)
            outputs, weight = self.solver(index, self.simulators[index], call.inputs, inputs)
            if outputs.shape[-1] != call.outputs.size:
                raise OutputsChanged(
                    f"Simulator {self.simulators[index].name!r} gave {call.outputs.size} numbers "
                    f"at first, and now gives {outputs.shape[-1]}. Make a new guide."
                )
            x, log_weight = torch.cat([x, outputs], -1), log_weight + weight
        return torch.cat([x, log_weight[:, None]], -1)

    @property
    def _runs_simulators(self) -> bool:
        return bool(self.layout.calls) and self.solver is run_simulator

    def _paid_for(self, x: Tensor) -> Tensor:
        # Real runs go as one batch. A stand-in is cheap, and is asked chunk by chunk.
        return self.solved(x.detach()) if self._runs_simulators else x

    def _inputs(self, index: int, x: Tensor) -> Tensor:
        return self._map(lambda point: self._replay(point).inputs_of_call(self.program, index), x)

    def _replay(self, point: Tensor) -> Replay:
        return Replay(self.layout, point, indices=self.minibatch)

    def _on_its_minibatch(self) -> AbstractContextManager[None]:
        return seeded(self.seed) if self.plan.is_random else nullcontext()

    def _map(self, fn: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        with self._on_its_minibatch():
            return self.plan.batcher.map(fn, x)
