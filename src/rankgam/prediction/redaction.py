"""Removal of identifiers from a model that is about to be saved or pickled."""

from dataclasses import replace

import numpy as np

from rankgam.data.names import quote_value
from rankgam.data.schema import Column
from rankgam.errors import InputError
from rankgam.limits import MAX_CATEGORY_LEVELS
from rankgam.results import Results


def remove_unused_identifiers(results: Results) -> Results:
    """Return `results` without the level labels and group keys that no prediction uses."""
    used_columns = _find_used_columns(results)
    effects = tuple(
        effect
        if index in used_columns or len(effect.column.levels) <= MAX_CATEGORY_LEVELS
        else replace(effect, column=replace(effect.column, levels=()), part=None, put_back=None)
        for index, effect in enumerate(results.effects)
    )
    groups = tuple(
        grouping
        if grouping.in_model or grouping.origin != "batch"
        else replace(grouping, keys=np.arange(float(len(grouping.keys))))
        for grouping in results.groups
    )
    return replace(results, effects=effects, groups=groups)


def require_levels(column: Column) -> None:
    """Raise `InputError` if `remove_unused_identifiers` has removed the levels of `column`."""
    if column.kind == "factor" and not column.levels:
        raise InputError(
            f"Column {quote_value(column.name)} has no effect, so the saved model omits its "
            "levels. To keep them, fit again with the column in force."
        )


def _find_used_columns(results: Results) -> set[int]:
    """Return the indexes of the columns that predictions or their intervals read."""
    fitted_terms = *results.get_fitted_terms(), *results.noise.parts, *results.noise.mean_parts
    columns = {fitted_term.column for fitted_term in fitted_terms}
    for interaction in results.pairs:
        columns.update(interaction.term.parents)
    for grouping in results.groups:
        if grouping.in_model:
            columns.update(grouping.columns, (slope[0] for slope in grouping.slopes))
    columns.update(series.within for series in results.series if series.within is not None)
    return columns
