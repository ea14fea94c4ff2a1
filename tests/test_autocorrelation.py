"""Autocorrelated errors: detection of the time index, inference and prediction."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from dependence import (
    SERIES_LABELS,
    SERIES_SLOPE,
    TRENDS,
    draw_ar1,
    draw_series_table,
    run_panel_trial,
)
from matplotlib.figure import Figure
from sampled_fits import fit_with_threshold

import rankgam
from rankgam.prediction.autocorrelation import compute_autocorrelation_table


@pytest.fixture(scope="module")
def daily_table():
    return draw_series_table(500, 0.8, 0)


@pytest.fixture(scope="module")
def model(daily_table):
    return rankgam.fit(daily_table, "y")


def test_autocorrelation_is_detected_and_reported(model):
    assert model.structure == SERIES_LABELS
    (process,) = model.facts.series
    assert (process.time, process.step, process.correlation) == (
        "date",
        1,
        pytest.approx(0.8, abs=0.08),
    )
    assert "autocorrelated along date" in " ".join(model.summary().split())


def test_independent_series_select_no_terms():
    models = [rankgam.fit(draw_series_table(500, 0.9, seed, effects=0), "y") for seed in range(10)]
    assert sum(set(model.structure.values()) != {"zero"} for model in models) <= 1


@pytest.mark.parametrize("name", list(TRENDS)[1:])
def test_true_trend_is_selected(name):
    trend, expected_label = TRENDS[name]
    assert (
        rankgam.fit(draw_series_table(500, 0.8, 1, trend=trend), "y").structure["date"]
        == expected_label
    )


def test_slope_standard_errors_are_calibrated():
    models = (
        rankgam.fit(draw_series_table(200, 0.8, seed), "y", linear="x1") for seed in range(40)
    )
    slopes = pd.DataFrame(model.coefficients().loc["x1"] for model in models)
    assert ((slopes.estimate - SERIES_SLOPE) / slopes.std_error).std() == pytest.approx(1, abs=0.25)


def test_independent_errors_give_same_fit_as_time_false():
    detected, disabled = (
        rankgam.fit(draw_series_table(300, 0, 0), "y", time=time) for time in (True, False)
    )
    assert not detected.facts.series
    assert detected.coefficients().equals(disabled.coefficients())


def test_fit_is_invariant_to_row_order_and_time_units(daily_table, model):
    integer_time_table = daily_table.assign(date=3 * np.arange(500) + 7)
    variants = [
        rankgam.fit(daily_table.sample(frac=1, random_state=0), "y"),
        rankgam.fit(integer_time_table, "y"),
        rankgam.fit(daily_table.assign(date=daily_table.date.astype(str)), "y", time="date"),
    ]
    for variant in variants:
        assert variant.coefficients().to_numpy() == pytest.approx(
            model.coefficients().to_numpy(),
            rel=2e-3,  # a date column also adds candidate cycles
        )


def test_time_index_need_not_be_a_covariate(daily_table):
    incomplete = daily_table.assign(date=daily_table.date.where(np.arange(500) % 50 > 0))
    models = [
        rankgam.fit(incomplete, "y ~ x1 + x2"),
        rankgam.fit(daily_table, "y", exclude="date", time="date"),
        rankgam.fit(daily_table.drop(columns="date"), "y", time=np.arange(500)),
    ]
    for model in models:
        assert model.facts.rows_used == 500
        assert set(model.structure) <= {"x1", "x2", "x3", "x4"}
        assert model.facts.series[0].correlation == pytest.approx(0.8, abs=0.08)
    assert not rankgam.fit(daily_table, "y", exclude="date").facts.series


@pytest.mark.parametrize("is_integer_time", [False, True])
def test_irregular_and_tied_times_are_supported(rng, is_integer_time):
    table = draw_series_table(900, 0.8, 2).assign(
        **{"date": np.arange(900)} if is_integer_time else {}
    )
    irregular = table[rng.random(900) < 0.7].drop(range(300, 400), errors="ignore")
    tied = table.loc[table.index.repeat(3)]
    tied = tied.assign(y=tied.y + 0.3 * rng.standard_normal(2700))
    for variant in (irregular, tied):
        model = rankgam.fit(variant, "y")
        assert model.structure == SERIES_LABELS
        assert model.facts.series[0].correlation == pytest.approx(0.78, abs=0.07)


def test_row_order_correlation_is_reported_but_not_modelled(daily_table):
    undated = daily_table.drop(columns="date")
    model = rankgam.fit(undated, "y")
    assert not model.facts.series
    assert "time=" in model.summary()
    assert rankgam.fit(undated, "y", time=False).facts.order_correlation is None
    assert "time=" not in rankgam.fit(undated.sort_values("y"), "y").summary()
    assert "time=" not in rankgam.fit(undated.sample(frac=1, random_state=0), "y").summary()


@pytest.mark.parametrize("firm_count", [6, 40])
def test_panel_trials_recover_structure_and_slopes(firm_count):
    trials = pd.DataFrame(
        run_panel_trial(firm_count, 1200 // firm_count, 0.7, seed) for seed in range(8)
    )
    assert (trials.sum() >= 6).all()


def test_fit_is_robust_to_heteroscedasticity_and_outliers(rng):
    x, noise = rng.random(1500), draw_ar1(rng, 1500, 0.7)
    y = 2 * x + (0.3 + x) * noise + 1e6 * (rng.random(1500) < 0.02)
    model = rankgam.fit({"t": np.arange(1500), "x": x, "y": y}, "y")
    assert model.structure == {"t": "zero", "x": "linear"}
    assert model.coefficients().estimate["x"] == pytest.approx(2, abs=0.25)


def test_prediction_intervals_include_autoregressive_variance():
    table = draw_series_table(4000, 0.8, 3).drop(columns="date")
    interval = rankgam.fit(table[:2000], "y", time=np.arange(2000)).predict_interval(table[:2000])
    assert table.y[:2000].between(interval.lower, interval.upper).mean() == pytest.approx(
        0.9, abs=0.02
    )


def test_autocorrelation_table_is_ordered_by_time_index(daily_table, model):
    lags, time_column = compute_autocorrelation_table(
        model, daily_table.sample(frac=1, random_state=0)
    )
    assert time_column == "date"
    assert lags.correlation[:3].tolist() == pytest.approx([0.8, 0.64, 0.51], abs=0.12)
    axes = Figure().subplots(4)
    model.plot("residuals", axes=axes[:3])
    model.plot("residuals", axes=axes)
    assert "Autocorrelation" in axes[3].get_title("left")


def test_autocorrelated_fit_supports_saving_stability_and_dask(daily_table, model, tmp_path):
    model.save(path := tmp_path / "model.json")
    assert rankgam.load(path).summary() == model.summary()
    assert model.stability(4).stability[["x1", "x3"]].tolist() == [1, 1]
    table = draw_series_table(4000, 0.8, 0).sample(frac=1, random_state=0)
    exact = rankgam.fit(table, "y").coefficients()
    sampled = fit_with_threshold(dd.from_pandas(table, npartitions=2, sort=False), {}, 3900)
    assert sampled.coefficients().iloc[:, :2].to_numpy() == pytest.approx(
        exact.iloc[:, :2].to_numpy(), rel=0.1
    )


def test_forced_autocorrelated_covariate_adds_no_false_confounders():
    models = [rankgam.fit(draw_series_table(500, 0, seed), "y", linear="x1") for seed in range(10)]
    assert sum(model.structure != SERIES_LABELS for model in models) <= 1


def test_prediction_at_observed_time_includes_its_random_effect(rng):
    day, day_effects = np.repeat(np.arange(200), 10), draw_ar1(rng, 200, 0.6)
    table = pd.DataFrame({"day": pd.Timestamp("2020-01-01") + pd.to_timedelta(day, "D")})
    table["y"] = day_effects[day] + 0.3 * rng.standard_normal(len(day))
    model, seen = rankgam.fit(table[:1600:2], "y"), table[1:1600:2]
    assert model.facts.series
    assert np.std(model.predict(seen) - seen.y) < 0.36
    for new_rows in seen, table[1600:]:
        interval = model.predict_interval(new_rows)
        assert new_rows.y.between(interval.lower, interval.upper).mean() == pytest.approx(
            0.9, abs=0.09
        )
