"""A set of rows, encoded for the kernels."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from rankgam.arrays import Floats, Ints
from rankgam.design.rows.censoring import NormalComponent

# The fields of `Chunk` that are either None or an array with one entry for each row.
OPTIONAL_CHUNK_FIELDS = (
    "sampling_weights",
    "cluster_indices",
    "row_scales",
    "known_scales",
    "effect_indices",
    "effect_multipliers",
    "censoring",
    "information_fractions",
    "loo_variances",
    "loo_offsets",
    "leverage_offsets",
    "site_offsets",
    "weight_multipliers",
    "offsets",
)


@dataclass(frozen=True, eq=False)
class Chunk:
    """Encoded rows of the table. An optional field is None if the model has no use for it.

    Attributes:
        positions: `[term_id, row]`: the index of the row's knot interval plus its offset in that
            interval, or the index of its level.
        max_extrapolation: `[term_id]`: positions are clipped this far beyond the boundary knots,
            in multiples of the distance between those knots.
        response: The response after the link, centred and divided by a robust scale.
        weights: Each row's sampling weight times the number of rows that it represents.
        row_indices: Each row's index in the table.
        high_leverage_rows: By term id, the rows whose covariate is far from the other values.
        sampling_weights: The part of `weights` that is not a frequency.
        cluster_indices: Each row's cluster, for cluster-robust variances.
        row_scales: The relative scale of each row's error.
        known_scales: The factor of `row_scales` that is known from precision weights.
        effect_indices: `[row, k]`: the indices of the row's random effects.
        effect_multipliers: `[row, k]`: the values that multiply those effects.
        censoring: -1 for a left-censored row, 1 for a right-censored row, and otherwise 0.
        information_fractions: The fraction of each row's Fisher information left by censoring.
        loo_variances: The variance of each row's leave-one-out prediction, over that of its error.
            Expectation propagation sets this field and the next four.
        loo_offsets: What is added to a residual for the leave-one-out residual.
        leverage_offsets: What is added to a residual for the value that it would have at the mean
            leverage, if the response of a censored row were exactly its limit.
        site_offsets: What is added to the response of a censored row for that of its *site*: the
            uncensored row, of weight `information_fractions`, that has the same score.
        normal_errors: The normal part of the standardised residuals that is due to the effects.
        weight_multipliers: Factors of `weights` that apply only while fitting.
        offsets: Values that have been subtracted from `response`.
        missing_rows: By term id, the rows whose covariate is missing. Their positions are imputed.
        raw_columns: The table's columns by column index, if the model may have random effects.
        residual_cache: The last result of `LinearPredictor.compute_residuals`, with its inputs.
    """

    positions: Floats
    max_extrapolation: Floats
    response: Floats
    weights: Floats
    row_indices: Ints | range
    high_leverage_rows: dict[int, Ints]
    sampling_weights: Floats | None = None
    cluster_indices: Ints | None = None
    row_scales: Floats | None = None
    known_scales: Floats | None = None
    effect_indices: Ints | None = None
    effect_multipliers: Floats | None = None
    censoring: Ints | None = None
    information_fractions: Floats | None = None
    loo_variances: Floats | None = None
    loo_offsets: Floats | None = None
    leverage_offsets: Floats | None = None
    site_offsets: Floats | None = None
    normal_errors: NormalComponent | None = None
    weight_multipliers: Floats | None = None
    offsets: Floats | None = None
    missing_rows: dict[int, Ints] = field(default_factory=dict)
    raw_columns: dict[int, Any] = field(default_factory=dict)
    residual_cache: list[Any] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.response)

    def __sizeof__(self) -> int:
        """Return the bytes in the arrays, from which Dask decides when to spill to disk."""
        values = (*vars(self).values(), *self.raw_columns.values())
        return sum(value.nbytes for value in values if isinstance(value, np.ndarray))

    def take_rows(self, rows: Ints) -> Chunk:
        """Return a chunk of the rows with the indices `rows`, in that order."""
        new_indices = np.full(len(self) if self.high_leverage_rows or self.missing_rows else 0, -1)
        if len(new_indices):
            new_indices[rows] = np.arange(len(rows))

        def reindex_rows(rows_by_term: dict[int, Ints]) -> dict[int, Ints]:
            result = {}
            for term_id, old_rows in rows_by_term.items():
                new_rows = new_indices[old_rows]
                if len(new_rows := new_rows[new_rows >= 0]):
                    result[term_id] = new_rows
            return result

        indices = self.row_indices
        optional_fields = {
            name: array[rows]
            for name in OPTIONAL_CHUNK_FIELDS
            if (array := getattr(self, name)) is not None
        }
        return Chunk(
            positions=np.ascontiguousarray(self.positions[:, rows]),
            max_extrapolation=self.max_extrapolation,
            response=self.response[rows],
            weights=self.weights[rows],
            row_indices=indices.start + rows if isinstance(indices, range) else indices[rows],
            high_leverage_rows=reindex_rows(self.high_leverage_rows),
            missing_rows=reindex_rows(self.missing_rows),
            raw_columns={index: column[rows] for index, column in self.raw_columns.items()},
            **optional_fields,
        )

    def get_effect_arrays(self) -> tuple[Ints, Floats]:
        """Return `effect_indices` and `effect_multipliers`, which must have been set."""
        assert self.effect_indices is not None
        assert self.effect_multipliers is not None
        return self.effect_indices, self.effect_multipliers

    def build_random_design(self, effect_count: int, rows: slice = slice(None)) -> Any:
        """Return `rows` of the sparse random-effects design matrix U, of `effect_count` columns."""
        indices, multipliers = self.get_effect_arrays()
        return build_sparse_rows(indices[rows], multipliers[rows], effect_count)

    def compute_variance_weights(self) -> Floats:
        """Return each row's weight in the variance of a weighted sum."""
        if self.sampling_weights is None:
            return self.weights
        return self.weights * self.sampling_weights

    def compute_hessian_weights(self) -> Floats:
        """Return each row's weight in the expected Hessian of the loss."""
        return self.scale_by_information(self.divide_by_scales(self.weights))

    def scale_by_information(self, values: Floats) -> Floats:
        """Return `values` times the fraction of each row's information left by censoring."""
        return values if self.information_fractions is None else values * self.information_fractions

    def with_weight_multipliers(self, multipliers: Floats) -> Chunk:
        """Return the chunk with its sampling weights multiplied, reversibly, by `multipliers`."""

        def multiply_weights(weights: Floats | None) -> Floats:
            return multipliers if weights is None else multipliers * weights

        return replace(
            self,
            weights=multipliers * self.weights,
            sampling_weights=multiply_weights(self.sampling_weights),
            weight_multipliers=multiply_weights(self.weight_multipliers),
        )

    def without_weight_multipliers(self) -> Chunk:
        """Return the chunk with every call of `with_weight_multipliers` undone."""
        if self.weight_multipliers is None:
            return self
        return self.with_weight_multipliers(1 / self.weight_multipliers)

    def without_sites(self) -> Chunk:
        """Return the chunk without the fields that expectation propagation sets."""
        return replace(
            self,
            loo_variances=None,
            loo_offsets=None,
            leverage_offsets=None,
            site_offsets=None,
            normal_errors=None,
        )

    def multiply_by_scales(self, values: Floats) -> Floats:
        """Return `values` times `row_scales`, if there are any."""
        return values if self.row_scales is None else values * self.row_scales

    def divide_by_scales(self, values: Floats) -> Floats:
        """Return `values` divided by `row_scales`, if there are any."""
        return values if self.row_scales is None else values / self.row_scales

    def get_offsets(self) -> Floats | float:
        return 0.0 if self.offsets is None else self.offsets

    def get_observed_weights(self, term_id: int) -> Floats:
        """Return the weights, with 0 for the rows where the covariate of `term_id` is missing."""
        if term_id not in self.missing_rows:
            return self.weights
        weights = self.weights.copy()
        weights[self.missing_rows[term_id]] = 0
        return weights


def concatenate_chunks(chunks: Sequence[Chunk]) -> Chunk:
    """Return one chunk with the rows of all `chunks`, which must come from the same table."""

    def concatenate_field(name: str, axis: int = 0) -> Any:
        arrays = [getattr(chunk, name) for chunk in chunks]
        return None if arrays[0] is None else np.concatenate(arrays, axis=axis)

    def concatenate_row_lists(name: str) -> dict[int, Ints]:
        rows_by_term: dict[int, list[Ints]] = {}
        for start, chunk in zip(accumulate(map(len, chunks), initial=0), chunks, strict=False):
            for term_id, rows in getattr(chunk, name).items():
                rows_by_term.setdefault(term_id, []).append(start + rows)
        return {term_id: np.concatenate(rows) for term_id, rows in rows_by_term.items()}

    return Chunk(
        positions=concatenate_field("positions", axis=1),
        max_extrapolation=chunks[0].max_extrapolation,
        response=concatenate_field("response"),
        weights=concatenate_field("weights"),
        row_indices=concatenate_field("row_indices"),
        high_leverage_rows=concatenate_row_lists("high_leverage_rows"),
        missing_rows=concatenate_row_lists("missing_rows"),
        raw_columns={
            index: np.concatenate([chunk.raw_columns[index] for chunk in chunks])
            for index in chunks[0].raw_columns
        },
        **{name: concatenate_field(name) for name in OPTIONAL_CHUNK_FIELDS},
    )


def build_sparse_rows(column_indices: Ints, values: Floats, column_count: int) -> Any:
    """Return the CSR matrix whose row i has `values[i]` in the columns `column_indices[i]`."""
    row_count, entries_per_row = column_indices.shape
    row_starts = np.arange(row_count + 1, dtype=np.int32) * entries_per_row
    shape = row_count, column_count
    return csr_array((values.ravel(), column_indices.ravel(), row_starts), shape)
