"""How well a nested guide's locals match their posterior, at its median globals."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..gaussian.draws import standard_normal
from ..model.density import Density
from ..model.layout import Layout
from ..model.supports import bijection
from ..pyro_api.guides.base import BaseGuide
from ..pyro_api.guides.nested import AutoNestedLaplace
from .comparison import shifts

WORK = 2**23


class LocalFit(NamedTuple):
    variance: float = 0.0
    """What the locals add to the variance of the log ratio."""
    shift: float = 0.0
    """The largest error in a local's mean, in sds, or in its log sd."""
    site: str = ""


@torch.no_grad()
def local_fit(guide: BaseGuide, density: Density) -> LocalFit:
    if not isinstance(guide, AutoNestedLaplace) or not guide.local_sites or guide.nuisance:
        return LocalFit()
    blocks, count = guide.blocks, max(density.plan.affordable(WORK, 1024), 32)
    z = standard_normal(count, guide.centre(), sobol=False).index_fill(1, blocks.globals, 0)
    ratios = density.log_joint(guide.draw(z)) + z.square().sum(-1) / 2
    variance = float(ratios.var().nan_to_num(torch.inf))
    if (attribution := guide.attribution()) is None:
        return LocalFit(variance)
    globals_ = blocks.split(guide.median_point())[0][None]
    x, own, true = attribution.rules(globals_, guide.locals_at(globals_))
    values = blocks.split(_as_seen(guide.layout, x))[1]
    shift, worst = shifts(values, own[..., None], true[..., None]).flatten().max(0)
    site = guide.layout.site_of(int(blocks.index.flatten()[worst]))
    return LocalFit(variance, float(shift), site)


def _as_seen(layout: Layout, x: Tensor) -> Tensor:
    """Flat points with each coordinate constrained, where that can be done one by one."""
    parts = []
    for site, part in zip(layout.sites.values(), x.split(layout.sizes, -1)):
        if not site.moves and site.shape == site.unconstrained_shape:
            values = bijection(site.support)(site.unflatten(part))
            part = torch.stack([site.flatten(value) for value in values])
        parts.append(part)
    return torch.cat(parts, -1)
