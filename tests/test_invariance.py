"""Invariance of the fit to units, ordering, weight encoding, concurrency and table type."""

from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import rankgam

pytestmark = pytest.mark.parametrize("method", ["auto", "scad"])


def assert_same_terms(model, other, rtol=1e-3):
    """Assert equal labels, and log p-values that agree within `rtol`."""
    terms, other_terms = model.terms(), other.terms().loc[model.terms().index]
    assert terms.label.tolist() == other_terms.label.tolist()
    for name in ("p_effect", "p_nonlinear"):
        np.testing.assert_allclose(
            np.log(terms[name] + 1e-20), np.log(other_terms[name] + 1e-20), rtol=rtol, atol=rtol
        )


@pytest.mark.parametrize("column", ["y", "curve", "line"])
@pytest.mark.parametrize(("factor", "shift"), [(1e-9, 0), (1e9, 0), (1, 1e9), (-1, 0)])
def test_fit_is_equivariant_to_affine_transforms(table, method, column, factor, shift):
    model = rankgam.fit(table, "y", method=method)
    other = rankgam.fit(
        table.assign(**{column: table[column] * factor + shift}), "y", method=method
    )
    assert_same_terms(model, other, 5e-3)
    expected = model.coefficients().estimate["line"] * {"y": factor, "line": 1 / factor}.get(
        column, 1
    )
    assert other.coefficients().estimate["line"] == pytest.approx(expected, rel=1e-3)


def test_fit_is_invariant_to_row_and_column_order(table, method):
    shuffled = table.sample(frac=1, random_state=1)[table.columns[::-1]]
    assert_same_terms(
        rankgam.fit(table, "y", method=method), rankgam.fit(shuffled, "y", method=method)
    )


def test_fit_is_robust_to_one_extreme_response(table, truth, method):
    table.loc[table.y.idxmax(), "y"] = 1e12
    model = rankgam.fit(table, "y", method=method)
    assert model.converged
    assert model.structure == truth
    assert model.coefficients().estimate["line"] == pytest.approx(1, abs=0.1)


def test_frequency_weights_equal_independent_repeated_rows(table, rng, method):
    counts = rng.integers(0, 4, len(table))
    weighted = rankgam.fit(table, "y", weights=counts, weight_type="frequency", method=method)
    repeated = rankgam.fit(
        table.loc[table.index.repeat(counts)], "y", weight_type="frequency", method=method
    )
    assert_same_terms(weighted, repeated)
    used_rows = table[counts > 0]
    pd.testing.assert_frame_equal(
        weighted.predict_interval(used_rows), repeated.predict_interval(used_rows), atol=1e-4
    )
    pd.testing.assert_frame_equal(weighted.coefficients(), repeated.coefficients(), atol=1e-4)


def test_fit_is_invariant_to_scale_of_sampling_weights(table, rng, method):
    weights = rng.uniform(1, 5, len(table))
    normalised_model, scaled_model = (
        rankgam.fit(table, "y", weights=scaled_weights, method=method)
        for scaled_weights in (weights / weights.sum(), 1e6 * weights)
    )
    assert_same_terms(normalised_model, scaled_model)
    assert "(weights)" not in table


def test_serial_threaded_and_multiprocess_fits_are_identical(table, method):
    def fit_and_predict(_):
        return rankgam.fit(table, "y", method=method).predict(table)

    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(fit_and_predict, range(4)))
    results += joblib.Parallel(2)(map(joblib.delayed(fit_and_predict), range(2)))
    for predictions in results:
        np.testing.assert_array_equal(predictions, fit_and_predict(0))


def test_fit_is_invariant_to_table_type(table, method):
    expected = rankgam.fit(table, "y", method=method).predict(table)
    for data in (pl.from_pandas(table), pa.Table.from_pandas(table), table.to_dict("list")):
        np.testing.assert_array_equal(rankgam.fit(data, "y", method=method).predict(data), expected)
