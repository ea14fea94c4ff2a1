"""Candidate groupings, identifiers and time indices, found without any fit."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rankgam.data.names import quote_value
from rankgam.design.rows.table import Table
from rankgam.design.terms.random_effects import GroupOrigin, RandomSlope
from rankgam.engine.problem.identifiers import (
    MIN_STRUCTURED_ID_LEVELS,
    Identifier,
    describe_identifiers,
    is_identifier_factor,
)
from rankgam.errors import InputError
from rankgam.limits import MAX_GROUP_EFFECTS, MAX_GROUPINGS

# Factors of more than LARGE_FACTOR_LEVELS levels become random effects, and not dense contrasts,
# if together they have more than MAX_DENSE_LEVELS.
LARGE_FACTOR_LEVELS = 50
MAX_DENSE_LEVELS = 200
# With fewer replicated values, their random effects cannot be distinguished from a smooth effect.
MIN_REPLICATED_VALUES = 10
MIN_YEAR, MAX_YEAR = 1800, 2050  # integers between these are years, and so are never identifiers
MIN_TIME_POINTS = 4
TIME_STEP_TOLERANCE = 0.2  # of the median step, by which a regular step may differ, as months do
MAX_TICKS_PER_STEP = 16  # the finest resolution of a time index, relative to its median step


class Grouping(NamedTuple):
    """A random intercept, and any `slopes`, for each combination of the levels of `columns`."""

    columns: tuple[int, ...]
    origin: GroupOrigin
    slopes: tuple[RandomSlope, ...] = ()


class TimeCandidate(NamedTuple):
    """A `column` that may index an autocorrelation, from `low` to `high` at this `resolution`.

    `is_time` says that it is a date or was named as the time. Otherwise it is a regularly spaced
    number, which may look like a year: `is_year`.
    `rows_per_value` is the 90th percentile of the number of rows with one value.
    """

    column: int
    low: float
    high: float
    resolution: float
    rows_per_value: float
    is_time: bool
    is_year: bool


@dataclass(frozen=True)
class DependenceCandidates:
    """The possible sources of dependence among rows.

    `groupings` are always fitted. `identifiers` are the integer columns that may mark groups.
    `fixed_columns` have a term of their own, though they are part of a nesting.
    `period_columns` maps the unit of each panel to the columns that index its rows.
    """

    groupings: tuple[Grouping, ...] = ()
    identifiers: dict[int, Identifier] = field(default_factory=dict)
    time_candidates: tuple[TimeCandidate, ...] = ()
    fixed_columns: frozenset[int] = frozenset()
    period_columns: dict[int, tuple[int, ...]] = field(default_factory=dict)

    @property
    def grouping_columns(self) -> set[int]:
        """The columns that get no term. A factor whose effect varies by group keeps its term."""
        return {
            column_index
            for grouping in self.groupings
            if grouping.origin != "cells"
            for column_index in grouping.columns
        } - self.fixed_columns


NO_DEPENDENCE_CANDIDATES = DependenceCandidates()


def find_dependence_candidates(table: Table) -> DependenceCandidates:
    """Return the groupings of `table`, its possible identifiers and its possible time indices.

    With a cluster column no integer is an identifier, since cluster-robust errors already allow
    for dependence among the rows.
    """
    schema, time_candidates, replicated_counts = table.schema, [], {}
    for index in table.subset.columns:
        column = schema.get_column(index)
        if column.period:
            continue
        values, counts = table.count_subset_values(index)
        is_plain = column.variable.transform is None
        is_integer = column.kind == "number" and is_plain and bool((values % 1 == 0).all())
        is_year = is_integer and bool(((values >= MIN_YEAR) & (values <= MAX_YEAR)).all())
        is_time = index in schema.time_columns
        may_be_time = is_time or (schema.should_detect_time and is_plain)
        if column.kind != "factor" and len(counts) >= MIN_TIME_POINTS and may_be_time:
            time_candidates.append(_build_time_candidate(table, index, is_time, is_year))
        may_be_id = is_integer and not (is_year or is_time) and schema.cluster is None
        if (may_be_id or column.kind == "factor") and column.request == "free":
            replicated_counts[index] = np.count_nonzero(counts > 1)
    times = tuple(filter(None, time_candidates))
    structures = describe_identifiers(
        table,
        [k for k, count in replicated_counts.items() if count >= MIN_STRUCTURED_ID_LEVELS],
        {time.column for time in times if time.is_time or time.is_year},
    )
    identifiers = {
        index: structure
        for index, structure in structures.items()
        if schema.columns[index].kind == "number"
        and (replicated_counts[index] >= MIN_REPLICATED_VALUES or structure.is_unit)
    }
    groupings = tuple(_find_groupings(table, structures))
    unit_columns = identifiers.keys() | {grouping.columns[0] for grouping in groupings}
    periods = {k: structures[k].period_columns for k in unit_columns & structures.keys()}
    return DependenceCandidates(groupings, identifiers, times, schema.fixed_columns, periods)


def _build_time_candidate(
    table: Table, column_index: int, is_time: bool, is_year: bool
) -> TimeCandidate | None:
    """Return the column as a time candidate, if it `is_time` or half its steps are regular."""
    values, row_counts = table.get_lowest_values(column_index)
    steps = np.sort(values[1:] - values[:-1])
    median_step = float(steps[(len(steps) - 1) // 2])
    is_regular = np.abs(steps - median_step) < TIME_STEP_TOLERANCE * median_step
    if not is_time and 2 * np.count_nonzero(is_regular) < len(steps):
        return None
    resolution = max(float(steps[0]), median_step / MAX_TICKS_PER_STEP) if is_time else median_step
    rows_per_value = float(np.sort(row_counts)[len(row_counts) * 9 // 10])
    low, high = table.get_range(column_index)
    return TimeCandidate(column_index, low, high, resolution, rows_per_value, is_time, is_year)


def build_random_slope(table: Table, column_index: int) -> RandomSlope:
    """Return a random slope on a standardised column, which is numeric or a two-level factor."""
    column = table.schema.columns[column_index]
    if column.kind == "factor":
        values, weights = np.arange(2.0), table.get_level_weights(column_index)
    else:
        values, weights = table.compute_distinct_values(column_index)
    if len(weights) < 2:
        raise InputError(
            f"Column {quote_value(column.name)} is constant, and has no slope. "
            "Leave it out of random_effects."
        )
    mean = float(np.average(values, weights=weights))
    variance = float(np.average((values - mean) ** 2, weights=weights))
    return RandomSlope(column_index, mean, variance**0.5)


def _find_groupings(table: Table, structures: dict[int, Identifier]) -> list[Grouping]:
    """Return the requested random effects, and one for each large, nested or identifier factor."""
    schema = table.schema
    level_counts = {index: len(schema.columns[index].levels) for index in table.statistics.levels}
    groupings = []
    for columns, varying_columns in schema.random_effects.items():
        # A factor of more than two levels gets an intercept for each group and level, not a slope.
        factors = [index for index in varying_columns if level_counts.get(index, 0) > 2]
        slopes = tuple(
            build_random_slope(table, index) for index in varying_columns if index not in factors
        )
        groupings.append(Grouping(columns, "named", slopes))
        groupings += [Grouping((*columns, index), "cells") for index in factors]

    named_columns = set().union(*schema.random_effects, *schema.forced_interactions)
    other_factors = {
        index: count
        for index, count in level_counts.items()
        if index not in named_columns and count > 1
    }
    large_level_total = sum(
        count for count in other_factors.values() if count > LARGE_FACTOR_LEVELS
    )
    for index, level_count in other_factors.items():
        is_inferred = (
            index not in schema.declared_factors and schema.columns[index].request == "free"
        )
        if (
            (level_count > LARGE_FACTOR_LEVELS and large_level_total > MAX_DENSE_LEVELS)
            or _is_nested_in_clusters(table, index, level_count)
            or (is_inferred and is_identifier_factor(table, index, structures.get(index)))
        ):
            groupings.append(Grouping((index,), "id" if is_inferred else "factor"))

    effect_count = sum(
        level_counts[grouping.columns[-1]] * (1 + len(grouping.slopes)) for grouping in groupings
    )
    if effect_count > MAX_GROUP_EFFECTS or len(groupings) > MAX_GROUPINGS:
        raise InputError(
            f"The model has {len(groupings):,} groupings or large factors, with {effect_count:,} "
            f"effects; the limits are {MAX_GROUPINGS} and {MAX_GROUP_EFFECTS:,}. Leave some out."
        )
    return groupings


def _is_nested_in_clusters(table: Table, column_index: int, level_count: int) -> bool:
    """Return whether each level lies in one cluster, which rules out a cluster-robust test."""
    clusters = table.subset.clusters
    if clusters is None or level_count < len(table.statistics.cluster_hashes):
        return False
    level_codes = table.subset.columns[column_index]
    cluster_by_level = np.zeros(level_count, clusters.dtype)
    cluster_by_level[level_codes] = clusters
    return bool((cluster_by_level[level_codes] == clusters).all())
