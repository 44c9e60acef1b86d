"""One fit of a guide with no correction, apart from those before it."""

from typing import Any

import pyro

from benchmarks.problems.in_pyro import Args, Model
from pyro_laplace_vi import Result, fit


def fresh_fit(model: Model, args: Args, seed: int, guide_class: Any = None) -> Result:
    pyro.clear_param_store()
    return fit(
        model,
        *args,
        guide=guide_class and guide_class(model),
        correct=False,
        seed=seed,
        progress=False,
    )
