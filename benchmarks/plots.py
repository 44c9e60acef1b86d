"""Pictures of the results."""

from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

_PANELS = {
    "median s": "first fit, median (s)",
    "mean error": "worst |mean error| (reference sds)",
    "sd error": "worst |log sd ratio|",
}


def plot_time_and_errors(summary: pd.DataFrame, path: Path) -> None:
    """One panel a score, one row a posterior and one marker a method."""
    figure = Figure(figsize=(13, 4.5), layout="constrained")
    panels = figure.subplots(1, len(_PANELS), sharey=True)
    methods = summary.groupby("method", sort=False)
    for panel, (column, label) in zip(panels, _PANELS.items(), strict=True):
        for (method, rows), marker in zip(methods, "o+s^DvP", strict=False):
            panel.plot(rows[column], rows["posterior"], marker, label=method, fillstyle="none")
        panel.set(xscale="log", xlabel=label)
        panel.grid(alpha=0.3)
    panels[0].invert_yaxis()
    figure.legend(handles=panels[0].lines, loc="outside upper center", ncols=len(methods))
    figure.savefig(path, dpi=150)
