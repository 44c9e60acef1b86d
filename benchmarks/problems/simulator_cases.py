"""The black-box problems as every method sees them, each with its score."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from benchmarks.problems import awkward_solvers, black_box
from benchmarks.problems.posteriordb import load_reference
from benchmarks.scores import NUM_DRAWS, draw_errors


class Answer(NamedTuple):
    """A posterior in unconstrained space."""

    mean: np.ndarray
    covariance: np.ndarray
    draws: np.ndarray | None = None  # only where it is not Gaussian
    sites: dict[str, np.ndarray] | None = None  # constrained draws, if the method gives those
    warned: bool = False


@dataclass(frozen=True)
class InverseCase:
    """Scored by the KL to the best Gaussian."""

    problem: black_box.Inverse
    options: dict[str, Any] = field(default_factory=dict)  # those of the Simulator

    @property
    def solver(self) -> Callable[..., np.ndarray]:
        return self.problem.solver

    @property
    def prior(self) -> tuple[np.ndarray, np.ndarray]:
        """Its centre and sds in unconstrained space."""
        return np.zeros(self.problem.dim), np.full(self.problem.dim, self.problem.prior_sd)

    def model(self, solve: Callable[..., Tensor]) -> Callable[[], None]:
        return self.problem.model(solve)

    def constrain(self, x: np.ndarray) -> tuple[dict[str, np.ndarray], float]:
        """The sites' values, and the log Jacobian."""
        return {"theta": x}, 0.0

    def score(self, answer: Answer) -> float:
        factor = torch.linalg.cholesky(torch.as_tensor(answer.covariance))
        reference = black_box.best_gaussian(self.problem)
        return black_box.kl(torch.as_tensor(answer.mean), factor, reference)


@dataclass(frozen=True)
class LynxHareCase:
    """Scored by the larger of the two errors against posteriordb's draws."""

    root: Path
    options = {}
    solver = staticmethod(black_box.lotka_volterra)
    # The rates' truncated normals are matched on the log scale to first order.
    prior = (
        np.log([1, 0.05, 1, 0.05, 10, 10, 1 / np.e, 1 / np.e]),
        np.array([0.5, 1, 0.5, 1, 1, 1, 1, 1]),
    )

    def model(self, solve: Callable[..., Tensor]) -> Callable[[], None]:
        return black_box.lynx_hare(self.root, solve)

    def constrain(self, x: np.ndarray) -> tuple[dict[str, np.ndarray], float]:
        values = np.split(np.exp(x), [4, 6], axis=-1)
        return dict(zip(["theta", "z_init", "sigma"], values)), x.sum(-1)

    def score(self, answer: Answer) -> float:
        return _error(self, answer, load_reference(self.root, "hudson_lynx_hare-lotka_volterra"))


class DarcyCase(InverseCase):
    """Scored by the larger of the two errors against a long NUTS run."""

    def score(self, answer: Answer) -> float:
        return _error(self, answer, awkward_solvers.darcy_truth(self.problem.dim))


@dataclass(frozen=True)
class AwkwardCase:
    """Scored by the larger of the two errors against a grid."""

    problem: awkward_solvers.Awkward
    options = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self.problem, name)

    def score(self, answer: Answer) -> float:
        return _error(self, answer, self.problem.truth())


Case = InverseCase | LynxHareCase | AwkwardCase


def _error(case: Case, answer: Answer, truth: awkward_solvers.Truth) -> float:
    draws = answer.draws
    if draws is None:
        draws = np.random.default_rng(0).multivariate_normal(*answer[:2], NUM_DRAWS)
    return max(draw_errors(answer.sites or case.constrain(draws)[0], truth))


def _darcy(dim: int, _: Path, **options: Any) -> DarcyCase:
    return DarcyCase(black_box.darcy(dim), options)


def _too_large(theta: np.ndarray) -> np.ndarray:
    return 1.2 * black_box.sine(True).solver(theta)


# Each takes the path to posteriordb.
CASES: dict[str, Callable[[Path], Case]] = {
    "sine": lambda _: InverseCase(black_box.sine(False)),
    "warped-sine": lambda _: InverseCase(black_box.sine(True)),
    "warped-sine-rom": lambda _: InverseCase(black_box.sine(True), {"rom": _too_large}),
    "darcy": partial(_darcy, 10),
    "lynx-hare": LynxHareCase,
    "epidemic": lambda _: InverseCase(black_box.epidemic()),
    "darcy-30": partial(_darcy, 30),
    "darcy-30-jacobian": partial(_darcy, 30, jacobian=black_box.pressure_jacobian),
    "curve": lambda _: AwkwardCase(awkward_solvers.curve()),
    "two-modes": lambda _: AwkwardCase(awkward_solvers.two_modes()),
    "noise-0.5": lambda _: AwkwardCase(awkward_solvers.decay(0.5)),
    "noise-1": lambda _: AwkwardCase(awkward_solvers.decay(1.0)),
    "gillespie": lambda _: AwkwardCase(awkward_solvers.gillespie()),
}
