"""The scikit-learn interface, `RankGAMRegressor`."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import (
    check_sample_weight_equivalence_on_dense_data,
    parametrize_with_checks,
)

import rankgam
from rankgam import RankGAMRegressor

pytestmark = pytest.mark.filterwarnings("ignore::rankgam.ExtrapolationWarning")


EXPECTED_FAILURES = {
    "check_sample_weight_equivalence_on_dense_data": "sample_weight is a sampling weight"
}


@parametrize_with_checks(
    [RankGAMRegressor()], expected_failed_checks=lambda _: EXPECTED_FAILURES, xfail_strict=True
)
def test_estimator_passes_scikit_learn_checks(estimator, check):
    check(estimator)


def test_unpickled_estimator_matches_fit_function(cars):
    estimator = RankGAMRegressor(linear=["year"]).fit(cars.drop(columns="mpg"), cars.mpg)
    expected = rankgam.fit(cars, "mpg", linear=["year"]).predict(cars)
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(estimator)).predict(cars.drop(columns="mpg")), expected
    )
    assert estimator.model_.response == "mpg"


def test_estimator_supports_pipeline_and_grid_search(table):
    pipeline = make_pipeline(StandardScaler(), RankGAMRegressor())
    search = GridSearchCV(pipeline, {"rankgamregressor__linear": [[0], [1]]}, cv=3)
    search.fit(table[["curve", "line"]], table.y)
    assert search.best_estimator_[-1].model_.structure == {"x0": "nonlinear", "x1": "linear"}


def test_cross_validation_handles_unseen_level(table):
    table.loc[0, "group"] = "lone"
    assert (
        cross_val_score(
            RankGAMRegressor(), table.drop(columns="y"), table.y, error_score="raise"
        ).mean()
        > 0.85
    )


def test_normalised_weights_recover_true_structure(table, truth):
    estimator = RankGAMRegressor().fit(
        table.drop(columns="y"), table.y, np.full(len(table), 1 / len(table))
    )
    assert estimator.model_.structure == truth


def test_boolean_mask_selects_categorical_columns(rng):
    x = np.column_stack([rng.random((200, 2)), rng.integers(0, 4, 200)])
    estimator = RankGAMRegressor(categorical=[False, False, True]).fit(
        x, x.sum(1) + rng.random(200)
    )
    assert list(estimator.model_.structure.values()) == ["linear", "linear", "factor"]


def test_frequency_weights_equal_replicated_rows():
    estimator = RankGAMRegressor(weight_type="frequency")
    assert check_sample_weight_equivalence_on_dense_data("RankGAMRegressor", estimator) is None


def test_integer_weights_are_sampling_weights(rng):
    x = pd.DataFrame(rng.standard_normal((600, 3)), columns=["a", "b", "c"])
    y, weights = x.a + rng.standard_normal(600), rng.integers(50, 500, 300)
    estimator = RankGAMRegressor().fit(x[:300], y[:300], weights)
    expected = rankgam.fit(x[:300].assign(y=y), "y", weights=weights)
    np.testing.assert_array_equal(estimator.predict(x), expected.predict(x))
    assert estimator.score(x[300:], y[300:]) > 0.4


@pytest.mark.parametrize(
    ("options", "fit_options"),
    [
        ({"time": np.False_}, {"time": False}),
        ({"time": np.arange(300)}, {"time": np.arange(300)}),
        ({"force": pd.Series([False, False, True, False])}, {"force": ["null"]}),
        (
            {"force": pd.Series({"null": True, "line": False, "group": False, "curve": False})},
            {"force": ["null"]},
        ),
        ({"force": pd.Index(["null"])}, {"force": ["null"]}),
        ({"random_state": np.random.RandomState(0)}, {}),
    ],
)
def test_numpy_and_pandas_values_are_accepted_as_options(table, options, fit_options):
    x = table.drop(columns="y")
    predictions = RankGAMRegressor(**options).fit(x, table.y).predict(x)
    np.testing.assert_array_equal(predictions, rankgam.fit(table, "y", **fit_options).predict(x))


def test_scalar_weight_matches_unweighted_fit(table):
    x = table.drop(columns="y")
    expected = RankGAMRegressor().fit(x, table.y).predict(x)
    np.testing.assert_allclose(
        RankGAMRegressor().fit(x, table.y, 3).predict(x), expected, atol=0.02
    )
