"""ArviZ, plots, HTML and files."""

import pickle
import subprocess
import sys

import arviz
import matplotlib
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from torch.testing import assert_close

from pyro_laplace_vi import (
    AutoFullCovariance,
    AutoLaplaceFamily,
    AutoMeanField,
    AutoNestedLaplace,
    CheckpointError,
    Simulator,
    load,
)
from tests.fitting.test_black_box import decay_model, numpy_decay
from tests.guides.test_nested import Y, centred, users_mode
from tests.models import (
    NOISE,
    assert_same,
    fit,
    poor_fit,
    regression,
    regression_data,
    regression_posterior,
)

matplotlib.use("agg")


def test_arviz_gets_plates_as_dims():
    data = fit(centred).to_arviz(400)
    assert data.posterior["alpha"].dims == ("chain", "draw", "groups")
    assert data.log_likelihood["y"].dims == ("chain", "draw", "rows")
    assert data.observed_data["y"].dims == ("rows",)
    expected = dist.Normal(torch.as_tensor(data.posterior["alpha"].values)[..., 0], 1.0).log_prob(
        Y[0]
    )
    assert data.log_likelihood["y"].values[..., 0] == pytest.approx(expected.numpy())
    assert "alpha" in arviz.plot_forest(data).data


def test_loo_matches_the_closed_form():
    x, y = regression_data()
    exact = 0.0
    for i in range(len(y)):
        rest = regression_posterior(x[torch.arange(40) != i], y[torch.arange(40) != i])
        row = x[i].double()
        sd = (row @ rest.covariance_matrix @ row + NOISE**2).sqrt()
        exact += dist.Normal(row @ rest.mean, sd).log_prob(y[i]).item()
    assert arviz.loo(fit(regression, x, y).to_arviz(4000)).elpd == pytest.approx(exact, abs=0.2)


def test_arviz_with_masks_events_and_enumeration():
    def model():
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
        pyro.factor("penalty", -(mean**2))
        pyro.sample("joined", dist.Normal(mean, 1.0).expand([3]).to_event(1), obs=Y[:3])
        with pyro.plate("rows", 4):
            pyro.deterministic("copies", mean.expand(4))
            z = pyro.sample("z", dist.Bernoulli(0.5), infer={"enumerate": "parallel"})
            with pyro.poutine.mask(mask=torch.arange(4) > 0):
                pyro.sample("y", dist.Normal(mean * z, 1.0), obs=Y[:4])

    with pytest.warns(UserWarning, match=r"\['penalty'\] have no rows"):
        data = fit(model).to_arviz(40)
    assert set(data.log_likelihood) == {"joined", "y"}
    assert data.log_likelihood["joined"].shape == (1, 40, 3)
    assert data.posterior["z"].dims[-1] == data.posterior["copies"].dims[-1] == "rows"
    means = torch.as_tensor(data.posterior["mean"].values)[..., None, None] * torch.arange(2.0)
    mixture = dist.Normal(means, 1.0).log_prob(Y[1:4, None]).exp().mean(-1).log()
    assert data.log_likelihood["y"].values == pytest.approx(mixture.numpy())
    assert data.observed_data["y"].to_series().to_dict() == dict(zip("123", Y[1:4].tolist()))


DAYS = pd.date_range("2020-01-01", periods=8)
COUNTS, IS_PRESENT = torch.tensor([3.0, 0, 5, 2, 0, 4, 1, 3]), torch.arange(8) % 3 != 1


@pytest.mark.parametrize("counts", [COUNTS, COUNTS.long()])
def test_arviz_checks_counts_with_missing_rows(counts):
    def model():
        rate = pyro.sample("rate", dist.Gamma(2.0, 1.0))
        with pyro.plate("day", 8), pyro.poutine.mask(mask=IS_PRESENT):
            pyro.sample("y", dist.Poisson(rate), obs=counts)

    data = fit(model, coords={"day": DAYS}).to_arviz(400)
    for group in ("observed_data", "posterior_predictive", "prior_predictive", "log_likelihood"):
        assert list(data[group]["y_counted"].values) == [f"2020-01-0{day}" for day in "13467"]
    assert data.observed_data["y"].dtype == data.posterior_predictive["y"].dtype == np.int64
    assert arviz.loo_pit(data)["y"].shape == (5,)


def test_only_the_missing_entries_of_an_obs_mask_are_shown():
    def model():
        mean = pyro.sample("mean", dist.Normal(0.0, 5.0))
        with pyro.plate("day", 8):
            pyro.sample("y", dist.Normal(mean, 1.0), obs=COUNTS, obs_mask=IS_PRESENT)

    result = fit(model)
    assert list(result.summary().index) == ["mean", *(f"y_unobserved[{i}]" for i in (1, 4, 7))]
    missing = result.to_arviz(8).posterior["y_unobserved"].isnull().all(["chain", "draw"])
    assert missing.values.tolist() == IS_PRESENT.tolist()


def test_a_multivariate_normal_has_each_rows_density_given_the_others(float64):
    covariance, y = 0.7 ** (torch.arange(8) - torch.arange(8)[:, None]).abs(), COUNTS.double()

    def model():
        mean = pyro.sample("mean", dist.Normal(0.0, 5.0))
        pyro.sample("y", dist.MultivariateNormal(mean.expand(8), covariance), obs=y)

    data = fit(model).to_arviz(4)
    residual = y - float(data.posterior["mean"][0, 0])
    whole = dist.MultivariateNormal(0 * y, covariance).log_prob(residual)
    for row, rest in enumerate(~torch.eye(8, dtype=torch.bool)):
        others = dist.MultivariateNormal(0 * y[rest], covariance[rest][:, rest])
        expected = whole - others.log_prob(residual[rest])
        assert float(data.log_likelihood["y"][0, 0, row]) == pytest.approx(expected.item())


def test_a_group_that_cannot_be_drawn_is_left_out_with_a_warning():
    class Unsampled(dist.Normal):
        def sample(self, sample_shape=()):
            raise NotImplementedError("No sampler.")

    def model():
        pyro.sample("y", Unsampled(pyro.sample("mean", dist.Normal(0.0, 1.0)), 1.0), obs=Y[0])

    with pytest.warns(UserWarning, match="is left out.*No sampler"):
        assert "posterior_predictive" not in fit(model).to_arviz(8).children


@poor_fit
def test_arviz_spends_no_runs_unless_asked():
    solve = Simulator(numpy_decay)
    result = fit(decay_model(solve))
    assert "log_likelihood" not in result.to_arviz(8).children
    assert result.to_arviz(8, log_likelihood=True).log_likelihood["y"].shape == (1, 8, 12)
    assert solve.num_runs == result.num_runs + 8


@pytest.mark.parametrize(
    ("module", "method"), [("arviz", "to_arviz"), ("matplotlib.pyplot", "plot")]
)
def test_a_missing_extra_gives_the_install_command(monkeypatch, module, method):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=f"pip install .?{module.split('.')[0]}"):
        getattr(fit(centred), method)()


def test_names_stay_text_in_plots_and_html(tmp_path):
    result = fit(lambda: pyro.sample(r"<b>$\oops$", dist.Normal(0.0, 1.0)))
    result.plot().savefig(tmp_path / "plot.png")
    assert "&lt;b&gt;" in result._repr_html_()
    assert "<b>" not in result._repr_html_()


def test_the_plot_has_all_its_panels():
    titles = {panel.get_title() for panel in fit(centred).plot().axes}
    assert {"Convergence", "Correlations", "tau", "alpha"} < titles


def test_the_plot_joins_loops_sorts_groups_and_finds_the_strongest_pair():
    means = torch.randn(40)

    def model():
        level = 0.0
        for step in range(30):
            level = pyro.sample(f"level_{step}", dist.Normal(level / 2 + step, 1.0))
        u = pyro.sample("u", dist.Normal(means, 1.0).to_event(1))
        pyro.factor("tie", -50 * (u[37] - u[39] - means[37] + means[39]) ** 2)

    result = fit(model)
    panels = {panel.get_title().split(":")[0]: panel for panel in result.plot().axes}
    assert (np.diff(panels["u"].lines[0].get_ydata()) >= 0).all()
    assert len(panels["level_*"].lines[0].get_ydata()) == 30
    pair = panels["Strongest correlation"]
    assert (pair.get_xlabel(), pair.get_ylabel()) == ("u[37]", "u[39]")
    assert "Correlations (16 of 70)" in panels
    assert len(result.plot(sites=["u"]).axes[-1].get_yticklabels()) == 40


@pytest.mark.parametrize(
    "make",
    [
        AutoFullCovariance,
        pytest.param(AutoMeanField, marks=poor_fit),
        lambda model: AutoLaplaceFamily(model, psi="site"),
        AutoNestedLaplace,
        lambda model: AutoNestedLaplace(model, global_covariance="schur"),
    ],
)
def test_a_saved_result_loads_whole(tmp_path, make):
    result = fit(centred, Y, guide=make(centred))
    result.save(tmp_path / "result")
    pyro.clear_param_store()
    for twin in (load(tmp_path / "result", centred, Y), pickle.loads(pickle.dumps(result))):
        assert_close(twin.sample(5, seed=1), result.sample(5, seed=1), atol=1e-3, rtol=0)
        assert (twin.status, twin.reason, twin.diagnosis) == (
            result.status,
            result.reason,
            result.diagnosis,
        )
        assert [step.elbo for step in twin.history] == [step.elbo for step in result.history]
    with pytest.raises(CheckpointError, match="data, priors or likelihood differ"):
        load(tmp_path / "result", centred, Y + 0.01)


def test_a_customised_guide_must_be_passed_again(tmp_path):
    def make():
        return AutoNestedLaplace(centred, conditional_mode=users_mode)

    result = fit(centred, guide=make())
    result.save(tmp_path / "result")
    with pytest.raises(CheckpointError, match="guide="):
        load(tmp_path / "result", centred)
    assert_same(
        load(tmp_path / "result", centred, guide=make()).guide.median(), result.guide.median()
    )


LOAD = """
import sys
from pyro_laplace_vi import Simulator, load
from tests.fitting.test_black_box import decay_model, numpy_decay
solve = Simulator(numpy_decay)
result = load(sys.argv[1], decay_model(solve))
print(result.summary(resample=True).sd["noise"], result.num_runs, solve.num_runs)
"""


@poor_fit
def test_a_simulator_fit_loads_in_a_new_process_without_a_run(tmp_path):
    result = fit(decay_model(Simulator(numpy_decay)))
    result.save(tmp_path / "result")
    output = subprocess.check_output([sys.executable, "-c", LOAD, tmp_path / "result"], text=True)
    expected = [result.summary(resample=True).sd["noise"], result.num_runs, 0]
    assert list(map(float, output.split())) == pytest.approx(expected, rel=0.01)
