"""A posterior that is held as draws of equal weight."""

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from torch import Tensor


@dataclass(frozen=True, eq=False)
class Draws:
    points: Tensor
    """Flat unconstrained rows, of all the latents or of the globals alone."""
    method: str
    """What made them, as the object of a sentence."""
    ess: float
    """The effective size, in the coordinate where it is least."""
    fault: str = ""
    """A sentence on why they cannot be trusted, unless they can."""
    log_evidence: float = math.nan
    log_evidence_se: float = math.inf
    chain_stats: dict[str, Tensor] = field(default_factory=dict)
    """For Markov chains, figures by chain and draw. The points are then in that order too."""


def final(rounds: Iterable[Draws]) -> Draws | None:
    """The draws of a sampler's last round, if it had any."""
    return next(iter(deque(rounds, maxlen=1)), None)
