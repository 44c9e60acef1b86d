"""The batched log joint against Pyro's own, and against sums written by hand."""

import itertools
from dataclasses import replace

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.distributions import constraints
from pyro.distributions.transforms import OrderedTransform
from pyro.infer.mcmc.util import initialize_model
from pyro.infer.reparam import LocScaleReparam
from pyro.nn import PyroModule, PyroSample
from torch.testing import assert_close

from pyro_laplace_vi.model.hessians import hessian_products
from pyro_laplace_vi.model.supports import bijection
from tests.models import flat, make_target, regression, regression_data

pytestmark = pytest.mark.usefixtures("float64")

DATA = torch.tensor([0.3, -1.2, 0.8, 2.0], dtype=torch.float64)


def supports():
    scale = pyro.sample("positive", dist.Gamma(2.0, 1.0))
    share = pyro.sample("interval", dist.Uniform(-1.0, 3.0))
    weights = pyro.sample("simplex", dist.Dirichlet(torch.ones(4)))
    normals = dist.Normal(torch.zeros(4), 1.0).to_event(1)
    cuts = pyro.sample("ordered", dist.TransformedDistribution(normals, OrderedTransform()))
    factor = pyro.sample("cholesky", dist.LKJCholesky(4, 2.0))
    normal = dist.MultivariateNormal(share * weights + cuts, scale_tril=scale * factor)
    pyro.sample("y", normal, obs=DATA)


def nested_plates():
    with pyro.plate("a", 2, dim=-2):
        outer = pyro.sample("outer", dist.LogNormal(0.0, 1.0))
        with pyro.plate("b", 4, dim=-1):
            inner = pyro.sample("inner", dist.Normal(0.0, outer))
            pyro.sample("y", dist.Normal(inner, 1.0), obs=DATA.expand(2, 4))


def sequential_plate():
    for i in pyro.plate("rows", 2):
        pyro.sample(
            f"y{i}", dist.Normal(pyro.sample(f"x{i}", dist.Normal(0.0, 1.0)), 1), obs=DATA[i]
        )


def weighted():
    x = pyro.sample("x", dist.Normal(0.0, 1.0))
    pyro.factor("penalty", -pyro.deterministic("square", x**2))
    with pyro.plate("rows", 4):
        with poutine.scale(scale=2.5):
            pyro.sample("scaled", dist.Normal(x, 2.0), obs=DATA)
        with poutine.scale(scale=DATA.abs()), poutine.mask(mask=DATA > 0):
            pyro.sample("masked", dist.Normal(x, 1.0), obs=DATA)


def no_broadcasting():
    beta = pyro.sample("beta", dist.Normal(0.0, 1.0).expand([4]).to_event(1))
    pyro.sample("y", dist.Normal(torch.dot(beta, DATA) + beta[0] + beta.sum(), 1.0), obs=DATA[0])


def fills_a_buffer():
    x, means = pyro.sample("x", dist.Normal(0.0, 1.0)), torch.zeros(4)
    for t in range(4):
        means[t] = t * x
    pyro.sample("y", dist.Normal(means, 1.0).to_event(1), obs=DATA)


def branches():
    x = pyro.sample("x", dist.Normal(0.0, 1.0))
    pyro.sample("y", dist.Normal(x if x > 0 else x**2, 1.0), obs=DATA[0])


class Module(PyroModule):
    def __init__(self):
        super().__init__()
        self.layer = PyroModule[torch.nn.Linear](4, 1).double()
        self.layer.weight = PyroSample(dist.Normal(0.0, 1.0).expand([1, 4]).to_event(2))

    def forward(self):
        pyro.sample("y", dist.Normal(self.layer(DATA)[0], 1.0), obs=DATA[0])


def reparameterised():
    with poutine.reparam(config={"inner": LocScaleReparam(0.0)}):
        nested_plates()


MODELS = [supports, nested_plates, sequential_plate, weighted, no_broadcasting, fills_a_buffer]


@pytest.mark.parametrize("model", [*MODELS, branches, Module, reparameterised])
def test_values_and_gradients_match_pyro(model):
    model = model() if model is Module else model
    target = make_target(model)
    x = 0.7 * torch.randn(5, target.layout.dim)
    start = {name: value[0] for name, value in target.layout.split(x).items()}
    potential = initialize_model(model, initial_params=start)[1]
    points = x.clone().requires_grad_()
    expected = torch.stack([-potential(target.layout.split(point)) for point in points])
    actual = target.evaluate(x)
    assert_close(actual.values, expected.detach())
    assert_close(actual.gradients, torch.autograd.grad(expected.sum(), points)[0])
    assert target.plan.batcher.vectorised == (model is not branches)


def test_a_support_follows_the_latent_that_bounds_it():
    def model():
        pyro.sample("b", dist.Uniform(0.0, pyro.sample("a", dist.Exponential(1.0))))

    x = torch.randn(5, 2)
    logistic = torch.nn.functional.logsigmoid(x[:, 1]) + torch.nn.functional.logsigmoid(-x[:, 1])
    assert_close(make_target(model).log_joint(x), x[:, 0] - x[:, 0].exp() + logistic)


@pytest.mark.parametrize("support", [constraints.lower_cholesky, constraints.positive_definite])
def test_matrix_bijections_have_the_jacobian_that_autograd_finds(support):
    transform, x = bijection(support), torch.randn(6)
    rows, cols = torch.tril_indices(3, 3)
    jacobian = torch.autograd.functional.jacobian(lambda u: transform(u)[rows, cols], x)
    assert support.check(transform(x))
    assert_close(transform.inv(transform(x)), x)
    assert_close(transform.log_abs_det_jacobian(x, transform(x)), jacobian.slogdet().logabsdet)


def test_a_markov_chain_and_a_plate_are_summed_out():
    moves = torch.tensor([[0.8, 0.2], [0.3, 0.7]])

    @pyro.infer.config_enumerate
    def model():
        x, state = pyro.sample("x", dist.Normal(0.0, 1.0)), 0
        for t in pyro.markov(range(4)):
            state = pyro.sample(f"s{t}", dist.Categorical(moves[state]))
            pyro.sample(f"y{t}", dist.Normal(x * state, 1.0), obs=DATA[t])
        with pyro.plate("rows", 4), poutine.scale(scale=1.0):
            pyro.sample("w", dist.Normal(x * pyro.sample("z", dist.Bernoulli(0.4)), 1.0), obs=DATA)

    def by_hand(x):
        density = lambda mean: dist.Normal(mean, 1.0).log_prob(DATA).exp()  # noqa: E731
        chain = sum(
            moves[(0, *path[:-1]), path].prod() * density(x * torch.tensor(path)).prod()
            for path in itertools.product((0, 1), repeat=4)
        )
        mixture = (0.6 * density(0 * x) + 0.4 * density(x)).prod()
        return dist.Normal(0.0, 1.0).log_prob(x) + chain.log() + mixture.log()

    target, x = make_target(model), torch.randn(3, 1)
    assert target.plan.batcher.vectorised
    assert_close(target.log_joint(x), torch.stack([by_hand(point[0]) for point in x]))


def test_a_subsampled_mixture_is_scaled_after_it_is_summed():
    def model(rows):
        x = pyro.sample("x", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", 4, subsample=rows):
            z = pyro.sample("z", dist.Bernoulli(0.4), infer={"enumerate": "parallel"})
            pyro.sample("y", dist.Normal(x * z, 1.0), obs=DATA[rows])

    x = torch.randn(3, 1)
    whole, *halves = (
        make_target(model, torch.tensor(rows)).log_joint(x)
        for rows in ([0, 1, 2, 3], [0, 1], [2, 3])
    )
    assert_close(sum(halves) / 2, whole)


def test_chunks_give_the_same_answer():
    target, x = make_target(regression, *regression_data()), torch.randn(10, 3)
    whole = target.evaluate(x)
    assert_close(replace(target, plan=replace(target.plan, chunk=3)).evaluate(x), whole)


def test_a_point_at_which_the_model_raises_spoils_no_other():
    def model():
        x = pyro.sample("x", dist.Normal(3.0, 0.1))
        pyro.factor("f", torch.linalg.cholesky(x.reshape(1, 1)).sum())

    values = make_target(model).evaluate(torch.tensor([[1.0], [-1.0], [2.0]])).values
    assert values.isfinite().tolist() == [True, False, True]


def test_obs_mask_adds_only_the_missing_entries():
    y = DATA.where(DATA > 0, torch.nan)

    def model():
        x = pyro.sample("x", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", 4):
            pyro.sample("y", dist.Normal(x, 1.0), obs=y, obs_mask=DATA > 0)

    target, point = make_target(model), torch.tensor([[0.5, DATA[1]]])
    assert target.layout.dim == 2
    values, gradients, _ = target.evaluate(point)
    prior = dist.Normal(0.0, 1.0).log_prob(point[0, 0])
    assert_close(values[0], prior + dist.Normal(0.5, 1.0).log_prob(DATA).sum())
    assert_close(gradients[0, 0], (DATA - 0.5).sum() - 0.5)


def test_an_observation_outside_a_moving_support_has_no_density():
    def model():
        pyro.sample(
            "y", dist.Pareto(pyro.sample("low", dist.LogNormal(0.0, 0.1)), 2.0), obs=DATA[3]
        )

    values = make_target(model).log_joint(torch.tensor([[1.0], [3.0]]).log())
    assert values.isfinite().tolist() == [True, False]


def test_multinomial_counts_are_vectorised():
    counts = torch.tensor([3.0, 0.0, 2.0])

    def model():
        logits = pyro.sample("logits", dist.Normal(torch.zeros(3), 1.0).to_event(1))
        pyro.sample("y", dist.Multinomial(5, logits=logits), obs=counts)

    target, x = make_target(model), torch.randn(4, 3)
    prior = dist.Normal(0.0, 1.0).log_prob(x).sum(-1)
    assert target.plan.batcher.vectorised
    assert_close(target.log_joint(x), prior + dist.Multinomial(5, logits=x).log_prob(counts))


def test_binomial_logits_have_their_value_and_their_curvature_at_zero():
    def model():
        pyro.sample("y", dist.Binomial(8, logits=flat("x")), obs=torch.tensor(3))

    target, x = make_target(model), torch.tensor([-60.0, 0.0, 0.7, 30.0, 60.0])
    assert_close(target.log_joint(x[:, None]), dist.Binomial(8, logits=x).log_prob(torch.tensor(3)))
    assert hessian_products(target, torch.zeros(1), torch.eye(1)).item() == pytest.approx(-8 / 4)
