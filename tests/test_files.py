"""File readers: each dialect parses to the same table, or raises an error with the remedy."""

import datetime
import functools
import gzip
import io
import sys
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyreadstat
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from pandas.testing import assert_frame_equal

from rankgam.data.columns import encode_factor, infer_column_kind, to_float_array
from rankgam.errors import InputError, RankGAMWarning
from rankgam.io import delimited, layout, parquet
from rankgam.io.files import ReadOptions, read_batches, read_table
from rankgam.io.tables import load_frame
from rankgam.limits import MAX_COLUMNS

# A fixed `mtime` keeps the parametrised test IDs deterministic.
compress_gzip = functools.partial(gzip.compress, mtime=0)

EXAMPLES = Path(__file__).parents[1] / "examples"
STANDARD_CSV = (
    "größe,day,town,n\n1234.5,2024-01-31,Köln,1\n-0.25,2024-02-01,None,2\n,2024-02-02,Köln,3\n"
)
EXPECTED_COLUMNS = {
    "größe": [1234.5, -0.25, None],
    "day": [19753.0, 19754.0, 19755.0],
    "town": ["Köln", "None", "Köln"],
    "n": [1.0, 2.0, 3.0],
}
SEMICOLON_CSV = STANDARD_CSV.replace(",", ";").replace(".", ",")


@pytest.fixture
def write_file(tmp_path):
    """Return a function that writes text or bytes to a temporary file and returns its path."""

    def write_file(content, name="table.csv"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_file


@pytest.fixture
def small_blocks(monkeypatch):
    """Reduce the readers' block sizes so that a small file spans several batches."""
    monkeypatch.setattr(delimited, "CSV_BLOCK_BYTES", 128)
    monkeypatch.setattr(delimited, "ENCODING_SAMPLE_BYTES", 128)
    monkeypatch.setattr(layout, "TEXT_BLOCK_CELLS", 30)
    monkeypatch.setattr(parquet, "PARQUET_BLOCK_CELLS", 30)


def get_row_levels(series):
    """Return the factor level of each row of `series`."""
    codes, levels = encode_factor(series)
    return [levels[code] for code in codes]


def decode_columns(frame):
    """Return each column of `frame` as a list of factor levels, or of floats with None for NaN."""

    def decode_column(name):
        if (kind := infer_column_kind(frame[name], name)) in ("factor", "ignored"):
            return get_row_levels(frame[name])
        values = to_float_array(frame[name], name, kind)
        return [None if np.isnan(value) else value for value in values]

    return {name: decode_column(name) for name in frame}


CSV_VARIANTS = {
    "standard": STANDARD_CSV,
    "tabs": STANDARD_CSV.replace(",", "\t"),
    "pipes": STANDARD_CSV.replace(",", "|"),
    "semicolons": SEMICOLON_CSV,
    "separator line": "sep=;\n" + SEMICOLON_CSV,
    "point as thousands separator": SEMICOLON_CSV.replace("1234", "1.234"),
    "space as thousands separator": SEMICOLON_CSV.replace("1234", "1\u202f234"),
    "comma as thousands separator": STANDARD_CSV.replace("1234.5", '"1,234.5"'),
    "accounting format": STANDARD_CSV.replace("1234.5", "$1234.50").replace("-0.25", "($0.25)"),
    "percent": STANDARD_CSV.replace("1234.5", "123450%").replace("-0.25", "\u221225 %"),
    "cp1252": SEMICOLON_CSV.encode("cp1252"),
    "utf-16": STANDARD_CSV.encode("utf-16"),
    "byte-order mark": STANDARD_CSV.encode("utf-8-sig"),
    "gzip": compress_gzip(STANDARD_CSV.encode()),
    "CRLF line endings": STANDARD_CSV.replace("\n", "\r\n"),
    "CR line endings": STANDARD_CSV.replace("\n", "\r"),
    "title": "Towns, 2024\n\n# by hand\n" + STANDARD_CSV,
    "padded title": "Towns,,,\n,,,\n" + STANDARD_CSV,
    "title of two lines": '"Towns\n2024",,,\n' + STANDARD_CSV,
    "blank lines": STANDARD_CSV.replace("\n", "\n\n  \n"),
    "padding": STANDARD_CSV.replace(",", " , ").replace("Köln", '"Köln"'),
    "trailing separators": STANDARD_CSV.replace("\n", ",\n"),
    "row numbers": "".join(f"{i or ''},{row}\n" for i, row in enumerate(STANDARD_CSV.splitlines())),
    "NA": STANDARD_CSV.replace("\n,", "\nNA,"),
    "dash": STANDARD_CSV.replace("\n,", "\n-,"),
    "day first": STANDARD_CSV.replace("2024-01-31", "31.01.2024").replace(
        "2024-02-01", "01.02.2024"
    ),
    "month first": STANDARD_CSV.replace("2024-01-31", "1/31/24").replace("2024-02-01", "2/1/24"),
    "decomposed accent": STANDARD_CSV.replace("Köln,1", "Ko\u0308ln,1"),
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
@pytest.mark.filterwarnings("error")
def test_every_csv_variant_parses_to_expected_table(write_file, variant):
    frame = read_table(write_file(CSV_VARIANTS[variant], "TABLE.CSV"))
    assert decode_columns(frame) == EXPECTED_COLUMNS
    assert [dtype.kind for dtype in frame.dtypes] == ["f", "M", "O", "i"]


def test_example_file_matches_pandas_read_csv():
    path = EXAMPLES / "auto_mpg.csv"
    assert_frame_equal(load_frame(path), pd.read_csv(path))


def test_gzip_is_read_from_stdin(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(CSV_VARIANTS["gzip"])))
    assert decode_columns(read_table("-")) == EXPECTED_COLUMNS


@pytest.mark.parametrize(
    ("text", "message", "expected"),
    [
        ("a,b\n1,2\n,\n3,4\n", "every cell is empty", {"a": [1, 3], "b": [2, 4]}),
        ("a,b\n1,2\n3,4\n\nFrom the census\n", "as a note", {"a": [1, 3], "b": [2, 4]}),
        ("a,b\nx,2\nx,4\nSource: census,\n", "as a note", {"a": ["x", "x"], "b": [2, 4]}),
        ("a,b\nx,2\nTotal,2\n", "read as data", {"a": ["x", "Total"], "b": [2, 2]}),
        ("a,b,c\n1,2\n3,4,5\n", "Line 2 has 2 of 3", {"a": [1, 3], "b": [2, 4], "c": [None, 5]}),
    ],
)
def test_irregular_rows_emit_warning(write_file, text, message, expected):
    with pytest.warns(RankGAMWarning, match=message):
        assert decode_columns(read_table(write_file(text))) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a\n1\n\n3\n", {"a": [1, None, 3]}),
        ("a,b\nNA,NA\n1,2\n", {"a": [None, 1], "b": [None, 2]}),
        ("a,b\n", {"a": [], "b": []}),
        ("a,b", {"a": [], "b": []}),
        ("0,1\n5,7\n", {"0": [5], "1": [7]}),
        ("a,,c\n1,2,3\n", {"a": [1], "column_2": [2], "c": [3]}),
        ("a,b\n1.234,2\n", {"a": [1.234], "b": [2]}),
        ("a;b\n1.234;2,5\n", {"a": [1234], "b": [2.5]}),
        ('a,b\n1,"x\ny"\n', {"a": [1], "b": ["x\ny"]}),
        ("a,b\n1,x;y\n2,x;z\n", {"a": [1, 2], "b": ["x;y", "x;z"]}),
    ],
)
def test_edge_case_tables_are_parsed(write_file, text, expected):
    assert decode_columns(read_table(write_file(text))) == expected


def test_long_integer_identifiers_are_not_rounded(write_file):
    codes = ["12345678901234567890", "12345678901234567891"]
    assert get_row_levels(read_table(write_file("\n".join(["id", *codes])))["id"]) == codes


@pytest.mark.parametrize(
    ("text", "message", "options", "expected"),
    [
        ("a;b\n1.234;1\n", "'1.234' in column 'a'.*--decimal", {"decimal": ","}, [1234]),
        ('a,b\n"1,234",1\n', "'1,234' in column 'a'.*--decimal", {"decimal": ","}, [1.234]),
        ("a;b\n1,5;2.5\n", "both a decimal point.*--decimal", {"decimal": ","}, [1.5]),
        ("a,b\n02/01/1970,1\n", "'a'.*--date-order dmy or mdy", {"date_order": "mdy"}, [31]),
        ("7,3\n1,2\n", "no header.*--header-row", {"header_row": 1}, [1]),
        ("a\n1,5\n2,5\n", "--separator", {"separator": ";"}, [1.5, 2.5]),
    ],
)
def test_read_option_resolves_ambiguous_format(write_file, text, message, options, expected):
    with pytest.raises(InputError, match=message):
        read_table(write_file(text))
    assert next(iter(decode_columns(read_table(write_file(text), **options)).values())) == expected


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "is empty"),
        ("a,b\n1,2,5\n2,3,5\n", {}, "Line 2 has 3 cells"),
        ("a,a\n1,2\n", {}, "2 columns named 'a'"),
        ("a,b\n1,2\n3,4\n5,6,7\n", {}, "Line 4 has 3 cells"),
        ('a,b\n1,x\n2,"y\n3,z\n', {}, "line 3 does not end"),
        ("a,b\n01/13/2024,1\n", {"date_order": "dmy"}, "no date in the order dmy"),
        (
            "a;b\n1,5;1\n2,5;1\n3,5;1\n" + "".join(f"{i},5;1\n" for i in range(30)) + "x;1",
            {},
            "'x'",
        ),
        ("a,b\n" + "".join(f"{'$€'[i % 2]}{i},1\n" for i in range(30)), {}, "should hold numbers"),
        (CSV_VARIANTS["gzip"][:-20], {}, "Cannot read"),
        (bytes(range(256)), {}, "Cannot read"),
        (",".join(f"x{i}" for i in range(MAX_COLUMNS + 1)), {}, "the limit is"),
        (STANDARD_CSV, {"header_row": 9}, "empty from line 9"),
        (STANDARD_CSV, {"header_row": 0}, "--header-row .* must be"),
        (STANDARD_CSV, {"separator": ";;"}, "--separator .* must be"),
        (STANDARD_CSV, {"decimal": "x"}, "--decimal .* must be"),
        (STANDARD_CSV, {"date_order": "x"}, "--date-order .* must be"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_files_and_options_are_rejected(write_file, content, options, message):
    with pytest.raises(InputError, match=message):
        decode_columns(read_table(write_file(content), **options))


@pytest.mark.parametrize("name", ["t.parquet", "t.xlsx", "t.dta", "t.sav"])
def test_corrupt_and_missing_files_are_rejected(write_file, tmp_path, name):
    with pytest.raises(InputError, match="No such file"):
        read_table(tmp_path / name)
    with pytest.raises(InputError, match=f"Cannot read .*{name}"):
        read_table(write_file(STANDARD_CSV, name))


def test_parquet_file_and_partitioned_directory_are_read(write_file, tmp_path):
    frame = read_table(write_file(STANDARD_CSV))
    frame.set_axis([5, 3, 4]).to_parquet(tmp_path / "t.PARQUET")
    frame.set_index("day").to_parquet(tmp_path / "dataset", partition_cols=["n"])
    assert decode_columns(read_table(tmp_path / "t.PARQUET")) == EXPECTED_COLUMNS
    assert decode_columns(read_table(tmp_path / "dataset")) == EXPECTED_COLUMNS


def test_excel_header_cell_types_and_sheet_selection(tmp_path):
    workbook, path = openpyxl.Workbook(), tmp_path / "t.XLSX"
    for row in [["Title"], [], [None, "x", "day", "code"]]:
        workbook.active.append(row)
    workbook.active.append([None, 1.234, datetime.date(1970, 1, 2), 7])
    workbook.active.append([None, "#N/A", datetime.datetime(1970, 1, 2, 12), "None"])
    workbook.active.append([None, 2, None, "b"])
    workbook.active.append([None, 2, None, "b"])
    workbook.save(path)
    expected = {"x": [1.234, None, 2, 2], "day": [1, 1.5, None, None], "code": ["7", "None", *"bb"]}
    assert (
        decode_columns(read_table(path))
        == decode_columns(read_table(path, header_row=3))
        == expected
    )

    second_sheet = workbook.create_sheet("Other")
    second_sheet.append(["a", "b"])
    second_sheet.append([1, 2])
    workbook.save(path)
    for sheet in (None, "Absent"):
        with pytest.raises(InputError, match=r"--sheet.*'Sheet', 'Other'"):
            read_table(path, sheet=sheet)
    for sheet in ("Other", 2, "2"):
        assert decode_columns(read_table(path, sheet=sheet)) == {"a": [1], "b": [2]}


@pytest.mark.parametrize("extension", ["dta", "sav"])
def test_stata_and_spss_value_labels_are_read(tmp_path, extension):
    frame = pd.DataFrame({"size": [2, 1, 2], "age": [30, 41, 99], "town": ["None", "", "a"]})
    value_labels = {"size": {1: "small", 2: "large"}, "age": {99: "refused"}}
    path = tmp_path / f"t.{extension}"
    getattr(pyreadstat, f"write_{extension}")(frame, str(path), variable_value_labels=value_labels)
    with pytest.warns(RankGAMWarning, match="'age'.*'refused' for 99"):
        loaded = read_table(path)
    assert encode_factor(loaded["size"])[1] == ["small", "large"]
    assert decode_columns(loaded)["age"] == [30, 41, 99]
    assert decode_columns(loaded)["town"] == ["None", "(missing)", "a"]


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("variant", ["regular", "irregular", "cp1252", "parquet"])
def test_last_row_determines_parsing_of_earlier_batches(write_file, variant):
    early_row = ["1.234", "01/02/1970", "007", "1,50", "-", "-", "1"]
    last_row = ["2,5", "13/01/1970", "Köln", "-", "word", "3", "2,6"]
    rows = [["x", "day", "code", "dose", "sign", "sparse", "late"], *[early_row] * 20, last_row]
    text = "\n".join(map(";".join, rows)) + ("\n \n" if variant == "irregular" else "")
    path = write_file(text.encode("cp1252" if variant == "cp1252" else "utf-8"))
    if variant == "parquet":
        pd.DataFrame(rows[1:], columns=rows[0]).to_parquet(path := path.with_suffix(".parquet"))
    expected_levels = {
        "code": ["7"] * 20 + ["Köln"],
        "dose": ["1.5"] * 20 + ["(missing)"],
        "sign": ["-"] * 20 + ["word"],
        "sparse": ["(missing)"] * 20 + ["3"],
    }
    batches = list(read_batches(path, ReadOptions(), text_columns=expected_levels))
    assert len(batches) > 2
    for frame in (pd.concat(batches), read_table(path)):
        assert list(frame.index) == list(range(21))
        assert list(frame["x"]) == [1234] * 20 + [2.5]
        assert list(frame["late"]) == [1] * 20 + [2.6]
        assert_array_equal(to_float_array(frame["day"], "day", "date"), [31] * 20 + [12])
        assert {name: get_row_levels(frame[name]) for name in expected_levels} == expected_levels


def test_header_only_file_yields_one_empty_batch(write_file):
    (batch,) = read_batches(write_file("a,b\n"), ReadOptions())
    assert batch.shape == (0, 2)


CSV_TOKENS = [*',,;\t"\n\n\r .-%#\0é', "a", "b", "1", "234", "NA", "01/02/2024", "2024-01-31"]


@pytest.mark.filterwarnings("ignore::rankgam.errors.RankGAMWarning")
@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(
    prefix=st.sampled_from([b"", b"x,y\n", b"x;y\n1;"]),
    suffix=st.binary()
    | st.lists(st.sampled_from(CSV_TOKENS), max_size=25).map("".join).map(str.encode),
)
def test_arbitrary_file_parses_or_raises_input_error(tmp_path_factory, prefix, suffix):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_bytes(prefix + suffix)
    try:
        frame = read_table(path)
    except InputError:
        return
    (batch,) = read_batches(path, ReadOptions(), text_columns=list(frame))
    for name in frame:
        assert get_row_levels(batch[name]) == get_row_levels(frame[name])
