"""Detection of a table's header, columns and data rows in a grid of text."""

import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rankgam.arrays import Bools
from rankgam.data.cells import (
    FORMATTED_NUMBER_PATTERN,
    is_missing_token,
    match_pattern,
    normalise_cells,
    to_numpy_mask,
)
from rankgam.data.dates import is_date_like
from rankgam.data.names import check_column_count, check_column_names, quote_value
from rankgam.errors import InputError, RankGAMWarning
from rankgam.io.read_options import format_option_name

LAYOUT_SAMPLE_ROWS = 200  # enough to pass any title lines, and to show each column's type
TEXT_BLOCK_CELLS = 500_000  # cells held as Python strings at once, which take about 30 MB

_ROW_NUMBER_REGEX = re.compile("[0-9]{1,12}")
_TOTAL_ROW_PATTERN = r"(?i) *(?:grand )?totals?:? *"
_FOOTNOTE_PATTERN = r"(?is)(?:#|\*|(?:source|note)s?\b).*"

TextRow = tuple[int, list[str]]  # the 1-based line on which a row ends, and its cells


@dataclass(frozen=True)
class TableLayout:
    """The position of a table in a grid of text.

    The header ends on the 1-based `header_line` and has `column_count` cells. `column_indices` maps
    the name of each retained column to its index in a row. `has_numeric_first_column` is true if
    the first of them holds numbers or dates.
    """

    header_line: int
    column_count: int
    column_indices: dict[str, int]
    has_numeric_first_column: bool

    def build_blocks(self, rows: Iterable[TextRow]) -> Iterator[pa.Table]:
        """Yield the `rows` below the header as blocks of `column_count` text columns."""
        padded_rows = self._pad_rows(rows)
        while block := list(islice(padded_rows, max(1, TEXT_BLOCK_CELLS // self.column_count))):
            columns = [pa.array(column, pa.string()) for column in zip(*block, strict=True)]
            yield pa.table(columns, names=[str(index) for index in range(self.column_count)])

    def extract_data(self, block: pa.Table) -> pa.Table:
        """Return the retained columns of `block`, named, without blank rows and footnotes."""
        block = block.select(list(self.column_indices.values()))
        block = block.rename_columns(list(self.column_indices))
        if block.num_columns == 1:
            return block  # in a single column, a blank row is a missing value
        if len(block) and match_pattern(last_label := block[0][-1:], _TOTAL_ROW_PATTERN)[0]:
            _emit_warning(
                f"The row {quote_value(last_label[0])} is read as data. "
                "Remove it if it sums the others."
            )
        candidate_rows = np.arange(len(block))  # narrowed to those that are empty after one cell
        for index in range(block.num_columns - 1, 0, -1):
            candidate_rows = candidate_rows[_is_empty(block[index].take(candidate_rows))]
            if not len(candidate_rows):
                return block
        first_cells = pc.utf8_trim_whitespace(block[0].take(candidate_rows))
        is_footnote = match_pattern(first_cells, _FOOTNOTE_PATTERN)
        if self.has_numeric_first_column:
            is_footnote = is_footnote | ~_is_number_or_date(first_cells)
        is_footnote = is_footnote & ~is_missing_token(normalise_cells(first_cells))
        if is_footnote.any():
            footnote = first_cells.filter(is_footnote)[0]
            _emit_warning(f"Skipped the line {quote_value(footnote)} as a note.")
        if (is_empty := _is_empty(first_cells)).any():
            _emit_warning("Skipped the rows in which every cell is empty.")
        is_data = np.ones(len(block), dtype=bool)
        is_data[candidate_rows[is_footnote | is_empty]] = False
        return block.filter(is_data)

    def build_empty_table(self) -> pa.Table:
        """Return a table with the retained columns and no rows."""
        return pa.schema([(name, pa.string()) for name in self.column_indices]).empty_table()

    def _pad_rows(self, rows: Iterable[TextRow]) -> Iterator[list[str | None]]:
        """Yield the `rows` below the header, padded to `column_count`, with None for empty cells.

        Warn of the first row that is too short, and raise `InputError` for one that is too long.
        """
        width = self.column_count
        expected_count = max(self.column_indices.values()) + 1
        has_warned = False
        for line, cells in rows:
            if line <= self.header_line:
                continue
            if width > 1 and len(cells) <= 1 and not _count_nonempty(cells):  # a blank line
                continue
            if _count_nonempty(cells[width:]):
                raise InputError(
                    f"Line {line} has {len(cells)} cells, but the header on line "
                    f"{self.header_line} has {width}. Put quotes around any value that holds the "
                    f"separator, or give {format_option_name('separator')} or "
                    f"{format_option_name('header_row')}."
                )
            if 1 < len(cells) < expected_count and not has_warned:
                _emit_warning(
                    f"Line {line} has {len(cells)} of {expected_count} cells; "
                    "the last count as missing."
                )
                has_warned = True
            yield [cell or None for cell in cells[:width]] + [None] * (width - len(cells))


def detect_layout(rows: Iterable[TextRow], header_row: int | None) -> TableLayout:
    """Detect the layout from the leading `rows`.

    If `header_row` is given, the header is the first non-blank row from that line on. An unnamed
    column is dropped if it is empty, or if it is the first and holds row numbers.
    """
    sample: list[TextRow] = []
    for line, cells in take_leading_rows(rows, header_row):
        sample.append((line, [cell.strip() for cell in cells]))
        if len(sample) * len(cells) > TEXT_BLOCK_CELLS:
            break
    if not sample:
        location = f" from line {header_row} on" if header_row else ""
        raise InputError(f"The file is empty{location}. A table needs a header and rows.")
    header_index = 0 if header_row else _find_header_index(sample)
    header_line, header = sample[header_index]
    body = [cells for _, cells in sample[header_index + 1 :]]
    check_column_count(len(header))

    names = {}
    for index, name in enumerate(header):
        if not name:
            cells = _get_nonempty_cells(body, index)
            if not cells or (index == 0 and _are_increasing_integers(cells)):
                continue
        names[index] = " ".join(name.splitlines()) or f"column_{index + 1}"
    check_column_names(list(names.values()))
    return TableLayout(
        header_line=header_line,
        column_count=len(header),
        column_indices={name: index for index, name in names.items()},
        has_numeric_first_column=_is_mostly_numeric(_get_nonempty_cells(body, min(names))),
    )


def take_leading_rows(rows: Iterable[TextRow], first_line: int | None) -> Iterator[TextRow]:
    """Return up to `LAYOUT_SAMPLE_ROWS` non-blank `rows`, starting at `first_line`."""
    nonblank_rows = (
        (line, cells)
        for line, cells in rows
        if line >= (first_line or 0) and any(map(str.strip, cells))
    )
    return islice(nonblank_rows, LAYOUT_SAMPLE_ROWS)


def _find_header_index(sample: Sequence[TextRow]) -> int:
    """Return the index of the header in `sample`.

    It is the first row with as many non-empty cells as the fullest row of the modal length; its
    first cell may be empty. If that row holds data, the header is the nearest row above it that
    names over half the columns.
    """
    rows = [cells for _, cells in sample]
    frequencies = Counter(map(len, rows))
    modal_length = max(frequencies, key=lambda length: (length > 1, frequencies[length], -length))
    if frequencies[modal_length] == 1 and len(rows) > 2:
        modal_length = frequencies.most_common(1)[0][0]
    full_count = max(_count_nonempty(cells) for cells in rows if len(cells) == modal_length)
    first_full = next(
        index for index, cells in enumerate(rows) if 1 + _count_nonempty(cells[1:]) >= full_count
    )
    if not _is_data_row(rows[first_full], rows[first_full + 1 :]):
        return first_full
    for index in reversed(range(first_full)):
        is_over_half_full = 2 * _count_nonempty(rows[index]) > full_count
        if is_over_half_full and not _is_data_row(rows[index], rows[first_full:]):
            return index
    line, cells = sample[first_full]
    raise InputError(
        f"Found no header: line {line} looks like data, {quote_value(' | '.join(cells))}. "
        f"Add a line of column names, or give {format_option_name('header_row')} or "
        f"{format_option_name('separator')}."
    )


def _is_data_row(row: list[str], rows_below: Sequence[list[str]]) -> bool:
    """Return whether `row` has a number or a date, and no text above a column of such values."""
    cells = normalise_cells(pa.array(row, pa.string()))
    is_numeric = _is_number_or_date(cells)
    numeric_cells = [row[index] for index in np.flatnonzero(is_numeric)]
    if not numeric_cells:
        return False
    if rows_below and _are_numeric_column_names(numeric_cells):
        return False
    text_indices = np.flatnonzero(~is_numeric & ~is_missing_token(cells))
    return not any(
        _is_mostly_numeric(_get_nonempty_cells(rows_below, int(index))) for index in text_indices
    )


def _are_numeric_column_names(cells: list[str]) -> bool:
    """Return whether `cells` are pandas' default names 0, 1, 2, ..., or consecutive years."""
    if len(cells) < 2 or not _are_increasing_integers(cells):
        return False
    first = int(cells[0])
    are_consecutive = int(cells[-1]) - first == len(cells) - 1
    return are_consecutive and (first == 0 or len(cells[0]) == len("2024"))


def _are_increasing_integers(cells: Sequence[str]) -> bool:
    if not all(_ROW_NUMBER_REGEX.fullmatch(cell) for cell in cells):
        return False
    return all(before < after for before, after in pairwise(map(int, cells)))


def _get_nonempty_cells(rows: Iterable[list[str]], column_index: int) -> list[str]:
    return [row[column_index] for row in rows if column_index < len(row) and row[column_index]]


def _is_mostly_numeric(column: Sequence[str]) -> bool:
    """Return whether over half of the non-missing cells of `column` are numbers or dates."""
    cells = normalise_cells(pa.array(column, pa.string()))
    return bool(2 * _is_number_or_date(cells).sum() > (~is_missing_token(cells)).sum())


def _is_number_or_date(cells: pa.Array) -> Bools:
    return match_pattern(cells, FORMATTED_NUMBER_PATTERN) | is_date_like(cells)


def _is_empty(cells: pa.Array) -> Bools:
    return to_numpy_mask(pc.equal(pc.utf8_trim_whitespace(cells).fill_null(""), ""))


def _count_nonempty(cells: Iterable[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def _emit_warning(message: str) -> None:
    warnings.warn(message, RankGAMWarning, stacklevel=2)
