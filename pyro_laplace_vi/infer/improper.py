"""Telling that a posterior is improper."""

from torch import Tensor

from ..gaussian.families import Gaussian
from ..model.density import Density

# No proper posterior is this much wider than a scale that the model itself suggests.
MAX_SPREAD = 1e11


class Improper(Exception):
    """The posterior spreads without limit along the coordinate given."""


def is_unbounded(q: Gaussian, scale: Tensor) -> Tensor:
    return ~(q.sd / scale < MAX_SPREAD)


def require_bounded(q: Gaussian, scale: Tensor) -> None:
    if is_unbounded(q, scale).any():
        raise Improper(int((q.sd / scale).argmax()))


def require_falling(density: Density, start: Gaussian, end: Gaussian) -> None:
    """A Gaussian may also run away without spreading, along a line that never goes down."""
    if not end.loc.abs().max() < 1e100:  # Too far out to probe, and beyond any real quantity.
        raise Improper(int(end.loc.abs().argmax()))
    distances = end.loc.new_tensor([0.0, 10.0, 1e3, 1e6])[:, None]
    for line in (end.loc - start.loc, end.loc):
        values = density.log_joint(end.loc + distances * line)
        if (line / end.sd).abs().max() > 1 and (values > values[0] - 1).all():
            raise Improper(int((line / start.sd).abs().argmax()))
