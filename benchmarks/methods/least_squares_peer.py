"""What a practitioner would write: least squares by finite differences, then Gauss-Newton."""

from collections.abc import Callable
from functools import cache

import numpy as np
from scipy.linalg import block_diag
from scipy.optimize import least_squares
from scipy.special import kl_div

from benchmarks.problems.posteriordb import load_data
from benchmarks.problems.simulator_cases import Answer, Case, InverseCase, LynxHareCase

Solver = Callable[..., np.ndarray]

MAX_REWEIGHTINGS = 10
# The ODE solver's own error would swamp SciPy's default step.
ODE_DIFFERENCE_STEP = 1e-5


def solve(case: Case, solver: Solver, seed: int) -> Answer:
    """The method draws nothing, so the seed is unused."""
    return _inverse(case, solver) if isinstance(case, InverseCase) else _lynx_hare(case, solver)


def _inverse(case: InverseCase, solver: Solver) -> Answer:
    problem, y = case.problem, case.problem.y

    def residuals(theta: np.ndarray) -> np.ndarray:
        mean = solver(theta)
        if problem.noise:
            misfit = (mean - y) / problem.noise
        else:  # Deviance residuals, whose squares sum to the Poisson log likelihood times -2.
            misfit = np.sign(mean - y) * np.sqrt(2 * kl_div(y, mean).clip(min=0))
        return np.concatenate([misfit, theta / problem.prior_sd])

    found = least_squares(residuals, case.prior[0])
    return Answer(found.x, np.linalg.inv(found.jac.T @ found.jac))


def _lynx_hare(case: LynxHareCase, solver: Solver) -> Answer:
    """Alternates between the six inputs and the two sigmas, which cost no runs."""
    data = load_data(case.root, "hudson_lynx_hare")
    log_y = np.log(np.vstack([data["y_init"], data["y"]]))
    (centre, log_sigma), (sd, _) = (np.split(part, [6]) for part in case.prior)
    freedom = len(log_y) - len(centre) / 2  # of each species' residuals

    @cache  # A new round starts at inputs that the last one has paid for.
    def misfit(*x: float) -> np.ndarray:
        return np.log(solver(np.exp(x[:4]), np.exp(x[4:]))) - log_y

    def residuals(x: np.ndarray, sigma: np.ndarray) -> np.ndarray:
        shift = x - centre
        shift[:4] = np.expm1(shift[:4])  # The rates' priors are normal, not log-normal.
        return np.concatenate([(misfit(*x) / sigma).ravel(), shift / sd])

    x = centre
    for _ in range(MAX_REWEIGHTINGS):
        found = least_squares(residuals, x, diff_step=ODE_DIFFERENCE_STEP, args=[np.exp(log_sigma)])
        x, previous = found.x, log_sigma
        log_sigma = np.log(np.square(misfit(*x)).sum(0) / freedom) / 2
        if np.abs(log_sigma - previous).max() < 0.01:
            break
    covariance = block_diag(np.linalg.inv(found.jac.T @ found.jac), np.eye(2) / (2 * freedom))
    return Answer(np.concatenate([x, log_sigma]), covariance)
