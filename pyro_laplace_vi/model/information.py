"""The observed information, from as few Hessian products as its sparsity allows."""

from typing import Any

import torch
from torch import Tensor

from .. import budget
from ..seeding import seeded
from .density import Density
from .hessians import hessian_products
from .sparsity import Colouring

# The pattern is surveyed anew whenever it proves too small, but only this often.
MAX_SURVEYS = 4
# Entries may vanish at a special point, such as the origin, and not beside it.
JITTER = 1e-3
ROUNDING = 1e-7
MIN_PROBES = 4
# How far the eigenvalues of a known information may be off, as a share: a root mean square.
MAX_LAG = 0.05


class Information:
    """Minus the Hessian at `x`, in the basis given by columns, with gradients by `x` and params.

    With groups or a chain, the number of products does not grow with the dimension. The zeros are
    learned from the model, and one more product tests them at every call.
    """

    def __init__(self) -> None:
        self.colouring: Colouring | None = None
        self.surveys_left = MAX_SURVEYS
        self.sketches = 0

    def __call__(
        self, density: Density, x: Tensor, basis: Tensor, known: Tensor | None = None
    ) -> Tensor:
        """Given the information `known` at a recent point, a costly one is only sketched."""
        needed = len(self.colouring.probes) if self.colouring else len(x)
        # So many probes keep their noise in the ELBO's gradient below that of one particle.
        count = max(MIN_PROBES, 4 * len(x) ** 2 // density.plan.work)
        is_costly = needed > 8 * count and needed * density.plan.work > budget.STEP_WORK
        if known is None or not is_costly:
            return self._exact(density, x, basis)
        probes = torch.randn(count, len(x)).to(x).sign()
        products = -hessian_products(density, x, probes @ basis.T) @ basis
        self.sketches += 1
        with torch.no_grad():
            lag = (products - probes @ known).norm() / products.norm()
            # A change in only a few directions can hide from that, so there is an age limit too.
            if not lag < MAX_LAG or self.sketches * count > needed:
                known, self.sketches = self._exact(density, x, basis), 0
        # This is zero, and its gradient is the information's on average.
        change = probes.T @ (products - products.detach()) / count
        return known + (change + change.T) / 2

    def _exact(self, density: Density, x: Tensor, basis: Tensor) -> Tensor:
        matrix = None
        if len(x) * density.plan.work > density.plan.overhead:
            matrix = self._if_sparse(density, x, basis)
        if matrix is None and (predictors := density.linear_predictors) is not None:
            matrix = -basis.T @ predictors.information(x, graph=torch.is_grad_enabled())[2] @ basis
        if matrix is None:
            matrix = hessian_products(density, x, basis.T) @ basis
        return -(matrix + matrix.T) / 2

    def _if_sparse(self, density: Density, x: Tensor, basis: Tensor) -> Tensor | None:
        with seeded(0):
            test = basis @ torch.randn_like(x)
        while True:
            if self.colouring is not None:
                probes = torch.cat([self.colouring.probes.to(x), test[None]])
                products = hessian_products(density, x, probes)
                hessian = self.colouring.matrix(products)
                errors = (hessian @ test - products[-1]).abs()
                # What is not finite is the point's fault, and not the pattern's.
                if not (errors > ROUNDING * hessian.abs() @ test.abs()).any():
                    return basis.T @ hessian @ basis
            if not self.surveys_left:
                self.colouring = None
                return None
            self._survey(density, x.detach() + JITTER * test)

    @torch.no_grad()
    def _survey(self, density: Density, x: Tensor) -> None:
        pattern = hessian_products(density, x, torch.eye(len(x)).to(x)) != 0
        pattern = pattern | pattern.T | torch.eye(len(x)).to(pattern)
        self.colouring = Colouring.of(
            pattern | (self.colouring.pattern if self.colouring else False)
        )
        self.surveys_left -= 1
        if 2 * len(self.colouring.probes) > len(x):
            self.colouring, self.surveys_left = None, 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Information, ()
