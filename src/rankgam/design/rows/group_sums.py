"""Sums over the rows that have the same group key."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from rankgam.arrays import Floats
from rankgam.design.rows.chunk import Chunk
from rankgam.design.rows.duplicates import HASH_MULTIPLIER
from rankgam.design.rows.sums import Rows, RowValues
from rankgam.design.terms.random_effects import ColumnValues
from rankgam.limits import MAX_GROUP_EFFECTS

# Partial sums are merged once they have more keys than this, and over twice as many as the last
# merge left. That amortises the cost of merging.
MAX_UNMERGED_KEYS = 200_000

# Returns each row's group key from the table's columns, or NaN for a row that is in no group.
KeyFunction = Callable[[ColumnValues], Floats]


@dataclass(frozen=True, eq=False)
class GroupSums:
    """Sums of the weights w and the values v in each group with positive weight.

    `keys` is sorted. The other fields are the number of rows and the sums of `w`, `w^2`, `w v` and
    `(w v)^2`. All are empty if merging found more than `MAX_GROUP_EFFECTS` groups.
    """

    keys: Floats
    row_counts: Floats
    weight_sums: Floats
    squared_weight_sums: Floats
    value_sums: Floats
    squared_value_sums: Floats


@dataclass(frozen=True, eq=False)
class _PartialSums:
    """For each key function, the tables of sums still to be merged, or None after too many keys.

    A table has a column for each key, and a row for each field of `GroupSums`.
    """

    tables: list[list[Floats] | None]

    def __add__(self, other: _PartialSums) -> _PartialSums:
        tables: list[list[Floats] | None] = []
        for first, second in zip(self.tables, other.tables, strict=True):
            if first and second:
                max_keys = max(MAX_UNMERGED_KEYS, 2 * first[0].shape[1])
                tables.append(_merge_tables(first + second, max_keys))
            else:
                tables.append(None)
        return _PartialSums(tables)


def compute_group_sums(
    rows: Rows, key_functions: Sequence[KeyFunction], compute_values: RowValues
) -> list[GroupSums]:
    """Return the sums of `compute_values` for each of `key_functions`, in one pass over `rows`."""

    def sum_chunk(chunk: Chunk) -> _PartialSums:
        weights = chunk.weights
        weighted = weights * compute_values(chunk)
        summands = [1.0 * (weights > 0), weights, weights**2, weighted, weighted**2]
        return _PartialSums(
            [[_sum_by_key(get_keys(chunk.raw_columns), summands)] for get_keys in key_functions]
        )

    results = []
    for tables in rows.sum_chunks(sum_chunk).tables:
        merged = _merge_tables(tables, 0) if tables else None
        table = merged[0] if merged else np.empty((6, 0))
        order = table[0].argsort()
        has_rows = table[1, order] > 0
        results.append(GroupSums(*table[:, order[has_rows]]))
    return results


def subsample_keys(get_keys: KeyFunction, fraction: float, columns: ColumnValues) -> Floats:
    """Return `get_keys(columns)`, with NaN for all but about `fraction` of the distinct keys.

    A key's hash decides, so every chunk keeps the same groups.
    """
    keys = get_keys(columns)
    hashes = (keys.view(np.uint64) * HASH_MULTIPLIER) >> np.uint64(40)  # the top 24 bits
    return np.where(hashes < fraction * 2**24, keys, np.nan)


def _sum_by_key(keys: Floats, summands: Sequence[Floats]) -> Floats:
    """Return a table of the distinct `keys` other than NaN, above the sums of each summand."""
    if (is_missing := np.isnan(keys)).any():
        rows = (~is_missing).nonzero()[0]
        keys = keys[rows]
        summands = [summand[rows] for summand in summands]
    codes, distinct = pd.factorize(keys)
    sums = [np.bincount(codes, summand, len(distinct)) for summand in summands]
    return np.stack([distinct, *sums])


def _merge_tables(tables: list[Floats], max_keys: int) -> list[Floats] | None:
    """Merge `tables` into one if they have more than `max_keys` keys in total.

    Return None if the merged table has more than `MAX_GROUP_EFFECTS` keys.
    """
    if len(tables) < 2 or sum(table.shape[1] for table in tables) <= max_keys:
        return tables
    keys, *summands = np.hstack(tables)
    merged = _sum_by_key(keys, summands)
    return [merged] if merged.shape[1] <= MAX_GROUP_EFFECTS else None
