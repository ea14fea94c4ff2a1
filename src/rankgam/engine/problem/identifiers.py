"""The structure that marks a column as an identifier of groups, found without the response."""

import math
import re
from collections.abc import Set
from typing import NamedTuple

import numpy as np

from rankgam.arrays import Floats, Ints
from rankgam.data.levels import MISSING_LEVEL
from rankgam.design.rows.table import Table

# An identifier has a limited mean number of rows for each value, and more values than there are
# months. Fewer suffice in the layout of a trial or panel.
MAX_ROWS_PER_ID, MIN_ID_LEVELS, MIN_STRUCTURED_ID_LEVELS = 100, 13, 6
# Its labels are numbers with an optional prefix, or long codes that contain a digit.
ID_LABEL_PATTERN = re.compile(r"\D*\d+|(?=.*\d)[\w-]{8,}")
PROBE_PAIR_COUNT = 32  # pairs of rows with one id, which rule out most columns at little cost
NESTING_ALPHA = 1e-6  # the greatest chance that an unrelated column is constant within the groups
# The rows of a panel fill this fraction of its cells, and hardly any two are in one cell.
MIN_PANEL_FILL, MAX_PANEL_DUPLICATE_FRACTION = 1 / 3, 0.02
# A covariate that changes direction at this fraction of the ids is not computed from their numbers.
MIN_TURNING_FRACTION, MIN_TURNING_POINTS = 0.2, 3
MAX_COUNT_DISPERSION = 0.15  # variance over mean; it is about 1 for a measurement's row counts


class Identifier(NamedTuple):
    """A column of about `value_count` replicated values, which may mark groups of rows.

    The `nested_columns` are constant within those groups. In a panel, each group has at most one
    row for each value of the `period_columns`. A column `is_unit` if it is a panel's longer
    index or if it `is_subject`: it has covariates of its own, as do the subjects of a trial.
    """

    value_count: float
    nested_columns: tuple[int, ...]
    period_columns: tuple[int, ...]
    is_unit: bool
    is_subject: bool


def describe_identifiers(
    table: Table, column_indices: list[int], time_columns: Set[int]
) -> dict[int, Identifier]:
    """Return the structure of each of `column_indices` that has replicated values.

    `time_columns` are known to be times, so an integer that forms a panel with one marks subjects.
    """
    columns = table.subset.columns
    pairs = {index: _find_replicate_pairs(columns[index]) for index in column_indices}
    pairs = {index: each for index, each in pairs.items() if each.shape[1]}
    if not pairs:
        return {}
    probes = np.array(
        [
            each[:, np.linspace(0, each.shape[1] - 1, PROBE_PAIR_COUNT).astype(int)]
            for each in pairs.values()
        ]
    )
    others = np.array(table.covariate_indices)
    # The fraction of each candidate's probes on which each covariate is equal.
    agreement = np.array([np.equal(*columns[k][probes].swapaxes(0, 1)).mean(1) for k in others]).T
    identifiers = {}
    for (index, replicates), fractions in zip(pairs.items(), agreement, strict=True):
        constant = (k for k in others[fractions == 1].tolist() if k != index)
        nested = tuple(k for k in constant if _is_nested(columns[k], replicates))
        varying = others[fractions <= 1 / PROBE_PAIR_COUNT].tolist()
        periods = {k: count for k in varying if (count := _count_periods(table, index, k))}
        identifiers[index] = _describe_identifier(table, index, nested, periods, time_columns)
    return identifiers


def _describe_identifier(
    table: Table, index: int, nested: tuple[int, ...], periods: dict[int, int], times: Set[int]
) -> Identifier:
    """`periods` has the number of values of each column that forms a panel with column `index`."""
    columns, (_, counts) = table.subset.columns, table.count_subset_values(index)
    is_longer = len(counts) >= min(periods.values(), default=math.inf)
    # A column of as many codes or levels only relabels the groups.
    covariates = [k for k in nested if not _is_relabelling(table, k, len(counts))]
    if table.schema.columns[index].kind == "factor":
        is_subject = any(table.schema.columns[k].kind == "number" for k in covariates)
    else:
        is_subject = any(_is_erratic(columns[index], columns[k]) for k in covariates)
        is_subject |= not times.isdisjoint(periods)
    # A covariate such as an arm may follow the numbering, as an age group follows the age. But a
    # measurement's values do not index a panel, nor have equally many rows.
    is_balanced = has_equal_counts(counts) and has_id_cardinality(len(counts), table, 0)
    is_subject |= bool(covariates) and (is_longer or (is_balanced and not periods))
    # The Good-Turing rate of new values, extrapolated to the rows outside the subset.
    unseen_count = (counts == 1).sum() * (table.statistics.usable_count / counts.sum() - 1)
    value_count = float(len(counts) + unseen_count)
    return Identifier(value_count, nested, tuple(periods), is_longer or is_subject, is_subject)


def has_equal_counts(row_counts: Floats) -> bool:
    """Return whether a column's values have `row_counts` as even as only a design makes them."""
    return bool(row_counts.var() <= MAX_COUNT_DISPERSION * row_counts.mean())


def is_identifier_factor(table: Table, column_index: int, structure: Identifier | None) -> bool:
    """Return whether a factor of this `structure` identifies groups, whatever the response."""
    levels = table.schema.columns[column_index].levels
    if structure is not None and (structure.period_columns or structure.is_subject):
        min_levels = MIN_STRUCTURED_ID_LEVELS if structure.is_subject else MIN_ID_LEVELS
        return has_id_cardinality(len(levels), table, min_levels)
    return has_id_cardinality(len(levels), table) and all(
        ID_LABEL_PATTERN.fullmatch(level) or level == MISSING_LEVEL for level in levels
    )


def has_id_cardinality(level_count: float, table: Table, min_levels: int = MIN_ID_LEVELS) -> bool:
    """Return whether `level_count` is large enough for an identifier of the rows of `table`."""
    return level_count >= max(min_levels, table.statistics.usable_count / MAX_ROWS_PER_ID)


def _find_replicate_pairs(values: Floats) -> Ints:
    """Return the indices (2, pairs) of the rows that are equal and adjacent in order."""
    order = values.argsort(kind="stable")
    neighbours = np.stack([order[:-1], order[1:]])
    return neighbours[:, np.equal(*values[neighbours])]


def _is_nested(values: Floats, pairs: Ints) -> bool:
    """Return whether `values` are equal within all `pairs` of rows, and not by chance."""
    if not np.equal(*values[pairs]).all():
        return False
    fractions = np.unique(values, return_counts=True)[1] / len(values)
    return bool(fractions.dot(fractions) ** pairs.shape[1] < NESTING_ALPHA)


def _is_relabelling(table: Table, column_index: int, group_count: int) -> bool:
    values, _ = table.count_subset_values(column_index)
    return len(values) == group_count and bool((values % 1 == 0).all())


def _is_erratic(ids: Floats, values: Floats) -> bool:
    """Return whether `values`, which are constant for each of `ids`, turn often in their order."""
    by_id = values[np.unique(ids, return_index=True)[1]]
    steps = np.diff(by_id)
    turning_count = np.count_nonzero(np.diff(steps[steps != 0] > 0))
    return bool(turning_count >= max(MIN_TURNING_POINTS, MIN_TURNING_FRACTION * len(by_id)))


def _count_periods(table: Table, unit_index: int, period_index: int) -> int:
    """Return the number of values of `period_index` if the two columns index a panel, or else 0."""
    unit_count, period_count = (
        len(table.count_subset_values(index)[0]) for index in (unit_index, period_index)
    )
    if table.statistics.usable_count < MIN_PANEL_FILL * unit_count * period_count:
        return 0
    cells = table.subset.columns[unit_index] + 1j * table.subset.columns[period_index]
    is_panel = len(np.unique(cells)) >= (1 - MAX_PANEL_DUPLICATE_FRACTION) * len(cells)
    return period_count * is_panel
