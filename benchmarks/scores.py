"""How far a set of draws lies from a reference posterior."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

NUM_DRAWS = 8000


class Moments(NamedTuple):
    """A site's mean and standard deviation in the constrained space."""

    mean: np.ndarray
    sd: np.ndarray


class Errors(NamedTuple):
    """The worst |mean error| in reference sds, and the worst |log sd ratio|."""

    mean_error: float
    sd_error: float


def site_moments(draws: Mapping[str, ArrayLike]) -> dict[str, Moments]:
    """Reduce each site's draws, which run along the first axis."""
    arrays = {site: np.asarray(values).astype(np.float64) for site, values in draws.items()}
    return {site: Moments(x.mean(0), x.std(0, ddof=1)) for site, x in arrays.items()}


def write_moments(path: Path, moments: Mapping[str, Moments]) -> None:
    rounded = np.vectorize(lambda x: float(f"{x:.5g}"))
    stored = {
        s: {k: rounded(x).tolist() for k, x in m._asdict().items()} for s, m in moments.items()
    }
    path.write_text(json.dumps(stored) + "\n")


def read_moments(path: Path) -> dict[str, Moments]:
    """Read ``{site: {"mean": ..., "sd": ...}}``. Entries that are not dicts are notes."""
    sites = {site: m for site, m in json.loads(path.read_text()).items() if isinstance(m, dict)}
    return {site: Moments(np.array(m["mean"]), np.array(m["sd"])) for site, m in sites.items()}


def moment_errors(estimate: Mapping[str, Moments], reference: Mapping[str, Moments]) -> Errors:
    """Score every coordinate of the reference's sites; other sites are ignored."""
    mean, sd = _flatten([estimate[site] for site in reference])
    true_mean, true_sd = _flatten(list(reference.values()))
    # Some entries of a correlation factor are constants.
    mean, sd, true_mean, true_sd = (x[true_sd > 1e-12] for x in (mean, sd, true_mean, true_sd))
    with np.errstate(divide="ignore"):
        return Errors(_worst((mean - true_mean) / true_sd), _worst(np.log(sd / true_sd)))


def draw_errors(draws: Mapping[str, ArrayLike], reference: Mapping[str, Moments]) -> Errors:
    """Score draws given as ``{site: array or tensor of shape (n, *site shape)}``."""
    return moment_errors(site_moments(draws), reference)


def _flatten(sites: list[Moments]) -> Moments:
    return Moments(*(np.concatenate(parts, axis=None) for parts in zip(*sites, strict=True)))


def _worst(errors: np.ndarray) -> float:
    # A NaN would be skipped when the worst is taken over seeds.
    return float(np.where(np.isnan(errors), np.inf, np.abs(errors)).max())
