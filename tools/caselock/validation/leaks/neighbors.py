"""Nearest-neighbor search across families."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from caselock.processes.parallel_map import map_in_parallel
from caselock.validation.leaks.index import (
    FEATURE_KIND_WEIGHTS,
    HASH_BITS,
    HASH_MASK,
    LONG_WORD_FEATURE,
    NUMBER_FEATURE,
    LeakIndex,
)
from caselock.validation.leaks.sparse import (
    UNSHARED_COLUMN,
    IndexArray,
    SparseMatrix,
    find_repeated_cells,
    find_run_starts,
    number_shared_keys,
    sort_with_order,
)

ScoreArray = NDArray[np.floating[Any]]

MAX_NEIGHBORS = 8
#: Each case reads the postings of its rarest features: at least this many...
MIN_LOOKUPS_PER_CASE = 400
#: ...and more while the total over all cases is below this.
TOTAL_LOOKUP_BUDGET = 8_000_000
_LOOKUP_BATCH_SIZE = 300_000
#: Each chunk of rows can be searched by another process, and has a fixed cost that grows with the index.
_MIN_CHUNK_FEATURES, _MAX_CHUNKS = 20_000, 40
#: The cases with the largest overlap, among which the neighbors are chosen.
_MAX_CANDIDATES = 5 * MAX_NEIGHBORS
#: A row and a score are packed into one integer, since sorting values is faster than sorting by a key.
_LOW_BITS, _OVERLAP_BITS = 32, 26
_LOW_MASK, _OVERLAP_SCALE, _MAX_DISTANCE = (1 << _LOW_BITS) - 1, 1 << _OVERLAP_BITS, 0xFFFF

#: The cosine of two cases whose numbers differ is multiplied by this.
NUMBER_MISMATCH_FACTOR = 0.7


class NeighborPairs(NamedTuple):
    """Sorted by `rows`, then by descending similarity."""

    rows: IndexArray
    other_rows: IndexArray
    similarities: ScoreArray
    #: The Jaccard distance of the two sets of numbers.
    number_distances: ScoreArray


def _compute_idf(frequencies: NDArray[np.float32], document_count: float) -> NDArray[np.float32]:
    """A feature that every family has is boilerplate and gets weight 0, given at least 4 families."""
    idf: NDArray[np.float32] = np.log(np.float32(max(document_count, 4)) / frequencies.clip(2))
    return np.sqrt(idf.clip(0))


class VectorSpace:
    """Cases as unit vectors of IDF-weighted features. Cases in different worlds share no feature."""

    def __init__(self, index: LeakIndex, families: IndexArray) -> None:
        self.size, lengths = len(families), index.feature_counts
        self._lookups = max(MIN_LOOKUPS_PER_CASE, TOTAL_LOOKUP_BUDGET // self.size)
        groupings = (families, np.unique(index.twin_hashes, return_inverse=True)[1])
        # The row `self.size` pads arrays of rows, and is in a group of its own.
        self._groupings = [np.append(groups, self.size).astype(np.int32) for groups in groupings]
        family_sizes, twin_counts = (np.bincount(groups)[groups] for groups in groupings)
        self._related_counts = family_sizes + twin_counts
        # The cases of one family, or of one set of twins, count as one document.
        votes = 1 / np.maximum(family_sizes, twin_counts)
        worlds = np.unique(index.world_hashes, return_inverse=True)[1]
        #: For each case, the number of documents that have its world.
        self.world_sizes = np.bincount(worlds, votes)[worlds]
        self._features = index.features
        hashes, kinds = np.bitwise_and(index.features, HASH_MASK, dtype=np.int64), index.features >> HASH_BITS
        frequencies = np.bincount(hashes, np.repeat(votes, lengths)).take(hashes).astype(np.float32)
        self._is_unique_feature = frequencies <= 1
        weights = _compute_idf(frequencies, votes.sum()) * FEATURE_KIND_WEIGHTS.take(kinds)
        hashes ^= np.repeat((index.world_hashes & HASH_MASK).astype(np.int32), lengths)
        columns, self._column_sizes = number_shared_keys(hashes)
        self._vectors = SparseMatrix.from_lengths(lengths, columns, weights)
        weights /= np.repeat(np.sqrt(self._vectors.sum_rows(weights**2)).clip(1e-9), lengths)
        numbers = self._vectors.select_entries((kinds == NUMBER_FEATURE) & (weights > 0))
        self._numbers = numbers._replace(values=np.ones_like(numbers.values))

    def compute_effective_lengths(self, rows: IndexArray) -> ScoreArray:
        """For each of `rows`, the equivalent number of equally weighted features."""
        vectors = self._vectors.select_rows(rows)
        return 1 / vectors.sum_rows(np.square(np.square(vectors.values))).clip(1e-9)

    def compute_unique_shares(self, rows: IndexArray) -> ScoreArray:
        """For each of `rows`, the share of its squared weights on features that no other family has."""
        vectors = self._vectors.select_rows(rows)
        is_unique = self._is_unique_feature[self._vectors.get_entry_indexes(rows)]
        return vectors.sum_rows(np.square(vectors.values) * is_unique)

    def count_shared_words(self, rows: IndexArray, other_rows: IndexArray) -> ScoreArray:
        """For each pair, the words and numbers that both cases have. A long word counts as two."""
        distinct_rows, inverse = np.unique([rows, other_rows], return_inverse=True)
        kinds = self._features[self._vectors.get_entry_indexes(distinct_rows)] >> HASH_BITS
        counts = (kinds <= NUMBER_FEATURE).astype(np.float32) + (kinds == LONG_WORD_FEATURE)
        words = self._vectors.select_rows(distinct_rows)._replace(values=np.sqrt(counts))
        return np.rint(words.compute_dot_products(*inverse))

    def find_neighbors(self, rows: IndexArray) -> NeighborPairs:
        """For each of the ascending `rows`, at most one neighbor per family and per set of twins."""
        feature_count = int(self._vectors.lengths[rows].sum())
        chunks = np.array_split(rows, min(_MAX_CHUNKS, 1 + feature_count // _MIN_CHUNK_FEATURES))
        find_chunk_neighbors = partial(self._find_chunk_neighbors, self._build_postings(rows))
        columns = zip(*map_in_parallel(find_chunk_neighbors, chunks), strict=True)
        return NeighborPairs._make(map(np.concatenate, columns))

    def _build_postings(self, rows: IndexArray) -> SparseMatrix:
        """The transposed vectors, in only the columns that a search for `rows` can look up."""
        is_used = np.zeros(len(self._column_sizes), bool)
        is_used[self._vectors.columns.take(self._vectors.get_entry_indexes(rows))] = True
        is_used &= self._column_sizes <= self._lookups
        is_used[UNSHARED_COLUMN] = False
        return self._vectors.select_entries(is_used.take(self._vectors.columns)).transpose(len(is_used))

    def _find_chunk_neighbors(self, postings: SparseMatrix, rows: IndexArray) -> NeighborPairs:
        batch_count = 1 + len(rows) * min(self._lookups, 20 * self.size) // _LOOKUP_BATCH_SIZE
        candidates = [self._find_candidates(postings, batch) for batch in np.array_split(rows, batch_count)]
        rows, other_rows = map(np.concatenate, zip(*candidates, strict=True))
        number_distances = self._compute_number_distances(rows, other_rows)
        similarities = self._vectors.compute_dot_products(rows, other_rows)
        similarities[number_distances > 0] *= NUMBER_MISMATCH_FACTOR
        order = np.lexsort((-similarities, rows))
        return NeighborPairs(rows[order], other_rows[order], similarities[order], number_distances[order])

    def _compute_number_distances(self, rows: IndexArray, other_rows: IndexArray) -> ScoreArray:
        shared = self._numbers.compute_dot_products(rows, other_rows)
        union = self._numbers.lengths[rows] + self._numbers.lengths[other_rows] - shared
        distances: ScoreArray = (union - shared) / union.clip(1)
        return distances

    def _find_candidates(self, postings: SparseMatrix, batch: IndexArray) -> tuple[IndexArray, IndexArray]:
        other_rows, overlaps = self._compute_overlaps(self._select_rarest_features(batch), postings)
        distances = (_OVERLAP_SCALE - overlaps).clip(0) * _MAX_DISTANCE >> _OVERLAP_BITS
        packed = distances << _LOW_BITS | other_rows
        # Enough cells to leave `_MAX_CANDIDATES`, even if every related case is among them.
        if (width := _MAX_CANDIDATES + self._related_counts[batch].max(initial=0)) < packed.shape[1]:
            packed.partition(width)
            packed = packed[:, :width].copy()
        other_rows = packed & _LOW_MASK
        for groups in self._groupings:
            packed[groups.take(other_rows) == groups[batch, None]] = _MAX_DISTANCE << _LOW_BITS | self.size
        packed.sort()
        candidates = packed[:, :_MAX_CANDIDATES] & _LOW_MASK
        for groups in self._groupings:
            candidates[find_repeated_cells(groups.take(candidates))] = self.size
        is_selected = candidates < self.size
        is_selected &= is_selected.cumsum(axis=1) <= MAX_NEIGHBORS
        return np.repeat(batch, is_selected.sum(axis=1)), candidates[is_selected]

    def _select_rarest_features(self, batch: IndexArray) -> SparseMatrix:
        """The vectors of `batch`, reduced to their rarest shared features, within the limit of lookups."""
        vectors = self._vectors.select_rows(batch)
        is_unshared = vectors.columns == UNSHARED_COLUMN
        budgets = self._lookups - vectors.sum_rows(is_unshared.astype(np.float32)).astype(np.int64)
        query = vectors.select_entries(
            ~is_unshared & (self._column_sizes.take(vectors.columns) <= self._lookups)
        )
        costs = self._column_sizes.take(query.columns)
        rows = np.repeat(np.arange(len(batch)), query.lengths)
        _, order = sort_with_order(rows * (self._lookups + 1) + costs)
        totals = np.concatenate([[0], np.cumsum(costs[order])])
        is_selected = np.empty(len(order), bool)
        is_selected[order] = totals[1:] <= (totals[query.starts] + budgets)[rows]
        return query.select_entries(is_selected & (query.values > 0))

    def _compute_overlaps(self, query: SparseMatrix, postings: SparseMatrix) -> tuple[IndexArray, IndexArray]:
        """The product of `query` and `postings`, as matrices of other rows and of their overlaps.

        Each has a row for each row of `query`. Unused cells have the row `self.size` and no overlap.
        """
        hits = postings.select_rows(query.columns.astype(np.int64))
        products = hits.values * np.repeat(query.values * _OVERLAP_SCALE, hits.lengths)
        hit_counts = np.diff(np.append(hits.starts, len(products))[query.starts], append=len(products))
        # Sorting each row of a padded matrix is twice as fast as sorting all hits together.
        is_hit = np.arange(hit_counts.max(initial=_MAX_CANDIDATES)) < hit_counts[:, None]
        packed = np.full(is_hit.shape, self.size << _LOW_BITS)
        packed[is_hit] = hits.columns.astype(np.int64) << _LOW_BITS | products.astype(np.int32)
        packed.sort()
        other_rows, overlaps = packed >> _LOW_BITS, packed & _LOW_MASK
        is_hit[:, 1:] &= other_rows[:, 1:] == other_rows[:, :-1]
        is_hit[:, 0] = False
        repeats, cells = np.flatnonzero(is_hit), overlaps.ravel()
        starts = find_run_starts(repeats - np.arange(len(repeats)))
        cells[repeats[starts] - 1] += np.add.reduceat(cells[repeats], starts)
        cells[repeats], other_rows.ravel()[repeats] = 0, self.size
        return other_rows, overlaps
