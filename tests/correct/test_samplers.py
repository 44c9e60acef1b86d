"""The parts of the correction, each against a truth of its own."""

import math

import arviz
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats
from torch.testing import assert_close

from pyro_laplace_vi.approx.emulation import Emulated
from pyro_laplace_vi.approx.mixture import StudentMixture
from pyro_laplace_vi.correct.chains import effective_sizes, run_chains
from pyro_laplace_vi.correct.collapsing import Collapsed
from pyro_laplace_vi.correct.hmc import Kernel, State
from pyro_laplace_vi.correct.job import Allowance, Job
from pyro_laplace_vi.correct.metric import Metric
from pyro_laplace_vi.correct.noncentring import Noncentring
from pyro_laplace_vi.gaussian.families import FullGaussian
from pyro_laplace_vi.model.recorded import recorded
from tests.models import from_density, make_target

pytestmark = pytest.mark.usefixtures("float64")

Y, NOISE = torch.tensor([2.8, 0.8, -0.3, 0.7, -0.1]).double(), 0.9


def groups():
    level = pyro.sample("level", dist.Normal(0.0, 5.0))
    spread = pyro.sample("spread", dist.LogNormal(0.0, 1.0))
    with pyro.plate("groups", len(Y)):
        pyro.sample("y", dist.Normal(pyro.sample("u", dist.Normal(level, spread)), NOISE), obs=Y)


def test_a_mixtures_density_is_scipys_and_its_draws_follow_it():
    locs, factors = (
        torch.tensor([[0.0, 0.0], [9.0, 1.0]]),
        torch.rand(2, 2, 2).tril() + torch.eye(2),
    )
    mixture = StudentMixture(torch.tensor([0.3, 0.7]).log(), locs, factors)
    x = mixture.draw(20_000)
    parts = [stats.multivariate_t(loc, root @ root.T, df=4) for loc, root in zip(locs, factors)]
    assert mixture.log_density(x).exp().numpy() == pytest.approx(
        0.3 * parts[0].pdf(x) + 0.7 * parts[1].pdf(x)
    )
    ratios = dist.Normal(locs[1], 1.0).log_prob(x).sum(1) - mixture.log_density(x)
    assert ratios.exp().mean() == pytest.approx(1, abs=0.03)


def test_the_metric_of_a_gaussian_is_exact_from_draws_that_are_too_narrow():
    root = (torch.eye(6) + torch.randn(6, 6).tril(-1)) * torch.logspace(-3, 3, 6)[:, None]
    x = 3 * torch.randn(200, 6) @ root.T
    metric = Metric.fitted(x, -torch.cholesky_solve(x.T, root).T)
    white = metric.whiten(root.T)
    assert_close(white @ white.T, torch.eye(6), atol=1e-5, rtol=0)


def test_a_low_rank_metric_finds_the_one_long_direction_among_many():
    u = torch.nn.functional.normalize(torch.randn(600), dim=0)
    z = torch.randn(2000, 600)
    metric = Metric.fitted(z + 9 * (z @ u).outer(u), -z + 0.9 * (z @ u).outer(u))
    assert metric.basis.shape[1] < 30
    assert metric.whiten(10 * u[None]).norm() == pytest.approx(1, abs=0.25)


def test_a_transition_keeps_a_posterior_whose_steps_vary_widely():
    density = make_target(from_density(lambda x: (0.5 * x - x.exp()).sum(), 1))
    start = state = State.at(density, dist.Gamma(0.5, 1.0).sample([40_000, 1]).log())
    kernel = Kernel.fitted(density, state)._replace(usual_slope=torch.tensor(0.1))
    for _ in range(8):
        state = kernel(state, 2.0, 2).state
    assert (state.x != start.x).double().mean() > 0.8
    assert stats.kstest(state.x[:, 0].exp(), stats.gamma(0.5).cdf).pvalue > 0.01


def test_the_effective_size_is_arvizs():
    x = torch.randn(256, 200, 1)
    for t in range(1, 200):
        x[:, t] = 0.8 * x[:, t - 1] + 0.6 * x[:, t]
    assert effective_sizes(x, 256).item() == pytest.approx(arviz.ess(x[..., 0].numpy()), rel=0.2)


def test_chains_that_drift_together_are_worth_few_draws():
    x = torch.randn(128, 40, 50)
    assert effective_sizes(x, 128).min() > 3000
    x[..., 0] -= 3 * (-torch.arange(40) / 8).exp()
    assert effective_sizes(x, 128)[0] < 50


def test_chains_that_start_in_a_funnels_neck_run_until_they_have_left_it():
    density = recorded(make_target(from_density(lambda x: (x / 2 - x.exp() / 50).sum(), 20)))
    *_, last = run_chains(density, torch.randn(512, 20) - 150, Job(0.1, Allowance()))
    exact = stats.loggamma(0.5, loc=math.log(50))
    assert last.points.mean().item() == pytest.approx(exact.mean(), abs=0.03 * exact.std())


def test_chains_that_never_meet_are_not_trusted():
    density = recorded(make_target(from_density(lambda x: -((x.abs() - 30) ** 2).sum(), 1)))
    starts = 30 * torch.randn(512, 1).sign() + torch.randn(512, 1)
    *_, last = run_chains(density, starts, Job(0.1, Allowance(work=2**25)))
    assert "mix slowly at 'x'" in last.fault


def test_noncentring_whitens_gaussian_groups_exactly_and_keeps_the_density():
    joint, x = recorded(make_target(groups)), torch.randn(300, 7)
    noncentring = Noncentring.learned(joint, x)
    u = noncentring.from_centred(x)
    variances = 1 / ((-2 * x[:, 1:2]).exp() + NOISE**-2)
    means = variances * (x[:, :1] * (-2 * x[:, 1:2]).exp() + Y / NOISE**2)
    assert_close(u[:, 2:], (x[:, 2:] - means) / variances.sqrt())
    assert_close(noncentring.to_centred(u), x)
    assert_close(noncentring.joint.log_joint(u), joint.log_joint(x) + 2.5 * variances[:, 0].log())


def test_gaussian_sites_are_integrated_out_exactly():
    collapsed = Collapsed.of(recorded(make_target(groups)), torch.randn(50, 7))
    assert list(collapsed.layout.sites) == ["spread"]
    log_spreads = torch.tensor([[-12.0], [0.0], [3.0]])
    covariances = 25 + ((2 * log_spreads).exp() + NOISE**2)[..., None] * torch.eye(5)
    exact = dist.MultivariateNormal(0 * Y, covariances).log_prob(Y) + dist.Normal(
        0.0, 1.0
    ).log_prob(log_spreads[:, 0])
    assert_close(collapsed.log_joint(log_spreads), exact, atol=1e-3, rtol=0)
    levels = collapsed.with_gaussian_sites(torch.zeros(20_000, 1))[:, 0]
    assert levels.std() == pytest.approx(1 / math.sqrt(1 / 25 + 5 / (1 + NOISE**2)), rel=0.02)


@pytest.mark.parametrize("extra", [lambda x: x[0] ** 4 + x[1] ** 4, lambda x: (x > 0).sum()])
def test_nothing_else_is_integrated_out(extra):
    density = make_target(from_density(lambda x: -x.square().sum() - extra(x), 2))
    assert Collapsed.of(density, torch.randn(50, 2)) is None


@pytest.mark.parametrize("roughness, most", [(0.0, 400), (1.0, 2080)])
def test_a_density_is_interpolated_only_if_it_is_smooth(roughness, most):
    def log_density(x):
        return x[..., 0] - x[..., 0].exp() - (x[..., 1] - x[..., 0]).square() / 2

    def rough(x):
        return log_density(x) + roughness * (300 * x[..., 0]).sin()

    density, q = make_target(from_density(rough, 2)), FullGaussian(torch.zeros(2), torch.eye(2))
    emulated, x = Emulated(density.layout, density.plan, {}, density, q, 0.05), torch.randn(2048, 2)
    errors, weights = emulated.log_joint(x) - density.log_joint(x), log_density(x).softmax(0)
    assert (weights @ errors.square()).sqrt() < 0.05
    assert most / 8 < sum(len(z) for z, _ in emulated.known) <= most
