"""Pictures of accuracy against simulator runs."""

from pathlib import Path

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

ROUNDOFF = 1e-14  # A smaller KL is noise, and a log axis cannot show one of zero.


def plot_curves(curves: pd.DataFrame, thresholds: dict[str, float], path: Path) -> None:
    """One panel a problem, with each method's median KL as a line and its worst seed dotted."""
    figure, panels = _panels(list(thresholds))
    curves = curves.assign(**curves[["median", "worst"]].clip(lower=ROUNDOFF))
    for index, (method, rows) in enumerate(curves.groupby("method", sort=False)):
        for problem, curve in rows.groupby("problem"):
            panels[problem].plot(curve["runs"], curve["median"], f"C{index}-", label=method)
            panels[problem].plot(curve["runs"], curve["worst"], f"C{index}:")
    for problem, panel in panels.items():
        panel.axhline(thresholds[problem], color="black", linestyle="--", linewidth=0.8)
        panel.set(ylabel="KL (median, and worst dotted)")
    _save(figure, path)


def plot_fits(fits: pd.DataFrame, path: Path) -> None:
    """One panel a problem and one marker a fit."""
    figure, panels = _panels(list(fits["problem"].unique()))
    fits = fits.assign(score=fits["score"].clip(lower=ROUNDOFF))
    for index, (method, rows) in enumerate(fits.groupby("method", sort=False)):
        for problem, seeds in rows.groupby("problem"):
            style = f"C{index}{'os^'[index]}"
            panels[problem].plot(seeds["runs"], seeds["score"], style, label=method, mfc="none")
    for panel in panels.values():
        panel.set(ylabel="score", xlim=(0, None))
    _save(figure, path)


def _panels(problems: list[str]) -> tuple[Figure, dict[str, Axes]]:
    columns = min(len(problems), 4)
    rows = -(-len(problems) // columns)
    figure = Figure(figsize=(max(3.6 * columns, 6), 3.4 * rows + 0.4), layout="constrained")
    panels = {}
    for position, problem in enumerate(problems, 1):
        panels[problem] = figure.add_subplot(rows, columns, position)
        panels[problem].set(title=problem, xlabel="simulator runs", yscale="log")
        panels[problem].grid(alpha=0.3)
    return figure, panels


def _save(figure: Figure, path: Path) -> None:
    lines = {line.get_label(): line for panel in figure.axes for line in panel.lines}
    named = [line for label, line in lines.items() if not label.startswith("_")]
    figure.legend(handles=named, loc="outside upper center", ncols=len(named))
    figure.savefig(path, dpi=150)
