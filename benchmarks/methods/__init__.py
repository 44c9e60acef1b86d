"""The methods under comparison.

Each is a function from a ``Problem`` to a ``Fit``. Only calling the ``Fit`` is timed: imports and
data conversion come before it, and the draws that score it come after. A sampler is a
function from a ``Problem`` to a ``Compile``, so that its two costs can be timed apart.
"""

from collections.abc import Callable, Mapping
from math import nan
from typing import NamedTuple

from numpy.typing import ArrayLike

from benchmarks.scores import Moments


class Fitted(NamedTuple):
    draw: Callable[[], Mapping[str, ArrayLike]] | None  # None where the moments are exact
    converged: bool | None = None  # None where the method has no stopping rule
    status: str = "finished"
    warned: bool | None = None  # None for the peers
    moments: dict[str, Moments] | None = None
    effective_size: Callable[[], float] = lambda: nan  # the smallest over all coordinates


Fit = Callable[[int], Fitted]  # takes the seed
Compile = Callable[[], dict[str, Fit]]  # gives a fit for each metric that the compiled code serves


class Method(NamedTuple):
    prepare: str  # "module:function", named as text so that only the worker imports it
    is_ours: bool = False
    warms_up: bool = True  # whether a second fit in the same process can be faster


PLAIN_FIT = "fit"
METHODS = {
    PLAIN_FIT: Method("ours:plain", is_ours=True),
    "fit-float32": Method("ours:plain_in_float32", is_ours=True),
    "laplace-family": Method("ours:laplace", is_ours=True),
    "laplace-family-float32": Method("ours:laplace_in_float32", is_ours=True),
    "nested-unrefined": Method("ours:unrefined", is_ours=True),
    "pyro-adam": Method("pyro_peers:adam", warms_up=False),
    "numpyro-nuts-dense": Method("numpyro_peers:dense_nuts"),
    "numpyro-nuts": Method("numpyro_peers:nuts"),
    "numpyro-nuts-long": Method("numpyro_peers:long_nuts"),
    "numpyro-svi": Method("numpyro_peers:svi"),
    "blackjax-pathfinder": Method("blackjax_peers:pathfinder"),
}
# These fit only the generated regressions.
REGRESSION_METHODS = {
    "scikit-learn": Method("scikit_learn_peer:laplace"),
    "scikit-learn-exact": Method("scikit_learn_peer:exact_laplace"),
}
SAMPLERS = {
    "nutpie": "nutpie_peer:compiler",
    "numpyro-nuts": "numpyro_peers:nuts_compiler",
    "numpyro-nuts-dense": "numpyro_peers:dense_nuts_compiler",
}

LEARNING_RATE = 0.01  # of both Adam peers
