"""Exact second derivatives of the log joint, differentiable once more."""

from typing import Any

import torch
from torch import Tensor

from ..gaussian.families import Gaussian
from .target import Target


def slope(value: Tensor, x: Tensor, *, graph: bool) -> Tensor:
    """The gradient of a scalar by `x`, which is zero if it does not depend on it."""
    if not value.requires_grad:
        return torch.zeros_like(x)
    options = {"create_graph": graph, "retain_graph": True, "materialize_grads": True}
    return torch.autograd.grad(value, x, **options)[0]  # type: ignore[call-overload]


def hessian_products(target: Target, x: Tensor, vectors: Tensor, *, graph: bool = False) -> Tensor:
    """Each row of `vectors` times the Hessian at the point `x`."""
    with torch.enable_grad():
        points = x.expand_as(vectors).clone()
        points = points if points.requires_grad else points.requires_grad_()
        gradients = slope(target.traced(points).sum(), points, graph=True)
        return slope((gradients * vectors).sum(), points, graph=graph)


def information(target: Target, x: Tensor, basis: Tensor) -> Tensor:
    """Minus the Hessian at `x`, in the basis given by columns, with gradients by `x` and params."""
    return _Information.apply(target, basis, x, *target.params.values())


class _Information(torch.autograd.Function):
    """Works chunk by chunk in both passes, so that no graph of the whole Hessian is ever held."""

    @staticmethod
    def forward(ctx: Any, target: Target, basis: Tensor, x: Tensor, *params: Tensor) -> Tensor:
        ctx.target, ctx.basis, ctx.x = target, basis, x.detach().clone()
        rows = [hessian_products(target, ctx.x, part) for part in _chunks(target, basis.T)]
        matrix = -torch.cat(rows) @ basis
        return (matrix + matrix.T) / 2

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        target, x = ctx.target, ctx.x.clone().requires_grad_()
        leaves = [x, *target.params.values()]
        totals = [torch.zeros_like(leaf) for leaf in leaves]
        duals = -(gradient + gradient.T) / 2 @ ctx.basis.T
        for part, dual in zip(_chunks(target, ctx.basis.T), _chunks(target, duals)):
            with torch.enable_grad():
                value = (hessian_products(target, x, part, graph=True) * dual).sum()
                if value.requires_grad:
                    parts = torch.autograd.grad(value, leaves, materialize_grads=True)
                    totals = [total + part for total, part in zip(totals, parts)]
        return None, None, *totals


def _chunks(target: Target, rows: Tensor) -> tuple[Tensor, ...]:
    # Third derivatives keep several times what a gradient does.
    return rows.split(max(1, target.plan.chunk // 2))


def has_second_derivatives(target: Target, q: Gaussian) -> bool:
    """Whether a Hessian product exists, and matches a difference of gradients near `q`."""
    z = torch.randn(2, q.dim).to(q.loc)
    x, direction = q.colour(0.1 * z[0]), q.colour(z[1]) - q.loc
    try:
        exact = q.pull(hessian_products(target, x, direction[None]))
    except RuntimeError:
        return False
    # Far from the posterior, only a long step rises above the rounding of the gradients.
    steps = x.new_tensor([1.0, 1e-1, 1e-3, 1e-5, 1e-7])[:, None]
    values, gradients, _ = target.evaluate(
        torch.cat([x + steps * direction, x - steps * direction])
    )
    ahead, behind = gradients.chunk(2)
    errors = (q.pull(ahead - behind) / (2 * steps) - exact).norm(dim=-1)
    at_an_edge = not values.view(2, -1)[:, 2:].isfinite().all()
    return at_an_edge or bool((errors <= 1e-3 * (1 + exact.norm())).any())
