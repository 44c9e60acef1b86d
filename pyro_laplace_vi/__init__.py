"""Accurate posteriors for Pyro models, with no tuning."""

from .check.diagnosis import Diagnosis
from .driver import fit
from .errors import CheckpointError, ConvergenceWarning, ModelError, PoorFitWarning, SimulatorError
from .fitting.history import Step
from .gaussian.corrections import diagonal_dominance
from .infer.status import Status
from .pyro_api.guides.gaussian import AutoFullCovariance, AutoMeanField
from .pyro_api.guides.laplace import AutoLaplaceFamily
from .pyro_api.guides.nested import AutoNestedLaplace
from .pyro_api.losses import MultifidelityELBO, PathwiseELBO, ScoreELBO
from .pyro_api.optimizers import NaturalAdam, NaturalGradient, NaturalNewton, NaturalQuasiNewton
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
