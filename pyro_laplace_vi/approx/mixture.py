"""A mixture of multivariate Student-t distributions, which serves as a proposal."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ..gaussian.draws import standard_normal

EM_ITERATIONS = 6


@dataclass(frozen=True, eq=False)
class StudentMixture:
    log_weights: Tensor
    locs: Tensor
    factors: Tensor
    """The lower Cholesky factor of each component's scale matrix."""

    @property
    def dim(self) -> int:
        return self.locs.shape[-1]

    @property
    def df(self) -> float:
        """Heavy tails, yet 60% of the draws count in any dimension if the target is Gaussian."""
        return max(4.0, self.dim / 4)

    def draw(self, count: int) -> Tensor:
        """Each component gives its share of the draws, which has less noise than a random count."""
        ends = (self.log_weights.exp().cumsum(0) * count).round().long().tolist()
        radii = torch.distributions.Chi2(self.locs.new_tensor(self.df)).sample((count, 1))
        z = standard_normal(count, self.locs) * (self.df / radii).sqrt()
        parts = zip(self.locs, self.factors, z.tensor_split(ends[:-1]))
        return torch.cat([loc + rows @ factor.T for loc, factor, rows in parts])

    def log_density(self, x: Tensor) -> Tensor:
        return self._by_component(x).logsumexp(0)

    def _by_component(self, x: Tensor) -> Tensor:
        df, dim = self.df, self.dim
        inverses = torch.linalg.solve_triangular(self.factors, torch.eye(dim).to(x), upper=False)
        squares = (inverses @ (x.T - self.locs[..., None])).square_().sum(1)
        constant = (
            math.lgamma((df + dim) / 2) - math.lgamma(df / 2) - dim / 2 * math.log(df * math.pi)
        )
        heights = self.log_weights + inverses.diagonal(dim1=1, dim2=2).log().sum(1) + constant
        return heights[:, None] - (df + dim) / 2 * (squares / df).log1p_()

    @classmethod
    def fitted(cls, x: Tensor, components: int, ess: float) -> Self:
        """By the EM algorithm, on whitened rows that are worth `ess` draws.

        A component's scale matrix is the covariance of its draws, so it is wider than they are.
        """
        centres = x[torch.randperm(len(x))[:components]]
        nearest = torch.cdist(centres / x.std(0), x / x.std(0)).argmin(0)
        shares = torch.nn.functional.one_hot(nearest, components).T.to(x)
        for _ in range(EM_ITERATIONS if components > 1 else 0):
            shares = cls._of_shares(x, shares, ess)._by_component(x).softmax(0)
        return cls._of_shares(x, shares, ess)

    @classmethod
    def _of_shares(cls, x: Tensor, shares: Tensor, ess: float) -> Self:
        shares = shares[shares.sum(1) > 0]
        counts = shares.sum(1, keepdim=True)
        locs = shares @ x / counts
        centred = x.T - locs[..., None]
        covariances = (centred * (shares / counts)[:, None]) @ centred.mT
        # A unit prior that is worth one draw keeps a component with few draws from collapsing.
        sizes, weights = (counts * ess / len(x))[..., None], counts[:, 0] / len(x)
        prior = torch.eye(x.shape[1]).to(x)
        factors = torch.linalg.cholesky((sizes * covariances + prior) / (sizes + 1))
        return cls(weights.log(), locs, factors)
