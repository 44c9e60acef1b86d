"""Accurate posteriors for Pyro models, with no tuning."""

from .elbo.multifidelity import MultifidelityELBO
from .elbo.pathwise import PathwiseELBO
from .elbo.score import ScoreELBO
from .errors import CheckpointError, ConvergenceWarning, ModelError, SimulatorError
from .fitting.fit import fit
from .fitting.history import Step
from .fitting.result import Result
from .fitting.status import Status
from .guides.gaussian import AutoFullCovariance, AutoMeanField
from .guides.laplace import AutoLaplaceFamily
from .gaussian.corrections import diagonal_dominance
from .guides.nested import AutoNestedLaplace
from .optim.optimizers import NaturalAdam, NaturalGradient, NaturalNewton, NaturalQuasiNewton
from .simulators.simulator import Simulator

__all__ = [
    "AutoFullCovariance",
    "AutoMeanField",
    "CheckpointError",
    "ConvergenceWarning",
    "ModelError",
    "MultifidelityELBO",
    "NaturalAdam",
    "NaturalGradient",
    "NaturalNewton",
    "NaturalQuasiNewton",
    "PathwiseELBO",
    "Result",
    "ScoreELBO",
    "Simulator",
    "SimulatorError",
    "Status",
    "Step",
    "fit",
    "AutoNestedLaplace",
    "AutoLaplaceFamily",
    "diagonal_dominance",
]
