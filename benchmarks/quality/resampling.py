"""Worst errors over 10 seeds, with and without resampling."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.output import Record
from benchmarks.problems.in_pyro import load_posterior
from benchmarks.quality.fits import fresh_fit
from benchmarks.scores import NUM_DRAWS, draw_errors

SEEDS = 10


def rows(root: Path) -> Iterator[Record]:
    for name in ("mesquite", "garch"):
        model, args, reference = load_posterior(root, name)
        results = [fresh_fit(model, args, seed) for seed in range(SEEDS)]
        for resample in (False, True):
            draws = (result.sample(NUM_DRAWS, resample=resample) for result in results)
            mean, sd = map(max, zip(*(draw_errors(each, reference) for each in draws)))
            yield {"posterior": name, "resample": resample, "mean error": mean, "sd error": sd}
