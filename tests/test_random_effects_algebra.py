"""Sparse linear algebra of random effects, against dense matrices."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize
from scipy.sparse import csr_array

import rankgam
from rankgam.design.terms.autoregression import AutoregressiveEffect, TimeIndex
from rankgam.design.terms.random_effects import GroupEffect, RandomSlope
from rankgam.design.terms.random_effects_prior import RandomEffectsPrior
from rankgam.sparse import SparseSystem


@settings(max_examples=25)
@given(seed=st.integers(0, 10**6), block_count=st.integers(1, 3))
def test_sparse_system_matches_dense_system(seed, block_count):
    rng = np.random.default_rng(seed)
    loadings = rng.standard_normal((60, 40)) * (rng.random((60, 40)) < 0.05)
    matrix, block_indices = loadings.T @ loadings + np.eye(40), rng.integers(0, block_count, 40)
    system, columns = SparseSystem(csr_array(matrix), block_indices), rng.standard_normal((40, 35))
    assert system.solve(columns) == pytest.approx(np.linalg.solve(matrix, columns), abs=5e-3)
    block_diagonal, inverse = (
        matrix * (block_indices[:, None] == block_indices),
        np.linalg.inv(matrix),
    )
    exact_log_determinant, block_log_determinant = (
        np.linalg.slogdet(variant)[1] for variant in (matrix, block_diagonal)
    )
    assert (
        abs(system.log_determinant - exact_log_determinant)
        <= 0.7 * abs(block_log_determinant - exact_log_determinant) + 1e-9
    )
    if block_count == 1:
        assert system.get_inverse_entries(*matrix.nonzero()) == pytest.approx(inverse[matrix != 0])


def test_prior_covariance_matches_closed_form():
    times = np.array([0.0, 1, 2, 5, 6, 20, 21, 23])  # a second group begins at 20
    autoregressive = AutoregressiveEffect(
        (0,), (), times, np.ones(8), np.log([0.5, 3]), TimeIndex(0, 1, 0, 1, 20)
    )
    parameters, slope = np.array([np.log(4), np.log(9), -0.5]), RandomSlope(2, 0, 1)
    group_effect = GroupEffect(
        (1,), (1.0,), np.arange(2.0), np.ones(2), parameters, "named", (slope,)
    )
    prior = RandomEffectsPrior((autoregressive, group_effect))
    expected = np.zeros((12, 12))
    expected[:8, :8] = np.exp(-np.abs(times[:, None] - times) / 3) * 0.5 / (1 - np.exp(-2 / 3))
    expected[:5, 5:8] = expected[5:8, :5] = 0
    expected[8:, 8:] = np.kron(np.eye(2), [[4, 2], [2, 10]])
    assert prior.apply_covariance(np.eye(12)) == pytest.approx(expected)
    root = np.vstack([block for _, block in prior.iter_whitened_blocks(np.eye(12), 5)])
    assert root.T @ root == pytest.approx(prior.apply_precision(np.eye(12)))
    assert root.T @ root == pytest.approx(np.linalg.inv(expected))


# With 4 levels, h is factorised together with g. With 120, the system is solved iteratively.
@pytest.mark.parametrize("second_group_count", [4, 120])
def test_squared_loss_matches_dense_reml_fit(rng, second_group_count):
    n = 500
    g, h, x = (
        rng.integers(0, 130, n),
        rng.integers(0, second_group_count, n),
        rng.standard_normal(n),
    )
    y = x + rng.standard_normal(130)[g] + 0.7 * rng.standard_normal(second_group_count)[h]
    table = pd.DataFrame({"g": g, "h": h, "x": x, "y": y + 0.8 * rng.standard_normal(n)})
    model = rankgam.fit(table, "y ~ lin(x) + re(g) + re(h)", loss="squared", covariance="iid")
    fixed_design, covariance_components = (
        np.column_stack([np.ones(n), x]),
        [g[:, None] == g, h[:, None] == h, np.eye(n)],
    )

    def evaluate_reml(log_scales):
        inverse = np.linalg.inv(np.tensordot(np.exp(2 * log_scales), covariance_components, 1))
        information = fixed_design.T @ inverse @ fixed_design
        slopes = np.linalg.solve(information, fixed_design.T @ inverse @ table.y)
        residuals = table.y - fixed_design @ slopes
        log_determinant = np.linalg.slogdet(information)[1] - np.linalg.slogdet(inverse)[1]
        criterion = residuals @ inverse @ residuals + log_determinant
        return criterion, slopes[1], np.linalg.inv(information)[1, 1] ** 0.5

    optimal_log_scales = minimize(
        lambda log_scales: evaluate_reml(log_scales)[0], np.zeros(3), method="L-BFGS-B"
    ).x
    slope, (_, estimate, std_error) = (
        model.coefficients().loc["x"],
        evaluate_reml(optimal_log_scales),
    )
    assert slope.estimate == pytest.approx(estimate, abs=0.15 * std_error)
    assert slope.std_error == pytest.approx(std_error, rel=0.02)
    assert model.groups().spread[:2].tolist() == pytest.approx(
        np.exp(optimal_log_scales[:2]), rel=0.06
    )
