"""What the package raises and warns."""

from collections.abc import Iterable
from typing import Any, get_args


class ModelError(ValueError):
    """The model or its data cannot be fitted. The message gives the site, cause and remedy."""


class NoLatents(ModelError, RuntimeError):
    """A guide has nothing to draw. Pyro's guides raise a `RuntimeError` for that."""


class ConvergenceWarning(UserWarning):
    """A fit ended before it converged."""


class PoorFitWarning(UserWarning):
    """A guide is a poor match to the posterior, even if it is the best in its family."""


class SimulatorError(RuntimeError):
    """A simulator's runs all failed. The solver's own error is the cause."""


class SimulatorStopped(SimulatorError):
    """A solver or its executor can run nothing more, which says nothing about the inputs."""


class CheckpointError(ValueError):
    """A checkpoint or saved result belongs to another fit, and was left untouched."""


def require_positive(**settings: float | None) -> None:
    for name, value in settings.items():
        if isinstance(value, str | list | tuple):
            raise TypeError(f"{name} must be a number, not {value!r}. Pass other options by name.")
        if value is not None and not value > 0:
            raise ValueError(f"{name} must be positive, not {value}.")


def refuse_keywords(caller: str, names: Iterable[str]) -> None:
    for name in names:
        raise TypeError(
            f"{caller} has no argument {name!r}. If it is the model's, pass it by position or as "
            f"model_kwargs={{{name!r}: ...}}."
        )


def require_choice(**options: tuple[Any, Any]) -> None:
    for name, (value, choices) in options.items():
        if value not in get_args(choices):
            raise ValueError(f"{name} must be one of {get_args(choices)}, not {value!r}.")
