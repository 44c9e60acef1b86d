"""Newton's method for a batch of small problems that give only their slopes and curvatures."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .arrowhead import times
from .corrections import absolute, covariance_factor


def newton(
    derivatives: Callable[[Tensor], Sequence[Tensor]],
    anchor: Tensor,
    reach: Tensor,
    iterations: int,
    is_near: Callable[[Tensor], bool],
) -> tuple[Tensor, Tensor]:
    """Climb from each row of `anchor`. Returns the modes and their covariance factors.

    There are no values to search on, so a step is cut back if its slope has turned too far.

    :param derivatives: Gives the gradient and the information at each row.
    :param reach: How far the first step may go.
    :param is_near: Says whether to stop, from the squared whitened length of each next step.
    """
    step, rise = torch.zeros_like(anchor), anchor.new_zeros(*anchor.shape[:-1], 1)
    factor: Tensor | None = None
    for _ in range(iterations):
        gradient, information = derivatives(anchor + step)
        new = covariance_factor(absolute(information))
        whitened = times(new.mT, gradient)
        full, along = times(new, whitened), (gradient * step).sum(-1, keepdim=True) + 1e-12
        # In a flat tail the slope is slight, but Newton's step goes back past where it began.
        recoils = ((full + 10 * step) * step).sum(-1, keepdim=True) < 0
        turned = (along < -rise / 2) | (recoils & (along < 0))
        back = turned | ~(whitened + information.sum(-1)).sum(-1, keepdim=True).isfinite()
        anchor = torch.where(back, anchor, anchor + step)
        factor = new if factor is None else torch.where(back[..., None], factor, new)
        # Where the density is nearly linear, Newton's step is huge. It may grow only gradually.
        room = (3 * step.norm(dim=-1, keepdim=True)).clamp(min=reach)
        share = (room / full.norm(dim=-1, keepdim=True)).clamp(max=1)
        step = torch.where(back, step / 4, share * full)
        rise = torch.where(back, rise / 4, share * whitened.square().sum(-1, keepdim=True))
        if is_near(rise) and not (back & (rise > 0)).any():
            break
    assert factor is not None
    return anchor + step, factor
