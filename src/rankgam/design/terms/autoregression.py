"""Autocorrelated errors, as a random effect with one value for each distinct time.

The process is a continuous-time AR(1), so irregular spacing needs no special case. Its correlation
is `exp(-lag / range)`, where lag and range are in units of the median lag.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from rankgam.arrays import Floats, Ints
from rankgam.design.terms.random_effects import (
    ColumnValues,
    RandomEffect,
    RandomEffectId,
    find_keys,
)

MIN_CORRELATION_RANGE = 0.2  # in median lags: adjacent times are then nearly independent
MAX_RANGE_RATIO = 3.0  # over a series' length: the data cannot tell that from a random walk


class TimeIndex(NamedTuple):
    """A grid of `tick_count` times in `time_column`, from `start` in steps of `tick_length`.

    With a `group_column`, each group is a separate series. That column is a factor, or a numeric
    column with the sorted distinct values `group_ids`.
    """

    time_column: int
    group_column: int | None
    start: float
    tick_length: float
    tick_count: float
    group_ids: tuple[float, ...] = ()

    @property
    def series_id(self) -> RandomEffectId:
        group_columns = () if self.group_column is None else (self.group_column,)
        return RandomEffectId("series", group_columns, self.time_column)

    def compute_keys(self, values: ColumnValues) -> Floats:
        """Return each row's key: its nearest tick plus `tick_count` times its group index."""
        times = np.asarray(values[self.time_column], float)
        ticks = np.floor((times - self.start) / self.tick_length + 0.5)
        if self.group_column is None:
            return ticks  # type: ignore[no-any-return]
        groups = values[self.group_column]
        if self.group_ids:
            groups = np.searchsorted(self.group_ids, groups)
        return ticks + self.tick_count * groups  # type: ignore[no-any-return]

    def compute_lags(self, keys: Floats) -> Floats:
        """Return the differences of the sorted `keys` in ticks, or infinity between groups."""
        return np.where(np.diff(keys // self.tick_count) == 0, np.diff(keys), np.inf)


@dataclass(frozen=True, eq=False)
class AutoregressiveEffect(RandomEffect):
    """An AR(1) process on `time_index`.

    `parameters` are the log of the innovation variance over one median lag, and the log of the
    range: the number of median lags over which the correlation falls to 1/e.
    """

    time_index: TimeIndex

    @property
    def ids(self) -> list[RandomEffectId]:
        return [self.time_index.series_id]

    @cached_property
    def median_lag(self) -> float:
        """The median difference of consecutive times within a series, in ticks."""
        lags = self.time_index.compute_lags(self.keys)
        return float(np.median(lags[np.isfinite(lags)]))

    @cached_property
    def _relative_lags(self) -> Floats:
        """The lag before each key in median lags, which is infinite at the start of a series."""
        return np.append(np.inf, self.time_index.compute_lags(self.keys) / self.median_lag)

    @property
    def degrees_of_freedom(self) -> float:
        """The effective number of times minus 1. Each counts as `(1 - rho) / (1 + rho)`."""
        return float(np.tanh(self._relative_lags * np.exp(-self.parameters[1]) / 2).sum()) - 1

    def build_design(self, values: ColumnValues) -> tuple[Ints, Floats]:
        indices, loadings = find_keys(self.keys, self.time_index.compute_keys(values))
        return indices[:, None], loadings[:, None]

    def compute_variance(self, parameters: Floats) -> float:
        """Return the stationary variance at `parameters`, relative to the residual variance."""
        return float(np.exp(parameters[0]) / -np.expm1(-2 * np.exp(-parameters[1])))

    def compute_correlation(self) -> float:
        """Return the correlation of two rows' errors at the median lag."""
        variance = self.compute_variance(self.parameters)
        return float(np.exp(-np.exp(-self.parameters[1]))) * variance / (1 + variance)

    def compute_precision_root(self, parameters: Floats) -> Floats:
        """Return the bidiagonal L that maps the process to its standardised innovations."""
        decays = self._relative_lags * np.exp(-parameters[1])
        diagonal = (self.compute_variance(parameters) * -np.expm1(-2 * decays)) ** -0.5
        subdiagonal = -(np.exp(-decays) * diagonal)[1:]
        return np.stack([diagonal, np.append(subdiagonal, 0)])

    def compute_parameter_bounds(self) -> tuple[Floats, Floats]:
        min_log_variance, max_log_variance = self._compute_log_variance_bounds()
        grid_length = self.time_index.tick_count / self.median_lag
        is_series_start = np.isinf(self._relative_lags)
        mean_length = 1 + self._relative_lags[~is_series_start].sum() / is_series_start.sum()
        lower = np.array([min_log_variance - np.log(grid_length), np.log(MIN_CORRELATION_RANGE)])
        upper = np.array([max_log_variance, np.log(MAX_RANGE_RATIO * mean_length)])
        return lower, upper
