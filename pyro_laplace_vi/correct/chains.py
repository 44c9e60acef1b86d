"""Many short Markov chains, which start from the guide and share their tuning.

A batch of gradients costs little more than one. So many chains show the step size and the metric
within a few transitions, and each needs to forget its start only a few times over.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .. import budget
from ..approx.draws import Draws
from ..gaussian.draws import SUMMARY_DRAWS
from ..model.density import Density
from ..model.layout import Layout
from ..model.plan import Plan
from ..model.values import as_seen
from .hmc import Kernel, State, Transition
from .job import Job

FEWEST_CHAINS, MOST_CHAINS = 16, 128
# Each chain must be worth this many draws, so that the warm-up has left no bias.
ESS_PER_CHAIN = 8
WARM_UP_SHARE = 0.25
FIRST_ROUND = 12
TARGET_ACCEPTANCE = 0.85
MAX_STEPS = 256
# Even on an easy posterior, each effective draw costs as much as this many values.
FEWEST_EVALUATIONS = 24
# The share of the trajectories with short steps that may diverge.
MAX_DIVERGENT_SHARE = 0.02


@dataclass(eq=False)
class Trace:
    """Every `stride`-th transition since the warm-up, whose end moves on as the chains grow."""

    room: int
    stride: int = 1
    length: int = 0
    kept: dict[int, Transition] = field(default_factory=dict)

    def add(self, step: Transition) -> None:
        self.length += 1
        self.kept[self.length] = step
        self._prune()
        if len(self.kept) > self.room:
            self.stride *= 2
            self._prune()

    def _prune(self) -> None:
        first = WARM_UP_SHARE * self.length
        self.kept = {i: kept for i, kept in self.kept.items() if i > first and not i % self.stride}

    def stack(self, part: Callable[[Transition], Tensor]) -> Tensor:
        """By chain and draw."""
        return torch.stack([part(step) for step in self.kept.values()], 1)

    def latest(self, count: int) -> State:
        states = [step.state for step in self.kept.values()]
        return State(*map(torch.cat, zip(*states[-math.ceil(count / len(states[0].x)) :])))


def number_of_chains(plan: Plan) -> int:
    """More chains share the cost of starting each batch, but each one needs its own warm-up."""
    best = 2 ** round(math.log2(MOST_CHAINS * plan.overhead / plan.work) / 2 + 0.5)
    return min(max(best, FEWEST_CHAINS), MOST_CHAINS)


def can_run_chains(density: Density, job: Job) -> bool:
    """Whether the budget pays for the least that chains need, on an easy posterior."""
    plan, chains = density.plan, number_of_chains(density.plan)
    needed = max(job.needed_ess, ESS_PER_CHAIN * chains)
    return (
        density.has_gradients
        and job.room(density.layout.dim) >= needed
        and chains * job.allowance.batches(plan, chains) >= FEWEST_EVALUATIONS * needed
    )


def run_chains(density: Density, starts: Tensor, job: Job) -> Iterator[Draws]:
    """The draws after each round. It ends once they are trusted, or when the budget is spent."""
    plan, chains = density.plan, number_of_chains(density.plan)
    seen = State.at(density, starts)
    seen = seen.select(seen.values.isfinite())
    if len(seen.x) < FEWEST_CHAINS:
        return
    state = seen.select(torch.arange(chains) % len(seen.x))
    room = job.room(density.layout.dim)
    trace, needed = Trace(2 * room // chains), max(job.needed_ess, ESS_PER_CHAIN * chains)
    step_size, most_steps, length, at_first = 0.7, 8, FIRST_ROUND, job.allowance.work
    while job.allowance.batches(plan, chains) > 0:
        kernel = Kernel.fitted(density, seen)
        duration = _duration(kernel.metric.whiten(seen.x))
        for index in range(length):
            num_steps = math.ceil(min(duration / step_size, most_steps) * _jitter(trace.length))
            trace.add(step := kernel(state, step_size, num_steps))
            state, step_size = step.state, min(step_size * _step_factor(step, index), duration)
            job.allowance.spend(plan, chains, 2 * num_steps)
            if job.allowance.batches(plan, chains) <= 0 and trace.length >= FIRST_ROUND:
                break
        draws = judge(trace, density.layout, needed)
        yield draws
        wanted = min(max(job.size, SUMMARY_DRAWS / 2), room)
        shortfall = max(needed / draws.ess, wanted / len(draws.points))
        if at_first - job.allowance.work < budget.THOROUGH_WORK / 2 and not job.allowance.is_scarce:
            # An sd that a heavy tail sets needs more draws. It gets them while they are cheap.
            error = _error_of_log_sds(as_seen(density.layout, draws.points), chains)
            shortfall = max(shortfall, job.needed_ess * error**2)
        if not draws.fault and shortfall <= 1:
            return
        length = math.ceil(trace.length * min(max(1.1 * shortfall - 1, 0.2), 1.0))
        seen, most_steps = trace.latest(SUMMARY_DRAWS // 2), min(2 * most_steps, MAX_STEPS)


def _duration(z: Tensor) -> float:
    """A quarter of the period along the widest direction, in which a trajectory forgets its start.

    It is half as much again, as the steps that are drawn are shorter than the step size.
    """
    # In many dimensions some direction looks wide by chance, so other chains measure it.
    directions = torch.svd_lowrank(z[::2] - z.mean(0), min(4, *z[::2].shape))[2]
    return 1.5 * math.pi / 2 * float(torch.cat([z[1::2] @ directions, z[1::2]], 1).std(0).max())


def _jitter(index: int) -> float:
    """Evenly spread factors around 1, which keep trajectories from returning to their start."""
    return 0.4 + 1.2 * (index * (math.sqrt(5) - 1) / 2 % 1)


def _step_factor(step: Transition, index: int) -> float:
    acceptance = float(step.acceptance[~step.is_outside].mean().nan_to_num(0.0))
    return math.exp(2 * (acceptance - TARGET_ACCEPTANCE) / math.sqrt(1 + index / 4))


def effective_sizes(x: Tensor, batches: int) -> Tensor:
    """By batch means, for each coordinate of draws that are laid out by chain and draw.

    Means and spreads must both mix. Outliers are clipped, as the posterior may have no moments.
    """
    parts = min(max(batches // len(x), 1), x.shape[1] // 2)
    x = x[:, x.shape[1] % parts :]
    z = ((x - x.mean((0, 1))) / x.std((0, 1))).clamp(-3, 3)
    sizes = []
    for values in (z, z.abs()):
        means = values.reshape(len(x) * parts, -1, x.shape[-1]).mean(1)
        sizes.append(values.var((0, 1)) / (means.var(0) / len(means) + _drift(values) ** 2))
    return torch.minimum(*sizes).nan_to_num(1.0).clamp(max=x[..., 0].numel())


def _drift(values: Tensor) -> Tensor:
    """The bias of chains that are all still leaving their start, and so agree with each other.

    It is half of the change from their first halves to their second, beyond what chance gives in
    the worst of this many coordinates.
    """
    first, second = values.chunk(2, 1)
    changes = second.mean(1) - first.mean(1)
    chance = 1 + math.sqrt(2 * math.log(4 * values.shape[-1]))
    excess = changes.mean(0).abs() - chance * changes.std(0) / math.sqrt(len(changes))
    return excess.clamp(min=0) / 2


def _error_of_log_sds(values: Tensor, chains: int) -> float:
    """The largest standard error, from how much the chains differ."""
    squares = ((values - values.mean(0)) / values.std(0)).square().unflatten(0, (chains, -1))
    return float(squares.mean(1).std(0).nan_to_num(0.0).max()) / 2 / math.sqrt(chains)


def judge(trace: Trace, layout: Layout, needed: float) -> Draws:
    x = trace.stack(lambda step: step.state.x)
    ess, slowest = effective_sizes(x, int(needed / ESS_PER_CHAIN)).min(0)
    is_short = trace.stack(lambda step: step.is_short)
    diverged = trace.stack(lambda step: step.diverged) & is_short
    fault, site = "", layout.site_of(int(slowest))
    if ess < needed:
        halves = x[:, x.shape[1] % 2 :, slowest].reshape(2 * len(x), -1)
        r_hat = (halves.var() / halves.var(1).mean()).sqrt()
        fault = (
            f"The chains mix slowly at {site!r}, where R-hat is {r_hat:.2f} and the effective size "
            f"is {ess:,.0f} of the {needed:,.0f} that are needed."
        )
    elif (share := diverged.sum() / is_short.sum()) > MAX_DIVERGENT_SHARE:
        fault = (
            f"Even with short steps, {share:.0%} of the trajectories diverge, so a narrow part of "
            f"the posterior is missed, perhaps at {site!r}."
        )
    stats = {"diverging": diverged, "acceptance_rate": trace.stack(lambda step: step.acceptance)}
    return Draws(x.flatten(0, 1), f"{len(x)} HMC chains", float(ess), fault, chain_stats=stats)
