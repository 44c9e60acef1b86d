"""Finding a heavy tail in one latent among many, which random draws seldom reach."""

import torch
from torch import Tensor

from .. import budget
from ..gaussian.families import LOG_2PI, Gaussian
from ..model.density import Density

# Distances in sds at which a Gaussian has next to nothing, and the length that each stands for.
DISTANCES, WIDTHS = (4.0, 6.0, 9.0), (1.5, 2.5, 4.0)


def heavy_tails(density: Density, q: Gaussian) -> tuple[Tensor, Tensor]:
    """About how much each coordinate's far tails add to its log sd, and its whitened direction.

    The density is read along the line on which the other coordinates follow their regression on
    this one. The heaviest comes first. A costly model has only some of its coordinates probed.
    """
    count = budget.STAGE_WORK // 4 // (2 * len(DISTANCES) * (density.plan.work + q.dim))
    axes = torch.nn.functional.one_hot(density.layout.leading(max(count, 1)), q.dim).to(q.loc)
    directions = q.pull(axes / q.sd)
    t = q.loc.new_tensor([*DISTANCES, *(-distance for distance in DISTANCES)])
    z = torch.cat([0 * q.loc[None], (t[:, None] * directions[:, None]).flatten(0, 1)])
    values = density.log_joint(q.unwhiten(z))
    densities = (values[1:] - values[0] - LOG_2PI / 2).exp().nan_to_num(0.0).view(len(axes), -1)
    shifts, order = (
        ((densities * t**2) @ t.new_tensor(2 * WIDTHS)).log1p().div(2).sort(descending=True)
    )
    return shifts, directions[order]
