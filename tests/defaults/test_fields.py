"""Plain `fit` and stock loops on models with a field, against quadrature."""

import pickle
from functools import cache

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import SVI, Predictive, Trace_ELBO
from pyro.optim import Adam
from torch.testing import assert_close

from pyro_laplace_vi import (
    AutoFullCovariance,
    AutoNestedLaplace,
    ModelError,
    NaturalGradient,
    PathwiseELBO,
    budget,
    load,
)
from pyro_laplace_vi.fitting import choice
from tests.models import fit, poor_fit

STEPS, VAGUE = 100, 10.0
_noise = torch.randn(3, STEPS, generator=torch.Generator().manual_seed(1))
WALK = 0.4 * _noise[0].cumsum(0)
Y = WALK + 0.5 * _noise[1]
COUNTS = torch.poisson((WALK - WALK.mean() - 0.5).exp(), torch.Generator().manual_seed(2))
SCHOOLS = torch.tensor([[28.0, 8, -3, 7, -1, 1, 18, 12], [15, 10, 16, 11, 9, 11, 10, 18]])


def walk(prior=dist.Normal):
    drift = pyro.sample("drift", dist.LogNormal(-1.0, 0.5))
    level = pyro.sample("level", dist.Normal(0.0, VAGUE).expand([STEPS]).to_event(1))
    pyro.factor("walk", prior(0.0, drift).log_prob(level.diff()).sum(-1))
    return level


def local_level(y=Y):
    pyro.sample("y", dist.Normal(walk(), 0.5).to_event(1), obs=y)


def counts():
    pyro.sample("y", dist.Poisson(walk().exp()).to_event(1), obs=COUNTS)


def kinked():
    pyro.sample("y", dist.Normal(walk(dist.Laplace), 0.5).to_event(1), obs=Y)


def heavy_tailed():
    pyro.sample("y", dist.StudentT(3.0, walk(), 0.4).to_event(1), obs=Y)


@cache
def exact_moments(model):
    """The forward-backward algorithm on a grid of levels, at each of a grid of drifts."""
    levels = torch.linspace(-9, 9, 241, dtype=torch.float64)
    drifts = torch.linspace(-2.6, 0.2, 36, dtype=torch.float64).exp()
    likelihood, y, step = {
        local_level: (dist.Normal(levels, 0.5), Y, dist.Normal),
        counts: (dist.Poisson(levels.exp()), COUNTS, dist.Normal),
        kinked: (dist.Normal(levels, 0.5), Y, dist.Laplace),
        heavy_tailed: (dist.StudentT(3.0, levels, 0.4), Y, dist.Normal),
    }[model]
    seen = (likelihood.log_prob(y[:, None].double()) - (levels / VAGUE) ** 2 / 2).exp()
    gaps = levels - levels[:, None]
    moves = step(0.0, drifts[:, None, None]).log_prob(gaps).exp()
    moves = moves / moves[:, 120].sum(-1)[:, None, None]
    forward, backward = [seen[0].expand(len(drifts), -1)], [torch.ones(len(drifts), len(levels))]
    for t in range(1, STEPS):
        forward.append((forward[-1][:, None] @ moves)[:, 0] * seen[t])
        backward.append((moves @ (backward[-1] * seen[-t])[..., None])[..., 0])
    prior = dist.Normal(-1.0, 0.5).log_prob(drifts.log()).exp()
    mass = torch.stack(forward) * torch.stack(backward[::-1]) * prior[:, None]
    mass = mass / mass[0].sum()

    def moments(weights, values):
        return weights @ values, (weights @ values**2 - (weights @ values) ** 2).sqrt()

    return {"drift": moments(mass[0].sum(1), drifts), "level": moments(mass.sum(1), levels)}


def error(draws, model):
    return max(
        max(((x.mean(0) - mean) / sd).abs().max(), (x.std(0) / sd).log().abs().max())
        for site, (mean, sd) in exact_moments(model).items()
        for x in [draws[site].double().squeeze()]
    )


def draws_of(guide, count=4000):
    with torch.no_grad():
        return Predictive(guide, num_samples=count, parallel=True)()


@pytest.mark.parametrize("model", [local_level, counts])
def test_a_chain_is_found_and_fitted(model):
    result = fit(model)
    assert "'level' form a field of 100 values given the rest: a chain" in result.reason
    assert error(result.sample(2000), model) < 0.13


def test_heavy_tails_make_a_field_only_in_a_large_model(monkeypatch):
    assert "field" not in fit(heavy_tailed, callback=lambda _: True).reason
    monkeypatch.setattr(choice, "MAX_CHEAP_DENSE_DIM", 50)
    result = fit(heavy_tailed)
    assert "a chain" in result.reason and error(result.sample(2000), heavy_tailed) < 0.13


def test_a_field_with_kinks_is_left_to_another_guide():
    result = fit(kinked)
    assert isinstance(result.guide, AutoFullCovariance)
    assert error(result.sample(2000), kinked) < 0.15
    with pytest.raises(ModelError, match="no kink"):
        fit(kinked, guide=AutoNestedLaplace(kinked))


@poor_fit
def test_the_guide_alone_has_the_fields_mean_and_not_its_mode():
    result = fit(counts, correct=False)
    (mean, sd), posterior = exact_moments(counts)["level"], result.guide.posterior()
    mode = posterior.solver.at(posterior.gaussian.loc[None]).loc[0]
    assert ((result.sample(4000)["level"].mean(0) - mean) / sd).abs().max() < 0.1
    assert ((mode - mean) / sd).abs().max() > 0.2


def test_chains_work_through_the_factor():
    result = fit(counts, tolerance=0.05)
    assert "HMC chains" in result.reason and result.diagnosis.ess > result.diagnosis.num_draws / 6
    assert error(result.sample(4000), counts) < 0.08


def test_a_sequential_plate_is_a_field():
    def schools(plate):
        mu, tau = pyro.sample("mu", dist.Normal(0.0, 5.0)), pyro.sample("tau", dist.HalfCauchy(5.0))
        for i in plate:
            theta = pyro.sample(f"theta_{i}", dist.Normal(mu, tau))
            pyro.sample(f"y_{i}", dist.Normal(theta, SCHOOLS[1, i]), obs=SCHOOLS[0, i])

    taus = torch.linspace(0.01, 150, 5000)
    covariances = 25 + (taus[:, None] ** 2 + SCHOOLS[1] ** 2).diag_embed()
    likelihood = dist.MultivariateNormal(torch.zeros(8), covariances).log_prob(SCHOOLS[0])
    weights = (likelihood + dist.HalfCauchy(5.0).log_prob(taus)).softmax(0)
    mean = float(weights @ taus)
    sd = float(weights @ (taus - mean) ** 2) ** 0.5
    result = fit(lambda: schools(pyro.plate("schools", 8)))
    assert "form a field of 9 values" in result.reason
    assert result.summary().loc["tau", ["mean", "sd"]].tolist() == pytest.approx(
        [mean, sd], abs=0.3
    )


def test_crossed_effects_that_multiply_each_other_start_outside_the_funnel():
    people, slopes = _noise[0, :40], (0.4 * _noise[1, :14, None]).exp()
    y = slopes * people + 0.5 * torch.randn(14, 40, generator=torch.Generator().manual_seed(0))

    def model():
        sds = [pyro.sample(name, dist.HalfCauchy(2.0)) for name in ("people_sd", "slope_sd")]
        with pyro.plate("people", 40):
            ability = pyro.sample("ability", dist.Normal(0.0, sds[0]))
        with pyro.plate("items", 14):
            slope = pyro.sample("slope", dist.LogNormal(0.0, sds[1]))
        pyro.sample("y", dist.Normal(slope[:, None] * ability, 0.5).to_event(2), obs=y)

    result = fit(model)
    table = result.summary(sites=["people_sd", "slope_sd"])
    truth = torch.stack([people.square().mean(), slopes.log().square().mean()]).sqrt().numpy()
    assert "multiply" in result.reason and (abs(table["mean"] - truth) < 2 * table["sd"]).all()


@pytest.mark.parametrize("is_large", [False, True])
def test_a_result_is_saved_exported_and_predicted_from(is_large, monkeypatch, tmp_path):
    if is_large:  # Draws then come from the table, as there is no budget for a solve at each.
        monkeypatch.setattr(budget, "THOROUGH_WORK", 2**20)
    result = fit(local_level, Y)
    result.save(tmp_path / "fit")
    pyro.clear_param_store()
    loaded = load(tmp_path / "fit", local_level, Y)
    assert_close(loaded.sample(50, seed=1), result.sample(50, seed=1))
    assert loaded.to_arviz(100).posterior["level"].shape == (1, 100, STEPS)
    predictive = Predictive(local_level, guide=loaded.posterior, num_samples=2000)
    assert error(predictive(None), local_level) < 0.15


@pytest.mark.parametrize("model", [local_level, counts])
def test_the_guide_draws_without_its_model_and_knows_its_density(model, tmp_path):
    guide = fit(model).guide
    pyro.get_param_store().save(tmp_path / "store")
    twin = pickle.loads(pickle.dumps(guide))
    assert error(draws_of(twin), model) < 0.13
    for each in (guide, twin):
        transform, z = each.get_transform(), torch.randn(5, STEPS + 1, dtype=torch.float64)
        x = transform(z)
        assert_close(transform.inv(x.clone()), z)
    columns = transform(torch.cat([z[:1], z[0] + torch.eye(STEPS + 1)[1:]]))[:, 1:]
    log_det = (columns[1:] - columns[0]).slogdet().logabsdet + twin.gaussian().log_det
    assert_close(transform.log_abs_det_jacobian(z, x)[0], log_det)

    pyro.clear_param_store()
    pyro.get_param_store().load(tmp_path / "store")
    with pyro.poutine.mask(mask=False):
        (fresh := AutoNestedLaplace(model))()
    assert error(draws_of(fresh), model) < 0.13


@pytest.mark.parametrize(
    "model, parts, steps, bound",
    [
        (local_level, lambda: (NaturalGradient(), PathwiseELBO()), 60, 0.13),
        (counts, lambda: (NaturalGradient(), PathwiseELBO()), 60, 0.15),
        (local_level, lambda: (Adam({"lr": 0.01}), Trace_ELBO()), 500, 0.5),
    ],
)
def test_a_stock_loop_trains_it(model, parts, steps, bound):
    guide = AutoNestedLaplace(model)
    svi = SVI(model, guide, *parts())
    for _ in range(steps):
        svi.step()
    assert guide.local_sites == ["level"]
    assert error(draws_of(guide), model) < bound


def test_a_stock_loop_trains_the_models_params_too():
    def model():
        noise = pyro.param("noise", torch.tensor(1.0), constraint=dist.constraints.positive)
        pyro.sample("y", dist.Normal(walk(), noise).to_event(1), obs=Y)

    svi = SVI(model, AutoNestedLaplace(model), NaturalGradient(), PathwiseELBO())
    for _ in range(100):
        svi.step()
    in_loop = pyro.param("noise").item()
    noises, drifts = torch.linspace(0.3, 0.8, 51), torch.linspace(-1.8, -0.2, 17).exp()
    differences = torch.eye(STEPS).diff(dim=0)
    priors = differences.T @ differences / drifts[:, None, None] ** 2 + torch.eye(STEPS) / VAGUE**2
    covariances = priors.inverse() + noises[:, None, None, None] ** 2 * torch.eye(STEPS)
    heights = dist.MultivariateNormal(0 * Y, covariances, validate_args=False).log_prob(Y)
    # The model's factor is normalised as a walk, and not as this precision is.
    heights += dist.Normal(-1.0, 0.5).log_prob(drifts.log())
    heights -= priors.logdet() / 2 + (STEPS - 1) * drifts.log()
    assert in_loop == pytest.approx(float(noises[heights.logsumexp(1).argmax()]), rel=0.05)


def test_the_options_choose_between_a_field_and_blocks():
    def found(**options):
        (guide := AutoNestedLaplace(local_level, **options))()
        return guide.local_sites

    assert found() == found(locals=["level"]) == ["level"]
    assert found(refine=False) == []


def test_a_guide_follows_new_data():
    guide = fit(local_level, Y - 3).guide
    assert error(fit(local_level, Y, guide=guide).sample(2000), local_level) < 0.13
