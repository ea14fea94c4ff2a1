"""Forced terms and the terms of a requested interaction are not shrunk, dropped or absorbed."""

from typing import Any

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import rankgam
from rankgam.data.schema import infer_schema
from rankgam.options import Options

LEAST_SQUARES = {"loss": "squared", "covariance": "iid", "time": False}


def simulate_growth(seed: int) -> pd.DataFrame:
    """Return 8 visits of 40 subjects on 4 diets. All start alike, and their slopes vary widely."""
    rng = np.random.default_rng(seed)
    subject, visit = np.divmod(np.arange(320), 8)
    slopes = 5 + 1.5 * (np.arange(40) % 4) + 3 * rng.normal(size=40)
    return pd.DataFrame(
        {
            "subject": [f"s{index:02}" for index in subject],
            "diet": np.array(list("abcd"))[subject % 4],
            "visit": visit,
            "y": rng.normal(size=40)[subject] + slopes[subject] * visit + rng.normal(size=320),
        }
    )


def simulate_cells(seed: int) -> pd.DataFrame:
    """Return 5 rows of pure noise in each cell of a 3 by 4 design."""
    cells = np.arange(60) % 12
    return pd.DataFrame(
        {
            "f": np.array(list("abc"))[cells % 3],
            "g": np.array(list("pqrs"))[cells // 3],
            "y": np.random.default_rng(seed).normal(size=60),
        }
    )


@pytest.mark.parametrize("cluster", [None, "subject"])
def test_requested_interaction_under_random_slopes_matches_subject_lines(cluster: Any) -> None:
    table = simulate_growth(0)
    model = rankgam.fit(table, "y ~ lin(visit) * diet + re(subject):visit", cluster=cluster)
    contrast = model.contrast("diet", "a", "d", given={"visit": 7})

    # In a balanced design, generalised least squares averages each subject's own line.
    lines = np.polyfit(np.arange(8), table.y.to_numpy().reshape(40, 8).T, 1)
    endpoints = np.polyval(lines, 7).reshape(10, 4)
    expected = endpoints[:, 3].mean() - endpoints[:, 0].mean()
    assert contrast.estimate == pytest.approx(expected, rel=0.01)
    std_error = np.sqrt(2 * endpoints.var(axis=0, ddof=1).mean() / 10)
    assert contrast.std_error == pytest.approx(std_error, rel=0.05)


def test_requested_interaction_of_null_factors_reproduces_cell_means() -> None:
    table = simulate_cells(1)
    model = rankgam.fit(table, "y ~ f * g", **LEAST_SQUARES)
    expected = table.groupby(["f", "g"]).y.transform("mean")
    assert np.ptp(model.predict(table) - expected) < 1e-3  # the intercept is a median


def test_forced_factor_is_not_shrunk_on_the_selection_path() -> None:
    table = simulate_cells(2)
    model = rankgam.fit(table, "y", force=["g"], interactions=False, **LEAST_SQUARES)
    expected = table.groupby("g").y.mean().std(ddof=0)
    sizes = model.path().query("covariate == 'g'").effect_size
    np.testing.assert_allclose(sizes, expected, rtol=1e-3)


def test_column_of_requested_interaction_outranks_its_copy() -> None:
    table = simulate_cells(3)
    table.insert(0, "copy", table.f.str.upper())
    labels = rankgam.fit(table, "y ~ . + f:g").terms().label
    assert labels.to_dict() == {"copy": "aliased", "f": "factor", "g": "factor"}


def test_requested_interaction_keeps_no_confounders() -> None:
    rng = np.random.default_rng(4)
    table = pd.DataFrame(rng.normal(size=(200, 4)), columns=["a", "b", "proxy", "y"])
    table["proxy"] += table.a
    assert rankgam.fit(table, "y ~ . + a:b").terms().label["proxy"] == "zero"
    assert rankgam.fit(table, "y ~ . + a:b", force=["a"]).terms().label["proxy"] == "linear"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (Options("y ~ g + re(f/g)"), {1}),
        (Options("y ~ C(g) + re(f/g)"), {1}),
        (Options("y", random_effects=("f/g",), force=("g",)), {1}),
        (Options("y ~ . + re(f/g)"), set()),
        (Options("y ~ f + re(f/g)"), set()),
        (Options("y ~ g + re(g) + re(f/g)"), set()),
    ],
)
def test_fixed_columns_are_named_inner_columns(options: Options, expected: set[int]) -> None:
    assert infer_schema(simulate_cells(0), options).fixed_columns == expected


@pytest.mark.parametrize(
    "options",
    [
        {"response": "y ~ variety + re(block/variety)"},
        {"response": "y", "random_effects": ["block/variety"], "force": ["variety"]},
    ],
)
def test_fixed_factor_of_split_plot_is_tested_against_plots(options: dict[str, Any]) -> None:
    rng = np.random.default_rng(5)
    plot = np.arange(96) // 4
    block, variety = np.divmod(plot, 3)
    y = 3 * rng.normal(size=8)[block] + 2 * rng.normal(size=24)[plot] + rng.normal(size=96)
    table = pd.DataFrame({"block": block, "variety": variety, "y": y + variety})
    model = rankgam.fit(table, **options, **LEAST_SQUARES)
    assert model.groups().grouping.tolist() == ["block", "block/variety", "(residual)"]

    means = table.y.to_numpy().reshape(8, 3, 4).mean(axis=2)
    means -= means.mean(axis=1, keepdims=True)
    effects = means.mean(axis=0)
    f_statistic = 8 * effects.var(ddof=1) / (((means - effects) ** 2).sum() / 14)
    row = model.terms().loc["variety"]
    assert (row.label, row.edf) == ("factor", 2)
    assert row.p_effect == pytest.approx(stats.f.sf(f_statistic, 2, 14), rel=0.1)
    assert model.contrast("variety", 0, 2).estimate == pytest.approx(effects[2] - effects[0], 1e-3)


@pytest.mark.parametrize("missing_count", [0, 12])
def test_inner_column_with_unique_labels_is_only_a_grouping(missing_count: int) -> None:
    rng = np.random.default_rng(6)
    classroom = np.arange(240) // 5
    school = classroom // 4
    y = 3 * rng.normal(size=12)[school] + 2 * rng.normal(size=48)[classroom] + rng.normal(size=240)
    table = pd.DataFrame({"school": school, "cls": [f"c{k}" for k in classroom], "y": y})
    table.loc[20 * np.arange(missing_count), "cls"] = None
    groups = rankgam.fit(table, "y ~ cls + re(school/cls)").groups()
    pd.testing.assert_frame_equal(groups, rankgam.fit(table, "y ~ re(school/cls)").groups())
    assert groups.spread.tolist()[1:] == pytest.approx([2, 1], rel=0.3)


@pytest.mark.parametrize("level_count", [80, 40, 20])
def test_small_levels_of_forced_factor_have_no_chance_confounders(level_count: int) -> None:
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(160, 10))).add_prefix("x")
    table["f"], table["y"] = np.arange(160) % level_count, table.x0 + rng.normal(size=160)
    model = rankgam.fit(table, "y", force=["f"], categorical=["f"], interactions=False, time=False)
    assert not any(effect.confounds for effect in model.results.effects)


def test_column_that_marks_one_level_of_forced_factor_is_a_confounder() -> None:
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(160, 2)), columns=["marker", "y"])
    table["f"] = np.arange(160) % 20
    table["marker"] += 3 * (table.f == 0)
    model = rankgam.fit(table, "y", force=["f"], categorical=["f"], time=False)
    assert model.results.effects[0].confounds == ("f",)


@pytest.mark.parametrize("seed", range(3))
def test_levels_of_two_rows_do_not_pass_for_heteroscedasticity(seed: int) -> None:
    rng = np.random.default_rng(seed)
    x, noise = rng.normal(size=(2, 80, 2))
    table = pd.DataFrame({"f": np.arange(160) // 2, "x": x.ravel(), "y": (x + noise).ravel()})
    model = rankgam.fit(table, "y", force=["f"], categorical=["f"], time=False)
    assert model.facts.loss != "median"
    expected = stats.linregress(np.diff(x).ravel(), np.diff(x + noise).ravel())
    contrast = model.contrast("x", 0, 1)
    assert contrast.estimate == pytest.approx(expected.slope, abs=expected.stderr)
    assert contrast.std_error == pytest.approx(expected.stderr, rel=0.5)
