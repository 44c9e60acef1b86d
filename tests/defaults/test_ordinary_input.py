"""Data and models as people bring them give the posterior that clean ones would."""

import subprocess
import sys
import threading

import arviz
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import SVI

from pyro_laplace_vi import (
    AutoFullCovariance,
    AutoLaplaceFamily,
    AutoMeanField,
    AutoNestedLaplace,
    ConvergenceWarning,
    ModelError,
    NaturalGradient,
    NaturalNewton,
    PathwiseELBO,
    ScoreELBO,
    Simulator,
    Status,
    load,
)
from tests.models import fit, poor_fit, train

PRIOR_SD = 10.0
both_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])


def location(y, rows=None):
    mean = pyro.sample("mean", dist.Normal(0.0, PRIOR_SD))
    with pyro.plate("rows", len(y), subsample=rows) as index:
        pyro.sample("y", dist.Normal(mean, 1.0), obs=y if rows is None else y[index])


def exact(y, weight=1.0):
    """The mean and sd of the posterior of `location`."""
    precision = weight * len(y) + PRIOR_SD**-2
    return weight * float(sum(y)) / precision, precision**-0.5


def moments(result, site="mean"):
    return tuple(result.summary().loc[site, ["mean", "sd"]])


def guide_moments(guide):
    low, middle = guide.quantiles([0.158655, 0.5])["mean"].tolist()
    return middle, middle - low


READINGS = np.ma.masked_equal([5.0, 4.0, -999, 6.0, -999, 5.5, 4.5, -999], -999)


def joined(y):
    mean = pyro.sample("mean", dist.Normal(0.0, PRIOR_SD))
    pyro.sample("y", dist.Normal(mean, 1.0).expand([len(y)]).to_event(1), obs=y)


@both_dtypes
@pytest.mark.parametrize("model", [location, joined])
@pytest.mark.parametrize("y", [READINGS, READINGS.astype(np.float32), (2 * READINGS).astype(int)])
def test_a_masked_array_keeps_its_mask(model, y, dtype):
    torch.set_default_dtype(dtype)
    result = fit(model, y)
    assert moments(result) == pytest.approx(exact(y.compressed()), abs=0.005)
    assert result.to_arviz(8).log_likelihood["y"].shape == (1, 8, 5)
    train(model, guide := AutoFullCovariance(model), NaturalGradient(), PathwiseELBO(), 20, y)
    assert guide_moments(guide) == pytest.approx(exact(y.compressed()), abs=0.02)


def slope_on(x):
    mean = pyro.sample("slope", dist.Normal(0.0, 1.0)) * x
    pyro.sample("y", dist.Normal(mean, 1.0).to_event(1), obs=torch.ones(8))


@both_dtypes
@pytest.mark.parametrize(
    "model",
    [
        slope_on,
        lambda x: slope_on(torch.from_numpy(x)),
        lambda _: slope_on(torch.tensor(READINGS)),
        lambda _: location(torch.tensor(READINGS)),
    ],
)
def test_masked_entries_that_cannot_be_left_out_are_refused(model, dtype):
    torch.set_default_dtype(dtype)
    with pytest.raises(ModelError, match=r"'y'.*NaN"):
        fit(model, READINGS)
    assert READINGS.data[2] == -999


HALF_HELD_OUT = torch.cat([torch.linspace(0, 2, 10), torch.full((10,), 50.0)])


@pytest.mark.parametrize("rows", [torch.arange(10), np.arange(10), list(range(10))])
@pytest.mark.parametrize("guide", [AutoFullCovariance, AutoLaplaceFamily, AutoNestedLaplace])
def test_rows_that_a_plate_is_not_given_stay_held_out(rows, guide):
    result = fit(location, HALF_HELD_OUT, rows, guide=guide(location))
    assert moments(result) == pytest.approx(exact(HALF_HELD_OUT[:10], weight=2), abs=0.005)
    assert "only its 10 given rows" in result.reason


def grouped(y, group, rows):
    level = pyro.sample("level", dist.Normal(0.0, PRIOR_SD))
    with pyro.plate("groups", 5):
        effect = pyro.sample("effect", dist.Normal(level, 1.0))
    with pyro.plate("rows", len(y), subsample=rows) as index:
        pyro.sample("y", dist.Normal(effect[group[index]], 1.0), obs=y[index])


@pytest.mark.parametrize(
    ("guide", "loss"),
    [
        (AutoFullCovariance, ScoreELBO),
        (AutoLaplaceFamily, PathwiseELBO),
        (AutoNestedLaplace, PathwiseELBO),
        (AutoNestedLaplace, pyro.infer.Trace_ELBO),
    ],
)
def test_a_loop_does_not_train_on_rows_that_it_only_scores(guide, loss):
    data, guide = (HALF_HELD_OUT, torch.arange(20) % 5), guide(grouped)
    svi, training, scored = (
        SVI(grouped, guide, NaturalGradient(), loss()),
        *torch.arange(20).split(10),
    )
    for _ in range(30):
        svi.step(*data, training)
        svi.evaluate_loss(*data, scored)
    assert guide.median()["effect"].max() < 2.5


@pytest.mark.parametrize("guide", [AutoLaplaceFamily, AutoNestedLaplace])
def test_a_loop_on_given_minibatches_still_learns_from_all_rows(guide):
    y, group = torch.arange(40.0) % 5, torch.arange(40) % 5
    guide = guide(grouped)
    svi = SVI(grouped, guide, NaturalGradient(), PathwiseELBO())
    for _ in range(150):
        svi.step(y, group, torch.randperm(40)[:10])
    expected = fit(grouped, y, group, torch.arange(40)).guide.median()["effect"]
    assert (guide.median()["effect"] - expected).abs().max() < 0.15


def test_a_minibatch_that_the_model_draws_with_numpy_is_not_a_training_set():
    generator = np.random.default_rng(0)
    result = fit(lambda y: location(y, torch.tensor(generator.permutation(20)[:5])), HALF_HELD_OUT)
    assert moments(result) == pytest.approx(exact(HALF_HELD_OUT), abs=0.005)


def test_latents_in_rows_that_are_not_given_are_refused():
    def model():
        with pyro.plate("rows", 20, subsample=torch.arange(10)):
            pyro.sample("local", dist.Normal(0.0, 1.0))

    with pytest.raises(ModelError, match=r"'local' is in plate 'rows'.*make the plate as long"):
        fit(model)


@pytest.mark.parametrize("as_argument", [False, True])
@pytest.mark.parametrize("optim", [NaturalGradient, NaturalNewton])
def test_data_refilled_through_numpy_reach_a_loop(as_argument, optim):
    buffer = np.zeros(5000, np.float32)
    y = torch.from_numpy(buffer)
    model, args = (location, [y]) if as_argument else (lambda: location(y), [])
    svi = SVI(model, guide := AutoFullCovariance(model), optim(), PathwiseELBO())
    for level in (1.0, 1.1):
        buffer[:] = level
        for _ in range(40):
            svi.step(*args)
        assert guide.median()["mean"].item() == pytest.approx(level, abs=0.005)


def test_a_nested_guide_solves_its_locals_on_refilled_data():
    buffer = np.zeros(20, np.float32)
    args = torch.from_numpy(buffer), torch.arange(20) % 5, torch.arange(20)
    guide = AutoNestedLaplace(grouped)
    svi = SVI(grouped, guide, NaturalGradient(), PathwiseELBO())
    for pattern in (0.0, np.arange(20) % 5 - 2):
        buffer[:] = pattern
        for _ in range(10):
            svi.step(*args)
    assert guide.median()["effect"].tolist() == pytest.approx(0.8 * np.arange(-2, 3), abs=0.05)


@pytest.mark.parametrize(
    "handler",
    [
        lambda: poutine.scale(scale=0.1),
        lambda: poutine.mask(mask=False),
        lambda: poutine.condition(data={"mean": torch.tensor(1.0)}),
        lambda: poutine.do(data={"mean": torch.tensor(1.0)}),
        lambda: pyro.plate("outer", 3, dim=-2),
    ],
)
def test_a_handler_around_a_call_is_refused_and_not_ignored(handler):
    y = torch.ones(4)
    svi = SVI(location, AutoFullCovariance(location), NaturalGradient(), PathwiseELBO())
    for call in (lambda: fit(location, y), lambda: svi.step(y), lambda: svi.evaluate_loss(y)):
        with handler(), pytest.raises(ModelError, match="Wrap the model in it"):
            call()
    with handler(), poutine.block():
        assert moments(fit(location, y)) == pytest.approx(exact(y), abs=0.005)


def test_a_handler_around_the_model_is_honoured():
    y = torch.ones(4)
    assert moments(fit(poutine.scale(location, 0.25), y))[1] == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("cut", [torch.Tensor.detach, torch.Tensor.item])
def test_a_pathwise_loop_refuses_a_model_that_cuts_autograd(cut):
    def model():
        mean = cut(pyro.sample("mean", dist.Normal(0.0, 1.0)))
        pyro.sample("y", dist.Normal(mean, 1.0), obs=torch.tensor(3.0))

    svi = SVI(model, AutoFullCovariance(model), NaturalGradient(), PathwiseELBO())
    for _ in range(2):
        with pytest.raises(ModelError, match="missing or wrong"):
            svi.step()


NAMES = pd.Series(["b", "a", "c"] * 4, dtype="category")
CODES, LEVELS = NAMES.cat.codes, np.array([2.0, 1.0, 3.0] * 4)


def indexed(group, y):
    level = pyro.sample("level", dist.Normal(0.0, PRIOR_SD).expand([3]).to_event(1))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(level[group], 0.1), obs=y)


def made_under_inference_mode(values):
    with torch.inference_mode():
        return torch.tensor(values)


@both_dtypes
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "data",
    [
        lambda: (CODES, LEVELS),
        lambda: (CODES.to_numpy(), LEVELS),
        lambda: (CODES.to_numpy(np.uint8), LEVELS),
        lambda: (torch.tensor(CODES.to_numpy()), LEVELS),
        lambda: (NAMES, pd.Series(LEVELS)),
        lambda: (NAMES.astype(str), LEVELS),
        lambda: (NAMES.to_numpy(str), LEVELS),
        lambda: (NAMES.array, pd.Series(LEVELS, dtype="Float64")),
        lambda: (CODES.astype("category"), LEVELS),
        lambda: (CODES.to_numpy(">i4"), LEVELS.astype(">f4")),
        lambda: map(made_under_inference_mode, (CODES.to_numpy(int), LEVELS)),
        lambda: map(made_under_inference_mode, (CODES.to_numpy(int), LEVELS.astype("f"))),
    ],
)
def test_indices_and_data_of_any_ordinary_type(data, dtype):
    torch.set_default_dtype(dtype)
    means = fit(indexed, *data()).summary()["mean"]
    assert means.tolist() == pytest.approx([1, 2, 3], abs=0.005)


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ((CODES + 1).astype("category"), r"argument 1 is a categorical.*astype\(str\)"),
        (NAMES.where(NAMES != "c").rename("county"), "'county' has 4 missing values"),
    ],
)
def test_a_categorical_column_that_is_ambiguous_is_named(column, message):
    with pytest.raises(ModelError, match=message):
        fit(indexed, column, LEVELS)


@pytest.mark.filterwarnings("ignore:indexing with dtype torch.uint8")
def test_bytes_of_zeros_and_ones_are_a_mask_where_they_fit_as_one():
    chosen, y = np.array([0, 0, 1, 1], np.uint8), torch.tensor([-99.0, -99, 5, 5])
    assert moments(fit(lambda: location(y[chosen])))[0] == pytest.approx(exact([5, 5])[0], abs=0.01)
    assert fit(indexed, chosen, y / 10).summary()["mean"].iloc[1] == pytest.approx(0.5, abs=0.01)


def test_a_fit_under_inference_mode(tmp_path):
    with torch.inference_mode():
        x = torch.linspace(0, 2, 8)
        result = fit(slope_on, x)
        result.save(tmp_path / "fit")
        loaded = load(tmp_path / "fit", slope_on, x)
        assert result.diagnose().adequate
    for each in (result, loaded):
        assert moments(each, "slope")[0] == pytest.approx(float(x.sum() / (x @ x + 1)), abs=0.005)


TIMES = torch.linspace(0.5, 2, 8)


def by_func(a):
    return torch.func.grad(lambda t: (a * t**2).sum())(TIMES)


def by_autograd(a):
    t = TIMES.clone().requires_grad_()
    return torch.autograd.grad((a * t**2).sum(), t, create_graph=True)[0]


def by_autograd_of_the_latent(a):
    return torch.autograd.grad(a**2, a, create_graph=True)[0] * TIMES


@both_dtypes
@pytest.mark.parametrize("velocity", [by_func, by_autograd, by_autograd_of_the_latent])
def test_a_model_may_take_gradients_itself(velocity, dtype):
    def model(velocity):
        a = pyro.sample("a", dist.Normal(0.0, 1.0))
        speed = pyro.deterministic("speed", velocity(a))
        pyro.sample("y", dist.Normal(speed, 0.5).to_event(1), obs=3 * TIMES)

    torch.set_default_dtype(dtype)
    result, precision = fit(model, velocity), float(1 + 16 * TIMES @ TIMES)
    assert "Pathwise" in result.reason
    expected = 1.5 * (precision - 1) / precision, precision**-0.5
    assert moments(result, "a") == pytest.approx(expected, abs=0.002)
    assert result.to_arviz(8).log_likelihood["y"].shape == (1, 8, 8)


@pytest.mark.parametrize("kind", [torch.nn.GRU, torch.nn.LSTM, torch.nn.RNN])
@pytest.mark.parametrize("as_numpy", [False, True])
@poor_fit
def test_a_float32_recurrent_network(kind, as_numpy):
    net, x = kind(1, 3).requires_grad_(False), torch.linspace(-1, 1, 6)[:, None]

    def model(net, x):
        output = net(pyro.sample("gain", dist.Normal(1.0, 0.3)) * x)[0].sum(-1)
        pyro.sample("y", dist.Normal(output, 0.2).to_event(1), obs=torch.zeros(6))

    found = moments(fit(model, net, x.double().numpy() if as_numpy else x), "gain")
    assert net.weight_ih_l0.dtype == torch.float32
    assert found == pytest.approx(moments(fit(model, net.double(), x.double()), "gain"), abs=0.01)


@pytest.mark.parametrize("sizes", [(4000, 4000), (3500, 4000, 10)])
def test_several_large_independent_sites(sizes):
    def model():
        for number, size in enumerate(sizes):
            with pyro.plate(f"rows{number}", size):
                x = pyro.sample(f"x{number}", dist.Normal(0.0, 1.0))
                pyro.sample(f"y{number}", dist.Normal(x, 1.0), obs=torch.full((size,), 2.0))

    guide = fit(model).guide
    assert isinstance(guide, AutoMeanField)
    for low, middle in guide.quantiles([0.158655, 0.5]).values():
        assert (middle - 1).abs().max() < 0.01 and (middle - low - 0.5**0.5).abs().max() < 0.01


def test_a_fit_leaves_threaded_linear_algebra_working():
    script = (
        "import pyro, torch, pyro_laplace_vi\n"
        "model = lambda: pyro.sample('x', pyro.distributions.Normal(0., 1.))\n"
        "threads = torch.get_num_threads()\n"
        "pyro_laplace_vi.fit(model).diagnose()\n"
        "assert torch.get_num_threads() == threads\n"
        "print(torch.linalg.solve(torch.eye(200).repeat(2, 1, 1), torch.ones(2, 200)).sum().item())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], timeout=60).strip() == b"400.0"


def test_fits_in_several_threads_take_turns():
    results = {}

    def work(level):
        results[level] = moments(fit(location, torch.full((9,), level)))

    threads = [threading.Thread(target=work, args=(float(level),)) for level in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert torch.get_default_dtype() == torch.float32
    for level in range(4):
        assert results[level] == pytest.approx(exact([level] * 9), abs=0.005)


@pytest.mark.parametrize("budget", [20, 50, 200])
@pytest.mark.parametrize("cut", [torch.Tensor.tolist, torch.Tensor.numpy])
def test_max_runs_bounds_and_counts_every_run_of_a_model_without_gradients(budget, cut):
    runs = []

    def model():
        runs.append(None)
        x = pyro.sample("x", dist.Normal(0.0, 1.0).expand([4]).to_event(1))
        pyro.sample("y", dist.Normal(torch.tensor(cut(x)), 0.1).to_event(1), obs=torch.ones(4))

    with pytest.warns(ConvergenceWarning, match="max_runs"):
        result = fit(model, max_runs=budget)
    assert result.status is Status.MAX_RUNS
    assert len(runs) == result.num_runs <= budget


def test_max_runs_does_not_hold_back_a_model_with_gradients():
    result = fit(location, torch.ones(4), max_runs=50)
    assert result.converged and result.num_runs == 0


@poor_fit
@pytest.mark.parametrize("optim", [lambda: None, NaturalNewton, NaturalGradient])
def test_a_given_score_loss_keeps_its_batch_and_still_converges(optim):
    def model(identity):
        x = pyro.sample("x", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
        pyro.sample("y", dist.Poisson(identity(x).exp()).to_event(1), obs=torch.tensor([0.0, 3.0]))

    loss = ScoreELBO(16)
    result = fit(model, Simulator(np.copy), loss=loss, optim=optim())
    assert {step.num_particles for step in result.history} == {16} == {loss.num_particles}
    found, best = result.summary(), fit(model, torch.clone).summary()
    assert ((found - best)[["mean", "sd"]].abs().T / best.sd).max(axis=None) < 0.15


def test_arviz_gets_the_verdict_and_no_chain_statistics(tmp_path):
    with pytest.warns(ConvergenceWarning):
        data = fit(lambda: pyro.sample("x", dist.Gamma(1.0, 1.0)), max_steps=1).to_arviz()
    assert arviz.summary(data).r_hat.isna().all()
    data.to_netcdf(tmp_path / "data.nc")
    stored = arviz.from_netcdf(tmp_path / "data.nc")
    for attrs in (data.attrs, stored.posterior.attrs):
        assert attrs["status"] == "max_steps" and "did not converge" in attrs["verdict"]
    assert "good match" in fit(location, torch.ones(3)).to_arviz(8).attrs["verdict"]


WAITS = torch.linspace(0.1, 3, 30).clamp(max=2)
CENSORED = WAITS == 2


def censored_in_one_plate():
    rate = pyro.sample("rate", dist.Gamma(2.0, 1.0))
    with pyro.plate("rows", 30):
        pyro.sample("wait", dist.Exponential(rate).mask(~CENSORED), obs=WAITS)
        with poutine.mask(mask=CENSORED):
            pyro.factor("survival", -rate * WAITS)


def censored_as_a_factor():
    rate = pyro.sample("rate", dist.Gamma(2.0, 1.0))
    pyro.factor("wait", ~CENSORED * rate.log() - rate * WAITS)


@pytest.mark.parametrize("model", [censored_in_one_plate, censored_as_a_factor])
def test_loo_counts_censored_rows(model):
    # Without one row the posterior is Gamma, and that row's predictive density is Lomax.
    shape, rate = 2 + (~CENSORED).sum() - (~CENSORED).double(), 1 + WAITS.sum() - WAITS
    rows = ~CENSORED * (shape / (rate + WAITS)).log() + shape * (rate / (rate + WAITS)).log()
    loo = arviz.loo(fit(model).to_arviz(4000))
    assert (loo.n_data_points, loo.elpd) == pytest.approx((30, rows.sum().item()), abs=0.1)


def test_factor_rows_in_a_plate_of_their_own_are_exported_too():
    def model():
        rate = pyro.sample("rate", dist.Gamma(2.0, 1.0))
        with pyro.plate("seen", int((~CENSORED).sum())):
            pyro.sample("wait", dist.Exponential(rate), obs=WAITS[~CENSORED])
        with pyro.plate("cut", int(CENSORED.sum())):
            pyro.factor("survival", -rate * WAITS[CENSORED])

    data = fit(model).to_arviz(8)
    assert data.log_likelihood["survival"].dims == ("chain", "draw", "cut")
    assert data.log_likelihood["survival"][..., 0].values == pytest.approx(
        -2 * data.posterior["rate"].values
    )


@pytest.mark.parametrize("weights", [0.5, torch.linspace(0.5, 3, 4)])
def test_the_log_likelihood_is_weighted_as_the_posterior_is(weights):
    def model():
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", 4), poutine.scale(scale=weights):
            pyro.sample("y", dist.Normal(mean, 1.0), obs=torch.arange(4.0))

    data = fit(model).to_arviz(8)
    rows = dist.Normal(torch.tensor(data.posterior["mean"].values)[..., None], 1.0)
    expected = weights * rows.log_prob(torch.arange(4.0))
    assert data.log_likelihood["y"].values == pytest.approx(expected.numpy(), rel=1e-5)
