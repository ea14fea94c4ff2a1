"""Conditional effects of one covariate at values of another, and joint effects of interactions."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from rankgam.arrays import Floats
from rankgam.data.names import quote_value
from rankgam.errors import InputError
from rankgam.prediction.effects import build_band_columns, build_effect_grid, build_effect_table
from rankgam.prediction.estimates import (
    EffectEstimates,
    compute_t_critical_value,
    decode_values,
    encode_values,
)
from rankgam.results import InteractionEffect


def build_conditional_effect_table(
    estimates: EffectEstimates,
    name: str,
    by: Any,
    at: Any,
    level: float,
    simultaneous: bool,
    slope: bool,
) -> pd.DataFrame:
    """Return the table of `Model.effect` for the covariate `name` at each value of `by`.

    A simultaneous band covers all the conditional effects at once, by Bonferroni's correction.
    """
    if isinstance(by, Mapping) and len(by) != 1:
        raise InputError(f"by is {quote_value(by)}. Give one column, or one with its values.")
    by_name, requested = next(iter(by.items())) if isinstance(by, Mapping) else (by, None)
    column_index = estimates.get_column_index(name)
    by_index = estimates.get_column_index(str(by_name))
    by_column = estimates.get_column(str(by_name))
    interaction = _find_interaction(estimates, {column_index, by_index})

    if requested is not None:
        by_values = encode_values(by_column, requested)
    elif interaction is not None:
        by_values = interaction.usual[interaction.term.parents.index(by_index)]
    else:  # the effect is the same at every value
        grid = build_effect_grid(estimates.get_by_index(by_index))
        by_values = grid if by_column.kind == "factor" else grid[[0, -1]]
    if not len(by_values):
        raise InputError(
            f"by has no values of {quote_value(by_column.name)}. Give some, or only its name."
        )
    if simultaneous and interaction:
        level = 1 - (1 - level) / len(by_values)

    tables = []
    for by_value, user_value in zip(by_values, decode_values(by_column, by_values), strict=True):
        estimate = estimates.get_by_name(name, {by_index: by_value})
        table = build_effect_table(estimate, at, level, simultaneous, slope)
        table.insert(0, "by", user_value)
        values = {
            column_index: encode_values(estimate.effect.column, table["value"]),
            by_index: np.array([by_value]),
        }
        tables.append(table.assign(supported=_is_supported(interaction, values)))
    return pd.concat(tables, ignore_index=True)


def _find_interaction(estimates: EffectEstimates, parents: set[int]) -> InteractionEffect | None:
    for interaction in estimates.results.pairs:
        if set(interaction.term.parents) == parents:
            return interaction
    return None


def _is_supported(interaction: InteractionEffect | None, values: dict[int, Floats]) -> Any:
    """Return whether training rows lie near each combination of `values`, keyed by column index."""
    if interaction is None:
        return True
    nearest_indexes = []
    is_inside = np.True_
    for parent, grid in zip(interaction.term.parents, interaction.grids, strict=True):
        midpoints = (grid[1:] + grid[:-1]) / 2
        nearest_indexes.append(midpoints.searchsorted(values[parent]))
        is_inside = is_inside & (values[parent] >= grid[0]) & (values[parent] <= grid[-1])
    return is_inside & (interaction.support[tuple(nearest_indexes)] > 0)


def build_joint_effect_table(
    estimates: EffectEstimates, interaction: InteractionEffect, level: float
) -> pd.DataFrame:
    """Return the sum of `interaction` and both main effects on its grid, with a confidence band.

    The second parent varies fastest.
    """
    basis = interaction.term
    values = np.stack([axis.ravel() for axis in np.meshgrid(*interaction.grids, indexing="ij")])
    first, second = (estimates.get_by_index(parent) for parent in basis.parents)
    design = np.hstack(
        [
            first.build_design_matrix(values[0]),
            second.build_design_matrix(values[1]),
            basis.evaluate(basis.to_positions(values)),
        ]
    )
    joint = replace(
        first,
        bases=(),
        coefficients=np.concatenate(
            [first.coefficients, second.coefficients, interaction.coefficients]
        ),
        covariance=estimates.get_joint_covariance(*basis.parents),
    )
    effects, std_errors = joint.evaluate_combinations(design)
    return pd.DataFrame(
        {
            "first": decode_values(first.effect.column, values[0]),
            "second": decode_values(second.effect.column, values[1]),
            "effect": effects,
            **build_band_columns(effects, std_errors, compute_t_critical_value(joint.df, level)),
            "supported": interaction.support.ravel() > 0,
        }
    )
