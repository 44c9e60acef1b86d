"""The named pairings of a direction and a control."""

from dataclasses import replace
from typing import Literal

from ..errors import require_choice, require_positive
from ..infer.controls import LineSearch, Rate
from ..infer.directions import Adam, Newton, QuasiNewton, Steepest
from ..infer.step import QUASI_NEWTON
from .optimizer_base import NaturalOptimizer

Hessian = Literal["full", "diagonal"]
Lag = Literal["lagged", "same_sample"]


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
        rate = _rate(lr, max_covariance_log_step, max_mean_step)
        super().__init__(Steepest(), rate)


class NaturalAdam(NaturalOptimizer):
    """Adam on the packed natural gradient, mapped back by the exponential retraction.

    :param lr: A fixed learning rate. By default it starts at 1 and follows the gradient's noise.
    :param betas: The decay rates of the first and second moments.
    :param eps: Is added to the root of the second moment.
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
        rate = _rate(lr, max_covariance_log_step, max_mean_step)
        super().__init__(Adam(betas, eps, whitened), rate)


class NaturalNewton(NaturalOptimizer):
    """Newton's method in whitened coordinates, with a stochastic non-monotone line search.

    :param hessian: Solve with the "full" whitened Hessian, or with its "diagonal".
    :param curvature: "lagged" averages the Hessian over accepted states. "same_sample" takes it
        from the batch that gave the gradient.
    :param averaging: The weight of the past in that average.
    :param regularization: A fixed floor under the whitened eigenvalues, which are 1 at the optimum.
        By default the floor is their measured noise.
    :param initial_step: The share of Newton's step that the first trial takes.
    :param max_step: The most that any trial takes.
    """

    needs_objective = True

    def __init__(
        self,
        *,
        hessian: Hessian = "full",
        curvature: Lag = "lagged",
        averaging: float = 0.25,
        regularization: float | None = None,
        initial_step: float = 1.0,
        max_step: float = 1.0,
        max_covariance_log_step: float = 1.0,
        max_mean_step: float = 10.0,
    ) -> None:
        require_choice(hessian=(hessian, Hessian), curvature=(curvature, Lag))
        require_positive(regularization=regularization)
        if not 0 <= averaging < 1:
            raise ValueError(f"averaging must lie in [0, 1), not {averaging}.")
        super().__init__(
            Newton(hessian == "full", averaging if curvature == "lagged" else 0.0, regularization),
            LineSearch(
                max_covariance_log_step, max_mean_step, initial_step=initial_step, max_step=max_step
            ),
        )


class NaturalQuasiNewton(NaturalOptimizer):
    """Preconditioned L-BFGS with a line search, for `PathwiseELBO(resample=False)`.

    :param memory: How many past steps inform the curvature.
    """

    needs_objective = True

    def __init__(
        self, *, memory: int = 12, max_covariance_log_step: float = 3.0, max_mean_step: float = 10.0
    ) -> None:
        search = replace(
            QUASI_NEWTON.control,
            max_covariance_log_step=max_covariance_log_step,
            max_mean_step=max_mean_step,
        )
        super().__init__(QuasiNewton(memory), search)


def _rate(lr: float | None, max_log_step: float, max_mean_step: float) -> Rate:
    return Rate(max_log_step, max_mean_step, lr=1.0 if lr is None else lr, adaptive=lr is None)
