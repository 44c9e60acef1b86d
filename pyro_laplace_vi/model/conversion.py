"""Giving a model its arguments as they came, and as tensors only if it cannot take them."""

from collections.abc import Callable, Iterable

from ..errors import CheckpointError, ModelError, SimulatorError
from .data import is_categorical, is_text
from .program import Program

# What a model raises when it is given NumPy or pandas data where it needs tensors. Torch's indexing
# can leave pandas' KeyError pending, which Python then raises as a SystemError.
TYPE_ERRORS = (TypeError, ValueError, AttributeError, RuntimeError, LookupError, SystemError)


def first_that_runs[T](forms: Iterable[Program], attempt: Callable[[Program], T]) -> T:
    """Try ever more converted forms of one call. If all fail, explain the last one's error."""
    tried: list[Program] = []
    for program in forms:
        if any(map(program.is_same_data, tried)):
            continue
        tried.append(program)
        try:
            return attempt(program)
        except CheckpointError, SimulatorError:
            raise
        except TYPE_ERRORS as error:
            failure = error
    if not isinstance(failure, ModelError) and (remedy := _remedy(tried[0], failure)):
        raise ModelError(f"The model raised {failure!r}. {remedy}") from failure
    raise failure


def _remedy(program: Program, failure: Exception) -> str:
    for label, value in program.named_inputs():
        if hasattr(value, "columns"):
            return (
                f"If it mixes tensors with columns of the DataFrame in {label}, pass each column "
                "as an argument of its own, which can then be converted."
            )
        if isinstance(failure, IndexError) and is_categorical(value) and not is_text(value):
            return (
                f"Its {label} is a categorical column of numbers, which are taken at their values. "
                "To index with it, pass .astype(str), which makes them labels."
            )
    return ""
