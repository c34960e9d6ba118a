import numpy as np
import pytest

from caselock.validation.leaks import sparse


@pytest.mark.parametrize("seed", range(20))
def test_operations_agree_with_a_dense_matrix(seed, monkeypatch):
    # The matrix has empty rows and repeated columns, and needs several blocks.
    monkeypatch.setattr(sparse, "_DENSE_BLOCK_SIZE", 16)
    rng = np.random.default_rng(seed)
    lengths = rng.integers(0, 1 + seed % 7, 30)
    columns, values = rng.integers(0, 12, lengths.sum(), np.int32), rng.random(lengths.sum(), np.float32)
    matrix = sparse.SparseMatrix.from_lengths(lengths, columns, values)
    dense = np.zeros((30, 12))
    np.add.at(dense, (np.repeat(np.arange(30), lengths), columns), values)

    assert matrix.transpose(12).sum_rows(matrix.transpose(12).values) == pytest.approx(
        dense.sum(axis=0), rel=1e-5
    )

    rows, other_rows = rng.integers(0, 30, (2, 5 * seed))
    expected = np.delete(dense[rows] * dense[other_rows], sparse.UNSHARED_COLUMN, axis=1).sum(axis=1)
    assert matrix.compute_dot_products(rows, other_rows) == pytest.approx(expected, rel=1e-5)
    selection = matrix.select_entries(columns < 6).select_rows(rows)
    assert selection.sum_rows(selection.values) == pytest.approx(dense[rows, :6].sum(axis=1), rel=1e-5)


def test_keys_that_occur_once_share_one_column():
    columns, sizes = sparse.number_shared_keys(np.array([9, 0, 4, 9, 4, 7, 9]))
    assert (columns.tolist(), sizes.tolist()) == ([2, 0, 1, 2, 1, 0, 2], [1, 2, 3])


def test_the_first_cell_with_each_value_is_not_a_repeat():
    cells = sparse.find_repeated_cells(np.array([[5, 3, 5, 3, 5], [5, 4, 3, 2, 1], [7, 1, 2, 3, 7]]))
    assert sorted(np.transpose(cells).tolist()) == [[0, 2], [0, 3], [0, 4], [2, 4]]


def test_sort_with_order_is_stable():
    keys = np.random.default_rng(0).choice([0, 1, 2**31 - 1], 200)
    sorted_keys, order = sparse.sort_with_order(keys)
    assert order.tolist() == np.argsort(keys, kind="stable").tolist()
    assert sorted_keys.tolist() == sorted(keys)
