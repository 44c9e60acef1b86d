"""When each stopping rule ends a fit, on estimates whose distance from the optimum is known."""

import pytest
import torch

from pyro_laplace_vi import Status
from pyro_laplace_vi.gaussian.estimate import Estimate
from pyro_laplace_vi.gaussian.families import FullGaussian
from pyro_laplace_vi.infer.estimators.pathwise import PathwiseEstimator
from pyro_laplace_vi.infer.step import Outcome
from pyro_laplace_vi.infer.stopping import FixedDraws, FreshDraws, NoDraws

pytestmark = pytest.mark.usefixtures("float64")

TOLERANCE = 0.1


def outcome(slope, proposal=None, fraction=1.0):
    """A step for a standard normal guide, whose ELBO has this slope along its first mean."""
    q = FullGaussian(torch.zeros(2), torch.eye(2))
    along = torch.eye(q.size)[0]
    estimate = Estimate(q, 0.0, 0.01, slope * along, torch.eye(2))
    return Outcome(
        None, None, estimate, along * (slope if proposal is None else proposal), fraction
    )


def fixed_draws():
    return FixedDraws(PathwiseEstimator(32, resample=False), TOLERANCE, test_particles=64)


def test_an_optimum_of_fixed_draws_must_hold_on_new_ones():
    rule = fixed_draws()
    assert [rule.check(outcome(slope)) for slope in (0.0, 0.3)] == [None, None]
    assert rule.estimator.num_particles > 64
    assert [rule.check(outcome(slope)) for slope in (0.0, 0.01)] == [None, Status.CONVERGED]


def test_a_tiny_proposal_on_a_steep_slope_is_not_convergence():
    rule = fixed_draws()
    assert Status.CONVERGED not in [rule.check(outcome(30.0, proposal=1e-9)) for _ in range(20)]


def test_fresh_draws_must_pass_twice_in_a_row():
    rule = FreshDraws(PathwiseEstimator(32), TOLERANCE)
    statuses = [rule.check(outcome(slope)) for slope in (0.01, 1.0, 0.01, 0.01)]
    assert statuses == [None, None, None, Status.CONVERGED]


@pytest.mark.parametrize(
    ("slope", "fraction", "status"),
    [(0.01, 1.0, Status.CONVERGED), (1.0, 1.0, None), (1.0, 0.0, Status.STALLED)],
)
def test_an_exact_estimate_is_its_own_test(slope, fraction, status):
    rule = NoDraws(PathwiseEstimator(32), TOLERANCE)
    assert rule.check(outcome(slope, fraction=fraction)) is status
