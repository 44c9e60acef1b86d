"""PyVBMC at its defaults, on the log joint of the same Pyro model in unconstrained space."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyro
import torch
from pyvbmc import VBMC

from benchmarks.problems.simulator_cases import Answer, Case
from benchmarks.scores import NUM_DRAWS

# PyVBMC refuses a log density that is not finite, as it is where the solver fails.
LOWEST_LOG_DENSITY = -1e8


def solve(case: Case, solver: Callable[..., np.ndarray], seed: int, **options: Any) -> Answer:
    model = case.model(lambda *inputs: torch.as_tensor(solver(*(x.numpy() for x in inputs))))

    def log_joint(x: np.ndarray) -> float:
        sites, log_jacobian = case.constrain(x.ravel())
        given = pyro.condition(model, {name: torch.tensor(v) for name, v in sites.items()})
        with pyro.validation_enabled(False):
            value = float(pyro.poutine.trace(given).get_trace().log_prob_sum() + log_jacobian)
        return value if np.isfinite(value) else LOWEST_LOG_DENSITY

    centre, sd = (part[None] for part in case.prior)
    # No hard bounds, and the prior's central 68% as the plausible box.
    bounds = centre - np.inf, centre + np.inf, centre - sd, centre + sd
    vbmc = VBMC(log_joint, centre, *bounds, options={"display": "off"} | options, seed=seed)
    posterior, _ = vbmc.optimize()
    mean, covariance = posterior.moments(cov_flag=True)
    return Answer(mean.ravel(), covariance, posterior.sample(NUM_DRAWS)[0])
