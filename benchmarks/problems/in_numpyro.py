"""Problems as a NumPyro model and its array arguments."""

from collections.abc import Callable

import jax
import numpyro

from benchmarks.problems import Problem, numpyro_fields, numpyro_models, numpyro_shapes

_COLLECTIONS = {"models": numpyro_models, "shapes": numpyro_shapes, "fields": numpyro_fields}


def to_numpyro(problem: Problem) -> tuple[Callable[..., None], tuple[jax.Array, ...]]:
    """Switch JAX to float64 and put the data on its device."""
    numpyro.enable_x64()
    args = tuple(arg if isinstance(arg, int) else jax.device_put(arg) for arg in problem.args)
    jax.block_until_ready(args)
    return getattr(_COLLECTIONS[problem.collection], problem.model), args
