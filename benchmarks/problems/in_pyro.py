"""Problems as a Pyro model and its tensor arguments."""

from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks.problems import Problem, posteriordb, pyro_fields, pyro_models, pyro_shapes
from benchmarks.scores import Moments

Model = Callable[..., None]
Args = tuple[torch.Tensor | int, ...]

_COLLECTIONS = {"models": pyro_models, "shapes": pyro_shapes, "fields": pyro_fields}


def to_pyro(problem: Problem, dtype: torch.dtype) -> tuple[Model, Args]:
    """In float64 the tensors share the problem's memory.

    The priors follow torch's default dtype, so callers should set that to ``dtype`` too.
    """
    tensors = (arg if isinstance(arg, int) else torch.as_tensor(arg) for arg in problem.args)
    args = tuple(t if isinstance(t, int) or t.dtype == torch.long else t.to(dtype) for t in tensors)
    return getattr(_COLLECTIONS[problem.collection], problem.model), args


def load_posterior(
    root: Path, name: str, dtype: torch.dtype = torch.float64
) -> tuple[Model, Args, dict[str, Moments]]:
    """The model, arguments and reference moments of one of ``posteriordb.POSTERIORS``."""
    model, args = to_pyro(posteriordb.load_problem(root, name), dtype)
    return model, args, posteriordb.load_reference(root, name)
