import pickle
import subprocess
import sys

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import SVI, Trace_ELBO
from torch.testing import assert_close

from benchmarks.problems.in_pyro import load_posterior
from benchmarks.scores import NUM_DRAWS, draw_errors
from pyro_laplace_vi import (
    AutoLaplaceFamily,
    ModelError,
    NaturalAdam,
    NaturalGradient,
    NaturalNewton,
    PathwiseELBO,
    Simulator,
)
from tests.fitting.test_accuracy import POSTERIORDB, needs_posteriordb
from tests.guides.contract import GuideContract
from tests.models import (
    NOISE,
    PRIOR_SD,
    fit,
    flat,
    from_density,
    kl,
    poor_fit,
    regression,
    regression_data,
    regression_posterior,
    train,
)


class TestLaplaceFamily(GuideContract):
    guide_class = AutoLaplaceFamily


def laplace_fit(model, *args, **options):
    return fit(model, *args, guide=AutoLaplaceFamily(model, **options))


def at(*values):
    return pyro.infer.autoguide.init_to_value(values={"x": torch.tensor(values)})


def counts():
    x = pyro.sample("x", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
    scale = pyro.sample("scale", dist.LogNormal(0.0, 0.5))
    rates = (scale * torch.stack([x[0], x[0] + x[1], x[1]], -1)).exp()
    pyro.sample("y", dist.Poisson(rates).to_event(1), obs=torch.tensor([3.0, 0.0, 1.0]))


@pytest.mark.parametrize("dim", [2, 50, 200])
def test_a_correlated_gaussian_is_exact(dim):
    data = regression_data(300, dim, correlation=0.9)
    guide = laplace_fit(regression, *data).guide
    assert kl(guide, regression_posterior(*data)) < 1e-3
    assert sum(leaf.numel() for leaf in guide.parameters()) == 2 * dim


@needs_posteriordb
@pytest.mark.parametrize("name", ["kidiq", "sblrc", "diamonds", "ark", "mesquite", "garch"])
def test_reference_posteriors_in_float32(name):
    model, args, reference = load_posterior(POSTERIORDB, name, torch.float32)
    assert max(draw_errors(laplace_fit(model, *args).sample(NUM_DRAWS), reference)) < 0.15


@pytest.mark.parametrize("basis", ["whitened", "raw"])
@pytest.mark.parametrize("loss", [Trace_ELBO, PathwiseELBO])
@pytest.mark.usefixtures("float64")  # The finite differences are below float32's precision.
def test_gradients_flow_through_the_information(basis, loss):
    guide = AutoLaplaceFamily(counts, at(0.3, -0.4), basis=basis, init_psi=0.4)
    guide()

    def elbo():
        pyro.set_rng_seed(1)
        return loss(num_particles=2).differentiable_loss(counts, guide)

    with torch.no_grad():  # Off the ridges where the basis makes entries exactly zero.
        guide.leaves()["loc"] += torch.tensor([0.004, -0.003, 0.005])
    leaves = list(guide.leaves().values())
    if loss is PathwiseELBO:
        loss = lambda num_particles: PathwiseELBO(8, resample=False)  # noqa: E731
    gradients = torch.autograd.grad(elbo(), leaves)
    for leaf, gradient in zip(leaves, gradients):
        step, values = 1e-6 * torch.randn_like(leaf), []
        for change in (step, -2 * step, step):
            leaf.data += change
            values.append(elbo().item())
        assert (values[0] - values[1]) / 2 == pytest.approx((gradient @ step).item(), rel=1e-4)


@pytest.mark.parametrize(
    ("density", "start"),
    [
        (lambda x: -((x[0] + x[1]) ** 2) - (x[0] - x[1]) ** 4, (0.0, 0.0)),
        (lambda x: x[0] ** 2 - x[0] ** 4 - x[1] ** 2, (0.0, 0.0)),
    ],
    ids=["singular", "saddle"],
)
@poor_fit
def test_is_valid_where_the_laplace_approximation_is_not(density, start):
    model = from_density(density, 2)
    guide = AutoLaplaceFamily(model, at(*start))
    assert guide()["x"].isfinite().all()
    assert torch.linalg.eigvalsh(guide.curvature()[0]).min() < 1e-9
    assert np.isfinite(train(model, guide, pyro.optim.Adam({"lr": 0.02}), Trace_ELBO(), 20)).all()
    assert fit(model, guide=guide).guide.gaussian().sd.max() < 2


@pytest.mark.parametrize("mask", [torch.tensor([True, False]), False])
def test_is_valid_with_a_fully_masked_coordinate(mask):
    def model():
        pyro.sample("other", dist.Normal(0.0, 1.0))
        with pyro.plate("pair", 2), poutine.mask(mask=mask):
            pyro.sample("x", dist.Normal(1.0, 2.0))

    guide = AutoLaplaceFamily(model)
    train(model, guide, pyro.optim.Adam({}), Trace_ELBO(), 5)
    assert guide.quantiles([0.1, 0.9])["x"].isfinite().all()


@pytest.mark.parametrize("stock", [False, True])
def test_psi_learns_the_curvature_that_a_flat_mode_lacks(stock):
    model = from_density(lambda x: -(x**4).sum(-1), 1)
    guide = AutoLaplaceFamily(model, at(0.0))
    if stock:
        loss = Trace_ELBO(num_particles=64, vectorize_particles=True)
        train(model, guide, pyro.optim.ClippedAdam({"lr": 0.05, "lrd": 0.99}), loss, 300)
    else:
        fit(model, guide=guide)
    # The best Gaussian has 12 sd^4 = 1.
    assert guide.gaussian().sd.item() == pytest.approx(12**-0.25, rel=0.04)
    site = guide.curvature_by_site()["x"]
    assert site.information < 0.2 * site.correction


def test_the_parts_add_up_and_the_information_is_the_hessian():
    x, y = regression_data()
    guide = laplace_fit(regression, x, y, basis="raw").guide
    information, correction = guide.curvature()
    assert_close(information, regression_posterior(x, y).precision_matrix)
    assert_close(information + correction, guide.get_posterior().precision_matrix.detach())
    # In raw coordinates, dominance narrows a correlated posterior.
    assert kl(guide, regression_posterior(x, y)) > 0.1


@poor_fit
def test_psi_can_be_shared_by_site():
    guide = laplace_fit(counts, psi="site").guide
    assert guide.psi.shape == (2,)
    assert len(guide.curvature_by_site()["x"].psi.unique()) == 1


def test_any_callable_is_a_correction():
    model = from_density(lambda x: -(x**4).sum(), 2)
    guide = laplace_fit(model, correction=lambda information, psi: psi.diag()).guide
    assert_close(guide.gaussian().sd, torch.full((2,), 12**-0.25).double(), rtol=0.03, atol=0)
    with pytest.raises(ModelError, match="not positive definite"):
        laplace_fit(model, correction=lambda information, psi: -2 * information - psi.diag())


@pytest.mark.parametrize(
    ("optim", "loss"),
    [
        (NaturalGradient, PathwiseELBO),
        (NaturalAdam, PathwiseELBO),
        (NaturalNewton, PathwiseELBO),
        (NaturalGradient, Trace_ELBO),
        (lambda: pyro.optim.ClippedAdam({"lr": 0.1, "lrd": 0.98}), PathwiseELBO),
    ],
)
def test_every_pairing_converges(optim, loss):
    data, guide = regression_data(), AutoLaplaceFamily(regression)
    train(regression, guide, optim(), loss(), 20 if optim is NaturalNewton else 200, *data)
    assert kl(guide, regression_posterior(*data)) < 0.1


def test_the_information_takes_the_guides_own_minibatch():
    x, y = regression_data()
    trace = poutine.trace(AutoLaplaceFamily(regression, init_psi=0.01)).get_trace(x, y, 10)
    rows, posterior = (
        x[trace.nodes["rows"]["value"]].double(),
        trace.nodes["_AutoLaplaceFamily_latent"]["fn"],
    )
    expected = 4 * rows.T @ rows / NOISE**2 + torch.eye(3) / PRIOR_SD**2
    assert_close(posterior.precision_matrix.detach(), expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize("loss", [Trace_ELBO, PathwiseELBO])
@pytest.mark.parametrize("fed", [False, True])
def test_the_final_guide_does_not_rest_on_one_minibatch(fed, loss):
    x, y = regression_data()

    def model(rows):
        with poutine.scale(scale=1.0):
            beta = pyro.sample("beta", dist.Normal(0.0, PRIOR_SD).expand([3]).to_event(1))
        with poutine.scale(scale=8.0), pyro.plate("rows", 5):
            pyro.sample("y", dist.Normal(x[rows] @ beta, NOISE), obs=y[rows])

    model = model if fed else regression
    guide = AutoLaplaceFamily(model, init_psi=0.05)
    svi = SVI(model, guide, pyro.optim.Adam({"lr": 1e-3}), loss())
    for _ in range(150):
        svi.step(*((torch.randperm(40)[:5],) if fed else (x, y, 5)))
    exact = regression_posterior(x, y)
    assert_close(guide.gaussian().sd, exact.stddev, rtol=0.1 if fed else 1e-6, atol=0)


RELOAD = """
import pickle, sys, pyro, torch
from pyro_laplace_vi import AutoLaplaceFamily
from tests.models import regression
pyro.get_param_store().load(sys.argv[1] + "/store")
for guide in AutoLaplaceFamily(regression), pickle.load(open(sys.argv[1] + "/guide", "rb")):
    predictive = pyro.infer.Predictive(guide, num_samples=4000, parallel=True)
    print(*predictive(torch.zeros(2, 3), None)["beta"].std(0).flatten().tolist())
"""


def test_reloads_in_a_process_that_has_no_data(tmp_path):
    data = regression_data()
    guide = laplace_fit(regression, *data).guide
    pyro.get_param_store().save(tmp_path / "store")
    (tmp_path / "guide").write_bytes(payload := pickle.dumps(guide))
    for y in (data[1], data[1].double()):  # The model runs on a float64 copy of its data.
        assert y.numpy().tobytes()[:32] not in payload
    output = subprocess.check_output([sys.executable, "-c", RELOAD, tmp_path], text=True)
    sds = np.loadtxt(output.splitlines())
    assert sds == pytest.approx(np.tile(regression_posterior(*data).stddev, (2, 1)), rel=0.06)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**2

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient):
        return 2 * ctx.saved_tensors[0] * gradient


def test_a_far_start_is_not_taken_for_missing_derivatives():
    score, flag = torch.linspace(70, 130, 400), (torch.arange(400) % 5 > 0).float()
    x = torch.stack([torch.ones(400), flag, score, flag * score], -1)

    def model():
        beta = pyro.sample("beta", dist.Normal(0.0, 1e7).expand([4]).to_event(1))
        sigma = pyro.sample("sigma", dist.HalfCauchy(2.5))
        pyro.sample("y", dist.Normal(x @ beta, sigma).to_event(1), obs=score + score.sin())

    for _ in range(30):
        pyro.clear_param_store()
        assert AutoLaplaceFamily(model)()["beta"].isfinite().all()


@pytest.mark.parametrize("square", [Simulator(np.square), Square.apply, lambda x: x.detach() ** 2])
def test_without_second_derivatives_it_names_the_guide_to_use(square):
    with pytest.raises(ModelError, match="Use AutoFullCovariance"):
        laplace_fit(lambda: pyro.factor("f", -square(flat("x") - 1)))


@pytest.mark.parametrize("seed", range(6))
def test_a_long_natural_step_never_ruins_the_guide(seed):
    age = torch.linspace(100, 1600, 7)
    sizes = torch.tensor([[150.0], [210], [140], [220], [180]]) * ((age - 730) / 350).sigmoid()

    def growth():
        mu = pyro.sample("mu", dist.Normal(200.0, 100.0))
        tau = pyro.sample("tau", dist.HalfNormal(50.0))
        middle = pyro.sample("middle", dist.Normal(700.0, 300.0))
        span = pyro.sample("span", dist.LogNormal(6.0, 1.0))
        noise = pyro.sample("noise", dist.HalfNormal(30.0))
        top = pyro.sample("top", dist.Normal(mu, tau).expand([5, 1]).to_event(2))
        mean = top * ((age - middle) / span).sigmoid()
        pyro.sample("y", dist.Normal(mean, noise).to_event(2), obs=sizes + 8 * age.sin())

    pyro.set_rng_seed(seed)
    losses = train(growth, AutoLaplaceFamily(growth), NaturalGradient(), PathwiseELBO(), 15)
    assert max(losses[1:]) < losses[0] + 30
