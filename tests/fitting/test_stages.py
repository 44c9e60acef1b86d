"""How a fit stops, moves between modes, and what it leaves of the caller's things."""

import pickle

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import Predictive
from scipy.stats import kstest

from benchmarks.problems import black_box
from pyro_laplace_vi import (
    AutoFullCovariance,
    AutoLaplaceFamily,
    AutoMeanField,
    AutoNestedLaplace,
    ConvergenceWarning,
    ModelError,
    MultifidelityELBO,
    NaturalGradient,
    PathwiseELBO,
    PoorFitWarning,
    ScoreELBO,
    Simulator,
    Status,
    load,
)
from pyro_laplace_vi.approx.nested.table import Table
from tests.defaults import linear
from tests.guides.test_laplace import counts
from tests.models import fit, poor_fit, train


def exponentials():
    """In log space the best Gaussian is N(-1/2, 1) in each coordinate."""
    pyro.sample("x", dist.Exponential(torch.ones(3)).to_event(1))


def error_of(result):
    q = result.guide.gaussian()
    return max((q.loc + 0.5).abs().max(), q.sd.log().abs().max()).item()


@poor_fit
@pytest.mark.parametrize("loss", [lambda: None, PathwiseELBO, lambda: ScoreELBO(64)])
def test_a_converged_fit_is_within_its_tolerance_of_the_optimum(loss):
    draws = []
    for tolerance in (0.6, 0.15):
        fits = [fit(exponentials, loss=loss(), tolerance=tolerance, seed=seed) for seed in range(4)]
        assert max(map(error_of, fits)) < tolerance
        draws.append(sum(step.num_particles for result in fits for step in result.history))
    assert draws[0] < draws[1]


def test_the_tolerance_decides_what_is_a_poor_match(tmp_path):
    def skewed():
        pyro.sample("x", dist.Gamma(2.0, 1.0))

    with pytest.warns(PoorFitWarning):
        fit(skewed, tolerance=0.03, correct=False).save(tmp_path / "strict")
    assert not load(tmp_path / "strict", skewed).diagnose().adequate
    assert fit(skewed, tolerance=0.3, correct=False).diagnose().adequate
    with pytest.raises(ValueError, match="tolerance must be positive"):
        fit(skewed, tolerance=0)


@poor_fit
def test_a_tighter_tolerance_buys_more_runs():
    problem = black_box.darcy()
    loose, tight = (fit(problem.model(Simulator(problem.solver)), tolerance=t) for t in (0.8, 0.1))
    assert loose.num_runs < tight.num_runs


def test_a_posterior_that_piles_against_a_hard_edge_has_stalled():
    def model():
        x = pyro.sample("x", dist.Normal(0.0, 1.0))
        pyro.factor("edge", torch.where(x < 0, 30 * x, -torch.inf))

    with pytest.warns(ConvergenceWarning, match="jump or end abruptly near site 'x'"):
        assert fit(model, correct=False).status is Status.STALLED


def test_a_gradient_that_no_number_of_draws_can_settle_is_noisy():
    with pytest.warns(ConvergenceWarning, match="most draws allowed leave site 'x'"):
        assert fit(exponentials, tolerance=1e-7, correct=False).status is Status.NOISY


def two_modes():
    """The narrow mode at the prior's centre holds a thousandth of the mass."""
    x = pyro.sample("x", dist.Normal(0.0, 10.0))
    near, far = dist.Normal(0.0, 0.3).log_prob(x) - 7, dist.Normal(9.0, 1.0).log_prob(x)
    pyro.factor("modes", torch.logaddexp(near, far))


@pytest.fixture
def moving_seed():
    return next(s for s in range(20) if "heavier mode" in fit(two_modes, seed=s).reason)


def test_a_move_to_a_heavier_mode_keeps_the_history_and_the_budget(moving_seed):
    result = fit(two_modes, seed=moving_seed)
    assert [step.step for step in result.history] == list(range(1, len(result.history) + 1))
    assert abs(result.history[0].loc) < 1 and abs(result.history[-1].loc - 9) < 0.2
    with pytest.warns(ConvergenceWarning, match="max_steps"):
        cut = fit(two_modes, seed=moving_seed, max_steps=len(result.history) - 1)
    assert len(cut.history) == len(result.history) - 1


def test_a_checkpoint_does_not_change_the_answer(moving_seed, tmp_path):
    plain = fit(two_modes, seed=moving_seed).guide.median()["x"]
    assert fit(two_modes, seed=moving_seed, checkpoint=tmp_path / "a").guide.median()["x"] == plain
    fit(two_modes, seed=moving_seed, checkpoint=tmp_path / "b", callback=lambda step: True)
    assert abs(fit(two_modes, checkpoint=tmp_path / "b").guide.median()["x"] - plain) < 0.05


def test_a_resumed_history_keeps_its_large_factors(tmp_path):
    def model():
        pyro.sample("x", dist.Normal(0.0, 2.0).expand([60]).to_event(1))

    stopped = fit(model, checkpoint=tmp_path, callback=lambda step: True)
    resumed = fit(model, checkpoint=tmp_path)
    assert torch.equal(resumed.history[0].scale_tril, stopped.history[0].scale_tril)


def test_using_an_old_result_leaves_a_module_as_the_last_fit_left_it():
    net = torch.nn.Linear(1, 1)

    def model(y):
        shift = pyro.module("net", net)(torch.zeros(1))
        mean = pyro.deterministic("mean", shift + pyro.sample("x", dist.Normal(0.0, 0.1)))
        pyro.sample("y", dist.Normal(mean, 1.0).to_event(1), obs=y)

    first, second = (fit(model, torch.tensor([y])) for y in (5.0, -2.0))
    for _ in range(2):
        assert first.summary()["mean"]["mean[0]"] == pytest.approx(5, abs=0.03)
        first.diagnose(), first.to_arviz(8)
        assert net.bias.item() == pytest.approx(-2, abs=0.03)
    assert second.summary()["mean"]["mean[0]"] == pytest.approx(-2, abs=0.03)


@pytest.mark.parametrize(
    "change", [lambda net: net.requires_grad_(False), lambda net: net.bias.data.zero_()]
)
def test_a_result_keeps_its_weights_whatever_becomes_of_the_module(change):
    net = torch.nn.Linear(1, 1)

    def model():
        shift = pyro.module("net", net)(torch.zeros(1))
        mean = pyro.deterministic("mean", shift + pyro.sample("x", dist.Normal(0.0, 0.1)))
        pyro.sample("y", dist.Normal(mean, 1.0).to_event(1), obs=torch.tensor([5.0]))

    result, pending = fit(model), net(torch.ones(1, requires_grad=True)).sum()
    change(net)
    bias = net.bias.item()
    for _ in range(2):
        assert result.summary()["mean"]["mean[0]"] == pytest.approx(5, abs=0.03)
    assert net.bias.item() == bias
    pending.backward()


@poor_fit
@pytest.mark.parametrize("make", [PathwiseELBO, lambda: MultifidelityELBO(8)])
def test_a_loss_is_left_as_it_was_given(make):
    loss = make()
    before = pickle.dumps(loss)
    if isinstance(loss, PathwiseELBO):
        assert fit(exponentials, loss=loss).history[-1].num_particles > 32
    else:
        assert "Multifidelity" in fit(linear.model, Simulator(linear.solver), loss=loss).reason
    assert pickle.dumps(loss) == before


def location(y):
    mean = pyro.sample("mean", dist.Normal(0.0, 10.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(mean, 1.0), obs=y["y"] if hasattr(y, "columns") else y)


@pytest.mark.parametrize(
    "make", [torch.tensor, np.array, pd.Series, lambda y: pd.DataFrame({"y": y})]
)
def test_editing_the_data_does_not_change_an_old_result(make):
    y = make([1.0, 2.0, 3.0])
    result = fit(location, y)
    before = result.to_arviz(8).log_likelihood["y"].values, result.diagnose()
    y += 10
    assert (result.to_arviz(8).log_likelihood["y"].values == before[0]).all()
    assert result.diagnose() == before[1]


def test_data_outside_the_arguments_that_have_changed_are_noticed():
    y = np.array([1, 2, 3], np.float32)
    shared = torch.from_numpy(y)
    result = fit(lambda: location(shared))
    y += 10
    for call in (result.diagnose, result.to_arviz, lambda: result.sample(resample=True)):
        with pytest.raises(ModelError, match="no longer gives the log joint"):
            call()
    assert result.summary()["mean"]["mean"] == pytest.approx(2, abs=0.01)


def grouped(y):
    level = pyro.sample("level", dist.Normal(0.0, 3.0))
    with pyro.plate("groups", len(y)):
        pyro.sample("y", dist.Poisson(pyro.sample("a", dist.Normal(level, 0.3)).exp()), obs=y)


COUNTS = torch.tensor([12.0, 20, 9, 15])


@pytest.mark.parametrize("kind", [AutoLaplaceFamily, AutoNestedLaplace])
def test_a_guide_can_be_called_after_unpickling_and_after_a_warm_start(kind):
    first = fit(grouped, COUNTS, guide=kind(grouped))
    restored, median = pickle.loads(pickle.dumps(first.guide)), first.guide.median()["a"]
    fit(grouped, 9 * COUNTS, guide=first.guide)
    for guide in (restored, first.guide):
        draws = torch.stack([guide(COUNTS)["a"].detach() for _ in range(40)])
        assert (draws.mean(0) - median).abs().max() < 0.15


def test_predictive_and_sample_agree_where_the_table_of_locals_is_rough(monkeypatch):
    result = fit(grouped, COUNTS, guide=AutoNestedLaplace(grouped))
    monkeypatch.setattr("pyro_laplace_vi.approx.nested.posterior.MAX_TABLE_ERROR", -1.0)
    monkeypatch.setattr(Table, "__call__", None)  # Neither may use the table.
    predicted = Predictive(result.guide, num_samples=1000, parallel=True)(COUNTS)["a"]
    assert (predicted.mean(0) - result.sample()["a"].mean(0)).abs().max() < 0.03


def test_init_scale_alone_is_where_a_new_guide_starts():
    train(location, AutoMeanField(location), NaturalGradient(), PathwiseELBO(), 5, COUNTS)
    guide = AutoMeanField(location, init_scale=3.0)
    guide(COUNTS)
    assert guide.gaussian().sd.item() == pytest.approx(3)


def test_sobol_draws_that_are_asked_for_stay_sobol_in_many_dimensions():
    inputs = []

    def model(solve):
        pyro.factor("f", solve(pyro.sample("x", dist.Normal(0.0, 1.0).expand([80]).to_event(1))))

    solve = Simulator(lambda x: inputs.append(x) or 0.0)
    guide = AutoFullCovariance(model, init_loc=torch.zeros(80), init_scale=1.0)
    ScoreELBO(256, sampling="sobol").loss(model, guide, solve)
    # Independent draws would put the worst of 80 columns about 0.11 from the normal distribution.
    assert kstest(np.array(inputs[1:]), "norm").statistic.max() < 0.03


@pytest.mark.parametrize("tolerance", [0.4, 0.1])
@poor_fit
def test_a_converged_simulator_fit_is_within_its_tolerance_of_the_optimum(tolerance):
    problem = black_box.darcy()
    best = black_box.best_gaussian(problem)
    q = fit(problem.model(Simulator(problem.solver)), tolerance=tolerance).guide.gaussian()
    assert ((q.loc - best.mean) / best.stddev).abs().max() < tolerance
    assert (q.sd / best.stddev).log().abs().max() < tolerance


@pytest.mark.parametrize("seed", range(6))
@poor_fit
def test_the_laplace_family_does_not_stop_where_its_basis_is_renewed(seed):
    found, best = (
        fit(counts, guide=make(counts), seed=seed)
        for make in (AutoLaplaceFamily, AutoFullCovariance)
    )
    q, best = found.guide.gaussian(), best.guide.gaussian()
    assert ((q.loc - best.loc) / best.sd).abs().max() < 0.12


@pytest.mark.parametrize("kind", [AutoFullCovariance, AutoLaplaceFamily, AutoNestedLaplace])
def test_training_a_results_guide_further_leaves_the_result_as_it_was(kind):
    result = fit(grouped, COUNTS, guide=kind(grouped))
    before, median = result.summary(), result.guide.median()["level"]
    train(grouped, result.guide, NaturalGradient(), PathwiseELBO(), 10, 9 * COUNTS)
    assert result.guide.median()["level"] > median + 1
    assert result.summary().equals(before)


@poor_fit
@pytest.mark.parametrize("make", [NaturalGradient, lambda: pyro.optim.Adam({"lr": 0.02})])
def test_an_optimiser_is_left_as_it_was_given(make):
    fit(exponentials, optim=(optim := make()), tolerance=0.3)
    assert optim.get_state() == {}


def test_a_callback_finds_the_latest_state_in_the_guide():
    guide, gaps = AutoNestedLaplace(grouped), []
    fit(
        grouped,
        COUNTS,
        guide=guide,
        callback=lambda step: gaps.append(guide.gaussian().loc - step.loc),
    )
    assert len(gaps) > 1 and not torch.cat(gaps).any()
