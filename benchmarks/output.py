"""Where results go: raw rows to disk, progress to stderr and Markdown to stdout."""

import argparse
import sys
from collections.abc import Iterable
from pathlib import Path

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


def cell(value: object) -> str:
    if pd.isna(value):
        return "-"
    if isinstance(value, float):
        return f"{value:,.0f}" if 100 <= value < 1e6 else f"{value:.3g}"
    return str(value)
