"""What every guide must do. A guide's tests inherit this class and name the guide."""

import copy
import io
import pickle

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import Predictive, Trace_ELBO
from pyro.infer.autoguide import AutoGuideList, AutoNormal, init_to_value
from pyro.infer.reparam import NeuTraReparam
from torch.testing import assert_close

from pyro_laplace_vi import ModelError
from tests.models import (
    NOISE,
    PRIOR_SD,
    assert_same,
    fit,
    regression_data,
    regression_posterior,
    train,
)


def regression(x, y=None):
    """Its groups have no data, so they leave the posterior of beta as it is in closed form."""
    beta = pyro.sample("beta", dist.Normal(0.0, PRIOR_SD).expand([x.shape[1]]).to_event(1))
    with pyro.plate("groups", 4):
        pyro.sample("local", dist.Normal(0.1 * beta[..., 0], 1.0))
    with pyro.plate("rows", len(x)):
        mean = (beta.reshape(-1, x.shape[1]) @ x.T).squeeze(0)
        pyro.sample("y", dist.Normal(mean, NOISE), obs=y)


def mixed(y=None, size=6):
    """Plates, several supports, and a support that moves."""
    top = pyro.sample("top", dist.LogNormal(0.0, 0.3))
    below = pyro.sample("below", dist.Uniform(0.0, top))
    pyro.sample("weights", dist.Dirichlet(torch.tensor([4.0, 8.0, 12.0])))
    with pyro.plate("groups", 2):
        pyro.sample("local", dist.Gamma(20.0, 10.0))
    with pyro.plate("rows", size):
        pyro.sample("y", dist.Normal(below, 1.0), obs=y)


def grouped(y):
    top = pyro.sample("top", dist.Normal(0.0, 3.0))
    with pyro.plate("groups", len(y)):
        pyro.sample("y", dist.StudentT(9.0, pyro.sample("a", dist.Normal(top, 1.0)), 1.0), obs=y)


class GuideContract:
    guide_class: type

    @pytest.fixture
    def data(self):
        # Uncorrelated columns, so that every family contains the posterior.
        x, y = regression_data()
        return (3 * torch.linalg.qr(x.double()).Q).to(x), y

    @pytest.fixture
    def fitted(self, data):
        return fit(regression, *data, guide=self.guide_class(regression)).guide

    @pytest.fixture
    def fitted_mixed(self):
        return fit(mixed, torch.full((6,), 0.4), guide=self.guide_class(mixed)).guide

    def assert_near_posterior(self, draws, data, tolerance=0.15):
        exact, draws = regression_posterior(*data), draws.reshape(-1, 3).double()
        assert ((draws.mean(0) - exact.mean) / exact.stddev).abs().max() < tolerance
        assert (draws.std(0) / exact.stddev).log().abs().max() < tolerance

    def draws(self, guide, *args):
        return Predictive(guide, num_samples=2000, parallel=True)(*args)

    @pytest.mark.parametrize("vectorised", [False, True])
    def test_trains_with_stock_loss_and_optimiser(self, data, vectorised):
        guide = self.guide_class(regression)
        loss = Trace_ELBO(num_particles=8 if vectorised else 1, vectorize_particles=vectorised)
        train(regression, guide, pyro.optim.ClippedAdam({"lr": 0.1, "lrd": 0.99}), loss, 400, *data)
        self.assert_near_posterior(self.draws(guide, *data)["beta"], data, 0.35)

    @pytest.mark.parametrize("parallel", [False, True])
    def test_predicts_on_new_data_from_its_training_fit(self, fitted, data, parallel):
        new = torch.randn(7, 3)
        draws = Predictive(regression, guide=fitted, num_samples=500, parallel=parallel)(new, None)
        assert draws["y"].shape == (500, 7)
        self.assert_near_posterior(draws["beta"], data, 0.2)

    def test_median_and_quantiles_are_the_posteriors(self, fitted, data):
        exact = regression_posterior(*data)
        quantiles = fitted.quantiles([0.1587, 0.5, 0.8413])["beta"]
        expected = exact.mean + torch.tensor([[-1.0], [0.0], [1.0]]) * exact.stddev
        assert_close(quantiles.double(), expected, atol=0.01, rtol=0)
        assert_close(fitted.median()["beta"].double(), exact.mean, atol=0.01, rtol=0)

    def test_quantiles_of_every_support_match_its_draws(self, fitted_mixed):
        draws, levels = self.draws(fitted_mixed), torch.tensor([0.1, 0.9])
        for name, quantiles in fitted_mixed.quantiles([0.1, 0.9]).items():
            values = draws[name].reshape(2000, *quantiles.shape[1:])
            assert_close(quantiles, values.quantile(levels, 0), atol=0.01, rtol=0.08)

    def test_a_moving_support_is_respected(self, fitted_mixed):
        draws = self.draws(fitted_mixed, None, 3)
        assert (draws["below"] < draws["top"]).all()
        assert draws["below"].max() > draws["top"].median()

    def test_its_density_gives_the_elbo_that_fit_reports(self):
        y = torch.full((6,), 0.4)
        result = fit(mixed, y, guide=self.guide_class(mixed))
        loss = Trace_ELBO(num_particles=2000, vectorize_particles=True, max_plate_nesting=1)
        assert -loss.loss(mixed, result.guide, y) == pytest.approx(
            result.history[-1].elbo, abs=0.06
        )

    def test_works_inside_a_guide_list(self, data):
        def model(x, y):
            pyro.sample("other", dist.Normal(3.0, 1.0))
            regression(x, y)

        guide = AutoGuideList(model)
        guide.append(self.guide_class(poutine.block(model, expose=["beta", "local"])))
        guide.append(AutoNormal(poutine.block(model, expose=["other"])))
        loss = Trace_ELBO(num_particles=8, vectorize_particles=True)
        train(model, guide, pyro.optim.ClippedAdam({"lr": 0.2, "lrd": 0.985}), loss, 300, *data)
        self.assert_near_posterior(self.draws(guide, *data)["beta"], data, 0.35)
        assert guide.median()["other"].item() == pytest.approx(3, abs=0.3)

    def test_neutra_makes_the_posterior_standard_normal(self, fitted, data):
        neutra = NeuTraReparam(fitted)
        z = torch.tensor([[0.0] * 7, [1.0, -2.0, 0.5, 0.0, 0.0, 0.0, 1.0]])
        traces = [
            poutine.trace(
                poutine.condition(neutra.reparam(regression), {"beta_shared_latent": row})
            )
            for row in z
        ]
        centre, away = (trace.get_trace(*data).log_prob_sum() for trace in traces)
        assert (away - centre).item() == pytest.approx(-6.25 / 2, abs=0.02)
        self.assert_near_posterior(neutra.transform_sample(torch.randn(2000, 7))["beta"], data)

    def test_neutra_follows_a_moving_support(self, fitted_mixed):
        neutra = NeuTraReparam(fitted_mixed)
        neutra.reparam(mixed)(torch.full((6,), 0.4))
        draws = neutra.transform_sample(2 * torch.randn(500, fitted_mixed.latent_dim))
        assert (draws["below"] < draws["top"]).all()

    def test_param_store_round_trip(self, fitted, data, tmp_path):
        pyro.get_param_store().save(tmp_path / "params")
        pyro.clear_param_store()
        pyro.get_param_store().load(tmp_path / "params")
        guide = self.guide_class(regression)
        self.assert_near_posterior(self.draws(guide, data[0], None)["beta"], data)
        assert_same(guide.median(), fitted.median())

    def test_keeps_training_after_the_store_is_loaded(self, fitted, data, tmp_path):
        pyro.get_param_store().save(tmp_path / "params")
        pyro.get_param_store().load(tmp_path / "params")
        before = fitted.median()["beta"]
        train(regression, fitted, pyro.optim.Adam({"lr": 0.1}), Trace_ELBO(), 1, *data)
        assert not torch.allclose(fitted.median()["beta"], before)

    def test_pickling_and_copying_keep_both_guides_whole(self, fitted, fitted_mixed, data):
        for guide in (fitted, fitted_mixed):
            buffer = io.BytesIO()
            torch.save(guide, buffer)
            twins = [pickle.loads(pickle.dumps(guide)), copy.deepcopy(guide)]
            pyro.clear_param_store()
            for twin in twins:
                assert_same(twin.quantiles([0.2]), guide.quantiles([0.2]))
            assert guide.model is not None
        twin = pickle.loads(pickle.dumps(fitted))
        self.assert_near_posterior(self.draws(twin, torch.randn(2, 3))["beta"], data)

    def test_two_guides_do_not_share_params(self, fitted, data):
        before = fitted.median()
        other = self.guide_class(mixed)
        train(mixed, other, pyro.optim.Adam({}), Trace_ELBO(), 2, torch.zeros(6))
        assert_same(fitted.median(), before)
        assert other.median().keys() == {"top", "below", "weights", "local"}

    def test_scoring_other_data_or_refitting_changes_no_result(self):
        y = torch.full((6,), 0.4)
        result = fit(grouped, y, guide=self.guide_class(grouped))
        before = result.summary()
        Trace_ELBO().loss(grouped, result.guide, y + 5)
        assert (result.summary() - before).abs().max(axis=None) < 0.01
        refit = fit(grouped, y + 5, guide=result.guide)
        assert (result.summary() - before).abs().max(axis=None) < 0.01
        assert (refit.summary() - before).abs().max(axis=None) > 1

    def test_starts_where_init_loc_fn_says(self, data):
        start = torch.tensor([1.0, 2.0, 3.0])
        guide = self.guide_class(regression, init_loc_fn=init_to_value(values={"beta": start}))
        guide(*data)
        assert_same(guide.median()["beta"], start)

    def test_gives_a_float32_model_float32_values(self, data):
        x, y = data
        guide = fit(regression, x, y, guide=self.guide_class(regression)).guide
        assert Predictive(regression, guide=guide, num_samples=2)(x)["y"].dtype == torch.float32

    def test_subsampled_local_latents_each_get_their_own_posterior(self):
        y = torch.linspace(-4, 4, 6)

        def model():
            centre = pyro.sample("centre", dist.Normal(0.0, 0.1))
            with pyro.plate("rows", 6, subsample_size=3) as rows:
                z = pyro.sample("z", dist.Normal(centre, 1.0))
                pyro.sample("y", dist.Normal(z, 1.0), obs=y[rows])

        guide = self.guide_class(model)
        loss = Trace_ELBO(num_particles=4, vectorize_particles=True)
        train(model, guide, pyro.optim.ClippedAdam({"lr": 0.1, "lrd": 0.992}), loss, 400)
        assert_close(guide.median()["z"], y / 2, atol=0.3, rtol=0)

    def test_refuses_a_discrete_latent_by_name(self):
        with pytest.raises(ModelError, match="'count' is a discrete latent"):
            self.guide_class(lambda: pyro.sample("count", dist.Poisson(3.0)))()
