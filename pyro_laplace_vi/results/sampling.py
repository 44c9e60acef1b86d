"""Drawing a model's sites from a fitted posterior."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import budget
from ..approx.posterior import Posterior
from ..check.check import Check
from ..check.importance import are_reliable, pareto_smoothed, resampled, weigh_widely
from ..errors import PoorFitWarning, require_positive
from ..gaussian.draws import standard_normal
from ..model.layout import Layout
from ..model.values import site_values


@torch.no_grad()
def draw_sites(
    posterior: Posterior,
    check: Check,
    count: int,
    names: Sequence[str],
    *,
    resample: bool = False,
    points: list[Tensor] | None = None,
) -> dict[str, Tensor]:
    """`points`, if given, is filled with the flat unconstrained draws."""
    names = [names] if isinstance(names, str) else list(names)
    joint, layout = check.joint.plain, check.joint.layout
    _check_request(layout, count, names)
    corrected = _corrected(posterior, check, count) if resample else None
    draws: dict[str, Tensor] = {}
    block = max(1, budget.CHUNK // layout.dim)
    for start in range(0, count, block):
        z = standard_normal(min(block, count - start), posterior.centre, shuffled=True)
        if corrected is not None:
            z[:, posterior.globals] = corrected[start : start + block]
        x = posterior.resample_locals(posterior.draw(z)) if resample else posterior.draw(z)
        if points is not None:
            points.append(x)
        x = joint.solved(x) if layout.simulated & set(names) else x
        for name, value in site_values(joint.program, layout, x, names, joint.plan.work).items():
            dtype = layout.dtype if value.is_floating_point() else value.dtype
            if name not in draws:
                draws[name] = value.new_empty(count, *value.shape[1:], dtype=dtype)
            draws[name][start : start + block] = value
    return draws


def _corrected(posterior: Posterior, check: Check, count: int) -> Tensor:
    """Whitened draws of the Gaussian, resampled toward the posterior."""
    density, q = check.free_density(posterior), posterior.gaussian
    if density is None:
        raise ValueError("Resampling needs an accurate ROM, and this fit ended without one.")
    room = max(count, density.plan.affordable(budget.THOROUGH_WORK, budget.MEMORY // q.dim))
    z, log_ratios, _ = weigh_widely(density, q, min(max(8 * count, 2**14), room))
    weights, k = pareto_smoothed(log_ratios)
    if not are_reliable(weights, k):
        message = f"Resampling is unreliable here (Pareto k is {k:.2f}). See result.diagnose()."
        warnings.warn(message, PoorFitWarning, stacklevel=5)
    return z[resampled(weights, count)]


def _check_request(layout: Layout, count: int, names: list[str]) -> None:
    shapes = {name: site.shape for name, site in layout.sites.items()} | layout.derived
    if unknown := [name for name in names if name not in shapes]:
        raise ValueError(f"The model has no site {unknown[0]!r} to draw. It has {list(shapes)}.")
    require_positive(num_samples=count)
    if count * sum(shapes[name].numel() for name in names) > budget.MAX_OUTPUT:
        largest = max(names, key=lambda name: shapes[name].numel())
        raise ValueError(
            f"{count:,} draws would hold over {budget.MAX_OUTPUT:,} numbers, most of them at site "
            f"{largest!r}. Ask for fewer draws, or choose sites with sites=[...]."
        )
