"""Accurate posteriors for Pyro models, with no tuning."""

from .driver import fit
from .elbo.multifidelity import MultifidelityELBO
from .elbo.pathwise import PathwiseELBO
from .elbo.score import ScoreELBO
from .errors import CheckpointError, ConvergenceWarning, ModelError, PoorFitWarning, SimulatorError
from .fitting.history import Step
from .fitting.status import Status
from .gaussian.corrections import diagonal_dominance
from .guides.gaussian import AutoFullCovariance, AutoMeanField
from .guides.laplace import AutoLaplaceFamily
from .guides.nested import AutoNestedLaplace
from .optim.optimizers import NaturalAdam, NaturalGradient, NaturalNewton, NaturalQuasiNewton
from .results.diagnosis import Diagnosis
from .results.loading import load
from .results.result import Result
from .simulators.simulator import Simulator

__all__ = [
    "AutoFullCovariance",
    "AutoLaplaceFamily",
    "AutoMeanField",
    "AutoNestedLaplace",
    "CheckpointError",
    "ConvergenceWarning",
    "Diagnosis",
    "ModelError",
    "MultifidelityELBO",
    "NaturalAdam",
    "NaturalGradient",
    "NaturalNewton",
    "NaturalQuasiNewton",
    "PathwiseELBO",
    "PoorFitWarning",
    "Result",
    "ScoreELBO",
    "Simulator",
    "SimulatorError",
    "Status",
    "Step",
    "diagonal_dominance",
    "fit",
    "load",
]
