"""Hierarchical problems: radon and eight schools from posteriordb, and generated ones."""

from pathlib import Path

import numpy as np

from benchmarks.problems import Problem, posteriordb


def radon(root: Path, data_set: str) -> Problem:
    data = posteriordb.load_data(root, data_set)
    county = data["county_idx"].astype(np.int64) - 1
    return Problem("radon", (county, data["floor_measure"], data["log_radon"], int(data["J"])))


def centred_schools(root: Path) -> Problem:
    return posteriordb.load_problem(root, "eight_schools")._replace(model="centred_schools")


def generated_radon(groups: int) -> Problem:
    rng, group, x = _rows(groups, 10)
    y = rng.normal(rng.normal(1.5, 0.35, groups)[group] - 0.6 * x, 0.75)
    return Problem("radon", (group, x, y, groups))


def small_counts() -> Problem:
    """Three Poisson counts, mostly 0 to 2, in each of 100 groups."""
    rng, group, x = _rows(100, 3)
    y = rng.poisson(np.exp(rng.normal(-0.3, 0.8, 100)[group] + 0.4 * x))
    return Problem("grouped_counts", (group, x, y.astype(np.float64), 100))


def binary_pairs() -> Problem:
    """Two binary outcomes in each of 300 groups."""
    rng, group, x = _rows(300, 2)
    y = rng.logistic(size=len(x)) < rng.normal(0.3, 1.5, 300)[group] + 0.8 * x
    return Problem("grouped_binary", (group, x, y.astype(np.float64), 300))


def correlated_slopes() -> Problem:
    rng, group, x = _rows(40, 8)
    effects = rng.multivariate_normal([1.0, -0.5], [[1.0, 0.3], [0.3, 0.36]], 40)[group]
    return Problem("varying_slopes", (group, x, rng.normal(effects[:, 0] + effects[:, 1] * x), 40))


def crossed_effects() -> Problem:
    """Six of 12 items for each of 80 subjects, with a binary response."""
    rng, subject, _ = _rows(80, 6)
    item = np.concatenate([rng.permutation(12)[:6] for _ in range(80)])
    logits = rng.normal(0.2, 1.0, 80)[subject] + rng.normal(0.0, 0.8, 12)[item]
    y = rng.logistic(size=len(item)) < logits
    return Problem("crossed", (subject, item, y.astype(np.float64), 80, 12))


def _rows(groups: int, each: int) -> tuple[np.random.Generator, np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    return rng, np.repeat(np.arange(groups), each), rng.standard_normal(groups * each)
