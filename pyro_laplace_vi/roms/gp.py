"""The default ROM: a Gaussian process with a linear trend, shared by all outputs."""

import math
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

# In units of the typical distance between two runs.
LENGTHS = (0.5, 1.0, 2.0, 4.0, 8.0)
NUGGETS = (1e-9, 1e-6, 1e-4, 1e-2, 1.0, 100.0)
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

    def features(self, left: Tensor, points: Tensor, rows: Tensor | None) -> Tensor:
        """The covariances with the values at `points`, and with the slopes at some of those."""
        values = self(left, points)
        if rows is None:
            return values
        slopes = values[:, rows, None] * self._pulls(left, points[rows])
        return torch.cat([values, slopes.flatten(1)], 1)

    def matrix(self, points: Tensor, rows: Tensor | None) -> Tensor:
        """The covariances among those values and slopes, with the nugget."""
        matrix = self.features(points, points, rows)
        if rows is not None:
            own, stiffness = points[rows], self.metric @ self.metric.T / self.length**2
            pulls = self._pulls(own, own)
            blocks = self(own, own)[..., None, None] * (
                stiffness - pulls[..., None] * pulls[:, :, None]
            )
            corner = blocks.transpose(1, 2).flatten(2).flatten(0, 1)
            matrix = torch.cat([matrix, torch.cat([matrix[:, len(points) :].T, corner], 1)])
        return matrix + self.nugget * matrix.diagonal().diag()

    def _pulls(self, left: Tensor, right: Tensor) -> Tensor:
        stiffness = self.metric @ self.metric.T / self.length**2
        return (left @ stiffness)[:, None] - right @ stiffness


class Slopes(NamedTuple):
    """Known derivatives of the outputs at some of the points."""

    rows: Tensor
    values: Tensor
    """By row, coordinate and output."""


class _Scale(NamedTuple):
    """One way to present the outputs to the GP."""

    logged: bool
    values: Tensor
    """A row for each point, and then for each slope."""
    guide: Tensor | None
    """A cheap model's outputs on the same scale."""
    units: Tensor
    """Turns an error in `values` into a share of the outputs' spread."""
    sizes: Tensor | float
    """What an error is divided by first, so that one in raw values compares with one in logs."""


class _Fit(NamedTuple):
    error: float
    kernel: _Kernel
    scale: _Scale
    slope: float
    inverse: Tensor
    left_out: Tensor
    """Maps the values to the error in each one, were its run left out."""


@dataclass(frozen=True, eq=False)
class Regression:
    """outputs = slope * cheap outputs + trend + kernel part, on a raw or a log scale."""

    kernel: _Kernel
    points: Tensor
    slope_rows: Tensor | None
    trend_basis: Tensor
    logged: bool
    slope: float
    level: Tensor
    weights: Tensor
    misses: Tensor
    modes: Tensor | None
    error: float
    """The leave-one-out error near the guide, as a share of the outputs' spread there."""

    def __call__(self, points: Tensor, cheap: Tensor | None = None) -> Tensor:
        features = self.kernel.features(points, self.points, self.slope_rows)
        values = torch.cat([features, _trend(points, self.trend_basis)], 1) @ self.weights
        values = self.level + (values if self.modes is None else values @ self.modes)
        if cheap is not None and self.slope:
            values = values + self.slope * (cheap.log() if self.logged else cheap)
        return values.exp() if self.logged else values

    def residuals(self) -> Tensor:
        """The leave-one-out error at each of its points, on its own scale."""
        return self.misses if self.modes is None else self.misses @ self.modes


def regress(
    points: Tensor,
    outputs: Tensor,
    cheap: Tensor | None = None,
    near: int = NEAR_RUNS,
    slopes: Slopes | None = None,
    *,
    may_log: bool = True,
) -> Regression:
    """Fit outputs at points that the guide has whitened, choosing all else by leave-one-out error.

    :param cheap: Another model's outputs at the points. Only the discrepancy is then learned.
    :param near: The hyperparameters are chosen for this many runs nearest to the guide, and less
        for the rest.
    :param slopes: They cannot be combined with a cheap model.
    """
    distances = points.square().sum(-1)
    reach = distances.kthvalue(min(near, len(points))).values.clamp(min=1e-300)
    relevance = (distances / reach).clamp(min=1) ** -3
    # All outputs share the hyperparameters, so a few hundred of them are enough to choose by.
    some = slice(None, None, math.ceil(outputs.shape[1] / 256))
    scales, rows = _scales(outputs, cheap, slopes, some, relevance), slopes and slopes.rows
    scales = scales if may_log else scales[:1]
    if len(scales[0].values) < points.shape[1] + 3:  # Too few to choose by.
        scales = scales[-1:]  # Logs keep outputs positive.
    spread = _whitener(points - points.mean(0))
    trend = _trend(points, spread)
    if rows is not None:
        trend = torch.cat([trend, torch.nn.functional.pad(spread, (1, 0)).repeat(len(rows), 1)])
        relevance = torch.cat(
            [relevance, relevance[rows].repeat_interleave(len(spread)) / len(spread)]
        )

    def tried(kernel: _Kernel) -> _Fit:
        ridge = -TREND_PRECISION * torch.eye(trend.shape[1]).to(points)
        system, size = torch.block_diag(kernel.matrix(points, rows), ridge), len(trend)
        system[:size, size:], system[size:, :size] = trend, trend.T
        inverse = torch.linalg.inv_ex(system).inverse[:, :size]
        left_out = _left_out(inverse[:size], len(points), rows)
        fits = (_scored(kernel, inverse, left_out, scale, relevance) for scale in scales)
        return min(fits, key=_error)

    metrics = _metrics(points, spread, trend, scales[-1], relevance)
    best = min((tried(_Kernel(m, 2.0, NUGGETS[1])) for m in metrics), key=_error)
    # A solver that has slopes is smooth, and its large system is slow to invert.
    for name, options in {"length": LENGTHS, "nugget": NUGGETS[: 3 if slopes else None]}.items():
        kernels = (best.kernel._replace(**{name: option}) for option in options)  # type: ignore[arg-type]
        others = [kernel for kernel in kernels if kernel[1:] != best.kernel[1:]]
        best = min(chain([best], map(tried, others)), key=_error)
    logged = best.scale.logged
    values = outputs.log() if logged else outputs
    if cheap is not None and best.slope:
        values = values - best.slope * (cheap.log() if logged else cheap)
    level = values[distances.argmin()]
    coordinates, modes = _compressed(_stacked(values - level, outputs, slopes, logged))
    weights, misses = best.inverse @ coordinates, best.left_out[: len(points)] @ coordinates
    return Regression(
        best.kernel,
        points,
        rows,
        spread,
        logged,
        best.slope,
        level,
        weights,
        misses,
        modes,
        best.error,
    )


def _stacked(values: Tensor, outputs: Tensor, slopes: Slopes | None, logged: bool) -> Tensor:
    """The values, and below them the slopes on the same scale."""
    if slopes is None:
        return values
    own = slopes.values / outputs[slopes.rows, None] if logged else slopes.values
    return torch.cat([values, own.flatten(0, 1)])


def _left_out(inverse: Tensor, count: int, rows: Tensor | None) -> Tensor:
    """A run is left out together with its slopes."""
    left_out = inverse / inverse.diagonal()[:, None]
    if rows is not None:
        slopes = torch.arange(count, len(inverse), device=rows.device).view(len(rows), -1)
        own = torch.cat([rows[:, None], slopes], 1)
        blocks = torch.linalg.inv_ex(inverse[own[..., None], own[:, None]]).inverse
        left_out[own] = blocks @ inverse[own]
    return left_out


def _error(fit: _Fit) -> float:
    return fit.error if math.isfinite(fit.error) else math.inf


def _trend(points: Tensor, basis: Tensor) -> Tensor:
    return torch.cat([points.new_ones(len(points), 1), points @ basis], 1)


def _whitener(rows: Tensor) -> Tensor:
    """Whitens by the rows' covariance plus the guide's, which is the identity."""
    covariance = rows.T @ rows / len(rows) + torch.eye(rows.shape[1]).to(rows)
    values, vectors = torch.linalg.eigh(covariance)
    return vectors / values.clamp(min=1).sqrt()


def _metrics(
    points: Tensor, spread: Tensor, trend: Tensor, scale: _Scale, relevance: Tensor
) -> list[Tensor]:
    """Guesses at the distance in which the simulator is equally smooth in all directions."""
    root, values = relevance.sqrt()[:, None], scale.values * scale.units
    design = trend * root
    normal = design.T @ design + 1e-6 * torch.eye(design.shape[1]).to(design)
    slopes = torch.linalg.solve(normal, design.T @ (values * root))[1:]
    sensitivities, directions = torch.linalg.eigh(slopes @ slopes.T)
    share = (sensitivities / sensitivities.sum().clamp(min=1e-300)).clamp(min=0) + 1e-3
    metrics = [torch.eye(points.shape[1]).to(points), spread, spread @ directions * share**0.25]
    lengths = [(points @ metric).square().sum(-1).median().sqrt() for metric in metrics]
    return [metric / length.clamp(min=1e-300) for metric, length in zip(metrics, lengths)]


def _scales(
    outputs: Tensor, cheap: Tensor | None, slopes: Slopes | None, some: slice, relevance: Tensor
) -> list[_Scale]:
    positive = bool((outputs > 0).all() and (cheap is None or (cheap > 0).all()))
    outputs, cheap = outputs[:, some], None if cheap is None else cheap[:, some]
    slopes = slopes and slopes._replace(values=slopes.values[..., some])
    values, share = outputs.log() if positive else outputs, relevance / relevance.sum()
    spread = (share @ (values - share @ values).square()).sqrt()
    units = torch.where(spread > 0, 1 / spread, 0.0)
    raw = _stacked(outputs - outputs[0], outputs, slopes, False)
    if not positive:
        return [_Scale(False, raw, cheap, units, 1.0)]
    logs = _stacked(values - values[0], outputs, slopes, True)
    log_cheap = None if cheap is None else cheap.log()
    sizes = (
        outputs
        if slopes is None
        else torch.cat([outputs, outputs[slopes.rows].repeat_interleave(slopes.values.shape[1], 0)])
    )
    return [_Scale(False, raw, cheap, units, sizes), _Scale(True, logs, log_cheap, units, 1.0)]


def _scored(
    kernel: _Kernel, inverse: Tensor, left_out: Tensor, scale: _Scale, relevance: Tensor
) -> _Fit:
    weights = (relevance / relevance.sum()).sqrt()[:, None] * scale.units / scale.sizes
    errors, slope = weights * (left_out @ scale.values), 0.0
    if scale.guide is not None:
        # The best multiple of the cheap model. Where the trend explains both, that is arbitrary.
        own = weights * (left_out @ (scale.guide - scale.guide[0]))
        slope = float(((errors * own).sum() / (own.square().sum() + 1e-16)).clamp(-10, 10))
        # Asking the cheap model takes time, so it must earn its place.
        if (errors - slope * own).norm() > errors.norm() / 2:
            slope = 0.0
        errors = errors - slope * own
    return _Fit(
        float(errors.square().sum(0).mean().sqrt()), kernel, scale, slope, inverse, left_out
    )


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
