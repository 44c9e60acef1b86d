"""Whether to trust a fit."""

import math
from dataclasses import dataclass
from html import escape
from typing import NamedTuple

from ..approx.draws import Draws
from ..approx.posterior import LocalFit
from ..gaussian.families import DiagonalGaussian, Gaussian
from ..infer.modes import RIVAL_NATS
from ..infer.status import EXPLANATIONS, Status
from ..model.joint import Joint
from ..tolerance import CORRECTION_SHARE
from .comparison import FEW_DRAWS, Comparison
from .importance import are_reliable, effective_size, pareto_smoothed
from .other_modes import Modes

# The most variance in the log ratio that each group of locals may add.
MAX_GROUP_VARIANCE = 0.3
# The most that any local's mean, in sds, or log sd may be off given the globals, in tolerances.
MAX_LOCAL_SHIFT = 1.5
# The globals' bias is a rough figure, so it may reach this many tolerances.
MAX_GAP = 2.0

_GOOD = "The guide is a good match to the posterior."
_COPIES = " Modes that differ from it only by labels, signs or whole turns are left out."
_PRIOR = " But the model observes nothing, so this is its prior: give it data, with obs=."
_POINT_ESTIMATES = "The params are point estimates: for their uncertainty, make them sample sites."
_EXACT = "The posterior of the discrete latents is exact."
_CORRECT = "Pass resample=True to sample and summary, which corrects it."
_REMEDY = (
    "Reparameterise that site, give it a tighter prior, or accept a larger error with tolerance=."
)


@dataclass(frozen=True)
class Diagnosis:
    """Two separate verdicts, and the figures behind them."""

    converged: bool
    """Whether the optimiser reached the best guide in its family."""
    adequate: bool | None
    """Whether the answer is close to the posterior. None if there are too few runs to tell."""
    pareto_k: float
    """The tail index of the guide's own importance weights. Over 0.7, they are unreliable."""
    ess: float
    """The effective size of `num_draws` draws: the correction's, or else the guide's, weighted."""
    num_draws: int
    """How many draws the check weighed, or the correction made."""
    elbo: float
    """The guide's lower bound on the log evidence."""
    elbo_se: float
    """Its standard error."""
    log_evidence: float
    """The log marginal likelihood, at the fitted params, and of one labelling of a mixture."""
    log_evidence_se: float
    """Its standard error."""
    verdict: str
    """Both verdicts in words, which is what a diagnosis prints."""

    def __str__(self) -> str:
        return self.verdict

    def figures(self) -> str:
        """The numbers behind the verdict, in one line."""
        if not self.num_draws and math.isfinite(self.elbo):
            return f"Log likelihood {self.elbo:.2f}."
        return (
            f"Pareto k {self.pareto_k:.2f}; effective sample size {self.ess:,.0f} "
            f"of {self.num_draws:,}; ELBO {self.elbo:.2f} +/- {self.elbo_se:.2g}; log evidence "
            f"{self.log_evidence:.2f} +/- {self.log_evidence_se:.2g}."
        )

    def _repr_html_(self) -> str:
        return f"<details><summary>{escape(self.verdict)}</summary>{self.figures()}</details>"


class Findings(NamedTuple):
    """What a check has seen. Both the next stage of `fit` and the verdict follow from it."""

    comparison: Comparison
    modes: Modes
    locals: LocalFit
    is_misfit: bool
    tail_shift: float = 0.0
    """The most that a far tail adds to a log sd."""

    @property
    def log_evidence(self) -> float:
        return self.comparison.log_evidence + self.locals.gap

    @property
    def heavier_mode(self) -> Gaussian | None:
        """A mode that holds so much more mass that the fit should begin again from it."""
        heavier = (mode for mode in self.modes.others if mode.log_mass > self.log_evidence + 1)
        return next((mode.gaussian for mode in heavier), None)

    def calls_for_correction(self, is_strict: bool) -> bool:
        """If strict, an error that is only near the tolerance is enough to call for one."""
        is_skewed = self.locals.shift > CORRECTION_SHARE * self.comparison.tolerance
        return (
            is_skewed
            or not self.are_globals_good(is_strict)
            or bool(_fault_of_locals(self, are_resampled=False))
        )

    def are_globals_good(self, is_strict: bool) -> bool:
        comparison, (adequate, _) = self.comparison, _verdict_on_globals(self)
        if self.modes.rivals or self.modes.neighbours or adequate is False:
            return False
        shift = 0.0 if comparison.is_plain else comparison.largest_shift[0]
        error = max(shift, self.tail_shift, self.locals.bias)
        # A check on a ROM cannot see the ROM's own error, so it leaves room for as much again.
        error *= 2 if comparison.joint.layout.calls else 1
        return not is_strict or (bool(adequate) and error < CORRECTION_SHARE * comparison.tolerance)


def judge(
    findings: Findings, converged: bool, message: str, draws: Draws | None = None
) -> Diagnosis:
    """The verdict is on the draws of a correction, if there are any, and else on the guide."""
    own, count = findings.comparison.own, findings.comparison.count
    ratios = own.log_ratios[own.log_ratios.isfinite()]
    weights, k = pareto_smoothed(own.log_ratios)
    ess = effective_size(weights)
    noise = math.sqrt(max(1 / max(ess, 1) - 1 / max(count, 1), 0))
    evidence = findings.log_evidence, math.hypot(noise, findings.locals.gap)
    adequate, finding = (
        _verdict_on_guide(findings) if draws is None else _verdict_on_draws(findings, draws)
    )
    if draws is not None:
        ess, count = draws.ess, len(draws.points)
        evidence = (
            evidence
            if math.isnan(draws.log_evidence)
            else (draws.log_evidence, draws.log_evidence_se)
        )
    finding += _COPIES * any(mode.is_copy for mode in findings.modes.others)
    layout = findings.comparison.joint.layout
    finding += _PRIOR * (not layout.num_observed and not layout.has_own_densities)
    elbo_se = float(ratios.std()) / math.sqrt(len(ratios)) if len(ratios) > 1 else math.nan
    figures = k, ess, count, float(ratios.mean()), elbo_se, *evidence
    return Diagnosis(converged, adequate, *figures, _joined(message, finding, adequate))


def judge_without_latents(joint: Joint, converged: bool, message: str) -> Diagnosis:
    """With no continuous latents, nothing has been approximated, and the evidence is exact."""
    evidence = float(joint.log_joint(joint.example[None]))
    finding = _POINT_ESTIMATES if joint.params else _EXACT
    figures = math.nan, math.nan, 0, evidence, 0.0, evidence, 0.0
    return Diagnosis(converged, True, *figures, _joined(message, finding, True))


def _joined(message: str, finding: str, adequate: bool | None) -> str:
    """Good news takes one sentence."""
    is_plain = adequate and message == EXPLANATIONS[Status.CONVERGED]
    return f"{message[:-1]}, and t{finding[1:]}" if is_plain else f"{message} {finding}"


def _verdict_on_draws(findings: Findings, draws: Draws) -> tuple[bool, str]:
    """Draws of the globals alone leave some faults of the locals as they were."""
    are_whole = draws.points.shape[1] == findings.comparison.joint.layout.dim
    fault = _beyond_correction(findings) or (draws.fault and f"{draws.fault} {_REMEDY}")
    fault = fault or ("" if are_whole else _fault_of_locals(findings, are_resampled=True))
    if fault:
        return False, f"The guide was corrected by {draws.method}, but not fully. {fault}"
    return True, f"The guide was corrected by {draws.method}, to a good match to the posterior."


def _verdict_on_guide(findings: Findings) -> tuple[bool | None, str]:
    adequate, finding = _verdict_on_globals(findings)
    fault = _fault_of_locals(findings, are_resampled=False) if adequate else ""
    return (False, fault) if fault else (adequate, finding)


def _verdict_on_globals(findings: Findings) -> tuple[bool | None, str]:
    comparison, layout = findings.comparison, findings.comparison.joint.layout
    weights, k = pareto_smoothed(comparison.own.log_ratios)
    rival = next(iter(findings.modes.rivals), None)
    if rival and rival.gaussian and rival.log_mass > findings.log_evidence - RIVAL_NATS:
        return (
            False,
            f"{_other_mode(rival.site, rival.log_mass - findings.log_evidence)} {_CORRECT}",
        )
    if fault := _beyond_correction(findings):
        return False, fault
    if comparison.is_plain:
        return True, _GOOD
    if comparison.count < FEW_DRAWS and effective_size(weights) < 0.8 * comparison.count:
        more = "diagnose(num_runs=200)" if layout.calls else "diagnose()"
        return None, f"There were too few draws to judge the guide. Take more with {more}."
    can_resample = are_reliable(comparison.wide_weights, comparison.wide_k)
    if not (can_resample or are_reliable(weights, k)) or comparison.is_far:
        _, site = comparison.largest_shift
        finding = f"The guide is a poor match to the posterior, most of all at {site!r}. "
        if isinstance(comparison.posterior.gaussian, DiagonalGaussian):
            finding += "It ignores correlations, which AutoFullCovariance would not. "
        is_lost = layout.calls and not can_resample
        return False, finding + (
            "Reparameterise that site so that it is nearer to Gaussian." if is_lost else _CORRECT
        )
    return True, _GOOD


def _beyond_correction(findings: Findings) -> str:
    """Modes whose place is not known, and data that the model does not explain."""
    gaps = {
        mode.site: mode.log_mass - findings.log_evidence
        for mode in findings.modes.rivals
        if not mode.gaussian
    }
    gaps |= {findings.locals.other_mode: 0.0} if findings.locals.other_mode else {}
    for site, gap in gaps.items():
        if gap > -RIVAL_NATS:
            return (
                f"{_other_mode(site, gap)} If that is only a change of labels or signs, rule it "
                "out by a constraint. Otherwise there may be more: try other seeds, or fit each "
                "mode from its own init_loc_fn."
            )
    if not findings.is_misfit:
        return ""
    return (
        "The data are far from what the model predicts here. Either the search has missed a "
        "better mode, or the model does not suit the data: try another seed or init_loc_fn, "
        "and check the solver and the noise level."
    )


def _other_mode(site: str, log_ratio: float) -> str:
    return (
        f"The guide covers one mode, and another, at other values of {site!r}, holds about "
        f"{math.exp(min(log_ratio, 99)):.2g} times as much mass."
    )


def _fault_of_locals(findings: Findings, *, are_resampled: bool) -> str:
    locals_, tolerance = findings.locals, findings.comparison.tolerance
    if locals_.bias > MAX_GAP * tolerance:
        return (
            "The groups are too far from Gaussian for their variance components to be trusted. "
            "Use plain fit, with each row a term of its own and not part of a factor."
        )
    if are_resampled and locals_.can_resample:
        return ""
    if locals_.shift > MAX_LOCAL_SHIFT * tolerance:
        return f"The guide misses the skew or tails of some of {locals_.site!r}. {_CORRECT}"
    if locals_.variance > MAX_GROUP_VARIANCE * locals_.num_groups:
        remedy = "Reparameterise them." if are_resampled else _CORRECT
        return f"The locals are far from Gaussian given the globals. {remedy}"
    return ""
