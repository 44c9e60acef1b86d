"""Which latents each simulator call takes, and which calls can therefore share a ROM."""

from collections import defaultdict
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ..gaussian.differences import differences
from ..gaussian.families import Gaussian
from ..model.joint import Joint
from ..seeding import seeded


class Calls(NamedTuple):
    is_free: Tensor
    """Which latent coordinates never enter a simulator, and so cost no runs."""
    rank: int
    """How many directions the inputs of all calls can vary in."""
    owners: list[int]
    """For each call, the first call that has the same ROM."""
    dims: list[int]
    """For each call, how many directions its ROM must cover."""

    @classmethod
    def of(cls, joint: Joint, q: Gaussian) -> Self:
        """Calls of one solver share a ROM if they take different latents, as subjects do.

        Numbers that differ between them but are not latent, such as doses, become its inputs too.
        """
        calls, sizes = joint.layout.calls, [call.inputs.size for call in joint.layout.calls]
        with seeded(0):
            x = q.unwhiten(torch.randn_like(q.loc)[None])
        shifts = (0.1 * (x[0].abs() + q.sd)).diag()
        found = differences(
            lambda rows: torch.cat(joint.simulator_inputs(rows), 1), x, shifts, central=False
        )
        changes, centres = found.changed[0].split(sizes, 1), found.centre[0, 0].split(sizes)
        is_free = ~found.changed[0].any(1)
        rank = max(min(int((~is_free).sum()), sum(sizes)), 1)
        # What reaches a call through the outputs of another does not show here.
        dims = [
            min(rank, size) if call.depth else int(min(own.any(0).sum(), own.any(1).sum()))
            for call, size, own in zip(calls, sizes, changes)
        ]
        groups, owners = defaultdict(list), list(range(len(calls)))
        for index in joint.layout.calls_by_depth[0]:
            groups[joint.simulators[index], calls[index].inputs].append(index)
        for (_, signature), group in groups.items():
            joined, own = torch.stack([changes[i] for i in group]), max(dims[i] for i in group)
            values = torch.stack([centres[i] for i in group])
            differs = (values != values[0]).any(0) & ~joined.any(0).any(0)
            parts = zip(signature.arrays(differs.cpu().numpy()), signature.dtypes)
            has_labels = any(part.any() and dtype != "float64" for part, dtype in parts)
            takes_others = joined.any(0).any(1).sum() > joined.any(2).sum(1).max()
            if takes_others and not has_labels and differs.sum() <= own:
                for index in group:
                    owners[index], dims[index] = group[0], own + int(differs.sum())
        return cls(is_free, rank, owners, [max(dim, 1) for dim in dims])
