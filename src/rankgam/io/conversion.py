"""Conversion of blocks of text columns to numbers and dates, by file-wide conventions."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rankgam.data.cells import (
    FLOAT_PATTERN,
    FORMATTED_NUMBER_PATTERN,
    is_missing_token,
    match_pattern,
    normalise_cells,
    parse_numbers,
)
from rankgam.data.dates import (
    infer_date_order,
    is_date_like,
    is_order_dependent,
    parse_dates,
    to_datetimes,
)
from rankgam.data.levels import to_level_label
from rankgam.data.names import quote_value
from rankgam.errors import InputError
from rankgam.io.number_formats import (
    detect_decimal_mark,
    find_unit_symbols,
    is_string_type,
    normalise_numbers,
)
from rankgam.io.read_options import ReadOptions, format_option_name

MAX_EXACT_INTEGER = 2.0**53  # float64 rounds larger integers, which therefore stay text
TRIAL_CAST_LENGTH = 32  # a cast that fails is slow, so it is first tried on this many cells


@dataclass(frozen=True)
class TableSource:
    """A table that can be read repeatedly. Each call of `read_blocks` yields at least one block.

    `assume_decimal_point` says whether 1.234 is a decimal when no other number shows the decimal
    mark. `label_codes` holds the numeric code of each value label, by column name.
    """

    read_blocks: Callable[[], Iterator[pa.Table]]
    assume_decimal_point: bool = True
    label_codes: dict[str, dict[str, float]] = field(default_factory=dict)


class TypeConverter:
    """Converts the text columns of a `TableSource` to numbers and dates.

    When a block does not determine the decimal mark, a date order or a column's type, the source
    is scanned from its start, and the result is cached.
    """

    def __init__(self, source: TableSource, options: ReadOptions) -> None:
        self.source = source
        self.options = options
        self.date_orders: dict[str, str] = {}
        self.unit_symbols: dict[str, set[str]] = {}
        self._decimal_mark: str | None = None
        self._is_convertible_by_name: dict[str, bool] = {}

    def convert_blocks(
        self, text_columns: Collection[str] = (), blocks: Iterable[pa.Table] | None = None
    ) -> Iterator[pa.Table]:
        """Yield the converted `blocks`, which default to all blocks of the source.

        A column of a block becomes numbers or dates if all of its cells in that block can. The
        `text_columns` stay text.
        """
        text_names = set(text_columns)
        for block in self.source.read_blocks() if blocks is None else blocks:
            names = block.column_names
            columns = block.columns
            for index, (name, column) in enumerate(zip(names, columns, strict=True)):
                if is_string_type(column.type):
                    convert = self._convert_to_labels if name in text_names else self._convert_cells
                    columns[index] = convert(column.combine_chunks(), name)
            yield pa.table(columns, names=names)

    def _resolve_decimal_mark(self) -> str:
        """Return the decimal mark of the options, or else detect it on the first call."""
        if self._decimal_mark is None:
            self._decimal_mark = self.options.decimal or detect_decimal_mark(
                self.source.read_blocks(), self.source.assume_decimal_point
            )
        return self._decimal_mark

    def _read_column(self, name: str) -> Iterator[pa.Array]:
        """Yield the normalised cells of the column `name` in each block of the source."""
        for block in self.source.read_blocks():
            yield normalise_cells(block[name].combine_chunks())

    def _convert_cells(self, cells: pa.Array, name: str) -> pa.Array:
        """Return `cells` as numbers or dates if they all are, and otherwise as normalised text."""
        if cells.null_count == len(cells):
            return pa.nulls(len(cells))
        if (values := self._cast_floats(cells)) is not None:
            return values
        cells = normalise_cells(cells)
        if (values := self._cast_floats(cells)) is not None:
            return values
        encoded = cells.dictionary_encode()
        values = self._parse_formatted_cells(encoded.dictionary, name)
        return cells if values is None else values.take(encoded.indices)

    def _convert_to_labels(self, cells: pa.Array, name: str) -> pa.Array:
        """Return `cells` as text, with the level labels that `read_table` would give the column."""
        cells = normalise_cells(cells)
        if self._cast_floats(cells) is not None:
            return cells
        values = self._convert_cells(cells, name)
        has_words = is_string_type(values.type) and not is_missing_token(cells).all()
        if has_words or cells.null_count == len(cells) or not self._is_convertible(name):
            return cells
        if is_string_type(values.type):  # every cell is a missing token such as "-"
            return pa.nulls(len(cells), cells.type)
        encoded = values.dictionary_encode()
        labels = pa.array(map(to_level_label, encoded.dictionary.to_pylist()), cells.type)
        return labels.take(encoded.indices)

    def _cast_floats(self, cells: pa.Array) -> pa.Array | None:
        """Return `cells` as float64 if they are all float literals, or else None.

        This is the fast path. It does not apply to dots that may be thousands separators.
        """
        with suppress(pa.ArrowInvalid):
            cells[:TRIAL_CAST_LENGTH].cast(pa.float64())
            values = cells.cast(pa.float64())
            if values.null_count == len(values) or _has_inexact_integers(cells, values):
                return None
            # The cached mark saves the search for dots, which in turn may save the detection.
            if (
                self._decimal_mark == "."
                or not match_pattern(cells, r".*\..*").any()
                or self._resolve_decimal_mark() == "."
            ):
                return values
        return None

    def _parse_formatted_cells(self, cells: pa.Array, name: str) -> pa.Array | None:
        """Parse the distinct `cells` as numbers or dates in any supported format.

        Return None if some are neither, or if the column mixes unit symbols. A currency symbol may
        be omitted from some cells, but a percent sign may not.
        """
        is_missing = is_missing_token(cells)
        if is_missing.all():
            return None if len(cells) else pa.nulls(0)
        cells = pc.if_else(is_missing, None, cells)
        if (is_missing | is_date_like(cells)).all():
            return self._parse_date_cells(cells, name)
        is_number = match_pattern(cells, f"{FORMATTED_NUMBER_PATTERN}|{FLOAT_PATTERN}")
        if not (is_missing | is_number).all():
            return None
        symbols = self.unit_symbols.setdefault(name, set())
        symbols.update(find_unit_symbols(cells))
        if len(symbols if "%" in symbols else symbols - {""}) > 1:
            return None
        literals = normalise_numbers(cells, self._resolve_decimal_mark())
        values = pa.array(parse_numbers(literals), from_pandas=True)
        if values.null_count > is_missing.sum() or _has_inexact_integers(literals, values):
            return None
        return values

    def _parse_date_cells(self, cells: pa.Array, name: str) -> pa.Array | None:
        """Return the date-like `cells` as timestamps, or None if one is not a valid date.

        Raise `InputError` if such a cell is valid in another date order.
        """
        order = self.options.date_order or self.date_orders.get(name)
        if order is None and is_order_dependent(cells).any():
            order = infer_date_order((block.unique() for block in self._read_column(name)), name)
            self.date_orders[name] = order
        days = parse_dates(cells, order or "dmy")
        invalid_cells = cells.filter(np.isnan(days)).drop_null()
        if not len(invalid_cells):
            return pa.array(to_datetimes(days), from_pandas=True)
        if any(np.isfinite(parse_dates(invalid_cells, other)).any() for other in ("dmy", "mdy")):
            raise InputError(
                f"Column {quote_value(name)} has {quote_value(invalid_cells[0])}, which is no date "
                f"in the order {order}. Correct it, or change {format_option_name('date_order')}."
            )
        return None

    def _is_convertible(self, name: str) -> bool:
        """Return whether the whole column `name` is numbers or is dates, so that "-" is missing."""
        if name not in self._is_convertible_by_name:
            types = set()
            for cells in self._read_column(name):
                if not is_missing_token(cells).all():
                    types.add(self._convert_cells(cells, name).type)
                if any(map(is_string_type, types)):
                    break
            has_text = any(map(is_string_type, types))
            self._is_convertible_by_name[name] = len(types) == 1 and not has_text
        return self._is_convertible_by_name[name]


def _has_inexact_integers(cells: pa.Array, values: pa.Array) -> bool:
    """Return whether `cells` has an integer that is too large for `values` to hold exactly."""
    is_large = np.abs(values.to_numpy(zero_copy_only=False)) >= MAX_EXACT_INTEGER
    return bool(is_large.any() and match_pattern(cells.filter(is_large), r"-?\d+").any())
