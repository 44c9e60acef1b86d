import math

import pytest
import torch
from torch.testing import assert_close

from pyro_laplace_vi.infer.modes import find_modes
from tests.models import from_density, make_target

CENTRES = torch.tensor([[-6.0, 0.0], [0.0, 5.0], [7.0, -1.0]], dtype=torch.float64)
WEIGHTS, SDS = [0.2, 0.5, 0.3], [0.3, 0.4, 0.5]


def mixture(x):
    parts = torch.distributions.Normal(CENTRES, x.new_tensor(SDS)[:, None]).log_prob(x).sum(-1)
    return (parts + x.new_tensor(WEIGHTS).log()).logsumexp(0)


@pytest.mark.parametrize("gradients", [True, False])
@pytest.mark.usefixtures("float64")
def test_the_search_returns_each_mode_once_with_its_mass(gradients):
    starts = CENTRES.repeat(4, 1) + torch.randn(12, 2)
    density = make_target(from_density(mixture, 2))
    modes = find_modes(density, starts, gradients=gradients, every=True).modes
    assert_close(
        torch.stack([mode.gaussian.loc for mode in modes]), CENTRES[[1, 0, 2]], atol=0.01, rtol=0
    )
    assert [math.exp(mode.log_mass) for mode in modes] == pytest.approx([0.5, 0.2, 0.3], abs=0.005)
