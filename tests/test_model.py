"""Consistency between the outputs of `Model`."""

import numpy as np
import pandas as pd
import pytest

import rankgam


def test_contributions_sum_to_prediction_and_match_effects(cars_model, cars):
    contributions = cars_model.contributions(cars)
    np.testing.assert_allclose(contributions.sum(axis=1), cars_model.predict(cars))
    np.testing.assert_allclose(
        contributions.weight, cars_model.effect("weight", cars.weight).effect
    )
    np.testing.assert_allclose(contributions.iloc[:, 1:].mean(), 0, atol=1e-9)
    np.testing.assert_allclose(
        contributions.iloc[:, 1:].std(ddof=0), cars_model.terms().effect_size, rtol=1e-6
    )


def test_center_option_zeroes_median_or_mean_residual(cars_model, cars):
    assert np.median(cars.mpg - cars_model.predict(cars)) == pytest.approx(0, abs=0.02)
    assert np.mean(cars.mpg - cars_model.predict(cars, center="mean")) == pytest.approx(0, abs=1e-6)


def test_contrasts_equal_coefficients(table):
    model = rankgam.fit(table, "y")
    coefficients = model.coefficients(0.9)
    np.testing.assert_allclose(model.contrast("line", 0, 1, 0.9), coefficients.loc["line"])
    np.testing.assert_allclose(model.contrast("group", "a", "c", 0.9), coefficients.loc["group[c]"])


def test_slope_matches_finite_difference_of_effect(cars_model):
    points = np.array([2000.0, 3000, 4500])
    difference = (
        cars_model.effect("weight", points + 0.5).effect
        - cars_model.effect("weight", points - 0.5).effect
    )
    np.testing.assert_allclose(
        cars_model.effect("weight", points, slope=True).slope, difference, rtol=1e-4
    )


def test_simultaneous_band_has_nominal_coverage(cars_model, rng):
    estimate = cars_model._estimates.get_by_index(cars_model._estimates.get_column_index("year"))
    band = cars_model.effect("year", simultaneous=True)
    design_matrix = estimate.build_design_matrix(band.value.to_numpy())
    draws = (
        rng.multivariate_normal(np.zeros(estimate.bases[0].size), estimate.covariance, 4000)
        @ design_matrix.T
    )
    assert 0.94 < (np.abs(draws) <= (band.upper - band.effect).to_numpy()).all(axis=1).mean() < 0.98


def test_unselected_term_has_p_value_and_standard_error(table):
    model = rankgam.fit(table, "y")
    band = model.effect("null", [2.0]).iloc[0]
    forced = rankgam.fit(table, "y", linear=["null"]).effect("null", [2.0]).iloc[0]
    assert band.effect == 0
    assert band.std_error == pytest.approx(np.hypot(forced.effect, forced.std_error), rel=0.25)
    assert model.terms().p_effect["null"] > 0.01


def test_nearly_linear_smooth_has_no_vanishing_standard_error(table):
    band = rankgam.fit(table, "y", nonlinear=["line"]).effect("line")
    assert band.std_error.min() > 0.02 * band.std_error.max()


def test_term_is_borderline_near_selection_threshold(table):
    models = [
        rankgam.fit(table.assign(y=table.y + slope * table.null), "y")
        for slope in np.arange(12) / 40
    ]
    states = [tuple(model.terms().loc["null", ["label", "borderline"]]) for model in models]
    assert (states[0], states[-1]) == (("zero", False), ("linear", False))
    assert states[[label for label, _ in states].index("linear")] == ("linear", True)


def test_unseen_average_gives_zero_factor_contribution(cars_model, cars):
    new_rows = cars.iloc[:5].assign(origin="Martian")
    expected = cars_model.contributions(cars.iloc[:5]).drop(columns="origin").sum(axis=1)
    np.testing.assert_allclose(cars_model.predict(new_rows, unseen="average"), expected)


def test_prediction_standard_errors_match_least_squares(table):
    model = rankgam.fit(table, "y ~ lin(line) + lin(curve)", loss="squared", covariance="iid")
    x = np.c_[np.ones(len(table)), table[["line", "curve"]]]
    leverages = np.einsum("ij,ji->i", x, np.linalg.pinv(x))
    np.testing.assert_allclose(model.diagnostics().leverage, leverages, rtol=1e-6)
    # Estimating the intercept by the median adds the same variance to every row.
    added_variance = model.predict_se(table) ** 2 - model.facts.tau**2 * leverages
    np.testing.assert_allclose(added_variance, added_variance[0], atol=1e-9)


def test_diagnostics_flag_outlier_by_index_label(table):
    table.index = [f"r{i}" for i in table.index]
    table.loc["r3", "y"] += 30
    model = rankgam.fit(table, "y")
    assert model.diagnostics().standardized.idxmax() == "r3"
    assert model.diagnostics().outlier["r3"]
    assert 0.85 < model.facts.r_squared < 1
    assert model.facts.efficiency > 5


def test_concurvity_of_two_linear_terms_equals_squared_correlation(table, rng):
    table["near"] = table.line + 0.3 * rng.standard_normal(len(table))
    concurvity = rankgam.fit(table, "y ~ lin(line) + lin(near)", method="scad").concurvity()
    np.testing.assert_allclose(concurvity, table.line.corr(table.near) ** 2, rtol=1e-4)


def test_stability_is_deterministic_and_high_for_strong_effects(table, truth, capsys):
    model = rankgam.fit(table, "y")
    stability = model.stability(20, n_jobs=2, progress=True)
    assert "Resampling 20 of 20" in capsys.readouterr().err
    assert stability.label.to_dict() == truth
    assert stability.stability.min() >= 0.7
    pd.testing.assert_frame_equal(stability, model.stability(20, n_jobs=1))


@pytest.mark.parametrize("method", ["auto", "scad"])
def test_path_reaches_the_model_and_runners_up_are_sorted_by_margin(table, method):
    model = rankgam.fit(table, "y", method=method)
    path, runners_up = model.path(), model.runners_up()
    assert (path.query("step == 0").effect_size.max() < 1e-6) == (method == "scad")
    assert path.query("criterion == 0 and covariate == 'curve'").label.iloc[0] == "nonlinear"
    assert runners_up.margin.is_monotonic_increasing
    assert (runners_up.label != runners_up.alternative).all()


def test_large_table_standard_errors_match_dense_computation(table, rng):
    model = rankgam.fit(table.assign(y=table.y + table.null**2), "y", interactions=False)
    large_table = table.sample(30_000, replace=True, random_state=0)
    # A missing value forces the code path that builds the dense design matrix.
    expected = model.predict_se(table.assign(line=table.line.mask(table.index == 0)))
    assert model.predict_se(large_table)[large_table.index > 0] == pytest.approx(
        expected[large_table.index[large_table.index > 0]]
    )
