"""A field is found in a model as it is written, and its information is that of autograd."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import init_to_median
from torch.testing import assert_close

from pyro_laplace_vi.approx.field.conditional import FieldConditional
from pyro_laplace_vi.approx.field.search import field_of, find_field
from pyro_laplace_vi.approx.field.tilt import Tilt
from pyro_laplace_vi.approx.nested.blocks import find_blocks
from pyro_laplace_vi.gaussian.families import FullGaussian
from pyro_laplace_vi.model.inspection import inspect
from pyro_laplace_vi.model.joint import Joint
from pyro_laplace_vi.model.program import Program
from pyro_laplace_vi.model.recorded import recorded

SIZE = 80
_generator = torch.Generator().manual_seed(0)
COUNTS = torch.randint(5, (SIZE,), generator=_generator).double()
LEFT, RIGHT = torch.randint(SIZE, (2, 120), generator=_generator)
X = torch.randn(SIZE, 3, generator=_generator, dtype=torch.float64)


def vector(name, size=SIZE, sd=3.0):
    return pyro.sample(name, dist.Normal(0.0, sd).expand([size]).to_event(1))


def scale(name="sd"):
    return pyro.sample(name, dist.LogNormal(0.0, 0.5))


def smooth(name, differences, sd):
    pyro.factor(name, dist.Normal(0.0, sd).log_prob(differences).sum())


def counts(log_rate):
    pyro.sample("y", dist.Poisson(log_rate.exp()).to_event(1), obs=COUNTS[: len(log_rate)])


def differences():
    smooth("walk", (x := vector("x")).diff(n=2), scale())
    counts(x)


def neighbours_with_a_zero_sum():
    x = vector("x")
    pyro.factor("icar", -((x[LEFT] - x[RIGHT]) @ (x[LEFT] - x[RIGHT])) / 2)
    smooth("zero_sum", x.sum(), 0.1)
    counts(scale() * x + X @ vector("b", 3))


def crossed_and_not_centred():
    a, b = scale("sd_a") * vector("a", 9), scale("sd_b") * vector("b", 5)
    logits = a[LEFT[:SIZE] % 9] + b[RIGHT[:SIZE] % 5]
    pyro.sample("y", dist.Bernoulli(logits=logits).to_event(1), obs=COUNTS % 2)


def markov_loop():
    sd, phi, path = scale(), pyro.sample("phi", dist.Uniform(0.0, 1.0)), [torch.zeros(())]
    for t in pyro.markov(range(10)):
        path.append(pyro.sample(f"x_{t}", dist.Normal(phi * path[-1], sd)))
    counts(torch.stack(path))


def padded_and_positive():
    with pyro.plate("steps", SIZE - 1):
        rates = pyro.sample("rates", dist.Gamma(2.0, 1.0))
    smooth("walk", torch.cat([torch.ones(1), rates]).log().diff(), scale())
    counts(rates.log())


def matrix_of_effects():
    x = pyro.sample("x", dist.Normal(0.0, 3.0).expand([3, 20]).to_event(2))
    smooth("walk", x.T.diff(dim=0), scale())
    counts((X[:4] @ x).flatten() + x.mean(0).repeat(4))


def two_fields_with_gaps():
    level, season = vector("level"), vector("season")
    smooth("walk", level.diff(), scale("level_sd"))
    smooth("cycle", season.unfold(0, 4, 1).sum(-1), scale("season_sd"))
    sigma = scale("sigma")
    with pyro.plate("steps", SIZE), pyro.poutine.mask(mask=COUNTS > 0):
        pyro.sample("y", dist.StudentT(5.0, level + season, sigma), obs=COUNTS)


def regression():
    pyro.sample("y", dist.Normal(X.repeat(1, 4) @ vector("b", 12), scale()).to_event(1), obs=COUNTS)


def one_level():
    counts(vector("a", 9, scale())[LEFT[:SIZE] % 9] + X @ vector("b", 3))


def summed_up():
    counts(scale() * vector("steps").cumsum(0) / SIZE)


def bilinear():
    people, slopes = vector("people", 40, scale("sd_a")), vector("slopes", 14, scale("sd_b"))
    counts(0.1 * people[LEFT[:SIZE] % 40] * slopes[RIGHT[:SIZE] % 14])


def examined(model):
    layout, start = inspect(program := Program(model, (), {}), init_to_median)
    return recorded(Joint.of(program, layout, start)), 0.3 * torch.randn_like(start)


def assert_has_the_information_of_autograd(found, joint, x):
    index = found.split.index[:, 0]
    hessian = torch.autograd.functional.hessian(lambda x: joint.plain.traced(x[None])[0], x)
    ours = found.structure.times(found.hessian(x[None]), torch.eye(len(index)).to(x))
    assert_close(ours, -hessian[index][:, index])


@pytest.mark.parametrize(
    "model, globals_",
    [
        (differences, ["sd"]),
        (neighbours_with_a_zero_sum, ["sd"]),
        (crossed_and_not_centred, ["sd_a", "sd_b"]),
        (markov_loop, ["sd", "phi"]),
        (two_fields_with_gaps, ["level_sd", "season_sd", "sigma"]),
        (padded_and_positive, ["sd"]),
        (matrix_of_effects, ["sd"]),
    ],
)
def test_the_field_is_found_with_its_information(model, globals_):
    joint, x = examined(model)
    found = find_field(joint, x, None)
    assert [joint.layout.site_of(int(i)) for i in found.split.globals] == globals_
    assert_has_the_information_of_autograd(found, joint, x)


def test_a_zero_sum_and_shared_coefficients_leave_the_pattern_sparse():
    structure = find_field(*examined(neighbours_with_a_zero_sum), None).structure
    assert len(structure.dense_rows) == 1 and structure.pattern.density < 0.15


@pytest.mark.parametrize("model", [regression, one_level, summed_up, bilinear])
def test_a_model_that_another_guide_suits_has_no_field(model):
    joint, x = examined(model)
    assert find_field(joint, x, find_blocks(joint, x) if model is one_level else None) is None


def test_a_product_of_fields_has_its_information_too():
    joint, x = examined(bilinear)
    assert_has_the_information_of_autograd(field_of(joint, x, ["people", "slopes"]), joint, x)


@pytest.mark.usefixtures("float64")
def test_the_tilt_is_the_gap_between_laplaces_density_and_quadrature():
    """The counts are independent given their sd, so each one's integral is a sum over a grid."""
    counts = COUNTS.repeat(10)

    def model():
        sd = scale()
        effects = pyro.sample("effects", dist.Normal(0.0, sd).expand([len(counts)]).to_event(1))
        pyro.sample("y", dist.Poisson(effects.exp()).to_event(1), obs=counts)

    def gap(log_sd):
        grid, at = torch.linspace(-8, 8, 1601)[:, None], torch.tensor([[log_sd]])
        prior = dist.Normal(0.0, at.exp()).log_prob(grid)
        rows = (prior + dist.Poisson(grid.exp()).log_prob(counts)).logsumexp(0) + math.log(0.01)
        true = rows.sum() + dist.Normal(0.0, 0.5).log_prob(at)
        return float(true - solver.log_marginal(at, solver.at(at, gap=1e-12)))

    joint, x = examined(model)
    solver = FieldConditional(joint, field_of(joint, x, ["effects"]), x)
    tilt, error = Tilt.around(solver, FullGaussian(torch.tensor([-0.3]), torch.tensor([[0.1]])))
    slope = (gap(-0.2) - gap(-0.4)) / 2
    assert abs(0.1 * tilt.slopes - slope) < error + 0.02 < abs(slope)
    assert abs(tilt.levels.sum() - gap(-0.3)) < 0.5 < abs(gap(-0.3))
