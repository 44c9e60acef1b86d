"""NumPyro's NUTS and its full-covariance guide."""

from functools import cache, partial

import jax
from numpyro.handlers import reparam
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoMultivariateNormal
from numpyro.infer.reparam import LocScaleReparam
from numpyro.infer.svi import SVIState
from numpyro.optim import Adam

from benchmarks.methods import LEARNING_RATE, Compile, Fit, Fitted
from benchmarks.problems import Problem
from benchmarks.problems.in_numpyro import to_numpyro
from benchmarks.scores import NUM_DRAWS

NUM_SVI_STEPS = 30_000


def nuts_compiler(problem: Problem, dense_mass: bool = False) -> Compile:
    """The whole run is compiled as one program.

    Outside of ``jit``, ``MCMC.run`` compiles its loop again on every call, even of one sampler.
    """
    model, args = to_numpyro(problem)
    # Sizes must be constants. The data are arguments, so that the program does not hold a copy.
    sizes = [1 + index for index, arg in enumerate(args) if isinstance(arg, int)]
    data = [arg for arg in args if not isinstance(arg, int)]

    def run(key: jax.Array, *args: jax.Array | int) -> dict[str, jax.Array]:
        kernel = NUTS(model, dense_mass=dense_mass)
        mcmc = MCMC(kernel, num_warmup=500, num_samples=1000, progress_bar=False)
        mcmc.run(key, *args)
        return mcmc.get_samples()

    def compile_run() -> dict[str, Fit]:
        compiled = jax.jit(run, static_argnums=sizes).lower(jax.random.key(0), *args).compile()

        def fit(seed: int) -> Fitted:
            draws = jax.block_until_ready(compiled(jax.random.key(seed), *data))
            return Fitted(lambda: draws)

        return {"dense" if dense_mass else "diagonal": fit}

    return compile_run


def nuts(problem: Problem, dense_mass: bool = False) -> Fit:
    """The first fit compiles and samples, and a warm one only samples."""
    compile_once = cache(nuts_compiler(problem, dense_mass))

    def fit(seed: int) -> Fitted:
        (sample,) = compile_once().values()
        return sample(seed)

    return fit


dense_nuts_compiler = partial(nuts_compiler, dense_mass=True)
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

    # Outside of `jit`, a warm fit would compile the loop again.
    @jax.jit
    def train(state: SVIState) -> dict[str, jax.Array]:
        return inference.run(
            None, NUM_SVI_STEPS, *args, progress_bar=False, init_state=state
        ).params

    def fit(seed: int) -> Fitted:
        fit_key, draw_key = jax.random.split(jax.random.key(seed))
        params = jax.block_until_ready(train(inference.init(fit_key, *args)))
        return Fitted(lambda: guide.sample_posterior(draw_key, params, sample_shape=(NUM_DRAWS,)))

    return fit
