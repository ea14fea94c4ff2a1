"""The published SCAD estimator against a linear programme and a conic solver."""

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from conftest import EXAMPLES
from designs import DESIGNS, draw_table
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from scipy.optimize import linprog

import rankgam
from rankgam.design.rows.design import Design
from rankgam.design.terms.basis import FactorBasis
from rankgam.engine.solvers import bfgs
from rankgam.losses.functions import WILCOXON_LOSS
from rankgam.published import exact
from rankgam.published.scad import ScadPenalty, apply_proximal_operator


def compute_pairwise_loss(errors, weights):
    """Return the weighted sum of |errors[i] - errors[k]| over all i < k."""
    return weights @ np.abs(errors[:, None] - errors) @ weights / 2


def compute_lad_minimum(x, y, weights):
    """Return the minimum weighted sum of absolute residuals of `y` on `x`."""
    eye = sparse.identity(len(y))
    bounds = [(None, None)] * x.shape[1] + [(0, None)] * (2 * len(y))
    costs = np.r_[np.zeros(x.shape[1]), weights, weights]
    return linprog(costs, A_eq=sparse.hstack([x, eye, -eye]), b_eq=y, bounds=bounds).fun


@settings(max_examples=20)
@given(st.integers(0, 10**6), st.integers(12, 50), st.integers(1, 4), st.booleans(), st.booleans())
@pytest.mark.filterwarnings("ignore:The response is heavily tied")
def test_linear_fit_attains_linear_programme_minimum(seed, n, p, is_tied, is_weighted):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((n, p)).round(1 if is_tied else 9) * 10.0 ** rng.integers(-2, 3, p)
    y = (x / x.std(0)).sum(1) + rng.standard_cauchy(n)
    y, weights = y.round() if is_tied else y, rng.uniform(1, 3, n) if is_weighted else np.ones(n)
    table = pd.DataFrame(x).add_prefix("x")
    model = rankgam.fit(
        table.assign(y=y), "y", method="scad", linear=table.columns, weights=weights
    )
    i, k = np.triu_indices(n, 1)
    minimum = compute_lad_minimum(x[i] - x[k], y[i] - y[k], weights[i] * weights[k])
    assert model.converged
    assert compute_pairwise_loss(y - model.predict(table), weights) == pytest.approx(
        minimum, rel=1e-6
    )


def test_sign_loss_is_least_absolute_deviations(rng):
    table = pd.DataFrame(rng.standard_normal((61, 3)), columns=["a", "b", "y"])
    model = rankgam.fit(table, "y", loss="sign", linear=["a", "b"])
    minimum = compute_lad_minimum(np.c_[np.ones(61), table[["a", "b"]]], table.y, np.ones(61))
    assert np.abs(table.y - model.predict(table)).sum() == pytest.approx(minimum, rel=1e-6)


@pytest.mark.parametrize("method", ["auto", "scad"])
def test_stack_loss_matches_rfit(method):
    table = pd.read_csv(EXAMPLES / "stackloss.csv")
    options = {"loss": "wilcoxon", "covariance": "iid", "linear": table.columns[:3]}
    model = rankgam.fit(table, "stack.loss", method=method, **options)
    errors = (table["stack.loss"] - model.predict(table)).to_numpy()
    # The expected minimum is from a linear programme, and the standard errors from Rfit 0.27.0.
    assert (3 / (21 * 20)) ** 0.5 * compute_pairwise_loss(errors, np.ones(21)) == pytest.approx(
        58.79691197, rel=1e-6
    )
    np.testing.assert_allclose(model.coefficients().std_error, [0.130, 0.354, 0.150], rtol=0.1)


def test_squared_loss_is_ordinary_least_squares(table):
    model = rankgam.fit(table, "y ~ lin(curve) + lin(line)", method="scad", loss="squared")
    x = np.c_[np.ones(len(table)), table[["curve", "line"]]]
    slopes, (residual_sum_of_squares,), *_ = np.linalg.lstsq(x, table.y, rcond=None)
    std_errors = np.sqrt(np.diag(np.linalg.inv(x.T @ x)) * residual_sum_of_squares / (len(x) - 3))
    np.testing.assert_allclose(model.coefficients().estimate, slopes[1:], rtol=1e-6)
    np.testing.assert_allclose(model.coefficients().std_error, std_errors[1:], rtol=1e-4)
    assert model.predict(table, center="mean").mean() == pytest.approx(table.y.mean())


@pytest.mark.parametrize("seed", range(4))
def test_penalised_solver_attains_conic_solver_minimum(seed):
    rng, n, size = np.random.default_rng(seed), 45, 4
    matrix, weights = (
        np.c_[np.ones(n), rng.standard_normal((n, 3 * size))],
        rng.uniform(0.5, 1.5, n),
    )
    y = matrix[:, 1:6] @ [2, 1, -1, 0.5, 2] + rng.standard_t(3, n)
    design = Design({j: FactorBasis(np.eye(size)) for j in range(3)})
    roughness = np.r_[0, np.tile([0, 1, 3, 9], 3)].astype(float)
    lambdas = np.array([[0.02, 0.003], [0.05, 0.4], [0.6, 0.1]])
    penalty = ScadPenalty(design, roughness, lambdas, np.inf)
    problem = exact.ExactRankProblem(
        matrix, y, weights, WILCOXON_LOSS.compute_exact_scores, np.zeros((13, 13))
    )
    solution, converged = problem.solve(np.zeros(13), penalty, weights.sum() * 3**0.5)

    b, (i, k) = cp.Variable(13), np.triu_indices(n, 1)
    errors = y - matrix @ b
    objective = (weights[i] * weights[k]) @ cp.abs(errors[i] - errors[k]) / weights.sum() ** 2
    for (effect_lambda, roughness_lambda), span in zip(lambdas, design.spans.values(), strict=True):
        objective += effect_lambda * cp.norm(b[span]) + roughness_lambda * cp.norm(
            cp.multiply(roughness[span], b[span])
        )
    minimum = cp.Problem(cp.Minimize(objective)).solve(solver=cp.CLARABEL)
    b.value = solution
    assert converged
    assert objective.value == pytest.approx(minimum, rel=1e-5)
    assert solution[1:6].all()
    assert not solution[6:].any()


@settings(max_examples=15)
@given(st.integers(0, 10**6), st.floats(0, 2), st.floats(0, 1))
def test_block_update_is_proximal_operator(seed, effect_lambda, roughness_lambda):
    target, roughness = np.random.default_rng(seed).standard_normal(4), np.array([0.0, 1, 5, 60])
    b = cp.Variable(4)
    objective = (
        cp.sum_squares(b - target) / 2
        + effect_lambda * cp.norm(b)
        + roughness_lambda * cp.norm(cp.multiply(roughness, b))
    )
    cp.Problem(cp.Minimize(objective)).solve(solver=cp.CLARABEL)
    apply_proximal_operator(target := target.copy(), roughness, effect_lambda, roughness_lambda)
    np.testing.assert_allclose(target, b.value, atol=1e-3)


@pytest.mark.parametrize("loss", ["wilcoxon", "squared", "normal_scores", "sign", "adaptive"])
def test_each_loss_recovers_strong_structure(loss):
    table = draw_table("A", 800, "normal")
    model = rankgam.fit(table, "y", method="scad", loss=loss)
    assert model.converged
    assert model.structure == DESIGNS["A"].get_true_labels(table.columns[:-1])


def test_extreme_lambdas_give_full_linear_and_null_models(table):
    def fit_labels(*lambdas):
        return list(rankgam.fit(table, "y", lambdas=lambdas, n_knots=3).structure.values())

    assert fit_labels(0, 0) == ["nonlinear"] * 3 + ["factor"]
    assert fit_labels(0, 100) == ["linear"] * 3 + ["factor"]
    assert fit_labels(100, 0) == ["zero"] * 4


def test_tuned_lambdas_reproduce_fit(table):
    tuned = rankgam.fit(table, "y", method="scad")
    fixed = rankgam.fit(
        table, "y", method="scad", lambdas=tuned.facts.lambdas, n_knots=tuned.facts.n_knots
    )
    assert fixed.structure == tuned.structure
    np.testing.assert_allclose(fixed.predict(table), tuned.predict(table), atol=0.02)


@pytest.mark.parametrize(
    ("module", "limit_name", "method"),
    [(exact, "MAX_ENVELOPE_NEWTON_ITERATIONS", "scad"), (bfgs, "MAX_BFGS_ITERATIONS", "auto")],
)
def test_iteration_limit_emits_convergence_warning(table, monkeypatch, module, limit_name, method):
    monkeypatch.setattr(module, limit_name, 1)
    with pytest.warns(rankgam.ConvergenceWarning):
        model = rankgam.fit(table, "y", method=method)
    assert not model.converged


@pytest.mark.parametrize("design", ["A", "B", "awkward"])
def test_tuning_recovers_structure(design):
    tables = [
        draw_table(design, 200, errors, seed) for errors in ("normal", "t3") for seed in range(10)
    ]
    expected = DESIGNS[design].get_true_labels(tables[0].columns[:-1])
    structures = [rankgam.fit(table, "y", method="scad").structure for table in tables]
    assert structures.count(expected) >= 18
