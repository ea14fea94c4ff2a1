"""The shifts of distant leverage clusters, of those in any kind of column, and of missing dates."""

import sqlite3

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import rankgam
from rankgam.design.rows import sampling

pytestmark = pytest.mark.filterwarnings("ignore::rankgam.ExtrapolationWarning")


def draw_coded_table(rng, code, row_count=400, missing_fraction=0.0):
    """Return rows with `y = 2 x + z + noise`, except that a tenth has x = `code` and -3 for 2 x."""
    x, z, noise = rng.standard_normal((3, row_count))
    z = 0.6 * x + 0.8 * z
    is_coded = np.arange(row_count) % 10 == 0
    y = np.where(is_coded, -3, 2 * x) + z + 0.5 * noise
    x = np.where(rng.random(row_count) < missing_fraction, np.nan, x)
    return pd.DataFrame({"x": np.where(is_coded, code, x), "z": z, "y": y})


def assert_code_has_shift(model, code, is_monotone=False):
    assert model.structure == {"x": "linear", "z": "linear"}
    assert [cluster[:3] for cluster in model.facts.groups_apart] == [("x", code, code)]
    assert not model.facts.rows_set_aside
    assert model.coefficients().estimate["x"] == pytest.approx(2, abs=0.15)
    predictions = model.predict({"x": [-2, 2, code], "z": [0, 0, 0]})
    # A monotone effect stays at the level of the nearest other value.
    nearest = model.results.effects[0].extent[code > 0]
    expected = [-4, 4, 2 * nearest if is_monotone else -3]
    np.testing.assert_allclose(predictions, expected, atol=0.4)


@pytest.mark.parametrize("code", [40, 999, -99_999, 1e9, -1e30])
@pytest.mark.parametrize("missing_fraction", [0, 0.2])
@pytest.mark.parametrize("options", [{}, {"linear": ["x"]}, {"increasing": ["x"]}])
def test_code_has_a_shift(rng, tmp_path, code, missing_fraction, options):
    table = draw_coded_table(rng, code, missing_fraction=missing_fraction)
    rankgam.fit(table, "y", **options).save(tmp_path / "model.json")
    assert_code_has_shift(rankgam.load(tmp_path / "model.json"), code, "increasing" in options)


def test_distant_code_in_incomplete_column_has_a_shift_on_dask(rng, monkeypatch):
    monkeypatch.setattr(sampling, "MAX_EXACT_ROWS", 4000)
    table = draw_coded_table(rng, -99_999, 12_000, missing_fraction=0.2)
    assert_code_has_shift(rankgam.fit(dd.from_pandas(table, npartitions=3), "y"), -99_999)


@pytest.mark.parametrize("code", [-99_999, 1e30])
def test_distant_code_leaves_a_smooth_effect(rng, code):
    x, noise = rng.standard_normal((2, 500))
    signal = np.append(np.full(50, 4.0), 2 * np.sin(2 * x[50:]))
    x[:50] = code
    model = rankgam.fit({"x": x, "y": signal + 0.3 * noise}, "y")
    assert np.abs(model.predict({"x": x}) - signal).mean() < 0.1


def test_distant_cluster_on_the_line_keeps_the_slope(rng):
    x, noise = rng.standard_normal((2, 400))
    x[:40] += 1e5
    model = rankgam.fit({"x": x, "y": 2 * x + noise}, "y")
    assert model.coefficients().estimate["x"] == pytest.approx(2, abs=0.15)
    assert np.abs(model.predict({"x": x}) - 2 * x).mean() < 0.15


@pytest.mark.parametrize("code", [-99_999, 99_999])
@pytest.mark.parametrize("slope", [0, 2])
def test_distant_code_is_saved_and_exported(rng, tmp_path, code, slope):
    x, z, noise = rng.standard_normal((3, 400))
    is_coded = np.arange(400) < 40
    signal = np.where(is_coded, 3, slope * x * (1 + z)) + z
    table = pd.DataFrame({"x": np.where(is_coded, code, x), "z": z})
    model = rankgam.fit(table.assign(y=signal + 0.3 * noise), "y")
    predictions = model.predict(table)
    assert np.median(np.abs(predictions - signal)) < 0.15
    model.save(tmp_path / "model.json")
    np.testing.assert_allclose(rankgam.load(tmp_path / "model.json").predict(table), predictions)
    connection = sqlite3.connect(":memory:")
    table.to_sql("new_rows", connection)
    exported = connection.execute(f"SELECT {model.equation('sql')} FROM new_rows").fetchall()
    connection.close()
    np.testing.assert_allclose(np.ravel(exported), predictions, atol=1e-3)


def test_missing_value_is_imputed_on_the_scale_of_the_uncoded_values(rng):
    table = draw_coded_table(rng, 999, 2000, missing_fraction=0.2)
    model = rankgam.fit(table, "y")
    incomplete = table[table.x.isna()]
    # Given z, x has the mean 0.6 z and the standard deviation 0.8.
    assert np.abs(model.predict(incomplete) - 2.2 * incomplete.z).mean() < 0.5
    _, lower, upper = model.predict_interval(incomplete, level=0.9).to_numpy().T
    assert 0.85 < ((lower < incomplete.y) & (upper > incomplete.y)).mean() < 0.98
    assert not model.facts.telling_gaps


def test_monotone_effect_has_no_step_before_its_cluster(rng):
    x = np.repeat([*range(11), 50.0], 20)
    y = np.minimum(x, 13) + 0.3 * rng.standard_normal(len(x))
    model = rankgam.fit({"x": x, "y": y}, "y", increasing=["x"])
    assert model.structure == {"x": "linear"}
    assert (np.diff(model.predict({"x": np.linspace(-20, 80, 401)})) > 0).all()


def assert_hidden_values_are_predicted(seed, code, noise_scale, **options):
    x, noise = np.random.default_rng(seed).standard_normal((2, 400))
    y = 2 * x + noise_scale * noise
    x[:40] = code
    model = rankgam.fit({"x": x, "y": y}, "y", **options)
    assert model.coefficients().estimate["x"] == pytest.approx(2, abs=1e-3 + 0.2 * noise_scale)
    lower, upper = np.quantile(y[:40], [0.35, 0.65])
    assert lower < model.predict({"x": [code]})[0] < upper


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("code", [20, 999])
def test_forced_line_does_not_exclude_a_noisy_cluster(seed, code):
    assert_hidden_values_are_predicted(seed, code, 1, linear=["x"])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("code", [20, 999])
def test_cluster_is_predicted_if_the_other_rows_have_no_noise(seed, code):
    assert_hidden_values_are_predicted(seed, code, 0)


@pytest.mark.parametrize("weekend_effect", [0, 2])
def test_shift_of_missing_dates_is_reported(rng, weekend_effect):
    days, is_missing = rng.integers(0, 300, 600), rng.random(600) < 0.2
    dates = pd.Series(pd.Timestamp("2020-01-01") + pd.to_timedelta(days, "D"))
    signal = days / 100 + weekend_effect * (dates.dt.day_of_week > 4) + 5 * is_missing
    table = pd.DataFrame({"date": dates.mask(is_missing), "y": signal + rng.standard_normal(600)})
    model = rankgam.fit(table, "y")
    assert model.structure == {"date": "nonlinear" if weekend_effect else "linear"}
    assert model.facts.telling_gaps == (("date", pytest.approx(5, abs=0.5)),)
    assert np.median((table.y - model.predict(table))[is_missing]) == pytest.approx(0, abs=0.4)
