"""Markov chains on a field and its globals, which work through the field's conditional factor.

A chain holds the globals and the whitened field. One move draws new globals from a fixed proposal
and keeps the whitened field, so no funnel holds the globals back. The other is Hamiltonian Monte
Carlo on the whitened field. Neither needs the derivative of a factor.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple, TypeGuard

import torch
from torch import Tensor

from ..approx.draws import Draws
from ..approx.field.posterior import FieldPosterior
from ..approx.field.rotation import quarter_turn
from ..approx.mixture import StudentMixture
from ..approx.posterior import Posterior
from ..fields.field import Factor
from ..gaussian.draws import SUMMARY_DRAWS
from .chains import (
    ESS_PER_CHAIN,
    FEWEST_CHAINS,
    FIRST_ROUND,
    TARGET_ACCEPTANCE,
    Trace,
    judge,
    number_of_chains,
)
from .hmc import DIVERGENCE, State, Transition
from .importance import MAX_COMPONENTS
from .job import Job

MAX_STEPS = 16
# Even on an easy posterior, each effective draw takes about this many transitions.
FEWEST_TRANSITIONS = 3


class Chains(NamedTuple):
    globals: Tensor
    z: Tensor
    """The whitened field, measured from its mean."""
    values: Tensor
    gradients: Tensor
    """By the whitened field."""
    field: Tensor
    loc: Tensor
    log_det: Tensor
    factor: Factor

    def where(self, moves: Tensor, others: Chains) -> Chains:
        """These where they move. They are written into, so they must be new."""
        stays = (~moves).numpy()
        for new, old in zip([*self[:-1], *self.factor], [*others[:-1], *others.factor]):
            if new is not old:
                new[stays] = old[stays]
        return self


def needs_field_chains(posterior: Posterior, job: Job) -> TypeGuard[FieldPosterior]:
    """Whether it has a field that is far from Gaussian, and the budget could pay for them."""
    if not isinstance(posterior, FieldPosterior) or posterior.local_fit().is_near(job.tolerance):
        return False
    plan, needed = posterior.solver.plan, job.needed_ess
    return (
        job.room(posterior.blocks.dim) >= needed
        and FEWEST_CHAINS * job.allowance.batches(plan, FEWEST_CHAINS)
        >= FEWEST_TRANSITIONS * needed
    )


def run_field_chains(posterior: FieldPosterior, job: Job) -> Iterator[Draws]:
    """The draws after each round. It ends once they are trusted, or when the budget is spent."""
    solver, q = posterior.solver, posterior.gaussian
    count, room = number_of_chains(solver.plan), job.room(posterior.blocks.dim)
    trace, needed = Trace(2 * room // count), max(job.needed_ess, ESS_PER_CHAIN * count)
    proposal = StudentMixture(q.loc.new_zeros(1), 0 * q.loc[None], torch.eye(q.dim).to(q.loc)[None])
    z = torch.randn(count, len(solver.index)).to(q.loc)
    chains = _at(posterior, q.unwhiten(torch.randn(count, q.dim).to(z)), z)
    num_steps, length = 2.0, FIRST_ROUND
    while job.allowance.batches(solver.plan, count) > 0:
        # A mixture gives its components' draws in turn, so they are shuffled.
        proposals = proposal.draw(length * count)[torch.randperm(length * count)]
        for offered in proposals.split(count):
            chains = _move_globals(posterior, chains, proposal, offered)
            steps = math.floor(num_steps + float(torch.rand(())))
            chains, error = _move_field(posterior, chains, steps)
            acceptance = (-error).clamp(max=0).exp().nan_to_num(0.0)
            shortfall = TARGET_ACCEPTANCE - float(acceptance.mean())
            num_steps = min(max(num_steps * math.exp(shortfall), 1.0), MAX_STEPS)
            x = solver.join(chains.globals, chains.field)
            never = torch.zeros(count, dtype=torch.bool)
            step = Transition(
                State(x, chains.values, x[:, :0]), acceptance, ~(error < DIVERGENCE), never, never
            )
            trace.add(step)
            job.allowance.spend(solver.plan, count // 2)
            job.allowance.spend(solver.joint.plan, count, 2 * steps)
            if job.allowance.batches(solver.plan, count) <= 0 and trace.length >= FIRST_ROUND:
                break
        draws = judge(trace, solver.joint.layout, needed)
        yield draws
        shortfall = max(needed / draws.ess, min(job.size, room) / len(draws.points))
        if not draws.fault and shortfall <= 1:
            return
        length = math.ceil(trace.length * min(max(1.1 * shortfall - 1, 0.2), 1.0))
        seen = q.whiten(trace.latest(SUMMARY_DRAWS).x[:, posterior.globals])
        ess = len(seen) / FEWEST_TRANSITIONS
        components = int(min(max(ess / (q.dim + 2) ** 2 / 4, 1), MAX_COMPONENTS))
        proposal = StudentMixture.fitted(seen, components, ess)


def _at(posterior: FieldPosterior, globals_: Tensor, z: Tensor) -> Chains:
    loc, _, factor, log_det, _ = posterior.solved(globals_, is_rough=True)
    return _moved(posterior, Chains(globals_, z, z, z, z, loc, log_det, factor), z.clone())


def _moved(posterior: FieldPosterior, chains: Chains, z: Tensor) -> Chains:
    solver = posterior.solver
    field = chains.loc + solver.offsets(chains.factor, z + posterior.skew.shift)
    values, gradients = solver.gradients(chains.globals, field)
    values = (values - chains.log_det).nan_to_num(-torch.inf, -torch.inf, -torch.inf)
    gradients = solver.whitened(chains.factor, gradients)
    return chains._replace(z=z, values=values, gradients=gradients, field=field)


def _move_globals(
    posterior: FieldPosterior, chains: Chains, proposal: StudentMixture, offered: Tensor
) -> Chains:
    q = posterior.gaussian
    new = _at(posterior, q.unwhiten(offered), chains.z)
    odds = proposal.log_density(q.whiten(chains.globals)) - proposal.log_density(offered)
    return new.where(torch.rand_like(odds).log() < new.values - chains.values + odds, chains)


def _move_field(posterior: FieldPosterior, chains: Chains, steps: int) -> tuple[Chains, Tensor]:
    """The second result is the error in the energy."""
    momentum = torch.randn_like(chains.z)
    end, error = quarter_turn(chains, partial(_moved, posterior, chains), momentum, steps)
    return end.where(torch.rand_like(error).log() < -error, chains), error
