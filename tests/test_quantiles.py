"""Quantile regression, and predicted quantiles of a location-scale fit."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from dependence import draw_grouped_table
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure
from responses import TRUE_LABELS, draw_heteroscedastic_table, run_quantile_trial
from scipy.optimize import linprog
from scipy.special import ndtri

import rankgam
from rankgam.cli import main

pytestmark = pytest.mark.filterwarnings("ignore::rankgam.ExtrapolationWarning")


@pytest.fixture(scope="module")
def training_table():
    return draw_heteroscedastic_table(2000, 0)


@pytest.fixture(scope="module")
def median_model(training_table):
    return rankgam.fit(training_table, "y")


def test_column_can_affect_quantile_but_not_median(training_table, median_model):
    model = rankgam.fit(training_table, "y", quantile=0.9)
    assert (median_model.structure["x"], model.structure) == ("zero", TRUE_LABELS)
    assert "0.9 quantiles of y" in model.summary()
    assert model.predict_quantiles(training_table, 0.9)[0.9].to_numpy() == pytest.approx(
        model.predict(training_table)
    )
    interval = model.predict_interval(training_table)
    assert training_table.y.between(interval.lower, interval.upper).mean() == pytest.approx(
        0.9, abs=0.02
    )


def test_column_can_affect_median_but_not_quantile(training_table):
    table = training_table.assign(y=training_table.y - 2 * ndtri(0.8) * training_table.x)
    assert rankgam.fit(table, "y", quantile=0.8).structure["x"] == "zero"


@pytest.mark.parametrize("seed", range(3))
def test_column_that_stretches_upper_tail_is_zero_at_lower_quantile(seed):
    rng = np.random.default_rng(seed)
    b, errors = rng.random(3000), rng.normal(size=3000)
    table = {"b": b, "y": errors + 2 * b * np.maximum(errors - 0.3, 0)}
    lower, upper = (rankgam.fit(table, "y", quantile=q).terms().loc["b"] for q in (0.1, 0.9))
    assert (lower.label, upper.label) == ("zero", "linear")
    assert min(lower.probability, upper.probability) > 0.5


def test_weak_location_effect_is_kept_at_extreme_quantile(rng):
    x = rng.normal(size=300)
    model = rankgam.fit({"x": x, "y": 0.3 * x + rng.normal(size=300)}, "y", quantile=0.02)
    assert model.structure == {"x": "linear"}
    assert model.terms().probability["x"] > 0.5


@pytest.mark.parametrize("level", [0.05, 0.75])
def test_quantile_level_and_coverage_are_nominal(level):
    trials = pd.DataFrame(run_quantile_trial(1500, level, seed) for seed in range(15)).mean()
    assert trials.fraction_below == pytest.approx(level, abs=0.01)
    assert trials.covered > 0.88


def test_forced_slope_matches_linear_programme_without_location_scale_errors(rng):
    x, errors = rng.random(1500), rng.normal(size=1500)
    y, design = errors * (1 + 3 * x * (errors > 0.5)), np.vstack([np.ones(1500), x])
    dual = linprog(-y, A_eq=design, b_eq=0.1 * design.sum(axis=1), bounds=(0, 1))
    slope = rankgam.fit({"x": x, "y": y}, "y", quantile=0.9, linear="x").coefficients().loc["x"]
    assert abs(slope.estimate + dual.eqlin.marginals[1]) < slope.std_error


def test_quantile_of_unseen_group_includes_random_effect_variance():
    table, unseen = (draw_grouped_table(200, 5, seed, "normal", "normal") for seed in (0, 1))
    model = rankgam.fit(table, "y ~ x + w + re(g)", quantile=0.9)
    unseen["g"] += 1000
    assert (unseen.y < model.predict(unseen)).mean() == pytest.approx(0.9, abs=0.05)
    assert model.contributions(unseen).sum(axis=1).to_numpy() == pytest.approx(
        model.predict(unseen)
    )


@given(st.lists(st.floats(0.001, 0.999), min_size=2, max_size=6))
@settings(max_examples=20)
def test_predicted_quantiles_do_not_cross(training_table, median_model, levels):
    quantiles = median_model.predict_quantiles(3 * training_table[:50], sorted(levels))
    assert (np.diff(quantiles, axis=1) >= -1e-12).all()


def test_predicted_quantiles_match_truth_and_intervals(training_table, median_model):
    quantiles = median_model.predict_quantiles(training_table)
    assert quantiles.to_numpy() == pytest.approx(
        median_model.predict_interval(training_table).to_numpy()[:, [1, 0, 2]]
    )
    assert (
        quantiles[0.95] - training_table.z - ndtri(0.95) * (1 + 2 * training_table.x)
    ).abs().mean() < 0.2
    lazy_quantiles = median_model.predict_quantiles(dd.from_pandas(training_table, npartitions=2))
    pd.testing.assert_frame_equal(lazy_quantiles.compute(), quantiles)


def test_centiles_and_scale_are_estimated_and_plotted(median_model):
    assert median_model.spread().index.tolist() == ["x"]
    assert median_model.spread("x", [0.25, 0.75]).spread.tolist() == pytest.approx(
        [1.5, 2.5], rel=0.1
    )
    assert median_model.centiles("x", [0.1, 0.9], 0.5).iloc[0].tolist() == pytest.approx(
        [-2.56, 2.56], abs=0.25
    )
    axes = Figure().subplots(2)
    median_model.plot("centiles", "x", axes=axes[0])
    median_model.plot("spread", axes=axes[1])
    assert [len(panel.lines) for panel in axes] == [7, 1]


def test_cli_fits_and_predicts_quantiles(training_table, tmp_path):
    csv_path, model_path, output_path = (
        str(tmp_path / name) for name in ("t.csv", "m.json", "out.csv")
    )
    training_table.to_csv(csv_path, index=False)
    assert main(["fit", csv_path, "-r", "y", "--quantile", "0.9", "--save", model_path]) == 0
    assert main(["predict", model_path, csv_path, "--quantiles", "0.1,0.9", "-o", output_path]) == 0
    predictions = pd.read_csv(output_path)
    assert predictions.prediction.equals(predictions["q0.9"])
    assert (training_table.y < predictions["q0.1"]).mean() == pytest.approx(0.1, abs=0.02)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantile": 90}, "from 0.001 to 0.999"),
        ({"quantile": 0.9, "loss": "sign"}, "scores of its own"),
        ({"quantile": 0.9, "method": "scad"}, "published method"),
        ({"bounds": (0, 1)}, "True or False"),
    ],
)
def test_invalid_quantile_options_raise_input_error(training_table, options, message):
    with pytest.raises(rankgam.InputError, match=message):
        rankgam.fit(training_table, "y", **options)
