"""The labels of factor levels, and their order.

A label depends on the value alone, never on its column, so that a level has the same label in the
training table and in any batch of new rows.
"""

import datetime
import re
import unicodedata
import warnings
from collections.abc import Iterable

import numpy as np
import pandas as pd

from rankgam.data.cells import FLOAT_PATTERN, MISSING_TOKENS
from rankgam.data.cycles import MONTH_NAMES, WEEKDAY_NAMES
from rankgam.data.names import quote_value
from rankgam.errors import RankGAMWarning

MISSING_LEVEL = "(missing)"

_MISSING_TOKEN_SET = frozenset(MISSING_TOKENS)
_FLOAT_REGEX = re.compile(FLOAT_PATTERN, re.ASCII)
_INTEGER_REGEX = re.compile(r"([+-]?)0*([1-9][0-9]*|0)(?:\.0*)?")
# This table for `str.translate` makes labels equal if they differ only in invisible characters.
_INVISIBLE_CHARACTERS = {0x00: None, 0xA0: " ", 0x200B: None, 0xFEFF: None}
_BOOLEAN_LABELS = {"true": "True", "false": "False"}


def format_cell(value: object) -> str:
    """Return the scalar `value` as text.

    Dates are ISO 8601 in UTC, without the time if it is midnight. Durations are in days.
    """
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, datetime.timedelta | np.timedelta64):
        return repr(pd.Timedelta(value) / pd.Timedelta(1, "D"))
    if isinstance(value, pd.Period):
        value = value.start_time
    if isinstance(value, datetime.datetime | np.datetime64):
        timestamp = pd.Timestamp(value)
        if timestamp.tz:
            timestamp = timestamp.tz_convert(None)
        return str(timestamp).removesuffix(" 00:00:00")
    return str(value)


def to_level_label(value: object) -> str:
    """Return the canonical label of `value`: "1" for 1, 1.0 and " 01", and "True" for "TRUE"."""
    text = unicodedata.normalize("NFC", format_cell(value).translate(_INVISIBLE_CHARACTERS)).strip()
    if text in _MISSING_TOKEN_SET:
        return MISSING_LEVEL
    if match := _INTEGER_REGEX.fullmatch(text):  # conversion to float would round a long code
        sign, digits = match.groups()
        return "-" + digits if sign == "-" and digits != "0" else digits
    if _FLOAT_REGEX.fullmatch(text) and np.isfinite(number := float(text)):
        return str(int(number)) if number.is_integer() else repr(number)
    return _BOOLEAN_LABELS.get(text.lower(), text)


def sort_levels(labels: Iterable[str]) -> list[str]:
    """Return the distinct `labels`: numbers by value, then sorted text, then `MISSING_LEVEL`.

    Weekdays and months are in calendar order.
    """

    def get_sort_key(label: str) -> tuple[int, float, str]:
        if _FLOAT_REGEX.fullmatch(label):
            return 0, float(label), label
        return 2 if label == MISSING_LEVEL else 1, 0.0, label

    levels = sorted(set(labels), key=get_sort_key)
    return sort_calendar_levels(levels) or levels


def warn_about_similar_levels(name: str, labels: Iterable[str]) -> None:
    """Warn once if two `labels` differ only in letter case, character width or a trailing dot."""
    first_labels: dict[str, str] = {}
    for label in labels:
        folded = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
        first_label = first_labels.setdefault(folded, label)
        if first_label != label:
            warnings.warn(
                f"Column {quote_value(name)} has both {quote_value(first_label)} and "
                f"{quote_value(label)}, which are fitted as two levels. If they are one, spell "
                "them alike.",
                RankGAMWarning,
                stacklevel=2,
            )
            return


def sort_calendar_levels(labels: list[str]) -> list[str] | None:
    """Return `labels` in calendar order, or None unless they are all weekdays or all months.

    Names are in English, and may be abbreviated to three or more letters.
    """
    for names in (WEEKDAY_NAMES, MONTH_NAMES):
        indices = {
            name.lower()[:length]: index
            for index, name in enumerate(names)
            for length in range(3, len(name) + 1)
        }
        indices[MISSING_LEVEL] = len(names)
        if all(label.lower().rstrip(".") in indices for label in labels):
            return sorted(labels, key=lambda label: indices[label.lower().rstrip(".")])
    return None
