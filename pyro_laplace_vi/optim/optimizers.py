"""The named pairings of a direction and a control.

All take `max_covariance_log_step`, the most that a step may change the log of the variance in any
direction, and `max_mean_step`, the most that a first step may move the mean, in sds.
"""

from .base import NaturalOptimizer
from .controls import LineSearch, Rate
from .directions import Adam, QuasiNewton, Steepest


class NaturalGradient(NaturalOptimizer):
    """Natural-gradient ascent.

    :param lr: A fixed learning rate. By default it starts at 1 and follows the gradient's noise.
    """

    def __init__(
        self,
        lr: float | None = None,
        *,
        max_covariance_log_step: float = 1.0,
        max_mean_step: float = 10.0,
    ) -> None:
        rate = _rate(lr, 1.0, max_covariance_log_step, max_mean_step)
        super().__init__(Steepest(), rate)


class NaturalAdam(NaturalOptimizer):
    """Adam on the packed natural gradient, mapped back by the exponential retraction.

    :param lr: A fixed learning rate. By default it starts at 1 and follows the gradient's noise.
    :param whitened: Keep the moments in the guide's whitened coordinates, which have no units. If
        false, keep them in (mean, svec(covariance)).
    """

    def __init__(
        self,
        lr: float | None = None,
        *,
        betas: tuple[float, float] = (0.5, 0.9),
        eps: float = 1e-8,
        whitened: bool = True,
        max_covariance_log_step: float = 1.0,
        max_mean_step: float = 10.0,
    ) -> None:
        rate = _rate(lr, 1.0, max_covariance_log_step, max_mean_step)
        super().__init__(Adam(betas, eps, whitened), rate)


class NaturalQuasiNewton(NaturalOptimizer):
    """Preconditioned L-BFGS with a line search, for `PathwiseELBO(resample=False)`.

    :param memory: How many past steps inform the curvature.
    """

    needs_objective = True

    def __init__(
        self, *, memory: int = 12, max_covariance_log_step: float = 3.0, max_mean_step: float = 10.0
    ) -> None:
        search = LineSearch(
            max_covariance_log_step, max_mean_step, max_trials=10, shrink=0.3, unchecked_size=0.05
        )
        super().__init__(QuasiNewton(memory), search)


def _rate(lr: float | None, start: float, max_log_step: float, max_mean_step: float) -> Rate:
    return Rate(max_log_step, max_mean_step, lr=start if lr is None else lr, adaptive=lr is None)
