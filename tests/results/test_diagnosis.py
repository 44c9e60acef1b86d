import warnings

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from arviz_stats.base import array_stats
from pyro.infer import MCMC, NUTS
from pyro.infer.reparam import NeuTraReparam

from benchmarks.problems import awkward_solvers
from pyro_laplace_vi import (
    AutoFullCovariance,
    AutoMeanField,
    ConvergenceWarning,
    PoorFitWarning,
    ScoreELBO,
    Simulator,
)
from pyro_laplace_vi.check.importance import pareto_smoothed
from tests.fitting.test_black_box import decay, decay_model, numpy_decay
from tests.guides.test_nested import centred
from tests.models import fit, flat, poor_fit, regression, regression_data, regression_evidence


def bimodal():
    x = flat("x", 2)
    modes = dist.Normal(torch.tensor([[5.0, 1.0], [-2.0, 7.0]]), 0.5).log_prob(x).sum(-1)
    pyro.factor("density", modes.logsumexp(0))


def funnel():
    v = pyro.sample("v", dist.Normal(0.0, 3.0))
    pyro.sample("x", dist.Normal(0.0, (v / 2).exp()).expand([9]).to_event(1))


@pytest.mark.parametrize("spread", [0.3, 1.0, 1.5])
def test_smoothing_agrees_with_arviz(spread):
    log_ratios = spread * torch.randn(3000, dtype=torch.float64)
    expected, expected_k = array_stats.psislw(-log_ratios.numpy())  # It negates them.
    weights, k = pareto_smoothed(log_ratios)
    assert k == pytest.approx(expected_k, abs=0.02)
    assert weights.numpy() == pytest.approx(np.exp(expected), rel=0.05)


def test_a_good_fit_passes_and_gives_the_evidence():
    data = regression_data()
    with warnings.catch_warnings(action="error"):
        diagnosis = fit(regression, *data).diagnose()
    assert diagnosis.converged and diagnosis.adequate
    assert diagnosis.ess == pytest.approx(diagnosis.num_draws)
    assert diagnosis.log_evidence == pytest.approx(regression_evidence(*data))


def test_the_evidence_is_above_the_elbo_and_within_its_error():
    diagnosis = fit(lambda: pyro.sample("x", dist.Gamma(3.0, 1.0)), correct=False).diagnose()
    assert diagnosis.elbo < -3 * diagnosis.elbo_se
    assert abs(diagnosis.log_evidence) < 3 * diagnosis.log_evidence_se < 0.05


@pytest.mark.parametrize(
    ("model", "args", "guide", "advice"),
    [
        (bimodal, (), AutoFullCovariance, "another, at other values of 'x'"),
        (funnel, (), AutoFullCovariance, "poor match"),
        (regression, regression_data(correlation=0.98), AutoMeanField, "ignores correlations"),
    ],
)
def test_fit_warns_of_a_poor_family_though_it_converged(model, args, guide, advice):
    with pytest.warns(PoorFitWarning, match=advice):
        diagnosis = fit(model, *args, guide=guide(model), correct=False).diagnose()
    assert (diagnosis.converged, diagnosis.adequate) == (True, False)


def test_the_nested_guide_cures_the_funnel():
    result = fit(funnel)
    assert result.diagnose().adequate
    assert result.summary().sd["v"] == pytest.approx(3, rel=0.02)


def test_an_unfinished_fit_is_a_separate_verdict():
    with pytest.warns(ConvergenceWarning):
        diagnosis = fit(regression, *regression_data(), max_steps=1).diagnose()
    assert (diagnosis.converged, diagnosis.adequate) == (False, True)
    assert "max_steps" in diagnosis.verdict


@pytest.mark.parametrize("options", [dict, lambda: {"loss": ScoreELBO()}])
@poor_fit
def test_with_a_simulator_it_spends_runs_only_when_asked(options):
    solve = Simulator(numpy_decay)
    result, truth = fit(decay_model(solve), **options()), fit(decay_model(decay)).diagnose()
    assert result.diagnose().log_evidence == pytest.approx(truth.log_evidence, abs=0.15)
    assert solve.num_runs == result.num_runs
    assert result.diagnose(num_runs=128).num_draws >= 128 == solve.num_runs - result.num_runs


def test_new_runs_can_belie_the_rom_of_a_corrected_fit():
    problem, bend = awkward_solvers.curve(), [0.0]
    solve = Simulator(lambda t: problem.solver(t) + bend[0] * t[0] ** 2, version="1")
    result = fit(problem.model(solve))
    assert result.diagnose(num_runs=32).adequate
    bend[0] = 0.2
    assert "not confirmed the ROM" in result.diagnose(num_runs=64).verdict


def test_resampling_recovers_skew():
    result, exact = fit(lambda: pyro.sample("x", dist.Gamma(2.0, 1.0)), correct=False), 2**0.5
    plain, resampled = (result.summary(resample=r).sd["x"] for r in (False, True))
    assert abs(resampled - exact) < 0.06 < 0.1 < abs(plain - exact)


@poor_fit
def test_resampling_works_on_nested_guides_and_roms():
    solve = Simulator(numpy_decay)
    for model in (centred, decay_model(solve)):
        result = fit(model, correct=False)
        plain, resampled = result.summary(), result.summary(resample=True)
        assert 0 < ((plain - resampled)["mean"] / plain.sd).abs().max() < 0.2
    assert solve.num_runs == result.num_runs


def test_the_hand_over_to_nuts():
    def model():
        pyro.sample("x", dist.Gamma(2.0, 1e-3))

    neutra = NeuTraReparam(fit(model).guide.requires_grad_(False))
    mcmc = MCMC(NUTS(neutra.reparam(model)), 400, 100, disable_progbar=True)
    mcmc.run()
    (z,) = mcmc.get_samples().values()
    assert neutra.transform_sample(z)["x"].mean().item() == pytest.approx(2000, rel=0.2)


def test_fit_moves_to_a_heavier_mode_that_its_check_finds():
    def lopsided():
        x = flat("x")
        near, far = dist.Normal(3.0, 0.3).log_prob(x), dist.Normal(-14.0, 0.3).log_prob(x) + 8
        pyro.factor("density", near.logaddexp(far))

    result = fit(lopsided)
    assert "began again" in result.reason
    assert result.guide.median()["x"].item() == pytest.approx(-14, abs=0.01)


@poor_fit
def test_fit_takes_more_draws_only_when_in_doubt():
    def draws_taken(df):
        return fit(lambda: pyro.sample("x", dist.StudentT(df)), correct=False).diagnosis.num_draws

    assert draws_taken(4.5) > draws_taken(100.0)


@pytest.mark.parametrize("dim", [1, 3])
def test_heavy_tails_are_flagged(dim):
    def model():
        pyro.sample("x", dist.StudentT(torch.tensor([3.0] + [1e3] * (dim - 1))).to_event(1))

    with pytest.warns(PoorFitWarning, match="at 'x'"):
        fit(model, correct=False)


def test_a_costly_model_is_checked_too():
    x = torch.randn(100_000)

    def model():
        pyro.sample("skewed", dist.Gamma(0.3, 1.0))
        pyro.sample("y", dist.Normal(flat("slope") * x, 1.0).to_event(1), obs=x)

    with pytest.warns(PoorFitWarning, match="at 'skewed'"):
        fit(model, correct=False)


@pytest.mark.parametrize("seed", range(3))
def test_fit_finds_the_true_period_among_many(seed):
    t = 20 * torch.rand(150)
    y = (1.7 * t).sin() + 0.3 * torch.randn(150)

    def model():
        omega = pyro.sample("omega", dist.LogNormal(0.0, 1.0))
        size = pyro.sample("size", dist.HalfNormal(2.0))
        pyro.sample("y", dist.Normal(size * (omega * t).sin(), 0.3).to_event(1), obs=y)

    assert fit(model, seed=seed).guide.median()["omega"].item() == pytest.approx(1.7, abs=0.02)


def gamma_poisson(counts):
    shape = pyro.sample("shape", dist.LogNormal(0.0, 2.0))
    rate = pyro.sample("rate", dist.LogNormal(0.0, 2.0))
    with pyro.plate("units", len(counts)):
        mean = pyro.sample("mean", dist.Gamma(shape, rate))
        pyro.sample("y", dist.Poisson(mean), obs=counts)


def test_skewed_locals_are_flagged_and_resampling_corrects_them():
    counts = dist.Poisson(dist.Gamma(0.6, 0.2).sample([60])).sample()
    with pytest.warns(PoorFitWarning, match="some of 'mean'"):
        draws = fit(gamma_poisson, counts, correct=False).sample(2000, resample=True)
    exact = dist.Gamma(draws["shape"][:, None] + counts, draws["rate"][:, None] + 1).sample()
    assert (draws["mean"].std(0) / exact.std(0)).log().abs().mean() < 0.07


def test_nearly_gaussian_locals_are_not():
    counts = dist.Poisson(dist.Gamma(5.0, 0.1).sample([150])).sample()
    assert fit(gamma_poisson, counts).diagnosis.adequate


@poor_fit
def test_a_model_without_gradients_is_checked_within_its_budget():
    def model():
        x = pyro.sample("x", dist.Exponential(torch.ones(3)).to_event(1)).detach()
        pyro.factor("density", -0.6 * x.log().sum())

    with pytest.warns(PoorFitWarning, match="at 'x'"):
        free = fit(model, correct=False)
    needed = free.history[-1].num_runs
    assert needed < free.num_runs <= 1.5 * needed
    assert fit(model, max_runs=needed + 10, correct=False).num_runs == needed


def test_a_guide_that_was_frozen_for_nuts_can_be_fitted_again():
    data = regression_data()
    guide = fit(regression, *data).guide.requires_grad_(False)
    assert fit(regression, data[0], data[1] + 1, *data[2:], guide=guide).converged


def test_the_verdict_is_one_sentence_and_says_if_nothing_was_observed():
    def model(y):
        pyro.sample("y", dist.Normal(pyro.sample("x", dist.Normal(0.0, 1.0)), 1.0), obs=y)

    diagnosis = fit(model, torch.tensor(1.0)).diagnose()
    assert str(diagnosis) == "The fit converged, and the guide is a good match to the posterior."
    assert "Pareto k" in diagnosis.figures()
    assert "observes nothing" in str(fit(model, None).diagnosis)
