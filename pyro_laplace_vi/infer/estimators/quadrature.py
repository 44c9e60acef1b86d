"""The ELBO with no noise, for a density that is a sum over linear predictors."""

from ...gaussian.estimate import Estimate
from ...gaussian.families import Gaussian, identity_like
from ...gaussian.svec import SQRT2
from ...model.density import Density
from .base import Estimator


class QuadratureEstimator(Estimator):
    """Its `num_particles` is the order of the rule that integrates each predictor."""

    resample = False

    def estimate(self, gaussian: Gaussian, density: Density, *, learn: bool = True) -> Estimate:
        assert density.linear_predictors is not None
        found = density.linear_predictors.expected_information(gaussian, self.num_particles)
        value, slope, precision = found
        square = gaussian.restrict(identity_like(precision) - precision) / SQRT2
        elbo, gradient = float(value + gaussian.entropy), gaussian.pack(slope, square)
        return Estimate(gaussian, elbo, 0.0, gradient, precision, draws=0)
