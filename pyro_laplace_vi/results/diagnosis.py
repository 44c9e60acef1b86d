"""Whether to trust a fit."""

import math
from dataclasses import dataclass
from html import escape

import torch
from torch import Tensor

from ..guides.base import BaseGuide
from ..guides.gaussian import AutoMeanField
from ..guides.nested import AutoNestedLaplace
from ..target.supports import bijection
from .importance import MAX_PARETO_K, Weighted, are_reliable, effective_size, pareto_smoothed
from .modes import OtherMode

# The most that reweighting may move a mean, in sds, or a log sd, beyond its own noise.
MAX_SHIFT = 0.12
# Another mode counts if it may hold more than 5% as much mass.
MIN_LOG_MASS_RATIO = -3.0
# The most variance in the log ratio that each group of locals may add.
MAX_GROUP_VARIANCE = 0.3
# A gap of this times the root of the number of groups biases the globals by about as many sds.
MAX_GAP = 0.2
MIN_DRAWS = 100

_RESAMPLE = "Use sample(resample=True) and summary(resample=True), which can correct it."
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


def judge(
    guide: BaseGuide,
    draws: Weighted,
    wide: Weighted,
    converged: bool,
    message: str,
    other_mode: OtherMode | None,
    local_variance: float,
) -> Diagnosis:
    """`local_variance` is the variance that a nested guide's locals add to the log ratio."""
    count, ratios = len(draws.z), draws.log_ratios[draws.log_ratios.isfinite()]
    weights, k = pareto_smoothed(draws.log_ratios)
    ess = effective_size(weights)
    # To second order, the locals' ELBO is short of their marginal by half the variance they add.
    nested = isinstance(guide, AutoNestedLaplace)
    gap = 0.0 if nested and guide.integrates_exactly else local_variance / 2
    log_evidence = float(ratios.logsumexp(0)) - math.log(count) + gap
    noise = math.sqrt(max(1 / max(ess, 1) - 1 / count, 0))
    wide_weights, wide_k = pareto_smoothed(wide.log_ratios)
    shift, site = _largest_shift(guide, draws.z, wide.z, wide_weights)
    can_resample = are_reliable(wide_weights, wide_k)
    groups = max(len(guide.blocks.index), 1) if nested else 1

    adequate: bool | None = False
    log_mass = other_mode and (log_evidence if other_mode.log_mass is None else other_mode.log_mass)
    if other_mode and log_mass is not None and log_mass > log_evidence + MIN_LOG_MASS_RATIO:
        finding = (
            f"The guide covers one mode, and another, at other values of {other_mode.site!r}, "
            f"holds about {math.exp(min(log_mass - log_evidence, 99)):.2g} times as much mass. If "
            "that is only a change of labels or signs, rule it out by a constraint. Otherwise fit "
            "each mode from its own init_loc_fn."
        )
    elif count < MIN_DRAWS and ess < 0.8 * count:
        adequate = None
        more = "diagnose(num_runs=200)" if guide.layout.calls else "diagnose()"
        finding = f"There were too few draws to judge the guide. Take more with {more}."
    elif not (can_resample or are_reliable(weights, k)) or shift > _allowed_shift(count):
        finding = f"The guide is a poor match to the posterior, most of all at {site!r}. "
        finding += _next_step(guide, can_resample)
    elif gap > MAX_GAP * math.sqrt(groups):
        finding = (
            "The groups are too far from Gaussian for their variance components to be trusted. "
            f"Use plain fit, with each row a term of its own and not part of a factor, or {_NUTS}."
        )
    elif local_variance > MAX_GROUP_VARIANCE * groups:
        finding = "The locals are far from Gaussian given the globals. "
        finding += (
            _RESAMPLE if nested and guide.attribution() else f"Reparameterise them, or {_NUTS}."
        )
    else:
        adequate, finding = True, "The guide is a good match to the posterior."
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


def is_doubtful(guide: BaseGuide, draws: Weighted, wide: Weighted) -> bool:
    """Whether these draws pass the guide only because they are so few."""
    shift, _ = _largest_shift(guide, draws.z, wide.z, pareto_smoothed(wide.log_ratios)[0])
    return MAX_SHIFT < shift <= _allowed_shift(len(draws.z))


def _allowed_shift(count: int) -> float:
    return MAX_SHIFT + 3 / count**0.5


def _largest_shift(guide: BaseGuide, z: Tensor, wide: Tensor, weights: Tensor) -> tuple[float, str]:
    """How far the weights move any mean or log sd that the user sees, and at which site."""
    layout, shifts = guide.core.layout, {}
    for name, unconstrained in (
        layout.split(guide.gaussian().colour(torch.cat([z, wide]))).items() if len(z) > 1 else ()
    ):
        site = layout.sites[name]
        values = unconstrained if site.moves else bijection(site.support)(unconstrained)
        values = values.reshape(len(values), -1)
        values = values[:, (values != values[0]).any(0)]
        own, values = values[: len(z)], values[len(z) :]
        values = (values - own.mean(0)) / own.std(0, correction=0)
        mean = weights @ values
        log_sd = (weights @ (values - mean).square()).log() / 2
        sizes = torch.cat([mean, log_sd, mean.new_zeros(1)]).abs()
        shifts[name] = float(sizes.nan_to_num(torch.inf).max())
    return max(((shift, name) for name, shift in shifts.items()), default=(0.0, ""))


def _next_step(guide: BaseGuide, can_resample: bool) -> str:
    if isinstance(guide, AutoMeanField):
        return "It ignores correlations, which makes it too narrow: leave guide= out of fit."
    if can_resample:
        return _RESAMPLE
    if guide.layout.calls:
        return "Reparameterise that site so that it is nearer to Gaussian."
    return f"Reparameterise it, or {_NUTS}."
