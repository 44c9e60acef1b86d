"""How the error that a user accepts is shared out. It is in sds for a mean, and in log sds."""

DEFAULT_TOLERANCE = 0.1
PAID_TOLERANCE = 0.2
"""The default where runs are paid for."""
# The optimiser aims at this share of the tolerance, and leaves the rest to the family.
OPTIMISER_SHARE = 0.5
# A check is noisy itself, so it warns only of an error of this many tolerances.
WARNING_SHARE = 1.2
# The guide is corrected if the check finds an error of this many tolerances.
CORRECTION_SHARE = 0.7
# A correction's draws put the tolerance this many standard errors away, in its worst coordinate.
STANDARD_ERRORS = 3.2


def allowed_rom_error(tolerance: float, dim: int, runs: int) -> float:
    """The sd in nats by which a ROM may miss the log joint, and move a moment by 0.6 tolerances.

    As in a regression, the worst moment is off by about that sd over the root of the `runs` near
    by. But the misses can average out over no more patterns than `dim` directions have room for.
    """
    return tolerance * min(runs, 9 * dim) ** 0.5 / 2
