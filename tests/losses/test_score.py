"""The score-function estimators against autograd of the exact ELBO."""

from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import SVI
from torch.testing import assert_close

from pyro_laplace_vi import (
    AutoFullCovariance,
    AutoMeanField,
    MultifidelityELBO,
    NaturalNewton,
    PathwiseELBO,
    ScoreELBO,
    Simulator,
)
from pyro_laplace_vi.gaussian.curvature import local_hessian
from pyro_laplace_vi.gaussian.families import FullGaussian
from tests import exact
from tests.models import FAMILIES, flat, from_density, kl, make_target, random_gaussian, train

families = pytest.mark.parametrize("family", FAMILIES)


def plain_target(skew):
    return make_target(from_density(partial(exact.log_density, skew=skew), exact.DIM))


def simulated_target(rom=None):
    """The skewed density, with its exponentials computed by a simulator."""
    solve = Simulator(lambda x: np.exp(x @ exact.RATES.numpy().T), rom=rom, vectorized=True)

    def model():
        x = flat("x", exact.DIM)
        pyro.factor("density", exact.log_density(x, 0.0) - solve(x).sum())

    return make_target(model)


def derivatives(estimate):
    hessian = local_hessian(estimate.gaussian, estimate.gradient, estimate.curvature())
    return torch.cat([estimate.gradient, hessian.flatten()])


def replicates(loss, q, target, count):
    """Independent estimates, after one batch for the control variates to learn from."""
    loss.estimate(q, target)
    loss.accept(q)
    return torch.stack([derivatives(loss.estimate(q, target, learn=False)) for _ in range(count)])


def assert_unbiased(samples, q, skew):
    _, gradient, hessian = exact.local_derivatives(q, skew)
    errors = samples.mean(0) - torch.cat([gradient, hessian.flatten()])
    assert (errors.abs() <= 4.5 * samples.std(0) / len(samples) ** 0.5 + 1e-8).all()
    # The bias must also be small, or the check above would pass on any noisy estimator.
    assert errors[: q.size].abs().max() < 0.25


@families
@pytest.mark.parametrize("skew", [0.0, 1.0])
@pytest.mark.parametrize("loss", [partial(ScoreELBO, sampling="sobol"), PathwiseELBO])
@pytest.mark.usefixtures("float64")
def test_large_batches_give_the_exact_gradient_and_hessian(family, skew, loss):
    q, loss, target = random_gaussian(family, exact.DIM), loss(2**17), plain_target(skew)
    loss.estimate(q, target)
    estimate = loss.estimate(q, target)
    elbo, gradient, hessian = exact.local_derivatives(q, skew)
    assert estimate.elbo == pytest.approx(elbo, abs=0.005)
    assert_close(derivatives(estimate), torch.cat([gradient, hessian.flatten()]), atol=0.02, rtol=0)


@families
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"entropy": "analytic"},
        {"sampling": "sobol"},
        {"control_variate": False},
        {"control_variate": False, "entropy": "analytic", "baseline": "optimal"},
        {"control_variate": False, "sampling": "sobol"},
        {"baseline": "none"},
    ],
)
@pytest.mark.usefixtures("float64")
def test_small_batches_are_unbiased(family, options):
    q = random_gaussian(family, exact.DIM)
    assert_unbiased(replicates(ScoreELBO(8, **options), q, plain_target(1.0), 600), q, 1.0)


def test_under_joint_entropy_the_gradient_vanishes_at_the_posterior():
    q, target = (
        FullGaussian.from_root(exact.CENTRE, torch.linalg.cholesky(exact.PRECISION.inverse())),
        plain_target(0.0),
    )
    joint, analytic = (
        ScoreELBO(entropy=entropy, control_variate=False).estimate(q, target).gradient.norm()
        for entropy in ("joint", "analytic")
    )
    assert joint < 1e-12 < 0.1 < analytic


@pytest.mark.parametrize(
    ("better", "worse"),
    [
        ({}, {"control_variate": False}),
        ({"control_variate": False}, {"control_variate": False, "baseline": "none"}),
        ({"control_variate": False, "sampling": "sobol"}, {"control_variate": False}),
        (
            {"control_variate": False, "entropy": "analytic", "baseline": "optimal"},
            {"control_variate": False, "entropy": "analytic"},
        ),
    ],
)
@pytest.mark.usefixtures("float64")
def test_each_device_cuts_the_variance(better, worse):
    q, target = FullGaussian(exact.CENTRE, 2 * torch.eye(3)), plain_target(0.0)
    q = q if "entropy" in better else random_gaussian(FullGaussian, 3)
    low, high = (
        replicates(ScoreELBO(128, **o), q, target, 150)[:, : q.size] for o in (better, worse)
    )
    assert low.var(0).sum() < 0.9 * high.var(0).sum()


def test_trains_with_stock_adam_through_a_bounded_prior():
    solve = Simulator(np.log)

    def model():
        rate = pyro.sample("rate", dist.LogNormal(0.0, 1.0))
        pyro.sample("y", dist.Normal(solve(rate), 1.0), obs=torch.tensor(2.0))

    guide = AutoMeanField(model)
    train(model, guide, pyro.optim.ClippedAdam({"lr": 0.1, "lrd": 0.99}), ScoreELBO(4), 250)
    one = torch.ones(1, dtype=torch.float64)
    assert kl(guide, dist.MultivariateNormal(one, one.diag() / 2)) < 1e-3


@pytest.mark.parametrize("loss", [ScoreELBO, MultifidelityELBO])
def test_evaluate_loss_leaves_no_trace(loss):
    def path(evaluate):
        pyro.clear_param_store()
        pyro.set_rng_seed(0)
        model = simulated_target().program.model
        guide = AutoFullCovariance(model)
        svi = SVI(model, guide, NaturalNewton(), loss())
        for seed in range(3):
            pyro.set_rng_seed(seed)
            svi.step()
            if evaluate:
                svi.evaluate_loss()
        return guide.gaussian().loc

    assert torch.equal(path(True), path(False))


def misleading_rom(x):
    return 3 * np.sin(4 * x[:, :2]) + 5


@families
@pytest.mark.parametrize("coefficient", ["scalar", "componentwise", "matrix", 0.7])
@pytest.mark.usefixtures("float64")
def test_multifidelity_is_unbiased_with_a_bad_rom(family, coefficient):
    q, target = random_gaussian(family, exact.DIM), simulated_target()
    loss = MultifidelityELBO(8, 16, coefficient=coefficient, control_variate=False)
    loss.estimate(q, target)
    loss.accept(q)
    # Past the GP, which would learn the discrepancy.
    loss.surrogate.roms[0]._predict = lambda x: (
        torch.as_tensor(misleading_rom(x.numpy())),
        0 * x[:, 0],
    )
    samples = [derivatives(loss.estimate(q, target, learn=False)) for _ in range(400)]
    assert_unbiased(torch.stack(samples), q, 1.0)


@pytest.mark.parametrize("coefficient", ["scalar", "componentwise", "matrix", 1.0])
@pytest.mark.usefixtures("float64")
def test_a_good_rom_cuts_the_variance_of_gradient_and_hessian(coefficient):
    q = random_gaussian(FullGaussian, exact.DIM)
    losses = ScoreELBO, partial(MultifidelityELBO, num_rom_particles=512, coefficient=coefficient)
    single, multi = (
        replicates(loss(16, control_variate=False), q, simulated_target(), 60).var(0)
        for loss in losses
    )
    assert multi[: q.size].sum() < single[: q.size].sum() / 5
    assert multi[q.size :].sum() < single[q.size :].sum() / 5


@pytest.mark.usefixtures("float64")
def test_with_no_rom_draws_multifidelity_is_the_score_elbo():
    q, estimates = random_gaussian(FullGaussian, exact.DIM), []
    for loss in (ScoreELBO(8), MultifidelityELBO(8, 0)):
        pyro.set_rng_seed(1)
        estimates.append(replicates(loss, q, simulated_target(), 2))
    assert torch.equal(*estimates)


@pytest.mark.usefixtures("float64")
def test_rom_noise_is_not_amplified_at_the_exact_posterior():
    solve = Simulator(lambda x: x)
    target = make_target(lambda: pyro.factor("f", -solve(flat("x", 2)).square().sum() / 2))
    q, loss = FullGaussian(torch.zeros(2), torch.eye(2)), MultifidelityELBO(control_variate=False)
    loss.estimate(q, target)
    loss.accept(q)
    loss.surrogate.roms[0]._predict = lambda x: (x + 1e-14 * torch.randn_like(x) * 1e4, 0 * x[:, 0])
    assert loss.estimate(q, target).gradient.norm() < 1e-13


@pytest.mark.parametrize(
    "make",
    [
        partial(ScoreELBO, entropy="both"),
        partial(ScoreELBO, 0),
        partial(MultifidelityELBO, coefficient="x"),
    ],
)
def test_bad_options_are_refused(make):
    with pytest.raises(ValueError, match="must be"):
        make()
