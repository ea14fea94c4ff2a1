"""Score tests for heteroscedasticity."""

import math
from typing import Any

import numpy as np
from scipy.special import chdtrc

from rankgam.arrays import Floats
from rankgam.design.rows.design import Design
from rankgam.design.rows.linear_predictor import LinearPredictor
from rankgam.design.rows.scores import UNIT_GRID, ScoreFunction
from rankgam.engine.problem.problem import Problem
from rankgam.engine.solvers.fit import Fit
from rankgam.losses.censored import add_censored_scores
from rankgam.losses.functions import NORMAL_SCORES_LOSS
from rankgam.matrices import get_submatrix, invert_matrix

SCALE_TEST_ALPHA_FACTOR = 0.4  # the family-wise significance level is this over sqrt(n)
SCALE_TEST_BASIS_SIZE = 3  # the number of smoothest basis functions in a term's second test
SCALE_TEST_CLIP_FRACTION = 0.05  # residuals are winsorised by this fraction at each end
# The variance of this many rows is added under censoring, which may leave few rows to estimate it.
SCALE_TEST_PRIOR_ROWS = 60
# Scores with less variance, as for only two distinct residuals, cannot show heteroscedasticity.
MIN_SCALE_SCORE_VARIANCE = 1e-12


def find_heteroscedastic_terms(problem: Problem, fit: Fit, is_selected: bool) -> list[int] | None:
    """Return all main effects' ids by increasing p-value, or None if the scale seems constant.

    Each term gets two chi-square tests: on its linear component or levels, and on its smoothest
    basis functions. If the model `is_selected` and its scores are skewed, the errors also count as
    heteroscedastic when that would explain one of its effects.
    """
    z = _compute_scale_z_scores(problem, fit)
    if z is None:
        return None
    main_effects = problem.term_set.main_effects
    terms = main_effects.terms
    starts = np.array([span.start for span in main_effects.full_design.spans.values()])
    cumulative_squares = np.append(0, (z * z).cumsum())
    df = np.array(
        [
            [term.count_tested_functions(size) for term in terms.values()]
            for size in (1, SCALE_TEST_BASIS_SIZE)
        ]
    )
    chi_squares = cumulative_squares[starts + df] - cumulative_squares[starts]
    p_values = chdtrc(df, chi_squares * (1 - _compute_level_leverages(problem, fit))).min(axis=0)
    alpha = SCALE_TEST_ALPHA_FACTOR / problem.rows.effective_count**0.5
    is_significant = 2 * len(terms) * p_values.min() < alpha
    if is_significant or (
        is_selected and fit.ranking.loss.skew and _has_scale_induced_effect(problem, fit, z)
    ):
        return np.array(list(terms))[p_values.argsort(kind="stable")].tolist()  # type: ignore[no-any-return]
    return None


def _compute_level_leverages(problem: Problem, fit: Fit) -> Floats:
    """Return the mean leverage h of each main effect that is a factor in the model, or else 0.

    The residuals of a fitted level are dependent: in a level of two rows they are equal in size.
    That multiplies the variance of its sum of scale scores by about `1 / (1 - h)`.
    """
    rows, terms = problem.rows, problem.term_set.main_effects.terms
    leverages = np.zeros(len(terms))
    for index, (term_id, term) in enumerate(terms.items()):
        if term_id in fit.forms and not term.is_ordered:
            span = fit.predictor.design.spans[term_id]
            edf = fit.compute_edf(rows, span)
            leverages[index] = edf / rows.effective_count
    return leverages


def _has_scale_induced_effect(problem: Problem, fit: Fit, z: Floats) -> bool:
    """Return whether a change of scale explains some effect better than a location shift does.

    Skewed scores track the sharp edge of the error density, which a larger scale moves away from
    the median. If an effect is due to that alone, the mean of `z` along it is the effect's size in
    standard errors of the median. Under a constant scale that mean is 0. The two are compared by
    likelihood ratio, with even prior odds that one of the effects is of this kind.
    """
    statistics = LinearPredictor(
        problem.term_set.main_effects.full_design, -fit.ranking.loss.skew * z
    ).to_design(fit.predictor.design)
    root_n = problem.rows.effective_count**0.5
    for term_id in fit.forms:
        coefficients = fit.predictor.get_term_coefficients(term_id)
        mean = coefficients * (root_n / fit.residuals.compute_quantile_tau())
        log_likelihood_ratio = mean.dot(statistics.get_term_coefficients(term_id) - mean / 2)
        if log_likelihood_ratio > math.log(len(fit.forms)):
            return True
    return False


def _compute_scale_z_scores(problem: Problem, fit: Fit) -> Floats | None:
    """Return a statistic for each main-effect column, standard normal under a constant scale.

    Return None if there is no term, or the residuals are degenerate.
    """
    rows, residuals = problem.rows, fit.residuals
    design = problem.term_set.main_effects.full_design
    scores = _build_scale_scores(fit)
    variance: Any = residuals.compute_mean(scores(residuals.values) ** 2) * residuals.weight_sum
    if (
        variance <= MIN_SCALE_SCORE_VARIANCE
        or fit.ranking.is_exact_fit(residuals.weight_sum)
        or not design.bases
    ):
        return None
    if problem.is_censored:
        scores = add_censored_scores(scores, residuals, fit.ranking.bandwidth)
        variance = _compute_censored_variances(problem, fit, scores, variance)
    if not rows.cluster_count:
        return rows.compute_gradient(design, fit.predictor, scores) / variance**0.5  # type: ignore[no-any-return]
    sums = rows.compute_cluster_gradients(design, fit.predictor, scores)
    return sums.sum(axis=0) / np.sqrt(np.maximum((sums * sums).sum(axis=0), variance))  # type: ignore[no-any-return]


def _compute_censored_variances(
    problem: Problem, fit: Fit, scores: ScoreFunction, uncensored_variance: float
) -> Floats:
    """Return the variance of the sum of the scale `scores` along each main-effect column.

    Near a censoring limit, a location shift mimics much of a change of scale, and the fit has
    absorbed that part. So the overall scale and the model's coefficients are projected out as
    nuisance parameters. Columns outside the working set keep `uncensored_variance`.
    """
    sample, full_design = problem.rows.sample, problem.term_set.main_effects.full_design
    design, weights = Design(fit.working_design.main_effects), sample.weights
    scale_scores = fit.predictor.compute_scores(sample, scores)
    location_scores = fit.predictor.compute_scores(sample, fit.ranking.scores)
    scale_gram = design.compute_gram(sample, weights * scale_scores**2)
    cross_gram = design.compute_gram(sample, weights * (scale_scores * location_scores))
    location_gram = design.compute_gram(sample, weights * location_scores**2)

    fitted, model_indices = design.find_common_columns(fit.predictor.design)
    nuisance_covariances = np.vstack([scale_gram[0], cross_gram[fitted]])
    information = np.block(
        [
            [scale_gram[:1, :1], cross_gram[:1, fitted]],
            [cross_gram[fitted, :1], get_submatrix(location_gram, fitted)],
        ]
    )
    location_variance = (fit.ranking.tau * fit.ranking.slope) ** 2
    information[1:, 1:] += get_submatrix(fit.penalty, model_indices) * location_variance
    coefficients = invert_matrix(information).dot(nuisance_covariances)
    remaining = scale_gram.diagonal() - (coefficients * nuisance_covariances).sum(axis=0)

    variances = np.full(full_design.size, uncensored_variance)
    full_indices, working_indices = full_design.find_common_columns(design)
    prior_variance = SCALE_TEST_PRIOR_ROWS * uncensored_variance / problem.rows.effective_count
    variances[full_indices] = np.maximum(remaining[working_indices], 0) + prior_variance
    return variances


def _build_scale_scores(fit: Fit) -> ScoreFunction:
    """Return scale scores that are centred, and uncorrelated with the fit's location scores.

    They then do not respond to a shift that the fit could absorb. They start from `e psi(e)` of the
    winsorised residuals e. A skewed psi tracks the sharp edge of the error density, so that a
    larger scale moves all the other ranks; they then start from normal scores.
    """
    location, residuals = fit.ranking.scores, fit.residuals
    nodes = location.scale * UNIT_GRID
    if fit.ranking.loss.skew:
        location_table = location(nodes)
        scale_table = NORMAL_SCORES_LOSS.build_score_function(
            residuals, fit.ranking.bandwidth, location.scale
        ).table
    else:
        levels = [SCALE_TEST_CLIP_FRACTION, 0.5, 1 - SCALE_TEST_CLIP_FRACTION]
        lower, median, upper = residuals.compute_quantiles(levels)
        nodes = np.clip(nodes, lower, upper)
        location_table = location(nodes)
        scale_table = location_table * (nodes - median) / location.scale
    scale_values = ScoreFunction(location.scale, scale_table)(residuals.values)
    location_values = ScoreFunction(location.scale, location_table)(residuals.values)
    scale_mean = residuals.compute_mean(scale_values)
    location_mean = residuals.compute_mean(location_values)
    fitted_scores = location(residuals.values)
    slope = residuals.compute_mean((scale_values - scale_mean) * fitted_scores)
    slope /= residuals.compute_mean((location_values - location_mean) * fitted_scores) or 1.0
    table = scale_table - scale_mean - slope * (location_table - location_mean)
    return ScoreFunction(location.scale, table)
