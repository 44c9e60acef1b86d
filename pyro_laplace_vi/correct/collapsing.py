"""Integrating out the sites that are exactly Gaussian given the others.

Chains are slow in a funnel between a scale and the many latents that it holds in place. If those
latents are Gaussian, their integral has a closed form, and what is left is small enough to weigh.
"""

from dataclasses import dataclass, replace
from typing import NoReturn, Self

import torch
from torch import Tensor
from torch.distributions import constraints

from .. import budget
from ..gaussian.differences import differences
from ..gaussian.families import LOG_2PI
from ..model.density import Density
from ..model.layout import Layout, Site

# A second difference of the gradient that is under this share of the first is rounding error.
ROUNDING = 1e-7
# Weights seldom succeed in more dimensions, unless the guide was nearly right already.
MAX_KEPT_DIM = 8
# In the narrowest places rounding spoils a draw. So one in 200 may be off by this many nats.
MAX_ERROR = 0.05


@dataclass(frozen=True, eq=False)
class Collapsed(Density):
    """The marginal density of the other sites. It has values, and no gradients."""

    inner: Density
    is_kept: Tensor
    """A flag for each of the inner density's coordinates."""
    centre: Tensor
    """A flat point near the posterior's mass."""
    steps: Tensor
    """A row for each Gaussian coordinate, which moves it by about one sd."""

    @classmethod
    def of(cls, density: Density, x: Tensor) -> Self | None:
        """Take in ever more coordinates, while the log density stays quadratic at these draws."""
        layout, centre, sd = density.layout, x.mean(0), x.std(0)
        is_real, is_kept = ~layout.constrained(x), torch.ones_like(centre, dtype=torch.bool)
        if is_real.sum() * layout.dim > budget.CHUNK:
            return None
        # Whole sites come first, from the largest. Then come single entries, if few are left.
        sites = sorted(
            torch.arange(layout.dim, device=x.device).split(layout.sizes), key=len, reverse=True
        )
        singles = [
            entry
            for site in sites
            if 1 < len(site) <= 4 * MAX_KEPT_DIM
            for entry in site.flip(0).split(1)
        ]
        for group in sites + singles:
            trial = is_kept.index_fill(0, group, False)
            is_new = (is_real & is_kept)[group].all() and trial.any()
            if is_new and _is_quadratic(density, x[:16], 3 * sd * ~trial):
                is_kept = trial
        if not (size := int((~is_kept).sum())) or layout.dim - size > MAX_KEPT_DIM:
            return None
        work = 2 * (size + 1) * density.plan.work + size**3 // 64
        plan = replace(density.plan, work=work, chunk=max(budget.CHUNK // 4 // size // len(sd), 1))
        return cls(_kept(layout, is_kept), plan, {}, density, is_kept, centre, sd.diag()[~is_kept])

    def traced(self, x: Tensor) -> Tensor:
        points, root = self._conditional(x)
        log_sds = self.steps.sum(1).log() - root.diagonal(dim1=1, dim2=2).log()
        return self.inner.log_joint(points) + (log_sds + LOG_2PI / 2).sum(1)

    def with_gaussian_sites(self, x: Tensor) -> Tensor | None:
        """Whole flat points, with a new draw of the Gaussian sites for each row.

        None if the model's own density at them shows that those sites are not Gaussian after all.
        """
        parts, errors = [], []
        for rows in x.split(self.plan.chunk):
            means, root = self._conditional(rows)
            z = torch.randn_like(root[..., :1])
            parts.append(
                means + torch.linalg.solve_triangular(root.mT, z, upper=True)[..., 0] @ self.steps
            )
            fall = self.inner.log_joint(means) - self.inner.log_joint(parts[-1])
            errors.append(fall - z.square().sum((1, 2)) / 2)
        is_wrong = ~(torch.cat(errors).abs() < MAX_ERROR)
        return None if is_wrong.double().mean() > MAX_ERROR / 10 else torch.cat(parts)

    def _conditional(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Points with the Gaussian sites at their mean, and the Cholesky factor of their precision.

        The gradient is linear, so its differences are exact.
        """
        points = self.centre.repeat(len(x), 1)
        points[:, self.is_kept] = x

        def slopes(probes: Tensor) -> Tensor:
            return self.inner.evaluate(probes).gradients[:, ~self.is_kept] * self.steps.sum(1)

        found = differences(slopes, points, self.steps, central=False)
        root, failed = torch.linalg.cholesky_ex(-found.first)
        root[failed > 0] = torch.nan
        return points + torch.cholesky_solve(found.centre.mT, root)[..., 0] @ self.steps, root

    def explain(self, x: Tensor, where: str) -> NoReturn:
        self.inner.explain(self.centre.masked_scatter(self.is_kept, x), where)

    def with_seed(self, seed: int) -> Self:
        return replace(self, inner=self.inner.with_seed(seed))


def _is_quadratic(density: Density, x: Tensor, reach: Tensor) -> bool:
    """Whether, within `reach` of each row, the gradient is linear and the values agree with it."""
    noise = torch.randn_like(x)[:, None]

    def along(points: Tensor) -> Tensor:
        values, gradients, _ = density.evaluate(points)
        return torch.cat([values[:, None], gradients * reach], 1)

    centre, ahead, behind = differences(along, x, reach * noise)
    curve, change = (ahead + behind - 2 * centre)[..., 1:], (ahead - behind)[..., 1:]
    jump = (ahead - behind)[..., 0] - 2 * (centre[..., 1:] * noise).sum(-1)
    return bool((curve.abs().sum(-1) + jump.abs() < ROUNDING * change.abs().sum(-1)).all())


def _kept(layout: Layout, is_kept: Tensor) -> Layout:
    """A site that has lost only some of its entries is real, and becomes a vector of the rest."""
    sites = {}
    for site, flags in zip(layout.sites.values(), is_kept.split(layout.sizes)):
        if flags.all():
            sites[site.name] = site
        elif flags.any():
            shape = torch.Size([int(flags.sum())])
            sites[site.name] = Site(site.name, shape, shape, 0, site.dtype, constraints.real, ())
    return Layout(sites)
