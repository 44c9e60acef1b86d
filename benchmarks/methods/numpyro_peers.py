"""NumPyro's NUTS and its full-covariance guide."""

from functools import partial

import jax
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoMultivariateNormal
from numpyro.optim import Adam

from benchmarks.methods import LEARNING_RATE, Fit, Fitted
from benchmarks.problems import Problem
from benchmarks.problems.in_numpyro import to_numpyro
from benchmarks.scores import NUM_DRAWS

NUM_SVI_STEPS = 30_000


def nuts(problem: Problem, dense_mass: bool = False) -> Fit:
    model, args = to_numpyro(problem)
    # One sampler for both fits, so that the warm one can reuse what the first compiled.
    kernel = NUTS(model, dense_mass=dense_mass)
    mcmc = MCMC(kernel, num_warmup=500, num_samples=1000, progress_bar=False)

    def fit(seed: int) -> Fitted:
        mcmc.run(jax.random.key(seed), *args)
        draws = jax.block_until_ready(mcmc.get_samples())
        return Fitted(lambda: draws)

    return fit


dense_nuts = partial(nuts, dense_mass=True)


def svi(problem: Problem) -> Fit:
    model, args = to_numpyro(problem)
    guide = AutoMultivariateNormal(model)
    inference = SVI(model, guide, Adam(LEARNING_RATE), Trace_ELBO())

    def fit(seed: int) -> Fitted:
        fit_key, draw_key = jax.random.split(jax.random.key(seed))
        result = inference.run(fit_key, NUM_SVI_STEPS, *args, progress_bar=False)
        params = jax.block_until_ready(result.params)
        return Fitted(lambda: guide.sample_posterior(draw_key, params, sample_shape=(NUM_DRAWS,)))

    return fit
