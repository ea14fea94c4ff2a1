"""Predictions of a fitted series at seen, nearby and distant times."""

import pickle
import sqlite3
from contextlib import closing
from dataclasses import replace

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from dependence import draw_ar1

import rankgam
from rankgam.engine.prior import NARROW_SLAB_VARIANCE
from rankgam.inference import series as series_freezing

pytestmark = pytest.mark.filterwarnings("ignore::rankgam.ExtrapolationWarning")


def draw_series(seed, row_count=300, coefficient=0.9):
    """Draw a linear trend, a covariate's effect, an AR(1) process and noise."""
    rng = np.random.default_rng(seed)
    t, x = np.arange(float(row_count)), rng.normal(size=row_count)
    errors = draw_ar1(rng, row_count, coefficient) + 0.5 * rng.normal(size=row_count)
    return pd.DataFrame({"t": t, "x": x, "y": 0.02 * t + x + errors})


def draw_panel(seed, group_count=15, time_count=40, within=1.0, common=0.0):
    """Draw random intercepts and slopes, and AR(1) processes `within` and `common` to groups."""
    rng = np.random.default_rng(seed)
    group, t = np.divmod(np.arange(group_count * time_count), time_count)
    x = rng.normal(size=len(t))
    own = np.concatenate([draw_ar1(rng, time_count, 0.85) for _ in range(group_count)])
    intercepts, slopes = rng.normal(size=(2, group_count))
    y = 0.1 * t + x + 2 * intercepts[group] + 0.05 * slopes[group] * t + within * own
    y += common * draw_ar1(rng, time_count, 0.7)[t] + 0.5 * rng.normal(size=len(t))
    return pd.DataFrame({"g": [f"g{each:02}" for each in group], "t": 1.0 * t, "x": x, "y": y})


def fit_linear_model(table, random_part=""):
    formula = f"y ~ lin(t) + lin(x){random_part}"
    return rankgam.fit(table, formula, time="t", covariance="iid", interactions=False)


def compute_series_kernel(series, first, second):
    """Return the prior covariance of `series` between the rows of two frames."""
    lags = np.abs(first.t.to_numpy()[:, None] - second.t.to_numpy())
    kernel = series.prior_variance * np.exp(-lags / series.range)
    if series.within is None:
        return kernel
    return kernel * (first.g.to_numpy()[:, None] == second.g.to_numpy())


def compute_kernel(results, first, second):
    """Return the prior covariance of all random effects between the rows of two frames."""
    kernel = sum(compute_series_kernel(series, first, second) for series in results.series)
    for groups in results.groups:
        left, right = (
            np.column_stack([np.ones(len(rows)), *((rows.t - c) / s for _, c, s in groups.slopes)])
            for rows in (first, second)
        )
        is_same_group = first.g.to_numpy()[:, None] == second.g.to_numpy()
        kernel += is_same_group * (left @ groups.covariance @ right.T)
    return kernel


def compute_dense_standard_errors(results, table, new):
    """Return the standard errors of universal kriging, from dense matrices."""
    design, new_design = (
        np.column_stack([np.ones(len(rows)), rows[["t", "x"]] - table[["t", "x"]].mean()])
        for rows in (table, new)
    )
    noise = results.facts.tau**2 * np.eye(len(table))
    precision = np.linalg.inv(compute_kernel(results, table, table) + noise)
    covariance = np.linalg.inv(design.T @ precision @ design)
    covariance[0, 0] = results.covariance[0, 0]  # a median is less efficient than a rank estimate
    cross = compute_kernel(results, new, table)
    projected = new_design - cross @ precision @ design
    posterior = compute_kernel(results, new, new) - cross @ precision @ cross.T
    return np.sqrt(np.diag(posterior + projected @ covariance @ projected.T))


def build_new_rows(last_time, groups=("g00",)):
    """Return rows before, at, between and after the fitted times, in each of `groups`."""
    times = [-30, -1, 0, 7, 7.5, 20.2, last_time, last_time + 1, last_time + 5, last_time + 300]
    rows = [(group, float(t), 0.3) for group in groups for t in times]
    return pd.DataFrame(rows, columns=["g", "t", "x"])


@pytest.fixture(scope="module")
def table():
    return draw_series(1)


@pytest.fixture(scope="module")
def model(table):
    return fit_linear_model(table)


@pytest.fixture(scope="module")
def panel():
    return draw_panel(0)


@pytest.fixture(scope="module")
def panel_model(panel):
    return fit_linear_model(panel, " + re(g):t")


def test_series_is_the_conditional_mean_of_its_process(panel, panel_model):
    (series,) = panel_model.results.series
    new = build_new_rows(39, ["g00", "g07", "g14", "new"])
    weights = np.linalg.solve(compute_series_kernel(series, panel, panel), series.effects)
    contributions = panel_model.contributions(new)
    expected = compute_series_kernel(series, new, panel) @ weights
    assert contributions["ar(t | g)"].to_numpy() == pytest.approx(expected, abs=1e-9)
    assert contributions.sum(axis=1).to_numpy() == pytest.approx(panel_model.predict(new))


def test_predictions_are_close_to_dense_kriging(table, model):
    new, results = build_new_rows(299)[:-1], model.results
    design, new_design = (np.column_stack([np.ones(len(f)), f.t, f.x]) for f in (table, new))
    noise = results.facts.tau**2 * np.eye(len(table))
    precision = np.linalg.inv(compute_kernel(results, table, table) + noise)
    coefficients = np.linalg.solve(design.T @ precision @ design, design.T @ precision @ table.y)
    weights = precision @ (table.y - design @ coefficients)
    expected = new_design @ coefficients + compute_kernel(results, new, table) @ weights
    assert model.predict(new) == pytest.approx(expected, abs=0.15)


def test_standard_errors_equal_dense_kriging(table, model):
    new = build_new_rows(299)
    expected = compute_dense_standard_errors(model.results, table, new)
    assert model.predict_se(new) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(
    ("within", "common", "names"),
    [(1, 0, ["ar(t | g)"]), (0, 1, ["ar(t)"]), (1, 1, ["ar(t)", "ar(t | g)"])],
)
def test_standard_errors_include_covariances_with_groups(within, common, names):
    panel = draw_panel(0, within=within, common=common)
    model = fit_linear_model(panel, " + re(g):t")
    assert list(model.results.get_series_by_name()) == names
    new = build_new_rows(39, ["g00", "g07", "g14", "new"])
    expected = compute_dense_standard_errors(model.results, panel, new)
    assert model.predict_se(new) == pytest.approx(expected, rel=0.02)


def test_long_series_stores_only_the_largest_loadings(monkeypatch):
    table = draw_series(1)
    table[["a", "b", "c", "d"]] = np.random.default_rng(1).normal(size=(300, 4))
    options = {"linear": ["a", "b", "c", "d", "x", "t"], "time": "t"}
    table = table[["a", "b", "c", "d", "x", "t", "y"]]
    new = table.assign(t=table.t + 300)
    complete = rankgam.fit(table, "y", **options)
    monkeypatch.setattr(series_freezing, "MAX_STORED_LOADINGS", 1)
    reduced = rankgam.fit(table, "y", **options)
    (series,) = reduced.results.series
    assert series.loadings.shape == (300, series_freezing.MIN_LOADING_COLUMNS)
    assert {0, 6} < set(series.loading_columns)  # the intercept and the trend
    assert reduced.predict_se(new) == pytest.approx(complete.predict_se(new), rel=0.02)


def test_intervals_cover_at_seen_and_future_times():
    rng, is_covered = np.random.default_rng(0), []
    for seed in range(3):
        panel = draw_panel(seed, group_count=100, time_count=24, within=0)
        process = np.concatenate([draw_ar1(rng, 24, 0.8) for _ in range(100)])
        replicate = panel.assign(y=panel.y + process)
        training = replicate.query("t < 20")
        model = fit_linear_model(training, " + re(g):t")
        bounds = model.predict_interval(replicate)
        is_covered.append(replicate.y.between(bounds.lower, bounds.upper)[replicate.t >= 20])
        # At a seen time, an interval is for a new observation: it holds more than the noise alone,
        # but not the variance of the process.
        half_widths = (bounds.upper - bounds.lower)[replicate.t < 20] / 2
        assert 1.645 * 0.5 < half_widths.median() < 1.645 * 0.8
    assert np.mean(is_covered) == pytest.approx(0.9, abs=0.03)


def test_rows_without_a_time_get_the_prior(table):
    model = rankgam.fit(table.assign(y=table.y - 0.02 * table.t), "y ~ x", time="t")
    distant = pd.DataFrame({"x": [0.5], "t": [1e6]})
    for new in distant[["x"]], distant.assign(t=np.nan):
        assert model.predict_interval(new).equals(model.predict_interval(distant))
    assert model.predict(table.set_index("t")) == pytest.approx(model.predict(table))
    assert np.std(table.y - 0.02 * table.t - model.predict(table)) < 0.6


def test_dates_with_unequal_steps_are_fitted_times():
    table = draw_series(2, 120).assign(t=pd.date_range("2010-01-01", periods=120, freq="MS"))
    (series,) = rankgam.fit(table, "y").results.series
    days = (table.t - pd.Timestamp("1970-01-01")).dt.days
    assert series.times == pytest.approx(days.to_numpy())


def test_diagnostics_allow_for_the_horizon():
    table = draw_series(3, 900)
    model = fit_linear_model(table[:600])
    future = model.diagnostics(table[600:])
    assert future.fitted.to_numpy() == pytest.approx(model.predict(table[600:]))
    assert future.standardized.std() == pytest.approx(1, abs=0.25)
    assert model.diagnostics().leverage.sum() == pytest.approx(model.facts.edf, rel=0.02)


def test_mean_under_a_log_link_includes_the_variance_of_the_series():
    table = draw_series(4, 1000)
    table["y"] = np.exp(0.5 * (table.y - 0.02 * table.t))
    model = rankgam.fit(table, "y ~ lin(x)", time="t", link="log")
    new = pd.DataFrame({"x": 0.0, "t": [500, 5000]})
    seen, distant = model.predict(new, "mean") / model.predict(new)
    assert distant == pytest.approx(np.exp(0.25 * 1.25 / 2), rel=0.04)
    assert seen < distant - 0.08


def test_saved_pickled_and_dask_models_agree(panel, panel_model, tmp_path):
    new = build_new_rows(39, ["g03", "new"])
    expected = panel_model.predict_interval(new)
    panel_model.save(tmp_path / "model.json")
    assert rankgam.load(tmp_path / "model.json").predict_interval(new).equals(expected)
    assert pickle.loads(pickle.dumps(panel_model)).predict_interval(new).equals(expected)
    on_dask = fit_linear_model(dd.from_pandas(panel, npartitions=3), " + re(g):t")
    intervals = on_dask.predict_interval(dd.from_pandas(new, npartitions=2)).compute()
    assert intervals.to_numpy() == pytest.approx(expected.to_numpy(), abs=0.05)


def test_series_of_inconsistent_shape_is_refused(model, tmp_path):
    (series,) = model.results.series
    damaged = replace(model.results, series=(replace(series, effects=series.effects[1:]),))
    rankgam.Model(damaged).save(tmp_path / "model.json")
    with pytest.raises(rankgam.InputError, match="damaged"):
        rankgam.load(tmp_path / "model.json")


def test_equation_says_that_it_leaves_out_the_series(table, model):
    with pytest.warns(rankgam.RankGAMWarning, match=r"leaves out .* ar\(t\)"):
        expression = model.equation("sql")
    with closing(sqlite3.connect(":memory:")) as connection:
        table.to_sql("rows", connection)
        exported = pd.read_sql(f"SELECT {expression} AS y FROM rows", connection).y
    expected = model.predict(table) - model.contributions(table)["ar(t)"]
    assert exported.to_numpy() == pytest.approx(expected.to_numpy())


def test_dropped_trend_keeps_the_prior_of_a_weak_effect(table):
    table = table.assign(y=table.y - 0.02 * table.t)
    model = rankgam.fit(table, "y", time="t")
    assert model.structure["t"] == "zero"
    results = model.results
    design = np.polynomial.legendre.legvander(np.linspace(-1, 1, 300), 2) * np.sqrt([1, 3, 5])
    kernel = compute_kernel(results, table, table) + results.facts.tau**2 * np.eye(300)
    _, line, curve = np.linalg.inv(design.T @ np.linalg.solve(kernel, design)).diagonal()
    # On [0, 1], the first mode of an integrated Wiener process has the variance 1 / 4.73^4.
    expected = NARROW_SLAB_VARIANCE * (12 * line * 0.2**2 + 4.73**4 * curve * 2 * 0.2**3 / 3)
    assert results.tails[0].variances == pytest.approx((expected, expected), rel=0.1)
    near, far = model.predict_se({"x": [0, 0], "t": [400, 900]})
    assert far > 1.5 * near


def test_centiles_count_the_series_as_error():
    table = draw_series(5, 2000)
    table["y"] -= 0.02 * table.t
    centiles = rankgam.fit(table, "y ~ lin(x)", time="t").centiles("x", [0.1, 0.9], at=table.x)
    assert table.y.between(*centiles.to_numpy().T).mean() == pytest.approx(0.8, abs=0.03)


def test_next_year_of_yearly_shocks_gets_the_trend_and_a_wider_interval():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"year": np.repeat(np.arange(1995, 2020), 30), "x": rng.normal(size=750)})
    shocks = rng.normal(size=25)
    table["y"] = 0.3 * (table.year - 2020) + shocks[table.year - 1995] + table.x
    table["y"] += 0.5 * rng.normal(size=750)
    model = rankgam.fit(table, "y")
    seen, following = model.predict_interval({"year": [2019, 2020], "x": [0, 0]}).itertuples()
    assert seen.prediction == pytest.approx(shocks[-1] - 0.3, abs=0.25)
    assert following.prediction == pytest.approx(0, abs=0.8)
    assert seen.upper - seen.lower == pytest.approx(2 * 1.645 * 0.5, rel=0.15)
    expected_width = 2 * 1.645 * np.hypot(shocks.std(), 0.5)
    assert following.upper - following.lower == pytest.approx(expected_width, rel=0.25)
