"""Read data and reference draws from a copy of posteriordb."""

import json
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.problems import Problem
from benchmarks.scores import Moments, site_moments

Data = dict[str, np.ndarray]
Args = tuple[np.ndarray, ...]


def _with_intercept(*columns: np.ndarray) -> np.ndarray:
    return np.column_stack([np.ones_like(columns[0]), *columns])


def _kidiq_args(data: Data) -> Args:
    school, iq = data["mom_hs"], data["mom_iq"]
    return _with_intercept(school, iq, school * iq), data["kid_score"]


def _diamonds_args(data: Data) -> Args:
    x = data["X"][:, 1:]
    return x - x.mean(0), data["Y"]


def _ark_args(data: Data) -> Args:
    y, order = data["y"], int(data["K"])
    return np.column_stack([y[order - lag : -lag] for lag in range(1, order + 1)]), y[order:]


def _mesquite_args(data: Data) -> Args:
    sizes = ("diam1", "diam2", "canopy_height", "total_height", "density")
    logs = [np.log(data[size]) for size in sizes]
    return _with_intercept(*logs, data["group"]), np.log(data["weight"])


class _Entry(NamedTuple):
    posterior: str  # posteriordb's name: "<data set>-<model>"
    make_args: Callable[[Data], Args]


POSTERIORS = {
    "kidiq": _Entry("kidiq-kidscore_interaction", _kidiq_args),
    "sblrc": _Entry("sblrc-blr", lambda data: (data["X"], data["y"])),
    "diamonds": _Entry("diamonds-diamonds", _diamonds_args),
    "ark": _Entry("arK-arK", _ark_args),
    "mesquite": _Entry("mesquite-logmesquite", _mesquite_args),
    "garch": _Entry("garch-garch11", lambda data: (data["sigma1"], data["y"])),
    "eight_schools": _Entry(
        "eight_schools-eight_schools_noncentered", lambda data: (data["sigma"], data["y"])
    ),
}


def load_problem(root: Path, name: str) -> Problem:
    """The arguments of the model called ``name``, a key of ``POSTERIORS``."""
    entry = POSTERIORS[name]
    data_set, _ = entry.posterior.split("-")
    return Problem(name, entry.make_args(load_data(root, data_set)))


def load_data(root: Path, data_set: str) -> Data:
    raw = _read_json(root, "data/data", data_set)
    return {key: np.array(value, dtype=np.float64) for key, value in raw.items()}


def load_reference(root: Path, name: str) -> dict[str, Moments]:
    """Each site's moments over all the reference chains. ``name`` may be posteriordb's own."""
    posterior = POSTERIORS[name].posterior if name in POSTERIORS else name
    chains = _read_json(root, "reference_posteriors/draws/draws", posterior)
    draws = {}
    for site in dict.fromkeys(column.partition("[")[0] for column in chains[0]):
        # A vector is stored as the columns "site[1]", "site[2]", ... in that order.
        columns = [column for column in chains[0] if column.startswith(f"{site}[")]
        draws[site] = np.concatenate(
            [np.transpose([c[column] for column in columns] or c[site]) for c in chains]
        )
    return site_moments(draws)


def _read_json(root: Path, folder: str, name: str) -> Any:
    with zipfile.ZipFile(Path(root, "posterior_database", folder, f"{name}.json.zip")) as archive:
        return json.loads(archive.read(f"{name}.json"))
