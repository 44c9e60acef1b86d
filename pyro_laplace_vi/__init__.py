"""Accurate posteriors for Pyro models, with no tuning."""

from .elbo.pathwise import PathwiseELBO
from .elbo.score import ScoreELBO
from .errors import ConvergenceWarning, ModelError, SimulatorError
from .fitting.fit import fit
from .fitting.result import Result, Step
from .fitting.status import Status
from .guides.gaussian import AutoFullCovariance, AutoMeanField
from .optim.optimizers import NaturalAdam, NaturalGradient, NaturalNewton, NaturalQuasiNewton
from .simulators.simulator import Simulator

__all__ = [
    "AutoFullCovariance",
    "AutoMeanField",
    "ConvergenceWarning",
    "ModelError",
    "NaturalAdam",
    "NaturalGradient",
    "NaturalQuasiNewton",
    "PathwiseELBO",
    "NaturalNewton",
    "Result",
    "ScoreELBO",
    "Simulator",
    "SimulatorError",
    "Status",
    "Step",
    "fit",
]
