"""Maximising over a model's params, where it has no continuous latents to integrate over."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..approx.posterior import Posterior
from ..model.density import Density, Params, assign
from .descent import Report
from .params import by_param, param_scales
from .status import Status
from .stopping import SETTLED

# The params' scales change as they move, so they are measured again after this many iterations.
ITERATIONS = 50


def maximise(start: Posterior, density: Density, tolerance: float) -> Iterator[Report]:
    """Each step is a run of L-BFGS. The last gains next to nothing, even from a nudged start.

    The nudge leaves a saddle, such as a mixture whose components all start alike.
    """
    from scipy.optimize import minimize  # Importing it takes longer than most fits.

    nowhere = start.centre[None]
    value, gradient = density.values_and_param_gradient(nowhere)
    if not (value.sum() + gradient.sum()).isfinite():
        density.explain(start.centre, "at the initial values of its params")
    log_joint, slopes, idle_runs = float(value), gradient, 0
    if not density.params:
        yield Report(start, log_joint, 0.0, 0.0, 0.0, 1, Status.CONVERGED)
    while density.params:
        origin, scale = density.param_values(), param_scales(density, nowhere)
        found = minimize(
            partial(_loss, density, origin, scale, log_joint),
            torch.randn_like(scale).cpu().numpy() * idle_runs,
            method="L-BFGS-B",
            jac=True,
            options={"maxiter": ITERATIONS, "maxcor": ITERATIONS, "ftol": 1e-12},
        )
        is_idle = -found.fun < (SETTLED * tolerance) ** 2 / 2
        if not (is_idle and idle_runs):
            assign(density.params, _moved(origin, scale, found.x))
            log_joint, slopes = log_joint - found.fun, torch.as_tensor(found.jac).abs()
        idle_runs = idle_runs + 1 if is_idle else 0
        remaining, status = float(slopes.max()), None
        if idle_runs == 2:
            status = Status.CONVERGED if remaining < tolerance else Status.STALLED
        yield Report(start, float(log_joint), 0.0, 1.0, remaining, 1, status, int(slopes.argmax()))


def _moved(origin: Params, scale: Tensor, step: np.ndarray) -> Params:
    changes = by_param(scale * scale.new_tensor(step), origin)
    return {name: value + changes[name] for name, value in origin.items()}


def _loss(
    density: Density, origin: Params, scale: Tensor, baseline: float, step: np.ndarray
) -> tuple[float, np.ndarray]:
    with density.at_params(_moved(origin, scale, step)):
        value, gradient = density.values_and_param_gradient(scale.new_zeros(1, 0))
    if not (value.sum() + gradient.sum()).isfinite():
        # The line search cannot back away from infinity, so it is shown a rise from the origin.
        return float(step @ step), 2 * step
    return baseline - float(value), -(gradient * scale).cpu().numpy()
