"""Residuals, leverages and outlier flags for each observation."""

import numpy as np
import pandas as pd

from rankgam.arrays import Bools, Floats
from rankgam.data.names import require_column
from rankgam.data.schema import read_numeric_values
from rankgam.prediction.new_rows import NewRows
from rankgam.prediction.predictor import Predictor
from rankgam.results import Results

OUTLIER_FLAG_THRESHOLD = 3.5  # robust standard deviations: one normal error in 2,000 lies further
LEVERAGE_FLAG_RATIO = 3.0  # times the mean leverage: the usual 3p/n rule
DISTANT_RANGE_FRACTION = 0.3  # of a column's range: the distance at which a fit isolates a value
MIN_EXCLUDED_RESIDUAL = 1.5  # robust standard deviations; a fit excludes no row within 2


def build_diagnostic_table(predictor: Predictor, rows: NewRows) -> pd.DataFrame:
    """Return the table of `Model.diagnostics`, without the `rows` that have no residual."""
    results, frame = rows.results, rows.frame
    require_column(results.response.source, frame.columns.tolist(), "response")
    observed, _ = read_numeric_values(frame[results.response.source], results.response)
    linear_predictor = predictor.predict_link(rows)
    row_scales = np.nan_to_num(predictor.predict_scale(rows), nan=1.0)
    fitted = results.link.inverse_transform(linear_predictor)

    residuals = compute_link_residuals(results, observed, linear_predictor, row_scales)
    if results.options.quantile != 0.5:  # outliers are measured from the median
        residuals -= row_scales * results.noise.interpolate_quantile(0.5, linear_predictor)
    error_variances = (results.noise.scale * row_scales) ** 2
    standardized = residuals / np.sqrt(error_variances + predictor.compute_latent_variances(rows))

    leverages = predictor.compute_leverages(rows)
    has_residual = ~np.isnan(standardized)
    is_excluded = _find_excluded_rows(rows, standardized)
    is_used = has_residual & ~is_excluded
    mean_leverage = leverages.mean(where=is_used) if is_used.any() else 0.0
    has_high_leverage = leverages > LEVERAGE_FLAG_RATIO * mean_leverage
    columns = {
        "observed": observed.copy(),  # it may be a view of the user's frame
        "fitted": fitted,
        "residual": observed - fitted,
        "standardized": standardized,
        "leverage": leverages,
        "outlier": np.abs(standardized) > OUTLIER_FLAG_THRESHOLD,
        "high_leverage": has_high_leverage | _find_leverage_cluster_rows(rows),
        "set_aside": is_excluded,
    }
    table = pd.DataFrame(columns, index=frame.index, copy=False)
    return table if has_residual.all() else table[has_residual]


def _find_leverage_cluster_rows(rows: NewRows) -> Bools:
    """Return which `rows` lie within the range of one of the fit's leverage clusters."""
    facts, is_in_cluster = rows.results.facts, np.zeros(len(rows), dtype=bool)
    for name, *_ in facts.groups_apart:
        values = rows.get_values(rows.results.find_column_index(name) or 0)
        is_in_cluster |= facts.mark_cluster_values(name, values)
    return is_in_cluster


def _find_excluded_rows(rows: NewRows, standardized: Floats) -> Bools:
    """Return which `rows` the fit excluded, or lie as far out in a column as those that it did.

    The model lists excluded rows by their index in the training table. The list applies only if
    every row in it is still out of range or has a large `standardized` residual.
    """
    results, facts = rows.results, rows.results.facts
    is_outside, is_distant = np.zeros((2, len(rows)), dtype=bool)
    for index, effect in enumerate(results.effects):
        if effect.extent and any(name == effect.column.name for _, name in facts.set_aside):
            low, high = effect.extent
            values = rows.get_values(index)
            distances = np.maximum(low - values, values - high)
            distances[facts.mark_cluster_values(effect.column.name, values)] = 0
            is_outside |= distances > 0
            is_distant |= distances > DISTANT_RANGE_FRACTION * (high - low)
    listed = [row for row, _ in facts.set_aside]
    is_outlying = is_outside | (np.abs(standardized) > MIN_EXCLUDED_RESIDUAL)
    if len(rows) != facts.rows or not is_outlying[listed].all():
        return is_distant
    is_excluded = is_outside & (facts.rows_set_aside > len(set(listed)))  # too many to be listed
    is_excluded[listed] = True
    return is_excluded


def compute_link_residuals(
    results: Results, observed: Floats, linear_predictor: Floats, row_scales: Floats
) -> Floats:
    """Return the residuals of the `observed` responses on the link scale.

    A censored row gets the median of the error distribution beyond its censoring limit.
    """
    link_values = results.link.transform(observed)
    residuals = link_values - linear_predictor
    censoring = results.link.compute_censoring_indicators(link_values)
    if censoring is None:
        return residuals
    levels = results.noise.shares
    quantiles = results.noise.quantiles.mean(axis=0)
    tail_levels = (np.interp(residuals / row_scales, quantiles, levels) + (censoring > 0)) / 2
    tail_medians = row_scales * np.interp(tail_levels, levels, quantiles)
    return np.where(censoring * (tail_medians - residuals) > 0, tail_medians, residuals)
