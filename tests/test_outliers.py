"""High-leverage rows and leverage clusters, both contaminated and valid."""

import warnings

import dask.dataframe as dd
import numpy as np
import outliers
import pandas as pd
import pytest

import rankgam
from rankgam.design.rows import sampling
from rankgam.design.terms.basis import concatenate_bases
from rankgam.design.terms.knots import build_uniform_quantiles
from rankgam.design.terms.shift import build_shift_terms
from rankgam.design.terms.spline import build_adaptive_terms

pytestmark = pytest.mark.filterwarnings("ignore::rankgam.ExtrapolationWarning")

EXPECTED_METRICS = {
    outliers.run_confounder_trial: {"correct", "covered"},
    outliers.run_weak_term_trial: {"correct", "covered"},
    outliers.run_proxy_trial: {"correct"},
    outliers.run_dummies_trial: {"correct"},
    outliers.run_skewed_trial: {"correct", "covered", "wrongly_excluded"},
    outliers.run_endpoint_outlier_trial: {"correct", "covered"},
    outliers.run_leverage_cluster_trial: {"correct", "covered", "wrongly_excluded"},
    outliers.run_subpopulation_trial: {"correct", "wrongly_excluded"},
    outliers.run_leverage_point_trial: {"correct"},
    outliers.run_extrapolation_trial: {"prediction_coverage"},
    outliers.run_interpolation_trial: {"prediction_coverage"},
    outliers.run_precision_weights_trial: {"correct", "covered", "prediction_coverage"},
}


@pytest.mark.parametrize("title", outliers.CASES)
def test_outlier_study_metrics_are_in_range(title):
    trial, n, *arguments = outliers.CASES[title]
    means = pd.DataFrame(trial(min(n, 1000), *arguments, seed) for seed in range(3000, 3020)).mean()
    is_nonlinear_endpoint = trial is outliers.run_endpoint_outlier_trial and arguments[0]
    assert set(means.index) == ({"correct"} if is_nonlinear_endpoint else EXPECTED_METRICS[trial])
    ranges = {
        "correct": (0.85, 1),
        "covered": (0.8, 1),
        "prediction_coverage": (0.8, 0.97),
        "wrongly_excluded": (0, 0.99),
    }
    for metric, value in means.items():
        assert ranges[metric][0] <= value <= ranges[metric][1], metric


def draw_sentinel_table(rng, n):
    """Return `n` rows in which every seventh x is replaced by the sentinel value 999."""
    x, z, noise = rng.standard_normal((3, n))
    return pd.DataFrame(
        {"x": np.where(np.arange(n) % 7 == 0, 999, x), "z": z, "y": 2 * x + z + noise}
    )


def test_sentinel_cluster_is_predicted_where_it_lies(rng, tmp_path):
    table = draw_sentinel_table(rng, 1400)
    rankgam.fit(table, "y").save(tmp_path / "m.json")
    model = rankgam.load(tmp_path / "m.json")
    assert model.structure == {"x": "linear", "z": "linear"}
    assert model.facts.groups_apart == (("x", 999, 999, pytest.approx(1 / 7)),)
    assert model.diagnostics(table).high_leverage[table.x == 999].all()
    assert not model.facts.rows_set_aside
    assert "have a shift of their own" in " ".join(model.summary().split())
    assert model.effect("x").value.max() < 5
    assert model.concurvity().max() < 0.1
    assert model.terms().effect_size["x"] == pytest.approx(2 * (6 / 7) ** 0.5, rel=0.1)
    predictions = model.predict({"x": [-20, 10, 999], "z": [0, 0, 0]})
    np.testing.assert_allclose(predictions, [-40, 20, 0], rtol=0.05, atol=0.5)


@pytest.mark.parametrize("sign", [-1, 1])
@pytest.mark.parametrize("options", [{}, {"linear": ["x"]}, {"quantile": 0.8}])
def test_reversed_top_dose_has_a_shift(rng, sign, options):
    x = np.repeat([*range(11), 50.0], 20)
    y = np.where(x == 50, -3, 0.2 * x) + 0.5 * rng.standard_normal(len(x))
    model = rankgam.fit({"x": sign * x, "y": y}, "y", **options)
    assert model.structure == {"x": "linear"}
    assert model.coefficients().estimate["x"] == pytest.approx(0.2 * sign, abs=0.04)
    with warnings.catch_warnings(action="error"):
        _, lower, upper = model.predict_interval({"x": [sign * 50]}).iloc[0]
        contrast = model.contrast("x", 0, sign * 50)
    assert -4.5 < lower < -3 < upper < -1.5
    assert contrast.estimate == pytest.approx(-3, abs=3 * contrast.std_error)
    assert contrast.std_error < 0.25
    with pytest.warns(rankgam.ExtrapolationWarning):
        model.predict({"x": [sign * 30]})


def test_cluster_on_the_line_has_no_shift(rng):
    x = np.repeat([*range(11), 50.0], 20)
    model = rankgam.fit({"x": x, "y": 0.2 * x + 0.5 * rng.standard_normal(len(x))}, "y")
    assert not model.facts.groups_apart
    assert model.coefficients().std_error["x"] < 0.004


def test_dispersed_cluster_has_its_own_slope(rng):
    x, noise = rng.standard_normal((2, 400))
    recorded = np.where(np.arange(400) < 60, 3 * x - 60, x)
    model = rankgam.fit({"x": recorded, "y": 2 * x + noise}, "y")
    assert model.coefficients().estimate["x"] == pytest.approx(2, abs=0.15)
    assert model.contrast("x", -63, -60).estimate == pytest.approx(2, abs=0.4)


@pytest.mark.parametrize(
    "options",
    [
        {"interactions": [("x", "z")]},
        {"weights": "w"},
        {"cluster": "g"},
        {"random_effects": ["g"]},
        {"missing": "keep"},
    ],
)
def test_cluster_shift_combines_with_other_options(rng, tmp_path, options):
    x, z = np.tile([*range(11), 50.0], 30), rng.standard_normal(360)
    signal = np.where(x == 50, -3, 0.2 * x) + z
    extra = {"w": rng.uniform(1, 2, 360), "g": np.arange(360) // 12}
    table = pd.DataFrame({"x": x, "z": z, "y": signal + 0.3 * rng.standard_normal(360)} | extra)
    rankgam.fit(table, "y ~ x + z", **options).save(tmp_path / "m.json")
    model = rankgam.load(tmp_path / "m.json")
    assert [name for name, *_ in model.facts.groups_apart] == ["x"]
    assert np.abs(model.predict(table) - signal).max() < 0.5


def test_mistyped_value_is_told_from_a_cluster_in_the_same_column(rng):
    x = np.tile([*range(11), 50.0], 20)
    table = pd.DataFrame({"x": x, "y": np.where(x == 50, -3, x) + 0.5 * rng.standard_normal(240)})
    table.loc[7, "x"] = -700
    model = rankgam.fit(table, "y")
    assert model.structure == {"x": "linear"}
    for rows in table, table[::-1]:
        assert model.diagnostics(rows).query("set_aside").index.tolist() == [7]


@pytest.mark.parametrize("columns", [["x", "w"], ["w", "x"]])
def test_shared_sentinel_keeps_no_null_column(rng, columns):
    table = draw_sentinel_table(rng, 350)
    table["w"] = np.where(table.x == 999, 999, rng.standard_normal(350))
    model = rankgam.fit(table[[*columns, "z", "y"]], "y")
    assert model.structure == {"x": "linear", "z": "linear", "w": "zero"}


def test_sentinels_at_both_ends_have_shifts(rng):
    table = draw_sentinel_table(rng, 700)
    table.loc[1::7, "x"] = -99
    model = rankgam.fit(table, "y")
    assert [low for _, low, *_ in model.facts.groups_apart] == [-99, 999]
    assert model.coefficients().estimate["x"] == pytest.approx(2, abs=0.15)


def test_leverage_cluster_has_a_shift_on_dask(rng, monkeypatch):
    monkeypatch.setattr(sampling, "MAX_EXACT_ROWS", 4000)
    model = rankgam.fit(dd.from_pandas(draw_sentinel_table(rng, 14_000), npartitions=4), "y")
    assert model.facts.groups_apart == (("x", 999, 999, pytest.approx(1 / 7)),)
    assert model.coefficients().estimate["x"] == pytest.approx(2, abs=0.04)
    assert model.predict({"x": [999], "z": [0]})[0] == pytest.approx(0, abs=0.2)


def test_run_at_the_end_of_a_small_table_does_not_bend_the_line(rng):
    x = np.linspace(-4, 10, 28)
    y = 0.75 * x + 0.5 * rng.standard_normal(28) - 5 * (np.arange(28) >= 25)
    model = rankgam.fit({"x": x, "y": y}, "y")
    assert model.structure == {"x": "linear"}
    assert [row for row, _ in model.facts.set_aside] == [25, 26, 27]


@pytest.mark.parametrize("function", [lambda x: 10 * np.log(x), lambda x: np.exp(25 * x - 21)])
def test_steep_end_of_a_smooth_loses_no_rows(rng, function):
    x = rng.random(200)
    model = rankgam.fit({"x": x, "y": function(x) + rng.standard_normal(200)}, "y")
    assert not model.facts.rows_set_aside


def test_subpopulation_is_reported_and_not_excluded(rng):
    x = rng.random(300) + 3 * (np.arange(300) < 45)
    model = rankgam.fit({"x": x, "y": 4 * np.tanh(x) + 0.3 * rng.standard_normal(300)}, "y")
    assert "Leverage cluster 15% of the rows, with x from 3" in " ".join(model.summary().split())
    assert model.diagnostics().high_leverage[:45].all()
    assert not model.facts.rows_set_aside


@pytest.mark.parametrize("linear", [[], ["x"]])
def test_consecutive_rows_with_wrong_unit_are_excluded(rng, linear):
    x = np.arange(30.0)
    y = (5 + 0.5 * x + 0.2 * rng.standard_normal(30)) * np.where((x > 20) & (x < 27), 10, 1)
    model = rankgam.fit({"x": x, "y": y}, "y", linear=linear)
    assert [row for row, _ in model.facts.set_aside] == list(range(21, 27))
    assert model.contrast("x", 0, 20).estimate == pytest.approx(10, abs=0.4)


def test_misspecified_linear_term_excludes_few_rows(rng):
    for x in (rng.random(400), rng.lognormal(size=400)):
        for y in (5 * np.log(x), 5 * np.sin(6 * x / x.max())):
            model = rankgam.fit({"x": x, "y": y + 0.3 * rng.standard_normal(400)}, "y ~ lin(x)")
            assert model.facts.rows_set_aside <= 8


def test_concatenated_bases_keep_their_functions():
    values = np.append(np.linspace(-1, 1, 40), np.linspace(8, 9, 10))
    (term,) = build_adaptive_terms([(0, values, np.ones(50), build_uniform_quantiles(5))])
    bases = [term.basis, *(shift.basis for shift in build_shift_terms(term, 0))]
    combined, x = concatenate_bases(bases), np.linspace(-30, 30, 300)
    assert combined.size == term.basis.size + 2
    expected = np.hstack([basis.evaluate(basis.to_positions(x)) for basis in bases])
    np.testing.assert_allclose(combined.evaluate(combined.to_positions(x)), expected, atol=1e-7)


def test_intermediate_outliers_do_not_mask_leverage_cluster(rng):
    x = np.append(rng.uniform(0, 1, 44), [-0.5, -0.9, -1.9, -1.9, -1.91, -1.9])
    y = np.append(2 * x[:44], [0, 1, 3, 3.2, 3.1, 3.4]) + 0.3 * rng.standard_normal(50)
    table = pd.DataFrame({"x": x, "y": y})
    model = rankgam.fit(table, "y", linear=["x"])
    assert outliers.mark_flagged_rows(model, table)[-4:].all()
    assert model.coefficients().estimate["x"] == pytest.approx(2, abs=0.6)


def test_diagnostics_flag_excluded_rows_of_the_given_table(rng):
    x, noise = rng.standard_normal((2, 200))
    clean = pd.DataFrame({"x": x, "y": 2 * x + noise})
    contaminated = clean.assign(x=clean.x.mask(clean.index == 7, 60))
    model = rankgam.fit(contaminated, "y")
    assert not model.diagnostics(clean).set_aside.any()
    for table in contaminated, contaminated[::-1], contaminated[5:50]:
        assert model.diagnostics(table).query("set_aside").index.tolist() == [7]


def test_noisy_tail_of_skewed_covariate_is_not_excluded(rng):
    excluded_counts = []
    for x in rng.lognormal(size=(30, 300)):
        y = 2 * x + 0.5 * x * rng.normal(size=300)
        excluded_counts.append(rankgam.fit({"x": x, "y": y}, "y").facts.rows_set_aside)
    assert np.mean(excluded_counts) < 0.25
