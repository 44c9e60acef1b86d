"""Whether to trust a fit."""

import math
from dataclasses import dataclass
from html import escape
from typing import NamedTuple

from ..approx.posterior import LocalFit
from ..gaussian.families import DiagonalGaussian, Gaussian
from ..infer.modes import RIVAL_NATS
from .comparison import FEW_DRAWS, Comparison
from .importance import MAX_PARETO_K, are_reliable, effective_size, pareto_smoothed
from .other_modes import OtherMode

# The most variance in the log ratio that each group of locals may add.
MAX_GROUP_VARIANCE = 0.3
# The most that any local's mean, in sds, or log sd may be off given the globals, in tolerances.
MAX_LOCAL_SHIFT = 1.5
# A gap, divided by the root of the number of groups, is about the globals' bias in sds. It is a
# rough figure, so it may reach this many tolerances.
MAX_GAP = 2.0

_GOOD = "The guide is a good match to the posterior."
_RESAMPLE = "Pass resample=True to sample and summary, which corrects all but the far tails."
_NUTS = "hand the fit to NUTS with NeuTraReparam(result.guide)"


@dataclass(frozen=True)
class Diagnosis:
    """Two separate verdicts, and the figures behind them."""

    converged: bool
    """Whether the optimiser reached the best guide in its family."""
    adequate: bool | None
    """Whether that guide is close to the posterior. None if there are too few runs to tell."""
    pareto_k: float
    ess: float
    """The effective size of `num_draws` draws, once they are weighted to the posterior."""
    num_draws: int
    elbo: float
    elbo_se: float
    log_evidence: float
    log_evidence_se: float
    verdict: str

    def __str__(self) -> str:
        return (
            f"{self.verdict}\nPareto k {self.pareto_k:.2f}; effective sample size {self.ess:,.0f} "
            f"of {self.num_draws:,}; ELBO {self.elbo:.2f} +/- {self.elbo_se:.2g}; log evidence "
            f"{self.log_evidence:.2f} +/- {self.log_evidence_se:.2g}."
        )

    def _repr_html_(self) -> str:
        return "".join(f"<p>{escape(line)}</p>" for line in str(self).splitlines())


class Findings(NamedTuple):
    """What a check has seen. Both the next stage of `fit` and the verdict follow from it."""

    comparison: Comparison
    other_mode: OtherMode | None
    locals: LocalFit
    is_misfit: bool

    @property
    def log_evidence(self) -> float:
        return self.comparison.log_evidence + self.locals.gap

    @property
    def heavier_mode(self) -> Gaussian | None:
        """A mode that holds so much more mass that the fit should begin again from it."""
        other = self.other_mode
        return other.gaussian if other and other.log_mass > self.log_evidence + 1 else None


def judge(findings: Findings, converged: bool, message: str) -> Diagnosis:
    comparison, other_mode, locals_, is_misfit = findings
    draws, count, log_evidence = comparison.own, comparison.count, findings.log_evidence
    ratios = draws.log_ratios[draws.log_ratios.isfinite()]
    weights, k = pareto_smoothed(draws.log_ratios)
    ess, gap, groups = effective_size(weights), locals_.gap, locals_.num_groups
    noise = math.sqrt(max(1 / max(ess, 1) - 1 / max(count, 1), 0))
    can_resample = are_reliable(comparison.wide_weights, comparison.wide_k)
    if locals_.other_mode is not None:
        other_mode = OtherMode(log_evidence, locals_.other_mode)

    adequate: bool | None = False
    if other_mode and (log_mass := other_mode.log_mass) > log_evidence - RIVAL_NATS:
        finding = (
            f"The guide covers one mode, and another, at other values of {other_mode.site!r}, "
            f"holds about {math.exp(min(log_mass - log_evidence, 99)):.2g} times as much mass. If "
            "that is only a change of labels or signs, rule it out by a constraint. Otherwise "
            "there may be more: try other seeds, or fit each mode from its own init_loc_fn."
        )
    elif is_misfit:
        finding = (
            "The data are far from what the model predicts here. Either the search has missed a "
            "better mode, or the model does not suit the data: try another seed or init_loc_fn, "
            "and check the solver and the noise level."
        )
    elif comparison.is_plain:
        adequate, finding = True, _GOOD
    elif count < FEW_DRAWS and ess < 0.8 * count:
        adequate = None
        more = "diagnose(num_runs=200)" if comparison.joint.layout.calls else "diagnose()"
        finding = f"There were too few draws to judge the guide. Take more with {more}."
    elif not (can_resample or are_reliable(weights, k)) or comparison.is_far:
        _, site = comparison.largest_shift
        finding = f"The guide is a poor match to the posterior, most of all at {site!r}. "
        finding += _next_step(comparison, can_resample)
    elif locals_.shift > MAX_LOCAL_SHIFT * comparison.tolerance:
        finding = f"The guide misses the skew or tails of some of {locals_.site!r}. {_RESAMPLE}"
    elif gap > MAX_GAP * comparison.tolerance * math.sqrt(groups):
        finding = (
            "The groups are too far from Gaussian for their variance components to be trusted. "
            f"Use plain fit, with each row a term of its own and not part of a factor, or {_NUTS}."
        )
    elif locals_.variance > MAX_GROUP_VARIANCE * groups:
        finding = "The locals are far from Gaussian given the globals. "
        finding += _RESAMPLE if locals_.can_resample else f"Reparameterise them, or {_NUTS}."
    else:
        adequate, finding = True, _GOOD
        if k > MAX_PARETO_K:
            finding += " Pareto k is high, but the weights hardly change any mean or sd."
    return Diagnosis(
        converged,
        adequate,
        k,
        ess,
        count,
        float(ratios.mean()),
        float(ratios.std()) / math.sqrt(max(len(ratios), 1)) if len(ratios) > 1 else math.nan,
        log_evidence,
        math.hypot(noise, gap),
        f"{message} {finding}",
    )


def _next_step(comparison: Comparison, can_resample: bool) -> str:
    step = f"Reparameterise it, start it elsewhere with init_loc_fn, or {_NUTS}."
    if can_resample:
        step = _RESAMPLE
    elif comparison.joint.layout.calls:
        step = "Reparameterise that site so that it is nearer to Gaussian."
    if isinstance(comparison.posterior.gaussian, DiagonalGaussian):
        return (
            "It ignores correlations, so if there are any it is too narrow: use "
            f"AutoFullCovariance. If there are none: {step}"
        )
    return step
