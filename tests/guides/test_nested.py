import pickle

import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro import poutine
from pyro.infer import Predictive, Trace_ELBO
from pyro.infer.autoguide import init_to_value
from pyro.infer.reparam import NeuTraReparam
from torch.testing import assert_close

from benchmarks.problems import grouped
from benchmarks.problems.in_pyro import to_pyro
from benchmarks.problems.posteriordb import load_reference
from benchmarks.scores import NUM_DRAWS, draw_errors
from pyro_laplace_vi import (
    AutoFullCovariance,
    AutoMeanField,
    AutoNestedLaplace,
    ConvergenceWarning,
    ModelError,
    NaturalGradient,
    NaturalNewton,
    PathwiseELBO,
    PoorFitWarning,
)
from pyro_laplace_vi.approx.nested.blocks import find_blocks
from pyro_laplace_vi.approx.nested.table import Table
from pyro_laplace_vi.correct import one_mode
from pyro_laplace_vi.gaussian.arrowhead import Arrowhead, corrected_factor
from pyro_laplace_vi.model.joint import Joint
from tests.fitting.test_accuracy import POSTERIORDB, needs_posteriordb
from tests.guides.contract import GuideContract
from tests.models import beta_binomial, fit, flat, make_target, poor_fit, train

GROUPS, EACH = 12, 3
GROUP = torch.arange(GROUPS).repeat_interleave(EACH)
_noise = torch.randn(
    GROUPS * (EACH + 1), generator=torch.Generator().manual_seed(2), dtype=torch.float64
)
Y = (1 + 0.8 * _noise[:GROUPS][GROUP] + _noise[GROUPS:]).float()
MEANS = Y.view(GROUPS, EACH).mean(1)


class TestNestedLaplace(GuideContract):
    guide_class = AutoNestedLaplace

    def test_the_contract_gives_it_locals(self, fitted):
        assert fitted.local_sites == ["local"]


def centred(y=Y, rows=None, groups=None):
    mu = pyro.sample("mu", dist.Normal(0.0, 3.0))
    tau = pyro.sample("tau", dist.LogNormal(0.0, 0.7))
    with pyro.plate("groups", GROUPS, subsample_size=groups) as chosen:
        alpha = pyro.sample("alpha", dist.Normal(mu, tau))
        if groups:
            observed = y.view(GROUPS, EACH)[chosen]
            return pyro.sample("y", dist.Normal(alpha[..., None], 1.0).to_event(1), obs=observed)
    with pyro.plate("rows", len(GROUP), subsample_size=rows) as chosen:
        pyro.sample(
            "y", dist.Normal(alpha[..., GROUP[chosen]], 1.0), obs=None if y is None else y[chosen]
        )


def exact_moments():
    """By quadrature over mu and tau, with alpha integrated out in closed form."""
    grid = torch.cartesian_prod(torch.linspace(-2, 4, 150), torch.linspace(-4, 2, 150))
    mu, log_tau = grid.double().T
    tau, spread = log_tau.exp(), (log_tau.exp() ** 2 + 1 / EACH).sqrt()
    prior = dist.Normal(0.0, 3.0).log_prob(mu) + dist.Normal(0.0, 0.7).log_prob(log_tau)
    weights = (prior + dist.Normal(mu, spread).log_prob(MEANS[:, None]).sum(0)).softmax(0)
    share = (tau / spread) ** 2
    parts = {
        "mu": (mu, 0),
        "tau": (tau, 0),
        "alpha": (mu + share * (MEANS[:, None] - mu), share / EACH),
    }
    means = {name: mean @ weights for name, (mean, _) in parts.items()}
    return {
        n: (means[n], ((m**2 + v) @ weights - means[n] ** 2).sqrt()) for n, (m, v) in parts.items()
    }


def error(guide):
    with torch.no_grad():
        draws = guide._values(
            guide.posterior().draw(torch.randn(20_000, guide.latent_dim, dtype=torch.float64)),
            ["mu", "tau", "alpha"],
        )
    return max(
        max(((draws[n].mean(0) - mean) / sd).abs().max(), (draws[n].std(0) / sd).log().abs().max())
        for n, (mean, sd) in exact_moments().items()
    )


def users_mode(values, y=Y):
    share = values["tau"] ** 2 / (values["tau"] ** 2 + 1 / EACH)
    return {"alpha": values["mu"] + share * (MEANS - values["mu"])}


def test_fit_chooses_it_and_says_why():
    result = fit(centred)
    assert "AutoNestedLaplace, as 'alpha' form 12 groups" in result.reason
    assert error(result.guide) < 0.1 < error(fit(centred, guide=AutoFullCovariance(centred)).guide)


@pytest.mark.parametrize(
    "options",
    [
        {"refine": False},
        {"global_covariance": "schur"},
        {"locals": ["alpha"]},
        {"conditional_mode": users_mode},
        {"conditional_mode": users_mode, "refine": False},
    ],
)
def test_every_form_is_accurate_on_gaussian_groups(options):
    assert error(fit(centred, guide=AutoNestedLaplace(centred, **options)).guide) < 0.12


@poor_fit  # The mode is wrong on purpose.
def test_a_users_mode_is_what_the_locals_follow():
    def shifted(values):
        return {"alpha": users_mode(values)["alpha"] + 1}

    guide = fit(
        centred, guide=AutoNestedLaplace(centred, conditional_mode=shifted, refine=False)
    ).guide
    median = guide.median()
    assert_close(median["alpha"], shifted(median)["alpha"], atol=0.01, rtol=0)


def test_nuisance_sites_sit_at_their_mode():
    def model():
        mu = pyro.sample("mu", dist.Normal(0.0, 3.0))
        with pyro.plate("groups", GROUPS):
            pyro.sample(
                "y", dist.Normal(pyro.sample("alpha", dist.Normal(mu, 1.0)), 1.0), obs=MEANS
            )

    result = fit(model, guide=AutoNestedLaplace(model, nuisance=["alpha"]))
    draws = result.sample(2000)
    assert_close(draws["alpha"], (draws["mu"][:, None] + MEANS) / 2, atol=1e-4, rtol=0)
    assert draws["mu"].std().item() == pytest.approx((1 / 9 + GROUPS / 2) ** -0.5, rel=0.02)
    assert -Trace_ELBO(200).loss(model, result.guide) == pytest.approx(
        result.history[-1].elbo, abs=0.01
    )


@pytest.mark.parametrize(
    ("optim", "loss", "steps"),
    [
        (NaturalGradient, PathwiseELBO, 25),
        (NaturalNewton, PathwiseELBO, 15),
        (
            lambda: pyro.optim.ClippedAdam({"lr": 0.1, "lrd": 0.99}),
            lambda: Trace_ELBO(8, vectorize_particles=True),
            300,
        ),
    ],
)
@pytest.mark.parametrize("covariance", ["free", "schur"])
def test_stock_loops(optim, loss, steps, covariance):
    guide = AutoNestedLaplace(centred, global_covariance=covariance)
    train(centred, guide, optim(), loss(), steps)
    assert error(guide) < 0.2


@pytest.mark.parametrize("minibatch", [(18, None), (None, 6)], ids=["rows", "groups"])
@pytest.mark.parametrize("loss", [PathwiseELBO, lambda: Trace_ELBO(8, vectorize_particles=True)])
def test_subsampling_adds_noise_but_no_bias(minibatch, loss):
    guide = AutoNestedLaplace(centred)
    train(
        centred,
        guide,
        pyro.optim.ClippedAdam({"lr": 0.1, "lrd": 0.993}),
        loss(),
        600,
        Y,
        *minibatch,
    )
    assert error(guide) < 0.25
    assert error(fit(centred, Y, *minibatch).guide) < 0.1


def test_samples_without_the_data_after_saving_or_pickling(tmp_path):
    fitted = fit(centred).guide
    pyro.get_param_store().save(tmp_path / "store")
    payload = pickle.dumps(fitted)
    for y in (Y, Y.double()):  # The model runs on a float64 copy of its data.
        assert y.numpy().tobytes()[:32] not in payload
    pyro.clear_param_store()
    pyro.get_param_store().load(tmp_path / "store")
    for guide in (AutoNestedLaplace(centred), pickle.loads(payload)):
        assert Predictive(centred, guide=guide, num_samples=3, parallel=True)(None)["y"].shape == (
            3,
            36,
        )
        assert error(guide) < 0.1


def test_its_transform_inverts_and_removes_the_funnel():
    guide = fit(centred).guide
    z = torch.randn(50, guide.latent_dim, dtype=torch.float64)
    x = guide.get_transform()(z)
    assert_close(guide.get_transform().inv(x), z)
    jacobian = torch.autograd.functional.jacobian(guide.get_transform(), z[0])
    assert_close(
        guide.get_transform().log_abs_det_jacobian(z[0], x[0]), jacobian.slogdet().logabsdet
    )
    model = NeuTraReparam(guide).reparam(centred)
    traces = (
        poutine.trace(poutine.condition(model, {"mu_shared_latent": row})).get_trace() for row in z
    )
    assert (torch.stack([t.log_prob_sum() for t in traces]) + z.square().sum(1) / 2).std() < 0.4


def normal(name, *shape, event=0):
    return pyro.sample(name, dist.Normal(0.0, 1.0).expand(shape).to_event(event or len(shape)))


def observing(mean):
    def model():
        pyro.factor("y", -(mean(normal("top")) - 1).square().sum())

    return model


@pytest.mark.parametrize(
    ("mean", "expected"),
    [
        (lambda top: top + normal("a", 6)[GROUP % 6], (6, ["a"])),
        (lambda top: top + normal("a", 6) + normal("b", 6), (6, ["a", "b"])),
        (lambda top: top + normal("a", 6, 2).sum(1), (6, ["a", "a"])),
        (lambda top: top + normal("a", 2, 6).sum(0), (6, ["a", "a"])),
        (lambda top: top + normal("a", 2, 6), (12, ["a"])),
        (
            lambda top: top + normal("a", 12) + normal("school", 3)[torch.arange(12) // 4],
            (12, ["a"]),
        ),
        (lambda top: top + normal("a", 6)[:, None] + normal("b", 6), (6, ["a"])),
        (lambda top: top + (a := normal("a", 6)) - a.mean(), None),
        (lambda top: top + normal("a", 6).diff(), None),
        (lambda top: top + (a := normal("a", 40)) + (torch.arange(40) == 7) * a[39], None),
    ],
    ids=[
        "indexed",
        "two-sites",
        "vector",
        "transposed",
        "grid",
        "nested",
        "crossed",
        "centred",
        "walk",
        "one-link",
    ],
)
def test_structure(mean, expected):
    target = make_target(observing(mean))
    blocks = find_blocks(target, torch.zeros(target.layout.dim))
    assert (blocks and (len(blocks.index), blocks.site_names(target.layout))) == expected
    # Whatever is found, the posterior is Gaussian, so the two guides must agree.
    model = target.program.model
    nested, dense = (
        fit(model, guide=g(model)).summary() for g in (AutoNestedLaplace, AutoFullCovariance)
    )
    assert (nested - dense)[["mean", "sd"]].abs().max(axis=None) < 0.05


def test_a_coupling_without_curvature_is_seen():
    target = make_target(
        lambda: pyro.factor("fused", normal("top") - normal("a", 30).diff().abs().sum())
    )
    assert find_blocks(target, torch.zeros(31)) is None


def test_named_locals_that_are_coupled_are_a_block_or_a_field_or_refused():
    model = observing(lambda top: top + normal("a", 6).diff())
    assert fit(model, guide=AutoNestedLaplace(model, locals=["a"])).guide.blocks.index.shape == (
        1,
        6,
    )
    guide = AutoNestedLaplace(
        model := observing(lambda top: top + normal("a", 60).diff()), locals=["a"]
    )
    assert fit(model, guide=guide).guide.blocks.index.shape == (60, 1)
    model = observing(lambda top: top + normal("a", 60).cumsum(0))
    with pytest.raises(ModelError, match=r"\['a'\] do not fall into independent blocks"):
        fit(model, guide=AutoNestedLaplace(model, locals=["a"]))


def test_improper_locals_are_not_passed_off_as_fitted():
    with pytest.warns(ConvergenceWarning, match="improper, as site 'a'"):
        fit(lambda: (normal("top"), flat("a", 5)))


def test_wholly_independent_latents_get_a_diagonal_guide():
    assert isinstance(fit(lambda: normal("a", 5000)).guide, AutoMeanField)


def test_refining_beats_the_laplace_step_on_sparse_counts():
    model, args = to_pyro(grouped.small_counts(), torch.float32)
    refined, plain = (
        fit(model, *args, guide=AutoNestedLaplace(model, refine=r)) for r in (True, False)
    )
    assert refined.history[-1].elbo > plain.history[-1].elbo + 0.3


@pytest.mark.usefixtures("float64")
def test_the_number_of_model_runs_does_not_grow_with_the_groups(monkeypatch):
    counts, traced = [], Joint.traced
    monkeypatch.setattr(Joint, "traced", lambda self, x: counts.append(len(x)) or traced(self, x))
    totals = []
    for groups in (10, 1000):
        model, args = to_pyro(grouped.generated_radon(groups), torch.float64)
        guide = AutoNestedLaplace(model)
        guide(*args)
        solver = guide.posterior().solver
        counts.clear()
        solver.information(guide.gaussian().loc, torch.eye(4))
        totals.append(sum(counts))
    assert totals[0] == totals[1]


@needs_posteriordb
def test_centred_eight_schools_in_float32():
    model, args = to_pyro(grouped.centred_schools(POSTERIORDB), torch.float32)
    draws = fit(model, *args).sample(NUM_DRAWS)
    assert max(draw_errors(draws, load_reference(POSTERIORDB, "eight_schools"))) < 0.1


@given(st.integers(0, 10**6), st.integers(1, 3), st.integers(1, 4), st.integers(1, 3))
@pytest.mark.usefixtures("float64")
def test_the_arrowhead_agrees_with_its_dense_twin(seed, size, count, width):
    torch.manual_seed(seed)
    roots, border, corner = (
        torch.randn(count, width, 2 * width),
        torch.randn(count, width, size),
        torch.randn(size, size),
    )
    blocks, psi = roots @ roots.mT, torch.full((width,), 1e-3)
    locals_, flat_border = torch.block_diag(*blocks), border.flatten(0, 1)
    expected = corner - flat_border.T @ torch.linalg.solve(locals_, flat_border)
    assert_close(Arrowhead(corner, border, blocks).schur(psi), expected, rtol=1e-6, atol=1e-6)
    factors = corrected_factor(blocks, psi)
    assert_close(torch.block_diag(*(factors @ factors.mT)), locals_.inverse(), rtol=1e-6, atol=1e-9)
    assert corrected_factor(blocks - 3 * torch.eye(width), psi).isfinite().all()


@pytest.mark.usefixtures("float64")
def test_the_information_is_the_dense_hessians_arrowhead():
    model, args = to_pyro(grouped.correlated_slopes(), torch.float64)
    guide = fit(model, *args).guide
    globals_, blocks, conditional = guide.gaussian().loc, guide.blocks, guide.posterior().solver
    arrowhead = conditional.information(globals_, torch.eye(len(globals_)))
    x = blocks.join(globals_, conditional.at(globals_[None], psi=None).loc[0])
    dense = -torch.autograd.functional.hessian(lambda x: conditional.joint.traced(x[None])[0], x)
    assert_close(arrowhead.corner, dense[blocks.globals][:, blocks.globals])
    assert_close(arrowhead.border, dense[blocks.index][..., blocks.globals])
    assert_close(
        torch.block_diag(*arrowhead.blocks),
        dense[blocks.index.flatten()][:, blocks.index.flatten()],
    )


def gamma_poisson(y, joined=False):
    shape = pyro.sample("shape", dist.LogNormal(0.0, 1.0))
    with pyro.plate("groups", len(y)):
        rate = pyro.sample("rate", dist.Gamma(shape, shape))
        if not joined:
            return pyro.sample("y", dist.Poisson(rate), obs=y)
    pyro.factor("y", dist.Poisson(rate).log_prob(y).sum())


def test_sparse_groups_are_integrated_exactly_or_flagged(monkeypatch):
    y = dist.Poisson(dist.Gamma(0.4, 0.4).sample((400,))).sample()
    grid = torch.linspace(-2.5, 1, 400, dtype=torch.float64).exp()
    marginal = dist.NegativeBinomial(grid, logits=-grid.log()).log_prob(y.double()[:, None]).sum(0)
    weights = (marginal + dist.Normal(0.0, 1.0).log_prob(grid.log())).softmax(0)
    mean, sd = weights @ grid, (weights @ (grid - weights @ grid) ** 2).sqrt()
    with pytest.warns(PoorFitWarning, match="some of 'rate'"):
        result = fit(gamma_poisson, y, correct=False)
    assert result.summary().loc["shape", ["mean", "sd"]].tolist() == pytest.approx(
        [float(mean), float(sd)], abs=0.1 * float(sd)
    )
    monkeypatch.setattr(one_mode, "can_run_chains", lambda *_: False)  # As on far more groups.
    # A group with no counts has a Gamma posterior, which only resampling can give.
    rates = result.sample(1000, resample=True)["rate"][:, y == 0]
    assert rates.std().item() == pytest.approx(float(mean**0.5 / (mean + 1)), rel=0.06)
    with pytest.warns(PoorFitWarning, match="variance components"):
        assert "variance components" in fit(gamma_poisson, y, True, correct=False).diagnosis.verdict


def test_bimodal_locals_are_flagged():
    def model():
        scale = pyro.sample("scale", dist.LogNormal(0.0, 0.3))
        with pyro.plate("groups", GROUPS):
            pyro.sample(
                "y", dist.Normal(pyro.sample("a", dist.Normal(0.0, scale)) ** 2, 0.3), obs=MEANS + 4
            )

    with pytest.warns(PoorFitWarning, match="other values of 'a'"):
        assert "other values of 'a'" in fit(model).diagnosis.verdict


@poor_fit
def test_bounded_locals_have_a_sane_elbo():
    def model():
        bound = pyro.sample("bound", dist.LogNormal(0.5, 0.5))
        with pyro.plate("groups", GROUPS):
            pyro.sample(
                "y", dist.Normal(pyro.sample("a", dist.Uniform(-bound, bound)), 0.5), obs=MEANS
            )

    assert all(-50 < step.elbo < 0 for step in fit(model).history)


@pytest.mark.parametrize("start", [0.9, 0.999, 1e-4])
@poor_fit
def test_locals_come_back_from_a_flat_tail(start):
    values = {"mean": 0.5, "weight": 1.2, "chance": [start] * 30}
    init = init_to_value(values={name: torch.tensor(value) for name, value in values.items()})
    guide = AutoNestedLaplace(beta_binomial, init)
    losses = train(beta_binomial, guide, NaturalGradient(), PathwiseELBO(), 25)
    assert losses[-1] == pytest.approx(-fit(beta_binomial).diagnosis.elbo, abs=0.5)


def test_a_stock_loop_does_not_train_on_a_poor_table(monkeypatch):
    exact, look_up = fit(centred).guide.gaussian(), Table.__call__

    def poorly(table, globals_):
        found = look_up(table, globals_)
        return found._replace(loc=found.loc + 0.5)

    pyro.clear_param_store()
    monkeypatch.setattr(Table, "__call__", poorly)
    guide = AutoNestedLaplace(centred)
    train(centred, guide, NaturalGradient(), PathwiseELBO(), 40)
    assert ((guide.gaussian().loc - exact.loc) / exact.sd).abs().max() < 0.2
