"""A model on a GPU gets the answer that it gets on the CPU, whichever way it is fitted.

Users put a model there by moving its data, or by setting torch's default device. Both are tested.
"""

from contextlib import nullcontext

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import Predictive, Trace_ELBO

from pyro_laplace_vi import (
    AutoFullCovariance,
    AutoLaplaceFamily,
    AutoMeanField,
    AutoNestedLaplace,
    ConvergenceWarning,
    ModelError,
    MultifidelityELBO,
    NaturalAdam,
    NaturalGradient,
    NaturalNewton,
    PathwiseELBO,
    ScoreELBO,
    Simulator,
    load,
)
from tests.models import fit, train

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

DEVICE = "cuda"
GUIDES = [AutoFullCovariance, AutoMeanField, AutoLaplaceFamily, AutoNestedLaplace]
TIMES = np.linspace(0, 2, 12)
WAVE = torch.arange(60.0).square().sin()


def line(y):
    """Its priors are written with Python's numbers, so their tensors are on the CPU."""
    x = torch.linspace(-1, 1, len(y), device=y.device)
    intercept = pyro.sample("intercept", dist.Normal(0.0, 10.0))
    slope = pyro.sample("slope", dist.Normal(0.0, 10.0))
    sigma = pyro.sample("sigma", dist.HalfNormal(5.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(intercept + slope * x, sigma), obs=y)


def grouped_counts(y):
    mean = pyro.sample("mean", dist.Normal(y.new_zeros(()), 2.0))
    spread = pyro.sample("spread", dist.HalfNormal(y.new_ones(())))
    with pyro.plate("groups", len(y) // 3):
        level = pyro.sample("level", dist.Normal(mean, spread))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Poisson(level.repeat_interleave(3, -1).exp()), obs=y)


def random_walk(y):
    step = pyro.sample("step", dist.LogNormal(y.new_tensor(-1.0), 0.3))
    path = pyro.sample("path", dist.Normal(torch.zeros_like(y), 10.0).to_event(1))
    pyro.factor("steps", dist.Normal(path[:-1], step).log_prob(path[1:]).sum())
    pyro.sample("y", dist.Normal(path, 0.3).to_event(1), obs=y)


def skewed(y):
    rate = pyro.sample("rate", dist.Gamma(y.new_tensor(1.0), 1.0))
    pyro.sample("y", dist.Poisson(rate), obs=y)


def sparse_shares(shapes):
    pyro.sample("shares", dist.Dirichlet(shapes))


def two_modes(places):
    x = pyro.sample("x", dist.Normal(places.new_zeros(()), 10.0))
    pyro.factor("modes", dist.Normal(places, 1.0).log_prob(x).logsumexp(0))


def mixture(y):
    share = pyro.sample("share", dist.Beta(y.new_tensor(2.0), 2.0))
    gap = pyro.sample("gap", dist.LogNormal(y.new_ones(()), 0.5))
    with pyro.plate("rows", len(y)):
        z = pyro.sample("z", dist.Bernoulli(share), infer={"enumerate": "parallel"})
        pyro.sample("y", dist.Normal(gap * z, 1.0), obs=y)


def with_a_param(y):
    noise = pyro.param("noise", y.new_ones(()), constraint=dist.constraints.positive)
    mean = pyro.sample("mean", dist.Normal(y.new_zeros(2), 5.0).to_event(1))
    with pyro.plate("rows", len(y) // 2):
        rows = dist.Normal(mean, noise).to_event(1).mask(y[::2] < 0.9)
        pyro.sample("y", rows, obs=y.view(-1, 2))


def decay(theta):
    return theta[0] * np.exp(-theta[1] * TIMES)


def simulated(y, solve):
    theta = pyro.sample("theta", dist.LogNormal(y.new_zeros(2), 0.5).to_event(1))
    pyro.sample("y", dist.Normal(solve(theta), 0.05).to_event(1), obs=y)


def in_numpy(y):
    simulated(y, lambda theta: y.new_tensor(decay(theta.detach().cpu().numpy())))


DECAYED = torch.tensor(decay([1.5, 0.8])).float() + 0.05 * WAVE[:12]
DATA = {
    line: WAVE,
    grouped_counts: (WAVE[:20].repeat_interleave(3).exp() * 2 + WAVE).round().clamp(min=0),
    random_walk: 0.5 * WAVE.cumsum(0),
    skewed: torch.tensor(0.0),
    sparse_shares: torch.linspace(0.5, 1.5, 30),
    two_modes: torch.tensor([-6.0, 9.0]),
    mixture: WAVE + 3 * (WAVE.flip(0) > 0),
    with_a_param: WAVE,
    in_numpy: DECAYED,
}


@pytest.fixture(params=["moved data", "default device"])
def on_the_gpu(request):
    return torch.device(DEVICE) if request.param == "default device" else nullcontext()


def assert_agree(table, expected, tolerance=0.2):
    assert ((table["mean"] - expected["mean"]) / expected["sd"]).abs().max() < tolerance
    assert np.log(table["sd"] / expected["sd"]).abs().max() < tolerance


@pytest.mark.parametrize("model", DATA)
def test_a_fit_agrees_with_the_cpu_and_its_file_opens_there(model, on_the_gpu, tmp_path):
    data = DATA[model]
    expected = fit(model, data).summary()
    pyro.clear_param_store()
    with on_the_gpu:
        result = fit(model, data.to(DEVICE))
        assert_agree(result.summary(), expected)
        assert all(value.device.type == DEVICE for value in result.sample(5).values())
        assert result.diagnose().adequate
        assert result.to_arviz().posterior and result.plot().axes
        result.save(tmp_path / "fit")
        assert_agree(load(tmp_path / "fit", model, data.to(DEVICE)).summary(), expected)
    pyro.clear_param_store()
    assert_agree(load(tmp_path / "fit", model, data).summary(), expected)


@pytest.mark.parametrize("guide", GUIDES)
def test_each_guide_fits_and_predicts(guide, on_the_gpu):
    data = DATA[grouped_counts]
    expected = fit(grouped_counts, data).summary()
    with on_the_gpu:
        data = data.to(DEVICE)
        result = fit(grouped_counts, data, guide=guide(grouped_counts))
        draws = Predictive(grouped_counts, guide=result.posterior, num_samples=3)(data)
        assert_agree(result.summary(), expected)
    assert draws["level"].device.type == DEVICE


def test_a_longer_plate_is_predicted(on_the_gpu):
    with on_the_gpu:
        data = DATA[grouped_counts].to(DEVICE)
        found = fit(grouped_counts, data).predict(data.repeat(2))
    assert found["y"].device.type == DEVICE and found["y"].shape == (1000, 120)
    assert found["level"][:, 20:].std(0).min() > found["level"][:, :20].std(0).mean()


def test_params_alone_are_optimised(on_the_gpu):
    def model(y):
        pyro.sample("y", dist.Normal(pyro.param("mean", y.new_zeros(())), 1.0), obs=y)

    with on_the_gpu:
        result = fit(model, WAVE.to(DEVICE))
        assert result.predict()["y"].device.type == DEVICE
    assert result.params["mean"].item() == pytest.approx(WAVE.mean().item(), abs=1e-3)


@pytest.mark.parametrize("model", [line, skewed, sparse_shares])
def test_a_seed_repeats_and_leaves_the_generator_alone(model, on_the_gpu):
    with on_the_gpu:
        data = DATA[model].to(DEVICE)
        before = torch.cuda.get_rng_state()
        first = fit(model, data).summary()
        assert torch.equal(torch.cuda.get_rng_state(), before)
        torch.randn_like(data)
        assert_agree(fit(model, data).summary(), first, 1e-6)


def test_a_simulator_is_fitted_and_resumed_on_the_cpu(on_the_gpu, tmp_path):
    with on_the_gpu:
        table = fit(simulated, DECAYED.to(DEVICE), Simulator(decay), checkpoint=tmp_path).summary()
    solve = Simulator(decay)
    assert_agree(fit(simulated, DECAYED, solve, checkpoint=tmp_path).summary(), table)
    assert solve.num_runs <= 1
    assert_agree(table, fit(in_numpy, DECAYED).summary())


@pytest.mark.parametrize(
    ("guide", "optimiser", "loss"),
    [
        *((guide, NaturalGradient, PathwiseELBO) for guide in GUIDES),
        (AutoFullCovariance, NaturalNewton, ScoreELBO),
        (AutoFullCovariance, NaturalAdam, lambda: Trace_ELBO(8)),
    ],
)
def test_a_stock_loop(guide, optimiser, loss, on_the_gpu):
    expected = fit(line, WAVE).summary()
    with on_the_gpu:
        guide = guide(line)
        train(line, guide, optimiser(), loss(), 150, WAVE.to(DEVICE))
        median = guide.median()["slope"].item()
    assert median == pytest.approx(expected["mean"]["slope"], abs=expected["sd"]["slope"])


def test_a_multifidelity_loop(on_the_gpu):
    expected = fit(simulated, DECAYED, Simulator(decay)).summary()
    with on_the_gpu:
        guide, args = AutoFullCovariance(simulated), (DECAYED.to(DEVICE), Simulator(decay))
        train(simulated, guide, NaturalNewton(), MultifidelityELBO(), 30, *args)
        median = guide.median()["theta"].tolist()
    assert ((median - expected["mean"]) / expected["sd"]).abs().max() < 1


def test_a_vector_prior_that_is_left_on_the_cpu_is_named():
    def model(y):
        mean = pyro.sample("mean", dist.Normal(torch.zeros(len(y)), 1.0).to_event(1))
        pyro.sample("y", dist.Normal(mean.to(y), 1.0).to_event(1), obs=y)

    with pytest.raises(ModelError, match=r"'mean' is on cpu.*set_default_device"):
        fit(model, WAVE.to(DEVICE))


def test_a_fit_resumes_on_the_gpu(on_the_gpu, tmp_path):
    with on_the_gpu:
        with pytest.warns(ConvergenceWarning):
            fit(line, WAVE.to(DEVICE), checkpoint=tmp_path, max_steps=1)
        result = fit(line, WAVE.to(DEVICE), checkpoint=tmp_path)
        assert result.plot().axes
    assert_agree(result.summary(), fit(line, WAVE).summary())
