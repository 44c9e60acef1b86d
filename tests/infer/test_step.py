"""One step, apart from any guide."""

from copy import deepcopy

import pyro
import pyro.distributions as dist
import pytest
import torch
from torch.testing import assert_close

from pyro_laplace_vi.approx.family import FreeGaussian
from pyro_laplace_vi.approx.laplace import LaplaceForm
from pyro_laplace_vi.gaussian.corrections import diagonal_dominance
from pyro_laplace_vi.gaussian.families import FullGaussian
from pyro_laplace_vi.infer.estimators.pathwise import PathwiseEstimator
from pyro_laplace_vi.infer.objective import Objective, State
from pyro_laplace_vi.infer.step import NATURAL_GRADIENT, NEWTON, QUASI_NEWTON, steps
from pyro_laplace_vi.model.information import Information
from tests.models import make_target

Y = torch.tensor([1.0, 4.0, 2.0])


def model():
    level = pyro.param("level", torch.tensor(0.0))
    x = pyro.sample("x", dist.Normal(level, 1.0).expand([3]).to_event(1))
    pyro.sample("y", dist.Poisson(x.exp()).to_event(1), obs=Y)


def free(joint):
    return FreeGaussian(FullGaussian(torch.zeros(3), 0.3 * torch.eye(3)))


def laplace(joint):
    form = LaplaceForm(Information(), diagonal_dominance, True, torch.arange(3))
    return form.first_member(torch.zeros(3), joint, 0.25)


@pytest.mark.parametrize("optimiser", [NATURAL_GRADIENT, NEWTON, QUASI_NEWTON])
@pytest.mark.parametrize("family", [free, laplace])
@pytest.mark.usefixtures("float64")
def test_a_step_changes_none_of_its_arguments(optimiser, family):
    joint = make_target(model)
    objective = Objective(joint, PathwiseEstimator(16, resample=False))
    first = next(steps(objective, State(family(joint), joint.param_values()), optimiser))
    _, start = objective.begin_step(first.state)
    before = deepcopy((start.family.gaussian.loc, start.params, vars(first.optimiser.control)))

    once, again = (first.optimiser.step(start).state for _ in range(2))
    assert torch.equal(once.family.gaussian.factor, again.family.gaussian.factor)
    assert once.params["level"] == again.params["level"] != start.params["level"]
    assert_close((start.family.gaussian.loc, start.params), before[:2], rtol=0, atol=0)
    assert first.optimiser.control.last_shift == before[2]["last_shift"] > 0
    assert optimiser.control.last_shift == pyro.param("level") == 0
