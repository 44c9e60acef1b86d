"""Every kind of field, against its dense twin."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from pyro_laplace_vi.fields.banded import Banded
from pyro_laplace_vi.fields.block_diagonal import BlockDiagonal
from pyro_laplace_vi.fields.bordered import Bordered
from pyro_laplace_vi.fields.choice import choose_field
from pyro_laplace_vi.fields.crossed import Crossed
from pyro_laplace_vi.fields.dense import Dense
from pyro_laplace_vi.fields.field import Pattern
from pyro_laplace_vi.fields.general import GeneralSparse
from pyro_laplace_vi.fields.structure import Structure

SIZE = 30
IS_LEVEL, IS_BORDER = np.arange(SIZE) % 3 == 1, np.isin(np.arange(SIZE), [4, 17])
KINDS = {
    "dense": Dense,
    "banded": Banded,
    "general": GeneralSparse,
    "blocks": lambda pattern: BlockDiagonal(pattern, np.zeros(SIZE, int)),
    "crossed": partial(Crossed, is_level=IS_LEVEL, choose=Dense),
    "crossed with a graph": partial(Crossed, is_level=IS_LEVEL, choose=GeneralSparse),
    "bordered": partial(Bordered, is_border=IS_BORDER, choose=Banded),
}


def random_pattern(seed, links=50):
    rows, cols = np.random.default_rng(seed).integers(SIZE, size=(2, links))
    is_allowed = ~(IS_LEVEL[rows] & IS_LEVEL[cols])
    return Pattern.covering(SIZE, rows[is_allowed], cols[is_allowed])[0]


def random_entries(pattern, count=3):
    entries = torch.rand(count, len(pattern.rows), dtype=torch.float64) * 2 - 1
    entries[:, pattern.diagonal] += 1.0 + torch.as_tensor(np.diff(pattern.incidence.indptr))
    return entries


def dense_twin(pattern, entries):
    matrices = entries.new_zeros(len(entries), pattern.size, pattern.size)
    matrices[:, pattern.rows, pattern.cols] = matrices[:, pattern.cols, pattern.rows] = entries
    return matrices


def assert_factorises(field, entries, matrices):
    factor, log_det = field.factorise(entries)
    eye = torch.eye(SIZE, dtype=torch.float64).expand_as(matrices)
    draws = field.solve_transposed(factor, eye)
    assert_close(2 * log_det, matrices.logdet())
    assert_close(draws.mT @ draws, matrices.inverse())
    assert_close(field.solve(factor, eye), draws.mT)


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
class TestEveryKind:
    @pytest.mark.parametrize("seed, links", [(0, 0), (1, 20), (2, 50), (3, 300)])
    def test_it_matches_its_dense_twin(self, kind, seed, links):
        entries = random_entries(pattern := random_pattern(seed, links))
        assert_factorises(kind(pattern), entries, dense_twin(pattern, entries))

    def test_a_matrix_that_is_not_positive_definite_spoils_no_other(self, kind):
        entries = random_entries(pattern := random_pattern(4))
        entries[1, pattern.diagonal[7]] = -1.0
        log_det = kind(pattern).factorise(entries)[1]
        assert log_det[1].isnan()
        assert_close(2 * log_det[::2], dense_twin(pattern, entries)[::2].logdet())

    def test_a_factor_outlives_later_ones_and_can_be_cut_into_rows(self, kind):
        field, entries = kind(pattern := random_pattern(5)), random_entries(pattern)
        z, given = torch.randn(3, 2, SIZE, dtype=torch.float64), entries.clone()
        factor, kept = field.factorise(entries)[0], z.clone()
        before = field.solve_transposed(factor, z)
        factor = [part[np.array([False, True, True])] for part in factor]
        field.factorise(2 * entries)
        assert_close(field.solve_transposed(factor, z[1:]), before[1:])
        assert entries.equal(given) and z.equal(kept)


@pytest.mark.parametrize("width", [1, 2, 5])
def test_scattered_groups_of_one_size_are_blocks(width):
    groups = np.random.default_rng(0).permutation(SIZE) // width
    pattern = Pattern.covering(SIZE, *np.nonzero(groups[:, None] == groups))[0]
    field, entries = choose_field(pattern, groups), random_entries(pattern)
    assert isinstance(field, BlockDiagonal) and field.width == width
    assert_factorises(field, entries, dense_twin(pattern, entries))


def test_dense_rows_add_their_outer_products():
    entries, rows = random_entries(pattern := random_pattern(6)), torch.randn(2, SIZE).double()
    weights = torch.tensor([[1.0, 30.0], [0.0, 2.0], [-0.01, 5.0]], dtype=torch.float64)
    matrices = dense_twin(pattern, entries) + rows.T * weights[:, None] @ rows
    structure, entries = (
        Structure(pattern, rows, np.zeros(SIZE, int)),
        torch.cat([entries, weights], 1),
    )
    assert_factorises(structure.field, entries, matrices)
    vectors = torch.randn(3, SIZE, dtype=torch.float64)
    assert_close(structure.times(entries, vectors), (matrices @ vectors[..., None])[..., 0])


def test_a_structure_damps_only_the_matrices_that_need_it():
    entries = random_entries(pattern := random_pattern(7))
    entries[1, pattern.diagonal[7]] = -1.0
    structure = Structure(pattern, entries.new_zeros(0, SIZE), np.zeros(SIZE, int))
    log_det = structure.factorise(entries)[1]
    assert log_det.isfinite().all()
    assert_close(2 * log_det[::2], dense_twin(pattern, entries)[::2].logdet())


def test_the_kind_follows_the_pattern():
    def kind(rows, cols, sites):
        return choose_field(Pattern.covering(len(sites), rows, cols)[0], sites)

    rng, one = np.random.default_rng(0), np.zeros(3600, int)
    steps, grid = rng.permutation(3600), np.arange(3600).reshape(60, 60)
    assert kind(steps[1:], steps[:-1], one).description == "a chain"
    shared = kind(np.append(steps[2:], steps), np.append(steps[1:-1], 0 * steps + steps[0]), one)
    assert shared.description == "a chain, with 1 shared by many"
    left, right = np.append(grid[1:], grid[:, 1:]), np.append(grid[:-1], grid[:, :-1])
    assert isinstance(kind(left, right, one), GeneralSparse)
    people, items = rng.integers(3000, size=30_000), rng.integers(3000, 3600, size=30_000)
    crossed = kind(people, items, (np.arange(3600) >= 3000).astype(int))
    assert crossed.description == "3,000 independent values tied to a dense block"
