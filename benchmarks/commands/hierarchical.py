"""Plain `fit` on centred hierarchical models beside NUTS, and as the groups multiply."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from benchmarks import cache
from benchmarks.measure import Job, measure
from benchmarks.methods import METHODS, PLAIN_FIT
from benchmarks.output import Record, collect, command_parser, print_table
from benchmarks.problems import Problem, grouped
from benchmarks.problems.posteriordb import load_reference
from benchmarks.scores import Moments

PEER, LONG_NUTS, UNREFINED = "numpyro-nuts", "numpyro-nuts-long", "nested-unrefined"


def main(argv: list[str]) -> None:
    parser = command_parser("hierarchical", __doc__)
    parser.add_argument("posteriordb", type=Path, help="the folder that holds posterior_database/")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--only", nargs="+")
    parser.add_argument("--groups", nargs="*", type=int, default=[1000, 10_000, 100_000])
    options = parser.parse_args(argv)
    problems = _problems(options.posteriordb)
    chosen = {name: problems[name] for name in options.only or problems}

    runs = collect(_run(chosen, options), options.out / "hierarchical.json")
    columns = {"seconds": "median", "mean_error": "max", "sd_error": "max", "converged": "sum"}
    table = runs.groupby(["problem", "method"], sort=False).agg(columns).reset_index()
    ours = table[table["method"] == PLAIN_FIT].set_index("problem")["seconds"]
    table.insert(3, "time / ours", table["seconds"] / table["problem"].map(ours))
    print_table("First fit in a fresh process, and worst errors over seeds", table)
    if options.groups:
        sizes = collect(_scale(options.groups), options.out / "groups.json")
        sizes["growth"] = sizes["seconds"] / sizes["seconds"].shift()
        print_table(
            "Radon with 10 rows a group",
            sizes[["groups", "status", "seconds", "growth", "peak_gb"]],
        )


def _problems(root: Path) -> dict[str, Callable[[], Problem]]:
    return {
        "radon_mn": partial(grouped.radon, root, "radon_mn"),
        "radon_all": partial(grouped.radon, root, "radon_all"),
        "eight_schools": partial(grouped.centred_schools, root),
        "small_counts": grouped.small_counts,
        "correlated_slopes": grouped.correlated_slopes,
        "crossed_effects": grouped.crossed_effects,
        "binary_pairs": grouped.binary_pairs,
    }


def _run(problems: dict[str, Callable[[], Problem]], options: Namespace) -> Iterator[Record]:
    for name, load in problems.items():
        reference = _reference(name, load, options)
        for method in [PLAIN_FIT, *[UNREFINED] * (name in ("small_counts", "binary_pairs")), PEER]:
            for seed in range(options.seeds if METHODS[method].is_ours else 1):
                yield {
                    "problem": name,
                    "method": method,
                    **measure(Job(load, method, seed)).record(reference),
                }


def _reference(name: str, load: Callable[[], Problem], options: Namespace) -> dict[str, Moments]:
    if name == "eight_schools":
        return load_reference(options.posteriordb, name)
    return cache.reference(name, lambda: measure(Job(load, LONG_NUTS, seed=1)).moments)


def _scale(sizes: list[int]) -> Iterator[Record]:
    for groups in sizes:
        job = Job(partial(grouped.generated_radon, groups), PLAIN_FIT)
        yield {"groups": groups, **measure(job).record(None)}
