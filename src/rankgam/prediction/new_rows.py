"""The columns of a new table, encoded as the fitted model expects them."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from rankgam.arrays import Floats, Ints
from rankgam.data.columns import encode_factor
from rankgam.data.levels import MISSING_LEVEL
from rankgam.data.names import quote_value, require_column
from rankgam.data.schema import Column, read_factor_values, read_numeric_values
from rankgam.design.terms.random_effects import build_slope_loadings, compute_group_keys, find_keys
from rankgam.errors import ExtrapolationWarning, InputError
from rankgam.prediction.series import KrigingWeights, compute_kriging_weights
from rankgam.results import GroupEffects, InteractionEffect, Results, SeriesEffects

# These batch sizes keep the working arrays in cache and bound the memory.
MIN_PREDICTION_BATCH_ROWS = 1024
MAX_PREDICTION_BATCH_ROWS = 8192
PREDICTION_BATCH_ENTRIES = 400_000


class GroupMembership(NamedTuple):
    """The group of each row within one grouping.

    The fields are each row's index in `GroupEffects.keys`; 1 if the fit saw its group, or else 0
    (the index is then arbitrary); and the values that multiply the random intercept and slopes.
    """

    indexes: Ints
    is_seen: Floats
    design: Floats

    def take(self, batch: slice) -> GroupMembership:
        return GroupMembership(self.indexes[batch], self.is_seen[batch], self.design[batch])


def encode_levels(series: pd.Series, column: Column, unseen: str) -> Floats:
    """Return each value's index in `column.levels`, or NaN if it is missing and that is no level.

    An unseen level raises `InputError` if `unseen` is "error", and else gets `len(column.levels)`.
    """
    codes, labels = encode_factor(series)
    level_indexes: dict[str, float] = {MISSING_LEVEL: np.nan}
    level_indexes.update((level, index) for index, level in enumerate(column.levels))
    if unseen == "error" and (new := [label for label in labels if label not in level_indexes]):
        others = f" and {len(new) - 1:,} more" if len(new) > 1 else ""
        raise InputError(
            f"Column {quote_value(column.name)} has the level {quote_value(new[0])}{others}, which "
            "the fit did not see. Correct it, or use unseen='average' to give it the average "
            "effect."
        )
    indexes = [level_indexes.get(label, len(column.levels)) for label in labels]
    return np.array(indexes, dtype=float)[codes]


@dataclass(eq=False)
class NewRows:
    """The rows of `frame`. Each covariate of `results` is encoded on first use, and then cached."""

    frame: pd.DataFrame
    results: Results
    unseen: str
    _values: dict[int, Floats] = field(default_factory=dict)
    _ranges: dict[int, tuple[float, float]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.frame)

    def take(self, row_indexes: Ints) -> NewRows:
        """Return the rows at `row_indexes`, with only the columns that are already encoded."""
        values = {index: column[row_indexes] for index, column in self._values.items()}
        return NewRows(self.frame.iloc[row_indexes, :0], self.results, self.unseen, values)

    def get_values(self, column_index: int) -> Floats:
        """Return a covariate as numbers or level indexes, with NaN where it is missing."""
        if column_index not in self._values:
            self._values[column_index] = self._encode_column(column_index, self.unseen)
        return self._values[column_index]

    def _encode_column(self, column_index: int, unseen: str) -> Floats:
        column = self.results.effects[column_index].column
        source = column.variable.source
        if source not in self.frame.columns:
            require_column(source, self.frame.columns.tolist(), "needed by the model")
        if column.kind != "factor":
            return read_numeric_values(self.frame[source], column.variable, column.kind)[0]
        groups = self.results.find_column_groups(column_index)
        allows_new_groups = groups is not None and groups.origin != "factor"
        unseen = "average" if allows_new_groups or column.cycle else unseen
        return encode_levels(read_factor_values(self.frame, column), column, unseen)

    def has_column(self, column: Column) -> bool:
        return column.variable.source in self.frame.columns

    def has_missing(self, column_index: int) -> bool:
        return bool(np.isnan(self._get_range(column_index)[0]))

    def _get_range(self, column_index: int) -> tuple[float, float]:
        """Return a covariate's minimum and maximum, which are NaN if any value is missing."""
        if column_index not in self._ranges:
            values = self.get_values(column_index)
            self._ranges[column_index] = (
                float(values.min(initial=np.inf)),
                float(values.max(initial=-np.inf)),
            )
        return self._ranges[column_index]

    def find_membership(self, groups: GroupEffects) -> GroupMembership:
        """Return each row's group in `groups`.

        A row with a missing group counts as unseen. So does every row if `groups` is a replicate
        effect whose column the frame lacks.
        """
        keys: Floats = np.full(len(self), np.nan)
        first_column = self.results.effects[groups.columns[0]].column
        if groups.origin != "batch" or self.has_column(first_column):
            key_values = {index: self.get_values(index) for index in groups.columns}
            keys = compute_group_keys(groups.columns, groups.strides, key_values)
        slope_values = {index: self.get_values(index) for index, _, _ in groups.slopes}
        design = build_slope_loadings(groups.slopes, slope_values, len(self))
        return GroupMembership(*find_keys(groups.keys, keys), design)

    @cached_property
    def kriging_weights(self) -> list[KrigingWeights]:
        """The rows' weights in each of `results.series`."""
        return [self._locate_in_series(series) for series in self.results.series]

    def _locate_in_series(self, series: SeriesEffects) -> KrigingWeights:
        """Return the rows' weights in `series`: its prior, if the frame lacks its time or group."""
        time, within = series.time, series.within
        columns = [time] if within is None else [time, self.results.effects[within].column]
        groups: Floats = np.zeros(len(self))
        times = np.nan * groups
        if all(map(self.has_column, columns)):
            source = self.frame[time.variable.source]
            times, _ = read_numeric_values(source, time.variable, time.kind)
            if within is not None:
                groups = self._encode_column(within, "average")
        return compute_kriging_weights(series, groups, times)

    def compute_interaction_positions(self, interaction: InteractionEffect, batch: slice) -> Floats:
        """Return the positions of the rows in `batch` in both margins, of shape (2, rows)."""
        values = [self.get_values(parent)[batch] for parent in interaction.term.parents]
        return interaction.term.to_positions(np.stack(values))

    def iter_batches(self, column_count: int = 1) -> Iterator[slice]:
        """Return slices of the rows, sized for working arrays with `column_count` columns."""
        size = max(PREDICTION_BATCH_ENTRIES // column_count, MIN_PREDICTION_BATCH_ROWS)
        size = min(size, MAX_PREDICTION_BATCH_ROWS)
        return (slice(start, start + size) for start in range(0, len(self), size))

    def warn_if_extrapolating(self) -> None:
        """Encode each covariate in the model, and warn of values outside its training range."""
        is_extrapolated = np.zeros(len(self), dtype=bool)
        names = []
        for fitted_term in self.results.get_fitted_terms():
            effect = self.results.effects[fitted_term.column]
            minimum, maximum = self._get_range(fitted_term.column)
            if not effect.extent:
                continue
            low, high = effect.extent
            if low <= minimum <= maximum <= high:
                continue
            values = self.get_values(fitted_term.column)
            is_outside = (values < low) | (values > high)
            is_outside &= ~self.results.facts.mark_cluster_values(effect.column.name, values)
            if is_outside.any():
                is_extrapolated |= is_outside
                names.append(effect.column.name)
        if names:
            warning = ExtrapolationWarning(int(is_extrapolated.sum()), len(self), tuple(names))
            warnings.warn(warning, stacklevel=4)
