"""Selection of the reader for a file's format, and the reader of workbooks."""

from datetime import timedelta
from pathlib import Path
from typing import Any

from rankgam.data.names import MAX_LISTED_NAMES, quote_value
from rankgam.errors import InputError
from rankgam.extras import require_extra
from rankgam.io.conversion import TableSource
from rankgam.io.delimited import DelimitedFile
from rankgam.io.labelled import READSTAT_READERS, open_labelled_source
from rankgam.io.layout import detect_layout
from rankgam.io.read_options import ReadOptions, format_option_name

PARQUET_SUFFIXES = (".parquet", ".pq")
EXCEL_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def open_source(path: Path, options: ReadOptions) -> TableSource:
    """Open `path` with the reader for its suffix.

    A directory is read as Parquet, and a file with an unknown suffix as delimited text.
    """
    suffix = path.suffix.lower()
    if suffix in PARQUET_SUFFIXES or path.is_dir():
        from rankgam.io.parquet import ParquetTable  # slow to import

        return TableSource(ParquetTable.from_path(path).read_blocks)
    if suffix in EXCEL_SUFFIXES:
        return _open_workbook_source(path, options)
    if suffix in READSTAT_READERS:
        return open_labelled_source(path)
    file = DelimitedFile(path, options)
    return TableSource(file.read_blocks, assume_decimal_point=file.separator == ",")


def _open_workbook_source(path: Path, options: ReadOptions) -> TableSource:
    """Read one sheet of the workbook at `path` into memory, as text."""
    calamine = require_extra("python_calamine", "files")
    load_merged_cells = path.suffix.lower() != ".ods"  # calamine cannot read those of ODS files
    try:
        with path.open("rb") as file:
            workbook = calamine.CalamineWorkbook.from_filelike(file)
            sheet = _select_sheet(calamine, workbook, options.sheet, load_merged_cells)
            grid = sheet.to_python(skip_empty_area=False)
            merged_ranges = sheet.merged_cell_ranges if load_merged_cells else []
    except calamine.CalamineError as error:
        raise ValueError(f"it is not a workbook, or is damaged ({error})") from error
    rows = [(line, list(map(_format_sheet_cell, cells))) for line, cells in enumerate(grid, 1)]
    layout = detect_layout(rows, options.header_row)
    for (top, left), (bottom, right) in merged_ranges:
        if top < layout.header_line:  # a title or a header is not repeated
            continue
        for _, cells in rows[top : bottom + 1]:
            _, top_cells = rows[top]
            cells[left : right + 1] = top_cells[left : left + 1] * len(cells[left : right + 1])
    blocks = [layout.build_empty_table(), *map(layout.extract_data, layout.build_blocks(rows))]
    return TableSource(lambda: iter(blocks), assume_decimal_point=False)


def _select_sheet(
    calamine: Any, workbook: Any, requested: str | int | None, load_merged_cells: bool
) -> Any:
    """Return the sheet whose name or 1-based number is `requested`.

    If that is None, return the only visible sheet that holds a table.
    """
    names = workbook.sheet_names
    if requested is not None:
        names_by_key = {str(number): name for number, name in enumerate(names, start=1)}
        names_by_key |= {name: name for name in names}
        if (name := names_by_key.get(str(requested))) is not None:
            return workbook.get_sheet_by_name(name, load_merged_cells=load_merged_cells)
        problem = f"has no sheet {quote_value(requested)}"
    else:
        visible = [
            workbook.get_sheet_by_name(metadata.name, load_merged_cells=load_merged_cells)
            for metadata in workbook.sheets_metadata
            if metadata.visible == calamine.SheetVisibleEnum.Visible
            and metadata.typ == calamine.SheetTypeEnum.WorkSheet
        ]
        nonempty = [sheet for sheet in visible if sheet.height]
        candidates = [sheet for sheet in nonempty if min(sheet.height, sheet.width) > 1] or nonempty
        if len(candidates) == 1:
            return candidates[0]
        problem = f"has {len(candidates)} sheets with data"
    listing = ", ".join(map(quote_value, names[:MAX_LISTED_NAMES]))
    raise InputError(
        f"The workbook {problem}. Give {format_option_name('sheet')} as one of: {listing}."
    )


def _format_sheet_cell(value: object) -> str:
    """Return `value` as text. A duration is in days."""
    if isinstance(value, timedelta):
        value = value / timedelta(days=1)
    if not isinstance(value, float):
        return str(value)
    text = str(int(value)) if value.is_integer() else repr(value)
    # The dot of 1.234 could be a thousands separator, but that of 1.2340 cannot.
    return text + "0" if text[-4:-3] == "." else text
