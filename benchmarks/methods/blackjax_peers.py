"""BlackJAX's Pathfinder, on the NumPyro models."""

import jax
from blackjax.vi.pathfinder import PathfinderState, approximate, sample
from numpyro.infer.util import constrain_fn, initialize_model

from benchmarks.methods import Fit, Fitted
from benchmarks.problems import Problem
from benchmarks.problems.in_numpyro import to_numpyro
from benchmarks.scores import NUM_DRAWS

MAX_ITERATIONS = 200  # the default of 30 stops L-BFGS far from the mode on diamonds


def pathfinder(problem: Problem) -> Fit:
    model, args = to_numpyro(problem)

    # Compiled as a whole: op by op it is slower, and a warm fit would compile again.
    @jax.jit
    def find_path(key: jax.Array) -> PathfinderState:
        start_key, path_key = jax.random.split(key)
        start, potential, *_ = initialize_model(start_key, model, model_args=args)
        return approximate(path_key, lambda z: -potential(z), start.z, maxiter=MAX_ITERATIONS)[0]

    @jax.vmap
    def constrain(z: dict[str, jax.Array]) -> dict[str, jax.Array]:
        return constrain_fn(model, args, {}, z, return_deterministic=True)

    def fit(seed: int) -> Fitted:
        fit_key, draw_key = jax.random.split(jax.random.key(seed))
        state = jax.block_until_ready(find_path(fit_key))
        return Fitted(lambda: constrain(sample(draw_key, state, NUM_DRAWS)[0]))

    return fit
