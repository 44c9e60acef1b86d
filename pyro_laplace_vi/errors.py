"""What the package raises and warns."""


class ModelError(ValueError):
    """The model or its data cannot be fitted. The message gives the site, cause and remedy."""


class ConvergenceWarning(UserWarning):
    """A fit ended before it converged."""
