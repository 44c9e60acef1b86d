"""What Pyro's users expect of any autoguide: its errors, starts, shapes and moments."""

import io

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import (
    SVI,
    Trace_ELBO,
    TraceEnum_ELBO,
)
from pyro.infer.autoguide import (
    AutoDiscreteParallel,
    AutoGuideList,
    init_to_feasible,
    init_to_mean,
    init_to_median,
    init_to_sample,
    init_to_value,
)
from pyro.infer.reparam import ProjectedNormalReparam
from pyro.nn import PyroModule, PyroParam
from pyro.optim import Adam, ClippedAdam
from torch.testing import assert_close

from pyro_laplace_vi import AutoFullCovariance, AutoLaplaceFamily, AutoMeanField, AutoNestedLaplace

pytestmark = pytest.mark.parametrize(
    "guide_class", [AutoFullCovariance, AutoMeanField, AutoLaplaceFamily, AutoNestedLaplace]
)
every_start = pytest.mark.parametrize(
    "start", [init_to_feasible, init_to_mean, init_to_median, init_to_sample]
)
Y = torch.tensor([2.0, 3.5, 1.0, 4.0])


def one_mean(y):
    mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", 4):
        pyro.sample("y", dist.Normal(mean, 1.0), obs=y)


def schools(y=None):
    top = pyro.sample("top", dist.Normal(0.0, 2.0))
    with pyro.plate("schools", 4):
        pyro.sample("y", dist.Normal(pyro.sample("own", dist.Normal(top, 1.0)), 1.0), obs=y)


def skewed_prior():
    """Each site is symmetric in unconstrained space, so its median is known."""
    pyro.sample("rate", dist.LogNormal(1.0, 0.5))
    pyro.sample("shares", dist.Beta(3.0, 3.0).expand([2]).to_event(1))
    pyro.sample("level", dist.Normal(-1.0, 2.0))


def many_shapes():
    pyro.sample("number", dist.Normal(0.0, 1.0))
    with pyro.plate("groups", 3):
        pyro.sample("own", dist.Normal(0.0, 1.0))
    pyro.sample("joint", dist.MultivariateNormal(torch.zeros(3), torch.eye(3)))
    pyro.sample("simplex", dist.Dirichlet(torch.ones(4)))
    pyro.sample("masked", dist.Normal(torch.zeros(2), 1.0).mask(torch.arange(2) > 0).to_event(1))
    pyro.sample("correlation", dist.LKJCholesky(2, 1.0))


def direction():
    pull = pyro.sample("pull", dist.Normal(torch.zeros(3), 1.0).to_event(1))
    unit = pyro.sample("unit", dist.ProjectedNormal(pull))
    pyro.sample("y", dist.Normal(unit, 1.0).to_event(1), obs=torch.eye(3)[0])


def coin_mixture(y):
    share = pyro.sample("share", dist.Beta(2.0, 2.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(3 * pyro.sample("side", dist.Bernoulli(share)), 1.0), obs=y)


def train(model, guide, elbo, *args, steps):
    svi = SVI(model, guide, ClippedAdam({"lr": 0.3, "lrd": 0.02 ** (1 / steps)}), elbo)
    for _ in range(steps):
        svi.step(*args)


def many_particles():
    return Trace_ELBO(200, vectorize_particles=True)


@every_start
def test_an_unmarked_discrete_site_points_to_enumeration(guide_class, start):
    with pytest.raises(ValueError, match=r"'side'.*enumeration\.html"):
        guide_class(coin_mixture, start)(Y)


@every_start
def test_a_spherical_site_points_to_its_reparameteriser(guide_class, start):
    with pytest.raises(ValueError, match=r"'unit'.*ProjectedNormalReparam"):
        guide_class(direction, start)()
    model = poutine.reparam(direction, {"unit": ProjectedNormalReparam()})
    assert poutine.trace(guide_class(model, start)).get_trace().log_prob_sum().isfinite()


def test_a_model_without_latents_raises_what_pyro_raises(guide_class):
    with pytest.raises(RuntimeError, match="no continuous latent"):
        guide_class(lambda: None)()


@every_start
@pytest.mark.parametrize("particles", [1, 5])
def test_sites_of_every_shape_give_a_finite_loss(guide_class, start, particles):
    elbo = Trace_ELBO(particles, vectorize_particles=True)
    assert abs(elbo.loss(many_shapes, guide_class(many_shapes, start))) < torch.inf


@pytest.mark.parametrize("outer", [(), (5,), (2, 5)])
def test_outer_plates_lead_the_shapes(guide_class, outer):
    guide = guide_class(many_shapes)
    with pyro.plate_stack("outer", outer, rightmost_dim=-2):
        values = guide()
    assert values["own"].shape == (*outer, 3)
    assert values["simplex"].shape == ((*outer, 1, 4) if outer else (4,))


def test_a_factor_shifts_the_loss_by_its_value(guide_class):
    def model(bonus):
        schools(Y)
        pyro.factor("bonus", bonus)

    guide, losses = guide_class(model), []
    for bonus in (0.0, 1.0, 3.0):
        pyro.set_rng_seed(1)
        losses.append(Trace_ELBO().loss(model, guide, torch.tensor(bonus)))
    assert losses[1] - losses[2] == pytest.approx(2.0, abs=1e-4)


def test_another_guide_may_hold_the_discrete_sites(guide_class):
    guide = AutoGuideList(coin_mixture)
    guide.append(guide_class(poutine.block(coin_mixture, hide=["side"])))
    guide.append(AutoDiscreteParallel(poutine.block(coin_mixture, expose=["side"])))
    assert abs(TraceEnum_ELBO(max_plate_nesting=1).loss_and_grads(coin_mixture, guide, Y)) < 100


def test_every_site_starts_at_its_initial_value(guide_class):
    values = {"top": torch.tensor(0.7), "own": torch.tensor([-3.0, 1.0, 0.0, 5.0])}
    guide = guide_class(schools, init_to_value(values=values))
    guide(Y)
    assert_close(guide.median(), values)


@pytest.mark.parametrize("init_scale", [0.05, 1e-4, 1e-8])
def test_every_site_starts_at_the_initial_scale(guide_class, init_scale):
    guide = guide_class(schools, init_scale=init_scale)
    guide(Y)
    assert_close(guide._loc_scale()[1], torch.full((5,), init_scale).double(), rtol=0.1, atol=0)


def test_the_moments_of_the_posterior_are_those_of_its_draws(guide_class):
    train(
        schools, guide := guide_class(schools), Trace_ELBO(4, vectorize_particles=True), Y, steps=20
    )
    posterior = guide.get_posterior()
    draws = posterior.sample([20_000])
    assert_close(posterior.mean, draws.mean(0), atol=0.03, rtol=0)
    assert_close(posterior.variance, draws.var(0), atol=0, rtol=0.05)
    assert_close(guide._loc_scale(), (posterior.mean, posterior.variance.sqrt()))


def test_quantiles_agree_with_the_median_and_the_variance(guide_class):
    guide = guide_class(skewed_prior)
    train(skewed_prior, guide, Trace_ELBO(4, vectorize_particles=True), steps=20)
    quantiles = guide.quantiles([0.1586553, 0.5, 0.8413447])
    assert_close({name: rows[1] for name, rows in quantiles.items()}, guide.median())
    sd = guide.get_posterior().variance[-1].sqrt().float()
    assert_close((quantiles["level"][2] - quantiles["level"][0]) / 2, sd, atol=1e-5, rtol=0)


def test_a_modules_own_params_are_trained(guide_class):
    class Shifted(PyroModule):
        def __init__(self):
            super().__init__()
            self.centre = torch.nn.Parameter(torch.tensor(0.0))
            self.spread = PyroParam(torch.tensor(1.0), dist.constraints.positive)

        def forward(self):
            level = pyro.sample("level", dist.Normal(self.centre, self.spread))
            pyro.sample("other", dist.Normal(2.0, 0.1))
            pyro.sample("y", dist.Normal(3.0, 0.1), obs=level)

    svi = SVI(model := Shifted(), guide_class(model), Adam({"lr": 0.1}), Trace_ELBO())
    for _ in range(50):
        svi.step()
    assert model.centre > 0.5


def test_vectorised_particles_find_the_medians(guide_class):
    train(skewed_prior, guide := guide_class(skewed_prior), many_particles(), steps=80)
    truth = {"rate": torch.e, "shares": [0.5, 0.5], "level": -1.0}
    assert_close(guide.median(), {n: torch.tensor(v) for n, v in truth.items()}, atol=0.1, rtol=0)


def test_vectorised_particles_find_the_posterior_and_the_evidence(guide_class):
    train(one_mean, guide := guide_class(one_mean), elbo := many_particles(), Y, steps=100)
    loc, scale = guide._loc_scale()
    assert (loc.item(), scale.item()) == pytest.approx((Y.sum().item() / 5, 5**-0.5), abs=0.03)
    evidence = dist.MultivariateNormal(torch.zeros(4), torch.eye(4) + 1).log_prob(Y)
    with torch.no_grad():
        assert elbo.loss(one_mean, guide, Y) == pytest.approx(-evidence.item(), abs=0.02)


def test_a_given_start_is_left_behind_in_training(guide_class):
    guide = guide_class(schools, init_to_value(values={"own": torch.zeros(4)}), init_scale=0.2)
    train(schools, guide, many_particles(), Y, steps=150)
    top = Y.sum() / 2 / (1 / 4 + 4 / 2)
    assert_close(guide.median(), {"top": top, "own": (top + Y) / 2}, atol=0.05, rtol=0)


def unrelated_sites():
    pyro.sample("level", dist.Normal(0.0, 1.0))
    with pyro.plate("groups", 3):
        pyro.sample("rate", dist.LogNormal(0.0, 1.0))
        pyro.sample("share", dist.Beta(2.0, 2.0))


@pytest.mark.parametrize("model", [unrelated_sites, many_shapes])
def test_a_saved_guide_draws_the_same(guide_class, model):
    (guide := guide_class(model))()
    torch.save(guide, file := io.BytesIO())
    twin = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    draws = []
    for own in (guide, twin):
        pyro.set_rng_seed(3)
        draws.append(own.call())
    assert_close(*draws, atol=1e-5, rtol=1e-5)
    assert_close(dict(twin.named_parameters()), dict(guide.named_parameters()))


def test_a_model_of_locals_alone_gets_each_ones_posterior(guide_class):
    def model(y):
        with pyro.plate("rows", 4):
            pyro.sample("y", dist.Normal(pyro.sample("own", dist.Normal(0.0, 1.0)), 1.0), obs=y)

    train(model, guide := guide_class(model), many_particles(), Y, steps=100)
    assert_close(
        guide._loc_scale(), (Y / 2, 0 * Y + 0.5**0.5), atol=0.04, rtol=0, check_dtype=False
    )
