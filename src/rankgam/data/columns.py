"""Inference of a column's kind, and conversion of its values to floats or factor codes."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
import pyarrow as pa

from rankgam.arrays import Bools, Floats, Ints
from rankgam.data.cells import (
    FORMATTED_NUMBER_PATTERN,
    is_missing_token,
    match_pattern,
    normalise_cells,
    parse_numbers,
    to_numpy_mask,
)
from rankgam.data.cycles import parse_clock_times
from rankgam.data.dates import infer_date_order, is_date_like, parse_dates, to_epoch_days
from rankgam.data.levels import (
    MISSING_LEVEL,
    format_cell,
    sort_calendar_levels,
    sort_levels,
    to_level_label,
)
from rankgam.data.names import quote_value
from rankgam.errors import InputError

# "clock" is a time of day, and "ignored" is text that is distinct on nearly every row.
ColumnKind = Literal["number", "date", "clock", "factor", "ignored"]

# With more distinct values per row than this, levels have too few replicates to be estimated.
MAX_DISTINCT_LEVEL_FRACTION = 0.9
# A text column is numeric, or a date column, if this fraction of its distinct values is.
MIN_PARSEABLE_FRACTION = 0.8
# Up to this many distinct integers may be the codes of a factor, beside levels such as "other".
MAX_INTEGER_CODES = 20
# Among integer codes, text on at most this fraction of the rows is a typo and not a level.
MAX_TYPO_FRACTION = 0.02
MIN_DISTINCT_CLOCK_TIMES = 4  # a column with fewer times of day is a factor
# The key in `DataFrame.attrs` of the numeric codes of Stata and SPSS value labels.
LABEL_CODES_ATTRIBUTE = "rankgam codes"

# This matches the labels of bins, such as "<5", "4+", "3 or more", "1-2" and "over 65".
_BIN_LABEL_PATTERN = r"(?i)[<>≤≥]=? ?\d+|\d+ ?(?:\+|plus|(?:or|and) \w+|(?:-|to) ?\d+)|(?:\w+ )+\d+"


def infer_column_kind(series: pd.Series, name: str) -> ColumnKind:
    """Return the kind of `series`, from its dtype or else from its values as text.

    Raise `InputError` if the values are numbers or dates except for a few typos.
    """
    dtype = series.dtype
    if dtype.kind in "fium":
        return "number"
    if dtype.kind == "M" or isinstance(dtype, pd.PeriodDtype):
        return "date"
    if dtype.kind == "b" or _is_categorical(series):
        return "factor"
    return _infer_text_kind(_TextColumn.from_series(series, name))


def get_label_codes(series: pd.Series) -> dict[str, float] | None:
    """Return the numeric code of each label of `series`, if a Stata or SPSS file defined them."""
    if not _is_categorical(series):
        return None
    codes: dict[Any, dict[str, float]] = series.attrs.get(LABEL_CODES_ATTRIBUTE, {})
    return codes.get(series.name)


def infer_column_date_order(series: pd.Series, name: str) -> str:
    """Return "dmy", "mdy" or "ymd" for a `series` of dates in text."""
    return infer_date_order([_TextColumn.from_series(series, name).cells], name)


def to_float_array(
    series: pd.Series, name: str, kind: ColumnKind, date_order: str | None = None
) -> Floats:
    """Convert `series` to float64, with NaN for missing values.

    Dates and durations are in days, and times of day in hours. `date_order` is inferred if it is
    None. The result may be a read-only view of `series`, and may contain infinities.
    """
    dtype = series.dtype
    if kind != "date":
        if dtype.kind in "fiub":
            return series.to_numpy(dtype=np.float64)
        if dtype.kind == "m":
            return np.asarray(np.asarray(pa.array(series)) / np.timedelta64(1, "D"))
    elif dtype.kind == "M":
        return to_epoch_days(np.asarray(pa.array(series)))  # Arrow stores every time zone as UTC
    if label_codes := get_label_codes(series):
        return series.map(label_codes).to_numpy(float)
    text = _TextColumn.from_series(series, name)
    return np.append(text.parse_cells(kind, date_order), np.nan)[text.codes]


def encode_factor(series: pd.Series) -> tuple[Ints, list[str]]:
    """Return each row's code, and the labels of the levels that occur in `series`.

    A categorical keeps its declared order. Other levels are in the order of `sort_levels`.
    """
    is_categorical = _is_categorical(series)
    if is_categorical and isinstance(series.dtype, pd.ArrowDtype):
        # pandas sorts an Arrow dictionary by value, and a Categorical in its declared order.
        series = pa.chunked_array(pa.array(series)).to_pandas().rename(series.name)
    is_integer = series.dtype.kind in "iu" and not series.hasnans
    codes, uniques = _factorize_scalars(series, str(series.name), sort=is_categorical or is_integer)
    if is_integer:  # a fast path for identifiers, which may have many levels
        return codes, list(map(str, uniques.tolist()))
    labels = [to_level_label(value) for value in uniques]
    if (codes < 0).any():
        labels.append(MISSING_LEVEL)  # the code -1 indexes the last label
    if is_categorical:
        levels = sorted(dict.fromkeys(labels), key=lambda level: level == MISSING_LEVEL)
        if levels == sorted(levels, key=lambda level: (level == MISSING_LEVEL, level)):
            # Alphabetical order is pandas' default, so the user did not choose it.
            levels = sort_calendar_levels(levels) or levels
    else:
        levels = sort_levels(labels)
    level_codes = {level: code for code, level in enumerate(levels)}
    return np.array([level_codes[label] for label in labels], dtype=np.intp)[codes], levels


@dataclass(frozen=True)
class _TextColumn:
    """A dictionary-encoded column.

    `cells` holds the distinct values as normalised text, and `codes` each row's index into
    `cells`, or -1 for a null.
    """

    name: str
    row_labels: pd.Index
    codes: Ints
    cells: pa.Array

    @classmethod
    def from_series(cls, series: pd.Series, name: str) -> Self:
        codes, uniques = _factorize_scalars(series, name)
        try:
            if uniques.inferred_type != "string":
                uniques = pd.Index([format_cell(value) for value in uniques], dtype=object)
            cells = pa.chunked_array([pa.array(uniques, pa.large_string())]).combine_chunks()
        except UnicodeError as error:
            raise InputError(
                f"Column {quote_value(name)} holds text that is not valid Unicode. "
                "Read its file again in the right encoding."
            ) from error
        return cls(name, series.index, codes, normalise_cells(cells))

    def parse_cells(self, kind: ColumnKind, date_order: str | None = None) -> Floats:
        """Return `cells` as days, hours or numbers, according to `kind`.

        Raise `InputError` if a cell is neither parseable nor missing.
        """
        if kind == "date":
            expected = "date"
            date_order = date_order or infer_date_order([self.cells], self.name)
            values = parse_dates(self.cells, date_order)
        elif kind == "clock":
            expected = "clock time"
            values = parse_clock_times(self.cells)
        else:
            expected = "number"
            values = parse_numbers(self.cells)
        if (is_invalid := np.isnan(values) & ~is_missing_token(self.cells)).any():
            raise self.build_parse_error(is_invalid, expected)
        return values

    def build_parse_error(self, is_invalid: Bools, expected: str) -> InputError:
        """Return an error that names the first row whose cell `is_invalid` marks."""
        is_word = is_invalid & ~match_pattern(self.cells, FORMATTED_NUMBER_PATTERN)
        if is_word.any():  # among "1,5" and "2,5", a word is what prevented their conversion
            is_invalid = is_word
        rows = np.flatnonzero(np.append(is_invalid, False)[self.codes])
        cell = self.cells.take([self.codes[rows[0]]])
        count_note = f" ({len(rows):,} such rows)" if len(rows) > 1 else ""
        remedy = "Correct it or leave it empty"
        if expected == "number" and match_pattern(cell, FORMATTED_NUMBER_PATTERN)[0]:
            remedy = "Write it as in 1234.5, or give --decimal (decimal= of rankgam.read_table)"
        return InputError(
            f"Column {quote_value(self.name)} should hold {expected}s, but row "
            f"{self.row_labels[rows[0]]} has {quote_value(cell[0])}{count_note}. {remedy}. To fit "
            "the column as a factor, name it in categorical; to leave it out, in exclude."
        )


def _infer_text_kind(text: _TextColumn) -> ColumnKind:
    """Return the first kind that fits `text`: number, date, clock, and then factor or ignored."""
    cells = text.cells
    is_present = ~is_missing_token(cells)
    if not is_present.any():
        return "number" if cells.null_count == len(cells) else "factor"
    values = parse_numbers(cells)
    is_word = is_present & np.isnan(values)
    if not is_word.any():
        return "number"

    min_parseable = MIN_PARSEABLE_FRACTION * is_present.sum()
    # Every date and time has two adjacent digits, which is much faster to test than their formats.
    if match_pattern(cells, r"(?s).*\d\d.*").sum() >= min_parseable:
        is_date = is_date_like(cells)
        if is_date.sum() >= min_parseable:
            if (is_invalid := is_present & ~is_date).any():
                raise text.build_parse_error(is_invalid, "date")
            text.parse_cells("date")  # raises for an ambiguous order or a day that does not exist
            return "date"
        has_enough_times = is_present.sum() >= MIN_DISTINCT_CLOCK_TIMES
        if has_enough_times and not np.isnan(parse_clock_times(cells)[is_present]).any():
            return "clock"

    row_counts = np.bincount(text.codes[text.codes >= 0], minlength=len(cells))
    if _are_typos(cells, is_word, values, row_counts * is_present):
        raise text.build_parse_error(is_word, "number")
    is_level = to_numpy_mask(cells.is_valid())
    max_levels = max(2, MAX_DISTINCT_LEVEL_FRACTION * row_counts[is_level].sum())
    return "ignored" if is_level.sum() > max_levels else "factor"


def _are_typos(cells: pa.Array, is_word: Bools, values: Floats, row_counts: Ints) -> bool:
    """Return whether the cells that `is_word` marks are typos in a numeric column, and not levels.

    For each of the distinct `cells`, `values` holds its number or NaN, and `row_counts` its
    frequency.
    """
    is_float = ~np.isnan(values)
    if not is_float.any() and len(cells) <= MAX_INTEGER_CODES:
        return False
    numeric_count = (is_float | match_pattern(cells, FORMATTED_NUMBER_PATTERN)).sum()
    if numeric_count > MAX_INTEGER_CODES:
        return bool(numeric_count >= MIN_PARSEABLE_FRACTION * (is_float | is_word).sum())
    typo_count = row_counts[is_word & ~match_pattern(cells, _BIN_LABEL_PATTERN)].sum()
    if typo_count == 0 or row_counts[is_float].sum() <= row_counts[is_word].sum():
        return False
    are_integers = (values[is_float] == np.floor(values[is_float])).all()
    return bool(not are_integers or typo_count <= max(1, MAX_TYPO_FRACTION * row_counts.sum()))


def _is_categorical(series: pd.Series) -> bool:
    dtype = series.dtype
    if isinstance(dtype, pd.ArrowDtype):
        return bool(pa.types.is_dictionary(dtype.pyarrow_dtype))
    return isinstance(dtype, pd.CategoricalDtype)


def _factorize_scalars(series: pd.Series, name: str, sort: bool = False) -> tuple[Ints, pd.Index]:
    """Return each row's code, or -1 for a null, and the distinct values of `series`.

    Raise `InputError` if a value is a collection or a complex number.
    """

    def is_compound(value: Any) -> bool:
        is_text = isinstance(value, str | bytes)
        return not is_text and isinstance(value, Collection | complex | np.complexfloating)

    try:
        codes, uniques = pd.factorize(series, sort=sort)
        if uniques.dtype == np.float32:  # as a Python float, 0.1 would be 0.10000000149
            return codes, pd.Index(uniques.to_numpy().astype(str))
        if uniques.inferred_type in ("string", "integer") or not any(map(is_compound, uniques)):
            return codes, uniques
    except TypeError, NotImplementedError:  # lists and dicts are unhashable
        pass
    compound_items = ((row, value) for row, value in series.items() if is_compound(value))
    row, value = next(compound_items, ("?", series.dtype))
    raise InputError(
        f"Column {quote_value(name)} has {quote_value(value)} in row {row}, which is not one real "
        "number, date or label. Split it into scalar columns, or name it in exclude."
    )
