"""The log joint block by block, which lets each block be integrated exactly or resampled.

A block's best Gaussian falls short of its marginal likelihood by an amount that changes with the
globals. Over many sparse groups, that adds up to a bias of several sds in a variance component.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from ...gaussian.arrowhead import log_det, times
from ...gaussian.differences import differences
from ...gaussian.draws import gauss_hermite, quadrature
from ...gaussian.families import LOG_2PI
from ...gaussian.moments import moment_shifts
from ...model.joint import Joint
from ...model.layout import Layout
from ...model.supports import bijection
from ...seeding import seeded
from .blocks import Blocks, Locals, bit_masks

CANDIDATES = 32


@torch.no_grad()
def find_owners(joint: Joint, blocks: Blocks, globals_: Tensor, found: Locals) -> Tensor | None:
    """Move half of the blocks at a time, and read a term's block off the moves that change it.

    None if some term sums over blocks, as a `factor` may.
    """
    count = len(blocks.index)
    with seeded(0):
        shift = times(found.factor[0], torch.randn_like(found.loc[0]))
    x = blocks.join(globals_, found.loc)
    owners, touched = blocks.index.new_zeros(()), blocks.index.new_zeros((), dtype=torch.bool)
    for bit, mask in enumerate(bit_masks(count, globals_.device)):
        shifts = blocks.join(0 * globals_, shift * torch.stack([mask, ~mask]))
        ones, zeros = differences(joint.terms, x, shifts, central=False).changed[0]
        if (ones & zeros).any():
            return None
        owners, touched = owners + (ones.long() << bit), ones | zeros | touched
    owners = owners.where(touched, count)
    return owners if count > 1 and owners.max() <= count else None


@dataclass(frozen=True, eq=False)
class Attribution:
    """For each elementwise term of the log joint, its block, or the block count if it has none."""

    joint: Joint
    blocks: Blocks
    owners: Tensor

    @property
    def num_nodes(self) -> int:
        return len(_rule(self.blocks.index.shape[1])[0])

    def log_marginal(self, globals_: Tensor, found: Locals) -> Tensor:
        """The log density of each row of globals, by quadrature about the blocks' Gaussians."""
        nodes, log_weights = (part.to(globals_) for part in _rule(found.loc.shape[-1]))
        z = nodes[:, None].expand(len(globals_), -1, found.loc.shape[1], -1)
        values, rest = self._values(globals_, found, z)
        masses = values + log_weights[:, None]
        return masses.logsumexp(1).sum(-1) + log_det(found.factor) + rest.mean(1)

    def largest_shift(self, globals_: Tensor, found: Locals) -> tuple[float, int]:
        """At one row of globals, the largest error in a local's moments, and its coordinate."""
        nodes, log_weights = (part.to(globals_) for part in _rule(found.loc.shape[-1]))
        z = nodes[None, :, None].expand(1, -1, found.loc.shape[1], -1)
        own, true = -z[0].square().sum(-1) / 2, self._values(globals_, found, z)[0][0]
        own, true = ((part + log_weights[:, None]).softmax(0)[..., None] for part in (own, true))
        x = _as_seen(self.joint.layout, self.blocks.join(*found.around(globals_, z)))
        shift, worst = moment_shifts(self.blocks.split(x)[1], own, true).flatten().max(0)
        return float(shift), int(self.blocks.index.flatten()[worst])

    @torch.no_grad()
    def resample(self, x: Tensor, found: Locals) -> Tensor:
        """The rows with each block drawn anew, from candidates weighted by its own density."""
        globals_, (count, width) = self.blocks.split(x)[0], self.blocks.index.shape
        # Heavy tails, since a best Gaussian is too narrow on at least one side.
        z = torch.randn(len(x), CANDIDATES, count, width).to(x)
        z = z * torch.where(torch.arange(CANDIDATES) % 4 == 0, 3.0, 1.0).to(x)[:, None, None]
        squares = z.square().sum(-1)
        log_proposal = torch.logaddexp(
            math.log(3) - squares / 2, -squares / 18 - width * math.log(3)
        )
        noise = -torch.empty_like(squares).exponential_().log()
        best = (self._values(globals_, found, z)[0] - log_proposal + noise).argmax(1)
        z = z.take_along_dim(best[:, None, :, None], 1)[:, 0]
        return self.blocks.join(globals_, found.loc + times(found.factor, z))

    def _values(self, globals_: Tensor, found: Locals, z: Tensor) -> tuple[Tensor, Tensor]:
        """Each block's terms at whitened points (row, point, block, k), and the sum of the rest."""
        terms = self.joint.terms(self.blocks.join(*found.around(globals_, z)))
        sums = terms.new_zeros(len(terms), z.shape[2] + 1).index_add(1, self.owners, terms)
        sums = sums.unflatten(0, z.shape[:2])
        return sums[..., :-1].nan_to_num(-torch.inf, -torch.inf, -torch.inf), sums[..., -1]


@lru_cache
def _rule(size: int) -> tuple[Tensor, Tensor]:
    """Nodes and log weights for an integral over whitened space, of something roughly Gaussian."""
    if size == 1:  # Evenly spaced under sinh, so that it reaches an exponential tail.
        line = torch.linspace(-2.7, 2.7, 21, dtype=torch.float64)
        return 1.5 * line.sinh()[:, None], (1.5 * 0.27 * line.cosh()).log()
    if size <= 3:
        nodes, weights = gauss_hermite(7 if size == 2 else 4, size)
    else:
        with seeded(0):
            nodes, weights = quadrature(16 * size, torch.zeros(size, dtype=torch.float64))
    return nodes, (weights / weights.sum()).log() + (nodes.square().sum(-1) + size * LOG_2PI) / 2


def _as_seen(layout: Layout, x: Tensor) -> Tensor:
    """Flat points with each coordinate constrained, where that can be done one by one."""
    parts = []
    for site, part in zip(layout.sites.values(), x.split(layout.sizes, -1)):
        if not site.moves and site.shape == site.unconstrained_shape:
            values = bijection(site.support)(site.unflatten(part))
            part = torch.stack([site.flatten(value) for value in values])
        parts.append(part)
    return torch.cat(parts, -1)
