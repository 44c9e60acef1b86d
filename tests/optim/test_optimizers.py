import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro.infer import Trace_ELBO
from torch.testing import assert_close

from pyro_laplace_vi import (
    AutoFullCovariance,
    AutoMeanField,
    NaturalAdam,
    NaturalGradient,
    NaturalNewton,
    NaturalQuasiNewton,
    PathwiseELBO,
)
from pyro_laplace_vi.infer.controls import Rate
from tests.models import as_normal, kl, regression, regression_data, regression_posterior, train


def stock_adam():
    return pyro.optim.ClippedAdam({"lr": 0.1, "lrd": 0.99})


def stock_loss():
    return Trace_ELBO(num_particles=4, vectorize_particles=True)


def exact_loss():
    return PathwiseELBO(resample=False)


def after(optim, steps, loss=exact_loss, **start):
    pyro.clear_param_store()
    pyro.set_rng_seed(0)
    guide = AutoFullCovariance(regression, init_loc=torch.zeros(3), **start)
    train(regression, guide, optim, loss(), steps, *regression_data())
    return guide


@pytest.mark.parametrize(
    ("optim", "loss", "steps", "tolerance"),
    [
        (NaturalGradient, PathwiseELBO, 30, 1e-6),
        (NaturalGradient, stock_loss, 300, 0.05),
        (NaturalAdam, PathwiseELBO, 200, 0.01),
        (NaturalAdam, stock_loss, 400, 0.1),
        (NaturalQuasiNewton, exact_loss, 6, 1e-9),
        (stock_adam, PathwiseELBO, 400, 0.01),
    ],
)
def test_every_pairing_converges_untuned(optim, loss, steps, tolerance):
    assert kl(after(optim(), steps, loss), regression_posterior(*regression_data())) < tolerance


def test_mean_field_reaches_its_optimum():
    data, guide = regression_data(), AutoMeanField(regression)
    exact = regression_posterior(*data)
    train(regression, guide, NaturalGradient(), PathwiseELBO(), 200, *data)
    assert_close(guide.gaussian().loc, exact.mean, atol=0.005, rtol=0)
    assert_close(guide.gaussian().sd, exact.precision_matrix.diag().rsqrt(), atol=0, rtol=0.03)


def test_a_natural_gradient_step_is_the_textbook_one():
    exact, lr = regression_posterior(*regression_data()), 0.01
    q = as_normal(after(NaturalGradient(lr), 1))
    assert_close(q.mean, lr * 0.01 * exact.precision_matrix @ exact.mean)
    slope = torch.eye(3) - 0.01 * exact.precision_matrix
    assert_close(q.covariance_matrix, 0.01 * torch.linalg.matrix_exp(lr * slope))


def test_unwhitened_adam_steps_each_entry_of_the_mean_and_covariance_by_lr():
    exact, lr = regression_posterior(*regression_data()), 1e-6
    q = as_normal(after(NaturalAdam(lr, whitened=False, eps=0), 1))
    assert_close(q.mean, lr * (exact.precision_matrix @ exact.mean).sign())
    eye = torch.eye(3, dtype=torch.float64)
    signs = (eye - 0.01 * exact.precision_matrix).sign()
    expected = lr * signs * (eye + (1 - eye) / 2**0.5)
    assert_close(q.covariance_matrix - 0.01 * eye, expected, rtol=1e-3, atol=0)


@given(st.floats(-6, 12), st.floats(0.1, 3))
def test_no_rate_moves_the_covariance_past_its_limit(log_lr, limit):
    optim = NaturalGradient(10**log_lr, max_covariance_log_step=limit)
    covariance = as_normal(after(optim, 1, init_scale=1.0)).covariance_matrix
    assert torch.linalg.eigvalsh(covariance).log().abs().max() < limit + 1e-9


@pytest.mark.parametrize(
    ("optim", "option"),
    [
        (NaturalGradient, {"lr": 0.05}),
        (NaturalGradient, {"max_covariance_log_step": 0.1}),
        (NaturalGradient, {"max_mean_step": 0.1}),
        (NaturalAdam, {"lr": 0.05}),
        (NaturalAdam, {"betas": (0.9, 0.999)}),
        (NaturalAdam, {"eps": 1.0}),
        (NaturalAdam, {"whitened": False}),
        (NaturalAdam, {"max_covariance_log_step": 0.1}),
        (NaturalAdam, {"max_mean_step": 0.1}),
        (NaturalQuasiNewton, {"max_covariance_log_step": 0.1}),
        (NaturalQuasiNewton, {"max_mean_step": 0.1}),
    ],
)
def test_every_option_changes_the_path(optim, option):
    assert kl(after(optim(**option), 3), as_normal(after(optim(), 3))) > 1e-4


@pytest.mark.parametrize("optim", [NaturalGradient, NaturalAdam])
@pytest.mark.parametrize("loss", [PathwiseELBO, stock_loss])
def test_the_models_own_params_are_trained(optim, loss):
    y = 3 + torch.randn(20)

    def model():
        centre = pyro.param("centre", torch.tensor(0.0))
        with pyro.plate("rows", 20):
            pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(centre, 1.0)), 1.0), obs=y)

    train(model, AutoMeanField(model), optim(), loss(), 300)
    assert pyro.param("centre").item() == pytest.approx(y.mean().item(), abs=0.15)


@pytest.mark.parametrize("make", [NaturalGradient, NaturalAdam, NaturalNewton, NaturalQuasiNewton])
def test_saved_state_continues_the_same_path(make, tmp_path):
    data, guide, optim, loss = (
        regression_data(),
        AutoFullCovariance(regression),
        make(),
        exact_loss(),
    )
    train(regression, guide, optim, loss, 2, *data)
    optim.save(tmp_path / "optim")
    midway, loaded = guide.read(), make()
    loaded.load(tmp_path / "optim")
    ends = []
    for each in (optim, loaded):
        guide.write(midway)
        train(regression, guide, each, loss, 2, *data)
        ends.append(guide.gaussian().loc)
    assert_close(*ends)


def test_quasi_newton_refuses_a_loss_with_no_curvature():
    with pytest.raises(TypeError, match="Use PathwiseELBO"):
        after(NaturalQuasiNewton(), 1, Trace_ELBO)


def test_the_rate_dies_away_in_skewed_noise():
    rate = Rate()
    shares = [rate.share(noise - 1) for noise in torch.empty(3000, 4).exponential_()]
    assert max(shares[-100:]) < 0.01
