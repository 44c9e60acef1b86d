"""What the package raises and warns."""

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


def require_choice(**options: tuple[Any, Any]) -> None:
    for name, (value, choices) in options.items():
        if value not in get_args(choices):
            raise ValueError(f"{name} must be one of {get_args(choices)}, not {value!r}.")
