"""Tables with ties, aliased columns, outliers, extreme dimensions or no noise."""

import numpy as np
import pandas as pd
import pytest
from designs import DESIGNS, ERROR_DISTRIBUTIONS, draw_table

import rankgam


def draw_uniform_table(rng, n, names="abc"):
    return pd.DataFrame({name: rng.random(n) for name in names})


@pytest.mark.parametrize("errors", ERROR_DISTRIBUTIONS)
def test_standard_designs_are_recovered(errors):
    tables = [
        (name, draw_table(name, 200, errors, seed))
        for name in ("A", "B", "awkward")
        for seed in range(4)
    ]
    is_correct = [
        rankgam.fit(table, "y").structure == DESIGNS[name].get_true_labels(table.columns[:-1])
        for name, table in tables
    ]
    assert sum(is_correct) >= 11


@pytest.mark.parametrize(
    ("errors", "expected_losses"),
    [
        ("normal", ("normal_scores", "wilcoxon")),
        ("cauchy", ("very_heavy_tailed",)),
        ("lognormal", ("strongly_right_skewed",)),
    ],
)
def test_selected_loss_matches_error_distribution(errors, expected_losses):
    assert rankgam.fit(draw_table("B", 3000, errors), "y").facts.loss in expected_losses


def test_discrete_and_zero_inflated_covariates_are_labelled_correctly(rng):
    n = 500
    table = pd.DataFrame({f"v{k}": rng.integers(0, k, n) for k in (2, 3, 5)})
    table["zeros"] = rng.exponential(size=n) * (rng.random(n) < 0.1)
    y = table.v2 + (table.v3 == 1) + 0.5 * table.v5 + 2 * table.zeros + 0.3 * rng.standard_normal(n)
    model = rankgam.fit(table.assign(y=y), "y")
    assert list(model.structure.values()) == ["linear", "nonlinear", "linear", "linear"]
    assert model.terms().edf["v3"] <= 2
    assert np.isnan(model.terms().p_nonlinear["v2"])


def test_redundant_columns_are_aliased_and_row_labels_ignored(table, truth):
    redundant_columns = {
        "constant": 7.0,
        "copy": 3 - 2 * table.line,
        "total": table.line + table.null,
        "duplicate": table.group.str.upper(),
    }
    model = rankgam.fit(
        table.assign(**redundant_columns, name=[f"car {i}" for i in table.index]), "y"
    )
    assert model.structure == truth | dict.fromkeys(redundant_columns, "aliased") | {
        "name": "ignored"
    }
    alias_sources = {
        effect.column.name: effect.repeats
        for effect in model.results.effects
        if effect.label == "aliased"
    }
    assert alias_sources == {
        "constant": (),
        "copy": ("line",),
        "total": ("line", "null"),
        "duplicate": ("group",),
    }
    np.testing.assert_allclose(model.predict(table), rankgam.fit(table, "y").predict(table))


def test_constant_covariate_gives_intercept_only_model(table):
    model = rankgam.fit(table[["y"]].assign(constant=1), "y")
    assert model.structure == {"constant": "aliased"}
    assert model.predict(table) == pytest.approx(table.y.median())


def test_factor_levels_are_matched_by_label_for_each_dtype(table):
    table["flag"], table["code"] = table.line > 0.5, table.index % 3
    table["group"] = pd.Categorical(table.group, ["unused", "c", "b", "a"])
    table["y"] += 2 * table.flag + 2 * (table.code == 1)
    model = rankgam.fit(table, "y", categorical=["code"])
    assert model.coefficients().index.tolist() == [
        "line",
        "group[b]",
        "group[a]",
        "flag[True]",
        "code[1]",
        "code[2]",
    ]
    retyped = table.astype({"group": str, "code": float})[table.columns[::-1]].drop(columns="null")
    np.testing.assert_array_equal(model.predict(retyped), model.predict(table))


def test_high_cardinality_factor_effects_are_recovered(rng):
    effects, codes = rng.standard_normal(300), rng.integers(0, 300, 4000)
    table = draw_uniform_table(rng, 4000).assign(
        shop=[f"s{code}" for code in codes], noise=(codes * 7 % 11).astype(str)
    )
    table["noise"] = "n" + rng.integers(0, 200, 4000).astype(str).astype(object)
    model = rankgam.fit(
        table.assign(y=table.a + effects[codes] + 0.5 * rng.standard_normal(4000)), "y"
    )
    assert list(model.structure.values()) == ["linear", "zero", "zero", "factor", "zero"]
    assert np.std(model.predict(table) - table.a - effects[codes]) < 0.17


def test_singleton_level_has_large_standard_error(table):
    table.loc[0, "group"] = "singleton"
    model = rankgam.fit(table, "y", force=["group"])
    assert model.coefficients().std_error["group[singleton]"] > 0.8 * model.facts.tau


def test_date_column_is_fitted_in_days(rng):
    table = pd.DataFrame({"day": pd.date_range("2020-01-01", periods=400)})
    model = rankgam.fit(table.assign(y=0.01 * np.arange(400) + 0.2 * rng.standard_normal(400)), "y")
    assert model.coefficients().estimate["day"] == pytest.approx(0.01, rel=0.05)
    assert model.effect("day").value.iloc[0] == pd.Timestamp("2020-01-01")
    assert model.contrast("day", "2020-01-01", "2020-04-10").estimate == pytest.approx(1, rel=0.05)


def test_missing_drop_removes_rows_but_keeps_missing_factor_level(table):
    table.loc[:9, "line"], table.loc[5:14, "y"], table.loc[20:60, "group"] = np.nan, np.nan, None
    model = rankgam.fit(table, "y", missing="drop")
    assert (model.facts.rows_used, dict(model.facts.missing)) == (285, {"line": 10, "y": 10})
    assert "group[(missing)]" in model.coefficients().index
    assert np.flatnonzero(np.isnan(model.predict(table))).tolist() == list(range(10))


@pytest.mark.parametrize("n", [400, 30_000])
def test_rounded_response_gives_unbiased_slope(rng, n):
    table = pd.DataFrame({"x": rng.integers(0, 2, n), "null": rng.random(n)})
    table["y"] = np.round(0.5 * table.x + 0.5 * rng.standard_normal(n))
    model, means = rankgam.fit(table, "y"), table.groupby("x").y.mean()
    slope = model.coefficients().loc["x"]
    assert model.structure == {"x": "linear", "null": "zero"}
    assert abs(slope.estimate - (means[1] - means[0])) < slope.std_error
    assert slope.std_error == pytest.approx(2 * 0.58 / n**0.5, rel=0.25)


@pytest.mark.parametrize("kind", ["zeros", "counts", "capped"])
def test_heavily_tied_response_gives_nondegenerate_fit(rng, kind):
    table, noise = draw_uniform_table(rng, 1500), rng.standard_normal(1500)
    y = {
        "zeros": np.maximum(2 * table.a + noise - 2, 0),
        "counts": rng.poisson(np.exp(2 * table.a - 1)),
        "capped": np.minimum(3 * table.a + noise, 2),
    }[kind]
    model = rankgam.fit(table.assign(y=y), "y")
    contrast = model.contrast("a", 0.1, 0.9)
    assert model.converged
    assert (model.structure["b"], model.structure["c"]) == ("zero", "zero")
    assert contrast.lower > 0.1
    assert contrast.std_error > 0.01


@pytest.mark.parametrize("n", [60, 1000, 30_000])
def test_noiseless_response_is_reproduced(rng, n):
    table = draw_uniform_table(rng, n)
    for y, expected_initials in [
        (2 * table.a, "lzz"),
        (table.a**2 - table.b, "nlz"),
        (np.sin(5 * table.a) + table.c, "nzl"),
    ]:
        model = rankgam.fit(table.assign(y=y), "y")
        assert "".join(label[0] for label in model.structure.values()) == expected_initials
        np.testing.assert_allclose(model.predict(table), y, atol=0.02)
        assert model.converged


def test_pure_noise_selects_no_terms():
    models = [
        rankgam.fit(draw_table("none", 200, errors, seed), "y")
        for errors in ERROR_DISTRIBUTIONS
        for seed in range(6)
    ]
    assert sum(set(model.structure.values()) == {"zero"} for model in models) >= 28


@pytest.mark.parametrize(
    ("column", "value"),
    [("line", 60), ("line", -15), ("line", 1e12), ("curve", 60), ("curve", 1e12)],
)
def test_covariate_outlier_is_excluded_and_reported(table, truth, column, value):
    table.index = [f"r{i}" for i in table.index]
    table.loc["r7", column] = value
    model = rankgam.fit(table, "y")
    assert model.structure == truth
    assert model.coefficients().estimate["line"] == pytest.approx(1, abs=0.1)
    assert model.diagnostics().query("set_aside").index.tolist() == ["r7"]
    assert "r7" in model.summary()


def test_good_leverage_point_is_kept_and_reduces_standard_error(table, truth):
    baseline = rankgam.fit(table, "y")
    table.loc[7, ["line", "y"]] += 40
    model = rankgam.fit(table, "y")
    assert model.structure == truth
    assert not model.facts.set_aside
    assert model.coefficients().std_error["line"] < 0.7 * baseline.coefficients().std_error["line"]


@pytest.mark.parametrize("n", [500, 5000, 60_000])
def test_scale_effect_with_skewed_errors_is_not_a_location_effect(rng, n):
    table = draw_uniform_table(rng, n)
    model = rankgam.fit(
        table.assign(y=3 * table.a + (1 + 2 * table.b) * np.expm1(rng.standard_normal(n))), "y"
    )
    assert model.structure == {"a": "linear", "b": "zero", "c": "zero"}
    assert "The error scale of y changes with b" in model.summary()


def test_smooth_terms_extrapolate_linearly_with_one_warning(table):
    model = rankgam.fit(table, "y")
    new_rows = table.iloc[[0] * 4].assign(curve=[0, 10, 20, 30])
    with pytest.warns(rankgam.ExtrapolationWarning, match="3 of 4 rows") as caught:
        increments = np.diff(model.predict(new_rows)[1:])
    assert len(caught) == 1
    assert increments[0] == pytest.approx(increments[1])
    assert abs(increments[0]) < 10 * 3  # the true derivative is at most 3 in absolute value


def test_strong_effect_is_selected_from_ten_rows(rng):
    table = draw_uniform_table(rng, 10, "abcdefghijkl")
    model = rankgam.fit(table.assign(y=20 * table.c + 0.1 * rng.standard_normal(10)), "y")
    assert [name for name, label in model.structure.items() if label != "zero"] == ["c"]


def test_selection_works_with_more_columns_than_rows(rng):
    table = pd.DataFrame(rng.standard_normal((100, 600))).add_prefix("g")
    y = 2 * table.g17 + 2 * table.g400**2 + 0.5 * rng.standard_t(3, 100)
    model = rankgam.fit(table.assign(duplicate=-table.g17, y=y), "y")
    selected = {name: label for name, label in model.structure.items() if label != "zero"}
    assert selected == {"g17": "linear", "g400": "nonlinear", "duplicate": "aliased"}
    assert 0.02 < (model.terms().query("label == 'zero'").p_effect < 0.05).mean() < 0.08


def test_high_frequency_function_gets_more_knots(rng):
    table = draw_uniform_table(rng, 3000)
    model = rankgam.fit(table.assign(y=np.sin(50 * table.a) + 0.3 * rng.standard_normal(3000)), "y")
    assert np.std(model.predict(table) - np.sin(50 * table.a)) < 0.06


def test_min_effect_drops_small_significant_components(rng):
    table = draw_uniform_table(rng, 15_000)
    table["y"] = (
        5 * table.a + 0.1 * np.sin(9 * table.a) + 0.2 * table.b + 0.3 * rng.standard_normal(15_000)
    )
    terms = rankgam.fit(table, "y").terms()
    assert terms.label.tolist() == ["nonlinear", "linear", "zero"]
    assert terms.effect_size["b"] == pytest.approx(0.2 / 12**0.5, rel=0.15)
    assert terms.curve_size["a"] == pytest.approx(0.07, rel=0.15)
    assert rankgam.fit(table, "y", min_effect=0.1).terms().label.tolist() == [
        "linear",
        "zero",
        "zero",
    ]


@pytest.mark.parametrize("method", ["auto", "scad"])
def test_options_and_formula_force_the_same_forms(table, method):
    by_options = rankgam.fit(
        table,
        "y",
        linear="curve",
        nonlinear=["line"],
        force=["null"],
        exclude=["group"],
        method=method,
    )
    by_formula = rankgam.fit(
        table, "y ~ . + lin(curve) + s(line) - group", force=["null"], method=method
    )
    assert by_options.structure == {"curve": "linear", "line": "nonlinear", "null": "linear"}
    np.testing.assert_array_equal(by_formula.predict(table), by_options.predict(table))


def test_transforms_are_applied_at_prediction(rng):
    table = pd.DataFrame({"x": rng.lognormal(size=200)})
    model = rankgam.fit(table.assign(y=table.x**2 * rng.lognormal(0, 0.1, 200)), "log(y) ~ log(x)")
    assert model.structure == {"log(x)": "linear"}
    assert model.predict({"x": [np.e]})[0] == pytest.approx(2, abs=0.05)


def test_rare_null_indicators_are_not_selected_in_weighted_fit():
    selected_count = 0
    for seed in range(20):
        rng = np.random.default_rng(seed)
        table = draw_uniform_table(rng, 400, "a").assign(
            **{name: rng.permutation(400) < 2 for name in "bcde"}
        )
        table["y"] = 3 * table.a + rng.standard_normal(400)
        model = rankgam.fit(table, "y", weights=rng.lognormal(0, 0.7, 400))
        selected_count += list(model.structure.values()).count("factor")
    assert selected_count <= 2


def test_large_frequency_weights_preserve_smooth_terms():
    model = rankgam.fit(
        draw_table("A", 300), "y", weights=np.full(300, 1000), weight_type="frequency"
    )
    assert model.structure["x1"] == model.structure["x2"] == "nonlinear"
