from functools import partial

import pyro
import pytest
import torch
from pyro.infer import SVI
from torch.testing import assert_close

from benchmarks.problems import black_box
from pyro_laplace_vi import (
    AutoFullCovariance,
    AutoMeanField,
    MultifidelityELBO,
    NaturalAdam,
    NaturalGradient,
    NaturalNewton,
    PathwiseELBO,
    ScoreELBO,
    Simulator,
)
from pyro_laplace_vi.gaussian.curvature import Curvature, local_hessian, newton_step
from tests import exact
from tests.models import (
    FAMILIES,
    beta_binomial,
    fit,
    from_density,
    kl,
    make_target,
    poor_fit,
    random_gaussian,
    regression,
    regression_data,
    regression_posterior,
    train,
)

MEAN_FIELD_FLOOR = 0.464147


def sine_posterior(problem):
    eye = torch.eye(7, dtype=torch.float64)
    matrix = torch.as_tensor(problem.solver(eye.numpy()))
    precision = matrix.T @ matrix / problem.noise**2 + eye / problem.prior_sd**2
    mean = torch.linalg.solve(precision, matrix.T @ torch.as_tensor(problem.y) / problem.noise**2)
    return torch.distributions.MultivariateNormal(mean, precision_matrix=precision)


def run(problem, optim, loss, runs, guide_class=AutoFullCovariance):
    pyro.clear_param_store()
    pyro.set_rng_seed(0)
    solve = Simulator(problem.solver)
    model = problem.model(solve)
    guide = guide_class(model)
    svi = SVI(model, guide, optim, loss)
    while solve.num_runs <= runs - loss.num_particles:
        svi.step()
    return guide


@pytest.mark.parametrize(("warped", "expected"), [(False, 5645.66), (True, 3212.39)])
@pytest.mark.usefixtures("float64")
def test_the_sine_problems_are_the_published_ones(warped, expected):
    prior = torch.distributions.MultivariateNormal(torch.zeros(7), 0.75**2 * torch.eye(7))
    posterior = sine_posterior(black_box.sine(warped))
    assert torch.distributions.kl_divergence(prior, posterior).item() == pytest.approx(
        expected, abs=0.01
    )


@pytest.mark.parametrize("loss", [ScoreELBO, MultifidelityELBO])
def test_sine_is_solved_in_a_stock_loop(loss):
    problem = black_box.sine(True)
    assert kl(run(problem, NaturalNewton(), loss(16), 320), sine_posterior(problem)) < 1e-6
    floor = kl(run(problem, NaturalNewton(), loss(16), 320, AutoMeanField), sine_posterior(problem))
    assert floor == pytest.approx(MEAN_FIELD_FLOOR, abs=0.02)


def test_darcy_is_solved_in_a_stock_loop():
    problem = black_box.darcy()
    assert (
        kl(run(problem, NaturalNewton(), ScoreELBO(16), 1500), black_box.best_gaussian(problem))
        < 0.15
    )


@pytest.mark.parametrize("optim", [NaturalNewton, NaturalGradient, NaturalAdam])
@pytest.mark.parametrize("guide_class", [AutoFullCovariance, AutoMeanField])
def test_rom_substeps_save_runs_with_every_optimiser(optim, guide_class):
    problem = black_box.sine(False)
    without, with_ = (
        kl(
            run(problem, optim(), MultifidelityELBO(16, 64, num_rom_substeps=n), 100, guide_class),
            sine_posterior(problem),
        )
        for n in (0, 6)
    )
    assert with_ < without * (0.9 if optim is NaturalAdam else 0.5)


@pytest.mark.parametrize(
    "option",
    [
        {"rom_substep_start": 2},
        {"rom_substep_end": 1},
        {"rom_history": 1},
        {"rom_tolerance": 1e9},
        {"num_rom_particles": 8},
        {"coefficient": "matrix"},
        {"coefficient": "componentwise"},
    ],
)
def test_every_multifidelity_option_changes_the_path(option):
    make = partial(MultifidelityELBO, 16, num_rom_substeps=1)
    a, b = (
        run(black_box.darcy(), NaturalNewton(), make(**o), 120).gaussian() for o in ({}, option)
    )
    assert not torch.allclose(a.loc, b.loc)


@pytest.mark.parametrize(
    "option",
    [
        {"hessian": "diagonal"},
        {"curvature": "same_sample"},
        {"averaging": 0.8},
        {"regularization": 20.0},
        {"initial_step": 0.01},
        {"max_step": 0.01},
        {"max_covariance_log_step": 0.1},
        {"max_mean_step": 0.1},
    ],
)
def test_every_option_changes_the_path(option):
    a, b = (
        run(black_box.darcy(), NaturalNewton(**o), ScoreELBO(), 100).gaussian()
        for o in ({}, option)
    )
    assert not torch.allclose(a.loc, b.loc)


def test_works_with_pathwise_gradients():
    data = regression_data(correlation=0.99)
    posterior, full, diagonal = (
        regression_posterior(*data),
        AutoFullCovariance(regression),
        AutoMeanField(regression),
    )
    train(regression, full, NaturalNewton(), PathwiseELBO(), 30, *data)
    # A mean-field guide's gradient keeps its noise at the optimum, so it needs more draws.
    train(regression, diagonal, NaturalNewton(), PathwiseELBO(1024), 30, *data)
    assert kl(full, posterior) < 1e-6
    assert ((diagonal.gaussian().loc - posterior.mean) / posterior.stddev).abs().max() < 0.15


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("full", [True, False])
@pytest.mark.usefixtures("float64")
def test_the_structured_solve_agrees_with_its_dense_twin(family, full):
    q, root = random_gaussian(family, 4), torch.randn(4, 4)
    gradient, precision = torch.randn(q.size), root + root.T
    dense = Curvature(precision, torch.zeros(q.size, q.size), 0.0)
    steps = (
        newton_step(q, gradient, c, 0.3, full=full) for c in (dense, dense._replace(higher=None))
    )
    assert_close(*steps)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.usefixtures("float64")
def test_lagged_curvature_is_carried_in_ordinary_coordinates(family):
    old, new = random_gaussian(family, 3), random_gaussian(family, 3)

    def hessian_whitened_by(q):
        """Of E[log p] at `old`, along the straight lines in (mean, covariance) that `q` spans."""

        def at(step):
            mean, square = q.unpack(step)
            square, factor = square.diag() if square.dim() == 1 else square, q.scale_tril
            covariance = old.scale_tril @ old.scale_tril.T + 2**0.5 * factor @ square @ factor.T
            return exact.elbo(old.loc + factor @ mean, covariance, 1.0) - covariance.logdet() / 2

        hessian = torch.autograd.functional.hessian(at, torch.zeros(q.size))
        higher = hessian.clone()
        higher[:3, :3] = 0
        return Curvature(-hessian[:3, :3], higher, 0.0)

    assert_close(hessian_whitened_by(old).transported(old, new), hessian_whitened_by(new))


@pytest.mark.usefixtures("float64")
def test_the_pullback_is_needed_even_on_a_gaussian():
    q = random_gaussian(FAMILIES[0], 3)
    target = make_target(from_density(partial(exact.log_density, skew=0.0), 3))
    estimate = PathwiseELBO(8, resample=False).estimate(q, target)
    hessian = exact.local_derivatives(q, 0.0)[2]
    assert_close(local_hessian(q, estimate.gradient, estimate.curvature()), hessian)
    assert not torch.allclose(
        local_hessian(q, 0 * estimate.gradient, estimate.curvature()), hessian
    )


def test_rejected_trials_change_nothing():
    class Hostile(ScoreELBO):
        """Every estimate after the first looks far worse."""

        calls = 0

        def estimate(self, *args, **kwargs):
            estimate, self.calls = super().estimate(*args, **kwargs), self.calls + 1
            return type(estimate)(
                **{**vars(estimate), "elbo": estimate.elbo - 1e9 * (self.calls > 1)}
            )

    data, guide, optim = regression_data(), AutoFullCovariance(regression), NaturalNewton()
    guide(*data)
    before = [leaf.detach().clone() for leaf in guide.parameters()]
    train(regression, guide, optim, Hostile(control_variate=False), 1, *data)
    assert all(map(torch.equal, guide.parameters(), before))
    assert optim.last_step.fraction == 0
    lagged = optim.get_state()["AutoFullCovariance"][0]["lagged"]
    assert torch.equal(lagged[1][0], optim.last_step.estimate.precision)


def test_an_accepted_trial_gives_the_next_gradient():
    problem, loss = black_box.sine(False), ScoreELBO(16)
    solve = Simulator(problem.solver)
    model = problem.model(solve)
    svi = SVI(model, AutoFullCovariance(model), NaturalNewton(), loss)
    for _ in range(40):
        svi.step()
    before = solve.num_runs
    svi.step()
    assert solve.num_runs == before + 16


@poor_fit
def test_it_neither_crawls_nor_drifts_with_fewer_pairs_of_draws_than_dimensions():
    best = fit(beta_binomial, guide=AutoFullCovariance(beta_binomial)).diagnosis.elbo
    pyro.clear_param_store()
    guide = AutoFullCovariance(beta_binomial)
    losses = train(beta_binomial, guide, NaturalNewton(), PathwiseELBO(), 60)
    assert sum(losses[-20:]) / 20 + best < 0.8
