"""Conversion of datetimes, and of dates in text, to days since 1970-01-01 UTC."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rankgam.arrays import Bools, Floats
from rankgam.data.cells import match_pattern, parse_numbers
from rankgam.data.cycles import MONTH_NAMES
from rankgam.data.names import quote_value
from rankgam.errors import InputError

DATE_ORDERS = ("dmy", "mdy", "ymd")
SECONDS_PER_DAY = 86_400
CENTURY_PIVOT = 69  # as in POSIX, the year 68 is 2068 and 69 is 1969

_MONTH_ABBREVIATIONS = tuple(name[:3].lower() for name in MONTH_NAMES)
_MONTH_NAME_PATTERN = (
    "(?P<m>jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)\.?"
)
_DAY_PATTERN = r"(?P<d>\d\d?)(?:st|nd|rd|th|\.)?"
_WEEKDAY_PREFIX_PATTERN = r"(?i)(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_TIME_SUFFIX_PATTERN = (
    r"(?:(?:t|,? +)(?P<hour>\d\d?):(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d(?:\.\d+)?))?"
    r"\pZ?(?P<meridiem>[ap]m)? ?(?:z|utc|gmt)?"
    r"(?:(?P<sign>[+-])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)?)?"
)
_UNAMBIGUOUS_PATTERNS = (
    r"(?P<y>\d{4})[-/.](?P<m>\d\d?)[-/.](?P<d>\d\d?)",
    r"(?P<y>(?:19|20)\d\d)-(?P<m>0\d|1[012])",
    rf"{_DAY_PATTERN}[-/ ]?{_MONTH_NAME_PATTERN}[-/, ]*(?P<y>\d{{4}}|\d\d)",
    rf"{_MONTH_NAME_PATTERN}[-/ ]{_DAY_PATTERN}[-/, ]+(?P<y>\d{{4}}|\d\d)",
    rf"{_MONTH_NAME_PATTERN}[- ](?P<y>\d{{4}})",
)
# The last pattern requires two digits in every field, so that the version 1.2.10 is not a date.
_DAY_FIRST_PATTERNS = (
    r"(?P<d>\d\d?)[-/.](?P<m>\d\d?)[-/.](?P<y>\d{4})",
    r"(?P<d>\d\d?)[-/](?P<m>\d\d?)[-/](?P<y>\d\d)",
    r"(?P<d>\d\d)\.(?P<m>\d\d)\.(?P<y>\d\d)",
)
_PATTERNS_BY_ORDER = {
    "dmy": _DAY_FIRST_PATTERNS,
    "mdy": tuple(
        pattern.replace("<m>", "<d>").replace("<d>", "<m>", count=1)  # swaps the two group names
        for pattern in _DAY_FIRST_PATTERNS
    ),
    "ymd": (r"(?P<y>\d\d)[-/.](?P<m>\d\d)[-/.](?P<d>\d\d)",),
}


def to_epoch_days(datetimes: NDArray[Any]) -> Floats:
    """Convert NumPy `datetimes` to days since 1970-01-01, with NaN for NaT."""
    elapsed = datetimes.astype("datetime64[us]") - np.datetime64(0, "us")
    return np.asarray(elapsed / np.timedelta64(1, "D"))


def to_datetimes(days: Floats) -> NDArray[np.datetime64]:
    """Convert `days` since 1970-01-01 to datetimes, to the millisecond, with NaT for NaN."""
    return np.rint(np.asarray(days) * (SECONDS_PER_DAY * 1000)).astype("datetime64[ms]")


def get_time_zone(series: pd.Series) -> str | None:
    """Return the name of the time zone of `series`, or None if it has none."""
    return getattr(pa.array(series[:1]).type, "tz", None) if series.dtype.kind == "M" else None


def to_local_days(days: Floats, zone: str | None) -> Floats:
    """Convert `days` in UTC to days of local time in the time `zone`. None means UTC."""
    if zone is None:
        return days
    try:
        timestamps = pa.array(to_datetimes(days)).cast(pa.timestamp("ms", zone))
        return to_epoch_days(np.asarray(pc.local_timestamp(timestamps)))
    except pa.ArrowInvalid as error:
        raise InputError(
            f"The time zone {quote_value(zone)} is unknown here. Install tzdata."
        ) from error


def is_date_like(cells: pa.Array) -> Bools:
    """Return a mask of the `cells` that have a date format, whether or not the day exists."""
    return match_pattern(cells, _build_pattern(*_UNAMBIGUOUS_PATTERNS, *_DAY_FIRST_PATTERNS))


def is_order_dependent(cells: pa.Array) -> Bools:
    """Return a mask of the `cells` that are dates whose value depends on the date order."""
    return match_pattern(cells, _build_pattern(*_DAY_FIRST_PATTERNS))


def parse_dates(cells: pa.Array, date_order: str) -> Floats:
    """Return days since 1970-01-01 for each cell that is a date, and NaN for the others.

    `date_order` is one of `DATE_ORDERS`, and applies to dates such as 01/02/03.
    """
    try:
        return to_epoch_days(np.asarray(cells.cast(pa.timestamp("us"))))  # fast path for ISO 8601
    except pa.ArrowInvalid:
        days = np.full(len(cells), np.nan)
    for date_pattern in _UNAMBIGUOUS_PATTERNS + _PATTERNS_BY_ORDER[date_order]:
        pattern = _build_pattern(date_pattern)
        if (is_match := match_pattern(cells, pattern)).any():
            days[is_match] = _compute_days(pc.extract_regex(cells.filter(is_match), f"^{pattern}$"))
    return days


def infer_date_order(blocks: Iterable[pa.Array], name: str) -> str:
    """Return the date order that parses every date in the `blocks` of the column `name`.

    Blocks are read only until one order is left. Raise `InputError` if no order fits, or if
    several fit and give different dates.
    """
    orders = list(DATE_ORDERS)
    ambiguous_cell = None
    for block in blocks:
        cells = block.filter(is_order_dependent(block))
        if not len(cells):
            continue
        days_by_order = {order: parse_dates(cells, order) for order in orders}
        if not match_pattern(cells, r"\d\d-.*").all():  # 31/01/24 never means the year 2031
            days_by_order.pop("ymd", None)
        is_valid = np.any([~np.isnan(days) for days in days_by_order.values()], axis=0)
        orders = [
            order for order, days in days_by_order.items() if not np.isnan(days[is_valid]).any()
        ]
        if not orders:
            first_order_days = next(iter(days_by_order.values()))
            example = cells.filter(is_valid & np.isnan(first_order_days))[0]
            raise InputError(
                f"Column {quote_value(name)} mixes dates with the day first and the month first, "
                f"such as {quote_value(example)}. Write them all as year-month-day."
            )
        if len(orders) == 1:
            return orders[0]
        differences = [days_by_order[order] != days_by_order[orders[0]] for order in orders]
        is_ambiguous = is_valid & np.any(differences, axis=0)
        if ambiguous_cell is None and is_ambiguous.any():
            ambiguous_cell = cells.filter(is_ambiguous)[0]
    if ambiguous_cell is not None:
        raise InputError(
            f"Column {quote_value(name)} has dates such as {quote_value(ambiguous_cell)}, whose "
            f"order of day, month and year is ambiguous. Give --date-order {' or '.join(orders)} "
            "(in Python, date_order= of rankgam.read_table, or convert the column with "
            "pandas.to_datetime)."
        )
    return orders[0]


def _build_pattern(*date_patterns: str) -> str:
    """Return a pattern for any of `date_patterns`, with an optional weekday and time."""
    return f"{_WEEKDAY_PREFIX_PATTERN}(?:{'|'.join(date_patterns)}){_TIME_SUFFIX_PATTERN}"


def _compute_days(fields: pa.StructArray) -> Floats:
    """Return days since 1970-01-01 from the named groups of a pattern, or NaN for invalid dates."""

    def parse_field(group: str, default: float = 0) -> Floats:
        if fields.type.get_field_index(group) < 0:
            return np.full(len(fields), default)
        return np.nan_to_num(parse_numbers(fields.field(group)), nan=default)

    year = parse_field("y")
    century = np.where(year < CENTURY_PIVOT, 2000, 1900)
    year = np.where(match_pattern(fields.field("y"), ".."), century + year, year)

    # A numeric month has the name index -1, and a named month has the numeric value 0.
    abbreviation = pc.utf8_lower(pc.utf8_slice_codeunits(fields.field("m"), 0, 3))
    name_index = pc.index_in(abbreviation, pa.array(_MONTH_ABBREVIATIONS, abbreviation.type))
    month = parse_field("m") + np.asarray(name_index.fill_null(-1)) + 1
    epoch_month = ((year - 1970) * 12 + month - 1).astype(np.int64).astype("datetime64[M]")
    month_start = to_epoch_days(epoch_month)
    month_length = to_epoch_days(epoch_month + np.timedelta64(1, "M")) - month_start

    day = parse_field("d", default=1)
    hour = parse_field("hour")
    is_valid = (month >= 1) & (month <= 12) & (day >= 1) & (day <= month_length) & (hour <= 24)

    meridiem = fields.field("meridiem")
    converted_hour = hour % 12 + 12 * match_pattern(meridiem, "(?i)pm")
    hour = np.where(match_pattern(meridiem, ".+"), converted_hour, hour)
    zone_minutes = parse_field("zone_hour") * 60 + parse_field("zone_minute")
    minutes_to_utc = np.where(match_pattern(fields.field("sign"), "-"), zone_minutes, -zone_minutes)
    minutes = hour * 60 + parse_field("minute") + minutes_to_utc
    seconds = (month_start + day - 1) * SECONDS_PER_DAY + minutes * 60 + parse_field("second")
    return np.where(is_valid, seconds / SECONDS_PER_DAY, np.nan)
