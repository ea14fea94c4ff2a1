"""Censoring limits of the response, and link functions."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from responses import TRUE_LABELS, draw_censored_table, run_censoring_trial, run_link_trial
from sampled_fits import fit_with_threshold
from scipy import stats

import rankgam
from rankgam.cli import main
from rankgam.design.rows.censoring import estimate_distribution

pytestmark = pytest.mark.filterwarnings("ignore::rankgam.ExtrapolationWarning")


def get_summary_text(model):
    """Return the summary of `model` with whitespace collapsed."""
    return " ".join(model.summary().split())


@given(st.integers(0, 1000), st.sampled_from([-1, 1]))
@settings(max_examples=20)
def test_one_sided_censoring_gives_kaplan_meier_estimate(seed, sign):
    rng = np.random.default_rng(seed)
    errors, limits = rng.normal(size=300), rng.normal(1.5, 1, 300)
    values, is_censored = np.minimum(errors, limits), errors > limits
    expected = stats.ecdf(stats.CensoredData.right_censored(values, is_censored)).cdf
    distribution = estimate_distribution(sign * values, np.ones(300), sign * is_censored)
    points = np.array([-1, 0, 0.8])
    probabilities = [
        distribution.compute_mean(1.0 * (sign * distribution.values <= point)) for point in points
    ]
    assert probabilities == pytest.approx(expected.evaluate(points), abs=1e-6)


def test_two_sided_censoring_recovers_true_quantiles(rng):
    errors, centres = rng.normal(size=(2, 20_000))
    values = errors.clip(centres - 0.7, centres + 0.7)
    distribution = estimate_distribution(
        values, np.ones(len(values)), np.sign(errors - values).astype(int)
    )
    assert distribution.compute_quantiles([0.1, 0.5, 0.8]) == pytest.approx(
        stats.norm.ppf([0.1, 0.5, 0.8]), abs=0.05
    )


@pytest.mark.parametrize("censoring_fractions", [(0.37, 0), (0.8, 0), (0, 0.5), (0.3, 0.3)])
def test_slopes_refer_to_uncensored_response(censoring_fractions):
    trials = pd.DataFrame(
        run_censoring_trial(400, *censoring_fractions, "normal", seed) for seed in range(60)
    ).mean()
    assert trials.slope == pytest.approx(3, abs=0.2)
    assert trials.covered > 0.85
    assert trials.correct > 0.85


def test_predictions_respect_limits_and_means_are_unbiased():
    table = draw_censored_table(3000, 0.4, 0.1, "normal", 0)
    model, limits = rankgam.fit(table, "y"), (table.y.min(), table.y.max())
    extrapolated = table.assign(z=5 * table.z)
    for values in (model.predict_interval(extrapolated, 0.99), model.predict(extrapolated, "mean")):
        assert limits[0] <= np.min(values) < np.max(values) <= limits[1]
    draws = (3 * table.x + 0.7 * table.z).to_numpy()[:, None] + stats.norm.ppf(
        np.arange(0.5, 200) / 200
    )
    assert model.predict(table, "mean") == pytest.approx(draws.clip(*limits).mean(axis=1), abs=0.12)
    assert "40% at a lower limit" in get_summary_text(model)
    assert model.diagnostics().outlier.mean() < 0.005
    assert rankgam.fit(table, "y", bounds=False).predict(extrapolated).min() < limits[0]


@pytest.mark.parametrize("link", ["identity", "log"])
def test_means_are_unbiased_under_zero_inflation(rng, link):
    new_x, means = np.array([-1.5, 1.5]), []
    for x in rng.normal(size=(4, 20_000)):  # one table's means have a standard error of up to 8%
        y = np.exp(0.5 * x + rng.normal(0, 0.5, len(x))) * (rng.random(len(x)) < 0.15)
        means.append(rankgam.fit({"x": x, "y": y}, "y", link=link).predict({"x": new_x}, "mean"))
    assert np.mean(means, axis=0) == pytest.approx(0.15 * np.exp(0.5 * new_x + 0.125), rel=0.2)


def test_ordinal_and_sparse_count_responses_are_fitted(rng):
    x, u = rng.normal(size=(2, 3000))
    ordinal_model = rankgam.fit(
        {"x": x, "u": u, "y": np.round(3 + x + rng.normal(size=3000)).clip(1, 5)}, "y"
    )
    assert ordinal_model.structure == {"x": "linear", "u": "zero"}
    assert ordinal_model.coefficients().estimate["x"] == pytest.approx(1, abs=0.1)
    count_model = rankgam.fit({"x": x, "y": (y := rng.poisson(0.04 * np.exp(x)))}, "y")
    assert count_model.facts.r_squared == pytest.approx(
        1 - np.var(y - 0.04 * np.exp(x)) / y.var(), abs=0.05
    )


@pytest.mark.parametrize("x_range", [(0, 1), (-1, 1), (0, 3)])
def test_coarsely_rounded_response_is_not_censored(rng, x_range):
    x = rng.uniform(*x_range, 1000)
    model = rankgam.fit(
        {"x": x, "y": np.round(0.6 * x + 0.3 * rng.normal(size=1000))}, "y", linear="x"
    )
    assert not any(model.results.link.censored_fractions)
    assert model.coefficients().estimate["x"] == pytest.approx(0.6, abs=0.1)


def test_zero_is_lower_limit_only_if_response_approaches_it(rng):
    x = rng.random(300)
    bounded_model = rankgam.fit({"x": x, "y": np.abs(3 * x + rng.normal(size=300))}, "y")
    unbounded_model = rankgam.fit({"x": x, "y": 20 + 3 * x + rng.normal(size=300)}, "y")
    assert bounded_model.predict_interval({"x": [-50, *x]}).min().min() == 0
    assert unbounded_model.predict({"x": [-50]}) < 0


def test_noiseless_discrete_response_is_not_censored():
    x = np.repeat(np.arange(1.0, 6), 30)
    assert rankgam.fit({"x": x, "y": 2 * x}, "y").predict({"x": [0, 1, 7]}) == pytest.approx(
        [0, 2, 14], abs=1e-3
    )


@pytest.fixture(scope="module")
def lognormal_table():
    rng = np.random.default_rng(1)
    table = pd.DataFrame({"x": rng.normal(size=1500), "g": rng.choice(["a", "b"], 1500)})
    return table.assign(
        y=np.exp(2 + 0.4 * table.x + 0.7 * (table.g == "b") + rng.normal(0, 0.3, 1500))
    )


def test_log_link_equals_back_transformed_log_response_fit(lognormal_table):
    link_model, log_model = (
        rankgam.fit(lognormal_table, "y", link="log"),
        rankgam.fit(lognormal_table, "log(y) ~ ."),
    )
    assert link_model.predict_interval(lognormal_table).to_numpy() == pytest.approx(
        np.exp(log_model.predict_interval(lognormal_table).to_numpy())
    )
    assert link_model.predict_se(lognormal_table) == pytest.approx(
        log_model.predict_se(lognormal_table) * link_model.predict(lognormal_table)
    )
    assert link_model.predict(lognormal_table, "mean") == pytest.approx(
        link_model.predict(lognormal_table) * np.exp(0.045), rel=0.015
    )
    assert link_model.coefficients().percent["x"] == pytest.approx(100 * np.expm1(0.4), abs=3)
    assert link_model.contrast("g", "a", "b").percent_lower > 85
    assert "percent_upper" in link_model.effect("x")
    assert "% per unit" in get_summary_text(link_model)
    assert log_model.facts.better_link is None


def test_default_fit_suggests_link_and_auto_selects_it(lognormal_table):
    assert "Try link='log'" in get_summary_text(rankgam.fit(lognormal_table, "y"))
    assert rankgam.fit(lognormal_table, "y", link="auto").results.link.name == "log"
    trials = pd.DataFrame(run_link_trial("B", 300, "identity", seed) for seed in range(9))
    assert trials.chosen.all()
    assert not trials.suggested.any()


def test_log_link_accepts_zeros_and_rejects_negative_values(lognormal_table):
    table_with_zeros = lognormal_table.assign(y=lognormal_table.y.where(lognormal_table.y > 5, 0))
    model = rankgam.fit(table_with_zeros, "y", link="log")
    assert model.coefficients().estimate["x"] == pytest.approx(0.4, abs=0.04)
    assert model.predict(table_with_zeros).min() == 0
    with pytest.raises(rankgam.InputError, match="'y' has the value -1, which link='log'"):
        rankgam.fit(table_with_zeros.assign(y=table_with_zeros.y - 1), "y", link="log")


def test_all_interfaces_agree_on_censored_fit_with_link(tmp_path):
    table = draw_censored_table(3000, 0.4, 0, "t3", 0)
    table["y"] = (table.y - table.y.min()) ** 2
    model = rankgam.fit(table, "y", link="sqrt")
    estimator = rankgam.RankGAMRegressor(link="sqrt", center="mean").fit(
        table[["x", "z", "u"]], table.y
    )
    assert estimator.predict(table[["x", "z", "u"]]) == pytest.approx(
        means := model.predict(table, "mean")
    )
    table.to_csv(csv_path := tmp_path / "t.csv", index=False)
    assert (
        main(
            ["fit", str(csv_path), "-r", "y", "--link", "sqrt", "--save", str(tmp_path / "m.json")]
        )
        == 0
    )
    assert rankgam.load(tmp_path / "m.json").predict(table, "mean") == pytest.approx(
        means, rel=1e-5
    )
    sampled = fit_with_threshold(dd.from_pandas(table, npartitions=3), {"link": "sqrt"}, 2500)
    assert sampled.structure == model.structure == TRUE_LABELS
    sampled_slopes, exact_slopes = sampled.coefficients(), model.coefficients()
    assert (
        (sampled_slopes.estimate - exact_slopes.estimate).abs() < 0.3 * exact_slopes.std_error
    ).all()
    assert sampled_slopes.std_error.to_numpy() == pytest.approx(
        exact_slopes.std_error.to_numpy(), rel=0.1
    )
