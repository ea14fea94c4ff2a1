"""Validation of column names, and quoting of names and values in messages."""

import difflib
import heapq
from collections import Counter
from collections.abc import Sequence

from rankgam.errors import InputError
from rankgam.limits import MAX_COLUMNS

MAX_LISTED_NAMES = 12  # in one message; a longer list would obscure the remedy
MAX_QUOTED_LENGTH = 80  # characters of one name or value in a message
MAX_COMPARED_NAMES = 200  # names passed to difflib, which takes tens of microseconds for each


def quote_value(value: object) -> str:
    """Return `value` for a message: truncated, quoted and with control characters escaped."""
    text = str(value)
    return repr(text if len(text) <= MAX_QUOTED_LENGTH else text[:MAX_QUOTED_LENGTH] + "...")


def require_column(name: str, columns: Sequence[str], role: str) -> None:
    """Raise `InputError` if `name` is not in `columns`, and suggest the closest name.

    `role` tells the user where the name was given, such as "response".
    """
    if name in columns:
        return
    message = f"The table has no column {quote_value(name)} ({role})."
    if (closest := _find_closest_name(str(name), columns)) is not None:
        raise InputError(f"{message} Did you mean {quote_value(closest)}?")
    listing = ", ".join(map(quote_value, columns[:MAX_LISTED_NAMES])) or "none"
    if len(columns) > MAX_LISTED_NAMES:
        listing += f" and {len(columns) - MAX_LISTED_NAMES:,} more"
    raise InputError(f"{message} Its columns are: {listing}.")


def check_column_count(column_count: int) -> None:
    """Raise `InputError` if `column_count` exceeds `MAX_COLUMNS`."""
    if column_count > MAX_COLUMNS:
        raise InputError(
            f"The table has {column_count:,} columns; the limit is {MAX_COLUMNS:,}. "
            "Keep fewer columns, or transpose it if each column is an observation."
        )


def check_column_names(names: Sequence[str]) -> None:
    """Raise `InputError` if there are too many `names`, or if one is duplicated."""
    check_column_count(len(names))
    if len(set(names)) < len(names):
        name, count = Counter(names).most_common(1)[0]
        raise InputError(
            f"The table has {count} columns named {quote_value(name)}. Rename or drop one."
        )


def _find_closest_name(name: str, columns: Sequence[str]) -> str | None:
    """Return the column that is most similar to `name`, ignoring case, or None if none is close."""
    target = name[:MAX_QUOTED_LENGTH].strip().casefold()
    by_folded_name = {column[:MAX_QUOTED_LENGTH].strip().casefold(): column for column in columns}
    if target in by_folded_name:
        return by_folded_name[target]
    bigrams = {target[start : start + 2] for start in range(len(target) - 1)}
    candidates = heapq.nlargest(
        MAX_COMPARED_NAMES,
        by_folded_name,
        key=lambda column: sum(map(column.__contains__, bigrams)),
    )
    matches = difflib.get_close_matches(target, candidates, n=1)
    return by_folded_name[matches[0]] if matches else None
