"""Seeds, state, callbacks and the result."""

import subprocess
import sys

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import Predictive
from pyro.infer.autoguide import init_to_value
from torch.testing import assert_close

import pyro_laplace_vi
from pyro_laplace_vi import AutoFullCovariance, ConvergenceWarning, Status
from tests.models import (
    assert_same,
    fit,
    poor_fit,
    regression,
    regression_data,
    regression_posterior,
)


def skewed():
    rate = pyro.sample("rate", dist.Gamma(1.0, 1.0).expand([2]).to_event(1))
    return pyro.deterministic("total", rate.sum())


@poor_fit
def test_a_seed_repeats_the_fit_and_leaves_the_global_generator_alone():
    state = torch.get_rng_state()
    first, again, other = (fit(skewed, seed=seed).sample(5)["rate"] for seed in (1, 1, 2))
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


@poor_fit
def test_each_sample_call_is_new_unless_seeded():
    result = fit(skewed)
    assert not torch.equal(result.sample(5)["rate"], result.sample(5)["rate"])
    assert torch.equal(result.sample(5, seed=3)["rate"], result.sample(5, seed=3)["rate"])


@poor_fit
def test_sample_includes_deterministic_sites():
    result = fit(skewed)
    draws = result.sample(7)
    assert draws["rate"].shape == (7, 2)
    assert_same(draws["total"].double(), draws["rate"].double().sum(-1))
    assert result.sample(7, sites=["total"]).keys() == {"total"}
    with pytest.raises(ValueError, match="no site 'typo'"):
        result.sample(7, sites=["typo"])
    with pytest.raises(ValueError, match="fewer draws"):
        result.sample(10**9)


def test_summary_has_the_posterior_moments():
    data = regression_data()
    table, exact = fit(regression, *data).summary(), regression_posterior(*data)
    assert list(table.index) == ["beta[0]", "beta[1]", "beta[2]"]
    assert table["mean"].to_numpy() == pytest.approx(exact.mean.numpy(), abs=1e-3)
    assert table["sd"].to_numpy() == pytest.approx(exact.stddev.numpy(), rel=0.01)
    upper = exact.mean + 1.645 * exact.stddev
    assert table["95%"].to_numpy() == pytest.approx(upper.numpy(), abs=0.005)


def test_site_names_stay_text_in_html():
    table = fit(lambda: pyro.sample("<script>", dist.Normal(0.0, 1.0))).summary()
    assert "&lt;script&gt;" in table._repr_html_()


def test_results_keep_their_own_model_params():
    def model(y):
        shift = pyro.param("shift", torch.zeros_like(y))
        mean = pyro.deterministic("mean", shift + pyro.sample("x", dist.Normal(0.0, 0.1)))
        pyro.sample("y", dist.Normal(mean, 1.0).to_event(1), obs=y)

    data = [torch.tensor([5.0]), torch.tensor([-1.0, -2.0])]
    results = [fit(model, y) for y in data]
    for result, y in zip(results, data):
        assert_close(result.sample(500)["mean"].mean(0), y, atol=0.03, rtol=0)
        predicted = Predictive(model, guide=result.guide, num_samples=100)(y)["mean"]
        assert_close(predicted.mean(0), y, atol=0.05, rtol=0)


@pytest.mark.parametrize("same_guide", [False, True])
def test_results_keep_their_own_values_of_a_module(same_guide):
    net = torch.nn.Linear(1, 1)

    def model(y):
        shift = pyro.module("net", net)(torch.zeros(1))
        mean = pyro.deterministic("mean", shift + pyro.sample("x", dist.Normal(0.0, 0.1)))
        pyro.sample("y", dist.Normal(mean, 1.0).to_event(1), obs=y)

    first = fit(model, torch.tensor([5.0]))
    second = fit(model, torch.tensor([-2.0]), guide=first.guide if same_guide else None)
    for result, y in [(first, 5), (second, -2)] * 2:
        assert result.sample(500)["mean"].mean().item() == pytest.approx(y, abs=0.03)


@poor_fit
def test_a_callback_sees_every_step_and_can_stop_the_fit():
    seen = []
    watched = fit(skewed, callback=lambda step: seen.append((step, torch.rand(3))))
    assert [step for step, _ in seen] == watched.history
    assert torch.equal(watched.guide.gaussian().loc, fit(skewed).guide.gaussian().loc)
    stopped = fit(skewed, callback=lambda step: step.step == 2)
    assert (stopped.status, len(stopped.history)) == (Status.STOPPED, 2)


@pytest.mark.parametrize("runs", [60, 200, 400])
@poor_fit
def test_an_interrupt_keeps_the_last_good_state(runs):
    calls = iter(range(10**6))

    def model():
        if next(calls) == runs:
            raise KeyboardInterrupt
        skewed().item()  # A model whose latents reach Python is not recorded.

    with pytest.warns(ConvergenceWarning, match="interrupted"):
        result = fit(model)
    assert result.status is Status.INTERRUPTED
    if result.history:
        assert_close(result.guide.gaussian().loc, result.history[-1].loc)
    assert result.sample(3)["total"].isfinite().all()
    assert fit(model, guide=result.guide, correct=False).converged


def test_running_out_of_steps_is_reported():
    with pytest.warns(ConvergenceWarning, match="max_steps"):
        result = fit(skewed, max_steps=1)
    assert not result.converged


@pytest.mark.parametrize("side", [-4.0, 4.0])
def test_a_given_start_chooses_the_mode(side):
    def model():
        x = pyro.sample("x", dist.Normal(0.0, 10.0))
        pyro.sample("y", dist.Normal(x**2, 1.0), obs=torch.tensor(16.0))

    guide = AutoFullCovariance(model, init_to_value(values={"x": torch.tensor(side / 2)}))
    result = fit(model, guide=guide)
    assert result.guide.median()["x"].item() == pytest.approx(side, abs=0.05)


def test_model_kwargs_and_the_progress_bar(capsys, monkeypatch):
    monkeypatch.setattr("tqdm.std.time", iter(range(10**6)).__next__)  # Quick fits show no bar.
    x, y = regression_data()
    result = pyro_laplace_vi.fit(regression, x, model_kwargs={"y": y})
    assert result.guide.latent_dim == 3
    assert "fit" in capsys.readouterr().err
    fit(regression, x, y)
    assert not capsys.readouterr().err


def test_a_fit_loads_none_of_the_slow_modules():
    script = (
        "import sys, pyro, pyro_laplace_vi\n"
        "pyro_laplace_vi.fit(lambda: pyro.sample('x', pyro.distributions.Gamma(2., 1.)))\n"
        "slow = {'sympy', 'torch._dynamo', 'pandas', 'scipy.sparse', 'scipy.linalg'}\n"
        "print(sys.modules.keys() & slow)"
    )
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert output.stdout.strip() == "set()"
