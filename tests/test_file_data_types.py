"""Durations, dates, value labels and merged cells in Excel, SPSS, Stata and Parquet files."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pyreadstat
import pytest

import rankgam
from rankgam.data.columns import infer_column_kind, to_float_array
from rankgam.io.tables import load_frame

HOURS = np.array([0.5, 7, 30, 100])


def to_float_list(column):
    """Return `column` as a list of floats. Dates and durations are in days."""
    return to_float_array(column, "t", infer_column_kind(column, "t")).tolist()


def to_epoch_days(*dates):
    """Return the number of days from 1970-01-01 to each of `dates`."""
    return [(pd.Timestamp(date) - pd.Timestamp(0)).days for date in dates]


def test_durations_convert_to_days(tmp_path):
    durations = pd.to_timedelta(HOURS, "h")
    with pd.ExcelWriter(tmp_path / "t.xlsx") as writer:
        pd.DataFrame({"t": HOURS / 24}).to_excel(writer, index=False)
        for (cell,) in writer.book.active["A2:A5"]:
            cell.number_format = "[h]:mm:ss"
    seconds = pd.DataFrame({"t": HOURS * 3600})
    pyreadstat.write_sav(seconds, str(tmp_path / "t.sav"), variable_format={"t": "TIME8"})
    file_columns = (rankgam.read_table(tmp_path / name).t for name in ("t.xlsx", "t.sav"))
    for column in (
        *file_columns,
        pd.Series(list(durations.to_pytimedelta()), dtype=object),
        pd.Series(durations),
    ):
        assert to_float_list(column) == pytest.approx(HOURS / 24)


@pytest.mark.parametrize(
    ("name", "display_format", "value", "date"),
    [
        ("t.dta", "%tdDD/NN/CCYY", 21_915, "2020-01-01"),
        ("t.dta", "%tm", 722, "2020-03-01"),
        ("t.dta", "%tq", 241, "2020-04-01"),
        ("t.dta", "%tw", 3121, "2020-01-08"),
        ("t.dta", "%tc", 21_915 * 86_400_000, "2020-01-01"),
        ("t.sav", "MOYR8", 13_802_400_000, "2020-03-01"),
    ],
)
def test_stata_and_spss_date_formats_are_parsed(tmp_path, name, display_format, value, date):
    write_file = pyreadstat.write_dta if name == "t.dta" else pyreadstat.write_sav
    write_file(
        pd.DataFrame({"t": [1.0 * value]}),
        str(tmp_path / name),
        variable_format={"t": display_format},
    )
    assert to_float_list(rankgam.read_table(tmp_path / name).t) == to_epoch_days(date)


def test_parquet_periods_convert_to_dates(tmp_path):
    pd.DataFrame({"t": pd.period_range("2020-02", periods=2, freq="M")}).to_parquet(
        path := tmp_path / "t.parquet"
    )
    assert to_float_list(rankgam.read_table(path).t) == to_epoch_days("2020-02-01", "2020-03-01")


def test_merged_cell_value_fills_its_range(tmp_path):
    frame = pd.DataFrame({"g": list("aaabb"), "k": range(5), "y": [1.5, None, 2, 3, 4]})
    frame.set_index(["g", "k"]).to_excel(tmp_path / "t.xlsx")
    loaded = rankgam.read_table(tmp_path / "t.xlsx")
    assert (loaded.g.tolist(), loaded.y.isna().sum()) == (list("aaabb"), 1)


def test_value_labelled_response_is_fitted_as_numeric_codes(table, tmp_path):
    frame = table.assign(y=table.y.round().clip(-2, 2) * 10)
    value_labels = dict(
        zip(range(-20, 21, 10), ["never", "seldom", "some", "often", "always"], strict=True)
    )
    pyreadstat.write_sav(frame, str(tmp_path / "t.sav"), variable_value_labels={"y": value_labels})
    model = rankgam.fit(tmp_path / "t.sav", "y")
    assert model.predict(frame) == pytest.approx(rankgam.fit(frame, "y").predict(frame))
    weighted = rankgam.fit(tmp_path / "t.sav", "y", weights=np.ones(len(frame)))
    assert weighted.structure == model.structure


def test_symbol_dense_cp1252_file_is_decoded(tmp_path):
    (tmp_path / "t.csv").write_bytes("prix,y\n£,1\n££,2\n£££,3\nœ€,4\n".encode("cp1252"))
    assert rankgam.read_table(tmp_path / "t.csv").prix.tolist() == ["£", "££", "£££", "œ€"]


def test_polars_int128_and_time_columns_are_converted():
    integers = pl.Series([10**20] * 4, dtype=pl.Int128)
    frame = load_frame(pl.DataFrame({"n": integers, "t": [datetime.time(k, 30) for k in range(4)]}))
    assert (to_float_list(frame.n), infer_column_kind(frame.t, "t")) == ([1e20] * 4, "clock")


def test_report_renders_dates_in_year_9999(rng):
    end_dates = pd.Series(pd.date_range("2020-01-01", periods=100).strftime("%Y-%m-%d"))
    frame = pd.DataFrame({"end": end_dates.where(rng.random(100) < 0.7, "9999-12-31")})
    model = rankgam.fit(frame.assign(y=3 * (frame.end > "3") + rng.random(100)), "y")
    assert "<img" in model.report() or "<svg" in model.report()
