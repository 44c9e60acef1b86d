"""The methods under comparison.

Each is a function from a ``Problem`` to a ``Fit``. Only calling the ``Fit`` is timed: imports and
data conversion come before it, and the draws that score it come after.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from numpy.typing import ArrayLike


class Fitted(NamedTuple):
    draw: Callable[[], Mapping[str, ArrayLike]]
    converged: bool | None = None  # None where the method has no stopping rule
    status: str = "finished"


Fit = Callable[[int], Fitted]  # takes the seed


class Method(NamedTuple):
    prepare: str  # "module:function", named as text so that only the worker imports it
    is_ours: bool = False
    warms_up: bool = True  # whether a second fit in the same process can be faster


OURS = "ours"
METHODS = {
    OURS: Method("ours:in_float64", is_ours=True),
    "ours-float32": Method("ours:in_float32", is_ours=True),
    "pyro-adam": Method("pyro_peers:adam", warms_up=False),
    "numpyro-nuts-dense": Method("numpyro_peers:dense_nuts"),
    "numpyro-nuts": Method("numpyro_peers:nuts"),
    "numpyro-svi": Method("numpyro_peers:svi"),
    "blackjax-pathfinder": Method("blackjax_peers:pathfinder"),
}

LEARNING_RATE = 0.01  # of both Adam peers
