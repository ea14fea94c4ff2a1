"""Seasonal components of date columns, and time-of-day columns."""

import datetime

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure
from shapes import run_false_cycle_trial

import rankgam
from rankgam.data import cycles

pytestmark = pytest.mark.filterwarnings("ignore::rankgam.ExtrapolationWarning")


def compute_calendar_effect(timestamps):
    """Return the sum of daily, weekly and yearly effects; the daily one doubles at weekends."""
    daily = np.sin(timestamps.hour * np.pi / 12) * (1 + (timestamps.day_of_week > 4))
    return np.asarray(daily + (timestamps.day_of_week == 0) + np.cos(timestamps.day_of_year / 58.1))


@pytest.fixture(scope="module")
def hourly_table():
    timestamps = pd.date_range("2020-01-01", periods=3000, freq="5h")
    noise = np.random.default_rng(0).normal(0, 0.5, len(timestamps))
    return pd.DataFrame({"t": timestamps, "y": compute_calendar_effect(timestamps) + noise})


@pytest.fixture(scope="module")
def model(hourly_table):
    return rankgam.fit(hourly_table, "y")


@given(st.datetimes(datetime.datetime(1700, 1, 1), datetime.datetime(2200, 1, 1)))
def test_phases_match_calendar_fields(timestamp):
    timestamp = timestamp.replace(second=30, microsecond=0)
    days = np.array([(timestamp - datetime.datetime(1970, 1, 1)).total_seconds() / 86_400])
    assert int(cycles.compute_phases("year", days)[0]) == timestamp.month
    assert cycles.compute_phases("day", days)[0] == pytest.approx(
        timestamp.hour + (timestamp.minute + 0.5) / 60, abs=1e-5
    )
    assert (
        cycles.compute_weekdays(days, pd.RangeIndex(1))[0]
        == cycles.WEEKDAY_NAMES[timestamp.weekday()]
    )


def test_all_cycles_are_selected_and_extrapolate(model):
    labels = {"t": "zero", "t (year)": "nonlinear", "t (week)": "factor", "t (day)": "nonlinear"}
    assert model.terms(cycles=True).label.to_dict() == labels
    assert list(model.interactions().index) == ["t (week):t (day)"]
    future = pd.date_range("2030-01-01", periods=2000, freq="7h")
    assert np.std(model.predict({"t": future}) - compute_calendar_effect(future)) < 0.15


def test_date_components_are_reported_as_one_term(hourly_table, model):
    assert model.structure == {"t": "nonlinear"}
    assert list(model.terms().index) == ["t"]
    contributions = model.contributions(hourly_table)
    assert list(contributions.columns[1:]) == ["t", "t (week):t (day)"]
    assert contributions.sum(axis=1).to_numpy() == pytest.approx(model.predict(hourly_table))


def test_summary_and_plot_use_calendar_labels(model):
    assert model.effect("t", cycle="week").value.tolist() == list(cycles.WEEKDAY_NAMES)
    summary = " ".join(model.summary().split())
    assert "highest in January" in summary or "highest in December" in summary
    assert "highest near 06:" in summary or "highest near 05:" in summary
    model.plot(axes=(panels := Figure().subplots(4)))
    tick_labels = {tick.get_text() for axes in panels for tick in axes.get_xticklabels()}
    assert {"Jan", "12:00"} <= tick_labels


def test_cycles_round_trip_and_match_on_dask(hourly_table, model, tmp_path):
    model.save(path := tmp_path / "model.json")
    assert rankgam.load(path).predict(hourly_table) == pytest.approx(model.predict(hourly_table))
    dask_model = rankgam.fit(dd.from_pandas(hourly_table, npartitions=12), "y")
    assert dask_model.predict(hourly_table) == pytest.approx(model.predict(hourly_table), abs=0.01)


def test_yearly_cycle_is_fitted_over_25_years_of_daily_data(rng):
    date = pd.date_range("1995-01-01", periods=9131)
    y = 10 * np.sin(2 * np.pi * np.arange(9131) / 365.25) + rng.normal(0, 2, 9131)
    model = rankgam.fit({"date": date, "y": y}, "y")
    assert model.facts.r_squared > 0.9
    with pytest.raises(rankgam.InputError, match="no cycle over the day"):
        model.effect("date", cycle="day")


def test_decimal_years_have_yearly_cycle(rng):
    years = 1920 + np.arange(240) / 12
    model = rankgam.fit(
        {"time": years, "y": 10 * np.cos(2 * np.pi * years) + rng.normal(size=240)}, "y"
    )
    assert np.ptp(model.effect("time", cycle="year").effect) == pytest.approx(20, abs=1)


def test_autocorrelated_errors_do_not_select_a_cycle():
    assert sum(run_false_cycle_trial("800 days", 0.9, seed)["selected"] for seed in range(12)) <= 1


@pytest.mark.parametrize("time_format", ["%H:%M", "%I:%M %p", "%H:%M:%S", None])
def test_time_of_day_is_cyclic(time_format, rng):
    minutes = rng.integers(0, 1440, 400)
    timestamps = pd.Series(pd.to_datetime(minutes, unit="m")).dt
    y = np.sin(minutes * np.pi / 720) + rng.normal(0, 0.3, 400)
    table = pd.DataFrame(
        {"at": timestamps.strftime(time_format) if time_format else timestamps.time, "y": y}
    )
    expected = rankgam.fit({"at": minutes / 60, "y": y}, "y", cyclic={"at": 24})
    assert rankgam.fit(table, "y").predict(table) == pytest.approx(
        expected.predict({"at": minutes / 60}), abs=1e-6
    )
