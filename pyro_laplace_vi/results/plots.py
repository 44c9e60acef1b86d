"""One figure for a fit: convergence, marginals, correlations and the most correlated pair."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..fitting.history import Step
from .extras import require

MAX_MARGINALS = 12
MAX_CORRELATED = 30


def plot_fit(history: Sequence[Step], labels: list[str], draws: np.ndarray, title: str) -> Any:
    """`draws` has a column for each label."""
    pyplot = require("matplotlib.pyplot", "matplotlib")
    labels = [label.replace("$", r"\$") for label in labels]  # Names are not mathtext.
    count = min(len(labels), MAX_MARGINALS)
    rows = -(-count // 6)
    figure = pyplot.figure(figsize=(13, 4 + 1.8 * rows), layout="constrained")
    figure.suptitle(title)
    top, bottom = figure.subfigures(2, height_ratios=[4, 1.8 * rows])
    convergence, correlations, pair = top.subplots(1, 3, gridspec_kw={"wspace": 0.08})
    _convergence(convergence, history)
    matrix = np.atleast_2d(np.corrcoef(draws.T))
    _correlations(correlations, matrix, labels)
    _pair(pair, draws, matrix, labels)
    for position, panel in enumerate(bottom.subplots(rows, min(count, 6), squeeze=False).flat):
        if position >= count:
            panel.set_axis_off()
            continue
        column = draws[:, position]
        panel.hist(column, 40, range=tuple(np.quantile(column, [0.001, 0.999])), density=True)
        for level, style in zip(np.quantile(column, [0.05, 0.5, 0.95]), ":-:"):
            panel.axvline(level, color="black", linestyle=style, linewidth=1)
        panel.set(title=labels[position], yticks=[])
    pyplot.close(figure)  # A notebook shows it once, as the value of the cell.
    return figure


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
