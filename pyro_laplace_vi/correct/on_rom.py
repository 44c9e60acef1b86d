"""Drawing from one mode of a simulator's posterior, on a ROM that real runs confirm there.

Each round draws from the ROM's posterior, and runs the solvers at those of the draws that lie far
from earlier runs. If the ROM has foreseen them, the draws are the answer. Otherwise it learns from
them, and the next round begins.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from statistics import median

import torch
from torch import Tensor

from ..approx.draws import Draws, final
from ..approx.posterior import Posterior
from ..blackbox.local_search import PATIENCE, sd_of_misses
from ..check.importance import effective_size, resampled
from ..gaussian.families import FullGaussian, Gaussian
from ..infer.descent import PaidRuns
from ..model.joint import Joint
from ..roms.rom import Focus
from ..roms.surrogate import Surrogate, cloud_of
from ..simulators.ledger import OutOfRuns
from ..tolerance import WARNING_SHARE, allowed_rom_error
from .bridge import with_evidence
from .cells import Cell
from .job import Job
from .one_mode import sample_mode

# Draws are reweighted for a new ROM, and not made again, while they keep this share of their worth.
KEPT_WORTH = 0.7
CANDIDATES = 1024
# So many runs of a noisy solver can change a ROM that is wrong among the draws.
NOISY_BATCH = 32
# The share of the work that is left which one round's draws may take.
ROUND_SHARE = 0.25
OUT_OF_RUNS = "max_runs was spent before real runs had confirmed the ROM there. Raise it."
# A ROM's error grows with the square of the gap to its runs, so at this share of one it is half.
TESTED_SHARE = 0.7


def sample_on_rom(
    paid: PaidRuns, posterior: Posterior, q: Gaussian, cell: Cell, job: Job
) -> Iterator[Draws]:
    """The draws of each round. They have a fault until real runs have confirmed them."""
    assert paid.surrogate is not None
    rom = paid.surrogate.with_batches(paid.surrogate.batches)
    focus = Focus.NOISE if paid.is_noisy else Focus.REGION

    def trained(near: Gaussian | Tensor) -> Joint:
        rom.train(near, focus)
        return rom.with_noise(q.loc) if paid.is_noisy else rom.joint

    def drawn(density: Joint, start: Gaussian) -> Draws | None:
        own = replace(job, allowance=job.allowance.part(ROUND_SHARE))
        draws = final(sample_mode(posterior, density, start, cell, own))
        if draws and len(cell.offsets) and math.isnan(draws.log_evidence):
            return with_evidence(draws, cell.restrict(density), draws.points)
        return draws

    if job.confirmed is not None:
        inside = job.confirmed[cell.holds(job.confirmed)]
        yield from filter(None, [drawn(trained(inside if len(inside) > 2 * q.dim else q), q)])
        return
    density, errors = trained(q), list[float]()
    draws = drawn(density, q)
    tested_gap = TESTED_SHARE * paid.tested_gap * (q is posterior.gaussian)
    if draws and rom.typical_gap(cloud_of(draws.points)) < tested_gap:
        yield draws  # The search's last runs have already tested the ROM this far out.
        return
    while draws is not None:
        yield replace(draws, fault=_unconfirmed(errors))
        x, is_confirmed = draws.points[:: max(len(draws.points) // CANDIDATES, 1)], False
        before, weights, worth = density.log_joint(x), x.new_full((len(x),), 1 / len(x)), 1.0
        was_whole = rom.is_trusted_at(x)
        while worth > KEPT_WORTH and not is_confirmed:
            candidates = x[resampled(weights, CANDIDATES)]
            try:
                errors.append(_test(rom, paid, candidates, density))
            except OutOfRuns:
                yield replace(draws, fault=OUT_OF_RUNS)
                return
            if _is_stuck(errors):
                yield replace(draws, fault=_unconfirmed(errors))
                return
            density = trained(candidates)
            weights = (density.log_joint(x) - before).nan_to_num(-math.inf).softmax(0)
            worth = effective_size(weights) / len(x)
            bound = allowed_rom_error(job.tolerance, paid.rank, rom.runs_near)
            # A batch may be lucky, so after one that has failed, the last two must pass together.
            is_confirmed = errors[-1] < bound / 4 or sum(errors[-2:]) < bound * len(errors[-2:])
        # The ROM has learned from the last runs too, so its draws are made again if it has changed.
        if not (is_confirmed and was_whole and worth > 1 - (job.tolerance / 2) ** 2):
            draws = drawn(density, FullGaussian.of_draws(x) if q.affords_matrices else q)
        # Draws that press against the edge of the ROM's trust would go further if they could.
        is_whole = draws and (paid.is_noisy or rom.is_trusted_at(cloud_of(draws.points)))
        if draws and is_confirmed and is_whole and worth > KEPT_WORTH / 2:
            yield draws
            return


def retested(paid: PaidRuns, draws: Draws, count: int, tolerance: float) -> Draws:
    """Test finished draws on `count` more runs."""
    assert paid.surrogate is not None
    rom = paid.surrogate.with_batches(paid.surrogate.batches)
    rom.train(draws.points, Focus.REGION)
    x = draws.points[torch.randperm(len(draws.points))[:count]]
    predicted = rom.joint.log_joint(x)
    bound = allowed_rom_error(tolerance, x.shape[1], rom.runs_near)
    misses = rom.learn_at(x, jacobians=False)[0] - predicted
    misses = misses[misses.isfinite()]
    error = sd_of_misses(misses, torch.ones_like(misses) / len(misses)) if len(misses) else math.inf
    is_belied = error > WARNING_SHARE * bound
    return replace(draws, fault=_unconfirmed([error])) if is_belied else draws


def _test(rom: Surrogate, paid: PaidRuns, x: Tensor, density: Joint) -> float:
    """Run the solvers at some of the draws. Returns the sd of the ROM's error over all of them."""
    assert paid.surrogate is not None
    # A ROM errs in proportion to the gap, and an error counts for more in the tails.
    z = (x - x.mean(0)) / x.std(0)
    needs = (rom.squared_gaps(x) + 1e-12) * (1 + z.square().mean(1))
    chances = (needs / needs.sum() + 0.25 / len(x)) / 1.25
    picked = resampled(chances, paid.batch, needs.argsort()).unique()
    if paid.is_noisy:
        picked = torch.arange(min(max(NOISY_BATCH, paid.batch), len(x)))
    predicted = density.log_joint(x[picked])
    values, runs, _ = rom.learn_at(x[picked], jacobians=not paid.is_noisy)
    paid.surrogate.add(runs)
    if paid.is_noisy:  # No single run can test a mean. The next ROM must agree with this one.
        return 0.0
    is_valid, weights = values.isfinite(), 1 / chances[picked[: len(values)]]
    misses = (values - predicted[: len(values)]).where(is_valid, 0.0)
    # A scattered failure tells nothing. One beside a failing region may show it to reach further.
    if any(own.has_wall for own in rom.roms):
        misses = misses.where(is_valid, 1.0)
    elif is_valid.sum() > len(values) / 2:
        weights = weights * is_valid
    else:
        return math.inf
    return sd_of_misses(misses, weights / weights.sum())


def _is_stuck(errors: list[float]) -> bool:
    recent, earlier = errors[-PATIENCE:], errors[-2 * PATIENCE : -PATIENCE]
    return len(earlier) >= PATIENCE // 2 and not median(recent) < median(earlier) / 2**0.5


def _unconfirmed(errors: list[float]) -> str:
    last = f", and it last missed their log joint by {errors[-1]:.2g} nats" if errors else ""
    return f"Real runs have not confirmed the ROM there{last}."
