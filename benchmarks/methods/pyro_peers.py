"""Pyro's own full-covariance guide."""

import pyro
import torch
from pyro.infer import SVI, Predictive, Trace_ELBO
from pyro.infer.autoguide import AutoMultivariateNormal, init_to_feasible
from pyro.optim import Adam

from benchmarks.methods import LEARNING_RATE, Fit, Fitted
from benchmarks.problems import Problem
from benchmarks.problems.in_pyro import Model, to_pyro
from benchmarks.scores import NUM_DRAWS

NUM_STEPS = 10_000


def stock_svi(model: Model, guide: Model) -> SVI:
    return SVI(model, guide, Adam({"lr": LEARNING_RATE}), Trace_ELBO())


def adam(problem: Problem) -> Fit:
    torch.set_default_dtype(torch.float64)
    model, args = to_pyro(problem, torch.float64)

    def fit(seed: int) -> Fitted:
        pyro.clear_param_store()
        pyro.set_rng_seed(seed)
        # The default start is a median of prior draws: under a flat prior, beyond Adam's reach.
        guide = AutoMultivariateNormal(model, init_loc_fn=init_to_feasible)
        svi = stock_svi(model, guide)
        for _ in range(NUM_STEPS):
            svi.step(*args)
        predictive = Predictive(model, guide=guide, num_samples=NUM_DRAWS)
        return Fitted(lambda: predictive(*args))

    return fit
