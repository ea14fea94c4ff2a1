"""The text summary: term descriptions, notes and formatting."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import rankgam
from rankgam.presentation.descriptions import describe_smooth
from rankgam.presentation.formatting import (
    format_name,
    format_number,
    format_p_value,
    measure_display_width,
)
from rankgam.presentation.term_summaries import summarise_main_effects

ROW_COUNT = 300


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(1)
    frame = pd.DataFrame(rng.random((ROW_COUNT, 3)), columns=["line", "peak", "null"])
    frame["group"] = rng.choice(["low", "mid", "top"], ROW_COUNT)
    frame["y"] = (
        20
        + 3 * frame["line"]
        + 8 * np.sin(np.pi * frame["peak"])
        + frame["group"].map({"low": 0, "mid": 0.5, "top": 1})
        + 0.1 * rng.standard_normal(ROW_COUNT)
    )
    return frame


@pytest.fixture(scope="module")
def model(table):
    return rankgam.fit(table, "y")


def flatten_summary(model):
    """Return the summary of `model` with its whitespace collapsed to single spaces."""
    return " ".join(model.summary().split())


def replace_facts(model, **changes):
    """Return a copy of `model` whose `facts` have the field values in `changes`."""
    return rankgam.Model(replace(model.results, facts=replace(model.facts, **changes)))


def test_terms_are_sorted_by_effect_size_and_show_estimates(model):
    lines = model.summary().splitlines()
    assert lines[0] == (
        "Model of y. 300 rows, 4 columns: 1 nonlinear, 1 linear, 1 factor, 1 with no effect found."
    )
    assert [line.split()[0] for line in lines[3:6]] == ["peak", "line", "group"]
    slope = model.coefficients().loc["line"]
    assert f"+{slope.estimate:.3g} per unit ({slope.lower:.3g} to {slope.upper:.3g})" in lines[4]
    assert "until about 0.5" in lines[3]
    contrast = model.contrast("group", "low", "top")
    assert f"top is {contrast.estimate:.3g} above low ({contrast.lower:.3g} to" in lines[5]
    assert "No effect found null. This is not proof of no effect." in flatten_summary(model)
    assert f"Robust R-squared {model.facts.r_squared:.2f}" in flatten_summary(model)


def test_inapplicable_notes_are_omitted(model):
    for heading in ["identifiable", "Ignored", "Rows", "Clusters", "converged", "Ties", "Method"]:
        assert heading not in model.summary()


def test_excluded_columns_and_rows_are_listed_with_reasons(table, tmp_path):
    irregular_table = table.assign(
        one=1.0, copy=table["line"], id=[f"u{row}" for row in range(ROW_COUNT)]
    )
    irregular_table.index = [f"case{row}" for row in range(ROW_COUNT)]
    irregular_table.loc[["case0", "case1"], "null"] = np.nan
    irregular_table.loc["case9", "peak"] = 500
    model = rankgam.fit(irregular_table, "y")
    assert "Not identifiable one (constant), copy (determined by line)." in flatten_summary(model)
    assert "Ignored id:" in flatten_summary(model)
    assert "Missing values null (2). Those rows are kept" in flatten_summary(model)
    assert "2 of 300, for missing values in null (2)." in flatten_summary(
        rankgam.fit(irregular_table, "y", missing="drop")
    )
    assert "row case9 (peak): outlying" in flatten_summary(model)
    model.save(tmp_path / "model.json")
    assert "row 9 (peak), counting from 0" in flatten_summary(rankgam.load(tmp_path / "model.json"))


def test_scad_settings_and_response_transform_are_reported(table):
    text = flatten_summary(
        rankgam.fit(table, "log(y) ~ .", method="scad", lambdas=(0.1, 0.02), n_knots=2)
    )
    assert "lambdas 0.1 and 0.02, 2 interior knots." in text
    assert "Loss Wilcoxon ranks. " in text
    assert "Medians of log(y), on that scale and not in units of y." in text


def test_heteroscedasticity_and_clusters_are_reported(table):
    noise = np.random.default_rng(2).standard_normal(ROW_COUNT) * np.exp(3 * table["null"]) / 5
    heteroscedastic_table = table.assign(y=table["y"] + noise, site=np.arange(ROW_COUNT) // 5)
    text = flatten_summary(rankgam.fit(heteroscedastic_table, "y", cluster="site"))
    assert "The error scale of y changes with null" in text
    assert "allow for 60 clusters" in text


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"converged": False}, "Not converged"),
        ({"tie_width": 0.5}, "smoothed over 0.5."),
        ({"efficiency": 1e21}, "over 100 times"),
        ({"loss": "median"}, "chosen because the errors may be heteroscedastic"),
        ({"loss": "mildly_right_skewed"}, "because the errors are mildly right skewed"),
    ],
)
def test_fit_facts_are_reported(model, changes, expected):
    assert expected in flatten_summary(replace_facts(model, **changes))


def test_borderline_and_concurvity_are_explained(model):
    first_effect, *other_effects = model.results.effects
    effects = (replace(first_effect, borderline_effect=True, concurvity=0.93), *other_effects)
    text = flatten_summary(rankgam.Model(replace(model.results, effects=effects)))
    assert "line linear*" in text
    assert "interval is too narrow" in text
    assert "mimic most of the effect of line (93%)" in text


def test_summary_of_3000_null_columns_is_under_25_lines(model):
    null_effect = model.results.effects[2]
    variables = [replace(null_effect.column.variable, name=f"gene{index}") for index in range(3000)]
    null_effects = [
        replace(null_effect, column=replace(null_effect.column, variable=variable))
        for variable in variables
    ]
    wide_model = rankgam.Model(
        replace(model.results, effects=(*model.results.effects, *null_effects))
    )
    assert "and 2,989 more" in flatten_summary(wide_model)
    assert len(wide_model.summary().splitlines()) < 25


def test_control_characters_are_escaped_and_line_width_is_limited(table):
    renamed = table.rename(
        columns={"line": "\x1b[31m[red]\n", "peak": "長" * 90, "y": "y\u202e" * 40}
    )
    renamed["group"] = renamed["group"] + "\x07" + "w" * 200
    lines = rankgam.fit(renamed, renamed.columns[-1]).summary().split("\n")
    assert all(line.isprintable() and measure_display_width(line) <= 100 for line in lines)
    assert any(line.startswith(r"\x1b[31m[red]\n") for line in lines)


def test_date_slope_is_reported_per_year():
    days = np.arange(0, 2000, 10)
    y = 2 * days / 365.25 + 1e-3 * np.random.default_rng(0).standard_normal(len(days))
    frame = {"day": pd.Timestamp("2020-01-01") + pd.to_timedelta(days, "D"), "y": y}
    slope = (
        flatten_summary(rankgam.fit(frame, "y", linear=["day"])).split(" per year")[0].split()[-1]
    )
    assert float(slope) == pytest.approx(2, abs=1e-3)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: np.exp(-8 * x), "falls by 1 from 0 to 1, and levels off"),
        (lambda x: x**4, "rises by 1 from 0 to 1, after a flat start"),
        (lambda x: x + 0.05 * x**2, "rises by 1.05 from 0 to 1, at a nearly even pace"),
        (lambda x: x + x**2, "rises by 2 from 0 to 1, fastest at high values"),
        (lambda x: (x - 0.3) ** 2, "falls by 0.09 until about 0.3, then rises by 0.49"),
        (lambda x: np.sin(2 * np.pi * x), "up and down; highest near 0.25, and 2 lower near 0.75"),
        (
            lambda x: x + 0.02 * np.sin(20 * np.pi * x),
            "rises by 1 from 0 to 1, at a nearly even pace",
        ),
    ],
)
def test_smooth_description_matches_shape(function, expected):
    x = np.linspace(0, 1, 101)
    table = pd.DataFrame({"value": x, "effect": function(x), "std_error": 1e-3, "rows": 50})
    assert describe_smooth(table, False) == expected


def describe_fitted_term(x, signal, noise_scale=0.05):
    """Fit `signal` plus normal noise on `x`, and return the description of the term."""
    y = signal + noise_scale * np.random.default_rng(0).standard_normal(len(signal))
    return summarise_main_effects(rankgam.fit({"x": x, "y": y}, "y"))[0].description


def test_smooth_description_uses_observed_covariate_values(rng):
    x = rng.lognormal(0, 0.7, 2000)  # most values lie below the minimum at x = 1.1
    assert describe_fitted_term(x, (x - 1.1) ** 2).startswith("falls by")
    x = np.append(rng.uniform(0, 1, 300), rng.uniform(3, 4, 300))
    turning_point = float(describe_fitted_term(x, (x - 1.9) ** 2).split("about ")[1].split(",")[0])
    assert not 1 < turning_point < 3
    hours = rng.integers(0, 24, 600)
    assert "until about 17," in describe_fitted_term(hours, -((hours - 17.2) ** 2) / 20)


def test_factors_and_binary_columns_are_described_as_contrasts(rng):
    g = np.array(["rare"] * 3 + ["a", "b"] * 150)
    assert describe_fitted_term(g, 9 * (g == "rare") + (g == "b")).split()[4] == "a"
    flag = rng.integers(0, 2, 300)
    assert " above 0 (1.9" in describe_fitted_term(flag, 2.0 * flag)
    assert describe_fitted_term(flag, -2.0 * flag).startswith("1 is 2.01 below 0 (2 to")


def test_weekday_levels_are_in_calendar_order(rng):
    days = np.array(["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"])
    codes = rng.integers(0, 7, 200)
    model = rankgam.fit({"day": days[codes], "y": codes + rng.random(200)}, "y")
    assert model.effect("day")["value"].tolist() == days.tolist()


def test_correlated_main_effects_refer_to_their_interaction(rng):
    east = rng.standard_normal(3000)
    north = east + 0.15 * rng.standard_normal(3000)
    y = np.sin(2 * east) * np.cos(8 * (north - east)) + 0.1 * rng.standard_normal(3000)
    model = rankgam.fit({"east": east, "north": north, "y": y}, "y ~ east:north")
    assert {term.description for term in summarise_main_effects(model)} == {
        "cannot be read alone: see east:north"
    }


def test_numbers_p_values_and_names_are_formatted():
    assert [format_number(x) for x in (0, -0.012345, 12345.6, 1e12, 2.5e-9, 100)] == [
        *("0", "-0.0123", "12,346", "1e+12", "2.5e-09", "100")
    ]
    assert [format_p_value(p) for p in (0.0, 0.00042, 0.0456, np.nan)] == [
        "<0.0001",
        "0.0004",
        "0.046",
        "",
    ]
    assert format_name("abcdefghijklmnopqrstuvwxyz", 12) == "abcdef...xyz"


def test_summary_does_not_import_compiler_or_rendering_libraries(model, tmp_path):
    model.save(tmp_path / "model.json")
    script = (
        "import sys, rankgam; rankgam.load(sys.argv[1]).summary();"
        "print(*{'numba', 'matplotlib', 'rich', 'jinja2'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, tmp_path / "model.json"]
    assert subprocess.run(command, capture_output=True, check=True).stdout.strip() == b""
