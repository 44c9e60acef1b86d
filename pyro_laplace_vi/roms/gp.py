"""The default ROM: a Gaussian process with a linear trend, shared by all outputs."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

# In units of the typical distance between two runs.
LENGTHS = (0.5, 1.0, 2.0, 4.0, 8.0)
NUGGETS = (1e-9, 1e-6, 1e-4, 1e-2, 1.0)
TREND_PRECISION = 1e-8
NEAR_RUNS = 24


class _Kernel(NamedTuple):
    metric: Tensor
    length: float
    nugget: float

    def __call__(self, left: Tensor, right: Tensor) -> Tensor:
        left, right = left @ self.metric / self.length, right @ self.metric / self.length
        squares = left.square().sum(-1)[:, None] + right.square().sum(-1) - 2 * left @ right.T
        return (-squares.clamp(min=0) / 2).exp()


class _Scale(NamedTuple):
    """One way to present the outputs to the GP."""

    logged: bool
    values: Tensor
    guide: Tensor | None
    """A cheap model's outputs on the same scale."""
    units: Tensor
    """Turns an error in `values` into a share of the outputs' spread."""


class _Fit(NamedTuple):
    error: float
    kernel: _Kernel
    scale: _Scale
    slope: float
    inverse: Tensor


@dataclass(frozen=True, eq=False)
class Regression:
    """outputs = slope * cheap outputs + trend + kernel part, on a raw or a log scale."""

    kernel: _Kernel
    points: Tensor
    trend_basis: Tensor
    logged: bool
    slope: float
    level: Tensor
    weights: Tensor
    modes: Tensor | None
    error: float
    """The leave-one-out error near the guide, as a share of the outputs' spread there."""

    def __call__(self, points: Tensor, cheap: Tensor | None = None) -> Tensor:
        features = torch.cat(
            [self.kernel(points, self.points), _trend(points, self.trend_basis)], 1
        )
        values = features @ self.weights
        values = self.level + (values if self.modes is None else values @ self.modes)
        if cheap is not None and self.slope:
            values = values + self.slope * (cheap.log() if self.logged else cheap)
        return values.exp() if self.logged else values


def regress(
    points: Tensor, outputs: Tensor, cheap: Tensor | None = None, near: int = NEAR_RUNS
) -> Regression:
    """Fit outputs at points that the guide has whitened, choosing all else by leave-one-out error.

    :param cheap: Another model's outputs at the points. Only the discrepancy is then learned.
    :param near: The hyperparameters are chosen for this many runs nearest to the guide, and less
        for the rest.
    """
    distances = points.square().sum(-1)
    reach = distances.kthvalue(min(near, len(points))).values.clamp(min=1e-300)
    relevance = (distances / reach).clamp(min=1) ** -3
    # All outputs share the hyperparameters, so a few hundred of them are enough to choose by.
    some = slice(None, None, math.ceil(outputs.shape[1] / 256))
    scales = _scales(outputs, cheap, some, relevance)
    if len(points) < points.shape[1] + 3:  # Too few to choose by. Logs keep outputs positive.
        scales = scales[-1:]
    spread = _whitener(points - points.mean(0))
    trend = _trend(points, spread)

    def tried(kernel: _Kernel) -> _Fit:
        system = torch.block_diag(
            kernel(points, points) + kernel.nugget * torch.eye(len(points)).to(points),
            -TREND_PRECISION * torch.eye(trend.shape[1]).to(points),
        )
        system[: len(points), len(points) :], system[len(points) :, : len(points)] = trend, trend.T
        inverse = torch.linalg.inv_ex(system).inverse[:, : len(points)]
        return min((_scored(kernel, inverse, scale, relevance) for scale in scales), key=_error)

    metrics = _metrics(points, spread, scales[-1].values * scales[-1].units, relevance)
    best = min((tried(_Kernel(m, 2.0, NUGGETS[1])) for m in metrics), key=_error)
    best = min((tried(best.kernel._replace(length=length)) for length in LENGTHS), key=_error)
    best = min((tried(best.kernel._replace(nugget=nugget)) for nugget in NUGGETS), key=_error)
    values = outputs.log() if best.scale.logged else outputs
    if cheap is not None and best.slope:
        values = values - best.slope * (cheap.log() if best.scale.logged else cheap)
    level = values[distances.argmin()]
    coordinates, modes = _compressed(values - level)
    weights, logged = best.inverse @ coordinates, best.scale.logged
    return Regression(
        best.kernel, points, spread, logged, best.slope, level, weights, modes, best.error
    )


def _error(fit: _Fit) -> float:
    return fit.error if math.isfinite(fit.error) else math.inf


def _trend(points: Tensor, basis: Tensor) -> Tensor:
    return torch.cat([points.new_ones(len(points), 1), points @ basis], 1)


def _whitener(rows: Tensor) -> Tensor:
    """Whitens by the rows' covariance plus the guide's, which is the identity."""
    covariance = rows.T @ rows / len(rows) + torch.eye(rows.shape[1]).to(rows)
    values, vectors = torch.linalg.eigh(covariance)
    return vectors / values.clamp(min=1).sqrt()


def _metrics(points: Tensor, spread: Tensor, values: Tensor, relevance: Tensor) -> list[Tensor]:
    """Guesses at the distance in which the simulator is equally smooth in all directions."""
    root = relevance.sqrt()[:, None]
    design = _trend(points, spread) * root
    normal = design.T @ design + 1e-6 * torch.eye(design.shape[1]).to(design)
    slopes = torch.linalg.solve(normal, design.T @ (values * root))[1:]
    sensitivities, directions = torch.linalg.eigh(slopes @ slopes.T)
    share = (sensitivities / sensitivities.sum().clamp(min=1e-300)).clamp(min=0) + 1e-3
    metrics = [torch.eye(points.shape[1]).to(points), spread, spread @ directions * share**0.25]
    lengths = [(points @ metric).square().sum(-1).median().sqrt() for metric in metrics]
    return [metric / length.clamp(min=1e-300) for metric, length in zip(metrics, lengths)]


def _scales(outputs: Tensor, cheap: Tensor | None, some: slice, relevance: Tensor) -> list[_Scale]:
    positive = bool((outputs > 0).all() and (cheap is None or (cheap > 0).all()))
    outputs, cheap = outputs[:, some], None if cheap is None else cheap[:, some]
    values, share = outputs.log() if positive else outputs, relevance / relevance.sum()
    spread = (share @ (values - share @ values).square()).sqrt()
    units = torch.where(spread > 0, 1 / spread, 0.0)
    if not positive:
        return [_Scale(False, outputs, cheap, units)]
    log_cheap = None if cheap is None else cheap.log()
    return [_Scale(False, outputs, cheap, units / outputs), _Scale(True, values, log_cheap, units)]


def _scored(kernel: _Kernel, inverse: Tensor, scale: _Scale, relevance: Tensor) -> _Fit:
    inverse_kernel = inverse[: len(relevance)]
    weights = (relevance / relevance.sum()).sqrt() / inverse_kernel.diagonal()

    def misses(values: Tensor) -> Tensor:
        return weights[:, None] * (inverse_kernel @ (values - values[0])) * scale.units

    errors, slope = misses(scale.values), 0.0
    if scale.guide is not None:
        # The best multiple of the cheap model. Where the trend explains both, that is arbitrary.
        own = misses(scale.guide)
        slope = float(((errors * own).sum() / (own.square().sum() + 1e-16)).clamp(-10, 10))
        # Asking the cheap model takes time, so it must earn its place.
        if (errors - slope * own).norm() > errors.norm() / 2:
            slope = 0.0
        errors = errors - slope * own
    return _Fit(float(errors.square().sum(0).mean().sqrt()), kernel, scale, slope, inverse)


def _compressed(values: Tensor) -> tuple[Tensor, Tensor | None]:
    """Many outputs as coordinates in their leading modes."""
    if values.shape[1] <= len(values):
        return values, None
    sizes = values.abs().amax(1, keepdim=True).clamp(min=1e-300)
    scale = (values / sizes).abs().amax(0).clamp(min=1e-300)
    balanced = values / sizes / scale
    energies, vectors = torch.linalg.eigh(balanced @ balanced.T)
    vectors = vectors[:, energies >= 1e-14 * energies[-1]]
    return vectors * sizes, vectors.T @ balanced * scale
