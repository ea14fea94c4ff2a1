"""Predicted random effects, their standard errors, and their variance components."""

from typing import Any

import numpy as np
import pandas as pd

from rankgam.arrays import Floats
from rankgam.data.dates import to_datetimes
from rankgam.data.names import quote_value
from rankgam.errors import InputError
from rankgam.prediction.new_rows import GroupMembership
from rankgam.prediction.redaction import require_levels
from rankgam.results import GroupEffects, Results

INTERCEPT_NAME = "(intercept)"
RESIDUAL_NAME = "(residual)"


def predict_group_effects(groups: GroupEffects, membership: GroupMembership) -> Floats:
    """Return the contribution of `groups` to each row's linear predictor: 0 for an unseen group."""
    indexes, is_seen, design = membership
    return is_seen * (groups.effects[indexes] * design).sum(axis=1)


def compute_group_uncertainty(
    groups: GroupEffects, membership: GroupMembership
) -> tuple[Floats, Floats]:
    """Return each row's loadings on the first fixed coefficients, and its variance given those.

    Both refer to the result of `predict_group_effects`. An unseen group has zero loadings and the
    prior covariance.
    """
    indexes, is_seen, design = membership
    group_loadings = groups.loadings.reshape(*groups.effects.shape, -1)[indexes]
    covariances = np.where(is_seen[:, None], groups.variances[indexes], groups.covariance.ravel())
    outer_products = (design[:, :, None] * design[:, None]).reshape(covariances.shape)
    row_loadings = np.einsum("ij,ijk->ik", is_seen[:, None] * design, group_loadings)
    return row_loadings, (outer_products * covariances).sum(axis=1)


def estimate_group_effects(
    results: Results,
    groups: GroupEffects,
    group_indexes: Any,
    reference: int | None = None,
    effect_index: int = 0,
) -> tuple[Floats, Floats]:
    """Return one random effect of the groups at `group_indexes`, and its standard errors.

    `effect_index` is 0 for the intercept and k for the k-th slope. With a `reference`, the results
    are contrasts with the group of that index.
    """
    group_count = len(groups.keys)
    design = np.tile(np.eye(1 + len(groups.slopes))[effect_index], (group_count, 1))
    all_groups = GroupMembership(np.arange(group_count), np.ones(group_count), design)
    loadings, variances = compute_group_uncertainty(groups, all_groups)
    effects = groups.effects[:, effect_index]
    if reference is not None:
        loadings = loadings - loadings[reference]
        effects = effects - effects[reference]
        variances = (variances + variances[reference]) * (all_groups.indexes != reference)
    loading_count = loadings.shape[1]
    loadings = loadings[group_indexes]
    covariance = results.covariance[:loading_count, :loading_count]
    variances = variances[group_indexes] + (loadings.dot(covariance) * loadings).sum(axis=1)
    return effects[group_indexes], np.sqrt(np.maximum(variances, 0))


def build_group_labels(results: Results, groups: GroupEffects) -> Any:
    """Return each group's number, date or level. A nested group is labelled as "outer/inner"."""
    columns = [results.effects[index].column for index in groups.columns]
    if columns[0].kind != "factor":
        return to_datetimes(groups.keys) if columns[0].kind == "date" else groups.keys
    labels_by_column = []
    for column, stride in zip(columns, groups.strides, strict=True):
        require_levels(column)
        level_indexes = (groups.keys // stride).astype(np.int64) % (len(column.levels) + 1)
        labels_by_column.append(np.array(column.levels, object)[level_indexes])
    return ["/".join(labels) for labels in zip(*labels_by_column, strict=True)]


def build_variance_component_table(results: Results) -> pd.DataFrame:
    """Return the standard deviation of each random effect, and last that of the residuals."""
    records: list[tuple[Any, ...]] = []
    for name, groups in results.get_groups_by_name().items():
        count = len(groups.keys)
        deviations = np.sqrt(groups.covariance.diagonal())
        correlations = groups.covariance[0] / (deviations[0] * deviations)
        records.append((name, INTERCEPT_NAME, count, deviations[0], np.nan, groups.p_value))
        for k, (column_index, _, scale) in enumerate(groups.slopes, 1):
            slope_name = results.effects[column_index].column.name
            records.append(
                (name, slope_name, count, deviations[k] / scale, correlations[k], np.nan)
            )
    if records:
        records.append(
            (RESIDUAL_NAME, "", results.facts.rows_used, results.noise.within_scale, np.nan, np.nan)
        )
    columns = ["grouping", "effect", "groups", "spread", "correlation", "p_value"]
    return pd.DataFrame(records, columns=columns)


def build_random_effect_table(results: Results, name: str) -> pd.DataFrame:
    """Return each group's intercept and slopes in the grouping `name`, with standard errors."""
    groupings = results.get_groups_by_name()
    groups = groupings.get(name)
    if groups is None:
        choices = ", ".join(map(quote_value, groupings))
        remedy = f"Choose one of: {choices}." if groupings else "It has none."
        raise InputError(f"The model has no grouping {quote_value(name)}. {remedy}")
    slopes = [(results.effects[index].column.name, scale) for index, _, scale in groups.slopes]
    labels = build_group_labels(results, groups)
    tables = []
    for k, (effect_name, scale) in enumerate([(INTERCEPT_NAME, 1.0), *slopes]):
        effects, std_errors = estimate_group_effects(results, groups, slice(None), effect_index=k)
        columns = {
            "group": labels,
            "effect": effect_name,
            "estimate": effects / scale,
            "std_error": std_errors / scale,
        }
        tables.append(pd.DataFrame(columns))
    return pd.concat(tables, ignore_index=True)
