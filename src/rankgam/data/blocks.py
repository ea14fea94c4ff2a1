"""The `Block`, which holds rows of a table as NumPy arrays, and its construction from a frame."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from rankgam.arrays import Bools, Floats, Ints
from rankgam.data.columns import ColumnKind, encode_factor
from rankgam.data.cycles import CYCLE_PERIODS
from rankgam.data.formula import Variable
from rankgam.data.names import quote_value
from rankgam.data.schema import TIME_COLUMN_INDEX, Schema, read_factor_values, read_numeric_values
from rankgam.errors import InputError
from rankgam.limits import MAX_LEVELS

RESPONSE_INDEX = -1  # the column index for which `Block.get_values` returns the response


@dataclass(frozen=True, eq=False)
class Block:
    """Rows of a table, as arrays with one entry per row.

    `columns` is keyed by the column's index in the schema, or by `TIME_COLUMN_INDEX`. A factor is
    stored as integer codes into its entry of `levels`. `clusters` holds hashes of the cluster
    labels, and `row_indices` the index of each row in the table.

    `is_usable` marks the rows that have every required value and a positive weight; None means
    all rows. Only the `incomplete_columns` may contain NaN in usable rows.
    """

    response: Floats
    columns: dict[int, NDArray[Any]]
    levels: dict[int, list[str]]
    weights: Floats | None
    clusters: Ints | None
    is_usable: Bools | None
    row_indices: Ints | range
    incomplete_columns: frozenset[int]

    def __len__(self) -> int:
        return len(self.response)

    def get_values(self, column_index: int) -> Floats:
        """Return a column, or the response, as a contiguous read-only float64 array.

        pandas returns read-only views, so the Numba kernels are compiled for that type alone.
        """
        column = self.response if column_index == RESPONSE_INDEX else self.columns[column_index]
        values = np.ascontiguousarray(column, dtype=float).view()
        values.flags.writeable = False
        return values

    def get_observed_values(self, column_index: int) -> tuple[Floats, Floats | None]:
        """Return the non-missing values of a column, and the weights of their rows."""
        values = self.get_values(column_index)
        if column_index not in self.incomplete_columns:
            return values, self.weights
        is_observed = ~np.isnan(values)
        weights = None if self.weights is None else self.weights[is_observed]
        return values[is_observed], weights

    def take_rows(self, rows: slice | Ints) -> Block:
        """Return the `rows`, which are indexed from the start of this block."""

        def take_values(values: Any) -> Any:
            return None if values is None else values[rows]

        if isinstance(self.row_indices, range) and not isinstance(rows, slice):
            row_indices = self.row_indices.start + rows
        else:
            row_indices = take_values(self.row_indices)
        return Block(
            response=self.response[rows],
            columns={index: values[rows] for index, values in self.columns.items()},
            levels=self.levels,
            weights=take_values(self.weights),
            clusters=take_values(self.clusters),
            is_usable=take_values(self.is_usable),
            row_indices=row_indices,
            incomplete_columns=self.incomplete_columns,
        )

    def drop_unusable_rows(self) -> Block:
        """Return the rows that `is_usable` marks."""
        if self.is_usable is None:
            return self
        return replace(self.take_rows(self.is_usable.nonzero()[0]), is_usable=None)

    def recode_factors(self, levels: dict[int, list[str]]) -> Block:
        """Return the usable rows, with factor codes that index `levels`, the whole table's."""
        block = self.drop_unusable_rows()
        columns = dict(block.columns)
        for index, block_levels in self.levels.items():
            if block_levels != levels[index]:
                new_codes = pd.Index(levels[index]).get_indexer(pd.Index(block_levels))
                columns[index] = new_codes.astype(np.int32)[columns[index]]
        return replace(block, columns=columns, levels=levels)


def concatenate_blocks(blocks: Sequence[Block]) -> Block:
    """Concatenate the rows of `blocks`, which must be results of `Block.recode_factors`."""

    def concatenate_field(field: str) -> Any:
        arrays = [getattr(block, field) for block in blocks]
        if arrays[0] is None:
            return None
        # NumPy would convert an empty range to float64, and promote the row indices with it.
        return np.concatenate([array for array in arrays if len(array)] or arrays)

    return Block(
        response=concatenate_field("response"),
        columns={
            index: np.concatenate([block.columns[index] for block in blocks])
            for index in blocks[0].columns
        },
        levels=blocks[0].levels,
        weights=concatenate_field("weights"),
        clusters=concatenate_field("clusters"),
        is_usable=None,
        row_indices=concatenate_field("row_indices"),
        incomplete_columns=frozenset().union(*(block.incomplete_columns for block in blocks)),
    )


def read_block(frame: pd.DataFrame, schema: Schema) -> tuple[Block, dict[str, int]]:
    """Return the columns of `frame` that `schema` uses, and missing-value counts by column name.

    Complete columns have no count.
    """
    missing_counts: dict[str, int] = {}
    unusable_masks: list[Bools] = []
    # A row with a missing time stays usable, but belongs to no autocorrelated series.
    incomplete_columns = {TIME_COLUMN_INDEX}

    def read_variable(
        variable: Variable, kind: ColumnKind = "number", column_index: int | None = None
    ) -> NDArray[Any]:
        series = frame[variable.source]
        values, has_missing = read_numeric_values(series, variable, kind)
        if has_missing:
            is_missing = np.isnan(values)
            if variable.transform not in CYCLE_PERIODS:  # a cycle is counted under its date
                missing_counts[variable.name] = int(is_missing.sum())
            if column_index is not None and schema.keeps_missing:
                incomplete_columns.add(column_index)
            else:
                unusable_masks.append(is_missing)
        is_numpy_numeric = isinstance(series.dtype, np.dtype) and series.dtype.kind in "fiu"
        # A view of a float32 or integer column avoids retaining a float64 copy of the table.
        return series.to_numpy() if is_numpy_numeric and variable.transform is None else values

    response = np.asarray(read_variable(schema.response), dtype=float)
    columns: dict[int, NDArray[Any]] = {}
    levels: dict[int, list[str]] = {}
    for index, column in enumerate(schema.columns):
        if column.kind == "factor":
            codes, levels[index] = encode_factor(read_factor_values(frame, column))
            check_level_count(column.name, len(levels[index]))
            columns[index] = codes.astype(np.int32)
        elif column.kind != "ignored":
            columns[index] = read_variable(column.variable, column.kind, index)
    if (time := schema.external_time_column) is not None:
        times, _ = read_numeric_values(frame[time.name], time.variable, time.kind)
        columns[TIME_COLUMN_INDEX] = times

    weights = None
    if schema.weights is not None:
        weights = np.asarray(read_variable(Variable(schema.weights, schema.weights)), dtype=float)
        _check_nonnegative_weights(weights, frame.index, schema.weights)
        if schema.weight_type == "precision":  # the score of a standardised row has weight sqrt(w)
            weights = np.sqrt(weights)
        if not weights.all():
            unusable_masks.append(weights == 0)

    clusters = None
    if schema.cluster is not None:
        codes, labels = pd.factorize(frame[schema.cluster])
        clusters = np.append(_hash_labels(labels), np.uint64(0))[codes]
        if (is_missing := codes < 0).any():
            missing_counts[schema.cluster] = int(is_missing.sum())
            unusable_masks.append(is_missing)

    block = Block(
        response=response,
        columns=columns,
        levels=levels,
        weights=weights,
        clusters=clusters,
        is_usable=~np.logical_or.reduce(unusable_masks) if unusable_masks else None,
        row_indices=range(len(frame)),
        incomplete_columns=frozenset(incomplete_columns),
    )
    return block, missing_counts


def check_level_count(name: str, level_count: int) -> None:
    """Raise `InputError` if the factor `name` has more than `MAX_LEVELS` levels."""
    if level_count > MAX_LEVELS:
        raise InputError(
            f"Column {quote_value(name)} has {level_count:,} levels; the limit is {MAX_LEVELS:,}. "
            "Merge its rare levels, name it in exclude, or use it as the cluster."
        )


def _hash_labels(labels: Any) -> Ints:
    """Return a 64-bit hash of each cluster label.

    Equal numbers have equal hashes whatever their dtype, because a missing value turns the
    integers of one partition into floats or objects.
    """
    values = pd.Index(np.asarray(labels)).infer_objects().to_numpy()
    if values.dtype.kind == "f":
        is_integer = (np.abs(values) < 2.0**63) & (values == np.floor(values))
        integers = np.where(is_integer, values, 0).astype(np.int64)
        values = np.where(is_integer, integers, values.astype(float).view(np.int64))
    return pd.util.hash_array(values.astype(np.int64) if values.dtype.kind in "iub" else values)


def _check_nonnegative_weights(weights: Floats, row_labels: pd.Index, name: str) -> None:
    if (is_negative := weights < 0).any():
        row = int(is_negative.argmax())
        raise InputError(
            f"The weights ({quote_value(name)}) have the negative value {weights[row]:g} in row "
            f"{row_labels[row]}. Correct it, or set it to 0 to leave the row out."
        )
