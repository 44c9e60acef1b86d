import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import MultivariateNormal, kl_divergence
from torch.testing import assert_close

from pyro_laplace_vi.gaussian.draws import quadrature
from pyro_laplace_vi.gaussian.families import DiagonalGaussian
from pyro_laplace_vi.gaussian.svec import smat, svec, svec_outer
from tests.models import FAMILIES, random_gaussian

pytestmark = pytest.mark.usefixtures("float64")

seeds, dims = st.integers(0, 10**6), st.integers(1, 6)
families = pytest.mark.parametrize("family", FAMILIES)


def dense(gaussian):
    return MultivariateNormal(gaussian.loc, scale_tril=gaussian.scale_tril)


@given(seeds, dims)
def test_svec_is_an_isometry(seed, dim):
    torch.manual_seed(seed)
    a, b = (m + m.T for m in torch.randn(2, dim, dim))
    u, v = torch.randn(2, dim)
    assert_close(svec(a) @ svec(b), (a * b).sum())
    assert_close(smat(svec(a)), a)
    assert_close(svec_outer(u, v), svec(u.outer(v) + v.outer(u)) / 2)


@families
@given(seeds, dims)
def test_a_family_agrees_with_its_dense_twin(family, seed, dim):
    torch.manual_seed(seed)
    q, z = random_gaussian(family, dim), torch.randn(4, dim)
    assert_close(q.log_density(z), dense(q).log_prob(q.unwhiten(z)))
    assert_close(q.whiten(q.unwhiten(z)), z)
    assert_close(q.sd, dense(q).stddev)


@families
@given(seeds, dims)
def test_retraction_is_the_matrix_exponential(family, seed, dim):
    torch.manual_seed(seed)
    q = random_gaussian(family, dim)
    step = torch.randn(q.size)
    square = q.unpack(step)[1]
    square, factor = square.diag() if square.dim() == 1 else square, q.scale_tril
    expected = factor @ torch.linalg.matrix_exp(2**0.5 * square) @ factor.T
    assert_close(dense(q.retract(step)).covariance_matrix, expected)


@families
def test_the_fisher_metric_is_the_identity(family):
    q = random_gaussian(family, 4)
    step = 1e-4 * torch.randn(q.size)
    kl = kl_divergence(dense(q.retract(step)), dense(q))
    assert_close(kl, step.square().sum() / 2, rtol=1e-3, atol=0)


def test_the_nearest_diagonal_gaussian_has_the_conditional_sds():
    root = torch.randn(4, 4)
    expected = (root @ root.T).inverse().diagonal().rsqrt()
    assert_close(DiagonalGaussian.from_root(torch.zeros(4), root).sd, expected)


@pytest.mark.parametrize("count", [8, 512])
def test_quadrature_has_exact_low_moments(count):
    z, weights = quadrature(count, torch.zeros(3))
    assert_close(weights @ z, torch.zeros(3))
    assert_close(z.T * weights @ z / count, torch.eye(3))


def test_quadrature_integrates_an_exponential():
    z, weights = quadrature(4096, torch.zeros(3))
    assert_close((weights * (1.5 * z[:, 0]).exp()).mean().log().item(), 1.125, atol=0.01, rtol=0)
