"""One figure for a fit: convergence, marginals, correlations and the most correlated pair."""

import re
import textwrap
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from ..fitting.history import Step
from .columns import Columns
from .extras import require

MAX_PANELS, COLUMNS = 12, 4
# The heat map shows this many entries, and the most correlated pair is sought among this many.
MAX_CORRELATED, MAX_SEARCHED = 16, 1000
# A forest plot labels up to this many entries, or this many if the user has chosen its site.
MAX_FOREST, MAX_CHOSEN_FOREST = 24, 150
# Entries whose medians follow each other this closely are drawn in order, as a series.
MIN_AUTOCORRELATION = 0.5


def plot_fit(
    history: Sequence[Step],
    sites: list[Columns],
    latents: Collection[str],
    title: str,
    *,
    are_chosen: bool,
) -> Any:
    """Correlations are of the continuous `latents` alone: other sites are functions of those."""
    pyplot = require("matplotlib.pyplot", "matplotlib")
    continuous = [site for site in sites if site.name in latents]
    most = MAX_CHOSEN_FOREST if are_chosen else MAX_FOREST
    if not are_chosen:
        sites = sorted(_with_loops_joined(sites), key=lambda site: site.width)
        title += f" {MAX_PANELS} of {len(sites):,} sites are shown." * (len(sites) > MAX_PANELS)
        sites = sites[:MAX_PANELS]
    painters = [_painter(site, most) for site in sites]
    needs = [0.7 + 0.15 * s.width if p is _forest else 0 for s, p in zip(sites, painters)]
    heights = [max(2.1, *needs[i : i + COLUMNS]) for i in range(0, len(sites), COLUMNS)]
    figure = pyplot.figure(figsize=(13, 4.4 + sum(heights)), layout="constrained")
    figure.suptitle(_as_text(textwrap.fill(title, 130)))
    pyplot.close(figure)  # A notebook shows it once, as the value of the cell.
    if not sites:
        _convergence(figure.subplots(), history)
        return figure
    top, bottom = figure.subfigures(2, height_ratios=[4.4, sum(heights)])
    convergence, correlations, pair = top.subplots(1, 3, gridspec_kw={"wspace": 0.08})
    _convergence(convergence, history)
    if sum(site.width for site in continuous) > 1:
        _dependence(correlations, pair, continuous)
    else:
        correlations.set_axis_off()
        pair.set_axis_off()
    shape = len(heights), min(len(sites), COLUMNS)
    panels = list(bottom.subplots(*shape, squeeze=False, height_ratios=heights).flat)
    for panel, site, paint in zip(panels, sites, painters):
        panel.set_title(_as_text(site.name))
        paint(panel, site.values.astype(float), list(map(_as_text, site.entries or [])))
    for panel in panels[len(sites) :]:
        panel.set_axis_off()
    return figure


def _as_text(label: str) -> str:
    return label.replace("$", r"\$")  # Names are not mathtext.


def _with_loops_joined(sites: list[Columns]) -> list[Columns]:
    """The numbers that a loop samples, such as x_0 to x_99, make one vector."""
    loops, joined = defaultdict(list), []
    for site in sites:
        match = re.fullmatch(r"(.*?)(\d+)(\W?)", site.name) if site.entries is None else None
        loops[f"{match[1]}*{match[3]}" if match else id(site)].append((site, match))
    for name, steps in loops.items():
        own, matches = zip(*steps)
        if len(steps) <= COLUMNS:  # These are more likely unrelated, as b1 and b2 are.
            joined += own
        else:
            values = np.hstack([site.values for site in own])
            joined.append(Columns(str(name), values, [match[2] for match in matches]))
    return joined


def _painter(site: Columns, most_labels: int) -> Any:
    if site.entries is None:
        return _histogram
    if len(site.entries) <= MAX_FOREST:
        return _forest
    medians = np.median(site.values, axis=0)
    medians = medians - medians.mean()
    if medians[1:] @ medians[:-1] >= MIN_AUTOCORRELATION * medians @ medians:
        return _band
    return _forest if len(site.entries) <= most_labels else _caterpillar


def _histogram(panel: Any, values: np.ndarray, entries: list[str]) -> None:
    column = values[:, 0]
    low, high = np.quantile(column, [0.001, 0.999], method="nearest")
    if (column == column.round()).all():  # Each whole number gets a bar of its own.
        low, high = low - 0.5, high + 0.5
        bins = min(round(high - low), 200)
    else:
        bins = 40
    panel.hist(column, bins, range=(low, high), density=True)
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
    labels = [entries[index] for index in ticks]
    slant = {"rotation": 25, "ha": "right"} if max(map(len, labels)) > 6 else {}
    panel.set_xticks(ticks, labels, fontsize=9, **slant)
    panel.set_ylabel("median and 90%")


def _caterpillar(panel: Any, values: np.ndarray, entries: list[str]) -> None:
    order = np.median(values, axis=0).argsort()
    _band(panel, values[:, order], [entries[index] for index in order])
    panel.set_xlabel(f"{len(entries):,} entries, sorted")


def _convergence(panel: Any, history: Sequence[Step]) -> None:
    steps = [step.step for step in history]
    panel.errorbar(steps, [s.elbo for s in history], [s.elbo_se for s in history], marker="o", ms=3)
    panel.set(xlabel="step", ylabel="ELBO of the guide", title="Convergence")
    low, high = panel.get_ylim()
    slack = max(1.0 - (high - low) / 2, 0)  # A change of far less than a nat should look small.
    panel.set_ylim(low - slack, high + slack)
    panel.locator_params(axis="x", integer=True, min_n_ticks=1)
    panel.ticklabel_format(axis="y", useOffset=False)


def _dependence(heat_map: Any, scatter: Any, sites: list[Columns]) -> None:
    """Entries are taken in turn: the first of each site that varies, then the second, and so on."""
    joined = np.hstack([site.values[:, :MAX_SEARCHED] for site in sites]).astype(float)
    names = [_as_text(row) for site in sites for row in site.rows[:MAX_SEARCHED]]
    ranks = np.concatenate([np.arange(site.width)[:MAX_SEARCHED] for site in sites])
    order = ranks.argsort(kind="stable")
    order = order[(joined != joined[0]).any(0)[order]][:MAX_SEARCHED]
    if len(order) < 2:
        return
    matrix = np.corrcoef(joined[:, order].T)
    shown = order[:MAX_CORRELATED].argsort()
    _heat_map(heat_map, matrix[np.ix_(shown, shown)], [names[index] for index in order[shown]])
    total = sum(site.width for site in sites)
    heat_map.set_title("Correlations" + f" ({len(shown)} of {total:,})" * (len(order) > len(shown)))
    # Entries that are tied, as two shares of a whole are, say nothing.
    strengths = np.triu(np.abs(matrix) * (np.abs(matrix) < 1 - 1e-6), 1)
    pair = np.unravel_index(strengths.argmax(), matrix.shape) if strengths.any() else (0, 1)
    i, j = order[list(pair)]
    scatter.scatter(joined[:1000, i], joined[:1000, j], s=3, alpha=0.3)
    scatter.set(
        xlabel=names[i], ylabel=names[j], title=f"Strongest correlation: {matrix[pair]:.2f}"
    )


def _heat_map(panel: Any, matrix: np.ndarray, labels: list[str]) -> None:
    image = panel.imshow(matrix, cmap="RdBu_r", vmin=-1, vmax=1)
    size = min(10, 150 / len(labels))
    panel.set_xticks(range(len(labels)), labels, rotation=45, ha="right", fontsize=size)
    panel.set_yticks(range(len(labels)), labels, fontsize=size)
    panel.figure.colorbar(image, ax=panel, shrink=0.8)
