"""How far the posterior's means and sds are from the guide's, by importance weights."""

import math
from functools import cached_property

from ..approx.posterior import Posterior
from ..gaussian.moments import moment_shifts
from ..model.joint import Joint
from ..tolerance import WARNING_SHARE
from .importance import Weighted, pareto_smoothed

FEW_DRAWS = 128


class Comparison:
    """`own` are draws from the guide, and `wide` reach its tails better if that costs no runs."""

    def __init__(
        self,
        posterior: Posterior,
        joint: Joint,
        own: Weighted,
        wide: Weighted,
        tolerance: float,
        *,
        is_plain: bool = False,
    ) -> None:
        self.is_plain = is_plain
        """Whether gradients have shown the Gaussian to be right, whatever the weights say."""
        self.tolerance, self.max_shift = tolerance, WARNING_SHARE * tolerance
        self.posterior, self.joint, self.own, self.wide = posterior, joint, own, wide
        self.count = len(own.z)
        self.wide_weights, self.wide_k = pareto_smoothed(wide.log_ratios)

    @property
    def log_evidence(self) -> float:
        ratios = self.own.log_ratios
        return float(ratios[ratios.isfinite()].logsumexp(0)) - math.log(max(self.count, 1))

    @property
    def is_far(self) -> bool:
        return self.largest_shift[0] > self.max_shift + 2 * self._noise

    @property
    def is_clear(self) -> bool:
        """Whether more draws are unlikely to change `is_far`."""
        if self.count < FEW_DRAWS:  # Weights can shift nothing by more than their own spread.
            return bool(self.own.log_ratios.std() < self.max_shift)
        return not -self._noise <= self.largest_shift[0] - self.max_shift <= 4 * self._noise

    @property
    def _noise(self) -> float:
        return max(self.count, 1) ** -0.5

    @cached_property
    def largest_shift(self) -> tuple[float, str]:
        """How far any mean or log sd that the user sees is off, and at which site.

        The guide's moments come from the same draws as the posterior's, so most noise cancels.
        """
        own, true = pareto_smoothed(self.wide.guide_log_ratios)[0], self.wide_weights
        sizes = [
            (
                float(
                    moment_shifts(values.reshape(self.count, -1), own[:, None], true[:, None]).max()
                ),
                name,
            )
            for name, values in self.posterior.global_values(self.joint, self.wide.z).items()
            if values.numel()
        ]
        return max(sizes, default=(0.0, ""))
