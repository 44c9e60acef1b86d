"""The log joint block by block, which lets each block be integrated exactly or resampled.

A block's best Gaussian falls short of its marginal likelihood by an amount that changes with the
globals. Over many sparse groups, that adds up to a bias of several sds in a variance component.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from ... import budget
from ...gaussian.arrowhead import log_det, times
from ...gaussian.differences import differences
from ...gaussian.draws import gauss_hermite, quadrature, standard_normal
from ...gaussian.families import LOG_2PI
from ...gaussian.moments import moment_shifts
from ...model.joint import Joint
from ...model.values import as_seen
from ...seeding import seeded
from .blocks import Blocks, Locals, bit_masks

CANDIDATES = 1024


class Candidates(NamedTuple):
    z: Tensor
    cumulative_weights: Tensor
    """A row for each block."""

    def draw(self, count: int) -> Tensor:
        """Whitened locals, as (draw, block, k)."""
        levels = torch.rand(len(self.cumulative_weights), count).to(self.z)
        chosen = torch.searchsorted(self.cumulative_weights, levels).clamp(max=len(self.z) - 1)
        return self.z[chosen.T]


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
        x = as_seen(self.joint.layout, self.blocks.join(*found.around(globals_, z)))
        shift, worst = moment_shifts(self.blocks.split(x)[1], own, true).flatten().max(0)
        return float(shift), int(self.blocks.index.flatten()[worst])

    @torch.no_grad()
    def candidates(self, globals_: Tensor, found: Locals) -> Candidates:
        """At one row of globals, whitened points that each block weighs by its own density."""
        blocks, width = self.blocks.index.shape
        count = min(CANDIDATES * width, max(budget.MEMORY // blocks, CANDIDATES // 8))
        # Heavy tails, since a best Gaussian is too narrow on at least one side.
        normal, rate = standard_normal(count, found.loc), 0.8 / width**0.25
        z = (rate * normal).sinh() / rate
        log_proposal = -(normal.square() / 2 + (rate * normal).cosh().log()).sum(1, keepdim=True)
        chunks = z[:, None].expand(-1, blocks, -1).split(self.joint.plan.chunk)
        values = torch.cat([self._values(globals_, found, part[None])[0][0] for part in chunks])
        return Candidates(z, (values - log_proposal).T.softmax(1).cumsum(1))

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
