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
from ..simulators.simulator import Simulator, run_together
from .checks import explain_non_finite, has_gaps
from .density import Density
from .layout import Layout
from .log_joint import log_joint, log_terms
from .plan import make_plan
from .program import Program
from .replay import Replay

Solver = Callable[[Mapping[int, Tensor]], list[tuple[Tensor, Tensor]]]
"""Answers some of a model's simulator calls, given rows of inputs by the number of each call.

Each answer is rows of outputs, with their log weights.
"""


class OutputsChanged(SimulatorError):
    """Most runs have another shape than the first one had."""


def with_log_weight(outputs: Tensor) -> tuple[Tensor, Tensor]:
    """A failed run has no density."""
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
    solver: Solver | None = None
    """What stands in for the simulators, if anything does."""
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

    def example_solver(self, inputs: Mapping[int, Tensor]) -> list[tuple[Tensor, Tensor]]:
        """A solver that spends no runs, and always gives the same outputs."""
        return [
            (self.layout.calls[index].example.expand(len(rows), -1), rows.new_zeros(len(rows)))
            for index, rows in inputs.items()
        ]

    def real_solver(self, inputs: Mapping[int, Tensor]) -> list[tuple[Tensor, Tensor]]:
        calls = [(self.simulators[i], self.layout.calls[i].inputs, inputs[i]) for i in inputs]
        return list(map(with_log_weight, run_together(calls)))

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
    def simulator_inputs(self, x: Tensor) -> list[Tensor]:
        """The inputs of each simulator call at each row, at no cost in runs."""
        return self._inputs(len(self.layout.calls) - 1, x)

    def solved(self, x: Tensor, *, verify: bool = False) -> Tensor:
        """Each row followed by its simulator outputs and their log weight, if it lacks them.

        :param verify: Whether to make sure that calls which ran at once do not feed each other
            here, as they may past a threshold. That is always done for the real simulators.
        """
        calls, groups = self.layout.calls, self.layout.calls_by_depth
        if not calls or x.shape[-1] > self.layout.dim:
            return x
        rows, used = self._solved_in_groups(x, groups)
        if len(groups) < len(calls) and (verify or self.solver is None):
            true = torch.cat(self.simulator_inputs(rows), 1)
            if (true != torch.cat(used, 1))[true.isfinite() & rows[:, -1:].isfinite()].any():
                return self._solved_in_groups(x, [[index] for index in range(len(calls))])[0]
        return rows

    def _solved_in_groups(self, x: Tensor, groups: list[list[int]]) -> tuple[Tensor, list[Tensor]]:
        """The rows, and the inputs that each call was given."""
        calls, log_weight = self.layout.calls, x.new_zeros(len(x))
        outputs, used = [call.example.expand(len(x), -1) for call in calls], [x] * len(calls)
        for indices in groups:
            inputs = self._inputs(indices[-1], torch.cat([x, *outputs], -1))
            answers = (self.solver or self.real_solver)({i: inputs[i] for i in indices})
            for index, (found, weight) in zip(indices, answers):
                if found.shape[-1] != (size := calls[index].outputs.size):
                    raise OutputsChanged(
                        f"Simulator {self.simulators[index].name!r} gave {size} numbers at first, "
                        f"and now gives {found.shape[-1]}. Make a new guide."
                    )
                used[index], outputs[index], log_weight = inputs[index], found, log_weight + weight
        return torch.cat([x, *outputs, log_weight[:, None]], -1), used

    @property
    def _runs_simulators(self) -> bool:
        return bool(self.layout.calls) and self.solver is None

    def _paid_for(self, x: Tensor) -> Tensor:
        # Real runs go as one batch. A stand-in is cheap, and is asked chunk by chunk.
        return self.solved(x.detach()) if self._runs_simulators else x

    def _inputs(self, index: int, x: Tensor) -> list[Tensor]:
        return self._map(lambda point: self._replay(point).inputs_up_to(self.program, index), x)

    def _replay(self, point: Tensor) -> Replay:
        return Replay(self.layout, point, indices=self.minibatch)

    def _on_its_minibatch(self) -> AbstractContextManager[None]:
        return seeded(self.seed) if self.plan.is_random else nullcontext()

    def _map[T](self, fn: Callable[[Tensor], T], x: Tensor) -> T:
        with self._on_its_minibatch():
            return self.plan.batcher.map(fn, x)
