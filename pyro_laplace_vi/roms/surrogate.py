"""A model with ROMs in place of its simulators."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..gaussian.draws import antithetic
from ..gaussian.families import Gaussian
from ..model.joint import Joint, with_log_weight
from ..seeding import seeded
from ..simulators.ledger import OutOfRuns, current_ledger
from ..simulators.simulator import run_together
from .noise import MAX_DIRECTIONS, NoisyJoint
from .rom import Focus, Rom
from .space import InputSpace

# A Gaussian process computes a few hundred numbers for each point, and holds them for a chunk.
ROM_WORK, ROM_CHUNK = 512, 4096
# The model runs twice, for the inputs and for the log joint, and cannot be recorded.
ROM_OVERHEAD = 4
# A run whose log joint is this many times further from the best than is usual counts as failed.
HOPELESS = 1e6


class CallRuns(NamedTuple):
    """A batch of one call's runs. Those that failed have NaN."""

    inputs: Tensor
    outputs: Tensor
    jacobians: Tensor | None = None


type Runs = list[CallRuns]


class Surrogate:
    """A ROM for each simulator call. `joint` is the model with them in place of the calls.

    :param owners: For each call, the first call that has the same ROM. By default none is shared.
    """

    def __init__(self, exact: Joint, owners: Sequence[int] | None = None) -> None:
        self.exact, self.owners = exact, owners or range(len(exact.simulators))
        roms = [Rom(own, call.inputs) for own, call in zip(exact.simulators, exact.layout.calls)]
        self.roms = [roms[owner] for owner in self.owners]
        work, chunk = exact.plan.work + ROM_WORK * len(roms), min(exact.plan.chunk, ROM_CHUNK)
        work *= 1 if exact.plan.batcher.vectorised else ROM_OVERHEAD
        plan = replace(
            exact.plan, work=work, chunk=chunk, overhead=ROM_OVERHEAD * exact.plan.overhead
        )
        self.joint = replace(exact, solver=self._predict, plan=plan)

    def _predict(self, inputs: Mapping[int, Tensor]) -> list[tuple[Tensor, Tensor]]:
        return [self.roms[index](rows) for index, rows in inputs.items()]

    @property
    def is_trained(self) -> bool:
        return all(rom.is_trained for rom in self.roms)

    @property
    def error(self) -> float:
        return max(rom.error for rom in self.roms)

    @property
    def runs_near(self) -> int:
        """The fewest runs that any ROM had among the draws that it was trained for."""
        return min(rom.runs_near for rom in self.roms)

    @property
    def batches(self) -> list[list[CallRuns]]:
        """All the runs, by call. Those of a shared ROM stand at its first call."""
        return [list(self.roms[i].batches) * (i == owner) for i, owner in enumerate(self.owners)]

    def with_batches(self, batches: Sequence[Sequence[Any]]) -> Surrogate:
        """An untrained twin that has these runs."""
        twin = Surrogate(self.exact, self.owners)
        for rom, own in zip(twin.roms, batches):
            rom.batches += [CallRuns(*batch) for batch in own]
        return twin

    @torch.no_grad()
    def run(self, x: Tensor, *, jacobians: bool = False) -> tuple[Tensor, Runs]:
        """Run the real simulators. Returns the rows with their outputs, and the runs to `add`.

        :param jacobians: Whether to ask for those too, from the simulators that have them.
        """
        calls, simulators, runs = self.exact.layout.calls, self.exact.simulators, {}

        def solver(inputs: Mapping[int, Tensor]) -> list[tuple[Tensor, Tensor]]:
            asked: list[tuple[int, Any]] = [(i, simulators[i]) for i in inputs]
            asked += [(i, own.jacobian) for i, own in asked if jacobians and own.jacobian]
            found = run_together([(own, calls[i].inputs, inputs[i]) for i, own in asked])
            for (i, own), flat in zip(asked, found):
                if own is simulators[i]:
                    runs[i] = CallRuns(inputs[i], flat)
                else:
                    matrices = own.matrices(flat, calls[i].inputs, calls[i].outputs.size)
                    runs[i] = runs[i]._replace(jacobians=matrices)
            return [with_log_weight(runs[i].outputs) for i in inputs]

        rows = self.exact.with_solver(solver).solved(x, verify=True)
        return rows, [runs[index] for index in range(len(calls))]

    def learn_at(self, x: Tensor, *, jacobians: bool) -> tuple[Tensor, Runs, Tensor]:
        """Run and keep as many rows as the budget allows. Returns log joints, runs and outputs."""
        cost = sum(2 if jacobians and own.jacobian else 1 for own in self.exact.simulators)
        if (count := int(min(len(x), current_ledger().remaining / cost))) < 1:
            raise OutOfRuns
        rows, runs = self.run(x[:count], jacobians=jacobians)
        values = self.exact.log_joint(rows)
        # A solver may signal failure by a huge output, which would wreck a ROM.
        gaps = values.max() - values
        usual = gaps.sort().values[count // 4] + x.shape[1]
        hopeless = values.isfinite() & (gaps > HOPELESS * usual)
        runs = [
            batch._replace(outputs=batch.outputs.masked_fill(hopeless[:, None], torch.nan))
            for batch in runs
        ]
        self.add(runs)
        return values.masked_fill(hopeless, -torch.inf), runs, rows

    @torch.no_grad()
    def chance_of_success(self, x: Tensor) -> Tensor:
        """For each row, the chance that it lies outside every failing region."""
        return self.joint.solved(x)[:, -1].exp()

    def add(self, runs: Runs, history: int | None = None) -> None:
        """Keep runs for training: all batches, or the latest `history` of them."""
        for rom, batch in zip(self.roms, runs):
            rom.batches.append(some_of(batch, batch.inputs.isfinite().all(-1)))
            rom.batches = rom.batches[-history:] if history else rom.batches

    def inherit(self, runs: Runs, prior: Gaussian) -> None:
        """Add those runs of earlier fits whose inputs each call could have had."""
        clouds = self._by_rom(dict(enumerate(self.exact.simulator_inputs(cloud_of(prior)))))
        for index, batch in enumerate(runs):
            rom, is_fed = self.roms[index], self.exact.layout.calls[index].depth
            if self.owners[index] == index and len(batch.inputs):
                space = InputSpace.around(cloud := clouds[rom], batch.inputs)
                # What other calls feed it is not known yet.
                rom.batches.append(
                    batch if is_fed else some_of(batch, space.holds(batch.inputs, cloud[0]))
                )

    def train(self, near: Gaussian | Tensor, focus: Focus = Focus.CENTRE) -> None:
        """Fit each ROM near a Gaussian or some draws, in order, as one may feed the next."""

        def solver(inputs: Mapping[int, Tensor]) -> list[tuple[Tensor, Tensor]]:
            for rom, cloud in self._by_rom(inputs).items():
                rom.train(cloud, focus)
            is_trained = all(self.roms[index].is_trained for index in inputs)
            return (self._predict if is_trained else self.exact.example_solver)(inputs)

        with torch.no_grad():
            self.exact.with_solver(solver).solved(cloud_of(near))

    @torch.no_grad()
    def inputs_at(self, x: Tensor) -> list[Tensor]:
        """Those of each call, with the ROMs in place of any calls that feed it."""
        return self.exact.simulator_inputs(self.joint.solved(x) if self.is_trained else x)

    def count_near(self, q: Gaussian, focus: Focus) -> int:
        """The fewest runs that any ROM has among the draws of `q`."""
        clouds = self._by_rom(dict(enumerate(self.inputs_at(cloud_of(q)))))
        return min(rom.count_near(cloud, focus) for rom, cloud in clouds.items())

    def squared_gaps(self, x: Tensor) -> Tensor:
        """How far each row is from the nearest runs, which is how unsure the ROMs are there."""
        parts = [rom.squared_gaps(rows) for rom, rows in zip(self.roms, self.inputs_at(x))]
        return torch.stack(parts).mean(0)

    def is_trusted_at(self, x: Tensor) -> bool:
        return all(rom.is_trusted_at(rows) for rom, rows in zip(self.roms, self.inputs_at(x)))

    def typical_gap(self, x: Tensor) -> float:
        """One such distance for all the rows, of which the furthest count most."""
        return float(self.squared_gaps(x).square().mean() ** 0.25)

    def with_noise(self, x: Tensor) -> NoisyJoint:
        """`joint`, with outputs that scatter as the runs do about their ROMs. `x` is a centre."""
        room = MAX_DIRECTIONS // len(self.roms)
        return NoisyJoint.around(self.joint, [rom.noise(room) for rom in self.roms], x)

    def _by_rom(self, inputs: Mapping[int, Tensor]) -> dict[Rom, Tensor]:
        clouds = defaultdict(list)
        for index, rows in inputs.items():
            clouds[self.roms[index]].append(rows)
        return {rom: torch.cat(parts) for rom, parts in clouds.items()}


def cloud_of(near: Gaussian | Tensor) -> Tensor:
    """Enough points to show every direction in which the latents vary."""
    if isinstance(near, Tensor):
        return near[:: max(len(near) // max(4 * near.shape[1], 512), 1)]
    with seeded(0):
        return near.unwhiten(antithetic(4 * near.dim + 32, near.loc))


def some_of(batch: CallRuns, rows: Tensor | slice) -> CallRuns:
    inputs, outputs, jacobians = batch
    return CallRuns(inputs[rows], outputs[rows], None if jacobians is None else jacobians[rows])
