"""Models from Pyro's tutorials that have unmarked discrete latents, or no latents at all."""

import itertools
import time

import numpy as np
import pyro
import pyro.contrib.gp as gp
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import Predictive, config_enumerate
from torch.distributions import constraints
from torch.testing import assert_close

import pyro_laplace_vi
from pyro_laplace_vi import AutoLaplaceFamily, ConvergenceWarning, ModelError, load
from tests.models import fit

Y = torch.tensor([-0.3, 0.4, 2.6, 3.2, 0.1, 3.9, 1.6, 2.8])


def mixture(y):
    share = pyro.sample("share", dist.Beta(2.0, 2.0))
    with pyro.plate("rows", len(y)):
        side = pyro.sample("side", dist.Bernoulli(share))
        pyro.sample("y", dist.Normal(3 * side, 1.0), obs=y)


def test_an_unmarked_mixture_matches_quadrature():
    share = torch.linspace(0, 1, 2001)[1:-1, None]
    low, high = (dist.Normal(mean, 1.0).log_prob(Y).exp() for mean in (0.0, 3.0))
    rows = share * high + (1 - share) * low
    weights = (rows.log().sum(1, keepdim=True) + (share * (1 - share)).log()).softmax(0)
    draws = fit(mixture, Y).sample(4000)
    assert draws["share"].mean() == pytest.approx(float((weights * share).sum()), abs=0.01)
    assert_close(draws["side"].mean(0), (weights * share * high / rows).sum(0), atol=0.03, rtol=0)


@pytest.mark.parametrize("mark", ["parallel", "sequential"])
def test_a_mark_makes_no_difference(mark):
    marked = fit(config_enumerate(mixture, default=mark), Y)
    assert_close(marked.sample(20, seed=0), fit(mixture, Y).sample(20, seed=0))


def test_an_unmarked_model_is_predicted_saved_and_fitted_with_a_given_guide(tmp_path):
    result = fit(mixture, Y, guide=AutoLaplaceFamily(mixture))
    result.save(tmp_path / "fit.npz")
    loaded = load(tmp_path / "fit.npz", mixture, Y)
    assert_close(loaded.predict(num_samples=9, seed=1), result.predict(num_samples=9, seed=1))
    sides = Predictive(mixture, guide=result.posterior, num_samples=50)(Y)["side"]
    assert sides[:, 5].mean() > 0.9 > 0.1 > sides[:, 0].mean()


def branches(y):
    mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
    sd = 1.0 if pyro.sample("flag", dist.Bernoulli(0.5)) else 2.0
    pyro.sample("y", dist.Normal(mean, sd), obs=y[0])


def sums_over_its_plate(y):
    mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
    with pyro.plate("coins", 9):
        flag = pyro.sample("flag", dist.Bernoulli(0.5))
    pyro.sample("y", dist.Normal(mean + flag.sum(), 1.0), obs=y[2])


def joined_as_an_event(y):
    flag = pyro.sample("flag", dist.Bernoulli(0.5).expand([8]).to_event(1))
    pyro.sample("y", dist.Normal(flag, 1.0).to_event(1), obs=y)


def doubles_at_each_step(y):
    total = pyro.sample("mean", dist.Normal(0.0, 1.0))
    for step in range(40):
        total = total + pyro.sample(f"flag_{step}", dist.Bernoulli(0.5))
    pyro.sample("y", dist.Normal(total, 1.0), obs=y[2])


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (branches, "'flag'.*raises.*Do not branch"),
        (sums_over_its_plate, "'flag'.*site 'y' then has another density"),
        (config_enumerate(sums_over_its_plate), "site 'y' then has another density"),
        (joined_as_an_event, "'flag'.*pyro.plate in place of"),
        (doubles_at_each_step, "'flag_0' and 39 more.*a table of over"),
    ],
)
def test_what_enumeration_would_get_wrong_is_refused(model, message, monkeypatch):
    monkeypatch.setattr("pyro_laplace_vi.budget.MAX_STATES", 2**16)
    with pytest.raises(ModelError, match=message):
        fit(model, Y)


def test_a_model_with_only_discrete_latents_gets_its_exact_posterior():
    def sprinkler():
        rain = pyro.sample("rain", dist.Bernoulli(0.2))
        hose = pyro.sample("hose", dist.Bernoulli(0.4 - 0.39 * rain))
        pyro.sample("wet", dist.Bernoulli(0.05 + 0.5 * rain + 0.4 * hose), obs=torch.tensor(1.0))

    joint = {
        (rain, hose): [0.8, 0.2][rain]
        * abs(1 - hose - (0.4 - 0.39 * rain))
        * (0.05 + 0.5 * rain + 0.4 * hose)
        for rain, hose in itertools.product([0, 1], repeat=2)
    }
    result, evidence = fit(sprinkler), sum(joint.values())
    assert result.diagnosis.log_evidence == pytest.approx(np.log(evidence))
    expected = (joint[1, 0] + joint[1, 1]) / evidence
    assert result.summary().loc["rain", "mean"] == pytest.approx(expected, abs=0.03)
    assert "exact" in str(result.diagnosis)


def least_squares(x, y=None):
    intercept, slope = (pyro.param(name, torch.tensor(0.0)) for name in ("intercept", "slope"))
    sd = pyro.param("sd", torch.tensor(1.0), constraint=constraints.positive)
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(intercept + slope * x, sd), obs=y)


@pytest.mark.parametrize("x", [np.linspace(-1, 1, 40), np.linspace(1990, 2020, 40)])
@pytest.mark.parametrize("unit", [1.0, 1e4])
def test_params_alone_get_their_maximum_likelihood(x, unit):
    y = unit * (3 + 0.5 * (x - x.mean()) + np.random.default_rng(0).standard_normal(40))
    (slope, intercept), covariance = np.polyfit(x, y, 1, cov=True)
    result = fit(least_squares, x, y)
    errors = np.array([result.params["slope"] - slope, result.params["intercept"] - intercept])
    assert result.converged and np.abs(errors / covariance.diagonal() ** 0.5).max() < 0.01
    assert result.params["sd"] == pytest.approx((y - intercept - slope * x).std(), rel=1e-3)


def test_every_output_works_for_params_alone(tmp_path):
    x = torch.linspace(0, 1, 8)
    result = fit(least_squares, x, Y)
    params = {name: value.item() for name, value in result.params.items()}
    assert "point estimates" in str(result.diagnose()) and "slope" in result._repr_html_()
    assert result.summary()["mean"].to_dict() == pytest.approx(params)
    assert result.summary()["sd"].isna().all()
    assert result.plot().axes[0].get_title() == "Convergence"
    new = result.predict(torch.tensor([2.0]), num_samples=4000)["y"]
    assert new.mean().item() == pytest.approx(params["intercept"] + 2 * params["slope"], abs=0.1)
    assert new.std().item() == pytest.approx(params["sd"], rel=0.05)
    assert result.to_arviz(40).posterior_predictive["y"].shape == (1, 40, 8)
    result.save(tmp_path / "fit.npz")
    pyro.clear_param_store()
    assert_close(load(tmp_path / "fit.npz", least_squares, x, Y).params, result.params)
    assert Predictive(least_squares, guide=result.posterior, num_samples=3)(x)["y"].shape == (3, 8)


def test_a_mixture_whose_components_start_alike_leaves_its_saddle():
    def model(y):
        means = pyro.param("means", torch.ones(2))
        with pyro.plate("rows", len(y)):
            side = pyro.sample("side", dist.Categorical(torch.ones(2)))
            pyro.sample("y", dist.Normal(means[side], 0.3), obs=y)

    result = fit(model, torch.tensor([-2.1, -1.9, 2.9, 3.1]))
    assert sorted(result.summary()["mean"]) == pytest.approx([-2, 3], abs=1e-3)
    assert "log_likelihood" not in result.to_arviz(8).children


def test_a_change_point_is_in_the_summary():
    def model(y):
        change = pyro.sample("change", dist.Categorical(torch.ones(len(y))))
        step = pyro.sample("step", dist.Normal(0.0, 5.0))
        with pyro.plate("time", len(y)):
            pyro.sample("y", dist.Normal(step * (torch.arange(len(y)) >= change), 0.1), obs=y)

    result = fit(model, (torch.arange(9) >= 6).float())
    assert result.summary().loc["change", "50%"] == 6 and result.plot().axes


def test_a_likelihood_without_a_maximum_is_not_called_converged():
    with pytest.warns(ConvergenceWarning):
        fit(least_squares, torch.arange(2.0), torch.tensor([1.0, 2.3]), max_steps=20)


def test_a_gp_without_priors_gets_the_hyperparameters_of_its_highest_evidence(float64):
    x = torch.linspace(0, 5, 25)
    y = x.sin() + 0.2 * torch.randn(25)
    regression = gp.models.GPRegression(x, y, gp.kernels.RBF(1))
    result = fit(regression.model)
    best = torch.stack(
        [result.params[n] for n in ("kernel.variance", "kernel.lengthscale", "noise")]
    )

    def evidence(variance, length, noise):
        kernel = variance * (-(((x - x[:, None]) / length) ** 2) / 2).exp()
        return dist.MultivariateNormal(0 * x, kernel + noise * torch.eye(25)).log_prob(y)

    for change in torch.cat([torch.eye(3), -torch.eye(3)]):
        assert evidence(*best * (0.01 * change).exp()) < evidence(*best)
    assert_close(
        result.predict(x, model=regression, num_samples=2)["_RETURN"][0][0], regression(x)[0]
    )


@pytest.mark.parametrize("likelihood", [gp.likelihoods.Gaussian, gp.likelihoods.Binary])
def test_a_variational_gp_is_told_the_true_cause(likelihood):
    model = gp.models.VariationalGP(Y, (Y > 1).float(), gp.kernels.RBF(1), likelihood()).model
    with pytest.raises(ModelError, match="VariationalGP's model is only half of its own ELBO"):
        fit(model)


def test_a_stray_random_draw_is_traced_to_its_line():
    def jittered():
        pyro.sample("mean", dist.Normal(dist.Uniform(0.0, 1.0).sample(), 1.0))

    line = jittered.__code__.co_firstlineno + 1
    with pytest.raises(ModelError, match=f"in jittered at line {line} of test_models_as_written"):
        fit(jittered)


def test_a_slow_set_up_shows_progress_that_is_cleared_at_the_end(capsys, monkeypatch):
    monkeypatch.setattr("pyro_laplace_vi.fitting.progress.DELAY", 0.01)
    shown = []

    def model():
        while "reading the model" not in "".join(shown) and len(shown) < 1000:
            time.sleep(0.01)
            shown.append(capsys.readouterr().err)
        pyro.sample("mean", dist.Normal(0.0, 1.0))

    pyro_laplace_vi.fit(model)
    assert "reading the model" in shown[-1]
    assert capsys.readouterr().err.endswith(" \r")
