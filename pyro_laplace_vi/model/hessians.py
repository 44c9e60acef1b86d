"""Exact second derivatives of the log joint, differentiable once more."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import budget
from ..gaussian.derivatives import slope
from ..gaussian.differences import differences
from ..gaussian.families import Gaussian
from ..seeding import seeded
from .batching import Batcher
from .density import Density
from .gradient_check import has_true_gradients


def hessian_products(density: Density, x: Tensor, vectors: Tensor) -> Tensor:
    """Each row of `vectors` times the Hessian at `x`, with gradients by `x` and the params."""
    # A product needs none of the model's own intermediates again, so its chunks can be larger.
    chunks = vectors.split(max(1, 2 * budget.CHUNK // density.plan.work))
    if len(chunks) == 1:
        return _multiplier(density, x, graph=torch.is_grad_enabled())(vectors)
    return _InChunks.apply(density, chunks, x, *density.params.values())


@torch.enable_grad()
def _multiplier(density: Density, x: Tensor, *, graph: bool) -> Callable[[Tensor], Tensor]:
    """Runs the model and its gradient once. Each product is then one pass back through both."""
    x = x.clone() if x.requires_grad else x.clone().requires_grad_()
    gradient = slope(density.traced(x[None]).sum(), x, graph=True).clone()
    total = gradient.sum()

    def product(vector: Tensor) -> Tensor:
        # Passing the vector as grad_outputs would import SymPy, which takes longer than a fit.
        with gradient.register_hook(lambda _: vector):
            return slope(total, x, graph=graph)

    def products(vectors: Tensor) -> Tensor:
        if not gradient.requires_grad:
            return torch.zeros_like(vectors)
        if len(vectors) == 1:  # Under vmap, some backward passes make a slow import.
            return product(vectors[0])[None]
        try:
            return Batcher(vectorised=True, promote=False).map(product, vectors)
        except RuntimeError:  # Some backward passes cannot be vmapped.
            return torch.stack([product(vector) for vector in vectors])

    return products


class _InChunks(torch.autograd.Function):
    """Works chunk by chunk in both passes, so that no graph of all the products is ever held."""

    @staticmethod
    def forward(
        ctx: Any, density: Density, chunks: tuple[Tensor, ...], x: Tensor, *params: Tensor
    ) -> Tensor:
        ctx.density, ctx.chunks, ctx.x = density, chunks, x.detach().clone()
        return torch.cat(list(map(_multiplier(density, ctx.x, graph=False), chunks)))

    @staticmethod
    @torch.autograd.function.once_differentiable
    @torch.enable_grad()
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x = ctx.x.clone().requires_grad_()
        leaves, products = (
            [x, *ctx.density.params.values()],
            _multiplier(ctx.density, x, graph=True),
        )
        totals = [torch.zeros_like(leaf) for leaf in leaves]
        for vectors, duals in zip(ctx.chunks, gradient.detach().split(len(ctx.chunks[0]))):
            value = (products(vectors) * duals).sum() + 0 * x.sum()
            parts = torch.autograd.grad(value, leaves, retain_graph=True, materialize_grads=True)
            totals = [total + part for total, part in zip(totals, parts)]
            del value
        return None, None, *totals


def has_second_derivatives(density: Density, q: Gaussian) -> bool:
    """Whether a Hessian product exists, and matches a difference of gradients near `q`."""
    z = torch.randn(2, q.dim).to(q.loc)
    x, direction = q.unwhiten(0.1 * z[0]), q.unwhiten(z[1]) - q.loc
    try:
        exact = q.pull(hessian_products(density, x, direction[None])).detach()
    except RuntimeError:
        return False
    # Far from the posterior, only a long step rises above the rounding of the gradients.
    steps = x.new_tensor([1.0, 1e-1, 1e-3, 1e-5, 1e-7])[:, None]

    def gradients(points: Tensor) -> Tensor:
        values, slopes, _ = density.evaluate(points)
        return q.pull(slopes).where(values.isfinite()[:, None], torch.nan)

    errors = (differences(gradients, x[None], steps * direction).first[0] / steps - exact).norm(
        dim=-1
    )
    at_an_edge = errors[2:].isnan().any()
    return bool(at_an_edge or (errors <= 1e-3 * (1 + exact.norm())).any())


def is_twice_differentiable(density: Density, near: Gaussian) -> bool:
    if not density.has_gradients:
        return False
    with seeded(0):
        try:
            return has_true_gradients(density, near) and has_second_derivatives(density, near)
        except RuntimeError:
            return False
