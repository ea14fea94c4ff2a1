"""The precondition under which an inner column of a nesting can also be a fixed factor."""

from dataclasses import replace

import numpy as np

from rankgam.arrays import Floats
from rankgam.design.rows.table import Table

# Of the rows. If fewer have a label that repeats across groups, it is a missing or a mistyped one.
MIN_CROSSED_FRACTION = 0.5


def restrict_fixed_columns(table: Table) -> Table:
    """Return `table` with only those `fixed_columns` whose labels repeat across the outer groups.

    Any other would absorb the random effects of its nesting, so it is only a grouping.
    """
    schema, codes = table.schema, table.subset.columns
    nested = {
        inner
        for outermost, *inner_columns in schema.random_effects
        for inner in schema.fixed_columns.intersection(inner_columns)
        if _compute_crossed_fraction(codes[inner], codes[outermost]) < MIN_CROSSED_FRACTION
    }
    if not nested:
        return table
    columns = tuple(
        replace(column, request="random") if index in nested else column
        for index, column in enumerate(schema.columns)
    )
    schema = replace(schema, columns=columns, fixed_columns=schema.fixed_columns - nested)
    return replace(table, schema=schema)


def _compute_crossed_fraction(level_codes: Floats, group_codes: Floats) -> float:
    """Return the fraction of the rows whose level occurs in more than one group."""
    codes = np.array([level_codes, group_codes], np.intp)
    group_counts = np.bincount(np.unique(codes, axis=1)[0])
    return float(np.mean(group_counts[codes[0]] > 1))
