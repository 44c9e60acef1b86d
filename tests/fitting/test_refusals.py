"""Bad models and bad data get a message that names the site and the cause."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from torch._subclasses import FakeTensor, FakeTensorMode

from pyro_laplace_vi import (
    AutoFullCovariance,
    AutoMeanField,
    ConvergenceWarning,
    ModelError,
    Status,
)
from tests.models import fit, flat, regression, regression_data


def normal(name="x", *shape):
    return pyro.sample(name, dist.Normal(0.0, 1.0).expand(shape).to_event(len(shape)))


def changing():
    if normal() > 0:
        normal("extra")


def own_minibatch():
    x = normal()
    with pyro.plate("rows", 100, subsample=torch.arange(5)):
        pyro.sample("y", dist.Normal(x, 1.0), obs=torch.zeros(5))


def column_against_row():
    pyro.sample("y", dist.Normal(normal() * torch.ones(5), 1.0), obs=torch.ones(5, 1))


def column_in_a_plate():
    mean = normal() * torch.ones(5, 1)
    with pyro.plate("rows", 5):
        pyro.sample("y", dist.Normal(mean, 1.0), obs=torch.arange(5.0))


def column_as_events():
    pyro.sample("y", dist.Normal(normal() * torch.ones(5, 1), 1.0).to_event(1), obs=torch.ones(5))


def shares_with_a_zero():
    pyro.sample("y", dist.Beta(2 + normal().exp(), 2.0), obs=torch.tensor([0.0, 0.5]))


def dropout():
    pyro.factor("f", -torch.nn.functional.dropout(normal("x", 9)).square().sum())


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: None, "nothing to fit"),
        (lambda: pyro.sample("k", dist.Poisson(0.5)), "'k' is a discrete latent.*by hand"),
        (lambda: pyro.sample("d", dist.Delta(normal())), "'d'.*pyro.deterministic"),
        (lambda: pyro.sample("u", dist.ProjectedNormal(torch.ones(3))), "'u'.*reparam"),
        (lambda: pyro.factor("wall", normal() - torch.inf), "'wall'.*-inf"),
        (lambda: pyro.sample("y", dist.Poisson(normal().exp()), obs=torch.tensor(-1.0)), "support"),
        (
            lambda: pyro.sample("y", dist.Bernoulli(normal().abs() + 9), obs=torch.tensor(1.0)),
            "'probs'",
        ),
        (changing, "'extra' appears in some runs"),
        (own_minibatch, "plate 'rows'"),
        (column_against_row, "'y'.*do not line up"),
        (column_in_a_plate, "'y'.*do not line up"),
        (column_as_events, "'y'.*do not line up"),
        (shares_with_a_zero, "'y'.*1 observations lie exactly on the edge"),
        (dropout, "random numbers"),
    ],
)
def test_models_that_cannot_be_fitted(model, message):
    with pytest.raises(ModelError, match=message):
        fit(model)


def test_too_many_dimensions_for_a_dense_covariance():
    def model():
        normal("big", 10**5)

    with pytest.raises(ModelError, match=r"'big'.*AutoMeanField"):
        fit(model, guide=AutoFullCovariance(model))


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_non_finite_data(bad):
    x, y = regression_data()
    with pytest.raises(ModelError, match=r"'y' observes 1 NaN or infinite .* index \[7\]"):
        fit(regression, x, y.index_fill(0, torch.tensor(7), bad))
    with pytest.raises(ModelError, match=r"'y'.*argument 1 holds NaN"):
        fit(regression, x.index_fill(0, torch.tensor(7), bad), y)


def redundant():
    pyro.sample("y", dist.Normal(flat("v") + flat("v2"), 1.0), obs=torch.tensor(1.0))


def separable():
    x = torch.linspace(-1, 1, 20)
    pyro.sample("y", dist.Bernoulli(logits=flat("v") * x).to_event(1), obs=(x > 0).float())


@pytest.mark.parametrize(
    "model",
    [
        lambda: (normal(), flat("v")),
        lambda: (
            normal(),
            pyro.sample("v", dist.ImproperUniform(dist.constraints.positive, (), ())),
        ),
        redundant,
        separable,
    ],
)
def test_an_improper_posterior(model):
    with pytest.warns(ConvergenceWarning, match="improper, as site 'v"):
        assert fit(model).status is Status.IMPROPER


def test_a_guide_that_is_not_ours():
    with pytest.raises(TypeError, match="SVI loop"):
        fit(normal, guide=pyro.infer.autoguide.AutoNormal(normal))


def test_a_keyword_that_was_meant_for_the_model():
    with pytest.raises(TypeError, match=r"model_kwargs=\{'name'"):
        fit(normal, name="x")


def test_an_improper_ridge_under_mean_field():
    with pytest.warns(ConvergenceWarning, match="improper, as site 'v"):
        fit(redundant, guide=AutoMeanField(redundant))


def test_a_device_without_float64():
    data = FakeTensor(FakeTensorMode(), torch.empty(3, device="meta"), torch.device("mps", 0))
    with pytest.raises(ModelError, match=r"argument 1 is on an MPS device.*CPU"):
        fit(lambda y: pyro.sample("y", dist.Normal(normal(), 1.0), obs=y), data)
