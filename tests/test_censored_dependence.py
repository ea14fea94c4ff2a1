"""Censoring together with random effects or autocorrelation."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from sampled_fits import fit_with_threshold
from scipy.optimize import minimize
from scipy.signal import lfilter
from scipy.special import log_ndtr, logsumexp

import rankgam
from rankgam.design.rows.censoring import NormalComponent, estimate_distribution


def censor_response(table, fraction):
    """Censor `fraction` of y at a lower limit, or at an upper limit if `fraction` is negative."""
    limit = table.y.quantile(fraction % 1)
    return table.assign(y=table.y.clip(limit) if fraction > 0 else table.y.clip(None, limit))


def simulate_groups(rng, group_count, group_size, group_sd):
    """Return `y = x + b + u + e`, where b and u are constant within each group g."""
    groups = np.repeat(np.arange(group_count), group_size)
    x, errors = rng.normal(size=(2, len(groups)))
    b, effects = rng.normal(size=(2, group_count))[:, groups]
    return pd.DataFrame({"x": x, "b": b, "g": groups, "y": x + b + group_sd * effects + errors})


def simulate_series(rng, row_count):
    """Return `y = x + AR(1) 0.7 + 0.8 e`."""
    x, innovations, errors = rng.normal(size=(3, row_count))
    return pd.DataFrame({"x": x, "y": x + lfilter([1], [1, -0.7], innovations) + 0.8 * errors})


def fit_by_quadrature(table, group_size):
    """Return the two slopes and the groups' deviation that maximise the normal likelihood."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(40)
    x, b, y = (table[name].to_numpy().reshape(-1, group_size, 1) for name in "xby")

    def compute_deviance(parameters):
        x_slope, b_slope, group_sd, intercept, log_sd = parameters
        z = (y - intercept - x_slope * x - b_slope * b - group_sd * nodes) / np.exp(log_sd)
        logs = np.where(y == y.min(), log_ndtr(z), -(z**2) / 2 - log_sd)
        return -logsumexp(logs.sum(axis=1), axis=1, b=weights).sum()

    return minimize(compute_deviance, [1.0, 1, 1, 0, 0]).x[:3]


@pytest.mark.parametrize(("group_size", "group_sd"), [(2, 2.0), (3, 1.3), (10, 1.0)])
def test_censored_groups_match_the_integrated_likelihood(group_size, group_sd):
    table = simulate_groups(np.random.default_rng(0), 1800 // group_size, group_size, group_sd)
    table = censor_response(table, 0.65)
    model = rankgam.fit(table, "y ~ lin(x) + lin(b) + re(g)")
    expected = fit_by_quadrature(table, group_size)
    np.testing.assert_allclose(model.coefficients().estimate[["x", "b"]], expected[:2], atol=0.05)
    assert model.results.groups[0].covariance[0, 0] ** 0.5 == pytest.approx(expected[2], rel=0.1)


@pytest.mark.parametrize("fraction", [0.65, -0.65])
def test_censored_series_has_an_unbiased_slope(fraction):
    table = censor_response(simulate_series(np.random.default_rng(1), 4000), fraction)
    model = rankgam.fit(table, "y", time=np.arange(len(table)))
    assert model.coefficients().estimate["x"] == pytest.approx(1, abs=0.08)
    assert model.results.facts.series[0].memory == pytest.approx(-1 / np.log(0.7), rel=0.3)


def test_series_with_few_uncensored_rows_does_not_diverge():
    for seed in range(8):
        table = censor_response(simulate_series(np.random.default_rng(seed), 200), 0.85)
        model = rankgam.fit(table, "y", linear=["x"], time=np.arange(len(table)))
        assert 0.3 < model.coefficients().estimate["x"] < 2


def test_dropout_after_high_responses_leaves_a_censored_trend_unbiased():
    rng = np.random.default_rng(2)
    table = simulate_groups(rng, 800, 5, 1.5).assign(visit=np.tile(np.arange(5.0), 800))
    table = censor_response(table.assign(y=table.y + 0.5 * table.visit), 0.4)
    is_high = table.y > table.y.quantile(0.7)
    table = table[is_high.groupby(table.g).cumsum() - is_high == 0]
    model = rankgam.fit(table, "y ~ lin(x) + lin(b) + lin(visit) + re(g)")
    assert model.coefficients().estimate["visit"] == pytest.approx(0.5, abs=0.06)


def test_censored_groups_give_calibrated_predictions():
    table = simulate_groups(np.random.default_rng(3), 600, 4, 1.3)
    is_new = np.arange(len(table)) % 4 == 0
    table = censor_response(table, 0.5)
    new, formula = table[is_new], "y ~ lin(x) + lin(b) + re(g)"
    for model, column in (
        (rankgam.fit(table[~is_new], formula), "upper"),
        (rankgam.fit(table[~is_new], formula, quantile=0.9), "prediction"),
    ):
        with pytest.warns(rankgam.ExtrapolationWarning):
            bounds = model.predict_interval(pd.concat([new, new.assign(x=99)]), level=0.8)
        coverage = np.mean(new.y.to_numpy() <= bounds[column].to_numpy()[: len(new)])
        assert coverage == pytest.approx(0.9, abs=0.06)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.filterwarnings("ignore::rankgam.ExtrapolationWarning")  # at an excluded row
def test_small_censored_table_with_random_slopes_is_not_interpolated(seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(100, 6)), columns=list("xzacdk"))
    table = table.assign(m=rng.random(100), g=rng.integers(14, size=100))
    intercepts, slopes = rng.normal(size=(2, 14))[:, table.g]
    root = 15 + table.x + np.sin(2 * table.c) - 3 * table.m + intercepts + slopes * table.z / 2
    table = censor_response(table.assign(y=(root + rng.normal(size=100)) ** 2), 0.68)
    model = rankgam.fit(table, "y", decreasing=["m"], random_effects=["g:z"], link="sqrt")
    assert 0.3 < model.results.noise.within_scale < 3
    assert model.predict(table, center="mean").max() < 1.5 * table.y.max()


def test_series_does_not_interpolate_rows_with_frequency_weights():
    rng = np.random.default_rng(4)
    table = simulate_series(rng, 400).assign(w=rng.integers(1, 4, 400), g=np.arange(400) % 80)
    table = censor_response(table.assign(y=table.y + rng.normal(size=80)[table.g]), -0.1)
    model = rankgam.fit(
        table, "y ~ lin(x) + re(g)", weights="w", weight_type="frequency", time=np.arange(400)
    )
    assert model.coefficients().estimate["x"] == pytest.approx(1, abs=0.2)
    assert model.results.noise.within_scale > 0.5


def test_imputation_from_the_true_normal_recovers_a_hidden_tail():
    errors = np.random.default_rng(5).normal(size=4000)
    for side in -1, 1:
        censoring = side * (side * errors > -0.5)
        values = np.where(censoring, -0.5 * side, errors)
        distribution = estimate_distribution(
            values, np.ones(len(values)), censoring, normal=NormalComponent(1.0, 0.0, 1.0)
        )
        quantiles = distribution.compute_quantiles([0.1, 0.5, 0.9])
        np.testing.assert_allclose(quantiles, [-1.28, 0, 1.28], atol=0.06)


def test_sampled_dask_fit_of_censored_groups_matches_exact_fit():
    table = censor_response(simulate_groups(np.random.default_rng(6), 1500, 4, 1.3), 0.5)
    options = {"random_effects": ["g"]}
    exact = rankgam.fit(table, "y", **options).coefficients()
    sampled = fit_with_threshold(dd.from_pandas(table, npartitions=2), options, 3000).coefficients()
    np.testing.assert_allclose(sampled.iloc[:, 0], exact.iloc[:, 0], atol=0.01)
    np.testing.assert_allclose(sampled.iloc[:, 1], exact.iloc[:, 1], rtol=0.15)


def test_group_means_of_a_detected_identifier_do_not_bias_a_censored_slope():
    rng = np.random.default_rng(7)
    table = censor_response(simulate_groups(rng, 1500, 3, 1.3), -0.65)
    model = rankgam.fit(table.assign(g=rng.permutation(1500)[table.g]), "y", linear=["x", "b"])
    assert model.structure["g"] == "factor"
    assert model.coefficients().estimate["x"] == pytest.approx(1, abs=0.07)
