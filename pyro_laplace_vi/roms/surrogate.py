"""A model with ROMs in place of its simulators."""

import torch
from torch import Tensor

from ..gaussian.draws import antithetic
from ..gaussian.families import Gaussian
from ..model.joint import Joint, run_simulator
from ..seeding import seeded
from ..simulators.signature import Signature
from ..simulators.simulator import Simulator
from .rom import Rom

MAX_TRAINING_RUNS = 200
RUNS_PER_DIMENSION = 32

Runs = list[tuple[Tensor, Tensor]]
"""For each simulator call of the model, a batch of inputs and their outputs."""


class Surrogate:
    """One ROM for each simulator call. `joint` is the model with them in place of the calls."""

    def __init__(self, exact: Joint) -> None:
        self.exact = exact
        calls = zip(exact.simulators, exact.layout.calls)
        self.roms = [Rom(simulator, call.inputs) for simulator, call in calls]
        self.joint = exact.with_solver(lambda index, _, __, inputs: self.roms[index](inputs))

    @property
    def is_trained(self) -> bool:
        return all(rom.is_trained for rom in self.roms)

    @property
    def error(self) -> float:
        return max(rom.error for rom in self.roms)

    def run(self, x: Tensor) -> tuple[Tensor, Runs]:
        """Run the real simulators. Returns the rows with their outputs, and the runs to `add`."""
        runs: Runs = []

        def solver(
            index: int, simulator: Simulator, signature: Signature, inputs: Tensor
        ) -> tuple[Tensor, Tensor]:
            outputs, log_weight = run_simulator(index, simulator, signature, inputs)
            runs.append((inputs, outputs))
            return outputs, log_weight

        with torch.no_grad():
            return self.exact.with_solver(solver).solved(x), runs

    @torch.no_grad()
    def chance_of_success(self, x: Tensor) -> Tensor:
        """For each row, the chance that it lies outside every failing region."""
        return self.joint.solved(x)[:, -1].exp()

    def add(self, runs: Runs, history: int | None = None) -> None:
        """Keep runs for training: all batches, or the latest `history` of them."""
        for rom, (inputs, outputs) in zip(self.roms, runs):
            rom.add(inputs, outputs)
            rom.batches = rom.batches[-history:] if history else rom.batches

    def inherit(self) -> None:
        """Add all runs that the simulators have made or read during this fit."""
        for rom, call in zip(self.roms, self.exact.layout.calls):
            if rows := rom.simulator.runner.known_inputs(call.inputs):
                inputs = torch.stack([torch.as_tensor(row) for row in rows]).to(call.example)
                rom.add(inputs, rom.simulator.run(call.inputs, inputs)[1])

    def train(self, q: Gaussian, spacing: float = 0.0) -> None:
        """Fit each ROM near `q`, in order, since one simulator may feed the next."""

        def solver(
            index: int, _: Simulator, __: Signature, inputs: Tensor
        ) -> tuple[Tensor, Tensor]:
            rom = self.roms[index]
            most = max(MAX_TRAINING_RUNS, RUNS_PER_DIMENSION * min(q.dim, 64))
            rom.train(inputs, most, spacing)
            if rom.is_trained:
                return rom(inputs)
            return self.exact.example_solver(index, rom.simulator, rom.signature, inputs)

        with seeded(0), torch.no_grad():
            self.exact.with_solver(solver).solved(q.unwhiten(antithetic(4 * q.dim + 32, q.loc)))
