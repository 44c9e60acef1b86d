"""Data for posteriors that no Gaussian fits. The models are in ``pyro_shapes``."""

from pathlib import Path

import numpy as np

from benchmarks.problems import Problem
from benchmarks.problems.posteriordb import Data, load_data

Args = tuple[np.ndarray | int, ...]


def load_problem(root: Path, name: str) -> Problem:
    """The arguments of the model called ``name``, one of ``SHAPES``."""
    if name in _GENERATED:
        args = tuple(array.astype(np.float64) for array in _GENERATED[name]())
    else:
        data_set, make_args = _FROM_POSTERIORDB[name]
        args = make_args(load_data(root, data_set))
    return Problem(name, args, "shapes")


def _robust() -> Args:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(60, 3))
    return x, 1 + x @ [1, -0.5, 0] + 0.5 * rng.standard_t(4, 60)


def _emax() -> Args:
    dose = np.repeat([0, 0.5, 1, 2, 4], 6)
    return dose, 1 + 4 * dose / (3 + dose) + 0.5 * np.random.default_rng(1).normal(size=30)


def _horseshoe() -> Args:
    rng = np.random.default_rng(2)
    x = rng.normal(size=(100, 40))
    return x, x[:, :4] @ [2, -1.5, 1, 0.4] + rng.normal(size=100)


def _two_decays() -> Args:
    t = np.linspace(0.1, 6, 25)
    noise = 0.05 * np.random.default_rng(4).normal(size=25)
    return t, 2 * np.exp(-1.5 * t) + np.exp(-0.4 * t) + noise


def _truncated_poisson() -> Args:
    rates = np.array([3.0, 0.01, 1.5, 2.0, 4.0, 1.2])[:, None]
    levels = np.random.default_rng(4).uniform(np.exp(-rates), 1, (6, 15))
    # This inverts the distribution function. Every level lies above the mass at zero.
    masses = np.exp(-rates) * np.cumprod(rates / np.arange(1, 40), axis=1)
    totals = np.exp(-rates) + masses.cumsum(1)
    return (1 + (totals[:, None] < levels[..., None]).sum(-1),)


def _von_mises() -> Args:
    return (np.random.default_rng(6).vonmises(3.1, 3.0, 30),)


def _sparse_dirichlet() -> Args:
    rng = np.random.default_rng(7)
    return (rng.multinomial(20, rng.dirichlet(np.ones(30))),)


def _latent_ar1() -> Args:
    rng = np.random.default_rng(9)
    lag = np.abs(np.arange(40)[:, None] - np.arange(40))
    return (2 + np.linalg.cholesky(0.8**lag) @ rng.normal(size=40) + rng.normal(0, 0.5, 40),)


def _changepoint() -> Args:
    t = np.arange(100)
    return t, np.random.default_rng(12).poisson(np.where(t < 40, 3.0, 1.0))


def _binary_panel() -> Args:
    rng = np.random.default_rng(14)
    treated, visit = np.arange(150)[:, None] % 2, np.arange(7)
    logits = -1 - 0.7 * treated - 0.8 * visit + rng.normal(0, 4, (150, 1))
    return treated, visit, rng.binomial(1, 1 / (1 + np.exp(-logits)))


def _gp_pois_regr(data: Data) -> Args:
    return (data["x"][:, None] - data["x"]) ** 2, data["k"]


def _one_compartment(data: Data) -> Args:
    return int(data["D"]), int(data["V"]), data["C_hat"]


def _pilots(data: Data) -> Args:
    group, scenario = (data[key].astype(np.int64) - 1 for key in ("group_id", "scenario_id"))
    return group, scenario, data["y"], int(data["n_groups"]), int(data["n_scenarios"])


_GENERATED = {
    "robust": _robust,
    "emax": _emax,
    "horseshoe": _horseshoe,
    "two_decays": _two_decays,
    "truncated_poisson": _truncated_poisson,
    "von_mises": _von_mises,
    "sparse_dirichlet": _sparse_dirichlet,
    "latent_ar1": _latent_ar1,
    "changepoint": _changepoint,
    "binary_panel": _binary_panel,
}
_FROM_POSTERIORDB = {
    "gp_pois_regr": ("gp_pois_regr", _gp_pois_regr),
    "one_compartment": ("one_comp_mm_elim_abs", _one_compartment),
    "surgical": ("surgical_data", lambda data: (data["n"], data["r"])),
    "pilots": ("pilots", _pilots),
}
SHAPES = [*_GENERATED, *_FROM_POSTERIORDB]
# Far tails set the sds of these, so even their references are noisy.
NOISY = ("emax", "one_compartment", "pilots")
