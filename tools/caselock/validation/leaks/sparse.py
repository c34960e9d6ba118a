"""The sparse matrix operations of leak search. SciPy has them, but is 140 MB and slow to import."""

import math
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

IndexArray = NDArray[np.int64]

#: All keys that occur once have this column, which keeps the tables by column small.
UNSHARED_COLUMN = 0
#: The size of the dense block in `compute_dot_products`, chosen to fit the CPU cache.
_DENSE_BLOCK_SIZE = 1 << 18


def expand_ranges(starts: IndexArray, lengths: IndexArray) -> IndexArray:
    """The concatenation of `range(start, start + length)` for each start and length."""
    indexes = np.repeat(starts - np.cumsum(lengths) + lengths, lengths)
    indexes += np.arange(len(indexes))
    return indexes


def find_run_starts(keys: NDArray[np.integer]) -> IndexArray:
    """The index of the first entry of each run of equal `keys`."""
    is_start = np.ones(len(keys), bool)
    is_start[1:] = keys[1:] != keys[:-1]
    return np.flatnonzero(is_start)


def rank_within_runs(keys: IndexArray) -> IndexArray:
    """Each entry's offset in its run of equal `keys`."""
    starts = find_run_starts(keys)
    return expand_ranges(np.zeros_like(starts), np.diff(starts, append=len(keys)))


def sort_with_order(keys: NDArray[np.integer]) -> tuple[IndexArray, IndexArray]:
    """Sorted `keys`, which are below 2**31, and their stable argsort. Several times faster than `argsort`."""
    packed = keys.astype(np.int64, copy=False) << 32 | np.arange(len(keys))
    packed.sort()
    return packed >> 32, packed & 0xFFFFFFFF


def number_shared_keys(keys: IndexArray) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """The column of each of the small `keys`, and the number of occurrences of each column's key."""
    sorted_keys = np.sort(keys.astype(np.int32))
    repeated_keys = sorted_keys[1:][sorted_keys[1:] == sorted_keys[:-1]]
    starts = find_run_starts(repeated_keys)
    columns = np.zeros(keys.max(initial=0) + 1, np.int32)
    columns[repeated_keys[starts]] = np.arange(1, len(starts) + 1)
    counts = np.append(0, np.diff(starts, append=len(repeated_keys))) + 1
    return columns.take(keys), counts.astype(np.int32)


def find_repeated_cells(matrix: NDArray[np.int32]) -> tuple[IndexArray, IndexArray]:
    """The rows and columns of the cells whose value is also in an earlier column of their row."""
    packed = np.sort(matrix.astype(np.int64) << 32 | np.arange(matrix.shape[1]))
    values = packed >> 32
    rows, ranks = np.nonzero(values[:, 1:] == values[:, :-1])
    return rows, packed[rows, ranks + 1] & 0xFFFFFFFF


class SparseMatrix(NamedTuple):
    """Compressed sparse rows: row i has `lengths[i]` entries of `columns` and `values`, from `starts[i]`."""

    starts: IndexArray
    lengths: IndexArray
    columns: NDArray[np.int32]
    values: NDArray[np.float32]

    @classmethod
    def from_lengths(
        cls, lengths: IndexArray, columns: NDArray[np.int32], values: NDArray[np.float32]
    ) -> Self:
        return cls(np.cumsum(lengths) - lengths, lengths, columns, values)

    def get_entry_indexes(self, rows: IndexArray) -> IndexArray:
        return expand_ranges(self.starts[rows], self.lengths[rows])

    def select_rows(self, rows: IndexArray) -> Self:
        entries = self.get_entry_indexes(rows)
        return self.from_lengths(self.lengths[rows], self.columns.take(entries), self.values.take(entries))

    def select_entries(self, mask: NDArray[np.bool]) -> Self:
        entries = np.flatnonzero(mask)
        lengths = np.diff(np.searchsorted(entries, self.starts), append=len(entries))
        return self.from_lengths(lengths, self.columns[entries], self.values[entries])

    def transpose(self, column_count: int) -> Self:
        columns, order = sort_with_order(self.columns)
        rows = np.repeat(np.arange(len(self.lengths), dtype=np.int32), self.lengths)
        return self.from_lengths(
            np.bincount(columns, minlength=column_count), rows[order], self.values[order]
        )

    def sum_rows(self, values: NDArray[np.float32]) -> NDArray[np.float32]:
        """The sum of each row, with `values` in place of the matrix's own."""
        sums, is_nonempty = np.zeros(len(self.lengths), np.float32), self.lengths > 0
        sums[is_nonempty] = np.add.reduceat(values, self.starts[is_nonempty])
        return sums

    def compute_dot_products(self, rows: IndexArray, other_rows: IndexArray) -> NDArray[np.float32]:
        """The dot product of each pair of rows, without `UNSHARED_COLUMN`.

        It is fastest if equal `rows` are adjacent.
        """
        products = np.zeros(len(rows), np.float32)
        if not len(self.columns):
            return products
        # A block holds a few rows densely, with only the columns that they use. Slot 0 is all other columns.
        slots = np.zeros(self.columns.max() + 1, np.int32)
        bounds = np.append(find_run_starts(rows), len(rows))
        block_rows = math.isqrt(int(_DENSE_BLOCK_SIZE / self.lengths.mean())) + 1
        for first in range(0, len(bounds) - 1, block_rows):
            runs = bounds[first : first + block_rows + 1]
            pairs = slice(runs[0], runs[-1])
            left, right = self.select_rows(rows[runs[:-1]]), self.select_rows(other_rows[pairs])
            width = len(left.columns) + 1
            slots[left.columns] = np.arange(1, width)
            slots[UNSHARED_COLUMN] = 0
            offsets = np.arange(len(left.lengths)) * width
            block = np.zeros(len(offsets) * width, np.float32)
            np.add.at(block, np.repeat(offsets, left.lengths) + slots[left.columns], left.values)
            block[offsets] = 0
            cells = np.repeat(np.repeat(offsets, np.diff(runs)), right.lengths)
            cells += slots.take(right.columns)
            products[pairs] = right.sum_rows(block.take(cells) * right.values)
            slots[left.columns] = 0
        return products
