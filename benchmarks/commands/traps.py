"""Whether `fit` escapes a simulator's false mode, and a region where the simulator fails."""

import warnings
from collections.abc import Iterator
from itertools import product
from typing import Any

import torch

from benchmarks.output import Record, collect, command_parser, print_table
from benchmarks.problems import dead_region
from benchmarks.problems.beacons import Beacons
from benchmarks.scores import NUM_DRAWS, draw_errors
from pyro_laplace_vi import Result, Simulator, fit

DTYPES = {"float32": torch.float32, "float64": torch.float64}
LEAST_MASS = 0.05
MAX_ERROR = 0.2


def main(argv: list[str]) -> None:
    parser = command_parser("traps", __doc__)
    parser.add_argument("--layouts", type=int, default=60, help="of the beacons (default: 60)")
    parser.add_argument("--seeds", type=int, default=100, help="of the dead region (default: 100)")
    parser.add_argument("--first", type=int, default=0, help="the first layout and seed")
    options = parser.parse_args(argv)
    runs = {"median runs": ("runs", "median"), "worst runs": ("runs", "max")}
    counts = {"fits": ("right", "size"), "right": ("right", "sum"), "warned": ("warned", "sum")}

    layouts = range(options.first, options.first + options.layouts)
    fits = collect(_beacons(layouts), options.out / "traps_beacons.json")
    silent = {"under 5% of the mass, silently": ("silent", "sum")}
    print_table("Beacons", fits.groupby("dtype").agg(**counts, **silent, **runs).reset_index())

    seeds = range(options.first, options.first + options.seeds)
    fits = collect(_dead_region(seeds), options.out / "traps_dead_region.json")
    errors = {"worst mean error": ("mean error", "max"), "worst sd error": ("sd error", "max")}
    print_table("Dead region", fits.groupby("dtype").agg(**counts, **errors, **runs).reset_index())


def _beacons(layouts: range) -> Iterator[Record]:
    for dtype, seed in product(DTYPES, layouts):
        result, warned = _fit(dtype, seed, problem := Beacons.random(seed))
        mass = problem.mass_near(result.guide.median()["place"])
        yield {
            "dtype": dtype,
            "seed": seed,
            "runs": result.num_runs,
            "mass": mass,
            "right": mass > 0.5,
            "warned": warned,
            "silent": mass < LEAST_MASS and not warned,
        }


def _dead_region(seeds: range) -> Iterator[Record]:
    for dtype in DTYPES:
        for seed in seeds:
            result, warned = _fit(dtype, seed, dead_region)
            errors = draw_errors(result.sample(NUM_DRAWS), {"x": dead_region.moments()})
            yield {
                "dtype": dtype,
                "seed": seed,
                "runs": result.num_runs,
                "mean error": errors[0],
                "sd error": errors[1],
                "right": result.converged and max(errors) < MAX_ERROR,
                "warned": warned,
            }


def _fit(dtype: str, seed: int, problem: Any) -> tuple[Result, bool]:
    """The result, and whether it came with a warning other than the count of failed runs."""
    torch.set_default_dtype(DTYPES[dtype])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        warnings.simplefilter("ignore", RuntimeWarning)
        result = fit(problem.model, Simulator(problem.solver), seed=seed, progress=False)
    return result, bool(caught)
