"""Identifiers, slopes and series that compete with the terms that they could replace."""

import numpy as np
import pandas as pd
import pytest
from dependence import draw_ar1
from hypothesis import given, settings
from hypothesis import strategies as st
from trials import Cell, draw_panel_table, draw_trial_table

import rankgam

ARMS = "arm", "control", "treated"


def list_effects(model):
    return [(row.grouping, row.effect) for row in model.groups().itertuples()][:-1]


def draw_unit_panel(rng, unit_count=40, year_count=8):
    """Draw units with text names, whose large effects drift as random walks."""
    unit, year = np.divmod(np.arange(unit_count * year_count), year_count)
    drift = rng.normal(0, 0.15, (unit_count, year_count)).cumsum(axis=1).ravel()
    names = np.array(["".join(rng.choice(list("abcdefgh"), 9)) for _ in range(unit_count)])
    y = 2 * rng.standard_normal(unit_count)[unit] + drift + rng.normal(0, 0.05, len(unit))
    return pd.DataFrame({"unit": names[unit], "year": 1990 + year, "y": y})


def test_forced_arm_interacts_unshrunk_with_the_variable_of_a_random_slope():
    errors = []
    for seed in range(12):
        table = draw_trial_table(np.random.default_rng(seed), Cell("trial", 60, ("slopes",)))
        model = rankgam.fit(table, "y", force=["arm"])
        assert list_effects(model)[:2] == [("id", "(intercept)"), ("id", "visit")]
        assert model.interactions().index.tolist() == ["arm:visit"]
        # The independent estimate: each subject's own line at the last visit.
        ends = table.groupby(["arm", "id"]).apply(
            lambda rows: np.polyval(np.polyfit(rows.visit, rows.y, 1), 5)
        )
        contrast = model.contrast(*ARMS, given={"visit": 5})
        expected_error = np.sqrt(ends.groupby("arm").var().sum() / 30)
        assert contrast.std_error == pytest.approx(expected_error, rel=0.2)
        errors.append(contrast.estimate - (ends["treated"].mean() - ends["control"].mean()))
    assert np.abs(errors).max() < 0.8


@settings(max_examples=8, deadline=None, derandomize=True)
@given(seed=st.integers(0, 999), subject_count=st.sampled_from([12, 16, 40]))
def test_renumbering_subjects_changes_nothing(seed, subject_count):
    rng = np.random.default_rng(seed)
    table = draw_trial_table(rng, Cell("trial", subject_count, ("slopes",)))
    renumbered = table.assign(id=7 * rng.permutation(subject_count)[table.id - 1] + 3)
    first, second = (rankgam.fit(each, "y", force=["arm"]) for each in (table, renumbered))
    assert first.structure == second.structure
    assert first.structure["id"] == "factor"
    contrasts = [model.contrast(*ARMS, given={"visit": 5}) for model in (first, second)]
    assert contrasts[0].estimate == pytest.approx(
        contrasts[1].estimate, abs=0.05 * contrasts[0].std_error
    )


def test_subjects_with_irregular_times_are_groups(rng):
    subject = np.repeat(np.arange(1, 15), 7)
    table = pd.DataFrame({"subject": subject, "arm": np.where(subject > 7, "treated", "control")})
    table["time"] = rng.uniform(0, 10, len(table))
    table["y"] = 20 * (subject > 7) + 3 * rng.standard_normal(15)[subject] + table.time
    model = rankgam.fit(table.assign(y=table.y + rng.standard_normal(len(table))), "y")
    assert model.structure == {"subject": "factor", "arm": "factor", "time": "linear"}
    assert model.contrast(*ARMS).estimate == pytest.approx(20, abs=4)


def test_unit_of_a_persistent_panel_is_a_random_effect_and_is_predicted(rng):
    table = draw_unit_panel(rng)
    training, last = table[table.year < 1997], table[table.year == 1997]
    model = rankgam.fit(training, "y")
    assert model.structure["unit"] == "factor"
    assert ("unit", "(intercept)") in list_effects(model)
    assert [series.within for series in model.facts.series] == ["unit"]
    error = np.abs(last.y - model.predict(last)).mean()
    unit_means = training.groupby("unit").y.mean()[last.unit].to_numpy()
    assert error < 0.8 * np.abs(last.y - unit_means).mean()


def test_slope_in_a_panel_is_taken_within_units():
    table = draw_panel_table(np.random.default_rng(0), Cell("panel", 200))
    within = table - table.groupby("id").transform("mean")
    expected = np.linalg.lstsq(within[["x", "year"]], within.y)[0][0]
    model = rankgam.fit(table, "y", loss="squared")
    assert model.coefficients().estimate["x"] == pytest.approx(expected, abs=0.005)


def test_dropout_that_depends_on_the_response_does_not_bias_the_trend():
    cell = Cell("trial", 600, ("slopes", "dropout"))
    model = rankgam.fit(draw_trial_table(np.random.default_rng(0), cell), "y", force=["arm"])
    contrast = model.contrast("visit", 0, 5, given={"arm": "control"})
    assert contrast.lower < 2.5 < contrast.upper


@pytest.mark.parametrize("noise", [0.1, 0.3])
def test_step_in_a_regular_covariate_is_nonlinear(noise):
    x = np.arange(100)
    for seed in range(8):
        y = 2 * (x > 50) + noise * np.random.default_rng(seed).standard_normal(100)
        model = rankgam.fit({"x": x, "y": y}, "y")
        assert model.structure == {"x": "nonlinear"}
        assert not model.facts.series


def test_range_of_a_random_walk_is_long_and_its_trend_is_rarely_selected():
    date = pd.date_range("2020-01-01", periods=300)
    walks = np.random.default_rng(0).standard_normal((10, 300)).cumsum(axis=1)
    models = [rankgam.fit({"date": date, "y": y}, "y") for y in walks]
    assert np.median([model.facts.series[0].memory for model in models]) > 30
    assert sum(model.structure["date"] != "zero" for model in models) <= 3


def test_irregular_integer_with_a_strong_rough_effect_is_a_number(rng):
    ages = np.array([1, 3, 7, 14, 28, 56, 90, 91, 100, 120, 180, 270, 360, 365])
    index = rng.integers(0, len(ages), 1000)
    y = 8 * np.log(ages[index]) + 2 * rng.standard_normal(len(ages))[index]
    model = rankgam.fit({"age": ages[index], "y": y + rng.normal(0, 4, 1000)}, "y")
    assert model.structure == {"age": "nonlinear"}
    assert model.groups().empty


def test_series_within_groups_brings_no_series_over_all_rows(rng):
    group, time = np.divmod(np.arange(4000), 40)
    noise = np.concatenate([draw_ar1(rng, 40, 0.7) for _ in range(100)])
    y = rng.standard_normal(100)[group] + noise
    model = rankgam.fit({"g": [f"s{k}" for k in group], "t": time, "y": y}, "y")
    assert [series.within for series in model.facts.series] == ["g"]
    assert model.facts.series[0].correlation == pytest.approx(0.7, abs=0.06)


def test_yearly_shocks_are_described_as_a_common_error(rng):
    year = rng.integers(2000, 2030, 1500)
    shocks = np.tile([1.0, -1.0], 15) * np.abs(rng.standard_normal(30))
    y = 0.3 * year + shocks[year - 2000] + rng.standard_normal(1500)
    model = rankgam.fit({"year": year, "y": y}, "y")
    assert model.structure == {"year": "linear"}
    assert "the same year have a common error" in " ".join(model.summary().split())


@pytest.mark.parametrize("seed", range(4))
def test_group_means_do_not_inflate_the_standard_error_of_a_seen_unit(seed):
    rng = np.random.default_rng(seed)
    unit, year = np.divmod(np.arange(8 * 12), 12)
    x = 2 * rng.standard_normal((8, 9))[unit] + rng.standard_normal((len(unit), 9))
    y = x[:, 0] + 3 * rng.standard_normal(8)[unit] + rng.standard_normal(len(unit))
    table = pd.DataFrame(x).add_prefix("x").assign(unit=unit + 1, year=2000 + year, y=y)
    model = rankgam.fit(table, "y")
    assert model.coefficients().estimate["x0"] == pytest.approx(1, abs=0.35)
    assert np.median(model.predict_se(table)) == pytest.approx((2 / 12) ** 0.5, abs=0.17)
    assert model.predict_se(table.assign(unit=99)).max() < 50
