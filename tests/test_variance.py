"""Score tests, the scale model and the score variance, against simulations with known truth."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from problems import build_test_problem
from scipy.stats import f, kstest

from rankgam.auxiliary.heteroscedasticity import select_auxiliary_terms
from rankgam.auxiliary.scale import ScaleScoringState, fit_scale_model
from rankgam.auxiliary.scale_tests import find_heteroscedastic_terms
from rankgam.engine.solvers.quadratic import LinearCombinations
from rankgam.engine.solvers.score_tests import SCORE_TEST_DF, ScoreTests
from rankgam.engine.solvers.steps import fit_intercept
from rankgam.engine.variance.clusters import estimate_cluster_variance
from rankgam.engine.variance.score_variance import Leverage, compute_score_variance
from rankgam.losses.functions import WILCOXON_LOSS


def build_score_tests(scores, variance=1.0):
    """Return tests of uncorrelated `scores` that each have the given `variance`."""
    block = np.eye(len(scores) + 1)
    block[-1, :-1] = block[:-1, -1] = scores
    return ScoreTests(block, variance * np.ones(len(scores)), 1.0)


@pytest.mark.parametrize("size", [1, 2, 7, 20])
def test_p_values_are_uniform_under_null(rng, size):
    draws = rng.standard_normal((4000, size))
    p_values = [
        build_score_tests(2 * z, 4.0).compute_blockwise_p_value(0, SCORE_TEST_DF) for z in draws
    ]
    assert kstest(p_values, "uniform").pvalue > 0.001
    assert np.mean(np.less(p_values, 0.05)) == pytest.approx(0.05, abs=0.011)


def test_factor_test_is_f_test_and_nonlinearity_test_ignores_slope(rng):
    z = rng.standard_normal(6)
    assert build_score_tests(z).compute_effect_p_value(False, 30) == pytest.approx(
        f.sf(z @ z / 6, 6, 30), rel=1e-6
    )
    large_slope_tests = build_score_tests(np.r_[40, z[1:]])
    assert large_slope_tests.compute_blockwise_p_value(1, 30) == pytest.approx(
        build_score_tests(z).compute_blockwise_p_value(1, 30)
    )
    assert large_slope_tests.compute_blockwise_p_value(0, 30) < 1e-20


def test_effect_in_one_high_order_basis_function_is_detected():
    assert (
        build_score_tests(12.0 * (np.arange(20) == 17)).compute_blockwise_p_value(0, SCORE_TEST_DF)
        < 1e-3
    )


def draw_heteroscedastic_table(rng, n, compute_log_scale):
    table = pd.DataFrame(rng.random((n, 3)), columns=list("abc"))
    return table.assign(y=np.exp(compute_log_scale(table)) * rng.standard_t(5, n))


def test_heteroscedasticity_test_controls_size_and_identifies_column(rng):
    def detect_terms(compute_log_scale):
        problem = build_test_problem(draw_heteroscedastic_table(rng, 400, compute_log_scale))
        return find_heteroscedastic_terms(problem, fit_intercept(problem, WILCOXON_LOSS), False)

    assert sum(detect_terms(lambda table: 0 * table.a) is not None for _ in range(300)) <= 12
    assert [detect_terms(lambda table: 1.5 * table.b)[0] for _ in range(10)] == [1] * 10
    assert [detect_terms(lambda table: 8 * (table.c - 0.5) ** 2)[0] for _ in range(10)] == [2] * 10


def test_scale_model_recovers_true_scale(rng):
    def compute_log_scale(table):
        return 1.5 * table.a + 6 * (table.c - 0.5) ** 2

    problem = build_test_problem(table := draw_heteroscedastic_table(rng, 8000, compute_log_scale))
    fit = fit_intercept(problem, WILCOXON_LOSS)
    scoring = ScaleScoringState.from_problem(
        problem, [0, 1, 2], lambda *arguments: select_auxiliary_terms(*arguments, 3)
    )
    scale_model, _ = fit_scale_model(problem, fit, scoring, 3)
    fitted_scales = scale_model.predict_scales(problem.rows.sample)
    assert list(scale_model.linear_predictor.design.bases) == [0, 2]
    assert np.std(np.log(fitted_scales) - compute_log_scale(table)) < 0.05
    assert np.mean(1 / fitted_scales) == pytest.approx(1)


@pytest.mark.parametrize("kind", ["weights", "cluster", "heteroscedastic"])
def test_score_variance_matches_monte_carlo_variance(rng, kind):
    n, group = 600, np.arange(600) // 5
    table = pd.DataFrame({"x": rng.random(n)[group], "w": rng.lognormal(0, 0.5, n), "id": group})
    options = {"exclude": ["w", "id"]} | {
        "weights": {"weights": "w"},
        "cluster": {"cluster": "id"},
    }.get(kind, {})
    gradients, estimated_variances = [], []
    for _ in range(300):
        errors = rng.standard_normal(n) + (kind == "cluster") * rng.standard_normal(n)[group]
        errors *= np.exp(12 * (table.x - 0.5) ** 2) if kind == "heteroscedastic" else 1
        problem = replace(
            build_test_problem(table.assign(y=errors), 2, **options),
            is_heteroscedastic=kind == "heteroscedastic",
        )
        fit, design = fit_intercept(problem, WILCOXON_LOSS), problem.term_set.full_design
        gradient = problem.rows.compute_gradient(design, fit.predictor, fit.ranking.scores)
        gradients.append(gradient[1] / (fit.ranking.tau * fit.ranking.slope))
        variance = compute_score_variance(
            problem.rows, fit, design, Leverage.from_fit(problem.rows, fit)
        )
        if kind == "cluster":
            combinations = LinearCombinations.from_columns(np.eye(design.size))
            roots = estimate_cluster_variance(problem.rows, fit, design, combinations).roots
            variance = roots.T @ roots
        estimated_variances.append(variance[1, 1])
    assert np.mean(estimated_variances) == pytest.approx(np.var(gradients), rel=0.22)
    assert kind == "weights" or np.mean(estimated_variances) > 1.4 * n
