"""Small seeded runs of the calibration study. The tolerances allow for Monte Carlo error."""

import calibration
import numpy as np
import pandas as pd
import pytest
import theorems
from designs import draw_table

import rankgam

pytestmark = pytest.mark.filterwarnings("ignore::rankgam.ExtrapolationWarning")
# Greater than the seeds that tuned the defaults and those that the documentation reports.
FIRST_HELD_OUT_SEED = 3000


def average_trials(trial, trial_count, *arguments):
    """Return the mean metrics of `trial` over `trial_count` held-out seeds."""
    return pd.DataFrame(
        trial(*arguments, seed)
        for seed in range(FIRST_HELD_OUT_SEED, FIRST_HELD_OUT_SEED + trial_count)
    ).mean()


@pytest.mark.parametrize("noise", calibration.NOISE_KINDS)
def test_intervals_and_tests_have_nominal_level(noise):
    rates = average_trials(calibration.run_level_trial, 50, noise, 200)
    assert rates["Slopes"] > 0.88
    assert 0.91 < rates["Pointwise"] < 0.99
    assert rates["Simultaneous"] > 0.85
    assert rates["Effect test"] < 0.11
    assert 0.01 < rates["Curvature test"] < 0.1


@pytest.mark.parametrize("is_cluster_given", [True, False])
def test_null_cluster_level_covariate_is_not_selected(is_cluster_given):
    selected_count = 0
    for seed in range(15):
        rng, groups = np.random.default_rng(seed), np.arange(1000) // 25
        table = pd.DataFrame({"x": rng.random(40)[groups], "y": rng.standard_normal(40)[groups]})
        table["y"] += 0.5 * rng.standard_normal(1000)
        if is_cluster_given:
            model = rankgam.fit(table, "y", cluster=groups)
        else:
            model = rankgam.fit(table.assign(id=[f"s{group}" for group in groups]), "y")
        selected_count += model.structure["x"] != "zero"
    assert selected_count <= 2


def test_prediction_coverage_is_uniform_under_heteroscedasticity(rng):
    table = pd.DataFrame({"x": rng.random(8000)})
    table["y"] = 5 * table.x + np.exp(2 * table.x) * np.expm1(rng.standard_normal(8000))
    train, test = table[:2000], table[2000:].query("0.01 < x < 0.99")
    interval = rankgam.fit(train, "y").predict_interval(test, 0.9)
    coverage = test.y.between(interval.lower, interval.upper).groupby(test.x * 3 // 1).mean()
    np.testing.assert_allclose(coverage, 0.9, atol=0.035)


def test_selected_smooth_terms_have_significant_nonlinearity():
    terms = pd.concat(
        rankgam.fit(draw_table("weak", 300, "normal", FIRST_HELD_OUT_SEED + seed), "y").terms()
        for seed in range(25)
    )
    assert terms.query("label == 'nonlinear'").p_nonlinear.max() < 0.05


def test_theorem_1_error_converges_at_stated_rate():
    small_sample_error, large_sample_error = (
        average_trials(theorems.run_rate_trial, 15, n).error for n in (250, 4000)
    )
    assert np.log(large_sample_error / small_sample_error) / np.log(16) < -0.65


def test_theorems_2_and_3_selection_is_consistent_and_intervals_cover():
    rates = average_trials(theorems.run_selection_trial, 15, 800)
    assert rates.correct >= 0.8
    assert rates.covered >= 0.85


@pytest.mark.parametrize("distribution", ["normal", "t(3)", "worst case"])
def test_theorem_4_slope_variance_ratio_matches_relative_efficiency(distribution, monkeypatch):
    monkeypatch.setattr(theorems, "EFFICIENCY_ROWS", 1000)
    variances = average_trials(theorems.run_efficiency_trial, 40, distribution)
    expected_efficiency = theorems.EFFICIENCY_DISTRIBUTIONS[distribution][1]
    assert variances.squared / variances.wilcoxon == pytest.approx(
        expected_efficiency, rel=0.25 if distribution == "t(3)" else 0.08
    )
