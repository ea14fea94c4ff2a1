"""The number format of a file: its decimal mark, thousands separators, signs and unit symbols."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rankgam.data.cells import (
    FORMATTED_NUMBER_PATTERN,
    UNIT_SYMBOL_PATTERN,
    is_missing_token,
    match_pattern,
    normalise_cells,
)
from rankgam.data.names import quote_value
from rankgam.errors import InputError
from rankgam.io.read_options import format_option_name

# This many cells are examined at a time. The first sample nearly always determines the mark.
DECIMAL_SAMPLE_CELLS = 100_000


def detect_decimal_mark(blocks: Iterable[pa.Table], assume_decimal_point: bool) -> str:
    """Return the decimal mark of the first unambiguous numbers in `blocks`, such as 2.5 or 1.234,5.

    Raise `InputError` if a sample shows both marks, or if every number with a mark is ambiguous,
    like 1.234 or 1,234. With `assume_decimal_point`, 1.234 alone is read as a decimal.
    """
    ambiguous_example = None
    for block in blocks:
        block = block.select([field.name for field in block.schema if is_string_type(field.type)])
        if not block.num_columns:
            continue
        sample_rows = max(2, DECIMAL_SAMPLE_CELLS // block.num_columns)
        for start in range(0, len(block), sample_rows):
            examples = _find_format_examples(block.slice(start, sample_rows))
            if "." in examples and "," in examples:
                raise InputError(
                    f"The file has both a decimal point ({examples['.']}) and a decimal comma "
                    f"({examples[',']}). Correct one of them, or give "
                    f"{format_option_name('decimal')}."
                )
            if "." in examples or "," in examples:
                return "." if "." in examples else ","
            ambiguous_example = ambiguous_example or examples.get("1,234")
            if not assume_decimal_point:
                ambiguous_example = ambiguous_example or examples.get("1.234")
    if ambiguous_example:
        raise InputError(
            f"The file does not show whether {ambiguous_example} has a decimal mark or a thousands "
            f"separator. Give {format_option_name('decimal')} as '.' or ','."
        )
    return "."


def normalise_numbers(cells: pa.Array, decimal_mark: str) -> pa.Array:
    """Rewrite the `cells` that are numbers with this `decimal_mark` as float literals.

    A percentage is divided by 100.
    """
    stripped = _strip_units(cells)
    ungrouped = pc.replace_substring_regex(stripped, _build_thousands_pattern(decimal_mark), "")
    is_number = match_pattern(stripped, _build_number_pattern(decimal_mark))
    literals = pc.if_else(is_number, pc.replace_substring(ungrouped, ",", "."), stripped)
    hundredths = pc.replace_substring_regex(literals, "^(.+)$", r"\1e-2")
    return pc.if_else(pc.match_substring(cells, "%"), hundredths, literals)


def find_unit_symbols(cells: pa.Array) -> set[str]:
    """Return the percent and currency symbols in `cells`, and "" if some cell has none."""
    symbols = pc.replace_substring_regex(cells.drop_null(), f"[^{UNIT_SYMBOL_PATTERN[1:-1]}]", "")
    return set(symbols.unique().to_pylist())


def is_string_type(dtype: pa.DataType) -> bool:
    """Return whether `dtype` is Arrow's `string` or `large_string`."""
    return bool(pa.types.is_string(dtype) or pa.types.is_large_string(dtype))


def _strip_units(cells: pa.Array) -> pa.Array:
    """Remove unit symbols, and rewrite (5), 5- and a Unicode minus sign with a leading hyphen."""
    cells = pc.replace_substring_regex(cells, rf"\pZ?{UNIT_SYMBOL_PATTERN}\pZ?", "")
    return pc.replace_substring_regex(cells, r"^(?:\((.+)\)|\x{2212}(.+)|(.+)-)$", r"-\1\2\3")


def _build_thousands_pattern(decimal_mark: str) -> str:
    """Return a pattern for a thousands separator: the other mark, an apostrophe or a space."""
    other_mark = "," if decimal_mark == "." else "."
    return rf"[{other_mark}'\x{{2019}}\pZ]"


def _build_number_pattern(decimal_mark: str) -> str:
    """Return a pattern for a number with this `decimal_mark`, with or without digit grouping."""
    separator = _build_thousands_pattern(decimal_mark)
    fraction = rf"[{decimal_mark}]\d*"
    thousands = rf"\d{{0,2}}(?:{separator}\d{{3}})+"
    lakhs = rf"\d?(?:{separator}\d\d)+{separator}\d{{3}}"  # Indian grouping, as in 12,34,567
    grouped = rf"[1-9](?:{thousands}|{lakhs})(?:{fraction})?"
    ungrouped = rf"(?:\d+(?:{fraction})?|{fraction}\d)(?:[eE][+-]?\d+)?"
    return rf"[+-]?(?:{grouped}|{ungrouped})"


def _find_format_examples(block: pa.Table) -> dict[str, str]:
    """Return a description of the first cell of each format in the mostly numeric columns.

    The keys "." and "," are for numbers that allow only that decimal mark. The keys "1.234" and
    "1,234" are for numbers that allow both.
    """
    chunks = [chunk.cast(pa.large_string()) for column in block.columns for chunk in column.chunks]
    cells = normalise_cells(pa.concat_arrays(chunks))
    shape = block.num_columns, len(block)
    is_number = match_pattern(cells, FORMATTED_NUMBER_PATTERN).reshape(shape)
    is_present = ~is_missing_token(cells).reshape(shape)
    is_numeric_column = 2 * is_number.sum(axis=1) > is_present.sum(axis=1)
    is_evidence = (is_number & is_numeric_column[:, None]).ravel()
    stripped = _strip_units(cells)
    allows_point = is_evidence & match_pattern(stripped, _build_number_pattern("."))
    allows_comma = is_evidence & match_pattern(stripped, _build_number_pattern(","))
    masks = {
        ".": allows_point & ~allows_comma,
        ",": allows_comma & ~allows_point,
        "1.234": allows_point & allows_comma & match_pattern(stripped, r".*\..*"),
        "1,234": allows_point & allows_comma & match_pattern(stripped, ".*,.*"),
    }
    examples = {}
    for number_format, mask in masks.items():
        if mask.any():
            index = int(np.argmax(mask))
            name = block.field(index // len(block)).name
            examples[number_format] = f"{quote_value(cells[index])} in column {quote_value(name)}"
    return examples
