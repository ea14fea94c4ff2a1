"""High-leverage rows, which are excluded from selection and then tested against the fit."""

from collections.abc import Set
from dataclasses import dataclass, replace

import numpy as np

from rankgam.arrays import Floats, Ints
from rankgam.design.rows.chunk import Chunk
from rankgam.design.rows.linear_predictor import LinearPredictor
from rankgam.design.terms.basis import MAX_TAIL_OFFSET

# A high-leverage row is an outlier if its absolute studentised residual exceeds this.
OUTLIER_THRESHOLD = 3.5
# The threshold if its covariate looks mistyped: the term's average effect fits the row better.
MISTYPED_VALUE_THRESHOLD = 2.0
# The number of excluded rows whose indices a model stores.
MAX_RECORDED_EXCLUSIONS = 100


def mark_high_leverage_rows(chunk: Chunk, span: tuple[int, float, float]) -> Chunk:
    """Return `chunk` with the rows in `span` added to its high-leverage rows.

    A span `(term_id, low, high)` is an open interval of observed positions in that term.
    """
    term_id, low, high = span
    is_marked = (low < chunk.positions[term_id]) & (chunk.positions[term_id] < high)
    is_marked[chunk.missing_rows.get(term_id, slice(0))] = False
    if not is_marked.any():
        return chunk
    is_marked[chunk.high_leverage_rows.get(term_id, slice(0))] = True
    marked = {term_id: is_marked.nonzero()[0]}
    return replace(chunk, high_leverage_rows=chunk.high_leverage_rows | marked)


def exclude_high_leverage_rows(chunk: Chunk, term_ids: Set[int]) -> Chunk:
    """Return `chunk` with zero weight for the rows that have high leverage in any of `term_ids`."""
    rows_by_term = chunk.high_leverage_rows
    return _exclude_rows(
        chunk, [rows_by_term[term_id] for term_id in rows_by_term.keys() & term_ids]
    )


def unclip_and_downweight(chunk: Chunk) -> Chunk:
    """Return `chunk` with unclipped positions, and its high-leverage rows downweighted.

    None of those rows then contributes more to the Gram matrix than an ordinary row. Unlike
    clipping, weights preserve an exact linear relation among the columns.
    """
    if not chunk.high_leverage_rows:
        return chunk
    weights = chunk.weights.copy()
    for term_id, rows in chunk.high_leverage_rows.items():
        distances = np.abs(chunk.positions[term_id, rows].astype(float))
        weights[rows] *= (distances < MAX_TAIL_OFFSET / 4) / np.maximum(distances, 1) ** 2
    max_extrapolation = np.full(len(chunk.max_extrapolation), MAX_TAIL_OFFSET)
    return replace(chunk, weights=weights, max_extrapolation=max_extrapolation)


def _exclude_rows(chunk: Chunk, row_sets: list[Ints]) -> Chunk:
    """Return `chunk` with zero weight for the rows in any of `row_sets`."""
    if not row_sets:
        return chunk
    weights = chunk.weights.copy()
    weights[np.concatenate(row_sets)] = 0
    return replace(chunk, weights=weights)


@dataclass(frozen=True)
class ExcludedRows:
    """The `count` of excluded rows, and `(row index in the table, term id)` for the first ones."""

    count: int = 0
    first_rows: tuple[tuple[int, int], ...] = ()

    def __add__(self, other: ExcludedRows) -> ExcludedRows:
        first_rows = (self.first_rows + other.first_rows)[:MAX_RECORDED_EXCLUSIONS]
        return ExcludedRows(self.count + other.count, first_rows)


@dataclass(frozen=True, eq=False)
class LeverageScreen:
    """An outlier test for high-leverage rows, against the fit of the other rows.

    That fit has the linear `predictor`, the `covariance` of its coefficients, the error `scale`
    and the `random_effect_variances`, which are empty without random effects.
    """

    predictor: LinearPredictor
    covariance: Floats
    scale: float
    random_effect_variances: Floats

    def compute_studentized_residuals(self, chunk: Chunk) -> Floats:
        """Return each row's residual divided by `sqrt(error variance + variance of its fit)`."""
        chunk = self._unclip_positions(chunk)
        variances = np.abs(self.predictor.design.compute_row_variances(chunk, self.covariance))
        if effect_count := len(self.random_effect_variances):
            squared_design = chunk.build_random_design(effect_count).power(2)
            variances = variances + squared_design @ self.random_effect_variances
        if chunk.row_scales is not None:
            variances = variances / chunk.row_scales**2
        return self.predictor.compute_censored_residuals(chunk) / np.sqrt(self.scale**2 + variances)

    def find_outliers(self, chunk: Chunk) -> dict[int, Ints]:
        """Return the high-leverage rows that fail the test, by the id of a term in the model."""
        outliers = {}
        for term_id, rows in sorted(chunk.high_leverage_rows.items()):
            if term_id not in self.predictor.design.bases:
                continue
            tested = self._unclip_positions(chunk).take_rows(rows)
            residuals = self.predictor.compute_residuals(tested)
            if tested.row_scales is not None:
                residuals = residuals * tested.row_scales
            term_values = self.predictor.extract_term(term_id).compute_values(tested)
            looks_mistyped = np.abs(residuals + term_values) < np.abs(residuals)
            thresholds = np.where(looks_mistyped, MISTYPED_VALUE_THRESHOLD, OUTLIER_THRESHOLD)
            is_outlier = np.abs(self.compute_studentized_residuals(tested)) > thresholds
            if is_outlier.any():
                outliers[term_id] = rows[is_outlier]
        return outliers

    def list_outliers(self, chunk: Chunk) -> ExcludedRows:
        """Return the record of the outliers in `chunk`, in row order."""
        outliers = self.find_outliers(chunk)
        entries = sorted((row, term_id) for term_id, rows in outliers.items() for row in rows)
        first_rows = tuple(
            (int(chunk.row_indices[row]), term_id)
            for row, term_id in entries[:MAX_RECORDED_EXCLUSIONS]
        )
        return ExcludedRows(len({row for row, _ in entries}), first_rows)

    def exclude_outliers(self, chunk: Chunk) -> Chunk:
        """Return `chunk` with zero weight for the outliers, and the other rows unclipped."""
        outliers = self.find_outliers(chunk)
        return _exclude_rows(self._unclip_positions(chunk), list(outliers.values()))

    def _unclip_positions(self, chunk: Chunk) -> Chunk:
        """Return `chunk` with no limit on extrapolation for the predictor's main effects."""
        max_extrapolation = chunk.max_extrapolation.copy()
        max_extrapolation[list(self.predictor.design.main_effects)] = MAX_TAIL_OFFSET
        return replace(chunk, max_extrapolation=max_extrapolation)
