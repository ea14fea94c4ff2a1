"""Missing covariate values: imputation, informative missingness and prediction."""

import sqlite3
from contextlib import closing

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from responses import draw_missing_confounder_table, run_missingness_trial
from sampled_fits import fit_with_threshold
from sklearn.model_selection import cross_val_score

import rankgam
from rankgam.design.rows.chunk import Chunk
from rankgam.design.rows.design import Design
from rankgam.design.rows.linear_predictor import LinearPredictor
from rankgam.design.terms.interaction import ProductGrid, build_interaction_term
from rankgam.design.terms.knots import build_uniform_quantiles
from rankgam.design.terms.missing import ImputationNoise
from rankgam.design.terms.spline import build_adaptive_terms
from rankgam.prediction.imputation import impute_effects

pytestmark = pytest.mark.filterwarnings("ignore::rankgam.ExtrapolationWarning")


def get_summary_text(model):
    """Return the summary of `model` with whitespace collapsed."""
    return " ".join(model.summary().split())


def test_design_with_missing_values_matches_dense_matrix(rng):
    values, offsets = rng.normal(size=(2, 200)), np.array([[-0.5, 0.1, 0.4]])
    first_term, second_term = build_adaptive_terms(
        (k, np.sort(values[k]), np.ones(200), build_uniform_quantiles(5)) for k in (0, 1)
    )
    terms = {
        0: first_term.with_imputation_noise(ImputationNoise(0.3, np.zeros(1), offsets)),
        1: second_term.with_imputation_noise(ImputationNoise(0.1)),
    }
    ones = np.ones((2, 2))
    grid = ProductGrid(terms, (terms[0].basis, terms[1].basis), ones[None], ones, ones)
    interaction = build_interaction_term(grid, ones)
    design = Design({0: terms[0].basis, 1: terms[1].basis, 2: interaction.basis})
    positions = np.array([terms[k].basis.to_positions(values[k]) for k in terms])
    missing_rows, weights = {0: np.arange(60), 1: np.arange(50, 70)}, rng.random(200)
    chunk = Chunk(
        positions, np.ones(2), np.zeros(200), weights, range(200), {}, missing_rows=missing_rows
    )
    dense, coefficients = design.to_dense(chunk), rng.normal(size=design.size)
    imputed_bases = [
        first_term.basis.evaluate(first_term.basis.to_positions(values[0, :60] + offset))
        for offset in offsets[0]
    ]
    assert dense[:60, 1:4] == pytest.approx(np.mean(imputed_bases, axis=0)[:, :3], abs=0.1)
    assert dense[:60, 1] == pytest.approx(first_term.basis.evaluate(positions[0, :60])[:, 0])
    assert not dense[50:70, design.spans[1].start :].any()
    assert LinearPredictor(design, coefficients).compute_values(chunk) == pytest.approx(
        dense @ coefficients
    )
    assert design.compute_cross_product(chunk, weights) == pytest.approx(weights @ dense)
    assert design.compute_gram(chunk, weights) == pytest.approx((dense.T * weights) @ dense)


@given(st.integers(0, 1000))
@settings(max_examples=15)
def test_imputations_are_gaussian_conditional_means(seed):
    rng = np.random.default_rng(seed)
    moments, row = np.cov(rng.normal(size=(6, 30))), rng.normal(size=6)
    is_missing = np.repeat(rng.permutation([True, False, rng.random() < 0.5]), 2)
    slopes = np.linalg.solve(
        moments[~is_missing][:, ~is_missing], moments[~is_missing][:, is_missing]
    )
    conditional_covariance = (
        moments[is_missing][:, is_missing] - moments[is_missing][:, ~is_missing] @ slopes
    )
    effects, variances = impute_effects(np.where(is_missing, np.nan, row)[None], moments)
    assert effects[0, is_missing[::2]] == pytest.approx((row[~is_missing] @ slopes)[::2], abs=2e-3)
    assert variances[0] == pytest.approx(conditional_covariance[::2, ::2].sum(), rel=2e-3)


@pytest.mark.parametrize("case", [("a line", "where t is high"), ("a curve", "at random")])
def test_incomplete_confounder_preserves_coverage_and_efficiency(case):
    trials = pd.DataFrame(run_missingness_trial(500, *case, seed) for seed in range(30)).mean()
    assert trials.covered > 0.85
    assert trials.squared_error < 1.15 * trials.complete_case_error
    assert [trials.incomplete_coverage, trials.complete_coverage] == pytest.approx(
        [0.9, 0.9], abs=0.04
    )


def test_missingness_caused_by_response_does_not_bias_forced_slope(rng):
    x, z, noise = rng.normal(size=(3, 2000))
    model = rankgam.fit(
        {
            "x": x,
            "z": np.where(rng.random(2000) < 0.9 * (x + noise > 0), np.nan, z),
            "y": x + noise,
        },
        "y",
        force=["x"],
    )
    assert (model.structure, model.facts.rows_used) == ({"x": "linear", "z": "zero"}, 2000)
    assert model.coefficients().estimate["x"] == pytest.approx(1, abs=0.07)
    assert "Being missing itself predicts y: z (+" in get_summary_text(model)


def test_informative_missingness_gets_an_offset(rng):
    x, z, noise = rng.normal(size=(3, 1500))
    is_missing = rng.random(1500) < 0.2 + 0.4 * (x > 0)
    table = pd.DataFrame(
        {"x": x, "z": np.where(is_missing, np.nan, z), "y": x + np.where(is_missing, 3, z) + noise}
    )
    model = rankgam.fit(table, "y")
    assert model.coefficients().estimate.tolist() == pytest.approx([1, 1], abs=0.1)
    assert model.predict({"x": [0, 0], "z": [np.nan, 0]}) == pytest.approx([3, 0], abs=0.15)
    assert "The model allows for that." in get_summary_text(model)


def test_value_missing_only_at_prediction_is_imputed_with_wider_interval(table, rng):
    table["line"] = table.curve + 0.5 * table.line
    table["y"] += table.line
    model, incomplete = rankgam.fit(table, "y"), table.assign(line=np.nan)
    complete_interval, imputed_interval = (
        model.predict_interval(table),
        model.predict_interval(incomplete),
    )
    assert (imputed_interval.upper - imputed_interval.lower).mean() > 1.5 * (
        complete_interval.upper - complete_interval.lower
    ).mean()
    assert table.y.between(imputed_interval.lower, imputed_interval.upper).mean() == pytest.approx(
        0.9, abs=0.05
    )
    assert model.contributions(incomplete).sum(axis=1).to_numpy() == pytest.approx(
        imputed_interval.prediction
    )
    assert np.isfinite(model.predict(table.assign(curve=np.nan, line=np.nan, group=None))).all()
    assert np.isnan(rankgam.fit(table, "y", missing="drop").predict(incomplete)).all()


def test_correlated_proxy_and_all_missing_column_do_not_bias_slope(rng):
    table = draw_missing_confounder_table(3000, "a line", "at random", 0)
    table["proxy"], table["empty"] = table.z + rng.normal(0, 0.5, 3000), np.nan
    model = rankgam.fit(table, "y", linear="t")
    assert model.structure["empty"] == "aliased"
    assert model.coefficients().estimate["t"] == pytest.approx(1, abs=0.08)


def test_cross_validation_scores_incomplete_rows():
    table = draw_missing_confounder_table(400, "a line", "at random", 0)
    assert cross_val_score(rankgam.RankGAMRegressor(), table.drop(columns="y"), table.y).min() > 0.6


def test_sampled_dask_fit_matches_exact_fit_and_round_trips(tmp_path):
    table = draw_missing_confounder_table(4000, "a curve", "where w is high", 0)
    exact = rankgam.fit(table, "y", linear="t")
    sampled = fit_with_threshold(dd.from_pandas(table, npartitions=3), {"linear": "t"}, 3000)
    sampled_slope, exact_slope = (model.coefficients().loc["t"] for model in (sampled, exact))
    assert abs(sampled_slope.estimate - exact_slope.estimate) < 0.5 * exact_slope.std_error
    assert sampled_slope.std_error == pytest.approx(exact_slope.std_error, rel=0.1)
    sampled.save(path := tmp_path / "model.json")
    pd.testing.assert_frame_equal(
        rankgam.load(path).predict_interval(table), sampled.predict_interval(table)
    )


def test_dropped_rows_are_not_counted_as_imputed(table):
    table.loc[:9, "line"] = table.loc[:3, "y"] = np.nan
    assert dict(rankgam.fit(table, "y").facts.missing) == {"line": 6, "y": 4}


def draw_shifted_table(seed, row_count=600, shift=-10.0):
    """Draw `y = x + e`, plus `shift` on the 30% of rows in which the null column z is missing."""
    rng = np.random.default_rng(seed)
    x, z, noise = rng.normal(size=(3, row_count))
    is_missing = rng.random(row_count) < 0.3
    y = x + shift * is_missing + noise
    return pd.DataFrame({"x": x, "z": np.where(is_missing, np.nan, z), "y": y})


NEW_ROWS = pd.DataFrame({"x": [0.0, 0.0], "z": [0.0, np.nan]})


@pytest.mark.parametrize("shift", [-10, 1000])
@pytest.mark.parametrize("options", [{}, {"force": ["x"]}])
def test_indicator_of_null_column_is_fitted_and_predicted(shift, options, tmp_path):
    table = draw_shifted_table(0, shift=shift)
    rankgam.fit(table, "y", **options).save(path := tmp_path / "model.json")
    model = rankgam.load(path)
    assert model.structure == {"x": "linear", "z": "zero"}
    assert model.facts.r_squared > 0.94
    assert model.predict(NEW_ROWS) == pytest.approx([0, shift], abs=0.25)
    assert model.contributions(NEW_ROWS).z.tolist() == pytest.approx([0, shift], abs=0.25)
    assert "Being missing itself predicts y: z (" in get_summary_text(model)
    counts = table.z.isna().value_counts(sort=False).sort_index().to_numpy()
    ratios = np.asarray(model.predict_se(NEW_ROWS)) * counts**0.5
    # With a forced term, the intercept keeps the larger variance of the fit without the indicator.
    assert 0.8 < ratios.min() <= ratios.max() < (3 if options else 1.2)
    interval = model.predict_interval(NEW_ROWS)
    assert (interval.upper - interval.lower).tolist() == pytest.approx([3.3, 3.3], rel=0.15)


def test_indicator_is_selected_without_any_other_term():
    model = rankgam.fit(draw_shifted_table(1).drop(columns="x"), "y")
    assert model.predict(NEW_ROWS) == pytest.approx([0, -10], abs=0.3)
    assert np.isfinite(model.predict_se(NEW_ROWS)).all()


def test_uninformative_missingness_gets_no_shift():
    models = (rankgam.fit(draw_shifted_table(seed, 200, 0.0), "y") for seed in range(10))
    assert not any(model.facts.telling_gaps for model in models)


def test_jointly_missing_columns_share_one_shift_equally(rng):
    table = draw_shifted_table(2)
    model = rankgam.fit(table.assign(w=0 * table.z + rng.normal(size=len(table))), "y")
    assert dict(model.facts.telling_gaps) == pytest.approx({"z": -5, "w": -5}, abs=0.15)


@pytest.mark.parametrize("option", ["random_effects", "cluster"])
def test_group_level_indicator_is_tested_against_group_variation(option, rng):
    groups = np.arange(1200) % 30
    table = draw_shifted_table(3, 1200, 0.0).assign(g=pd.Categorical(groups))
    effects = np.linspace(-2, 2, 30)
    is_missing = np.isin(groups, [3, 8, 13, 16, 19, 22, 25, 28])
    table["z"] = np.where(is_missing, np.nan, rng.normal(size=1200))
    table["y"] += effects[groups]
    assert not rankgam.fit(table, "y", **{option: "g"}).facts.telling_gaps
    model = rankgam.fit(table.assign(y=table.y + 10 * is_missing), "y", **{option: "g"})
    assert dict(model.facts.telling_gaps) == pytest.approx({"z": 10.3}, abs=0.5)


@pytest.mark.parametrize("options", [{}, {"linear": "x"}])
def test_sampled_dask_fit_selects_the_indicator(options):
    table = dd.from_pandas(draw_shifted_table(4, 4000), npartitions=3)
    model = fit_with_threshold(table, options, 3000)
    assert model.predict(NEW_ROWS) == pytest.approx([0, -10], abs=0.1)


def test_exported_equation_is_null_where_an_indicator_applies():
    expression = rankgam.fit(draw_shifted_table(0), "y").equation("sql")
    with closing(sqlite3.connect(":memory:")) as connection:
        NEW_ROWS.to_sql("new_rows", connection)
        values = connection.execute(f"SELECT {expression} FROM new_rows").fetchall()
    assert values == [(pytest.approx(0, abs=0.25),), (None,)]
