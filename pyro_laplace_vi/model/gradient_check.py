"""Whether autograd tells the truth about a model."""

import torch
from torch import Tensor

from ..errors import ModelError
from ..gaussian.families import DiagonalGaussian, Gaussian
from ..seeding import seeded
from .density import Density

LINES = 2
NODES = 5
ZOOMS = 5
# The largest error allowed in a whitened slope, which is about the error it causes in a mean.
TOLERANCE = 0.02


def has_true_gradients(density: Density, q: Gaussian) -> bool:
    """Compare gradients with differences of the log joint along lines through the bulk of `q`.

    A detached term shows on any stretch of a line, and a jump on the stretch that spans it. Mere
    curvature shows too, so the worst stretch is magnified a few times, which removes only that.
    """
    if density.is_concave:
        return True
    z = torch.randn(2, LINES, q.dim, dtype=q.loc.dtype, device=q.loc.device)
    # Each coordinate has an equal share in a line's slope, and so in the tolerance.
    direction, tolerance = z[0].sign() / q.dim**0.5, TOLERANCE / q.dim**0.5
    start, length = q.unwhiten(z[1] - 1.5 * direction), 3.0
    along = q.unwhiten(direction) - q.loc
    for _ in range(ZOOMS):
        length /= NODES - 1
        nodes = start[:, None] + length * torch.arange(NODES).to(start)[:, None] * along[:, None]
        errors, slope_changes = _mismatch(density, nodes, along, length)
        if not (errors > tolerance).any():
            return True
        start = nodes[torch.arange(LINES), errors.argmax(1)]
    # At a kink, the difference still lies between the slopes on either side.
    return not (errors > tolerance + slope_changes).any()


def has_true_gradients_near(density: Density, x: Tensor) -> bool:
    """The same before anything is known of the posterior's scale."""
    with seeded(0):
        return has_true_gradients(density, close_to(x))


def close_to(x: Tensor) -> Gaussian:
    """Where derivatives are tested at the start."""
    return DiagonalGaussian(x, torch.full_like(x, 0.01))


def wrong_gradients() -> ModelError:
    return ModelError(
        "The model's gradients are missing or wrong, as after .detach(), .item() or .numpy() or at "
        "a jump, so this loss would ignore part of it. Use fit(model) with no loss= or optim=, or "
        "use ScoreELBO."
    )


def _mismatch(
    density: Density, nodes: Tensor, along: Tensor, length: float
) -> tuple[Tensor, Tensor]:
    """For each stretch, how far its rise is from its mean slope, and how much that slope turns."""
    values, gradients, _ = density.evaluate(nodes.flatten(0, 1))
    values, slopes = values.view(LINES, NODES), (gradients.view_as(nodes) * along[:, None]).sum(-1)
    means = (slopes[:, 1:] + slopes[:, :-1]) / 2
    rounding = 1e-12 * values[:, 1:].abs() / length + 1e-4 * means.abs()
    errors = (values.diff() / length - means).abs() - rounding
    return errors.nan_to_num(0.0, 0.0, 0.0), slopes.diff().abs()
