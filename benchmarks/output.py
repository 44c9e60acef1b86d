"""Where results go: raw rows to disk, progress to stderr and Markdown to stdout."""

import argparse
import sys
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd

Record = dict[str, object]


def command_parser(name: str, description: str | None) -> argparse.ArgumentParser:
    """A sub-command's parser, with the ``--out`` that all of them take."""
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks {name}", description=description)
    default = Path(__file__).parent / "results"
    parser.add_argument("--out", type=Path, default=default, help="default: benchmarks/results")
    return parser


def collect(records: Iterable[Record], path: Path) -> pd.DataFrame:
    """Save after every record, so that an interrupted run keeps what it has measured."""
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = []
    for record in records:
        rows.append(record)
        pd.DataFrame(rows).to_json(path, orient="records", indent=1)
        print(*(f"{key}={cell(value)}" for key, value in record.items()), file=sys.stderr)
    return pd.DataFrame(rows)


def print_table(title: str, table: pd.DataFrame) -> None:
    markdown = table.map(cell).to_markdown(index=False, disable_numparse=True)
    print(f"### {title}\n\n{markdown}\n")


def summarise_seeds(runs: pd.DataFrame, keys: list[str], *medians: str) -> pd.DataFrame:
    """Each group's median seconds and other ``medians``, with its worst errors and memory."""
    columns = dict.fromkeys(["seconds", *medians], "median")
    columns |= dict.fromkeys(["mean_error", "sd_error", "peak_gb"], "max")
    columns |= {"warned": count_true, "status": lambda statuses: ", ".join(statuses.unique())}
    groups = runs.groupby(keys, sort=False)
    summary = groups.agg(columns)
    errors = summary.apply("{0.mean_error:.2f} / {0.sd_error:.2f}".format, axis=1)
    # A run that failed has no time, and the errors of the other runs must not hide it.
    return summary.assign(errors=errors.where(groups["seconds"].count() == groups.size(), "failed"))


def count_true(flags: pd.Series) -> str:
    return f"{flags.eq(True).sum()}/{len(flags)}" if flags.notna().any() else "-"


def geometric_mean(ratios: pd.Series) -> float:
    return float(np.exp(np.log(ratios).mean()))


def cell(value: object) -> str:
    if pd.isna(value):
        return "-"
    if isinstance(value, float):
        return f"{value:,.0f}" if 100 <= value < 1e6 else f"{value:.3g}"
    return str(value)
