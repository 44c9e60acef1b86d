"""Plain `fit` gives the right posterior, whatever its shape."""

import math

import arviz
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import Predictive
from scipy import stats
from torch.testing import assert_close

import pyro_laplace_vi
from pyro_laplace_vi import (
    AutoFullCovariance,
    AutoMeanField,
    ConvergenceWarning,
    PoorFitWarning,
    Status,
    load,
)
from pyro_laplace_vi.correct.job import Allowance
from tests.models import fit, flat, from_density, regression, regression_data, regression_posterior

LEVELS = torch.tensor([0.05, 0.5, 0.95])
SHAPES = torch.linspace(0.3, 1.5, 30)


def skewed():
    pyro.sample("x", dist.Gamma(0.5, 1.0))


def sparse_shares():
    """There are too many skewed coordinates for importance weights."""
    pyro.sample("x", dist.Dirichlet(SHAPES))


def funnel():
    v = pyro.sample("v", dist.Normal(0.0, 3.0))
    pyro.sample("x", dist.Normal(0.0, (v / 2).exp()).expand([9]).to_event(1))


def assert_moments(table, means, sds, tolerance=0.12):
    means, sds = torch.as_tensor(means).numpy(), torch.as_tensor(sds).numpy()
    assert (abs(table["mean"] - means) / sds).max() < tolerance
    assert abs((table["sd"] / sds).map(math.log)).max() < tolerance


def assert_quantiles(draws, exact):
    assert exact.cdf(draws.float().quantile(LEVELS)) == pytest.approx(LEVELS.numpy(), abs=0.015)


@pytest.fixture(scope="module")
def weighed():
    return fit(skewed)


@pytest.fixture(scope="module")
def chained():
    return fit(sparse_shares)


def test_a_gaussian_posterior_is_left_alone():
    result = fit(regression, *regression_data())
    assert "corrected" not in result.reason and "mcse" not in result.summary()


def test_weights_mend_a_skew_and_give_the_evidence(weighed):
    assert "corrected by importance sampling" in weighed.reason
    assert weighed.converged and weighed.diagnose().adequate
    assert_quantiles(weighed.sample(4000)["x"], stats.gamma(0.5))
    assert abs(weighed.diagnosis.log_evidence) < 4 * weighed.diagnosis.log_evidence_se < 0.05
    assert weighed.summary(resample=False).sd["x"] > 1.3 * 0.5**0.5


def test_chains_mend_what_weights_cannot(chained):
    exact, table = dist.Dirichlet(SHAPES), chained.summary()
    assert "HMC chains" in chained.reason
    assert_moments(table, exact.mean, exact.stddev)
    errors = (table["mean"] - exact.mean.numpy()) / table["mcse"]
    assert 0.3 < errors.std() < 1.3


def test_the_correction_can_be_skipped():
    with pytest.warns(PoorFitWarning, match="resample=True"):
        result = fit(skewed, correct=False)
    assert "corrected" not in result.reason


def test_the_guide_of_a_corrected_fit_warns_when_it_is_read(weighed):
    with pytest.warns(PoorFitWarning, match="result.posterior"):
        assert isinstance(weighed.guide, AutoFullCovariance)


def test_a_tighter_tolerance_takes_more_draws(weighed):
    assert fit(skewed, tolerance=0.02).diagnosis.ess > 3 * weighed.diagnosis.ess


def test_a_seed_repeats_it_and_the_global_generator_is_left_alone(chained):
    before = torch.get_rng_state()
    assert fit(sparse_shares).summary().equals(chained.summary())
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("fitted", ["weighed", "chained"])
def test_more_draws_than_are_held_are_new_even_after_loading(fitted, request, tmp_path):
    result = request.getfixturevalue(fitted)
    result.save(tmp_path / "fit")
    loaded = load(tmp_path / "fit", skewed if fitted == "weighed" else sparse_shares)
    assert loaded.summary().equals(result.summary()) and loaded.diagnosis == result.diagnosis
    assert len(loaded.sample(40_000)["x"].unique(dim=0)) > 25_000


def test_chains_give_the_evidence(chained):
    assert abs(chained.diagnosis.log_evidence) < 4 * chained.diagnosis.log_evidence_se < 0.3


def test_only_real_chains_have_chain_statistics(weighed, chained):
    data = weighed.to_arviz()
    assert data.posterior.sizes["chain"] == 1 and "sample_stats" not in data
    data = chained.to_arviz()
    assert data.sample_stats["diverging"].shape == data.posterior["x"].shape[:2] == (4, 500)
    assert arviz.rhat(data)["x"].max() < 1.02
    assert data.posterior["x"].std(["chain", "draw"]).values == pytest.approx(
        dist.Dirichlet(SHAPES).stddev, rel=0.2
    )


@pytest.mark.parametrize("parallel", [False, True])
def test_predictive_draws_the_corrected_answer_and_its_enumerated_sites(parallel):
    y = torch.tensor([-9.0, 9.0, 9.0])

    def model(y, rows=3):
        share = pyro.sample("share", dist.Beta(0.3, 0.3))
        with pyro.plate("rows", rows):
            z = pyro.sample("z", dist.Bernoulli(share), infer={"enumerate": "parallel"})
            pyro.sample("y", dist.Normal(18 * z - 9, 1.0), obs=y)
        pyro.sample("unused", dist.Gamma(0.5, 1.0))

    predictive = Predictive(
        model, guide=fit(model, y).posterior, num_samples=400, parallel=parallel
    )
    draws = predictive(None)
    assert_close(draws["y"].mean(0).flatten(), y, atol=0.3, rtol=0)
    assert stats.kstest(draws["unused"].flatten(), stats.gamma(0.5).cdf).pvalue > 0.01
    new_rows = predictive(None, 5)["z"]
    assert new_rows.shape[-1] == 5 and new_rows.mean() == pytest.approx(2.3 / 3.6, abs=0.06)


def test_predictive_serves_a_model_that_is_written_for_one_draw():
    y = torch.tensor([-9.0, 9.0, 9.0, -9.0, 9.0])

    def model(y):
        means = pyro.sample("means", dist.Normal(torch.tensor([-8.0, 8.0]), 2.0).to_event(1))
        with pyro.plate("rows", 5):
            z = pyro.sample("z", dist.Categorical(torch.ones(2)), infer={"enumerate": "parallel"})
            pyro.sample("y", dist.Normal(means[z], 0.1), obs=y)

    draws = Predictive(model, guide=fit(model, y).posterior, num_samples=100)(None)
    assert_close(draws["y"].mean(0).flatten(), y, atol=0.1, rtol=0)


def test_parallel_prediction_does_not_depend_on_the_form_of_the_training_data():
    def model(x, y=None):
        slopes = pyro.sample("slopes", dist.Normal(0.0, 5.0).expand([2]).to_event(1))
        with pyro.plate("rows", len(x)):
            level = pyro.sample("level", dist.Normal(x @ torch.ones(2), 0.1))
            pyro.sample("y", dist.Normal(level + (slopes * x).sum(-1), 0.1), obs=y)

    x = torch.randn(30, 2)
    result = fit(model, x.double(), 3 * x[:, 0].double())
    draws = Predictive(model, guide=result.posterior, num_samples=200, parallel=True)(x)
    assert_close(draws["y"].mean(0).float(), 3 * x[:, 0], atol=0.1, rtol=0)


def test_an_interrupt_keeps_the_best_answer_so_far(monkeypatch):
    spend, batches = Allowance.spend, iter(range(10**6))

    def interrupted(*args):
        if next(batches) == 25:
            raise KeyboardInterrupt
        spend(*args)

    monkeypatch.setattr(Allowance, "spend", interrupted)
    with (
        pytest.warns(PoorFitWarning, match="not fully"),
        pytest.warns(ConvergenceWarning, match="interrupted"),
    ):
        result = fit(sparse_shares)
    assert result.status is Status.INTERRUPTED and "HMC chains" in result.reason
    assert_moments(
        result.summary(), dist.Dirichlet(SHAPES).mean, dist.Dirichlet(SHAPES).stddev, 0.25
    )


def test_what_the_budget_cannot_mend_is_said(monkeypatch):
    def rings():
        pyro.factor("rings", -((flat("x", 12, 2).norm(dim=1) - 5) ** 2).sum() * 200)

    monkeypatch.setattr(pyro_laplace_vi.budget, "CORRECTION_WORK", 2**26)
    with pytest.warns() as caught:
        result = fit(rings)
    (message,) = [str(w.message) for w in caught if w.category is PoorFitWarning]
    assert "mix slowly at 'x'" in message and "Reparameterise" in message
    with pytest.warns(PoorFitWarning, match="some repeat"):
        result.sample(50_000)


@pytest.mark.parametrize(("dim", "places"), [(1, (-10.0, 10.0)), (5, (0.0, 20.0))])
def test_two_modes_get_their_shares_and_their_evidence(dim, places):
    centres = torch.tensor(places)[:, None] / dim**0.5

    def density(x):
        return (
            torch.tensor([0.7, 0.3]).log() + dist.Normal(centres, 1.0).log_prob(x).sum(1)
        ).logsumexp(0)

    result = fit(from_density(density, dim))
    assert "2 modes" in result.reason
    assert (result.sample(4000)["x"].mean(1) < centres.mean()).double().mean() == pytest.approx(
        0.7, abs=0.03
    )
    assert result.diagnosis.log_evidence == pytest.approx(0, abs=0.05)


def test_modes_that_each_need_chains_get_their_shares():
    def model():
        sparse_shares()
        side = flat("side")
        pyro.factor("sides", torch.logaddexp(-((side - 8) ** 2), -((side + 8) ** 2) - 1))

    result = fit(model, guide=AutoFullCovariance(model))
    assert "HMC chains in 2 modes" in result.reason
    assert (result.sample(2000)["side"] > 0).double().mean() == pytest.approx(
        1 / (1 + math.exp(-1)), abs=0.04
    )


def relabelled():
    y = torch.cat([torch.linspace(-1, 1, 8) + centre for centre in (-6, 1, 1, 9)])
    weights = dist.Categorical(pyro.sample("weights", dist.Dirichlet(torch.ones(3))))
    x = pyro.sample("x", dist.Normal(0.0, 10.0).expand([3]).to_event(1))
    pyro.sample(
        "y", dist.MixtureSameFamily(weights, dist.Normal(x, 1.0)).expand([32]).to_event(1), obs=y
    )


def flipped():
    pyro.sample(
        "y", dist.Normal(pyro.sample("x", dist.Normal(0.0, 3.0)) ** 2, 1.0), obs=torch.tensor(5.0)
    )


def turned():
    t, x = torch.linspace(0, 6, 6), pyro.sample("x", dist.Normal(0.0, 10.0))
    pyro.sample("y", dist.Normal((t + x).sin(), 0.6).to_event(1), obs=(t + 1).sin())


@pytest.mark.parametrize("model", [relabelled, flipped, turned])
def test_copies_of_a_mode_are_one_mode(model):
    result = fit(model, tolerance=0.03)
    assert "left out" in result.diagnosis.verdict and "modes" not in result.reason
    assert result.summary(sites=["x"]).sd.max() < 0.5


@pytest.mark.parametrize("guide", [lambda model: None, AutoFullCovariance])
def test_a_funnel(guide):
    assert_quantiles(fit(funnel, guide=guide(funnel)).sample(2000)["v"], stats.norm(0, 3))


def test_one_heavy_tail_among_many_gaussians():
    def density(x):
        return dist.StudentT(3.0).log_prob(x[0]) - x[1:].square().sum() / 2 - x[1:].sum() ** 2 / 20

    draws = fit(from_density(density, 21)).sample(2000)["x"][:, 0]
    assert_quantiles(draws, stats.t(3))
    assert (draws.abs() > 5).double().mean() == pytest.approx(2 * stats.t(3).sf(5), rel=0.4)


def test_a_posterior_with_no_moments():
    assert_quantiles(
        fit(lambda: pyro.sample("x", dist.Cauchy(0.0, 1.0))).sample(2000)["x"], stats.cauchy
    )


def test_a_density_with_jumps():
    steps = torch.tensor([0.0, 1.0, 3.0, 0.5, 2.0])

    def model():
        x = pyro.sample("x", dist.Uniform(0.0, 5.0))
        pyro.factor("steps", (steps * ((x - torch.arange(5) - 0.5).abs() <= 0.5)).sum())

    result = fit(model)
    assert result.converged
    assert_close(
        result.sample(2000)["x"].histc(5, 0, 5) / 2000, steps.softmax(0), atol=0.03, rtol=0
    )


def test_a_model_in_numpy_is_corrected_within_its_runs():
    runs = []

    def model():
        runs.append(None)
        pyro.factor("density", torch.tensor(stats.gumbel_r.logpdf(flat("x").item()) * 0.7))

    result = fit(model, max_runs=6000)
    assert "corrected" in result.reason and result.num_runs <= 6000
    assert len(runs) == pytest.approx(result.num_runs, abs=10)
    assert_quantiles((-result.sample(2000)["x"]).exp(), stats.gamma(0.7, scale=1 / 0.7))


def test_a_mean_field_guide_is_corrected_to_the_correlated_posterior():
    data = regression_data(columns=12, correlation=0.98)
    exact = regression_posterior(*data)
    assert_moments(
        fit(regression, *data, guide=AutoMeanField(regression)).summary(), exact.mean, exact.stddev
    )


def test_a_model_past_the_dense_limit_is_fitted():
    def model():
        x = pyro.sample("x", dist.Normal(0.0, 1.0).expand([3100]).to_event(1))
        pyro.sample("y", dist.Normal(x[:3].sum() + x.mean(), 0.3), obs=torch.tensor(2.0))

    row = (torch.arange(3100) < 3) + 1 / 3100
    total = row @ row + 0.09
    result = fit(model)
    assert "too many latents" in result.reason
    assert_moments(result.summary(), 2 * row / total, (1 - row**2 / total).sqrt(), 0.15)


def test_a_shallow_second_peak_is_not_taken_for_a_copy():
    y = stats.skewnorm(3).ppf(torch.linspace(0.03, 0.97, 25)) * 3
    y, grids = torch.tensor(y).float(), torch.linspace(-1, 1, 81)

    def density(x):
        z = (y - x[..., :1]) / x[..., 1:2].exp()
        terms = torch.special.log_ndtr(x[..., 2:] * z) - z**2 / 2 - x[..., 1:2]
        return terms.sum(-1) - x[..., 2] ** 2 / 32

    points = torch.cartesian_prod(2 + 5 * grids, 0.8 + grids, 14 * grids)
    weights = density(points).softmax(0)
    mean = weights @ points
    for seed in range(4):
        table = fit(from_density(density, 3), seed=seed).summary()
        assert_moments(table, mean, (weights @ (points - mean) ** 2).sqrt())
