"""Score tests for dependent errors: among replicates, in time and in clusters."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc, fdtrc, ndtr, ndtri

from rankgam.arrays import Floats
from rankgam.design.rows.chunk import Chunk
from rankgam.design.rows.group_sums import GroupSums, KeyFunction, compute_group_sums
from rankgam.design.rows.linear_predictor import LinearPredictor
from rankgam.design.rows.sums import Rows
from rankgam.design.terms.autoregression import TimeIndex
from rankgam.design.terms.random_effects import RandomEffect
from rankgam.engine.problem.problem import Problem
from rankgam.engine.solvers.fit import Fit
from rankgam.engine.solvers.quadratic import LinearCombinations
from rankgam.engine.solvers.score_tests import SCORE_TEST_RIDGE
from rankgam.engine.state import State
from rankgam.engine.variance.clusters import estimate_cluster_variance
from rankgam.engine.variance.score_variance import Leverage, compute_score_variance
from rankgam.matrices import get_submatrix, invert_matrix

DEPENDENCE_ALPHA = 0.01  # for each kind of dependence, the chance of proposing one that is absent
# A smooth's functions beyond this many, or beyond one for so many values, could follow their noise.
MAX_SMOOTH_FUNCTIONS, VALUES_PER_SMOOTH_FUNCTION = 4, 5
# One covariate value contributes at most this much. More would be a feature of the smooth.
MAX_REPLICATE_CHI_SQUARE = 9.0
MIN_Z_SCORE_P_VALUE = 1e-300  # keeps z scores finite


class Proposal(NamedTuple):
    """A random `effect` whose last variance component is new, and has the negative log prior odds
    `cost`."""

    effect: RandomEffect
    cost: float


def to_z_score(p_value: float) -> float:
    """Return the standard normal deviate whose upper tail probability is `p_value`."""
    return -float(ndtri(max(p_value, MIN_Z_SCORE_P_VALUE)))


def sum_working_residuals(
    state: State, key_functions: Sequence[KeyFunction], added: LinearPredictor | None = None
) -> list[GroupSums]:
    """Return the group sums of the scores in the response's units, plus the values of `added`."""
    predictor, ranking = state.fit.predictor, state.fit.ranking

    def compute_values(chunk: Chunk) -> Floats:
        residuals = predictor.compute_scores(chunk, ranking.scores) / ranking.slope
        return residuals if added is None else residuals + added.compute_values(chunk)

    if not key_functions:
        return []
    return compute_group_sums(state.full_problem.rows, key_functions, compute_values)


def compute_rough_effects(fit: Fit, term_id: int | None, values: Floats) -> tuple[Floats, int]:
    """Return the rough part of a term at its column's distinct `values`, and the degrees of freedom
    of the rest with the intercept."""
    if term_id is None:
        return np.zeros(len(values)), 1
    coefficients = fit.predictor.get_term_coefficients(term_id).copy()
    count = min(MAX_SMOOTH_FUNCTIONS, len(values) // VALUES_PER_SMOOTH_FUNCTION, len(coefficients))
    coefficients[:count] = 0
    if not coefficients.any():
        return np.zeros(len(values)), 1 + count
    curve = (
        fit.predictor.design.bases[term_id].combine_functions(coefficients).with_constant_tails()
    )
    return curve.evaluate(curve.to_positions(values))[:, 0], 1 + count


def compute_order_p_value(score_sums: GroupSums, block: Floats, fitted_count: int) -> float:
    """Return the p-value for exchangeable mean scores, against two alternatives with an order.

    One is that neighbouring keys have correlated means. The other is that the smoothest functions
    of the column's term, whose partial `block` this is, explain too much of the means.
    `fitted_count` other coefficients have been fitted to those means.
    """
    sums, weights, value_count = score_sums.value_sums, score_sums.weight_sums, len(score_sums.keys)
    ranks = (sums / weights).argsort().argsort() - (value_count - 1) / 2
    correlation = ranks[1:].dot(ranks[:-1]) / ranks.dot(ranks)
    count = min(MAX_SMOOTH_FUNCTIONS, (value_count - fitted_count) // 3, len(block) - 1)
    if count < 1:
        return 1.0
    gram = block[:count, :count] + SCORE_TEST_RIDGE * weights.sum() * np.eye(count)
    explained = block[-1, :count].dot(invert_matrix(gram)).dot(block[-1, :count])
    df, unexplained = (
        value_count - 1 - fitted_count - count,
        max(1 - explained / sums.dot(sums / weights), 1e-9),
    )
    variance = unexplained * sums.dot(sums) / weights.sum() * value_count / df  # cluster-robust
    smooth_p_value = fdtrc(count, df, explained / count / variance)
    return float(min(ndtr(-correlation * math.sqrt(value_count)), smooth_p_value))


def compute_replicate_z_score(
    score_sums: GroupSums, rough_effects: Floats, smooth_edf: float, copy_count: float
) -> float:
    """Return the z score for a replicate effect: an error common to rows with one covariate value.

    `score_sums` are grouped by that value. `rough_effects`, the rough part of the fitted term at
    each value, are added back to the residuals, which leaves `smooth_edf` degrees of freedom
    fitted. Each value's squared sum is divided by its own rows' sum of squares, so that
    heteroscedasticity does not count, and by `copy_count`, so that duplicated rows do not.
    """
    sums = score_sums.value_sums + score_sums.weight_sums * rough_effects
    mean_weights = score_sums.squared_weight_sums / score_sums.weight_sums
    added_squares = rough_effects * (score_sums.value_sums + sums) * mean_weights
    squares = score_sums.squared_value_sums + added_squares
    is_replicated = (score_sums.row_counts > 1) & (squares > 0)
    df = is_replicated.sum() * (1 - smooth_edf / max(len(sums), 1))
    if df < 1:
        return 0.0
    chi_squares = sums[is_replicated] ** 2 / squares[is_replicated] / copy_count
    statistic = np.minimum(chi_squares, MAX_REPLICATE_CHI_SQUARE).sum()
    # A self-normalised sum of few rows is bounded, so it has less variance than a chi-square.
    dispersion = float(np.mean(1 - 2 / (score_sums.row_counts[is_replicated] + 1)))
    p_value = chdtrc(df / dispersion, statistic / dispersion)
    if p_value > MIN_Z_SCORE_P_VALUE:
        return to_z_score(p_value)
    return float((statistic - df) / (2 * df * dispersion) ** 0.5)


def compute_autocorrelation_z_score(
    score_sums: GroupSums, time_index: TimeIndex, smooth_edf: float
) -> float:
    """Return the z score for lag-one autocorrelation of `score_sums`, which are grouped by time.

    It is corrected for the negative bias that a fitted trend with `smooth_edf` degrees of freedom
    causes.
    """
    scores = score_sums.value_sums / np.sqrt(np.maximum(score_sums.squared_weight_sums, 1e-300))
    scores /= np.abs(scores).max(initial=1e-300)
    products = (scores[1:] * scores[:-1])[np.isfinite(time_index.compute_lags(score_sums.keys))]
    if not products.any():
        return 0.0
    # The trend removes the lowest frequencies, whose lag-one correlations sum to a sine.
    fraction = min(smooth_edf / len(scores), 0.5)
    correction = np.mean(scores**2) * math.sin(math.pi * fraction) / math.pi / (1 - fraction)
    return float((products + correction).sum() / np.linalg.norm(products))


def compute_cluster_z_scores(problem: Problem, fit: Fit, rows: Rows) -> dict[int, float]:
    """Return a z score for each linear component in the working set, by term id.

    It tests whether the slope's variance over the clusters of `rows` exceeds its variance under the
    dependence that `fit` models.
    """
    terms, working_design = problem.term_set.terms, fit.working_design
    linear_structure = {
        term_id: terms[term_id].leading_components
        for term_id in working_design.main_effects
        if terms[term_id].has_linear and not terms[term_id].parents
    }
    design = problem.term_set.build_design(linear_structure | fit.structure)
    gram = fit.get_projection(rows).compute_gram(working_design)
    ridge = SCORE_TEST_RIDGE * rows.effective_count * np.eye(design.size)
    hessian = get_submatrix(gram, working_design.find_column_indices(design)) + ridge
    model_indices = design.find_column_indices(fit.predictor.design)
    hessian[np.ix_(model_indices, model_indices)] += fit.penalty
    combinations = LinearCombinations.from_columns(invert_matrix(hessian))
    cluster_variance = estimate_cluster_variance(rows, fit, design, combinations)
    score_variance = compute_score_variance(rows, fit, design, Leverage.from_fit(rows, fit))
    model_variances = combinations.compute_variances(score_variance)
    ratios = (cluster_variance.roots**2).sum(axis=0) / np.maximum(model_variances, 1e-300)
    df = np.maximum(cluster_variance.degrees_of_freedom, 1)
    p_values = chdtrc(df, df * ratios)
    return {
        term_id: to_z_score(p_values[design.spans[term_id].start]) for term_id in linear_structure
    }
