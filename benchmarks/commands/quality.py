"""Whether fits can be trusted: the check, ELBOs, units, subsampling, import time."""

from pathlib import Path

import torch

from benchmarks.output import collect, command_parser, print_table
from benchmarks.quality import check, elbo, import_time, subsampling, units

# Each module's docstring is its table's title.
TABLES = {
    "check": (check, lambda options: check.rows(options.posteriordb, options.seeds)),
    "elbo": (elbo, lambda options: elbo.rows(options.posteriordb)),
    "units": (units, lambda options: units.rows(options.posteriordb)),
    "subsampling": (subsampling, lambda _: subsampling.rows()),
    "import": (import_time, lambda _: import_time.rows()),
}


def main(argv: list[str]) -> None:
    parser = command_parser("quality", __doc__)
    parser.add_argument("posteriordb", type=Path, help="the folder that holds posterior_database/")
    parser.add_argument("--seeds", type=int, default=20, help="for the check (default: 20)")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    options = parser.parse_args(argv)
    if not (options.posteriordb / "posterior_database").is_dir():
        parser.error(f"{options.posteriordb} has no posterior_database/ folder")

    for name in options.tables:
        torch.set_default_dtype(torch.float64)
        module, rows = TABLES[name]
        table = collect(rows(options), options.out / f"quality_{name}.json")
        print_table(module.__doc__.rstrip("."), table)
