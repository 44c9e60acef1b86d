from functools import partial

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import SVI
from pyro.infer.autoguide import AutoNormal
from torch.testing import assert_close

from pyro_laplace_vi import AutoFullCovariance, ModelError, NaturalGradient, PathwiseELBO
from tests import exact
from tests.models import (
    FAMILIES,
    assert_same,
    from_density,
    kl,
    make_target,
    random_gaussian,
    regression,
    regression_data,
    regression_evidence,
    regression_posterior,
    train,
)


def target_with(skew):
    return make_target(from_density(partial(exact.log_density, skew=skew), exact.DIM))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.usefixtures("float64")
def test_fixed_draws_are_exact_on_a_gaussian(family):
    q = random_gaussian(family, exact.DIM)
    estimate = PathwiseELBO(8, resample=False).estimate(q, target_with(0.0))
    elbo, gradient, _ = exact.local_derivatives(q, 0.0)
    assert estimate.elbo == pytest.approx(elbo)
    assert_close(estimate.gradient, gradient)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.usefixtures("float64")
def test_fresh_draws_are_unbiased(family):
    q, target = random_gaussian(family, exact.DIM), target_with(1.0)
    gradients = torch.stack([PathwiseELBO(4).estimate(q, target).gradient for _ in range(400)])
    error = gradients.mean(0) - exact.local_derivatives(q, 1.0)[1]
    assert (error.abs() < 4 * gradients.std(0) / 20).all()


def test_param_gradients_match_autograd_of_the_exact_elbo():
    model = from_density(partial(exact.log_density, skew=1.0), exact.DIM)
    guide = AutoFullCovariance(model, init_covariance=exact.PRECISION.inverse() / 2)
    PathwiseELBO(2**14).loss_and_grads(model, guide)
    q, leaves = guide.get_posterior(), list(guide.parameters())
    expected = torch.autograd.grad(-exact.elbo(q.mean, q.covariance_matrix, 1.0), leaves)
    assert_close([leaf.grad for leaf in leaves], list(expected), atol=0.01, rtol=0)


def test_evaluate_loss_gives_the_evidence_and_changes_nothing():
    data, guide = regression_data(), AutoFullCovariance(regression)
    svi = SVI(regression, guide, NaturalGradient(), PathwiseELBO())
    for _ in range(40):
        svi.step(*data)
    before = guide.gaussian()
    assert -svi.evaluate_loss(*data) == pytest.approx(regression_evidence(*data))
    assert torch.equal(guide.gaussian().factor, before.factor)


def test_follows_new_arguments():
    (x, y), guide = regression_data(), AutoFullCovariance(regression)
    loss = PathwiseELBO()
    for data in [(x, y), (x, -y), (x[:20], y[:20])]:
        train(regression, guide, NaturalGradient(), loss, 40, *data)
        assert kl(guide, regression_posterior(*data)) < 1e-3


def test_minibatches_reach_the_full_posterior():
    data, guide = regression_data(), AutoFullCovariance(regression)
    train(regression, guide, NaturalGradient(), PathwiseELBO(), 400, *data, 10)
    assert kl(guide, regression_posterior(*data)) < 0.15


def test_trains_pyros_own_guides():
    def model():
        pyro.sample("x", dist.Normal(2.0, 1.0))

    guide = AutoNormal(model)
    train(model, guide, NaturalGradient(), PathwiseELBO(4), 200)
    assert guide.median()["x"].item() == pytest.approx(2, abs=0.25)


def test_bad_data_raise_and_leave_the_guide_as_it_was():
    (x, y), guide = regression_data(), AutoFullCovariance(regression)
    svi = SVI(regression, guide, NaturalGradient(), PathwiseELBO())
    svi.step(x, y)
    before = guide.median()
    with pytest.raises(ModelError, match=r"'y' observes .* NaN"):
        svi.step(x, y.where(y > 0, torch.nan))
    assert_same(guide.median(), before)
