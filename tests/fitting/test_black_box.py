"""`fit` on models without usable gradients, against the same models with them."""

import zlib
from functools import cache

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

from benchmarks.problems import black_box
from benchmarks.problems.posteriordb import load_reference
from benchmarks.scores import NUM_DRAWS, draw_errors
from pyro_laplace_vi import (
    AutoFullCovariance,
    AutoMeanField,
    ConvergenceWarning,
    ModelError,
    MultifidelityELBO,
    PathwiseELBO,
    ScoreELBO,
    Simulator,
    Status,
)
from tests.fitting.test_accuracy import POSTERIORDB, needs_posteriordb
from tests.models import fit, kl, poor_fit

T = torch.linspace(0, 2, 12)
Y = 1.5 * torch.exp(-0.8 * T) + 0.05 * torch.sin(17 * T)


def decay(theta):
    return theta[0] * torch.exp(-theta[1] * T)


def numpy_decay(theta):
    return theta[0] * np.exp(-theta[1] * T.double().numpy())


def decay_model(solve, prior_sd=0.5):
    """With twelve readings the noise is skewed, so a fit of this model may warn."""

    def model():
        theta = pyro.sample("theta", dist.LogNormal(0.0, prior_sd).expand([2]).to_event(1))
        noise = pyro.sample("noise", dist.LogNormal(-3.0, 0.5))
        pyro.sample("y", dist.Normal(solve(theta), noise).to_event(1), obs=Y)

    return model


@cache
def best_decay_gaussian(prior_sd=0.5):
    """By quadrature and L-BFGS on the ELBO, written out by hand in the logs of the latents."""
    line, mass = map(torch.as_tensor, np.polynomial.hermite_e.hermegauss(9))
    z, weights = torch.cartesian_prod(*[line] * 3), torch.cartesian_prod(*[mass] * 3).prod(1)
    loc = torch.tensor([0.4, -0.2, -3.0], dtype=torch.float64, requires_grad=True)
    factor = (0.05 * torch.eye(3, dtype=torch.float64)).requires_grad_()

    def loss():
        optimiser.zero_grad()
        logs = loc + z @ factor.tril().T
        squares = (decay(logs.exp().T[..., None]) - Y).square()
        log_likelihood = -squares.sum(1) / (2 * logs[:, 2].exp() ** 2) - len(Y) * logs[:, 2]
        log_prior = -logs[:, :2].square().sum(1) / (2 * prior_sd**2) - 2 * (logs[:, 2] + 3) ** 2
        elbo = (
            log_likelihood + log_prior
        ) @ weights / weights.sum() + factor.diag().abs().log().sum()
        (-elbo).backward()
        return -elbo

    optimiser = torch.optim.LBFGS([loc, factor], max_iter=500, line_search_fn="strong_wolfe")
    optimiser.step(loss)
    root = factor.detach().tril()
    return dist.MultivariateNormal(loc.detach(), root @ root.T)


@pytest.fixture
def truth():
    return best_decay_gaussian()


@pytest.mark.parametrize(
    "solve",
    [
        lambda theta: decay(theta.detach()),
        lambda theta: decay([theta[0], theta[1].item()]),
        lambda theta: torch.as_tensor(numpy_decay(theta.numpy())),
        lambda theta: 0.9 * decay(theta) + 0.1 * decay(theta).detach(),
    ],
)
@poor_fit
def test_missing_or_wrong_gradients_are_found(solve, truth):
    result = fit(decay_model(solve), correct=False)
    assert "missing or wrong" in result.reason
    assert kl(result.guide, truth) < 0.02
    assert 0 < (needed := result.history[-1].num_runs) <= result.num_runs <= 1.5 * (needed + 1)
    with pytest.raises(ModelError, match="missing or wrong"):
        fit(decay_model(solve), loss=PathwiseELBO())


@poor_fit
def test_a_change_point_is_not_left_at_its_prior():
    t = torch.arange(200.0)
    y = 1.5 * (t > 130) + 0.5 * torch.randn(200)

    def model():
        change = pyro.sample("change", dist.Uniform(0.0, 200.0))
        pyro.sample("y", dist.Normal(1.5 * (t > change), 0.5).to_event(1), obs=y)

    weights = dist.Normal(1.5 * (t > t[:, None]), 0.5).log_prob(y).sum(1).softmax(0)
    assert fit(model).sample(500)["change"].mean().item() == pytest.approx(
        (weights @ t).item(), abs=1.5
    )


def test_kinks_are_not_mistaken_for_wrong_gradients():
    def model():
        pyro.sample(
            "y",
            dist.Laplace(pyro.sample("x", dist.Laplace(0.0, 0.3)), 1.0).expand([12]).to_event(1),
            obs=Y,
        )

    assert all("Pathwise" in fit(model, seed=seed).reason for seed in range(10))


@pytest.mark.parametrize(
    ("problem", "limit", "runs"),
    [
        (black_box.sine(True), 1e-3, 50),
        (black_box.darcy(), 0.1, 150),
        pytest.param(black_box.epidemic(), 0.05, 200, marks=poor_fit),
    ],
)
def test_simulators_need_few_runs(problem, limit, runs):
    solve = Simulator(problem.solver)
    result = fit(problem.model(solve))
    assert kl(result.guide, black_box.best_gaussian(problem)) < limit
    assert result.history[-1].num_runs <= result.num_runs == solve.num_runs <= runs


@needs_posteriordb
def test_lynx_hare_escapes_its_false_modes():
    result = fit(black_box.lynx_hare(POSTERIORDB, Simulator(black_box.lotka_volterra)))
    reference = load_reference(POSTERIORDB, "hudson_lynx_hare-lotka_volterra")
    assert max(draw_errors(result.sample(NUM_DRAWS), reference)) < 0.25
    assert result.num_runs <= 300


class Nearest:
    """A user's builder, and a poor one."""

    def build(self, inputs, outputs):
        self.size = len(inputs)
        return lambda rows: outputs[np.square(rows[:, None] - inputs).sum(-1).argmin(1)]


@pytest.mark.parametrize(
    "rom",
    [
        None,
        lambda theta: 1.2 * numpy_decay(theta),
        lambda theta: numpy_decay(theta[::-1]) + np.sin(50 * theta[0]),
        lambda theta: np.full(12, np.nan),
        Nearest(),
    ],
)
@poor_fit
def test_the_answer_is_the_simulators_however_poor_the_rom(rom, truth):
    assert kl(fit(decay_model(Simulator(numpy_decay, rom=rom))).guide, truth) < 0.03


def test_a_good_rom_saves_runs():
    problem = black_box.darcy()
    roms = None, lambda theta: 1.1 * problem.solver(theta)
    without, with_ = (
        fit(problem.model(Simulator(problem.solver, rom=rom))).num_runs for rom in roms
    )
    assert with_ < without / 2


@poor_fit
def test_a_jump_around_a_simulator_falls_back_on_the_unbiased_estimator(truth):
    solve = Simulator(numpy_decay)
    result = fit(decay_model(lambda theta: solve(theta) + 1e-3 * (40 * theta[0]).floor() % 2e-3))
    assert "multifidelity" in result.reason and kl(result.guide, truth) < 0.1


@poor_fit
def test_several_simulators_may_feed_each_other(truth):
    rate, scale = Simulator(lambda k: np.exp(-k * T.double().numpy())), Simulator(np.multiply)
    result = fit(decay_model(lambda theta: scale(theta[0], rate(theta[1]))))
    assert kl(result.guide, truth) < 0.02
    assert result.num_runs == rate.num_runs + scale.num_runs


@poor_fit
def test_a_hundred_thousand_outputs(truth):
    solve = Simulator(lambda theta: np.outer(numpy_decay(theta), np.linspace(1, 2, 8400)))
    assert kl(fit(decay_model(lambda theta: solve(theta)[:, 0])).guide, truth) < 0.02


@poor_fit
def test_a_vague_prior():
    truth = best_decay_gaussian(5.0)
    assert kl(fit(decay_model(Simulator(numpy_decay), 5.0)).guide, truth) < 0.03


def test_mean_field_with_a_simulator():
    problem = black_box.sine(True)
    model = problem.model(Simulator(problem.solver))
    floor = kl(fit(model, guide=AutoMeanField(model)).guide, black_box.best_gaussian(problem))
    assert floor == pytest.approx(0.464147, abs=1e-3)


@pytest.mark.parametrize("loss", [ScoreELBO, MultifidelityELBO])
@poor_fit
def test_a_given_loss_is_used(loss, truth):
    result = fit(decay_model(Simulator(numpy_decay)), loss=loss(24))
    assert result.history[0].num_particles == 24
    assert kl(result.guide, truth) < 0.05


def failing(where):
    def fn(theta):
        if where(theta):
            raise ArithmeticError("diverged")
        return numpy_decay(theta)

    return Simulator(fn)


@pytest.mark.parametrize(
    "where", [lambda theta: theta[1] > 1.2, lambda theta: zlib.crc32(theta.tobytes()) % 6 == 0]
)
@poor_fit
def test_failures_away_from_the_posterior_or_scattered_are_only_reported(where, truth):
    with pytest.warns(RuntimeWarning, match="every attempt failed"):
        result = fit(decay_model(failing(where)))
    assert result.num_failures > 0
    assert kl(result.guide, truth) < 0.03


@poor_fit
def test_a_failing_region_has_zero_density(truth):
    edge = truth.mean[1].exp().item()
    with pytest.warns(RuntimeWarning, match="zero density"):
        draws = fit(decay_model(failing(lambda theta: theta[1] > edge))).sample(4000)["theta"][:, 1]
    # Half of a Gaussian has its mean 0.8 sds from the edge.
    assert ((draws.log().mean() - truth.mean[1]) / truth.stddev[1]).item() == pytest.approx(
        -0.8, abs=0.35
    )
    assert (draws > edge).double().mean() < 0.1


@pytest.mark.parametrize("budget", [1, 5, 12, 16])
@pytest.mark.parametrize("options", [dict, lambda: {"loss": ScoreELBO(8)}])
def test_max_runs_is_never_passed(budget, options):
    solve = failing(lambda theta: zlib.crc32(theta.tobytes()) % 4 == 0 and solve.num_runs)
    with pytest.warns(ConvergenceWarning, match="max_runs"):
        result = fit(decay_model(solve), max_runs=budget, **options())
    assert result.status is Status.MAX_RUNS
    assert solve.num_runs == result.num_runs <= budget


def test_a_small_budget_still_gives_the_roms_best_answer():
    problem = black_box.sine(True)
    with pytest.warns(ConvergenceWarning):
        result = fit(problem.model(Simulator(problem.solver)), max_runs=12)
    assert kl(result.guide, black_box.best_gaussian(problem)) < 1e-3


@poor_fit
def test_a_given_start_is_not_screened_away():
    solve = Simulator(np.square)

    def model():
        x = pyro.sample("x", dist.Normal(0.0, 10.0))
        pyro.sample("y", dist.Normal(solve(x), 1.0), obs=torch.tensor(16.0))

    for side in (-4.0, 4.0):
        result = fit(model, guide=AutoFullCovariance(model, init_loc=[side / 2]))
        assert result.guide.median()["x"].item() == pytest.approx(side, abs=0.05)
    assert fit(model).guide.median()["x"].abs().item() == pytest.approx(4, abs=0.05)


@pytest.mark.parametrize(
    "call",
    [
        lambda solve, theta: solve(theta.detach()),
        lambda solve, theta: solve([theta[0], theta[1]]),
        lambda solve, theta: solve(theta.numpy()),
        lambda solve, theta: solve(theta).detach(),
    ],
)
@poor_fit
def test_autograd_may_be_cut_around_a_simulator(call, truth):
    solve = Simulator(numpy_decay)
    assert kl(fit(decay_model(lambda theta: call(solve, theta))).guide, truth) < 0.02
    assert solve.num_runs < 80


def test_one_detached_latent_among_many_is_found():
    def model():
        pyro.sample("many", dist.Normal(0.0, 1.0).expand([300]).to_event(1))
        pyro.sample(
            "y", dist.Normal(pyro.sample("x", dist.Normal(0.0, 1.0)).detach(), 2.0), obs=Y[0]
        )

    for seed in range(3):
        with pytest.raises(ModelError, match="missing or wrong"):
            fit(model, guide=AutoFullCovariance(model), loss=PathwiseELBO(), seed=seed)


def scalar_model(fn, y, noise=0.05):
    solve = Simulator(fn)

    def model():
        mean = solve(pyro.sample("x", dist.Normal(0.0, 1.0)))
        pyro.sample(
            "y", dist.Normal(mean, noise() if callable(noise) else noise), obs=torch.tensor(y)
        )

    return model


@pytest.mark.filterwarnings("ignore:The fit converged:RuntimeWarning")
@pytest.mark.parametrize(
    ("fn", "y", "expected"),
    [
        (lambda x: np.maximum(x - 2, 0), 0.7, 2.693),
        (lambda x: 1e30 if x < -0.5 else x, 1.0, 0.998),
        (lambda x: x if 1.5 < x < 3 else None, 2.0, 1.995),
    ],
    ids=["flat over most of the prior", "huge where it fails", "works in few places"],
)
def test_awkward_solvers(fn, y, expected):
    q = fit(scalar_model(fn, y), max_runs=400).guide.gaussian()
    assert (q.loc.item(), q.sd.item()) == pytest.approx((expected, 0.05), abs=0.01)


def test_a_solver_that_tells_nothing_is_reported():
    with pytest.warns(ConvergenceWarning, match="left at their prior"):
        assert fit(scalar_model(lambda x: 0 * x, 1.0)).status is Status.UNINFORMED


def test_a_noise_param_is_trained_beside_a_simulator():
    def noise():
        return pyro.param("noise", torch.tensor(1.0), constraint=dist.constraints.positive)

    fit(scalar_model(lambda x: 0.1 * x, 3.0, noise))
    assert pyro.param("noise").item() == pytest.approx((9 - 0.01) ** 0.5, rel=0.03)
