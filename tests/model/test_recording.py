"""A recording against the model itself."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pyro import poutine
from pyro.infer import SVI
from torch.testing import assert_close

from pyro_laplace_vi import AutoFullCovariance, NaturalGradient, PathwiseELBO
from pyro_laplace_vi.gaussian.derivatives import slope
from pyro_laplace_vi.gaussian.families import LOG_2PI
from pyro_laplace_vi.infer.estimators.quadrature import QuadratureEstimator
from pyro_laplace_vi.model.hessians import hessian_products
from pyro_laplace_vi.model.recorded import recorded
from pyro_laplace_vi.recording.convexity import is_concave
from pyro_laplace_vi.recording.recorder import record
from tests import exact
from tests.guides import contract, test_laplace, test_nested
from tests.model import test_density
from tests.models import (
    FAMILIES,
    beta_binomial,
    fit,
    flat,
    kl,
    make_target,
    random_gaussian,
    regression,
    regression_data,
    regression_posterior,
)

ROWS = 300
_noise = torch.randn(5, ROWS, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
X, Y = _noise[:3].T.contiguous(), _noise[3]
GROUP, KIND = torch.arange(ROWS) % 20, torch.arange(ROWS) // 100
COUNTS = (2 * _noise[4]).abs().round()
PRIOR = dist.Exponential(torch.ones(2, dtype=torch.float64), validate_args=True)


def normal(name, *shape):
    return pyro.sample(name, dist.Normal(0.0, 1.0).expand(shape).to_event(len(shape)))


def observe(likelihood, y):
    with pyro.plate("rows", ROWS):
        pyro.sample("y", likelihood, obs=y)


def weighted_groups():
    mean = (
        2
        - X @ normal("b", 3) / 3
        + normal("slope", 20)[GROUP] * X[:, 0]
        - normal("kind", 3)[KIND - 3]
    )
    observe(dist.Normal(mean, 1 + COUNTS), Y)


def table():
    mean = normal("row", 30, 1) + normal("level") * Y.view(30, 10)
    pyro.sample("y", dist.Normal(mean, normal("s").exp()).to_event(2), obs=COUNTS.view(30, 10))


def poisson():
    observe(dist.Poisson((normal("a") + X @ normal("b", 3)).exp()), COUNTS)


def logistic():
    observe(dist.Bernoulli(logits=X.float() @ normal("b", 3)), (Y > 0).float())


def categorical():
    """1,200 rows, of which at most 60 differ in their predictors."""
    group, kind, dose = (part.repeat(4) for part in (GROUP, KIND, GROUP % 2 + 0.5))
    design = torch.stack([dose, kind.double()], 1)
    logits = design @ normal("b", 2) + normal("slope", 20)[group] * dose + normal("kind", 3)[kind]
    pyro.sample("y", dist.Bernoulli(logits=logits).to_event(1), obs=(Y > 0).double().repeat(4))


def filled_in_place():
    rate, path = normal("rate"), torch.zeros(6, 2)
    first = path[0]
    path[0, 1] = 1.0
    for t in range(1, 6):
        path[t] = (path[t - 1] / 2).sin() + rate
        path[t, 0] -= rate**2
    path[0] += rate
    path[2:4].mul_(2)
    total = path.sum()
    total += first[1] ** 2
    pyro.factor("f", -(total**2))


def masked():
    level = normal("level")
    with poutine.mask(mask=COUNTS > 0):
        observe(dist.StudentT(4.0, level, 1.0), Y.where(COUNTS > 0, torch.nan))


def missing():
    with pyro.plate("rows", 8):
        pyro.sample("y", dist.Normal(normal("a"), 1.0), obs=Y[:8], obs_mask=COUNTS[:8] > 0)


def enumerated():
    centres = normal("centres", 3)
    with pyro.plate("rows", ROWS):
        z = pyro.sample("z", dist.Categorical(torch.ones(3)), infer={"enumerate": "parallel"})
        pyro.sample("y", dist.Normal(centres[z], 1.0), obs=Y)


def minibatch():
    b = normal("b", 3)
    with pyro.plate("rows", ROWS, subsample_size=100) as rows:
        pyro.sample("y", dist.Normal(X[rows] @ b, 1.0), obs=Y[rows])


def with_params():
    scale = pyro.param("scale", torch.tensor(2.0), constraint=dist.constraints.positive)
    observe(dist.Normal(X @ (normal("b", 3) + pyro.param("shift", torch.ones(3))), scale), Y)


def partly_impossible():
    observe(dist.Poisson(normal("rate") + 1), COUNTS)


def partly_singular():
    matrix = torch.eye(2) + (normal("r") / 2) * (1 - torch.eye(2))
    pyro.sample("y", dist.MultivariateNormal(torch.zeros(2), matrix), obs=Y[:2])


def validated_outside():
    pyro.sample("y", PRIOR.to_event(1), obs=pyro.sample("x", PRIOR.to_event(1)) + 1)


def fed_by_a_loop():
    state, rate = torch.ones(()), normal("rate").sigmoid()
    for y in Y[:30]:
        state = rate * state + (y - rate) ** 2
    pyro.factor("f", -state)


def filtered():
    """Pyro's Cholesky factorisation branches on whether it has failed."""
    eye, zeros = torch.eye(2), torch.zeros(2)
    noise = dist.MultivariateNormal(zeros, scale_tril=normal("s").exp() * eye)
    parts = noise, normal("r").tanh() * eye, noise, eye, dist.Normal(zeros, 1.0).to_event(1)
    pyro.sample("y", dist.GaussianHMM(*parts, duration=5), obs=X[:5, :2])


MODELS = [
    categorical,
    *(weighted_groups, table, poisson, logistic, filled_in_place, masked, missing, enumerated),
    *(minibatch, with_params, partly_impossible, partly_singular, validated_outside, fed_by_a_loop),
    *(beta_binomial, test_laplace.counts, test_nested.centred),
    lambda: contract.mixed(torch.zeros(6)),
    *(*test_density.MODELS, test_density.branches, filtered),
]


@pytest.mark.parametrize("model", MODELS)
@given(seed=st.integers(0, 10**6), count=st.sampled_from([1, 2, 3, 20]), spread=st.floats(0.1, 3))
@settings(max_examples=4)
@pytest.mark.usefixtures("float64")
def test_a_replay_gives_the_models_values_and_gradients(model, seed, count, spread):
    pyro.clear_param_store()
    pyro.set_rng_seed(seed)
    plain = make_target(model).with_seed(seed)
    replayed = recorded(plain)
    assert replayed.plain is not replayed
    x, weights = spread * torch.randn(count, plain.layout.dim), torch.rand(count) + 1
    params = {name: value + torch.randn_like(value) for name, value in plain.param_values().items()}
    with plain.at_params(params):
        assert_close(replayed.log_joint(x), plain.log_joint(x))
        assert_close(replayed.evaluate(x, weights), plain.evaluate(x, weights))
        for _ in range(12):  # The last calls replay the gradient too.
            found = replayed.evaluate(x)
        assert_close(found, plain.evaluate(x))
        has_density = found.values.isfinite()
        assert_close(replayed.gradients(x)[has_density], found.gradients[has_density])


@pytest.mark.parametrize("model", [weighted_groups, table, poisson, test_nested.centred])
@pytest.mark.usefixtures("float64")
def test_a_replay_gives_the_models_second_derivatives(model):
    plain = make_target(model)
    replayed, x = recorded(plain), torch.randn(3, plain.layout.dim)
    index = torch.tensor([[0, 2]])
    for _ in range(12):
        found = replayed.block_derivatives(x, index)
    assert_close(tuple(found), plain.block_derivatives(x, index))
    assert_close(*(hessian_products(joint, x[0], x) for joint in (replayed, plain)))


@pytest.mark.parametrize("model", [weighted_groups, table])
@pytest.mark.usefixtures("float64")
def test_gaussian_rows_are_summed_once(model):
    graph = recorded(make_target(model)).function.graph
    assert max(node.size for node in graph.nodes()) < ROWS / 4


class Doubled(torch.autograd.Function):
    """Its gradient is not that of its forward pass."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x.square()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, gradient):
        return 4 * ctx.saved_tensors[0] * gradient


@pytest.mark.parametrize(
    "density",
    [
        lambda x: -Doubled.apply(x),
        lambda x: -((x - x.item() / 2) ** 2),
        lambda x: -(x**2) * (1 + (x.tolist() > 50)),
        lambda x: -(x**2) * (1 + int(x.detach().numpy() > 50)),
        lambda x: -((x - pyro.param("p", torch.ones(())).item()) ** 2),
        lambda x: -((x - float(pyro.param("p", torch.ones(())).detach().numpy())) ** 2),
    ],
)
@pytest.mark.usefixtures("float64")
def test_what_a_graph_cannot_hold_keeps_to_the_model_itself(density):
    plain = make_target(lambda: pyro.factor("f", density(flat("x"))))
    assert recorded(plain) is plain


class Counted:
    def __init__(self, model):
        self.model, self.calls = model, 0

    def __call__(self, *args):
        self.calls += 1
        self.model(*args)


def test_a_fit_runs_the_model_only_a_few_times():
    model = Counted(poisson)
    fit(model)
    assert model.calls < 8


def edit_in_place(state):
    state["y"].neg_()


def edit_through_numpy(state):
    state["y"].numpy()[:] *= -1


def rebind(state):
    state["y"] = -state["y"]


def flip_a_number(state):
    state["sign"] = -1.0


@pytest.mark.parametrize("change", [edit_in_place, edit_through_numpy, rebind, flip_a_number])
def test_a_loop_follows_a_model_that_changes(change):
    x, y = regression_data()
    state, after = {"y": y.clone(), "sign": 1.0}, regression_posterior(x, -y)
    model = Counted(lambda: regression(x, state["sign"] * state["y"]))
    guide = AutoFullCovariance(model)
    svi = SVI(model, guide, NaturalGradient(), PathwiseELBO())
    settled = [svi.step() for _ in range(30)][-1]
    assert guide.data.latest.plain is not guide.data.latest
    change(state)
    assert svi.step() > settled + 100
    for _ in range(40):
        svi.step()
    assert kl(guide, after) < 1e-3


def test_new_minibatches_are_inputs_of_one_recording():
    x, y = regression_data()
    guide, loss, functions = AutoFullCovariance(regression), PathwiseELBO(resample=False), set()
    for rows in torch.arange(40).view(8, 5):
        found = loss.loss(regression, guide, x[rows], y[rows])
        pyro.set_rng_seed(0)
        expected = PathwiseELBO(resample=False).estimate(
            guide.gaussian(), make_target(regression, x[rows], y[rows])
        )
        assert found == pytest.approx(-expected.elbo)
        SVI(regression, guide, NaturalGradient(), loss).step(x[rows].flip(0), y[rows].flip(0))
        functions.add(getattr(guide.data.latest, "function", None))
    assert len(functions - {None}) == 1


def shrunk_groups():
    mean = normal("level") + X @ normal("b", 3) + normal("u", 20)[GROUP]
    observe(dist.Binomial(9, logits=mean), COUNTS)


@pytest.mark.parametrize("model", [poisson, logistic, weighted_groups, shrunk_groups])
@pytest.mark.usefixtures("float64")
def test_a_concave_models_information_is_one_product(model):
    plain = make_target(model)
    x, weights = torch.randn(plain.layout.dim).requires_grad_(), torch.randn(plain.layout.dim)
    value, gradient, information = recorded(plain).linear_predictors.information(x, graph=True)
    assert_close((value[None], gradient[None]), plain.evaluate(x[None])[:2])
    exact = -hessian_products(plain, x, torch.eye(len(x)))
    assert_close(information, exact)
    assert_close(*(slope(weights @ m @ weights, x, graph=False) for m in (information, exact)))


@pytest.mark.parametrize(
    "density",
    [
        lambda x: x[0].exp() - x.square().sum(),
        lambda x: -((x[0] * x[1]) ** 2),
        lambda x: -((x.square() - 1) ** 2).sum(),
        lambda x: x.new_tensor([-1.0, 0.1]) @ x.square(),
        lambda x: -(x - x.detach() / 2).square().sum(),
        lambda x: -x.square().sum() + (x[0] > 0),
        lambda x: -1 / x.square().sum(),
    ],
)
@pytest.mark.usefixtures("float64")
def test_nothing_else_is_taken_for_concave(density):
    def is_proven(function):
        return is_concave(record(lambda x: [function(x)], torch.ones(2)))

    assert is_proven(lambda x: -x.square().sum() - x[0].exp())
    assert not is_proven(density)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.usefixtures("float64")
def test_quadrature_over_predictors_gives_the_exact_elbo(family):
    root = torch.linalg.cholesky(exact.PRECISION).T

    def model():
        x = flat("x", exact.DIM)
        pyro.sample("y", dist.Normal(root @ x, 1.0).to_event(1), obs=root @ exact.CENTRE)
        pyro.sample("n", dist.Poisson((exact.RATES @ x).exp()).to_event(1), obs=torch.zeros(2))

    q = random_gaussian(family, exact.DIM)
    estimate = QuadratureEstimator(9).estimate(q, recorded(make_target(model)))
    elbo, gradient, _ = exact.local_derivatives(q, 1.0)
    assert estimate.elbo == pytest.approx(elbo - exact.DIM * LOG_2PI / 2)
    assert_close(estimate.gradient, gradient)


def test_rows_that_repeat_are_computed_once():
    graph = recorded(make_target(categorical)).function.graph
    assert max(node.size for node in graph.nodes()) == 60
