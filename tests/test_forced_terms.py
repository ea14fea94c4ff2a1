"""Forced terms, confounder adjustment, and inference for terms that selection dropped."""

import confounding
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rankgam
from rankgam.design.rows import sampling


def get_summary_text(model):
    """Return the summary of `model` with whitespace collapsed."""
    return " ".join(model.summary().split())


def fit_least_squares(table, names, weights=1.0):
    """Regress y on the columns `names`; return the last coefficient and its standard error."""
    root_weights = np.sqrt(np.asarray(weights) * np.ones(len(table)))
    matrix = np.column_stack([np.ones(len(table)), table[names]]) * root_weights[:, None]
    solution, (residual_sum_of_squares,), *_ = np.linalg.lstsq(matrix, table.y * root_weights, None)
    variance = (
        np.linalg.inv(matrix.T @ matrix)[-1, -1]
        * residual_sum_of_squares
        / (len(table) - len(solution))
    )
    return solution[-1], variance**0.5


def draw_normal_table(rng, n, names):
    return pd.DataFrame(rng.standard_normal((n, len(names))), columns=list(names))


@pytest.mark.parametrize("kind", confounding.CONFOUNDER_KINDS)
def test_forced_slope_interval_has_nominal_coverage(kind):
    trials = [
        confounding.run_coverage_trial(kind, seed % 4 < 2, 100, (3, seed))
        for seed in range(3000, 3040)
    ]
    assert pd.DataFrame(trials).covered.mean() >= 0.85


def test_confounder_is_selected_with_its_form_and_reported(rng):
    table = draw_normal_table(rng, 800, "abcty")
    table["t"] += table.a + table.b**2
    model = rankgam.fit(table, "y", linear=["t"])
    assert model.structure == {"a": "linear", "b": "nonlinear", "c": "zero", "t": "linear"}
    assert "Confounders a (for t), b (for t)" in get_summary_text(model)
    assert set(rankgam.fit(table, "y", linear=["t"], method="scad").structure.values()) == {
        "zero",
        "linear",
    }


def test_factor_can_be_confounder_or_forced_term(rng):
    table = draw_normal_table(rng, 600, "aty").assign(g=rng.integers(0, 6, 600))
    table = table.assign(t=table.t + table.g % 2, g=table.g.astype("category"))
    assert rankgam.fit(table, "y", linear=["t"]).structure["g"] == "factor"
    assert rankgam.fit(table, "y", force=["g"]).structure == {
        "a": "zero",
        "t": "linear",
        "g": "factor",
    }


def test_group_level_treatment_remains_estimable(rng):
    groups = np.arange(900) % 30
    table = pd.DataFrame({"g": pd.Categorical(groups), "t": groups % 2})
    table["y"] = 3 * table.t + rng.standard_normal(30)[groups] + rng.standard_normal(900)
    slope = rankgam.fit(table, "y", linear=["t"]).coefficients().loc["t"]
    assert slope.lower < 3 < slope.upper
    assert 0.2 < slope.std_error < 0.6


def test_weak_confounders_are_adjusted_for_without_being_selected(rng):
    table = draw_normal_table(rng, 4000, "abcdefghijklmnopqrsuty")
    confounder_sum = table.iloc[:, :20].sum(axis=1)
    table = table.assign(t=table.t + 0.1 * confounder_sum, y=table.y + 0.015 * confounder_sum)
    model = rankgam.fit(table, "y", linear=["t"], loss="squared", covariance="iid")
    slope, (full_estimate, std_error) = (
        model.coefficients().loc["t"],
        fit_least_squares(table, table.columns[:-1]),
    )
    assert abs(fit_least_squares(table, ["t"])[0] - full_estimate) > std_error
    assert slope.estimate == pytest.approx(full_estimate, abs=0.25 * std_error)
    assert slope.std_error == pytest.approx(std_error, rel=0.03)
    assert list(model.structure.values()).count("zero") >= 18
    assert model.predict(table[:2].assign(t=[0, 0]))[0] != model.predict(table[:2])[0]


@given(st.integers(0, 10_000))
def test_adjustment_is_invariant_to_column_order(seed):
    table = confounding.draw_confounded_table("curved", False, 150, 3, seed)
    original, reordered = (
        confounding.estimate_treatment_slope(variant) for variant in (table, table.iloc[:, ::-1])
    )
    assert original.estimate == pytest.approx(reordered.estimate, abs=0.05 * original.std_error)


def test_sampled_dask_adjustment_matches_exact_fit(monkeypatch):
    table = confounding.draw_confounded_table("many weak", True, 12_000, 5, 0)
    exact = confounding.estimate_treatment_slope(table)
    monkeypatch.setattr(sampling, "MAX_EXACT_ROWS", 8000)
    sampled = confounding.estimate_treatment_slope(dd.from_pandas(table, npartitions=3))
    assert sampled.estimate == pytest.approx(exact.estimate, abs=0.4 * exact.std_error)


def test_contrast_of_dropped_term_matches_least_squares(rng, tmp_path):
    table = draw_normal_table(rng, 300, "axy").assign(g=rng.choice(list("pqr"), 300))
    table["y"] += table.a
    rankgam.fit(table, "y", loss="squared").save(tmp_path / "m.json")
    model = rankgam.load(tmp_path / "m.json")
    assert model.structure == {"a": "linear", "x": "zero", "g": "zero"}
    dummies = table.assign(q=table.g == "q", r=table.g == "r").astype({"q": float, "r": float})
    for contrast, names in (
        (model.contrast("x", 0, 1), ["a", "x"]),
        (model.contrast("g", "p", "r"), ["a", "q", "r"]),
    ):
        estimate, std_error = fit_least_squares(dummies, names)
        assert contrast.estimate == pytest.approx(estimate, abs=1e-3)
        assert contrast.std_error == pytest.approx(std_error, rel=0.02)
    assert not model.effect("x").effect.any()


def test_proxy_column_is_reported_as_collinear(rng):
    table = draw_normal_table(rng, 1000, "xwzy")
    summary = get_summary_text(
        rankgam.fit(table.assign(w=table.x + 0.4 * table.w, y=table.x + table.y), "y")
    )
    assert "Collinear w with x." in summary
    assert "No effect found z." in summary


@pytest.mark.parametrize(
    ("effect", "expected_labels"),
    [
        ("a", ["aliased", "linear", "zero"]),
        ("a - b", ["aliased", "linear", "linear"]),
        ("total", ["aliased", "linear", "zero"]),
        ("total ** 2", ["aliased", "nonlinear", "zero"]),
    ],
)
def test_aliasing_keeps_the_strongest_column_in_any_order(rng, effect, expected_labels):
    table = draw_normal_table(rng, 400, "aby").eval("total = a + b")
    table["y"] += table.eval(effect)
    structure = rankgam.fit(table, "y").structure
    assert sorted(structure.values()) == expected_labels
    assert (structure["total"] == "aliased") == ("total" not in effect)
    assert rankgam.fit(table.iloc[:, ::-1], "y").structure == structure


def test_borderline_form_is_distinct_from_borderline_effect(rng):
    table = draw_normal_table(rng, 400, "xy")
    tables = (
        table.assign(y=table.y + 2 * table.x + curvature * table.x**2)
        for curvature in np.arange(0, 0.3, 0.02)
    )
    model = next(
        fitted
        for fitted in (rankgam.fit(variant, "y") for variant in tables)
        if fitted.terms().borderline["x"]
    )
    assert model.terms().borderline_curve["x"]
    assert not model.terms().borderline_effect["x"]
    assert "may be linear" in get_summary_text(model)
    assert "may be absent" not in get_summary_text(model)


@pytest.mark.parametrize("method", ["auto", "scad"])
def test_precision_weights_give_weighted_least_squares(rng, method):
    table = draw_normal_table(rng, 500, "xy").assign(w=rng.choice([2, 10, 200], 500))
    table["y"] = table.x + table.y / table.w**0.5
    options = {"weight_type": "precision", "loss": "squared", "covariance": "iid"}
    model = rankgam.fit(table, "y ~ lin(x)", weights="w", method=method, **options)
    estimate, std_error = fit_least_squares(table, ["x"], table.w)
    assert model.coefficients().estimate["x"] == pytest.approx(estimate, abs=0.05 * std_error)
    assert model.coefficients().std_error["x"] == pytest.approx(std_error, rel=0.1)
    interval = model.predict_interval({"x": [0, 0], "w": [2, 200]})
    np.testing.assert_allclose(interval.upper - interval.lower, 3.29 / np.sqrt([2, 200]), rtol=0.15)


def test_predictor_of_forced_factor_is_confounder(rng):
    table = draw_normal_table(rng, 600, "abuy")
    table["g"] = pd.qcut(table.a + table.pop("u"), 6, labels=list("pqrstu")).astype(str)
    assert "Confounders a (for g):" in get_summary_text(rankgam.fit(table, "y", force=["g"]))


def test_slightly_curved_relation_to_forced_term_does_not_force_smooth(rng):
    w, u, errors = rng.normal(size=(3, 5000))
    t = w + 0.1 * w**2 + u
    model = rankgam.fit({"t": t, "w": w, "y": t + w + errors}, "y", linear=["t"])
    assert model.structure["w"] == "linear"
