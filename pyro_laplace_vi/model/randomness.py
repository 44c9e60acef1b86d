"""Refusing a model that has no fixed density, with the true cause."""

import traceback
from pathlib import Path
from typing import Any

import pyro
import torch

from ..errors import ModelError
from ..private_api import DispatchMode
from ..seeding import seeded
from .batching import map_in_loop
from .joint import Joint
from .program import Model

# A draw is blamed on the first caller outside these.
_LIBRARIES = [Path(file).parent for file in (torch.__file__, pyro.distributions.__file__, __file__)]
_VARIATIONAL_GPS = {"VariationalGP", "VariationalSparseGP"}


def refuse_variational_gp(model: Model) -> None:
    """Its likelihood reads the params of its own guide, and never its latent function."""
    classes = type(getattr(model, "__self__", model)).__mro__
    names = [kind.__name__ for kind in classes if kind.__module__.startswith("pyro.contrib.gp")]
    for name in _VARIATIONAL_GPS.intersection(names):
        raise ModelError(
            f"A {name}'s model is only half of its own ELBO: its likelihood reads the params of "
            "its guide, and not its latent function, so it has no posterior to find. Train it "
            "with pyro.contrib.gp.util.train, or write a model that samples f from "
            "MultivariateNormal(zeros, kernel(X) + jitter) and observes y given f."
        )


def refuse_randomness(joint: Joint) -> None:
    if not joint.plan.is_random:
        return
    with seeded(0), _FirstDraw() as first:
        map_in_loop(joint.at_point, joint.layout.with_example_outputs(joint.example)[None])
    raise ModelError(
        f"The model draws random numbers outside its sample sites{first.place}, so it has no fixed "
        "density. Make that draw a sample site or a plate's subsample_size, turn it off (for "
        "dropout, with module.eval()), or train in a pyro.infer.SVI loop."
    )


def _is_in_library(filename: str) -> bool:
    return any(map(Path(filename).is_relative_to, _LIBRARIES))


class _FirstDraw(DispatchMode):
    place = ""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self.place and torch.Tag.nondeterministic_seeded in op.tags:
            callers = traceback.extract_stack()[::-1]
            frame = next(frame for frame in callers if not _is_in_library(frame.filename))
            self.place = f", in {frame.name} at line {frame.lineno} of {Path(frame.filename).name}"
        return op(*args, **(kwargs or {}))
