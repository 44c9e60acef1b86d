"""Adaptive multiple importance sampling, from mixtures of Student-t distributions.

Each round draws from a mixture that was fitted to the earlier draws. All draws are then weighed as
if they came from the pooled mixtures, so a heavy draw counts until a later round has covered its
surroundings. Weights cannot show mass that no draw reaches, so each mixture is fitted to something
wider than the posterior. That leads the rounds out along ridges and tails.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from .. import budget
from ..approx.draws import Draws
from ..approx.mixture import StudentMixture
from ..check.importance import are_reliable, effective_size, pareto_smoothed, resampled
from ..check.tails import DISTANCES, heavy_tails
from ..gaussian.draws import SUMMARY_DRAWS
from ..gaussian.families import Gaussian, lower_factor
from ..gaussian.moments import moment_shifts, weighted_moments
from ..model.density import Density
from ..model.values import as_seen
from .job import Job

MAX_ROUNDS = 10
MAX_COMPONENTS = 8
FEWEST_DRAWS = 256
FITTED_DRAWS = 2048
# A Gaussian target keeps 60% of the draws' worth. Under this share, and unless the weights are
# bounded, the proposal has a wrong shape, which may also hide the neck of a funnel from it.
FITTING_EFFICIENCY = 0.4


@dataclass(frozen=True, eq=False)
class Pool:
    """The draws of all rounds, in the coordinates that whiten the guide."""

    proposals: list[tuple[StudentMixture, int]]
    z: Tensor
    values: Tensor
    """The same draws as the user sees them."""
    log_target: Tensor
    log_proposal: Tensor
    """The log of the sum, over rounds, of each one's density times its number of draws."""

    def with_round(
        self, density: Density, q: Gaussian, proposal: StudentMixture, count: int
    ) -> Pool:
        x = q.unwhiten(z := proposal.draw(count))
        proposals = [*self.proposals, (proposal, count)]
        new = torch.stack([part.log_density(z) + math.log(size) for part, size in proposals])
        old = self.log_proposal.logaddexp(proposal.log_density(self.z) + math.log(count))
        return Pool(
            proposals,
            torch.cat([self.z, z]),
            torch.cat([self.values, as_seen(density.layout, x)]),
            torch.cat([self.log_target, density.log_joint(x) + q.log_det]),
            torch.cat([old, new.logsumexp(0)]),
        )

    @cached_property
    def smoothed(self) -> tuple[Tensor, float]:
        return pareto_smoothed(self.log_target - self.log_proposal)

    @cached_property
    def ess(self) -> float:
        return effective_size(self.smoothed[0])

    @property
    def fits(self) -> bool:
        return self.ess > FITTING_EFFICIENCY * len(self.z) or self.smoothed[1] < 0

    @cached_property
    def squares(self) -> Tensor:
        """The squared distance of each value from its mean, in sds."""
        mean, sd = weighted_moments(self.values, self.smoothed[0][:, None])
        return ((self.values - mean) / sd).square().nan_to_num(0.0, 0.0)

    def next_proposal(self) -> StudentMixture:
        """Half follows a flatter power of the posterior, and half follows where its variance is."""
        dim = self.z.shape[1]
        power = 1 - (dim + 4) ** -0.5  # It costs 40% of the effective size, in any dimension.
        flatter, _ = pareto_smoothed(power * self.log_target - self.log_proposal)
        weights = (flatter + self.smoothed[0] * self.squares.mean(1)) / 2
        ess = min(effective_size(flatter), FITTED_DRAWS)
        # A component needs several draws for each entry of its scale matrix.
        components = int(min(max(ess / (dim + 2) ** 2, 1), MAX_COMPONENTS))
        return StudentMixture.fitted(
            self.z[resampled(weights / weights.sum(), FITTED_DRAWS)], components, ess
        )

    def change_since(self, last: Pool, values: Tensor) -> float:
        """How far the latest round has moved the mean or the log sd of any column."""
        if not last.proposals:
            return math.inf
        before = torch.zeros_like(self.log_target)
        before[: len(last.z)] = last.smoothed[0]
        return float(moment_shifts(values, before[:, None], self.smoothed[0][:, None]).max())


def importance_sample(
    density: Density, q: Gaussian, job: Job, *, adapts: bool = True, gives_way: bool = False
) -> Iterator[Draws]:
    """The draws after each round. It ends once they are trusted, or when it can do no more.

    :param adapts: Whether it may look for mass far from `q`.
    :param gives_way: Whether chains are at hand. It then trusts less, and gives up sooner.
    """
    plan, rows = density.plan, q.loc.new_zeros(0, q.dim)
    setup = 2 * len(DISTANCES) * q.dim
    if not q.affords_matrices or job.allowance.batches(plan, setup + FEWEST_DRAWS) < 1:
        return
    job.allowance.spend(plan, setup)
    pool = Pool([], rows, rows, rows[:, 0], rows[:, 0])
    proposal = _first_proposal(density, q, job.tolerance, adapts)
    spare_work = 0 if job.allowance.is_scarce else budget.THOROUGH_WORK
    count = usual = max(plan.affordable(spare_work // 4, SUMMARY_DRAWS), 4 * FEWEST_DRAWS)
    wanted, quiet_rounds = max(job.needed_ess, min(job.size, job.room(q.dim))), 0
    for index in range(MAX_ROUNDS):
        room = budget.MEMORY // (MAX_COMPONENTS * q.dim) - len(pool.z)
        count = int(min(count, count * job.allowance.batches(plan, count), room))
        if count < FEWEST_DRAWS:
            return
        job.allowance.spend(plan, count)
        last, pool = pool, pool.with_round(density, q, proposal, count)
        if not pool.ess > 1:
            return
        # Drawn in by asinh, the coordinates have moments even if the posterior has none.
        tame = ((q.unwhiten(pool.z) - q.loc) / (4 * q.sd)).asinh()
        is_settled = not adapts or pool.change_since(last, tame) < job.tolerance / 2
        draws = _resample(pool, q, job, is_settled and (pool.fits or not gives_way))
        if pool.ess > FEWEST_DRAWS / 2:  # Fewer would be worse than the guide.
            yield draws
        quiet_rounds = quiet_rounds + 1 if _is_quiet(pool, last, job.tolerance) else 0
        is_thorough = quiet_rounds > 1 or len(pool.z) * plan.work > spare_work
        if not draws.fault and pool.ess >= wanted and (is_thorough or not adapts):
            return
        if gives_way and not (pool.fits or _is_on_course(pool, index)):
            return
        missing = 1.2 * (wanted - pool.ess) * len(pool.z) / pool.ess
        count = max(usual, int(missing) * is_settled)
        proposal = pool.next_proposal() if adapts else proposal


def _first_proposal(
    density: Density, q: Gaussian, tolerance: float, adapts: bool
) -> StudentMixture:
    """The guide at three widths, and stretched along each of its few heaviest tails."""
    eye = torch.eye(q.dim).to(q.loc)
    factors = [math.exp(widening / math.sqrt(q.dim)) * eye for widening in (0.0, 1.0, 2.5)]
    shares = [0.6, 0.3, 0.1]
    if adapts:
        shifts, directions = heavy_tails(density, q)
        long = directions[shifts > tolerance / 4][: MAX_COMPONENTS // 2]
        factors += [lower_factor(eye + by * u.outer(u)) for u in long for by in (2, 10)]
        shares += [0.5 / len(long) for _ in range(2 * len(long))]
    log_weights = q.loc.new_tensor(shares).log().log_softmax(0)
    return StudentMixture(log_weights, q.loc.new_zeros(len(shares), q.dim), torch.stack(factors))


def _is_quiet(pool: Pool, last: Pool, tolerance: float) -> bool:
    """Whether neither the latest round nor any one draw has much weight in a mean or an sd."""
    largest_share = float((pool.smoothed[0][:, None] * pool.squares).max())
    return max(pool.change_since(last, pool.values), 2 * largest_share) < tolerance / 2


def _is_on_course(pool: Pool, index: int) -> bool:
    """Adapting takes more draws than a scale matrix has entries, and must gain in every round."""
    least = FITTING_EFFICIENCY * len(pool.z) * index / (MAX_ROUNDS - 2)
    return pool.ess > max((pool.z.shape[1] + 2) ** 2 / 2, least)


def _resample(pool: Pool, q: Gaussian, job: Job, is_settled: bool) -> Draws:
    (weights, k), ess = pool.smoothed, pool.ess
    count = min(max(int(ess), SUMMARY_DRAWS // 2), job.room(q.dim))
    fault = ""
    if not (is_settled and are_reliable(weights, k) and ess >= job.needed_ess):
        fault = (
            f"The importance weights have not settled: {len(weights):,} draws are worth "
            f"{ess:,.0f}, and Pareto k is {k:.2f}."
        )
    log_evidence = float((pool.log_target - pool.log_proposal).logsumexp(0))
    error = math.sqrt(max(1 / ess - 1 / len(weights), 0))
    # In order of their distance, far draws are picked as often as they should be.
    points = q.unwhiten(pool.z[resampled(weights, count, pool.squares.amax(1).argsort())])
    return Draws(points, "importance sampling", min(ess, count), fault, log_evidence, error)
