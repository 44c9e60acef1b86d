"""One problem for each kind of fit, with its reference."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyro
import torch
from pyro.infer import Trace_ELBO

from benchmarks import cache
from benchmarks.problems import Problem, black_box, dead_region, grouped, posteriordb
from benchmarks.problems.beacons import Beacons
from benchmarks.problems.gallery import GALLERY
from benchmarks.problems.in_pyro import load_posterior, to_pyro
from benchmarks.scores import Moments
from pyro_laplace_vi import (
    AutoFullCovariance,
    AutoLaplaceFamily,
    AutoMeanField,
    AutoNestedLaplace,
    MultifidelityELBO,
    NaturalGradient,
    NaturalNewton,
    PathwiseELBO,
    ScoreELBO,
    Simulator,
)


class Loop(NamedTuple):
    """A stock SVI loop, in place of `fit`."""

    optim: Callable[[], Any]
    loss: Callable[[], Any]
    steps: int


class Case(NamedTuple):
    model: Callable[..., None]
    args: tuple[Any, ...]
    """A `Simulator` among them has its runs counted."""
    reference: dict[str, Moments]
    guide: Callable[..., Any] | None = None
    loop: Loop | None = None


def _posterior(name: str, root: Path, **options: Any) -> Case:
    return Case(*load_posterior(root, name, torch.get_default_dtype()), **options)


def _hierarchical(make: Callable[[], Problem], _: Path, **options: Any) -> Case:
    model, args = to_pyro(make(), torch.get_default_dtype())
    return Case(model, args, cache.reference(make.__name__), **options)


def _centred_schools(root: Path) -> Case:
    model, args = to_pyro(grouped.centred_schools(root), torch.get_default_dtype())
    return Case(model, args, posteriordb.load_reference(root, "eight_schools"))


def _tutorial(name: str, _: Path) -> Case:
    model, generate = GALLERY[name]
    return Case(model, generate(np.random.default_rng(0)), cache.reference(name))


def _sine_moments() -> dict[str, Moments]:
    problem, matrix = black_box.sine(True), black_box.sine_matrix(True)
    precision = matrix.T @ matrix / problem.noise**2 + np.eye(problem.dim) / problem.prior_sd**2
    covariance = np.linalg.inv(precision)
    mean = covariance @ matrix.T @ problem.y / problem.noise**2
    return {"theta": Moments(mean, np.sqrt(covariance.diagonal()))}


def _inverse(problem: black_box.Inverse, reference: dict[str, Moments], **options: Any) -> Case:
    model = problem.model(solve := Simulator(problem.solver))
    return Case(lambda _: model(), (solve,), reference, **options)


def _sine(_: Path, **options: Any) -> Case:
    return _inverse(black_box.sine(True), _sine_moments(), **options)


def _detached_sine(_: Path) -> Case:
    problem = black_box.sine(True)
    model = problem.model(lambda theta: problem.twin(theta.detach().double()))
    return Case(model, (), _sine_moments())


def _darcy(_: Path) -> Case:
    """The reference is the best Gaussian, from a long fit of a twin that has gradients."""
    best = black_box.best_gaussian(black_box.darcy())
    return _inverse(black_box.darcy(), {"theta": Moments(best.mean.numpy(), best.stddev.numpy())})


def _lynx_hare(root: Path) -> Case:
    reference = posteriordb.load_reference(root, "hudson_lynx_hare-lotka_volterra")
    model = black_box.lynx_hare(root, solve := Simulator(black_box.lotka_volterra))
    return Case(lambda _: model(), (solve,), reference)


def _beacons(_: Path) -> Case:
    problem = Beacons.random(6)
    return Case(problem.model, (Simulator(problem.solver),), {"place": problem.moments()})


def _dead_region(_: Path) -> Case:
    return Case(dead_region.model, (Simulator(dead_region.solver),), {"x": dead_region.moments()})


NATURAL = Loop(NaturalGradient, PathwiseELBO, 60)
ADAM = Loop(lambda: pyro.optim.ClippedAdam({"lr": 0.05, "lrd": 0.99}), Trace_ELBO, 300)
SCHUR = partial(AutoNestedLaplace, global_covariance="schur")

# Each takes the path to posteriordb.
CASES: dict[str, Callable[[Path], Case]] = {
    **{name: partial(_posterior, name) for name in posteriordb.POSTERIORS},
    "ark, mean-field": partial(_posterior, "ark", guide=AutoMeanField),
    "mesquite, Laplace family": partial(_posterior, "mesquite", guide=AutoLaplaceFamily),
    "centred schools": _centred_schools,
    "small counts": partial(_hierarchical, grouped.small_counts),
    "binary pairs": partial(_hierarchical, grouped.binary_pairs),
    "slopes": partial(_hierarchical, grouped.correlated_slopes),
    "slopes, Schur": partial(_hierarchical, grouped.correlated_slopes, guide=SCHUR),
    **{name: partial(_tutorial, name) for name in ["mixture", "survival", "missing_covariate"]},
    "sine, detached": _detached_sine,
    "sine": _sine,
    "darcy": _darcy,
    "lynx-hare": _lynx_hare,
    "beacons": _beacons,
    "dead region": _dead_region,
    "loop: pathwise": partial(_posterior, "ark", guide=AutoFullCovariance, loop=NATURAL),
    "loop: Laplace family": partial(_posterior, "ark", guide=AutoLaplaceFamily, loop=NATURAL),
    "loop: nested": partial(
        _hierarchical, grouped.correlated_slopes, guide=AutoNestedLaplace, loop=NATURAL
    ),
    "loop: nested, Adam": partial(
        _hierarchical, grouped.small_counts, guide=AutoNestedLaplace, loop=ADAM
    ),
    "loop: score": partial(
        _sine, guide=AutoFullCovariance, loop=Loop(NaturalNewton, ScoreELBO, 16)
    ),
    "loop: multifidelity": partial(
        _sine, guide=AutoFullCovariance, loop=Loop(NaturalNewton, MultifidelityELBO, 16)
    ),
}
