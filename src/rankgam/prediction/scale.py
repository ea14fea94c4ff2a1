"""The error scale and the quantiles of the response along one covariate."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtri

from rankgam.arrays import Floats
from rankgam.prediction.effects import build_effect_grid
from rankgam.prediction.estimates import EffectEstimates, decode_values
from rankgam.prediction.predictor import compute_response_quantile

DEFAULT_CENTILES = (0.03, 0.1, 0.25, 0.5, 0.75, 0.9, 0.97)  # those of a growth chart


def build_centile_table(
    estimates: EffectEstimates, name: str, quantile_levels: list[float], at: Any
) -> pd.DataFrame:
    """Return the response's quantiles at the values `at` of the covariate `name`.

    They hold at any time, so the fitted series count as error.
    """
    results = estimates.results
    user_values, linear_predictor, scales = _predict_on_grid(estimates, name, at)
    series_variance = sum(np.mean(series.effects**2) for series in results.series)
    columns = {}
    for level in quantile_levels:
        added_square = series_variance * (ndtri(level) - ndtri(results.options.quantile)) ** 2
        columns[level] = compute_response_quantile(
            results, level, linear_predictor, scales, added_square
        )
    return pd.DataFrame(columns, index=pd.Index(user_values, name=name))


def build_scale_table(estimates: EffectEstimates, name: str, at: Any) -> pd.DataFrame:
    """Return the errors' robust standard deviation at the values `at` of the covariate `name`."""
    user_values, _, scales = _predict_on_grid(estimates, name, at)
    return pd.DataFrame({"value": user_values, "spread": estimates.results.noise.scale * scales})


def build_scale_range_table(estimates: EffectEstimates) -> pd.DataFrame:
    """Return the range of the errors' standard deviation along each term of the scale model."""
    results = estimates.results
    names = [results.effects[term.column].column.name for term in results.noise.parts]
    records = []
    for name in names:
        deviations = results.noise.scale * _predict_on_grid(estimates, name, None)[2]
        records.append((deviations.min(), deviations.max(), deviations.max() / deviations.min()))
    index = pd.Index(names, name="covariate")
    return pd.DataFrame(records, index, ["least", "greatest", "ratio"], float)


def _predict_on_grid(estimates: EffectEstimates, name: str, at: Any) -> tuple[Any, Floats, Floats]:
    """Return the values `at`, or a default grid, with the linear predictor and scale at each."""
    estimate = estimates.get_by_name(name)
    values = build_effect_grid(estimate) if at is None else estimate.encode_and_check_range(at)
    linear_predictor, scales = predict_along_covariate(estimates, name, values)
    return decode_values(estimate.effect.column, values), linear_predictor, scales


def predict_along_covariate(
    estimates: EffectEstimates, name: str, values: Floats
) -> tuple[Floats, Floats]:
    """Return the linear predictor and the relative scale at the encoded `values` of `name`.

    The effects of all other covariates are at their mean, zero.
    """
    noise = estimates.results.noise
    column_index = estimates.get_column_index(name)
    estimate = estimates.get_by_index(column_index)
    log_scale_effects = 0 * values
    for fitted_term in noise.parts:
        if fitted_term.column == column_index:
            design = fitted_term.term.evaluate(fitted_term.term.to_positions(values))
            log_scale_effects = log_scale_effects + design.dot(fitted_term.coefficients)
    effects, _ = estimate.evaluate_combinations(estimate.build_design_matrix(values))
    scales = np.exp(np.clip(noise.log_spread + log_scale_effects, *noise.bounds))
    return estimates.results.intercept + effects, scales
