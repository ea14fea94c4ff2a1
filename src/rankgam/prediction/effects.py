"""Effects with confidence bands, contrasts and coefficients."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtr

from rankgam.arrays import Floats
from rankgam.data.formula import TRANSFORMS
from rankgam.data.names import quote_value
from rankgam.data.schema import Column
from rankgam.design.terms.basis import SplineBasis
from rankgam.errors import InputError
from rankgam.prediction.added_interactions import estimate_with_interactions
from rankgam.prediction.estimates import (
    INFERENCE_COLUMNS,
    LAST_KNOT_INSET,
    EffectEstimate,
    EffectEstimates,
    compute_t_critical_value,
    compute_t_inference,
    decode_values,
    encode_values,
    uses_source_units,
)
from rankgam.prediction.groups import build_group_labels, estimate_group_effects
from rankgam.results import GroupEffects, Results

EFFECT_GRID_POINTS = 101  # steps of 1% of the range
TUBE_POINTS_PER_INTERVAL = 20  # to measure the length of the curve's path on the unit sphere


def build_effect_grid(estimate: EffectEstimate) -> Floats:
    """Return a factor's level indexes, or evenly spaced values over a covariate's range."""
    basis = estimate.bases[0]
    if not isinstance(basis, SplineBasis):
        return np.arange(len(estimate.effect.column.levels), dtype=float)
    extent = estimate.effect.extent or (-np.inf, np.inf)
    low, high = np.clip(basis.edges[[0, -1]], *extent)
    return np.linspace(low, high, EFFECT_GRID_POINTS)


def build_effect_table(
    estimate: EffectEstimate, at: Any, level: float, simultaneous: bool, slope: bool
) -> pd.DataFrame:
    """Return the table of `Model.effect` for one `estimate`."""
    column = estimate.effect.column
    _reject_factor_slope(column, slope)
    values = build_effect_grid(estimate) if at is None else estimate.encode_and_check_range(at)
    user_values = decode_values(column, values)
    design = estimate.build_design_matrix(values, slope)
    if slope and uses_source_units(column):  # the chain rule
        design *= TRANSFORMS[str(column.variable.transform)].derivative(user_values)[:, None]
    effects, std_errors = estimate.evaluate_combinations(design)
    if simultaneous and any(basis.size > 1 for basis in estimate.bases):
        critical_value = _compute_simultaneous_critical_value(estimate, level, slope)
    else:
        critical_value = compute_t_critical_value(estimate.df, level)
    columns = {"value": user_values, "slope" if slope else "effect": effects}
    return pd.DataFrame(columns | build_band_columns(effects, std_errors, critical_value))


def build_group_effect_table(
    results: Results, groups: GroupEffects, at: Any, level: float, simultaneous: bool, slope: bool
) -> pd.DataFrame:
    """Return the table of `Model.effect` for the random intercepts of `groups`."""
    _reject_factor_slope(results.effects[groups.columns[-1]].column, slope)
    indexes = slice(None) if at is None else _find_group_indexes(results, groups, at)
    effects, std_errors = estimate_group_effects(results, groups, indexes)
    if simultaneous:  # Sidak's correction
        level **= 1 / len(groups.keys)
    critical_value = compute_t_critical_value(results.facts.freedom, level)
    labels = np.array(build_group_labels(results, groups), object)
    columns = {"value": labels[indexes], "effect": effects}
    return pd.DataFrame(columns | build_band_columns(effects, std_errors, critical_value))


def _find_group_indexes(results: Results, groups: GroupEffects, labels: Any) -> Any:
    """Return the indexes of the groups with these `labels`. A nested group needs its full label."""
    column = results.effects[groups.columns[-1]].column
    group_column = replace(column, levels=tuple(build_group_labels(results, groups)))
    return encode_values(group_column, labels).astype(int)


def _reject_factor_slope(column: Column, slope: bool) -> None:
    if slope and column.kind == "factor":
        raise InputError(
            f"Column {quote_value(column.name)} is a factor and has no slope. Use contrast."
        )


def build_band_columns(
    effects: Floats, std_errors: Floats, critical_value: float
) -> dict[str, Floats]:
    """Return the columns `std_error`, `lower` and `upper` of a confidence band."""
    half_widths = critical_value * std_errors
    return {"std_error": std_errors, "lower": effects - half_widths, "upper": effects + half_widths}


def _compute_simultaneous_critical_value(
    estimate: EffectEstimate, level: float, slope: bool
) -> float:
    """Return the critical value c of a band with simultaneous coverage `level`.

    A factor uses Sidak's correction over its levels. A smooth uses Hotelling's tube formula,

        1 - level = 2 P(t_df > c) + (length / pi) (1 + c^2 / df)^(-df / 2),

    where `length` is that of the path that the standardised estimate traces on the unit sphere.
    """
    df = estimate.df
    basis = max(estimate.bases, key=lambda basis: basis.interval_count)
    if not isinstance(basis, SplineBasis):
        return compute_t_critical_value(df, level ** (1 / (basis.interval_count - 1)))
    last_position = basis.interval_count - 1 - LAST_KNOT_INSET
    positions = np.linspace(1, last_position, TUBE_POINTS_PER_INTERVAL * basis.interval_count)
    design = estimate.build_design_matrix(basis.to_values(positions), slope)
    _, std_errors = estimate.evaluate_combinations(design)
    adjacent_covariances = np.einsum("ij,ij->i", design[:-1].dot(estimate.covariance), design[1:])
    cosines = np.abs(adjacent_covariances) / np.maximum(std_errors[:-1] * std_errors[1:], 1e-300)
    length = np.arccos(np.minimum(cosines, 1)).sum()
    # The formula decreases in c, so interpolation on a grid inverts it.
    c = np.geomspace(0.01, 1e4, 4000)
    error_rates = 2 * stdtr(df, -c) + length / np.pi * (1 + c**2 / df) ** (-df / 2)
    return float(np.interp(level - 1, -error_rates, c))


def compute_contrast(
    estimates: EffectEstimates, name: str, endpoints: list[Any], level: float, given: Any
) -> pd.Series:
    """Return `INFERENCE_COLUMNS` for the change in the effect of `name` between two `endpoints`.

    `given` maps other covariates to their values. A dropped term or interaction is estimated as if
    it were in the model.
    """
    if not isinstance(given, Mapping) or any(map(pd.api.types.is_list_like, given.values())):
        raise InputError(
            f"given is {quote_value(given)}. Give one value for each name, such as {{'age': 40}}."
        )
    results = estimates.results
    if groups := estimates.find_groups(name):
        start, end = _find_group_indexes(results, groups, endpoints)
        difference, std_error = estimate_group_effects(results, groups, [end], reference=start)
        inference = compute_t_inference(difference, std_error, results.facts.freedom, level)
    else:
        given_values = {
            estimates.get_column_index(other): encode_values(estimates.get_column(other), value)[0]
            for other, value in given.items()
        }
        estimate = estimate_with_interactions(estimates, name, given_values)
        at_start, at_end = estimate.build_design_matrix(estimate.encode_and_check_range(endpoints))
        inference = estimate.compute_inference((at_end - at_start)[None], level)
    return pd.Series(inference[0], index=INFERENCE_COLUMNS, name=name)


def build_coefficient_table(estimates: EffectEstimates, level: float) -> pd.DataFrame:
    """Return the slopes of linear terms, and each factor level's contrast with the first level.

    A factor that was fitted as a random effect is included. Other groupings have no reference level
    and are left out.
    """
    results = estimates.results
    names: list[str] = []
    blocks: list[Floats] = [np.empty((0, len(INFERENCE_COLUMNS)))]
    for fitted_term in results.get_fitted_terms():
        effect, basis = results.effects[fitted_term.column], fitted_term.term
        if effect.label == "linear" and isinstance(basis, SplineBasis):
            names.append(effect.column.name)
            # The extent omits any leverage cluster that has its own slope.
            centre = np.mean(effect.extent or basis.edges, keepdims=True)
            design = basis.compute_derivative().evaluate(basis.to_positions(centre))
        elif effect.label == "factor":
            names += [f"{effect.column.name}[{label}]" for label in effect.column.levels[1:]]
            design = basis.pieces[1:-1] - basis.pieces[0]  # the last row is for unseen levels
        else:
            continue
        blocks.append(estimates.get_by_index(fitted_term.column).compute_inference(design, level))
    for groups in results.groups:
        if groups.in_model and groups.origin == "factor":
            name = results.effects[groups.columns[0]].column.name
            names += [f"{name}[{label}]" for label in build_group_labels(results, groups)[1:]]
            contrasts = estimate_group_effects(results, groups, slice(1, None), reference=0)
            blocks.append(compute_t_inference(*contrasts, results.facts.freedom, level))
    index = pd.Index(names, name="term")
    return pd.DataFrame(np.vstack(blocks), index=index, columns=INFERENCE_COLUMNS)
