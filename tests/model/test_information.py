import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pyro.infer import SVI, Trace_ELBO
from torch.testing import assert_close

from pyro_laplace_vi import (
    AutoFullCovariance,
    AutoLaplaceFamily,
    NaturalGradient,
    PathwiseELBO,
    budget,
)
from pyro_laplace_vi.model.information import Information
from pyro_laplace_vi.model.joint import Joint
from pyro_laplace_vi.model.program import Program
from pyro_laplace_vi.model.sparsity import Colouring
from tests.models import fit, from_density, train

DIM = 200


def grouped(x):
    return -(x[2:] * x[0].exp() + x[1]).cosh().sum() - x.square().sum()


def chained(x):
    return -(x[1:].diff() * x[0].exp()).cosh().sum() - x.square().sum()


def crossed(x):
    return -(x[:10, None] * x[10:]).cosh().sum() - x.square().sum()


def dense(x):
    return -(x.cumsum(0) / 10).cosh().sum()


def target_of(density):
    model = from_density(density, DIM)
    guide = AutoFullCovariance(model)
    guide.set_up()
    return Joint.of(Program(model), guide.layout, torch.zeros(DIM))


def assert_matches_autograd(measure, density, x):
    x, basis = x.clone().requires_grad_(), torch.eye(DIM) + 0.1 * torch.randn(DIM, DIM).tril()
    found = measure(target_of(density), x, basis)
    hessian = torch.autograd.functional.hessian(density, x, create_graph=True, vectorize=True)
    exact = -basis.T @ hessian @ basis
    assert_close(found, exact)
    weights = torch.randn(DIM, DIM)
    assert_close(*(torch.autograd.grad((m * weights).sum(), x)[0] for m in (found, exact)))


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(0, 999), st.integers(1, 30), st.floats(0, 0.5), st.integers(0, 3))
@pytest.mark.usefixtures("float64")
def test_a_colouring_recovers_any_symmetric_matrix(seed, size, share, hubs):
    torch.manual_seed(seed)
    pattern = torch.rand(size, size) < share
    pattern[torch.randperm(size)[:hubs]] = True
    pattern = pattern | pattern.T | torch.eye(size).bool()
    matrix = torch.randn(size, size)
    matrix = (matrix + matrix.T) * pattern
    colouring = Colouring.of(pattern)
    assert_close(colouring.matrix(colouring.probes.double() @ matrix), matrix)


@pytest.mark.parametrize(("density", "products"), [(grouped, 3), (chained, 4), (crossed, 11)])
@pytest.mark.usefixtures("float64")
def test_a_sparse_information_is_exact_from_few_products(density, products):
    measure = Information()
    # Many entries vanish at the origin, though their slopes do not.
    for x in torch.zeros(DIM), 0.3 * torch.randn(DIM):
        assert_matches_autograd(measure, density, x)
    assert len(measure.colouring.probes) == products


@pytest.mark.parametrize("room", [10**4, 10**7], ids=["in chunks", "at once"])
@pytest.mark.usefixtures("float64")
def test_a_dense_information_is_exact(room, monkeypatch):
    monkeypatch.setattr(budget, "CHUNK", room)
    assert_matches_autograd(Information(), dense, 0.3 * torch.randn(DIM))


@pytest.mark.usefixtures("float64")
def test_a_coupling_that_appears_later_is_seen():
    def density(x):
        return grouped(x) - (x[5] + x[9] - 1).relu() ** 3

    measure = Information()
    for x in torch.zeros(DIM), torch.ones(DIM):
        assert_matches_autograd(measure, density, x)


def logistic(x, y):
    beta = pyro.sample("beta", dist.Normal(0.0, 1.0).expand([x.shape[1]]).to_event(1))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Bernoulli(logits=x @ beta), obs=y)


@pytest.fixture
def costly(monkeypatch):
    monkeypatch.setattr(budget, "STEP_WORK", 0)
    x = torch.randn(2000, 40)
    return x, torch.bernoulli((x @ torch.randn(40) / 4).sigmoid())


@pytest.mark.usefixtures("float64")
def test_a_sketch_has_the_right_gradient_on_average_and_does_not_fall_behind(costly):
    guide = AutoFullCovariance(logistic)
    guide.set_up(*costly)
    x, eye = (0.2 * torch.randn(40)).requires_grad_(), torch.eye(40)
    target, measure = Joint.of(Program(logistic, costly), guide.layout, x), Information()
    exact = measure(target, x, eye)
    sketches = torch.stack([measure(target, x, eye, exact.detach()) for _ in range(100)])
    wanted, found, one = (
        torch.autograd.grad(m.trace(), x, retain_graph=True)[0]
        for m in (exact, sketches.mean(0), sketches[0])
    )
    assert (found - wanted).norm() < 0.06 * wanted.norm() < (one - wanted).norm()
    assert_close(Information()(target, x, eye, 1.01 * exact), 1.01 * exact)
    assert_close(Information()(target, x, eye, 1.5 * exact), exact)


@pytest.mark.parametrize("stock", [False, True])
def test_a_loop_on_sketches_ends_where_the_exact_fit_does(costly, stock):
    best = fit(logistic, *costly, guide=AutoLaplaceFamily(logistic)).guide.gaussian()
    pyro.clear_param_store()
    guide = AutoLaplaceFamily(logistic)
    if stock:
        svi = SVI(logistic, guide, NaturalGradient(), Trace_ELBO())
        for _ in range(300):
            svi.step(*costly)
    else:
        train(logistic, guide, NaturalGradient(), PathwiseELBO(), 40, *costly)
    q = guide.gaussian()
    assert ((q.loc - best.loc) / best.sd).abs().max() < (0.4 if stock else 0.1)
    assert_close(q.sd, best.sd, rtol=0.1 if stock else 0.03, atol=0)
