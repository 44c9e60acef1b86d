"""The stage of `fit` that goes on from the guide until the answer is within the tolerance."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from ..approx.draws import Draws, final
from ..approx.posterior import Posterior
from ..check.check import Check
from ..check.diagnosis import Findings
from ..check.other_modes import Modes
from ..gaussian.draws import standard_normal
from ..gaussian.families import Gaussian
from ..infer.descent import PaidRuns
from ..model.density import Density
from ..model.joint import Joint
from ..tolerance import STANDARD_ERRORS
from .bridge import with_evidence
from .cells import Cell
from .importance import importance_sample
from .job import Job
from .on_rom import sample_on_rom
from .one_mode import sample_mode


def corrections(findings: Findings, check: Check, job: Job) -> Iterator[Draws]:
    """Ever better draws, of which the last are the answer. There may be none."""
    posterior, joint = findings.comparison.posterior, check.joint
    q = posterior.gaussian
    if joint.layout.calls:
        if (density := check.free_density(posterior)) is None:
            raise ValueError("Resampling needs an accurate ROM, and this fit ended without one.")
        if job.may_run or job.confirmed is not None:
            yield from _over_modes(posterior, joint, findings.modes, job, check.paid)
        else:  # A ROM holds only near the runs that trained it.
            yield from importance_sample(density, q, job, adapts=False)
    elif findings.locals.can_resample and findings.are_globals_good(
        job.can_refine(posterior.marginal(joint).plan)
    ):
        points = q.unwhiten(standard_normal(job.room(q.dim), q.loc))
        yield Draws(points, "resampling the locals of each group", len(points))
    else:
        yield from _over_modes(posterior, joint, findings.modes, job)


def _over_modes(
    posterior: Posterior, joint: Joint, modes: Modes, job: Job, paid: PaidRuns | None = None
) -> Iterator[Draws]:
    def sample(q: Gaussian, cell: Cell, job: Job, near: Sequence[Gaussian] = ()) -> Iterator[Draws]:
        if paid is not None:
            return sample_on_rom(paid, posterior, q, cell, job)
        return sample_mode(posterior, joint, q, cell, job, near)

    own = modes.own or posterior.gaussian
    places = [own, *(mode.gaussian for mode in modes.others if mode.gaussian)]
    cells = {
        mode: Cell.around(mode, [other for other in places if other is not mode]) for mode in places
    }
    rivals = [(mode.gaussian, mode) for mode in modes.rivals if mode.gaussian]
    # Half of the budget is kept for the other modes.
    first_job, draws = replace(job, allowance=job.allowance.part(0.5)) if rivals else job, None
    for draws in sample(posterior.gaussian, cells[own], first_job, modes.neighbours):
        yield replace(draws, fault="Other modes have not been drawn from.") if rivals else draws
    if draws is None or not rivals:
        return
    marginal = posterior.marginal(joint)
    parts, fault = [_weighed(draws, posterior, cells[own].restrict(marginal))], ""
    for q, mode in rivals:
        # A light mode adds little to any moment, so it needs less precision.
        odds = math.exp(min(mode.log_mass - parts[0].log_evidence, 0))
        tolerance = job.tolerance / max(odds, 1 / 16) ** 0.25
        allowance, size = job.allowance.part(1 / len(rivals)), int(job.size * odds)
        part = replace(job, tolerance=tolerance, allowance=allowance, size=size)
        if found := final(sample(q, cells[q], part)):
            parts.append(_weighed(found, posterior, cells[q].restrict(marginal)))
        elif odds > job.tolerance / 10:
            fault = f"No draws could be made from the mode at other values of {mode.site!r}."
    mixture = _mixture(parts, posterior, job)
    yield replace(mixture, fault=mixture.fault or fault)


def _weighed(draws: Draws, posterior: Posterior, density: Density) -> Draws:
    if not math.isnan(draws.log_evidence):
        return draws
    return with_evidence(draws, density, draws.points[:, posterior.globals])


def _mixture(parts: Sequence[Draws], posterior: Posterior, job: Job) -> Draws:
    """Each mode gives its share of the draws, by its evidence."""
    figures = [
        (part.log_evidence, part.log_evidence_se, part.ess, len(part.points)) for part in parts
    ]
    log_masses, errors, sizes, held = torch.tensor(figures, dtype=torch.float64).T
    shares = log_masses.softmax(0)
    total = min(int((held / shares).min()), job.room(len(posterior.centre)))
    points = [
        posterior.with_locals(part.points[torch.randperm(len(part.points))[:count]])
        for part, count in zip(parts, (shares * total).round().long().tolist())
        if count
    ]
    faults = [part.fault for part, share in zip(parts, shares) if share > job.tolerance / 10]
    if STANDARD_ERRORS * (shares * (1 - shares) * errors).norm() > job.tolerance:
        faults.append("The shares of the modes are uncertain, as each one is far from Gaussian.")
    method = " and ".join(dict.fromkeys(part.method for part in parts))
    if len(points) > 1:
        shown = ", ".join(f"{share:.1%}" for share in shares.topk(len(points)).values)
        method += f" in {len(points)} modes, which hold {shown} of the mass"
    return Draws(
        torch.cat(points),
        method,
        min(float(1 / (shares**2 / sizes).sum()), total),
        next(filter(None, faults), ""),
        float(log_masses.logsumexp(0)),
        float((shares * errors).norm()),
    )
