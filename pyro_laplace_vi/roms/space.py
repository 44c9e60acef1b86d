"""Coordinates for a simulator's inputs in which the guide's draws look standard normal."""

from dataclasses import dataclass

import torch
from torch import Tensor

# Directions with less than this share of the largest spread are rounding error.
RANK_TOLERANCE = 1e-9
# In sds of the inputs, how far off the space a run of another model may lie.
MAX_LOST = 0.01


@dataclass(frozen=True, eq=False)
class InputSpace:
    varying: Tensor
    """The inputs that change with the latents. The other fields cover only these."""
    logged: Tensor
    centre: Tensor
    basis: Tensor
    directions: Tensor
    """The change in the inputs, or in their logs, for a unit step along each coordinate."""

    @classmethod
    def around(cls, cloud: Tensor, runs: Tensor) -> InputSpace:
        """`cloud` holds the inputs at antithetic draws from the guide."""
        varying = (cloud != cloud[0]).any(0).nonzero()[:, 0]
        cloud, runs = cloud[:, varying], runs[:, varying]
        # Such draws are exactly symmetric on the scale of the latents, which shows whether an
        # input is a latent or the exponential of one.
        positive = (cloud > 0).all(0) & (runs > 0).all(0)
        logged = positive & (_skew(cloud.abs().log()) < _skew(cloud))
        values = _warp(cloud, logged)
        centre = values.mean(0)
        spread = (values - centre).norm(dim=0) / (len(cloud) - 1) ** 0.5
        scale = torch.where(spread > 1e-14 * centre.abs(), 1 / spread, 0.0)
        _, sizes, directions = torch.linalg.svd((values - centre) * scale, full_matrices=False)
        kept = sizes > RANK_TOLERANCE * sizes[:1]
        directions, sds = directions[kept], sizes[kept] / (len(cloud) - 1) ** 0.5
        basis = scale[:, None] * directions.T / sds
        return cls(varying, logged, centre, basis, sds[:, None] * directions * spread)

    def __call__(self, inputs: Tensor) -> Tensor:
        return (_warp(inputs[:, self.varying], self.logged) - self.centre) @ self.basis

    def steps(self, inputs: Tensor) -> Tensor:
        """At each row, the change in all the inputs for a unit step along each coordinate."""
        stretch = torch.where(self.logged, inputs[:, self.varying], 1.0)
        steps = inputs.new_zeros(len(inputs), len(self.directions), inputs.shape[1])
        return steps.index_copy(2, self.varying, stretch[:, None] * self.directions)

    def holds(self, inputs: Tensor, example: Tensor) -> Tensor:
        """Which rows the coordinates describe. `example` is a row that they do."""
        is_fixed = torch.ones_like(example, dtype=torch.bool).index_fill(0, self.varying, False)
        offsets = _warp(inputs[:, self.varying], self.logged) - self.centre
        lost = (offsets - offsets @ self.basis @ self.directions) / self.directions.norm(dim=0)
        is_inside = lost.square().sum(1) <= MAX_LOST**2 * len(self.varying)
        return is_inside & (inputs == example)[:, is_fixed].all(1)


def _warp(inputs: Tensor, logged: Tensor) -> Tensor:
    return torch.where(logged, torch.where(logged, inputs, 1.0).log(), inputs)


def _skew(values: Tensor) -> Tensor:
    centred = values - values.mean(0)
    return (centred.pow(3).mean(0) / centred.square().mean(0) ** 1.5).abs().nan_to_num(0.0)
