"""Units for the model's own params, so that they can move with the guide."""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ..model.density import Density, Params

# Up to this many numbers, each has a scale of its own. Past it, each tensor has one.
MAX_SEPARATE = 64


def param_scales(density: Density, x: Tensor) -> Tensor:
    """How far each param can move before the mean log joint over `x` curves by half a nat."""
    leaves = [leaf for name, leaf in density.params.items() if name not in density.whitened_params]
    units = x.new_ones(
        sum(map(torch.numel, density.params.values())) - sum(map(torch.numel, leaves))
    )
    return torch.cat([_measured(density, x, leaves), units]) if leaves else units


def by_param(flat: Tensor, params: Params) -> Params:
    """A vector with an entry for each number in the params, cut into their shapes."""
    parts = flat.split([value.numel() for value in params.values()])
    return {name: part.view_as(params[name]).to(params[name]) for name, part in zip(params, parts)}


def param_of(entry: int, params: Params) -> str:
    """The name of the param that an entry of such a vector belongs to, or "" if there are none."""
    ends = accumulate(value.numel() for value in params.values())
    return next((name for name, end in zip(params, ends) if entry < end), "")


def _measured(density: Density, x: Tensor, leaves: list[Tensor]) -> Tensor:
    with torch.enable_grad():
        values = density.traced(x)
        gradient = _flat_gradient(values[values.isfinite()].mean(), leaves, create_graph=True)
        sizes = [leaf.numel() for leaf in leaves]
        owners = torch.arange(len(gradient), device=x.device)
        if len(gradient) > MAX_SEPARATE:
            owners = torch.repeat_interleave(owners.new_tensor(sizes))
        curvature = torch.zeros_like(gradient.detach())
        for owner in owners.unique() if gradient.requires_grad else ():
            block = owners == owner
            probe = block * torch.randn_like(gradient).sign()
            try:
                second_derivative = (
                    _flat_gradient(gradient @ probe, leaves, retain_graph=True) @ probe
                )
            except RuntimeError:  # The model has no second derivatives.
                second_derivative = block.sum()
            curvature[block] = second_derivative.abs() / block.sum()
    return torch.where(curvature > 0, curvature.rsqrt(), 1.0).clamp(min=1e-150)


def _flat_gradient(value: Tensor, leaves: list[Tensor], **options: Any) -> Tensor:
    value = value + 0 * leaves[0].sum()  # The value may not depend on any of them.
    parts = torch.autograd.grad(value, leaves, materialize_grads=True, **options)
    return torch.cat([part.flatten() for part in parts]).double()
