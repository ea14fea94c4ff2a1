"""Formatting of names, numbers and lists for display."""

import math
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from rankgam.data.cycles import MONTH_NAMES
from rankgam.data.schema import Column

DEFAULT_NAME_WIDTH = 40  # terminal columns: two such names and a few words fit on one line
MAX_LISTED_ITEMS = 12  # in one sentence; a longer list is hard to read
MIN_REPORTED_P_VALUE = 1e-4  # smaller p-values depend on tails that no simulation has checked
FIXED_NOTATION_RANGE = (1e-4, 1e12)  # outside it, scientific notation is easier to read
MAX_SIGNIFICANT_DIGITS = 15  # the precision of a float64


@dataclass(frozen=True)
class Note:
    """A paragraph of `text` under a `heading`, in the summary or the report."""

    heading: str
    text: str


def measure_display_width(text: str) -> int:
    """Return the terminal columns that `text` occupies. Wide East Asian characters take two."""
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text)


def format_name(name: object, max_width: int = DEFAULT_NAME_WIDTH) -> str:
    """Return a column name or level with control characters escaped, in `max_width` columns.

    A longer `name` is elided in the middle, because names often differ only near the end.
    """
    text = "".join(
        character if character.isprintable() else ascii(character)[1:-1] for character in str(name)
    )
    kept_length = max_width - len("...")
    elided = text
    while measure_display_width(elided) > max_width:
        suffix_length = kept_length // 3
        elided = f"{text[: kept_length - suffix_length]}...{text[len(text) - suffix_length :]}"
        kept_length -= 1
    return elided


def format_number(value: float, digits: int = 3, sign: str = "") -> str:
    """Return `value` to `digits` significant digits. A `sign` of "+" shows a positive sign too.

    Within `FIXED_NOTATION_RANGE`, all digits before the decimal point are kept.
    """
    if not FIXED_NOTATION_RANGE[0] <= abs(value) < FIXED_NOTATION_RANGE[1]:
        return f"{value + 0.0:{sign}.{digits}g}"  # adding 0.0 turns -0.0 into 0.0
    decimals = max(digits - 1 - math.floor(math.log10(abs(value))), 0)
    text = f"{value:{sign},.{decimals}f}"
    return text.rstrip("0").rstrip(".") if decimals else text


def choose_significant_digits(value: float, span: float) -> int:
    """Return the significant digits needed to distinguish `value` from others within `span`."""
    extra_digits = math.log10(abs(value) / span) if abs(value) > span > 0 else 0
    return min(3 + int(extra_digits), MAX_SIGNIFICANT_DIGITS)


def format_axis_value(value: Any, span: Any) -> str:
    """Return a number or date `value`, at the precision that an axis of length `span` needs."""
    if isinstance(value, datetime):
        return f"{value:%Y-%m-%d}" if span.days > 1 else f"{value:%Y-%m-%d %H:%M}"
    text = format_number(value, choose_significant_digits(value, span))
    # Four digits get no thousands separator, since they may be a year.
    return text.replace(",", "") if abs(value) < 10_000 else text


def format_phase(column: Column, value: Any) -> str:
    """Return a `value` of a cyclic `column` as a month, a time of day to 10 minutes or a number."""
    if column.cycle == "year":
        return MONTH_NAMES[int(value - 1) % len(MONTH_NAMES)]
    if column.cycle == "day" or column.kind == "clock":
        hours, minutes = divmod(round(value * 6) * 10, 60)
        return f"{hours % 24:02}:{minutes:02}"
    span = timedelta(column.period or 0) if column.kind == "date" else column.period
    return format_axis_value(value, span)


def format_p_value(value: float) -> str:
    """Return a p-value for display, or an empty string if `value` is NaN because no test exists."""
    if math.isnan(value):
        return ""
    if value < MIN_REPORTED_P_VALUE:
        return f"<{MIN_REPORTED_P_VALUE:.4f}"
    return format_number(value, 2 if value >= 0.001 else 1)


def format_borderline_marks(borderline_effect: bool, borderline_curve: bool = False) -> str:
    """Return the suffix of a label: * for a borderline effect, ~ for borderline nonlinearity."""
    return ("*" if borderline_effect else "") + ("~" if borderline_curve else "")


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, in the plural unless `count` is 1."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_list(items: Sequence[str], total: int | None = None, separator: str = ", ") -> str:
    """Join the first `MAX_LISTED_ITEMS` of `items`, and count the remainder.

    `total` is the length of the full list, if `items` is only its beginning.
    """
    listed = items[:MAX_LISTED_ITEMS]
    omitted_count = (len(items) if total is None else total) - len(listed)
    text = separator.join(listed)
    return f"{text} and {omitted_count:,} more" if omitted_count > 0 else text


def format_names(names: Sequence[object]) -> str:
    """Return `names`, each escaped and elided, as a list of bounded length."""
    return format_list([format_name(name) for name in names[:MAX_LISTED_ITEMS]], len(names))


def format_name_counts(counts: Sequence[tuple[str, int]]) -> str:
    """Return the (name, count) items of `counts` as a list such as "age (12), income (3)"."""
    return format_list([f"{format_name(name)} ({count:,})" for name, count in counts])
