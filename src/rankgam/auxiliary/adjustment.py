"""The adjustment of forced terms for confounding by the terms that the model omits.

Many columns that are each too weak to be selected can together confound a forced term. So its
estimate takes one ridge step on all of them, while they stay out of the model.
"""

import numpy as np

from rankgam.arrays import Floats, Ints
from rankgam.design.rows.design import Design
from rankgam.design.rows.linear_predictor import LinearPredictor
from rankgam.engine.problem.problem import Problem
from rankgam.engine.problem.term_set import MAX_FULL_GRAM_SIZE
from rankgam.engine.solvers.fit import Fit
from rankgam.matrices import get_submatrix, invert_matrix

# The omitted basis functions fall into three classes: a term's linear component or levels, and each
# of its two smoothest nonlinear functions. The estimated mean square effect of a class is raised by
# this many of its standard errors.
OMITTED_EFFECT_MARGINS = (0.4, -0.6, -0.6)
MAX_ADJUSTED_TERMS_PER_ROW = 5  # with more, a ridge step cannot distinguish their sum from noise
# The weight of squared bias against variance: bias lowers an interval's coverage, whereas variance
# only widens it.
ADJUSTMENT_BIAS_WEIGHT = 1.5
MAX_ADJUSTMENT_DF_FRACTION = 0.9  # of the residual degrees of freedom
MIN_UNEXPLAINED_FRACTION = 0.5  # of the error variance: one step is not trusted to explain more
# With many rows for each omitted basis function, adjusting adds little variance. So the odds of the
# shrinkage factor are at least this multiple of that ratio.
MIN_ADJUSTMENT_ODDS_FACTOR = 0.2


def estimate_adjustment(
    problem: Problem, fit: Fit, covariance: Floats, inverse_hessian: Floats
) -> tuple[LinearPredictor, Floats]:
    """Return the change to `fit.predictor` that adjusts the forced terms, and the new covariance.

    `covariance` and `inverse_hessian` are those of the unadjusted coefficients. The change is zero
    if no term is forced, nothing is omitted, there are too many terms, or the fit is exact.
    """
    rows, model_design, forced_ids = problem.rows, fit.predictor.design, problem.term_set.forced_ids
    row_count, ranking = rows.effective_count, fit.ranking
    no_change = LinearPredictor(model_design, np.zeros(model_design.size))
    max_terms = min(MAX_ADJUSTED_TERMS_PER_ROW * row_count, MAX_FULL_GRAM_SIZE)
    if not forced_ids or len(problem.term_set.terms) > max_terms or ranking.is_exact_fit(row_count):
        return no_change, covariance
    design, classes = _build_extended_design(problem, fit)
    fitted, omitted = design.find_column_indices(model_design), (classes >= 0).nonzero()[0]
    if not len(omitted):
        return no_change, covariance

    # Project the model's columns out of the omitted columns' Gram matrix and scores.
    projection = fit.get_projection(rows)
    gram = projection.compute_weighted_gram(design, rows.sample.compute_hessian_weights())
    gradient = projection.compute_gradient(design, fit.predictor, ranking.scores, ranking.slope)
    loadings = inverse_hessian.dot(gram[np.ix_(fitted, omitted)])
    information = get_submatrix(gram, omitted) - gram[np.ix_(omitted, fitted)].dot(loadings)
    penalised_gradient = gradient[fitted] - fit.penalty.dot(fit.predictor.coefficients)
    scores = (gradient[omitted] - penalised_gradient.dot(loadings)) / ranking.tau

    spans = [model_design.spans[term_id] for term_id in forced_ids]
    squares = rows.get_sample_size() * loadings**2 / inverse_hessian.diagonal()[:, None]
    term_squares = np.array([squares[span].mean(axis=0) for span in spans])
    df = max(row_count - fit.edf, 1)
    ridge = _choose_ridge(information, classes[omitted], term_squares, scores**2, row_count, df)
    ridge_inverse = invert_matrix(information + np.diag(ridge))

    # The model's other coefficients move to their optimum given the adjusted forced ones.
    forced = np.concatenate([np.arange(span.start, span.stop) for span in spans])
    forced_block = get_submatrix(inverse_hessian, forced)
    propagation = inverse_hessian[:, forced].dot(invert_matrix(forced_block))
    sensitivities = loadings[forced].dot(ridge_inverse)
    change = -ranking.tau * propagation.dot(sensitivities.dot(scores))

    unadjusted = get_submatrix(covariance, forced)
    taus = np.sqrt(unadjusted.diagonal() / forced_block.diagonal())  # with the design effects
    step_covariance = sensitivities.dot(information).dot(sensitivities.T)
    adjusted = unadjusted + taus[:, None] * step_covariance * taus
    # The variance that the omitted terms explain no longer counts as error variance.
    smoother, estimates = ridge_inverse.dot(information), ridge_inverse.dot(scores)
    remaining_df = df - (2 * np.trace(smoother) - np.vdot(smoother, smoother.T))
    explained = estimates.dot(2 * scores - information.dot(estimates))
    adjusted *= max(df - explained, MIN_UNEXPLAINED_FRACTION * remaining_df) / remaining_df
    added_covariance = propagation.dot(adjusted - unadjusted).dot(propagation.T)
    return LinearPredictor(model_design, change), covariance + added_covariance


def _build_extended_design(problem: Problem, fit: Fit) -> tuple[Design, Ints]:
    """Return the model's design extended by every term's leading basis functions.

    Also return each column's class: its index in `OMITTED_EFFECT_MARGINS`, or -1 if it is fitted.
    """
    terms = {k: t for k, t in problem.term_set.terms.items() if k in fit.forms or not t.parents}
    function_count = min(MAX_FULL_GRAM_SIZE // len(terms), len(OMITTED_EFFECT_MARGINS))
    coordinates, classes = {}, [-1]
    for term_id, term in terms.items():
        fitted_size = len(fit.predictor.get_term_coefficients(term_id))
        allowed_size = term.count_coefficients(term.allowed_components)
        size = max(min(term.count_tested_functions(function_count), allowed_size), fitted_size)
        if term.parents:
            coordinates[term_id] = term.get_coordinates(fit.structure[term_id])
        else:
            coordinates[term_id] = np.arange(size)
        classes += [-1] * fitted_size
        classes += [index if term.has_linear else 0 for index in range(fitted_size, size)]
    bases = {term_id: term.basis for term_id, term in terms.items()}
    return Design(bases, coordinates), np.array(classes)


def _choose_ridge(
    information: Floats,
    classes: Ints,
    term_squares: Floats,
    response_squares: Floats,
    row_count: float,
    residual_df: float,
) -> Floats:
    """Return the ridge penalty of each omitted column that minimises the mean squared error.

    This assumes that omitted columns have similar effects on a forced term and on the response.
    `term_squares` (a row for each forced term) and `response_squares` are their squared scores,
    whose mean is the diagonal of `information` if there are no such effects. With m columns of mean
    square effect k in standard errors, the bias is `k m / sqrt(n)` standard errors, and adjusting
    fully adds `m / n` to the variance. So the optimal shrinkage factor has the odds `k^2 m`.
    """
    odds = np.zeros(len(classes))
    null_squares = np.maximum(information.diagonal(), 0.0)
    for index, margin in enumerate(OMITTED_EFFECT_MARGINS):
        columns = (classes == index).nonzero()[0]
        if not len(columns):
            continue
        trace = null_squares[columns].sum()
        squared_norm = (get_submatrix(information, columns) ** 2).sum() + 1e-300
        term_sum = term_squares[:, columns].sum(axis=1).max()
        excess = (term_sum + response_squares[columns].sum()) / 2 - trace
        mean_square = max(max(excess / squared_norm, 0) + margin * (2 / squared_norm) ** 0.5, 0)
        odds[columns] = ADJUSTMENT_BIAS_WEIGHT * mean_square**2 * trace * row_count
    odds = np.maximum(odds, MIN_ADJUSTMENT_ODDS_FACTOR * row_count / len(classes))
    factors = odds / (1 + odds)
    factors *= min(MAX_ADJUSTMENT_DF_FRACTION * residual_df / factors.sum(), 1 - 1e-6)
    return row_count * (1 - factors) / factors
