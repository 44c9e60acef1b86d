"""One figure for a fit: convergence, marginals, correlations and the most correlated pair."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from ..fitting.history import Step
from .extras import require
from .labels import Labels

MAX_PANELS, COLUMNS = 12, 4
MAX_CORRELATED = 16
# More entries than this cannot be labelled one by one.
MAX_FOREST = 24


def plot_fit(history: Sequence[Step], draws: dict[str, Tensor], labels: Labels, title: str) -> Any:
    pyplot = require("matplotlib.pyplot", "matplotlib")
    columns = {name: v.reshape(len(v), -1).double().cpu().numpy() for name, v in draws.items()}
    widths = [values.shape[1] for values in columns.values()]
    heights = [
        max(1.8, *(0.7 + 0.17 * n for n in widths[i : i + COLUMNS] if n <= MAX_FOREST), 0)
        for i in range(0, len(widths), COLUMNS)
    ]
    figure = pyplot.figure(figsize=(13, 4.4 + sum(heights)), layout="constrained")
    figure.suptitle(title)
    top, bottom = figure.subfigures(2, height_ratios=[4.4, sum(heights)])
    convergence, correlations, pair = top.subplots(1, 3, gridspec_kw={"wspace": 0.08})
    _convergence(convergence, history)
    leading, names = _leading_entries(draws, columns, labels)
    matrix = np.atleast_2d(np.corrcoef(leading.T))
    _correlations(correlations, matrix, names)
    _pair(pair, leading, matrix, names)
    shape = len(heights), min(len(widths), COLUMNS)
    panels = list(bottom.subplots(*shape, squeeze=False, height_ratios=heights).flat)
    for panel, (name, values) in zip(panels, columns.items()):
        panel.set_title(_as_text(name))
        if values.shape[1] == 1:
            _histogram(panel, values[:, 0])
        else:
            entries = list(map(_as_text, labels.along(name, draws[name].shape[1:])))
            (_forest if len(entries) <= MAX_FOREST else _band)(panel, values, entries)
    for panel in panels[len(widths) :]:
        panel.set_axis_off()
    pyplot.close(figure)  # A notebook shows it once, as the value of the cell.
    return figure


def _as_text(label: str) -> str:
    return label.replace("$", r"\$")  # Names are not mathtext.


def _leading_entries(
    draws: dict[str, Tensor], columns: dict[str, np.ndarray], labels: Labels
) -> tuple[np.ndarray, list[str]]:
    """The first entry of each site that varies, then the second, and so on, with their labels."""
    joined, names = np.concatenate(list(columns.values()), 1), labels.rows(draws)
    ranks = np.concatenate([np.arange(values.shape[1]) for values in columns.values()])
    order = ranks.argsort(kind="stable")
    chosen = np.sort(order[(joined != joined[0]).any(0)[order]][:MAX_CORRELATED])
    return joined[:, chosen], [_as_text(names[index]) for index in chosen]


def _histogram(panel: Any, column: np.ndarray) -> None:
    panel.hist(column, 40, range=tuple(np.quantile(column, [0.001, 0.999])), density=True)
    for level, style in zip(np.quantile(column, [0.05, 0.5, 0.95]), ":-:"):
        panel.axvline(level, color="black", linestyle=style, linewidth=1)
    panel.set_yticks([])


def _forest(panel: Any, values: np.ndarray, entries: list[str]) -> None:
    low, lower, median, upper, high = np.quantile(values, [0.05, 0.25, 0.5, 0.75, 0.95], axis=0)
    rows = np.arange(len(entries))
    panel.hlines(rows, low, high, linewidth=1)
    panel.hlines(rows, lower, upper, linewidth=3)
    panel.plot(median, rows, "ko", markersize=3)
    panel.set_yticks(rows, entries, fontsize=9)
    panel.set(ylim=(len(entries) - 0.5, -0.5), xlabel="median, 50% and 90%")


def _band(panel: Any, values: np.ndarray, entries: list[str]) -> None:
    low, median, high = np.quantile(values, [0.05, 0.5, 0.95], axis=0)
    steps = np.arange(len(entries))
    panel.fill_between(steps, low, high, alpha=0.3, step="mid", linewidth=0)
    panel.step(steps, median, where="mid", linewidth=1)
    ticks = np.linspace(0, len(entries) - 1, 4).round().astype(int)
    panel.set_xticks(ticks, [entries[index] for index in ticks], fontsize=9)
    panel.set_ylabel("median and 90%")


def _convergence(panel: Any, history: Sequence[Step]) -> None:
    steps = [step.step for step in history]
    panel.errorbar(steps, [s.elbo for s in history], [s.elbo_se for s in history], marker="o", ms=3)
    panel.set(xlabel="step", ylabel="ELBO", title="Convergence")
    low, high = panel.get_ylim()
    slack = max(0.5 - (high - low) / 2, 0)  # A change of far less than a nat should look small.
    panel.set_ylim(low - slack, high + slack)
    panel.locator_params(axis="x", integer=True)
    panel.ticklabel_format(axis="y", useOffset=False)
    twin = panel.twinx()
    twin.semilogy(steps, [step.remaining for step in history], color="grey", linestyle=":")
    twin.set_ylabel("distance left, in sds (dotted)")


def _correlations(panel: Any, matrix: np.ndarray, labels: list[str]) -> None:
    image = panel.imshow(matrix, cmap="RdBu_r", vmin=-1, vmax=1)
    size = min(10, 170 / len(labels))
    panel.set_xticks(range(len(labels)), labels, rotation=90, fontsize=size)
    panel.set_yticks(range(len(labels)), labels, fontsize=size)
    panel.set_title("Correlations")
    panel.figure.colorbar(image, ax=panel, shrink=0.8)


def _pair(panel: Any, draws: np.ndarray, matrix: np.ndarray, labels: list[str]) -> None:
    if len(labels) < 2:
        panel.set_axis_off()
        return
    rows, cols = np.triu_indices(len(labels), 1)
    strongest = np.abs(matrix[rows, cols]).argmax()
    i, j = rows[strongest], cols[strongest]
    points = draws[:, [i, j]]
    panel.scatter(*points[:1000].T, s=3, alpha=0.3)
    angles, r = np.linspace(0, 2 * np.pi, 200), np.arccos(np.clip(matrix[i, j], -1, 1))
    circle = np.column_stack([np.cos(angles), np.cos(angles + r)])
    for sds in (1, 2):
        panel.plot(*(points.mean(0) + sds * points.std(0) * circle).T, color="black", linewidth=1)
    panel.set(xlabel=labels[i], ylabel=labels[j], title="Most correlated pair: 1 and 2 sds")
