"""`predict`, labels and ArviZ's predictive groups, against a conjugate model."""

import arviz
import numpy as np
import pandas as pd
import pyro
import pyro.contrib.gp as gp
import pyro.distributions as dist
import pytest
import torch
from pyro.nn import PyroSample

from pyro_laplace_vi import ModelError, Simulator, budget, load
from tests.defaults import linear
from tests.models import fit

NAMES = ["Anoka", "Hennepin", "<b>$x$", "Ramsey"]
GROUP, NOISE = np.arange(40) % 4, 0.5
Y = np.array([1.0, -0.5, 2.0, 0.3])[GROUP] + NOISE * np.random.default_rng(0).standard_normal(40)


def groups(group, count, y=None):
    level = pyro.sample("level", dist.Normal(0.0, 2.0))
    with pyro.plate("county", count):
        u = pyro.sample("u", dist.Normal(level, 1.0))
    with pyro.plate("rows", len(group)):
        pyro.sample("y", dist.Normal(u[group], NOISE), obs=y)


def exact(group):
    """The mean and covariance of new rows, by conditioning one joint Gaussian."""
    both = np.append(GROUP, group)
    covariance = 4 + (both[:, None] == both) + NOISE**2 * np.eye(len(both))
    gain = np.linalg.solve(covariance[:40, :40], covariance[:40, 40:]).T
    return gain @ Y, covariance[40:, 40:] - gain @ covariance[:40, 40:]


@pytest.fixture(scope="module")
def result():
    return fit(groups, GROUP, 4, Y, coords={"county": NAMES})


@pytest.mark.parametrize("group, count", [([2, 0, 2], 4), ([1, 4, 4, 5], 6)])
@pytest.mark.parametrize("form", [np.array, pd.Series, torch.tensor])
def test_old_and_new_groups_have_the_closed_form(result, group, count, form):
    found = result.predict(form(group), count, num_samples=20_000)
    mean, covariance = exact(group)
    assert found.keys() == ({"y"} if count == 4 else {"u", "y"})
    assert found["y"].mean(0).numpy() == pytest.approx(mean, abs=0.03)
    assert found["y"].T.cov().numpy() == pytest.approx(covariance, abs=0.05)


def test_observed_sites_are_drawn_anew_and_a_seed_repeats(result):
    first, second = (result.predict(seed=1)["y"] for _ in range(2))
    assert first.equal(second) and not first.equal(result.predict()["y"])
    assert first.std(0).numpy() == pytest.approx(np.diag(exact(GROUP)[1]) ** 0.5, rel=0.1)


@pytest.mark.parametrize("shape", [(), (1,)])
def test_one_distribution_for_all_rows_gives_each_a_draw_of_its_own(shape):
    def model(y):
        level = pyro.sample("level", dist.Normal(0.0, 2.0))
        pyro.sample("y", dist.Normal(level.reshape(shape), NOISE), obs=y)

    rows = fit(model, Y).predict()["y"]
    assert rows.shape == (1000, 40) and rows.std(1).mean().item() == pytest.approx(NOISE, rel=0.05)


def test_what_cannot_be_predicted_is_explained(result, monkeypatch):
    with pytest.raises(ModelError, match=r"'u' had shape \(4,\)"):
        result.predict(GROUP[:2], 2)
    with pytest.raises(ModelError, match="no site 'z'"):
        result.predict(sites=["z"])
    monkeypatch.setattr(budget, "MAX_OUTPUT", 10_000)
    with pytest.raises(ValueError, match="fewer"):
        result.predict()


def test_future_steps_follow_the_model_unless_a_factor_shapes_them():
    def walk(steps, y):
        level = 0.0
        for t in pyro.markov(range(steps)):
            level = pyro.sample(f"level_{t}", dist.Normal(level, 1.0))
            pyro.sample(f"y_{t}", dist.Normal(level, 0.01), obs=y[t] if t < len(y) else None)

    def by_factor(steps):
        level = pyro.sample("level", dist.Normal(0.0, 1.0).expand([steps]).to_event(1))
        pyro.factor("walk", -level.diff().square().sum())

    y = torch.tensor([0.5, 2.0])
    future = fit(walk, 2, y).predict(6, y, num_samples=4000)["y_5"]
    assert (future.mean().item(), future.std().item()) == pytest.approx((2, 2), abs=0.1)
    with pytest.raises(ModelError, match="term 'walk'"):
        fit(by_factor, 3).predict(5)


@pytest.mark.parametrize(
    "add_walk",
    [
        lambda steps: pyro.factor("walk", -steps.square().sum()),
        lambda steps: pyro.factor("walk", -steps.square()),
        lambda steps: pyro.sample("walk", dist.Normal(0.0, 1.0), obs=steps),
    ],
)
def test_a_longer_plate_is_refused_if_another_term_shapes_its_new_entries(add_walk):
    def walk(steps, y=None):
        with (time := pyro.plate("time", steps)):
            level = pyro.sample("level", dist.Normal(0.0, 5.0))
        add_walk(level.diff())
        with time:
            pyro.sample("y", dist.Normal(level, 1.0), obs=y)

    result = fit(walk, 4, Y[:4])
    assert result.predict(4)["y"].shape == (1000, 4)
    with pytest.raises(ModelError, match="term 'walk'"):
        result.predict(6)


def test_a_factor_that_is_a_likelihood_or_on_old_latents_does_not_stop_new_groups():
    def censored(group, count, y=None):
        level = pyro.sample("level", dist.Normal(0.0, 2.0))
        pyro.factor("penalty", -(level**2))
        with pyro.plate("county", count):
            u = pyro.sample("u", dist.Normal(level, 1.0))
        with pyro.plate("rows", len(group)):
            pyro.factor("truncation", -dist.Normal(u[group], NOISE).cdf(torch.tensor(9.0)).log())
            pyro.sample("y", dist.Normal(u[group], NOISE), obs=y)

    assert fit(censored, GROUP, 4, Y).predict(np.array([4]), 5)["y"].std() > 1


def test_new_rows_do_not_get_the_latents_of_old_ones():
    def classes(y):
        gap = pyro.sample("gap", dist.HalfNormal(5.0))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(gap * pyro.sample("z", dist.Bernoulli(0.5)), 0.1), obs=y)

    def series(x, y=None):
        with pyro.plate("time", len(x)):
            pyro.sample("y", dist.Normal(x + pyro.sample("u", dist.Normal(0.0, 9.0)), 0.1), obs=y)

    x, y = np.zeros(4), np.array([0.0, 3.0, 0.0, 3.0])
    result = fit(classes, y)
    assert result.predict(y)["y"].mean(0).numpy() == pytest.approx(y, abs=0.05)
    for other in (y[::-1], y[::-1].tolist()):
        assert result.predict(other)["y"].mean(0).numpy() == pytest.approx([1.5] * 4, abs=0.2)
    result = fit(series, x, y)
    assert result.predict(np.zeros(6))["y"].mean(0)[:4].numpy() == pytest.approx(y, abs=0.05)
    with pytest.raises(ModelError, match=r"'u' has an entry for each row.*'x'"):
        result.predict(x + 1)
    assert result.predict(x + 1, model=series)["y"].mean(0).numpy() == pytest.approx(
        y + 1, abs=0.05
    )


def test_predictions_are_made_in_chunks_that_fit_in_memory(result, monkeypatch):
    monkeypatch.setattr(budget, "CHUNK", 40_000)
    sizes = []

    def watched(group, count):
        groups(group, count)
        sizes.append(len(group))

    found = result.predict(np.arange(1000) % 4, 4, model=watched, num_samples=200)["y"]
    assert len(sizes) >= 200 * 1000 / 40_000
    assert found.view(-1, 4).mean(0).numpy() == pytest.approx(exact(np.arange(4))[0], abs=0.03)


@pytest.mark.parametrize(
    "likelihood",
    [
        lambda x: dist.Normal(x, 1.0),
        lambda x: dist.StudentT(4.0, x, 1.0),
        lambda x: dist.Poisson(x.exp()),
        lambda x: dist.Bernoulli(logits=x),
        lambda x: dist.Binomial(5, logits=x),
        lambda x: dist.NegativeBinomial(3.0, logits=x),
        lambda x: dist.Gamma(2.0, x.exp()),
        lambda x: dist.Exponential(x.exp()),
        lambda x: dist.LogNormal(x, 0.5),
        lambda x: dist.Beta(2.0, x.exp()),
        lambda x: dist.Laplace(x, 1.0),
        lambda x: dist.Categorical(logits=torch.stack([x, 0 * x])),
    ],
)
def test_common_likelihoods_are_drawn_in_batches_and_independently(result, likelihood):
    runs = []

    def model():
        runs.append(pyro.sample("new", likelihood(0 * pyro.sample("level", dist.Normal(0.0, 2.0)))))

    found = result.predict(model=model, num_samples=4000)["new"].double()
    truth = likelihood(torch.zeros(())).sample((4000,)).double()
    assert len(runs) < 10 and abs(found.mean() - truth.mean()) < 0.1 * truth.std()
    assert found.std().item() == pytest.approx(truth.std().item(), rel=0.2)


def test_a_gp_predicts_with_its_fitted_lengthscale():
    x = torch.linspace(0, 5, 30)
    kernel = gp.kernels.RBF(1, lengthscale=torch.tensor(20.0))
    kernel.lengthscale = PyroSample(dist.LogNormal(1.0, 1.0))
    regression = gp.models.GPRegression(x, (3 * x).sin(), kernel, noise=torch.tensor(0.01))
    regression.noise_unconstrained.requires_grad_(False)
    new = torch.tensor([0.6, 2.2])
    mean, _ = fit(regression.model).predict(new, model=regression, num_samples=50)["_RETURN"]
    assert mean.mean(0).numpy() == pytest.approx((3 * new).sin().numpy(), abs=0.05)


def test_a_simulator_is_run_once_for_each_draw():
    result = fit(linear.model, solve := Simulator(linear.solver))
    found = result.predict(num_samples=20)
    assert found["u"].mean(0).numpy() == pytest.approx(linear.Y, abs=0.15)
    assert solve.num_runs - result.num_runs <= 22


def test_labels_reach_the_summary_the_plot_arviz_and_the_file(result, tmp_path):
    result.save(tmp_path / "fit")
    for own in (result, load(tmp_path / "fit", groups, GROUP, 4, Y)):
        assert list(own.summary().index) == ["level", *(f"u[{name}]" for name in NAMES)]
    assert "<b>" not in result._repr_html_()
    assert list(result.to_arviz().posterior["county"].values) == NAMES
    (figure := result.plot()).savefig(tmp_path / "plot.png")
    (forest,) = (panel for panel in figure.axes if panel.get_title() == "u")
    assert forest.get_yticklabels()[1].get_text() == "Hennepin"


def test_dims_name_what_is_not_a_plate():
    def model():
        with pyro.plate("sex", 2):
            pyro.sample("beta", dist.Normal(0.0, 1.0).expand([2]).to_event(1))

    result = fit(model, coords={"sex": "fm", "year": [2020, 2021]}, dims={"beta": ["year"]})
    assert list(result.summary().index[:3]) == ["beta[f, 2020]", "beta[f, 2021]", "beta[m, 2020]"]
    assert result.to_arviz().posterior["beta"].dims[2:] == ("sex", "year")


@pytest.mark.parametrize(
    "labels, message",
    [
        ({"coords": {"country": NAMES}}, r"one of \['county', 'rows'\]"),
        ({"coords": {"county": NAMES[:3]}}, "3 labels"),
        ({"coords": {"county": "aabc"}}, "repeats"),
        ({"dims": {"v": ["county"]}}, "sites are"),
        ({"dims": {"level": ["county"]}}, "its shape"),
    ],
)
def test_wrong_labels_are_refused_before_the_first_step(labels, message):
    with pytest.raises(ValueError, match=message):
        fit(groups, GROUP, 4, Y, callback=pytest.fail, **labels)


def test_arviz_gets_predictive_and_prior_groups_and_compares(result):
    def pooled(y):
        level = pyro.sample("level", dist.Normal(0.0, 2.0).mask(False))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(level, NOISE), obs=y)

    data, other = result.to_arviz(4000), fit(pooled, Y).to_arviz()
    assert data.posterior_predictive["y"].mean(["chain", "draw"]).values == pytest.approx(
        exact(GROUP)[0], abs=0.05
    )
    assert float(data.prior["u"].var()) == pytest.approx(5, rel=0.1)
    assert float(data.prior_predictive["y"].var()) == pytest.approx(5 + NOISE**2, rel=0.1)
    assert not hasattr(other, "prior") and hasattr(other, "posterior_predictive")
    assert not hasattr(result.to_arviz(predictive=False), "posterior_predictive")
    assert arviz.compare({"pooled": other, "groups": data}).index[0] == "groups"
