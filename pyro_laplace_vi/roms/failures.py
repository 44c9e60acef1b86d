"""Where a simulator fails: the chance that a run succeeds, as a function of its inputs."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from ..gaussian.newton import newton

# Prior sds of the logit's slope, in the guide's whitened coordinates.
STEEPNESS = (1.0, 3.0, 10.0)
# A failing region must explain the runs this many nats better than scattered crashes do.
EVIDENCE_MARGIN = 3.0


def _features(points: Tensor) -> Tensor:
    # A plane, which the last term can close into a ball.
    radius = points.square().mean(-1, keepdim=True)
    return torch.cat([torch.ones_like(radius), points, (radius - 1) / 4], -1)


def log_success(points: Tensor, coefficients: Tensor) -> Tensor:
    return logsigmoid(_features(points) @ coefficients)


def failing_region(points: Tensor, succeeded: Tensor) -> Tensor | None:
    """Logistic coefficients for `log_success`, or None if the failures near by look like chance."""
    distances = points.norm(dim=-1)
    if succeeded.all():
        return None
    # The region reaches to the nearest run of each kind, as one kind alone would look like chance.
    nearest = max(float(distances[kind].min()) for kind in (succeeded, ~succeeded))
    near = distances < max(points.shape[-1] ** 0.5, nearest) + 6
    design, labels = _features(points[near]), succeeded[near].to(points)
    chance = _logistic(design[:, :1], labels, 1.0)[0]
    evidence, coefficients = max(
        (_logistic(design, labels, s) for s in STEEPNESS), key=lambda f: f[0]
    )
    return coefficients if evidence > chance + EVIDENCE_MARGIN else None


def _logistic(design: Tensor, labels: Tensor, steepness: float) -> tuple[float, Tensor]:
    """The Laplace evidence and the mode of a Bayesian logistic regression."""
    prior = design.new_full((design.shape[1],), steepness**-2)
    prior[0] /= 9

    def derivatives(at: Tensor) -> tuple[Tensor, Tensor]:
        chances = (design @ at).sigmoid()
        information = design.T * (chances * (1 - chances)) @ design + prior.diag()
        return (labels - chances) @ design - prior * at, information

    reach = prior.new_tensor(2.0)
    coefficients, factor = newton(
        derivatives, 0 * prior, reach, 50, lambda rise: bool(rise < 1e-12)
    )
    fit = logsigmoid((2 * labels - 1) * (design @ coefficients)).sum()
    complexity = (
        prior @ coefficients.square() - 2 * factor.diagonal().log().sum() - prior.log().sum()
    )
    return float(fit - complexity / 2), coefficients
