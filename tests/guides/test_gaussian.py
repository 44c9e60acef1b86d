import pyro
import pytest
import torch
from torch.testing import assert_close

from pyro_laplace_vi import AutoFullCovariance, AutoMeanField, NaturalGradient, PathwiseELBO
from pyro_laplace_vi.gaussian.estimate import Estimate
from pyro_laplace_vi.infer.objective import Iterate
from tests.guides.contract import GuideContract
from tests.models import (
    as_normal,
    kl,
    poor_fit,
    regression,
    regression_data,
    regression_posterior,
    train,
)

GUIDES = [AutoFullCovariance, AutoMeanField]


class TestFullCovariance(GuideContract):
    guide_class = AutoFullCovariance


class TestMeanField(GuideContract):
    guide_class = AutoMeanField

    @poor_fit  # The groups are correlated with their mean, which this guide ignores.
    def test_scoring_other_data_or_refitting_changes_no_result(self):
        super().test_scoring_other_data_or_refitting_changes_no_result()


def test_the_start_can_be_a_given_mean_and_covariance():
    data = regression_data()
    exact = regression_posterior(*data)
    guide = AutoFullCovariance(
        regression, init_loc=exact.mean.numpy(), init_covariance=exact.covariance_matrix.numpy()
    )
    guide(*data)
    assert torch.distributions.kl_divergence(guide.get_posterior(), exact) < 1e-12


def test_a_diagonal_start_develops_correlations():
    data = regression_data()
    guide = AutoFullCovariance(regression, init_covariance=[1.0, 2.0, 3.0])
    guide(*data)
    assert_close(as_normal(guide).covariance_matrix, torch.tensor([1.0, 2.0, 3.0]).double().diag())
    train(regression, guide, NaturalGradient(), PathwiseELBO(), 40, *data)
    assert kl(guide, regression_posterior(*data)) < 1e-6


@pytest.mark.parametrize(
    "start",
    [
        {"init_loc": [0.0]},
        {"init_covariance": -torch.eye(3)},
        {"init_covariance": torch.ones(3, 3).tril()},
        {"init_scale": 0},
    ],
)
def test_a_bad_start_is_refused(start):
    with pytest.raises(ValueError, match=next(iter(start))):
        AutoFullCovariance(regression, **start)(*regression_data())


@pytest.mark.parametrize("guide_class", GUIDES)
def test_gradients_survive_the_trip_through_the_params(guide_class):
    data = regression_data()
    guide = guide_class(regression, init_covariance=regression_posterior(*data).covariance_matrix)
    guide(*data)
    gradient = torch.randn(guide.gaussian().size, dtype=torch.float64)
    estimate = Estimate(guide.gaussian(), 0.0, 0.0, gradient, None)
    (-guide.linearised(Iterate(guide.family(), {}, estimate, None))).backward()
    assert_close(guide.from_gradients().estimate.gradient, gradient)


def test_params_saved_for_another_model_are_refused():
    pyro.param("AutoMeanField.loc", torch.zeros(5))
    with pytest.raises(ValueError, match="saved for another model"):
        AutoMeanField(regression)(*regression_data())
