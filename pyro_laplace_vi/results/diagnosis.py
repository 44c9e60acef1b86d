"""Whether to trust a fit."""

import math
from dataclasses import dataclass
from html import escape

import torch
from torch import Tensor

from ..gaussian.families import Gaussian
from ..guides.base import BaseGuide
from ..guides.gaussian import AutoMeanField
from ..guides.nested import AutoNestedLaplace
from .importance import Weighted, are_reliable, effective_size, pareto_smoothed
from .modes import OtherMode

# The most that reweighting may move a mean, in sds, or a log sd, beyond its own noise.
MAX_SHIFT = 0.2
# Another mode counts if it may hold more than 5% as much mass.
MIN_LOG_MASS_RATIO = -3.0
# The most variance in the log ratio that each group of locals may add.
MAX_GROUP_VARIANCE = 0.3
MIN_DRAWS = 100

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
            f"of {self.num_draws:,}; ELBO {self.elbo:.2f} +/- {self.elbo_se:.2f}; log evidence "
            f"{self.log_evidence:.2f} +/- {self.log_evidence_se:.2f}."
        )

    def _repr_html_(self) -> str:
        return "".join(f"<p>{escape(line)}</p>" for line in str(self).splitlines())


def judge(
    guide: BaseGuide,
    draws: Weighted,
    *,
    converged: bool,
    message: str,
    other_mode: OtherMode | None = None,
    local_variance: float = 0.0,
) -> Diagnosis:
    """`local_variance` is the variance that a nested guide's locals add to the log ratio."""
    count, ratios = len(draws.z), draws.log_ratios[draws.log_ratios.isfinite()]
    weights, k = pareto_smoothed(draws.log_ratios)
    ess = effective_size(weights)
    # To second order, locals lower the ELBO by half the variance that they add.
    log_evidence = float(ratios.logsumexp(0)) - math.log(count) + local_variance / 2
    noise = math.sqrt(max(1 / max(ess, 1) - 1 / count, 0))
    shift, coordinate = _largest_shift(guide.gaussian(), draws.z, weights)
    groups = len(guide.blocks.index) if isinstance(guide, AutoNestedLaplace) else 0
    site = guide.core.layout.site_of

    adequate: bool | None = False
    if other_mode is not None and other_mode.log_mass > log_evidence + MIN_LOG_MASS_RATIO:
        ratio = math.exp(min(other_mode.log_mass - log_evidence, 99))
        finding = (
            "The guide covers one mode, and another, at other values of "
            f"{site(other_mode.coordinate)!r}, holds about {ratio:.2g} times as much mass. If that "
            "is only a change of labels or signs, rule it out by a constraint. Otherwise fit each "
            "mode from its own init_loc_fn."
        )
    elif count < MIN_DRAWS and ess < 0.8 * count:
        adequate = None
        finding = (
            "There are too few runs to judge the guide. Spend more with diagnose(num_runs=200)."
        )
    elif not are_reliable(weights, k) or shift > MAX_SHIFT + 3 * noise:
        finding = (
            f"The guide is a poor match to the posterior, most of all at {site(coordinate)!r}. "
        )
        finding += _next_step(guide, are_reliable(weights, k))
    elif local_variance > MAX_GROUP_VARIANCE * max(groups, 1):
        finding = (
            f"The locals are far from Gaussian given the globals. Reparameterise them, or {_NUTS}."
        )
    else:
        adequate, finding = True, "The guide is a good match to the posterior."
    return Diagnosis(
        converged,
        adequate,
        k,
        ess,
        count,
        float(ratios.mean()),
        float(ratios.std()) / math.sqrt(max(len(ratios), 1)) if len(ratios) > 1 else math.nan,
        log_evidence,
        math.hypot(noise, local_variance / 2),
        f"{message} {finding}",
    )


def _largest_shift(q: Gaussian, z: Tensor, weights: Tensor) -> tuple[float, int]:
    """How far the weights move any marginal's mean or log sd, and in which coordinate."""
    scaled = (q.colour(z) - q.loc) / q.sd
    mean = weights @ scaled
    log_sd = ((weights @ (scaled - mean).square()).sqrt() / scaled.std(0, correction=0)).log()
    shifts = torch.maximum((mean - scaled.mean(0)).abs(), log_sd.abs()).nan_to_num(torch.inf)
    return float(shifts.max()), int(shifts.argmax())


def _next_step(guide: BaseGuide, can_resample: bool) -> str:
    if isinstance(guide, AutoMeanField):
        return "It ignores correlations, which makes it too narrow: leave guide= out of fit."
    if can_resample:
        return "Use sample(resample=True) and summary(resample=True), which can correct it."
    if guide.layout.calls:
        return "Reparameterise that site so that it is nearer to Gaussian."
    nest = (
        ""
        if isinstance(guide, AutoNestedLaplace)
        else "If it is a scale of groups, use AutoNestedLaplace. "
    )
    return f"{nest}Reparameterise it, or {_NUTS}."
