"""The worst change in the posterior over 3 seeds, when the same problem is put in other units."""

from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from benchmarks.output import Record
from benchmarks.problems import FLAT_SD
from benchmarks.problems.generated import logistic_problem
from benchmarks.problems.posteriordb import load_problem
from benchmarks.quality.fits import fresh_fit
from benchmarks.scores import NUM_DRAWS, Moments, moment_errors, site_moments

SEEDS = 3
PREDICTOR = 2  # The column that changes: in kidiq, the mother's IQ. Column 0 is the intercept.


class Units(NamedTuple):
    predictor_scale: float = 1.0
    predictor_shift: float = 0.0
    latent_scale: float = 1.0

    def matrix(self, dim: int) -> np.ndarray:
        """Takes the design to these units, and coefficients in these units back."""
        matrix = np.eye(dim)
        matrix[[0, PREDICTOR], PREDICTOR] = self.predictor_shift, self.predictor_scale
        return matrix / self.latent_scale


CHANGES = {
    "predictor times 1e6": Units(predictor_scale=1e6),
    "predictor plus 1e3": Units(predictor_shift=1e3),
    "latents times 1e-8": Units(latent_scale=1e-8),
    "latents times 1e8": Units(latent_scale=1e8),
}


def rows(root: Path) -> Iterator[Record]:
    x, y = logistic_problem(3, 500).args
    data = {
        "kidiq": load_problem(root, "kidiq").args,
        "logistic": (np.column_stack([np.ones(len(x)), x]), y),
    }
    for name, dtype in product(data, (torch.float64, torch.float32)):
        torch.set_default_dtype(dtype)
        before = [_posterior(name, *data[name], Units(), seed) for seed in range(SEEDS)]
        for change, units in CHANGES.items():
            after, converged = zip(*(_posterior(name, *data[name], units, s) for s in range(SEEDS)))
            errors = (moment_errors(new, old) for new, (old, _) in zip(after, before))
            mean, sd = map(max, zip(*errors))
            yield {
                "model": name,
                "dtype": str(dtype).removeprefix("torch."),
                "change": change,
                "mean, in sds": mean,
                "log sd": sd,
                "converged": f"{sum(converged)}/{SEEDS}",
            }


def _posterior(
    name: str, x: np.ndarray, y: np.ndarray, units: Units, seed: int
) -> tuple[dict[str, Moments], bool]:
    """Moments in the original units of a fit in the given ones, and whether it converged."""
    matrix = units.matrix(x.shape[1])

    def model(x: Tensor, y: Tensor, prior_sd: Tensor) -> None:
        mean = x @ pyro.sample("beta", dist.Normal(0.0, prior_sd).to_event(1))
        if name == "kidiq":
            sigma = pyro.sample("sigma", dist.HalfCauchy(2.5 * units.latent_scale))
            likelihood = dist.Normal(mean, sigma / units.latent_scale)
        else:
            likelihood = dist.Bernoulli(logits=mean)
        pyro.sample("y", likelihood.to_event(1), obs=y)

    # The priors follow the scales, and are too flat for the intercept's to feel a shift.
    arrays = x @ matrix, y, FLAT_SD / matrix.diagonal()
    args = tuple(torch.as_tensor(array, dtype=torch.get_default_dtype()) for array in arrays)
    result = fresh_fit(model, args, seed)
    draws = {site: value.double().numpy() for site, value in result.sample(NUM_DRAWS).items()}
    draws["beta"] = draws["beta"] @ matrix.T
    if "sigma" in draws:
        draws["sigma"] /= units.latent_scale
    return site_moments(draws), result.converged
