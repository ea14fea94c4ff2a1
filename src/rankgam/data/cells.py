"""Recognition of missing values and numbers in Arrow string arrays.

Each function but `normalise_cells` expects `cells` without leading or trailing whitespace.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rankgam.arrays import Bools, Floats

# These are missing in any column. They are case-sensitive: "Na" is sodium and "Nan" is a name.
MISSING_TOKENS = (
    *("", "NA", "na", "N/A", "n/a", "N/a", "N.A.", "n.a.", "<NA>", "NaN", "nan", "NAN", "NaT"),
    *("NULL", "null", "Null", "\\N", "?", ".", "(missing)"),
    *("#N/A", "#NA", "#NULL!", "#DIV/0!", "#VALUE!", "#NUM!", "#REF!", "#NAME?"),
)
# These are missing in a numeric or date column, in any letter case, but are levels in a factor.
NUMERIC_MISSING_TOKENS = (
    *("none", "nil", "missing", "na", "nan", "-nan"),
    *("-", "--", "---", "\u2013", "\u2014"),
)

FLOAT_PATTERN = r"(?i)[+-]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[+-]?[0-9]+)?|inf|infinity)"
UNIT_SYMBOL_PATTERN = "[%$€£¥₹]"
# This matches a number with any decimal mark, thousands separator, sign notation or unit symbol.
FORMATTED_NUMBER_PATTERN = (
    rf"(?i)[(+\-\x{{2212}}]?(?:{UNIT_SYMBOL_PATTERN}\pZ?)?-?"
    r"[.,]?[0-9]+(?:[.,'\x{2019}\pZ][0-9]{2,3})*(?:[.,][0-9]*)?(?:e[+-]?[0-9]+)?"
    rf"(?:\pZ?{UNIT_SYMBOL_PATTERN})?[)-]?"
)


def to_numpy_mask(flags: pa.Array) -> Bools:
    """Convert Arrow booleans to a NumPy mask, in which null is False."""
    return np.asarray(flags.fill_null(False), dtype=bool)


def match_pattern(cells: pa.Array, pattern: str) -> Bools:
    """Return a mask of the `cells` that match the RE2 `pattern` in full."""
    return to_numpy_mask(pc.match_substring_regex(cells, f"^(?:{pattern})$"))


def normalise_cells(cells: pa.Array) -> pa.Array:
    """Strip whitespace from `cells`, and replace the `MISSING_TOKENS` with null."""
    cells = pc.utf8_trim_whitespace(cells)
    return pc.if_else(pc.is_in(cells, pa.array(MISSING_TOKENS, cells.type)), None, cells)


def is_missing_token(cells: pa.Array) -> Bools:
    """Return a mask of the `cells` that are null or among the `NUMERIC_MISSING_TOKENS`."""
    is_token = pc.is_in(pc.utf8_lower(cells), pa.array(NUMERIC_MISSING_TOKENS, cells.type))
    return to_numpy_mask(pc.or_(pc.is_null(cells), is_token))


def parse_numbers(cells: pa.Array) -> Floats:
    """Return the value of each cell that matches `FLOAT_PATTERN`, and NaN for the others."""
    literals = pc.if_else(match_pattern(cells, FLOAT_PATTERN), cells, None)
    return np.asarray(literals.cast(pa.float64()).fill_null(np.nan))
