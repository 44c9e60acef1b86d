"""The stage of `fit` that goes on from the guide until the answer is within the tolerance."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from ..approx.draws import Draws
from ..approx.posterior import Posterior
from ..check.check import Check
from ..check.other_modes import Modes
from ..gaussian.families import Gaussian
from ..model.density import Density
from ..tolerance import STANDARD_ERRORS
from .bridge import log_evidence
from .cells import Cell
from .importance import importance_sample
from .job import Job
from .one_mode import sample_mode


def corrections(posterior: Posterior, check: Check, modes: Modes, job: Job) -> Iterator[Draws]:
    """Ever better draws, of which the last are the answer. There may be none."""
    q, joint = posterior.gaussian, check.joint
    if joint.layout.calls:
        if (density := check.free_density(posterior)) is None:
            raise ValueError("Resampling needs an accurate ROM, and this fit ended without one.")
        # A ROM holds only near the runs that trained it.
        yield from importance_sample(density, q, job, adapts=False)
        return
    own = modes.own or q
    places = [own, *(mode.gaussian for mode in modes.others if mode.gaussian)]

    def cell_of(mode: Gaussian) -> Cell:
        return Cell.around(mode, [place for place in places if place is not mode])

    rivals = [mode for mode in modes.rivals if mode.gaussian]
    # Half of the budget is kept for the other modes.
    first_job = replace(job, allowance=job.allowance.part(0.5)) if rivals else job
    draws = None
    for draws in sample_mode(posterior, joint, q, cell_of(own), first_job, modes.neighbours):
        yield replace(draws, fault="Other modes have not been drawn from.") if rivals else draws
    if draws is None or not rivals:
        return
    marginal = posterior.marginal(joint)
    parts = [_weighed(draws, posterior, cell_of(own).restrict(marginal))]
    for mode in rivals:
        assert mode.gaussian is not None
        # A light mode adds little to any moment, so it needs less precision.
        share = math.exp(min(mode.log_mass - parts[0].log_evidence, 0))
        tolerance = job.tolerance * min(max(share, 0.01) ** -0.25, 2)
        part, cell = (
            Job(tolerance, job.allowance.part(1 / len(rivals)), int(job.size * share)),
            cell_of(mode.gaussian),
        )
        *_, found = None, *sample_mode(posterior, joint, mode.gaussian, cell, part)
        if found is None:
            fault = f"No draws could be made from the mode at other values of {mode.site!r}."
            parts[0] = replace(
                parts[0], fault=parts[0].fault or fault * (share > job.tolerance / 10)
            )
        else:
            parts.append(_weighed(found, posterior, cell.restrict(marginal)))
    yield _mixture(parts, posterior, job)


def _weighed(draws: Draws, posterior: Posterior, density: Density) -> Draws:
    if not math.isnan(draws.log_evidence):
        return draws
    estimate, error = log_evidence(density, draws.points[:, posterior.globals], draws.ess)
    return replace(draws, log_evidence=estimate, log_evidence_se=error)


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
    shown = ", ".join(
        f"{share:.1%}" for share in shares.sort(descending=True).values[: len(points)]
    )
    methods = " and ".join(dict.fromkeys(part.method for part in parts))
    return Draws(
        torch.cat(points),
        f"{methods} in {len(points)} modes, which hold {shown} of the mass"
        if points[1:]
        else methods,
        min(float(1 / (shares**2 / sizes).sum()), total),
        next(filter(None, faults), ""),
        float(log_masses.logsumexp(0)),
        float((shares * errors).norm()),
    )
