"""Column kind inference, numeric conversion and factor encoding."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from rankgam.data.columns import encode_factor, infer_column_kind, to_float_array
from rankgam.data.dates import to_datetimes
from rankgam.data.levels import MISSING_LEVEL, sort_levels
from rankgam.errors import InputError

NAN = np.nan
LEAP_DAY = 19782.0  # 2024-02-29, in days since 1970-01-01


def make_arrow_series(values, dtype=None):
    return pd.Series(pd.arrays.ArrowExtensionArray(pa.array(values, dtype)))


def get_row_levels(series):
    """Return the factor level of each row of `series`."""
    codes, levels = encode_factor(series)
    return [levels[code] for code in codes]


@pytest.mark.parametrize(
    "series",
    [
        pd.Series([1, NAN, 3], dtype="float32"),
        pd.Series([1, None, 3], dtype="Int64"),
        pd.Series([1, None, 3.0], dtype=object),
        pd.Series([1, NAN, 3], dtype="Sparse[float]"),
        pd.Series([Decimal("1.0"), None, Decimal(3)]),
        pd.Series(pd.to_timedelta([24, None, 72], unit="h")),
        pd.Series([" 1 ", "n/a", "+3e0"]),
        pd.Series(["1", "None", "3."], dtype=object),
        make_arrow_series([1, None, 3]),
        make_arrow_series(["1", "-", "3"]),
        make_arrow_series([Decimal(1), None, Decimal(3)]),
        make_arrow_series([86_400, None, 259_200], pa.duration("s")),
        pd.concat([make_arrow_series(["1"]), make_arrow_series([None, "3"])]),
    ],
    ids=lambda series: str(series.dtype),
)
def test_numeric_dtypes_convert_to_float64(series):
    assert infer_column_kind(series, "x") == "number"
    values = to_float_array(series, "x", "number")
    assert values.dtype == np.float64
    assert_array_equal(values, [1, NAN, 3])


def test_floats_are_not_copied_and_integers_are_converted():
    series = pd.Series([1.0, np.inf])
    assert np.shares_memory(to_float_array(series, "x", "number"), series.to_numpy())
    assert_array_equal(to_float_array(pd.Series([1, 2]), "x", "number"), [1.0, 2.0])


@pytest.mark.parametrize(
    "series",
    [
        pd.Series(pd.to_datetime(["2024-02-29", None])),
        pd.Series(pd.to_datetime(["2024-02-29 01:00", None])).dt.tz_localize("Etc/GMT-1"),
        pd.Series([pd.Period("2024-02-29"), None]),
        pd.Series([datetime.date(2024, 2, 29), None]),
        make_arrow_series([datetime.date(2024, 2, 29), None]),
        make_arrow_series([datetime.datetime(2024, 2, 29), None], pa.timestamp("s", "UTC")),
    ],
    ids=lambda series: str(series.dtype),
)
def test_date_dtypes_convert_to_epoch_days(series):
    assert infer_column_kind(series, "day") == "date"
    assert_array_equal(to_float_array(series, "day", "date"), [LEAP_DAY, NAN])
    assert get_row_levels(series) == ["2024-02-29", MISSING_LEVEL]


@pytest.mark.parametrize(
    ("text", "hours"),
    [
        *[(text, 0) for text in ("2024-02-29", "2024/2/29", "29.02.2024", "2/29/24", "29/02/24")],
        *[(text, 0) for text in ("29-Feb-24", "29feb2024", "Thursday, February 29th, 2024")],
        ("2024-02-29 18:00", 18),
        ("2024-02-29T18:00:00.000Z", 18),
        ("2024-02-29T23:30:00+05:30", 18),
        ("Thu, 29 Feb 2024 13:00:00 -0500", 18),
        ("2/29/2024 6:00 PM", 18),
        ("2/29/2024 12:00:00 AM", 0),
        ("2024-03", 24),
        ("March 2024", 24),
    ],
)
def test_date_string_formats_are_parsed(text, hours):
    series = pd.Series([text, "NA"])
    assert infer_column_kind(series, "day") == "date"
    assert_array_equal(to_float_array(series, "day", "date"), [LEAP_DAY + hours / 24, NAN])


def test_unambiguous_date_determines_column_date_order():
    days = to_float_array(pd.Series(["01/02/2024", "29/02/2024"]), "day", "date")
    assert_array_equal(days, [LEAP_DAY - 28, LEAP_DAY])


def test_epoch_days_round_trip_to_datetimes():
    timestamps = np.array(["1890-05-06T07:08:09.123", "NaT"], dtype="datetime64[ms]")
    assert_array_equal(
        to_datetimes(to_float_array(pd.Series(timestamps), "day", "date")), timestamps
    )


@pytest.mark.parametrize(
    ("values", "expected_kind"),
    [
        ([True, False], "factor"),
        ([True, None, False], "factor"),
        (pd.Categorical([1, 2, 3]), "factor"),
        (["1", "2", "3"] * 50 + ["4+"], "factor"),
        (["1", "2", "other"] * 9, "factor"),
        (["1.2.10", "1.2.11"] * 9, "factor"),
        (["May", "June"] * 9, "factor"),
        (["None"] * 3, "factor"),
        ([f"car {number}" for number in range(50)] + ["car 1"], "ignored"),
        ([None, "NA"], "number"),
    ],
)
def test_column_kind_is_inferred(values, expected_kind):
    assert infer_column_kind(pd.Series(values), "x") == expected_kind


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([*map(str, range(30)), "oops"], "'x' should hold numbers, but row 130 has 'oops'"),
        ([*map(str, range(30)), *["refused"] * 70], r"row 130 has 'refused' \(70 such rows"),
        ([4, 6, 8] * 30 + ["eight"], "row 190 has 'eight'"),
        ([f"{number},5" for number in range(30)], "'0,5'.*--decimal"),
        (["01/02/2024", "03/04/2024"], "'01/02/2024'.*--date-order dmy or mdy"),
        (["24-01-31", "23-02-15"], "--date-order dmy or ymd"),
        (["13/02/2024", "02/13/2024"], "mixes dates"),
        (["2023-02-28", "2023-02-29"], "should hold dates, but row 101 has '2023-02-29'"),
        ([[1], [2]], r"'\[1\]' in row 100"),
        ([1, (2, 3)], "row 101"),
        ([1j, 2j], "not one real number"),
    ],
)
def test_invalid_columns_are_rejected(values, message):
    with pytest.raises(InputError, match=message):
        infer_column_kind(pd.Series(values, index=range(100, 100 + len(values))), "x")


@pytest.mark.parametrize(
    ("values", "kind"),
    [(["a"], "number"), ([2024.0], "date"), (pd.to_datetime(["2024-02-29"]), "number")],
)
def test_column_kind_mismatch_is_rejected(values, kind):
    with pytest.raises(InputError, match=f"should hold {kind}s"):
        to_float_array(pd.Series(values), "x", kind)


@pytest.mark.parametrize(
    ("series", "expected"),
    [
        (pd.Series([10, 2, 2]), ["2", "10"]),
        (pd.Series([10.0, NAN, -0.0]), ["0", "10", MISSING_LEVEL]),
        (pd.Series([0.1], dtype="float32"), ["0.1"]),
        (pd.Series([1, 1.0, "1", " 01", "1.50", 1.5]), ["1", "1.5"]),
        (pd.Series([2**60, 2**60 + 1]), [str(2**60), str(2**60 + 1)]),
        (pd.Series([True, "TRUE", "true", "false"]), ["False", "True"]),
        (pd.Series(["b ", "", "None", " b", None, "-"]), ["-", "None", "b", MISSING_LEVEL]),
        (pd.Series(pd.Categorical(["hi", "NA", "lo"], ["NA", "lo", "mid", "hi"])), None),
        (
            make_arrow_series(pa.DictionaryArray.from_arrays([2, None, 0], ["lo", "mid", "hi"])),
            None,
        ),
        (pd.Series([], dtype=object), []),
    ],
)
def test_factor_levels_are_normalised_and_ordered(series, expected):
    assert encode_factor(series)[1] == (
        ["lo", "hi", MISSING_LEVEL] if expected is None else expected
    )


def test_factor_codes_index_levels():
    assert get_row_levels(pd.Series(["b", None, "a", "b "])) == ["b", MISSING_LEVEL, "a", "b"]


def test_sort_levels_deduplicates_and_orders_levels():
    levels = sort_levels(["b", MISSING_LEVEL, "10", "9", "b", "a"])
    assert levels == ["9", "10", "a", "b", MISSING_LEVEL]


CELL_VALUES = st.one_of(
    st.none(),
    st.floats(),
    st.integers(),
    st.booleans(),
    st.dates(),
    st.datetimes(),
    st.binary(max_size=2),
    st.text(max_size=4),
    st.text("0123-/.:e ", max_size=10),
    st.lists(st.integers(), max_size=1),
)


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(st.lists(CELL_VALUES, max_size=5))
def test_arbitrary_column_converts_or_raises_input_error(values):
    series = pd.Series(values, dtype=object)
    try:
        kind = infer_column_kind(series, "x")
    except InputError:
        return
    if kind in ("number", "date"):
        assert len(to_float_array(series, "x", kind)) == len(values)
    assert get_row_levels(series) == get_row_levels(pd.Series(get_row_levels(series), dtype=object))
