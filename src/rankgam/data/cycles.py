"""The yearly, weekly and daily cycles of dates, and the parsing of times of day.

`days` always counts days since 1970-01-01.
"""

import calendar

import numpy as np
import pandas as pd
import pyarrow as pa

from rankgam.arrays import Floats

# The yearly cycle is measured in months and the daily one in hours. The weekly one is a factor.
CYCLE_PERIODS = {"year": 12.0, "week": None, "day": 24.0}
WEEKDAY_NAMES = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
MONTH_NAMES = (
    *("January", "February", "March", "April", "May", "June"),
    *("July", "August", "September", "October", "November", "December"),
)
DAYS_IN_YEAR = 365.25
EPOCH_WEEKDAY = calendar.THURSDAY  # of 1970-01-01
# The dates must span this many periods for a cycle to be distinguishable from a trend.
MIN_YEARLY_CYCLES = 1.25
MIN_SHORT_CYCLES = 2  # weeks or days
DECIMAL_YEAR_RANGE = 1000, 3000  # numbers outside it are not plausible calendar years
# Phases are rounded to multiples of this, because float64 days resolve only about a microsecond.
PHASE_RESOLUTION = 1e-6

_CLOCK_TIME_PATTERN = (
    r"(?i)^(?P<h>\d\d?):(?P<m>[0-5]\d)(?::(?P<s>[0-5]\d(?:\.\d+)?))?"
    r" ?(?:(?P<meridiem>[ap])\.?m\.?)?$"
)


def find_candidate_cycles(days: Floats) -> list[str]:
    """Return the cycles for which `days` spans enough periods, at a fine enough resolution."""
    days = days[np.isfinite(days)]
    if len(days) < 2:
        return []
    span = np.ptp(days)
    min_step = np.diff(np.unique(days[:10_000])).min(initial=np.inf)  # the slice bounds the sort
    is_candidate = {
        "year": span >= MIN_YEARLY_CYCLES * DAYS_IN_YEAR,
        "week": span >= MIN_SHORT_CYCLES * len(WEEKDAY_NAMES) and min_step < len(WEEKDAY_NAMES),
        "day": span >= MIN_SHORT_CYCLES and np.ptp(days % 1) > PHASE_RESOLUTION,
    }
    return [cycle for cycle in is_candidate if is_candidate[cycle]]


def are_decimal_years(values: Floats) -> bool:
    """Return whether `values` are years in monthly or quarterly steps: 1920.25 is April 1920."""
    min_year, max_year = DECIMAL_YEAR_RANGE
    if not min_year < values[0] < max_year:
        return False
    months = 12 * values
    year_span = np.ptp(values)
    is_monthly = np.abs(months - months.round()).max() < 0.01 and (months.round() % 6 > 0).any()
    return bool(is_monthly and MIN_YEARLY_CYCLES <= year_span < 500)


def compute_phases(cycle: str, days: Floats) -> Floats:
    """Return the phase of `days` in the `cycle` "day" or "year".

    The daily phase is the hour, in [0, 24). The yearly phase is the month, counted from 1, plus
    the elapsed fraction of that month. Rounding makes equal phases compare equal.
    """
    if cycle == "day":
        return _round_phases(24 * days % 24) % 24
    months = np.floor(np.nan_to_num(days)).astype(np.int64).view("M8[D]").astype("M8[M]")
    month_start = months.astype("M8[D]").astype(float)
    month_end = (months + np.timedelta64(1, "M")).astype("M8[D]").astype(float)
    elapsed_fraction = _round_phases((days - month_start) / (month_end - month_start))
    return np.asarray(1 + months.astype(np.int64) % 12 + elapsed_fraction)


def compute_weekdays(days: Floats, index: pd.Index) -> pd.Series:
    """Return the weekday of each of `days`, as a categorical series with the given `index`."""
    weekdays = (np.floor(days + PHASE_RESOLUTION / 24) + EPOCH_WEEKDAY) % 7
    codes = np.nan_to_num(weekdays, nan=-1).astype(np.int8)
    return pd.Series(pd.Categorical.from_codes(codes, pd.Index(WEEKDAY_NAMES)), index)


def parse_clock_times(cells: pa.Array) -> Floats:
    """Return hours since midnight for each cell that is a time of day, and NaN for the others."""
    fields = cells.to_pandas().str.extract(_CLOCK_TIME_PATTERN)
    hours, minutes, seconds = (fields[name].astype(float).to_numpy() for name in "hms")
    meridiem_offset = fields["meridiem"].str.lower().map({"a": 0, "p": 12}).to_numpy(float)
    converted_hours = np.where(hours <= 12, hours % 12 + meridiem_offset, np.nan)
    hours = np.where(np.isnan(meridiem_offset), hours, converted_hours)
    hours = hours + minutes / 60 + np.nan_to_num(seconds) / 3600
    return np.where(hours <= 24, hours, np.nan)


def _round_phases(phases: Floats) -> Floats:
    return (phases / PHASE_RESOLUTION).round() * PHASE_RESOLUTION
