"""`fit` at its defaults against closed forms and reference draws."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from torch.testing import assert_close

from benchmarks.problems.in_pyro import load_posterior
from benchmarks.scores import NUM_DRAWS, draw_errors
from pyro_laplace_vi import (
    AutoFullCovariance,
    AutoMeanField,
    ModelError,
    NaturalGradient,
    PathwiseELBO,
    PoorFitWarning,
)
from tests.models import (
    SUCCESSES,
    TRIALS,
    assert_same,
    fit,
    flat,
    kl,
    poor_fit,
    regression,
    regression_data,
    regression_evidence,
    regression_posterior,
)

POSTERIORDB = Path(os.environ.get("POSTERIORDB", "posteriordb"))
needs_posteriordb = pytest.mark.skipif(
    not POSTERIORDB.is_dir(), reason="set POSTERIORDB to a copy of posteriordb"
)
LIMITS = {"mesquite": 0.2, "garch": 0.2, "eight_schools": 0.25}
LIMITS |= dict.fromkeys(["kidiq", "sblrc", "diamonds", "ark"], 0.1)


@needs_posteriordb
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("name", LIMITS)
def test_reference_posteriors(name, dtype):
    torch.set_default_dtype(dtype)
    model, args, reference = load_posterior(POSTERIORDB, name, dtype)
    assert max(draw_errors(fit(model, *args).sample(NUM_DRAWS), reference)) < LIMITS[name]


@pytest.mark.parametrize("columns", [1, 3, 80])
def test_a_gaussian_posterior_is_exact(columns):
    data = regression_data(100, columns)
    result = fit(regression, *data)
    assert kl(result.guide, regression_posterior(*data)) < 1e-8
    assert result.history[-1].elbo == pytest.approx(regression_evidence(*data))


def test_mean_field_needs_no_dense_matrix():
    y, sds = torch.randn(20_000), torch.logspace(-3, 3, 20_000)

    def model():
        pyro.sample("y", dist.Normal(flat("z", len(y)), sds).to_event(1), obs=y)

    q = fit(model, guide=AutoMeanField(model)).guide.gaussian()
    assert ((q.loc - y) / sds).abs().max() < 0.01
    assert_close(q.sd, sds.double(), rtol=0.01, atol=0)


def test_mean_field_finds_the_mean_and_the_conditional_sds():
    data = regression_data(correlation=0.99)
    exact = regression_posterior(*data)
    with pytest.warns(PoorFitWarning, match="ignores correlations"):
        q = fit(regression, *data, guide=AutoMeanField(regression), correct=False).guide.gaussian()
    assert ((q.loc - exact.mean) / exact.stddev).abs().max() < 0.05
    assert_close(q.sd, exact.precision_matrix.diag().rsqrt(), rtol=0.01, atol=0)


def test_a_skewed_posterior_gets_the_best_gaussian_not_the_laplace_one():
    # For a Gamma(a, b), the best log-normal has variance 1 / a and the exact mean.
    q = fit(lambda: pyro.sample("rate", dist.Gamma(2.0, 5.0))).guide.gaussian()
    assert q.sd.item() ** 2 == pytest.approx(1 / 2, rel=0.01)
    assert (q.loc + q.sd**2 / 2).exp().item() == pytest.approx(2 / 5, rel=0.01)


def glm(kind, x, y):
    mean = flat("a") + flat("b") * x
    likelihood = {
        "student": lambda: dist.StudentT(4.0, mean, pyro.sample("s", dist.HalfCauchy(1.0))),
        "logistic": lambda: dist.Bernoulli(logits=mean),
        "poisson": lambda: dist.Poisson(mean.exp()),
    }[kind]()
    with pyro.plate("rows", len(y)):
        pyro.sample("y", likelihood, obs=y)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("kind", ["student", "logistic", "poisson"])
@pytest.mark.parametrize(("factor", "shift"), [(1e6, 0), (1e-6, 0), (1, 1e3)])
def test_a_predictors_units_do_not_matter(kind, factor, shift, dtype):
    torch.set_default_dtype(dtype)
    x = torch.randn(100)
    y = torch.poisson(x.exp()).clamp(max=1 if kind == "logistic" else 1000)
    plain = fit(glm, kind, x, y).summary().loc["b"]
    moved = fit(glm, kind, factor * x + shift, y).summary().loc["b"] * factor
    assert (moved - plain).abs().max() < 0.05 * plain.sd


@pytest.mark.parametrize("unit", [1e-8, 1e8])
def test_a_latents_units_do_not_matter(unit):
    y = 2 + torch.randn(30)

    def model(unit):
        scale = pyro.sample("scale", dist.HalfNormal(5 * unit))
        pyro.sample(
            "y", dist.StudentT(4.0, flat("centre"), scale).expand([30]).to_event(1), obs=unit * y
        )

    plain, moved = fit(model, 1.0).summary(), fit(model, unit).summary() / unit
    assert (moved - plain).abs().div(plain.sd, axis=0).max(axis=None) < 0.05


@pytest.mark.parametrize(
    "convert",
    [
        lambda x, y: (x.float(), y.float()),
        lambda x, y: (x.numpy(), y.numpy()),
        lambda x, y: (x.long(), y.long()),
        lambda x, y: (pd.DataFrame(x.numpy()), pd.Series(y.numpy().astype(bool))),
        lambda x, y: (np.asfortranarray(x.numpy())[::-1], y.numpy()[::-1]),
    ],
)
def test_ordinary_input_gives_the_same_answer(convert):
    def model(x, y):
        beta = pyro.sample("beta", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Bernoulli(logits=x @ beta), obs=y)

    x = torch.randint(-3, 4, (50, 2)).double()
    y = torch.bernoulli(x[:, 0].sigmoid())
    clean = fit(model, x, y).guide
    assert kl(fit(model, *convert(x, y)).guide, clean.get_posterior()) < 1e-3


def test_subsampled_data_give_the_full_posterior():
    data = regression_data()
    assert kl(fit(regression, *data, 5).guide, regression_posterior(*data)) < 1e-8


def test_masked_nan_is_ignored():
    x, y = regression_data()
    seen = torch.arange(40) % 4 > 0

    def model():
        beta = pyro.sample("beta", dist.Normal(0.0, 2.0).expand([3]).to_event(1))
        with pyro.plate("rows", 40), pyro.poutine.mask(mask=seen):
            pyro.sample("y", dist.Normal(x @ beta, 0.5), obs=y.where(seen, torch.nan))

    assert kl(fit(model).guide, regression_posterior(x[seen], y[seen])) < 1e-8


@pytest.mark.parametrize("unit", [1.0, 1e4])
def test_params_maximise_the_marginal_likelihood(unit):
    y = unit * (5 + 3 * torch.randn(30))

    def model():
        centre = pyro.param("centre", torch.tensor(0.0))
        spread = pyro.param("spread", torch.tensor(unit), constraint=dist.constraints.positive)
        with pyro.plate("rows", 30):
            pyro.sample(
                "y", dist.Normal(pyro.sample("z", dist.Normal(centre, spread)), unit), obs=y
            )

    fit(model)
    assert pyro.param("centre").item() == pytest.approx(y.mean().item(), rel=0.01)
    assert pyro.param("spread").item() ** 2 == pytest.approx(
        y.var(False).item() - unit**2, rel=0.02
    )


def test_a_mixture_is_split_and_its_assignments_are_drawn():
    y = torch.cat([torch.randn(40) - 3, torch.randn(40) + 3, torch.tensor([0.3])])

    def model():
        centres = pyro.sample("centres", dist.Normal(0.0, 10.0).expand([2]).to_event(1))
        with pyro.plate("rows", len(y)):
            z = pyro.sample("z", dist.Categorical(torch.ones(2)), infer={"enumerate": "parallel"})
            mean = pyro.deterministic("mean", centres[z], event_dim=0)
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y)

    draws = fit(model).sample(2000)
    centres = draws["centres"]
    assert_close(centres.mean(0).sort().values, torch.tensor([-3.0, 3.0]), atol=0.4, rtol=0)
    expected = dist.Normal(centres.double(), 1.0).log_prob(y[-1]).softmax(-1)[:, 1].mean()
    assert_close(draws["z"][:, -1].double().mean(), expected, atol=0.04, rtol=0)
    assert_same(draws["mean"], centres.gather(1, draws["z"]))


def test_a_funnel_does_not_trap_the_start():
    def model():
        v = pyro.sample("v", dist.Normal(0.0, 3.0))
        pyro.sample("x", dist.Normal(0.0, (v / 2).exp()).expand([9]).to_event(1))

    with pytest.warns(PoorFitWarning, match="at 'v'"):
        q = fit(model, guide=AutoFullCovariance(model), correct=False).guide.gaussian()
    # The best Gaussian has mean 0 and precision 1 / 9 + 9 / 2 for v. The mode is at v = -40.5.
    assert abs(q.loc[0]) < 0.05
    assert q.sd[0].item() == pytest.approx((1 / 9 + 9 / 2) ** -0.5, rel=0.03)


@poor_fit
@pytest.mark.parametrize(
    ("parts", "method"),
    [
        (lambda: {"optim": NaturalGradient()}, "Pathwise"),
        (lambda: {"loss": PathwiseELBO(8)}, "Pathwise"),
        (lambda: {"loss": PathwiseELBO(), "optim": pyro.optim.Adam({"lr": 0.02})}, "Pathwise"),
        (lambda: {"loss": pyro.infer.Trace_ELBO(8), "optim": NaturalGradient()}, "Trace_ELBO"),
    ],
)
def test_other_losses_and_optimisers(parts, method):
    # The log of this has its mode at 0, where the fit starts. Its best Gaussian is N(-1/2, 1).
    result = fit(lambda: pyro.sample("x", dist.Exponential(1.0)), **parts())
    q = result.guide.gaussian()
    assert (q.loc.item(), q.sd.item()) == pytest.approx((-0.5, 1.0), abs=0.12)
    assert method in result.reason


def test_zero_inflated_counts():
    y = torch.tensor([0.0] * 150 + [9.0, 10.0, 11.0] * 50)

    def model():
        gate, rate = (
            pyro.sample("gate", dist.Beta(1.0, 1.0)),
            pyro.sample("rate", dist.Gamma(1.0, 0.01)),
        )
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.ZeroInflatedPoisson(rate, gate=gate), obs=y)

    assert fit(model).summary()["mean"].tolist() == pytest.approx([0.5, 10.0], rel=0.01)


@pytest.mark.parametrize(("origin", "spacing"), [(1.7e9, 86400.0), (1.7e9, 60.0), (2.46e6, 1.0)])
def test_a_trend_in_raw_timestamps(origin, spacing):
    days = torch.arange(200.0)
    y = 20 + 0.06 * days + torch.randn(200)
    # In float32, the timestamps themselves would be rounded to two minutes.
    times = origin + spacing * days.double()

    def model():
        mean = flat("level") + flat("slope") * times
        pyro.sample("y", dist.Normal(mean, 1.0).to_event(1), obs=y)

    centred = days.double() - days.mean()
    slope = fit(model).summary().loc["slope"] * spacing
    assert slope["mean"] == pytest.approx(
        float(centred @ y.double() / centred.square().sum()), rel=1e-3
    )
    assert slope.sd == pytest.approx(1 / centred.norm().item(), rel=0.02)


def test_columns_taken_from_a_filtered_data_frame():
    frame = pd.DataFrame({"group": [0, 1] * 40, "x": torch.randn(80).numpy()})
    frame = frame.assign(y=3 * frame.group + 2 * frame.x)[frame.index % 3 > 0]

    def model(group, x, y):
        mean = flat("level", 2)[group] + flat("slope") * x
        pyro.sample("y", dist.Normal(mean, 0.1).to_event(1), obs=y)

    means = fit(model, frame.group, frame.x, frame.y).summary()["mean"]
    assert means.tolist() == pytest.approx([0, 3, 2], abs=0.01)
    with pytest.raises(ModelError, match="DataFrame in argument 1"):
        fit(lambda rows: model(rows["group"], rows["x"], rows["y"]), frame)


@poor_fit
def test_no_seed_takes_rounding_error_for_a_mode():
    def overdispersed():
        mean = pyro.sample("mean", dist.Beta(1.0, 1.0))
        weight = pyro.sample("weight", dist.Pareto(1.0, 1.5))
        counts = dist.BetaBinomial(mean * weight, (1 - mean) * weight, TRIALS)
        pyro.sample("y", counts.to_event(1), obs=SUCCESSES)

    fits = [fit(overdispersed, seed=seed, max_steps=30, correct=False) for seed in range(25)]
    weights = [result.guide.median()["weight"] for result in fits]
    assert max(weights) < 1.1 * min(weights)
