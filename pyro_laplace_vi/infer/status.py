"""How a fit can end."""

from enum import StrEnum


class Status(StrEnum):
    """How a fit ended. Each member equals its name in lower case, such as "converged"."""

    CONVERGED = "converged"
    MAX_STEPS = "max_steps"
    MAX_RUNS = "max_runs"
    STALLED = "stalled"
    NOISY = "noisy"
    IMPROPER = "improper"
    UNINFORMED = "uninformed"
    INTERRUPTED = "interrupted"
    STOPPED = "stopped"


EXPLANATIONS = {
    Status.CONVERGED: "The fit converged.",
    Status.MAX_STEPS: (
        "The fit did not converge within max_steps. Raise it, or carry on with "
        "fit(..., guide=result.guide)."
    ),
    Status.MAX_RUNS: (
        "The fit did not converge within max_runs. Raise it and fit again: with the same seed, and "
        "the same Simulator or checkpoint, no run is repeated."
    ),
    Status.STALLED: (
        "The fit did not converge: no step improves the ELBO, though its gradient is not small. "
        "The density may jump or end abruptly near site {site!r}. Give each latent a prior whose "
        "support the likelihood accepts."
    ),
    Status.NOISY: (
        "The fit did not converge: even the most draws allowed leave site {site!r} uncertain. The "
        "posterior is far from Gaussian there. Tighten its prior, or reparameterise it."
    ),
    Status.IMPROPER: (
        "The fit did not converge: the posterior looks improper, as site {site!r} spreads without "
        "limit. Give it a proper prior, or remove what makes it redundant."
    ),
    Status.UNINFORMED: (
        "No run of the simulator changed the likelihood, so its latents are left at their prior. "
        "Check that the model uses its outputs, and that the prior covers where they vary."
    ),
    Status.INTERRUPTED: "The fit was interrupted. The result holds the last good state.",
    Status.STOPPED: "The callback stopped the fit before it converged.",
}
