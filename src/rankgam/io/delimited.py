"""Reading of CSV and other delimited text files as blocks of text columns."""

import csv
import gzip
from collections.abc import Iterator
from contextlib import suppress
from io import TextIOWrapper
from pathlib import Path
from typing import BinaryIO, TextIO, cast

import charset_normalizer
import pyarrow as pa
import pyarrow.csv

from rankgam.errors import InputError
from rankgam.io.layout import TextRow, detect_layout, take_leading_rows
from rankgam.io.read_options import ReadOptions

# A tie goes to the earlier separator, since commas also occur in numbers and prose.
CANDIDATE_SEPARATORS = "\t;|,"
# Any other encoding is decoded as cp1252.
CANDIDATE_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252"]
CSV_BLOCK_BYTES = 1 << 23  # large enough to amortise the overhead of the calls for each column
ENCODING_SAMPLE_BYTES = 1 << 18  # the size of the sample from which the encoding is detected
GZIP_MAGIC = b"\x1f\x8b"


class DelimitedFile:
    """A delimited text file, whose compression, encoding, separator and layout are detected."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.path = path
        with path.open("rb") as file:
            self.is_gzip = file.read(len(GZIP_MAGIC)) == GZIP_MAGIC
        self.encoding = self._detect_encoding()
        self.separator = options.separator or max(
            CANDIDATE_SEPARATORS,
            key=lambda separator: self._score_separator(separator, options.header_row),
        )
        self.layout = detect_layout(self._read_rows(self.separator), options.header_row)

    def read_blocks(self) -> Iterator[pa.Table]:
        """Yield the data rows in blocks of text columns.

        Arrow's fast reader is used until it meets an irregular row. Python's `csv` module then
        reads the file again, and the rows that were already yielded are skipped.
        """
        rows_to_skip = 0
        with suppress(pa.ArrowInvalid):
            if self._is_arrow_compatible():
                for block in self._read_arrow_blocks():
                    if "\n" in (block[-1][-1].as_py() or ""):
                        break  # this may be an unclosed quote, which Arrow would not report
                    rows_to_skip += len(block)
                    yield self.layout.extract_data(block)
                else:
                    if rows_to_skip:
                        return
        if not rows_to_skip:
            yield self.layout.build_empty_table()  # gives the column names if there are no rows
        for block in self.layout.build_blocks(self._read_rows(self.separator)):
            yield self.layout.extract_data(block.slice(min(rows_to_skip, len(block))))
            rows_to_skip = max(0, rows_to_skip - len(block))

    def _is_arrow_compatible(self) -> bool:
        """Return whether Arrow's reader gives the same cells as `_read_rows`.

        Arrow does not skip spaces after a separator, and keeps a quote that follows them.
        """
        with self._open_binary() as file:
            has_padded_quotes = f'{self.separator} "'.encode() in file.read(ENCODING_SAMPLE_BYTES)
        return self.encoding == "utf_8" and self.separator != " " and not has_padded_quotes

    def _read_arrow_blocks(self) -> Iterator[pa.Table]:
        """Yield the rows below the header in non-empty blocks, with columns named by index."""
        names = [str(index) for index in range(self.layout.column_count)]
        with pa.input_stream(self.path, compression="gzip" if self.is_gzip else None) as stream:
            reader = pyarrow.csv.open_csv(
                stream,
                pyarrow.csv.ReadOptions(
                    skip_rows=self.layout.header_line,
                    column_names=names,
                    block_size=CSV_BLOCK_BYTES,
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=self.separator,
                    newlines_in_values=True,
                    ignore_empty_lines=len(names) > 1,
                ),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(names, pa.string()),
                    null_values=[""],
                    strings_can_be_null=True,
                ),
            )
            yield from (pa.table(batch) for batch in reader if len(batch))

    def _read_rows(self, separator: str) -> Iterator[TextRow]:
        """Yield every row of the file, of any length. Raise `InputError` at an unclosed quote."""
        is_exhausted = False

        def read_lines(file: TextIO) -> Iterator[str]:
            nonlocal is_exhausted
            yield file.readline().removeprefix("\ufeff")
            yield from file
            is_exhausted = True

        with TextIOWrapper(self._open_binary(), self.encoding, newline="") as file:
            reader = csv.reader(read_lines(file), delimiter=separator, skipinitialspace=True)
            line = 0
            with suppress(csv.Error):  # raised for a cell of over 131,072 characters
                for cells in reader:
                    if is_exhausted:  # the reader passed the last line inside a quoted cell
                        break
                    line = reader.line_num
                    yield line, cells
                else:
                    return
        raise InputError(
            f'A cell on line {line + 1} does not end. Close its quote, or write a quote as "".'
        )

    def _score_separator(self, separator: str, first_line: int | None) -> tuple[int, bool]:
        """Return a sort key: the longest run of leading rows that `separator` splits.

        The correct separator splits the header too. If none splits two consecutive rows, the
        second element selects the comma.
        """
        run_length = max_run_length = 0
        with suppress(InputError):  # a wrong separator may leave a quote unclosed
            for _, cells in take_leading_rows(self._read_rows(separator), first_line):
                run_length = run_length + 1 if len(cells) > 1 else 0
                max_run_length = max(max_run_length, run_length)
        return (max_run_length, False) if max_run_length > 1 else (0, separator == ",")

    def _open_binary(self) -> BinaryIO:
        return cast(BinaryIO, gzip.open(self.path)) if self.is_gzip else self.path.open("rb")

    def _detect_encoding(self) -> str:
        """Return the encoding of the first sample that is not ASCII, anywhere in the file."""
        with self._open_binary() as file:
            while sample := file.read(ENCODING_SAMPLE_BYTES):
                if b"\0" in sample:  # UTF-16, in which `readline` would split a code unit
                    break
                sample += file.readline(ENCODING_SAMPLE_BYTES)  # completes the last character
                if not sample.isascii():
                    break
        matches = charset_normalizer.from_bytes(
            sample, cp_isolation=CANDIDATE_ENCODINGS, threshold=1
        )
        if (best_match := matches.best()) is None:
            raise UnicodeError("it is not text in UTF-8, UTF-16 or Windows-1252")
        return best_match.encoding
