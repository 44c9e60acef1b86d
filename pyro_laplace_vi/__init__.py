"""Accurate posteriors for Pyro models, with no tuning."""

from .elbo.pathwise import PathwiseELBO
from .errors import ConvergenceWarning, ModelError
from .fitting.fit import fit
from .fitting.result import Result, Step
from .fitting.status import Status
from .guides.gaussian import AutoFullCovariance, AutoMeanField
from .optim.optimizers import NaturalAdam, NaturalGradient, NaturalQuasiNewton

__all__ = [
    "AutoFullCovariance",
    "AutoMeanField",
    "ConvergenceWarning",
    "ModelError",
    "NaturalAdam",
    "NaturalGradient",
    "NaturalQuasiNewton",
    "PathwiseELBO",
    "Result",
    "Status",
    "Step",
    "fit",
]
