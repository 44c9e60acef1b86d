"""The cheapest way to draw from one mode: by weights, by chains, or by a closed form."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch import Tensor

from ..approx.draws import Draws, final
from ..approx.emulation import Emulated
from ..approx.posterior import Posterior
from ..gaussian.draws import SUMMARY_DRAWS, standard_normal
from ..gaussian.families import FullGaussian, Gaussian
from ..model.joint import Joint
from .bridge import can_bridge, with_evidence
from .cells import Cell
from .chains import MOST_CHAINS, can_run_chains, run_chains
from .collapsing import Collapsed
from .field_chains import needs_field_chains, run_field_chains
from .importance import importance_sample
from .job import Job
from .noncentring import Noncentring

# There are more starts than chains, as the first metric is fitted to them.
NUM_STARTS = 4 * MOST_CHAINS


def sample_mode(
    posterior: Posterior,
    joint: Joint,
    q: Gaussian,
    cell: Cell,
    job: Job,
    neighbours: Sequence[Gaussian] = (),
) -> Iterator[Draws]:
    """Ever better draws. `q` is a Gaussian on the posterior's globals, at this mode."""
    has_chains, draws = can_run_chains(joint, job), None
    if needs_field_chains(posterior, job):
        # Half of the budget is kept for plain chains, in case the field has a very wrong shape.
        own = replace(job, allowance=job.allowance.part(0.5 if has_chains else 1.0))
        for draws in run_field_chains(posterior, own):
            yield draws
    elif posterior.has_true_marginal or not has_chains:
        marginal = cell.restrict(Emulated.if_costly(posterior.marginal(joint), q, job.tolerance))
        for draws in importance_sample(marginal, q, job, gives_way=has_chains):
            yield draws
    if not has_chains or (draws and not draws.fault):
        return
    starts = _starts(posterior, q, draws)
    # Chains that start at a neighbouring peak keep the rest from stopping before they have met.
    for index, peak in enumerate(neighbours[:3]):
        starts[index::8] = _starts(posterior, peak.scaled(0.5), None)[index::8]
    if len(cell.offsets):
        yield from run_chains(cell.restrict(joint, posterior.globals), starts, job)
    else:
        yield from _by_chains(joint, starts, job)


def _starts(posterior: Posterior, q: Gaussian, weighed: Draws | None) -> Tensor:
    """Draws that an earlier step has improved if there are any, and else the guide's."""
    if weighed is not None:
        return posterior.with_locals(weighed.points[:: max(len(weighed.points) // NUM_STARTS, 1)])
    z = standard_normal(NUM_STARTS, posterior.centre, shuffled=True)
    z[:, posterior.globals] = posterior.gaussian.whiten(q.unwhiten(z[:, posterior.globals]))
    return posterior.draw(z)


def _by_chains(joint: Joint, starts: Tensor, job: Job) -> Iterator[Draws]:
    """A closed form has a known cost, and is tried once the chains have spent much of that."""
    noncentring, collapsed = Noncentring.learned(joint, starts), Collapsed.of(joint, starts)
    at_first = job.allowance.work
    for draws in run_chains(noncentring.joint, noncentring.from_centred(starts), job):
        if not draws.fault and can_bridge(draws):
            draws = with_evidence(draws, noncentring.joint, draws.points)
        yield (draws := replace(draws, points=noncentring.to_centred(draws.points)))
        spent = at_first - job.allowance.work
        if draws.fault and collapsed and spent > SUMMARY_DRAWS * collapsed.plan.work / 2:
            q = FullGaussian.of_draws(draws.points[:, collapsed.is_kept])
            last = final(importance_sample(collapsed, q, job, gives_way=True)) or draws
            points = None if last.fault else collapsed.with_gaussian_sites(last.points)
            if points is not None:
                yield replace(
                    last,
                    points=points,
                    method=f"{last.method}, with its Gaussian sites integrated out",
                )
                return
            collapsed = None
