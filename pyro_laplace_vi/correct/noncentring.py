"""Coordinates in which a hierarchical posterior has no funnel, learned from the guide's draws."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from ..gaussian.derivatives import slope
from ..model.joint import Joint
from ..model.recorded import recorded
from ..model.replay import Replay
from ..model.rescaling import Rescaling, unconstrained_prior


@dataclass(frozen=True, eq=False)
class Noncentring:
    centred: Joint
    joint: Joint
    """The same posterior in the new coordinates."""

    @classmethod
    @torch.enable_grad()
    def learned(cls, joint: Joint, x: Tensor) -> Self:
        """Rescale each site whose prior's scale differs between the rows of `x`."""
        if not joint.plan.batcher.vectorised:  # Each draw would need a run of its own to map back.
            return cls(joint, joint)
        layout, (values, gradients, _) = joint.layout, joint.evaluate(x)
        x, gradients = x[values.isfinite()], gradients[values.isfinite()]
        if not len(x):
            return cls(joint, joint)
        shift, sites = torch.zeros_like(x, requires_grad=True), dict(layout.sites)
        parts, slopes = layout.split(x), layout.split(gradients)
        priors = _priors(joint, x, shift, [name for name in sites if sites[name].active is None])
        priors = {name: prior for name, prior in priors.items() if (prior[1] != prior[1][0]).any()}
        if not priors:
            return cls(joint, joint)
        own = layout.split(
            slope(torch.cat([prior[2] for prior in priors.values()]).sum(), shift, graph=False)
        )
        for name, (loc, _, _) in priors.items():
            rescaling = _regression(slopes[name] - own[name], loc, parts[name] - loc)
            sites[name] = replace(sites[name], rescaling=rescaling)
        return cls(joint, recorded(replace(joint.plain, layout=replace(layout, sites=sites))))

    def from_centred(self, x: Tensor) -> Tensor:
        mean, sd = self._moments(self.centred, x)
        return (x - mean) / sd

    def to_centred(self, u: Tensor) -> Tensor:
        mean, sd = self._moments(self.joint, u)
        return mean + sd * u

    @torch.no_grad()
    def _moments(self, joint: Joint, points: Tensor) -> tuple[Tensor, Tensor]:
        layout, mean, sd = self.joint.layout, torch.zeros_like(points), torch.ones_like(points)
        rescalings = {name: site.rescaling for name, site in layout.sites.items() if site.rescaling}
        means, sds = layout.split(mean), layout.split(sd)
        for name, (loc, scale, _) in _priors(joint, points, mean, list(rescalings)).items():
            means[name][:], sds[name][:] = rescalings[name].moments(loc, scale)
        return mean, sd


def _priors(
    joint: Joint, points: Tensor, shift: Tensor, names: list[str]
) -> dict[str, list[Tensor]]:
    """At each row, each site's prior location and scale, and its log prior after a shift."""
    layout = joint.layout

    def at_point(row: Tensor) -> dict[str, list[Tensor]]:
        run = Replay(layout, row[: layout.dim].detach()).run(joint.program, until=names)
        found, shifts = {}, layout.split(row[layout.dim :])
        for name in names:
            fn, shape = run.sites[name]["fn"], layout.sites[name].shape
            if fn.shape() == shape and (prior := unconstrained_prior(fn)):
                value = prior[0].log_prob(run.unconstrained[name] + shifts[name]).sum()
                found[name] = [
                    prior[1].detach().expand(shape),
                    prior[2].detach().expand(shape),
                    value,
                ]
        return found

    return joint.plan.batcher.map(at_point, torch.cat([points, shift], 1)) if names else {}


def _regression(slopes: Tensor, loc: Tensor, residuals: Tensor) -> Rescaling:
    """Least squares for each entry, by the Frisch-Waugh theorem."""

    def coefficient(y: Tensor, on: Tensor) -> Tensor:
        on = on - on[0]  # So that a constant is exactly zero.
        return (((y - y.mean(0)) * on).mean(0) / on.var(0, correction=0)).nan_to_num(0.0, 0.0, 0.0)

    precision = -coefficient(slopes, residuals - coefficient(residuals, loc) * loc).clamp(max=0)
    rest = slopes + precision * residuals
    by_loc = coefficient(rest, loc)
    return Rescaling((rest - by_loc * loc).mean(0), by_loc, precision)
