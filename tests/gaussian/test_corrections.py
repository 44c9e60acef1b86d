import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from pyro_laplace_vi import diagonal_dominance
from pyro_laplace_vi.gaussian.corrections import absolute, corrected, covariance_factor

pytestmark = pytest.mark.usefixtures("float64")


@st.composite
def symmetric_matrices(draw):
    """Indefinite or not, of any rank, with rows on scales from 1e-30 to 1e30."""
    torch.manual_seed(draw(st.integers(0, 10**6)))
    dim = draw(st.integers(1, 7))
    rank, spread = draw(st.integers(0, dim)), draw(st.sampled_from([0, 3, 30]))
    root = torch.randn(dim, rank) * 10 ** (spread * (2 * torch.rand(dim, 1) - 1))
    signs = torch.randn(rank).sign() if draw(st.booleans()) else torch.ones(rank)
    matrix = root * signs @ root.T
    return (matrix + matrix.T) / 2


@settings(max_examples=300)
@given(symmetric_matrices(), st.floats(-100, 100))
def test_the_corrected_matrix_is_positive_definite(matrix, log_psi):
    psi = 10 ** (log_psi + torch.randn(len(matrix)))
    assert (diagonal_dominance(matrix, psi) > 0).all()
    factor = covariance_factor(corrected(matrix, psi, diagonal_dominance))
    assert factor.isfinite().all()
    assert (factor.diagonal() > 0).all()


@given(symmetric_matrices())
def test_absolute_is_positive_definite(matrix):
    assert covariance_factor(absolute(matrix)).isfinite().all()


def test_the_formula_on_a_matrix_with_a_negative_diagonal():
    matrix, psi = torch.tensor([[-1.0, 0.9], [0.9, -1.0]]), torch.tensor([0.3, 2.0])
    expected = psi * (1 + (1 / psi).exp() + (1.9 / psi).exp()).log()
    assert_close(diagonal_dominance(matrix, psi), expected)


@pytest.mark.parametrize("dim", [1, 4])
def test_the_factor_and_its_gradient(dim):
    def factor(root, psi):
        return covariance_factor(corrected(root + root.T, psi, diagonal_dominance))

    root, psi = torch.randn(dim, dim).requires_grad_(), (torch.rand(dim) + 0.5).requires_grad_()
    lower = factor(root, psi)
    assert torch.equal(lower, lower.tril())
    assert_close((lower @ lower.T).inverse(), corrected(root + root.T, psi, diagonal_dominance))
    assert torch.autograd.gradcheck(factor, (root, psi))
