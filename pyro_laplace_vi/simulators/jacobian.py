"""A solver's derivatives, which are run, counted and stored as the solver is."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..errors import SimulatorError
from .runner import Runner
from .signature import Signature


class Jacobian:
    """It stands where a `Simulator` would, and has its owner's settings and counts."""

    def __init__(self, fn: Callable[..., Any], owner: Any) -> None:
        own = {"fn": fn, "owner": owner, "name": f"jacobian of {owner.name}"}
        vars(self).update(own, runner=Runner(self))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "owner" not in vars(self):  # Unpickling asks an empty object.
            raise AttributeError(name)
        return getattr(self.owner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.owner, name, value)

    def matrices(self, flat: Tensor, inputs: Signature, size: int) -> Tensor:
        """Each run's flat result as a matrix, with a row for each of the solver's `size` outputs.

        Arguments after the last array that is returned, such as settings, have no derivatives.
        """
        shapes = self.runner.usual_outputs(inputs).shapes
        widths = [math.prod(shape) for shape in inputs.shapes]
        if len(shapes) == 1 and shapes[0] == (size, inputs.size):
            return flat.view(len(flat), size, inputs.size)
        if len(shapes) > len(widths) or not all(
            map(_fits, shapes, inputs.shapes, [size] * len(shapes))
        ):
            raise SimulatorError(
                f"The {self.name} has the shapes {shapes}, but the solver takes {inputs.shapes} "
                f"and gives {size} numbers. Return an array of shape output.shape + input.shape "
                "for each input, in a tuple if there are several."
            )
        parts = flat.split([size * width for width in widths[: len(shapes)]], 1)
        joined = torch.cat([part.reshape(len(flat), size, -1) for part in parts], 2)
        return torch.nn.functional.pad(joined, (0, inputs.size - joined.shape[2]))


def _fits(shape: tuple[int, ...], of_input: tuple[int, ...], size: int) -> bool:
    """Whether the input's dimensions come last, whole or flattened."""
    width, long, own = math.prod(of_input), *([n for n in s if n > 1] for s in (shape, of_input))
    ends_right = long[len(long) - len(own) :] == own or long[-1:] == [width]
    return math.prod(shape) == size * width and ends_right
