"""NumPyro's NUTS and its full-covariance guide."""

from functools import partial

import jax
from numpyro.handlers import reparam
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoMultivariateNormal
from numpyro.infer.reparam import LocScaleReparam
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


def long_nuts(problem: Problem) -> Fit:
    """A reference: 20,000 draws with small steps, on the model with its effects not centred."""
    model, args = to_numpyro(problem)
    model = reparam(model, dict.fromkeys(["alpha", "a", "b"], LocScaleReparam(0)))
    kernel = NUTS(model, target_accept_prob=0.9)
    mcmc = MCMC(kernel, num_warmup=1000, num_samples=20_000, progress_bar=False)

    def fit(seed: int) -> Fitted:
        mcmc.run(jax.random.key(seed), *args)
        draws = {site: x for site, x in mcmc.get_samples().items() if "decentered" not in site}
        return Fitted(lambda: draws)

    return fit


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
