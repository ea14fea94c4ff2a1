"""Conversion of in-memory tables to pandas frames, and column name errors."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import rankgam
from rankgam.data.columns import encode_factor, infer_column_kind
from rankgam.data.names import require_column
from rankgam.errors import InputError, RankGAMWarning
from rankgam.extras import require_extra
from rankgam.io.tables import load_frame
from rankgam.limits import MAX_COLUMNS

COLUMNS = {"x": [1.5, 2.5], "group": ["a", "b"]}


@pytest.mark.parametrize(
    "data",
    [
        COLUMNS,
        pl.DataFrame(COLUMNS),
        pl.LazyFrame(COLUMNS),
        pa.table(COLUMNS),
        pa.record_batch(COLUMNS),
        {"x": pl.Series(COLUMNS["x"]), "group": pa.array(COLUMNS["group"])},
        {"x": pd.Series(COLUMNS["x"], index=[7, 3]), "group": pd.Series(COLUMNS["group"])},
        np.array([(1.5, "a"), (2.5, "b")], dtype=[("x", ">f8"), ("group", "U1")]),
    ],
    ids=lambda data: type(data).__name__,
)
def test_supported_table_types_convert_to_pandas(data):
    assert load_frame(data).to_dict("list") == COLUMNS


def test_pandas_input_is_not_copied_or_mutated():
    frame = pd.DataFrame(COLUMNS)
    assert load_frame(frame) is frame
    integer_named = pd.DataFrame([[1, 2]])
    assert list(load_frame(integer_named)) == ["0", "1"]
    assert list(integer_named) == [0, 1]


def test_numeric_arrays_are_not_copied():
    array, column = np.ones((3, 2)), np.ones(3)
    assert np.shares_memory(load_frame(array)["x1"].to_numpy(), array)
    for data in ({"x": column}, pa.table({"x": column})):
        assert np.shares_memory(load_frame(data)["x"].to_numpy(), column)


def test_polars_enum_order_and_date_kind_are_preserved():
    size = pl.Series(["hi", "lo"], dtype=pl.Enum(["lo", "hi"]))
    frame = load_frame(pl.DataFrame({"size": size, "day": [datetime.date(2024, 1, 1), None]}))
    assert encode_factor(frame["size"])[1] == ["lo", "hi"]
    assert infer_column_kind(frame["day"], "day") == "date"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "2 columns named 'a'"),
        (pa.table([[1], [2]], names=["a", "a"]), "2 columns named 'a'"),
        ({1: [1], "1": [2]}, "2 columns named '1'"),
        ({"a": [1, 2], "b": [1]}, "'b' has 1 values, but 'a' has 2"),
        ({"a": np.ones((2, 2))}, "not a flat sequence"),
        (np.ones(3), "reshape"),
        (np.ones((1, MAX_COLUMNS + 1)), "the limit is 50,000"),
        (None, "type NoneType"),
        (pd.Series([1]), "Series"),
    ],
)
def test_invalid_tables_are_rejected(data, message):
    with pytest.raises(InputError, match=message):
        load_frame(data)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("WEIGHT", r"Did you mean 'weight'\?"),
        ("wieght", r"Did you mean 'weight'\?"),
        ("gene_4321x", r"Did you mean 'gene_4321'\?"),
        ("zzz", r"'gene_11' and 4,989 more\.$"),
    ],
)
def test_unknown_column_error_suggests_names(name, message):
    columns = [*(f"gene_{number}" for number in range(5000)), "weight"]
    require_column("weight", columns, "response")
    with pytest.raises(InputError, match=message):
        require_column(name, columns, "response")


def test_missing_extra_error_includes_install_command():
    with pytest.raises(InputError, match=r'pip install "\.\[files\]"'):
        require_extra("rankgam.no_such_module", "files")


def test_predict_accepts_single_row_containers(cars, cars_model):
    expected, row = cars_model.predict(cars[:1]), cars.iloc[0]
    for data in row, row.to_dict(), [row.to_dict()], cars[:1].set_index(["weight", "year"]):
        assert cars_model.predict(data) == pytest.approx(expected)


def test_levels_differing_only_in_case_emit_warning(table):
    table.loc[5, "group"] = "B"
    with pytest.warns(RankGAMWarning, match="'group' has both 'B' and 'b'"):
        rankgam.fit(table, "y")
