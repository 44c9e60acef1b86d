"""`fit`'s policy for simulators: spend each batch of runs where the ROM's posterior is.

Each round runs the simulators at a few draws from a chain, retrains the ROM on all runs so far,
finds the ROM's best Gaussian by substeps, and moves toward it as far as a trust region allows. The
ROM's error on those draws, measured before it has seen them, sizes the region and ends the fit.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ..elbo.multifidelity import MultifidelityELBO
from ..elbo.objective import Objective
from ..elbo.pathwise import PathwiseELBO
from ..errors import ModelError
from ..gaussian.draws import standard_normal
from ..gaussian.families import Gaussian
from ..guides.base import BaseGuide
from ..optim.optimizers import NaturalNewton, NaturalQuasiNewton
from ..roms.surrogate import Runs, Surrogate
from ..simulators.ledger import OutOfRuns, current_ledger
from ..target.checks import explain_non_finite
from ..target.gradient_check import has_true_gradients
from ..target.seeding import new_seed, seeded
from ..target.target import Target
from .chain import Chain, survivors
from .descent import Report, descend
from .start import find_start, prior_gaussian
from .status import Status
from .stopping import SETTLED, FreshDraws

# Batches are multiples of this, so that 2, 4 or 8 workers all stay busy.
WORKERS = 8
# If a ROM of the whole prior misses more than this share of the outputs, there may be false modes.
RUGGED_ERROR = 0.6
# How many chains run in each lap of the race. The last number holds from then on.
FIELD = (48, 6, 4, 3)
MAX_LAPS = 14
CHAIN_WIDTH = 0.1
MAX_SUBSTEPS = 12


class Search:
    def __init__(self, guide: BaseGuide, target: Target, explore: bool) -> None:
        self.guide, self.target, self.explore = guide, target, explore
        self.surrogate = Surrogate(target)
        self.origin = guide.gaussian()
        self.free = _free_coordinates(target, self.origin)
        sizes = sum(call.inputs.size for call in target.layout.calls)
        self.dim = max(min(int((~self.free).sum()), sizes), 1)
        self.batch = _whole_batches((self.dim + 2) / 2)
        self.seed = new_seed()

    def steps(self) -> Iterator[Report]:
        chains = self._first_chains()
        for lap in range(1, MAX_LAPS):
            chains = survivors(chains, FIELD[min(lap, len(FIELD) - 1)])
            if len(chains) == 1 or all(chain.has_arrived for chain in chains):
                break
            yield self._report(chains[0])
            self._round([chain for chain in chains if not chain.has_arrived])
        chain = max(chains, key=lambda chain: chain.level)
        if chain.surrogate is not self.surrogate:
            chain.surrogate = self.surrogate
            self._move(chain)
        # The model around the simulators may be a black box too, and then substeps cannot be taken.
        trusted = has_true_gradients(self.target.with_solver(self.target.rehearse), chain.q)
        while trusted and not chain.is_stuck:
            yield self._report(chain, Status.CONVERGED if chain.has_converged else None)
            self._round([chain])
        yield from self._correct(chain)

    def _first_chains(self) -> list[Chain]:
        """Screen the prior. If one ROM can describe all of it, one chain is enough."""
        wide = self._prior() if self.explore else self.origin
        count = _whole_batches(2 * self.dim + 2)
        screens = [self._screen(wide, count)]
        while self.explore and self.surrogate.error > RUGGED_ERROR and len(screens) < 3:
            screens.append(self._screen(wide, count))
        if self.explore and self.surrogate.error > RUGGED_ERROR:
            return self._first_lap(wide, screens)
        chain = Chain(wide, self.surrogate, self.dim, level=float(screens[0][1].median()))
        self._move(chain)
        return [chain]

    def _prior(self) -> Gaussian:
        prior, proper = prior_gaussian(self.target, self.origin)
        return self._substeps(self.target.prior(), prior, MAX_SUBSTEPS)[0] if proper else prior

    def _screen(self, q: Gaussian, count: int) -> tuple[Tensor, Tensor, Runs]:
        """Run at draws from `q`, and from ever narrower versions until some have a density."""
        for narrowing in (1.0, 1e-2, 1e-4, 1e-6):
            x = q.scaled(narrowing).colour(standard_normal(count, q.loc))
            values, runs = self._run(x)
            if values.isfinite().any():
                self.surrogate.train(q)
                return x[: len(values)], values, runs
        row = self.target.solved(x[:1])[0]
        explain_non_finite(self.target.program, self.target.layout, row, "at any start tried")

    def _first_lap(self, wide: Gaussian, screens: list[tuple[Tensor, Tensor, Runs]]) -> list[Chain]:
        """Linearise the simulators at many screened points, and see what each one promises."""
        starts = [
            (float(value), point, _rows(runs, slice(i, i + 1)))
            for points, values, runs in screens
            for i, (point, value) in enumerate(zip(points, values))
            if value.isfinite()
        ]
        room = current_ledger().remaining * 0.55 / (self.dim * len(self.target.layout.calls))
        starts = sorted(starts, key=lambda start: -start[0])[: max(int(min(FIELD[0], room)), 1)]
        chains = []
        for _, point, runs in starts:
            # Each learns from its own runs: a ROM of all would pull every chain to their average.
            q = type(wide)(point, CHAIN_WIDTH * wide.factor)
            chains.append(Chain(q, Surrogate(self.target), self.dim))
            chains[-1].surrogate.add(runs)
        self.guide.move_to(chains[0].q)
        z = wide.loc.new_zeros(self.dim, wide.dim)
        directions = torch.randn(int((~self.free).sum()), self.dim).to(z)
        z[:, ~self.free] = self.dim**0.5 * torch.linalg.qr(directions).Q.T
        self._round(chains, z)
        return chains

    def _run(self, x: Tensor) -> tuple[Tensor, Runs]:
        """The log joint at as many of the rows as the budget has runs for, and those runs."""
        count = int(min(len(x), current_ledger().remaining / len(self.target.layout.calls)))
        if count < 1:
            raise OutOfRuns
        rows, runs = self.surrogate.run(x[:count])
        self.surrogate.add(runs)
        return self.target.log_joint(rows), runs

    def _round(self, chains: list[Chain], z: Tensor | None = None) -> None:
        z = standard_normal(self.batch, self.origin.loc) if z is None else z
        x = torch.cat([chain.q.colour(z) for chain in chains])
        values, runs = self._run(x)
        for chain, start in zip(chains, range(0, len(values), len(z))):
            own = slice(start, min(start + len(z), len(values)))
            predicted = chain.surrogate.target.log_joint(x[own]) if chain.changes else None
            chain.judge(z[: len(values[own])], values[own], predicted)
            if chain.surrogate is not self.surrogate:
                chain.surrogate.add(_rows(runs, own))
            self._move(chain)

    def _move(self, chain: Chain) -> None:
        """Retrain the ROM, and head for its best Gaussian."""
        chain.surrogate.train(chain.q)
        cheap, q = chain.surrogate.target, chain.q
        racing = chain.surrogate is not self.surrogate
        try:
            if not chain.changes or chain.changes[-1] > 1:
                q = find_start(cheap, q, explore=False)
            chain.head_for(*self._substeps(cheap, q, 2 if racing else MAX_SUBSTEPS))
        except ModelError:  # The ROM has no density here. Runs nearer the centre may give it one.
            chain.head_for(chain.q.scaled(0.5), -math.inf)

    def _substeps(self, cheap: Target, q: Gaussian, count: int) -> tuple[Gaussian, float]:
        # The same draws in every round, so that only the runs can move the answer.
        with seeded(self.seed):
            most = 128 if any(simulator.rom for simulator in cheap.simulators) else 1024
            particles = cheap.plan.affordable(2**19, most) if count == MAX_SUBSTEPS else 0
            loss = PathwiseELBO(max(particles, 4 * q.dim + 16), resample=False)
            objective, optim = Objective(self.guide, cheap, loss), NaturalQuasiNewton()
            self.guide.move_to(q)
            for _ in range(count):
                estimate = objective.begin_step()
                if estimate.step_size(optim.step_on(objective).proposal) < SETTLED:
                    break
        return self.guide.gaussian(), (objective.latest or estimate).elbo

    def _report(self, chain: Chain, status: Status | None = None) -> Report:
        self.guide.move_to(chain.goal or chain.q)
        remaining = math.sqrt(2 * chain.changes[-1]) if chain.changes else math.inf
        return Report(chain.elbo, chain.elbo_se, chain.fraction, remaining, self.batch, status)

    def _correct(self, chain: Chain) -> Iterator[Report]:
        """The ROM cannot be made accurate, so go on with it as a mere control variate."""
        loss = MultifidelityELBO(4 * self.batch, 16 * self.batch)
        loss.surrogate = self.surrogate
        self.guide.move_to(chain.q)
        rule = FreshDraws(loss, chain.q)
        return descend(self.guide, self.target, loss, NaturalNewton(), rule, self.origin)


def _free_coordinates(target: Target, q: Gaussian) -> Tensor:
    """Which latent coordinates never enter a simulator, and so cost no runs."""
    x = q.colour(standard_normal(1, q.loc))
    inputs = target.rehearsed_inputs(torch.cat([x, x + (0.1 * (x[0].abs() + q.sd)).diag()]))
    return (inputs[1:] == inputs[0]).all(-1)


def _rows(runs: Runs, rows: slice) -> Runs:
    return [(inputs[rows], outputs[rows]) for inputs, outputs in runs]


def _whole_batches(count: float) -> int:
    return WORKERS * math.ceil(count / WORKERS)
