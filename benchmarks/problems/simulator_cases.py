"""The black-box problems as every method sees them, each with its score and its target."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from benchmarks.problems import black_box
from benchmarks.problems.posteriordb import load_reference
from benchmarks.scores import NUM_DRAWS, draw_errors


class Answer(NamedTuple):
    """A posterior in unconstrained space."""

    mean: np.ndarray
    covariance: np.ndarray
    draws: np.ndarray | None = None  # only where it is not Gaussian


class Density(NamedTuple):
    runs: int
    score: float


@dataclass(frozen=True)
class InverseCase:
    """Scored by the KL to the best Gaussian."""

    problem: black_box.Inverse
    target: Density
    rom: Callable[[np.ndarray], np.ndarray] | None = None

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
    target: Density
    rom = None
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
        mean, covariance, draws = answer
        if draws is None:
            draws = np.random.default_rng(0).multivariate_normal(mean, covariance, NUM_DRAWS)
        reference = load_reference(self.root, "hudson_lynx_hare-lotka_volterra")
        return max(draw_errors(self.constrain(draws)[0], reference))


Case = InverseCase | LynxHareCase


def _too_large(theta: np.ndarray) -> np.ndarray:
    return 1.2 * black_box.sine(True).solver(theta)


# Each takes the path to posteriordb.
CASES: dict[str, Callable[[Path], Case]] = {
    "sine": lambda _: InverseCase(black_box.sine(False), Density(50, 1e-3)),
    "warped-sine": lambda _: InverseCase(black_box.sine(True), Density(50, 1e-3)),
    "warped-sine-rom": lambda _: InverseCase(black_box.sine(True), Density(500, 0.05), _too_large),
    "darcy": lambda _: InverseCase(black_box.darcy(), Density(150, 0.1)),
    "lynx-hare": lambda root: LynxHareCase(root, Density(600, 0.25)),
    "epidemic": lambda _: InverseCase(black_box.epidemic(), Density(150, 0.05)),
    # Darcy's target, in proportion to the dimension.
    "darcy-30": lambda _: InverseCase(black_box.darcy(30), Density(450, 0.3)),
}
