"""Reading of table files as pandas frames, whole or in batches."""

import os
import shutil
import sys
import tempfile
import zlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pandas as pd
import pyarrow as pa

from rankgam.data.columns import LABEL_CODES_ATTRIBUTE
from rankgam.data.frames import from_arrow
from rankgam.errors import InputError
from rankgam.io.conversion import TRIAL_CAST_LENGTH, TypeConverter
from rankgam.io.formats import open_source
from rankgam.io.read_options import ReadOptions
from rankgam.io.writing import to_local_path

__all__ = ["ReadOptions", "read_batches", "read_table"]

STANDARD_INPUT = "-"


def read_table(
    path: str | os.PathLike[str],
    *,
    separator: str | None = None,
    decimal: str | None = None,
    header_row: int | None = None,
    date_order: str | None = None,
    sheet: str | int | None = None,
) -> pd.DataFrame:
    """Read a CSV, TSV, Parquet, Excel, Stata or SPSS file. "-" is standard input.

    Omitted keywords are detected from the file. If one is ambiguous, an `InputError` names it.

    Parameters
    ----------
    path : str or path-like
        A file, or a directory of Parquet files.
    separator : str, optional
        The character between cells, or "tab" or "space".
    decimal : {'.', ','}, optional
        The decimal mark.
    header_row : int, optional
        The line that holds the column names, counted from 1.
    date_order : {'dmy', 'mdy', 'ymd'}, optional
        The order of day, month and year in dates such as 01/02/03.
    sheet : str or int, optional
        The name of a workbook's sheet, or its number counted from 1.

    Returns
    -------
    DataFrame

    Examples
    --------
    >>> rankgam.read_table("examples/auto_mpg.csv").shape
    (392, 8)
    """
    options = ReadOptions(separator, decimal, header_row, date_order, sheet)
    with _open_converter(path, options) as converter:
        frame = read_frame(converter)
        if converter.source.label_codes:
            frame.attrs[LABEL_CODES_ATTRIBUTE] = converter.source.label_codes
        return frame


def read_frame(converter: TypeConverter, blocks: Sequence[pa.Table] | None = None) -> pd.DataFrame:
    """Convert `blocks`, by default all those of the converter's source, to one frame.

    Columns whose type differs between blocks are converted again, as text.
    """
    converted = list(converter.convert_blocks(blocks=blocks))
    if mixed_columns := _find_mixed_columns(converted):
        converted.clear()  # frees the first pass's memory before the second
        converted = list(converter.convert_blocks(mixed_columns, blocks))
    return _to_pandas(pa.concat_tables(converted, promote_options="default"))


def read_batches(
    path: str | os.PathLike[str], options: ReadOptions, text_columns: Collection[str] = ()
) -> Iterator[pd.DataFrame]:
    """Yield the rows of `read_table`, with its index, in batches. An empty table yields one batch.

    CSV and Parquet take bounded memory. Text in `text_columns` stays text, and has the level
    labels that it would have in the whole table.
    """
    with _open_converter(path, options) as converter:
        row_count = 0
        for block in converter.convert_blocks(text_columns):
            if len(block):
                batch = _to_pandas(block)
                batch.index = pd.RangeIndex(row_count, row_count + len(block))
                row_count += len(block)
                yield batch
        if not row_count:
            yield _to_pandas(block)


@contextmanager
def translate_read_errors(path: str | os.PathLike[str]) -> Iterator[None]:
    """Re-raise any failure to read `path` as an `InputError`."""
    name = "standard input" if os.fspath(path) == STANDARD_INPUT else repr(os.fspath(path))
    try:
        yield
    except InputError:
        raise
    except (FileNotFoundError, PermissionError) as error:
        raise InputError(
            f"Cannot open {name}: {error.strerror or error}. Check the path."
        ) from error
    except (OSError, EOFError, ValueError, zlib.error, pa.ArrowException) as error:
        raise InputError(
            f"Cannot read {name}: {error}. Save the table again as UTF-8 CSV, Parquet, Excel, "
            "Stata or SPSS, with that format's usual file extension."
        ) from error


@contextmanager
def _open_converter(path: str | os.PathLike[str], options: ReadOptions) -> Iterator[TypeConverter]:
    """Yield a converter for `path`. A pipe reads only once, so it is copied to a temporary file."""
    is_stdin = os.fspath(path) == STANDARD_INPUT
    with translate_read_errors(path), ExitStack() as stack:
        local_path = to_local_path(path)
        if is_stdin or not (local_path.is_file() or local_path.is_dir()):
            pipe = sys.stdin.buffer if is_stdin else stack.enter_context(local_path.open("rb"))
            local_path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "table")
            with local_path.open("wb") as copy:
                shutil.copyfileobj(pipe, copy)
        yield TypeConverter(open_source(local_path, options), options)


def _find_mixed_columns(blocks: list[pa.Table]) -> list[str]:
    """Return the names of the columns that have more than one non-null type across `blocks`."""
    types_by_column = zip(*(block.schema.types for block in blocks), strict=True)
    return [
        name
        for name, types in zip(blocks[0].column_names, types_by_column, strict=True)
        if len(set(types) - {pa.null()}) > 1
    ]


def _to_pandas(table: pa.Table) -> pd.DataFrame:
    """Convert `table`, with complete integer-valued columns as int64 and all-null ones as NaN."""
    columns = table.columns
    for index, column in enumerate(columns):
        if pa.types.is_null(column.type):
            columns[index] = column.cast(pa.float64())
        elif pa.types.is_float64(column.type) and not column.null_count:
            with suppress(pa.ArrowInvalid):
                column[:TRIAL_CAST_LENGTH].cast(pa.int64())  # nearly all fractional columns fail
                columns[index] = column.cast(pa.int64())
    return from_arrow(pa.table(columns, names=table.column_names))
