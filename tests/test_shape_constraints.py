"""Cyclic and monotone terms, and per-column knot counts."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sampled_fits import fit_with_threshold
from scipy.optimize import LinearConstraint, minimize
from shapes import (
    CYCLIC_FUNCTIONS,
    GRID,
    MONOTONE_FUNCTIONS,
    draw_univariate_table,
    run_monotone_trial,
)

import rankgam
from rankgam.cli import main
from rankgam.engine.solvers.monotone import project_onto_cone

pytestmark = pytest.mark.filterwarnings("ignore::rankgam.ExtrapolationWarning")
EXTENDED_GRID = np.linspace(-1, 2, 601)


@pytest.fixture(scope="module")
def periodic_table():
    return draw_univariate_table(CYCLIC_FUNCTIONS["two harmonics"], 500, "t3")


@pytest.fixture(scope="module")
def cyclic_model(periodic_table):
    return rankgam.fit(periodic_table, "y", cyclic={"x1": 1})


def test_cyclic_term_has_two_continuous_derivatives_at_boundary(cyclic_model):
    assert cyclic_model.structure == {"x1": "nonlinear"}
    assert (
        np.std(cyclic_model.predict({"x1": GRID}) - CYCLIC_FUNCTIONS["two harmonics"](GRID)) < 0.15
    )
    step = 1e-6
    slopes = cyclic_model.effect("x1", [1 - 2 * step, 1 - step, step, 2 * step], slope=True).slope
    assert np.ptp(cyclic_model.predict({"x1": [1 - step, step]})) < 1e-4
    assert slopes[1] == pytest.approx(slopes[2], abs=1e-3)
    assert (slopes[1] - slopes[0]) / step == pytest.approx((slopes[3] - slopes[2]) / step, abs=0.1)


@pytest.mark.filterwarnings("error::rankgam.ExtrapolationWarning")
def test_cyclic_values_are_reduced_modulo_period(periodic_table, cyclic_model, rng):
    shifted = periodic_table.assign(x1=periodic_table.x1 + rng.integers(-3, 4, len(periodic_table)))
    assert cyclic_model.predict(shifted) == pytest.approx(cyclic_model.predict(periodic_table))
    refitted = rankgam.fit(shifted, "y", cyclic={"x1": 1})
    assert refitted.predict(periodic_table) == pytest.approx(
        cyclic_model.predict(periodic_table), abs=1e-3
    )


def test_null_cyclic_column_is_labelled_zero(periodic_table, rng):
    assert (
        rankgam.fit(periodic_table.assign(z=rng.random(500)), "y", cyclic={"z": 1}).structure["z"]
        == "zero"
    )


@given(st.integers(0, 1000))
@settings(max_examples=15)
def test_cone_projection_matches_general_solver(seed):
    rng = np.random.default_rng(seed)
    cholesky_factor, point = (
        np.triu(rng.normal(size=(5, 5))) / 3 + 2 * np.eye(5),
        rng.normal(size=5),
    )
    constraints = np.abs(rng.normal(size=(8, 5))) - 0.3
    expected = minimize(
        lambda x: np.sum((cholesky_factor @ (x - point)) ** 2),
        np.zeros(5),
        constraints=LinearConstraint(constraints, 0),
        tol=1e-12,
    )
    assert project_onto_cone(point, cholesky_factor, constraints) == pytest.approx(
        expected.x, abs=1e-4
    )


@given(st.sampled_from(list(MONOTONE_FUNCTIONS)), st.sampled_from([-1, 1]), st.integers(0, 1000))
@settings(max_examples=10)
def test_monotonicity_holds_under_extrapolation_and_interaction(name, sign, seed):
    table = draw_univariate_table(MONOTONE_FUNCTIONS[name], 400, "t3", seed)
    table["z"] = np.random.default_rng(seed).random(400)
    table["y"] = sign * (table.y + 5 * table.z * table.x1)
    options = {"increasing" if sign > 0 else "decreasing": ["x1"], "interactions": [("x1", "z")]}
    grid = {
        "x1": np.tile(EXTENDED_GRID, 21),
        "z": np.repeat(EXTENDED_GRID[::30], len(EXTENDED_GRID)),
    }
    predictions = rankgam.fit(table, "y", **options).predict(grid).reshape(21, -1)
    assert (sign * np.diff(predictions)).min() > -1e-7


def test_monotone_constraint_reduces_error_and_preserves_coverage():
    trials = pd.DataFrame(run_monotone_trial("plateau", 300, seed) for seed in range(25)).mean()
    assert trials.constrained_error < trials.unconstrained_error
    assert trials.covered > 0.88
    assert trials.contradicted < 0.1


def test_monotone_column_can_be_linear_or_zero(table, truth):
    assert rankgam.fit(table, "y", increasing=["line", "null"]).structure == truth


def test_violated_monotonicity_is_reported(table):
    model = rankgam.fit(table, "y", decreasing=["line"], increasing=["curve"])
    assert model.structure["line"] == "zero"
    assert "curve, line: the data contradict" in " ".join(model.summary().split())


def test_knot_count_can_be_set_per_column(table):
    model = rankgam.fit(table, "y", n_knots={"curve": 2}, nonlinear=["line"])
    fixed_knot_count, tuned_knot_count = (
        len(effect.part.term.edges) - 2 for effect in model.results.effects[:2]
    )
    assert fixed_knot_count == 2 < tuned_knot_count


def test_high_frequency_function_is_selected(rng):
    x, z = rng.random((2, 2000))
    model = rankgam.fit({"x": x, "z": z, "y": np.sin(200 * x) + rng.normal(0, 0.5, 2000)}, "y")
    assert model.structure == {"x": "nonlinear", "z": "zero"}
    assert model.facts.r_squared > 0.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cyclic": ["curve"]}, "Give a dict"),
        ({"cyclic": {"curve": 0}}, "positive number"),
        ({"cyclic": {"curv": 1}}, "'curve'"),
        ({"increasing": ["group"]}, "holds labels"),
        ({"increasing": ["line"], "decreasing": ["line"]}, "both increasing and decreasing"),
        ({"increasing": ["line"], "cyclic": {"line": 2}}, "cannot also be"),
        ({"increasing": ["line"], "method": "scad"}, "published method"),
        ({"n_knots": {"curve": -1}}, "n_knots of 'curve'"),
    ],
)
def test_invalid_shape_options_raise_input_error(table, options, message):
    with pytest.raises(rankgam.InputError, match=message):
        rankgam.fit(table, "y", **options)


def test_all_interfaces_give_same_constrained_model(tmp_path):
    table = draw_univariate_table(CYCLIC_FUNCTIONS["sine"], 3000, "t3")
    table.insert(1, "z", np.random.default_rng(0).random(3000))
    table["y"] += MONOTONE_FUNCTIONS["sigmoid"](table.z)
    model = rankgam.fit(table, "y", **(options := {"cyclic": {"x1": 1}, "increasing": ["z"]}))
    expected, (csv_path, model_path) = (
        model.predict(table),
        (tmp_path / name for name in ("t.csv", "m.json")),
    )
    estimator = rankgam.RankGAMRegressor(cyclic={0: 1}, increasing=[1])
    assert estimator.fit(x := table.to_numpy()[:, :2], table.y).predict(x) == pytest.approx(
        expected
    )
    table.to_csv(csv_path, index=False)
    flags = f"--response y --cyclic x1=1 --increasing z --save {model_path}"
    assert main(["fit", str(csv_path), *flags.split()]) == 0
    assert rankgam.load(model_path).predict(table) == pytest.approx(expected, abs=1e-6)
    sampled = fit_with_threshold(dd.from_pandas(table, npartitions=2), options, 2000)
    assert np.std(sampled.predict(table) - expected) < 0.08
    assert np.diff(sampled.effect("z", EXTENDED_GRID).effect).min() > -1e-7


def test_cycles_use_training_time_zone(rng, tmp_path):
    days = pd.Series(pd.date_range("2021-01-01", periods=400, tz="Australia/Sydney"))
    table = pd.DataFrame({"day": days, "y": 3 * (days.dt.day_of_week == 6) + rng.normal(size=400)})
    rankgam.fit(table, "y").save(tmp_path / "m.json")
    model = rankgam.load(tmp_path / "m.json")
    assert model.effect("day", cycle="week").set_index("value").effect.idxmax() == "Sunday"
    converted = table.assign(day=days.dt.tz_convert("America/Lima").mask(days.index == 0))
    assert model.predict(converted)[1:] == pytest.approx(model.predict(table)[1:])
