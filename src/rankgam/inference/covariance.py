"""The covariance of the coefficients, and its degrees of freedom."""

from dataclasses import dataclass

import numpy as np

from rankgam.arrays import Floats
from rankgam.design.rows.chunk import Chunk
from rankgam.engine.solvers.quadratic import LinearCombinations
from rankgam.engine.variance.censored_information import compute_information_loss_root
from rankgam.engine.variance.clusters import estimate_cluster_variance
from rankgam.engine.variance.reml import compute_satterthwaite_df
from rankgam.engine.variance.scale_model import compute_row_scales
from rankgam.engine.variance.score_variance import (
    Leverage,
    compute_score_variance,
    has_iid_scores,
    is_clustered,
)
from rankgam.matrices import compute_cholesky_root, get_submatrix, invert_matrix, whiten_rows
from rankgam.outcome import MethodOutcome

# A row's observed score slope gets the weight 1/2 against the expected slope when the mean of such
# slopes has a variance of one over this.
SCORE_SLOPE_PRIOR_PRECISION = 30.0
# The remaining weight keeps the Hessian positive definite where the scores are flat or decreasing.
MAX_OBSERVED_SLOPE_WEIGHT = 0.95
# If more rows than this have shown no heteroscedasticity, a sandwich would only cost time.
MAX_IID_SANDWICH_ROWS = 20_000


@dataclass(frozen=True, eq=False)
class Uncertainty:
    """The `covariance` of a fit's coefficients, and the quantities that its tests need.

    `score_variance` is the gradient's variance over the working design, or None if that is taken
    as Z'Z or comes from clusters. `residual_df` belongs to the error variance, and `coefficient_df`
    to each coefficient's design effect; it is 0 for a coefficient that cannot be tested.
    """

    covariance: Floats
    leverage: Leverage
    score_variance: Floats | None
    residual_df: float
    coefficient_df: Floats


def estimate_uncertainty(outcome: MethodOutcome, is_robust: bool) -> Uncertainty:
    """Estimate the covariance `tau^2 (H + P)^-1 (M + P) (H + P)^-1` of the coefficients.

    If `is_robust`, this is a sandwich with the Hessian H and the score variance M, times the
    correction factor of Huber (1973). Otherwise `H = M = Z'Z`, as in Theorem 3 of the published
    method. With clusters, M comes from their score sums. The penalty P in the meat accounts for
    smoothing bias.
    """
    problem, fit = outcome.problem, outcome.fit
    rows, design, ranking = problem.rows, fit.predictor.design, fit.ranking
    leverage, is_iid = Leverage.from_fit(rows, fit), has_iid_scores(problem, fit)
    is_sandwich = is_robust and not (is_iid and rows.effective_count > MAX_IID_SANDWICH_ROWS)
    inverse_hessian = leverage.inverse_hessian
    if is_sandwich:
        inverse_hessian = invert_matrix(_estimate_hessian(outcome, leverage) + fit.penalty)
    bread, loss_root = inverse_hessian, None
    if problem.is_censored:
        loss_root = compute_information_loss_root(problem, fit, inverse_hessian)
        bread = _downdate_inverse(inverse_hessian, loss_root)
    meat, score_variance = fit.get_gram(rows), None
    coefficient_df = compute_satterthwaite_df(
        rows, fit, design, LinearCombinations.from_columns(leverage.inverse_hessian)
    )
    if is_clustered(rows, fit):
        combinations = LinearCombinations.from_columns(bread)
        cluster_variance = estimate_cluster_variance(rows, fit, design, combinations)
        roots = cluster_variance.roots
        covariance = roots.T.dot(roots) + bread.dot(fit.penalty).dot(bread)
        coefficient_df = np.minimum(coefficient_df, cluster_variance.degrees_of_freedom)
    else:
        if is_sandwich and is_iid:
            meat = compute_score_variance(rows, fit, design, leverage)
        elif is_sandwich:
            score_variance = compute_score_variance(rows, fit, fit.working_design, leverage)
            meat = get_submatrix(score_variance, fit.working_design.find_column_indices(design))
        if loss_root is not None:
            meat = _apply_information_loss(meat, loss_root, inverse_hessian)
        root = whiten_rows(bread.copy(), compute_cholesky_root(meat + fit.penalty))
        covariance = root.dot(root.T)
    covariance *= ranking.tau**2

    cluster_df = rows.cluster_count - 1 if rows.cluster_count else np.inf
    residual_df = max(min(rows.effective_count - fit.edf, cluster_df), 1.0)
    if is_robust:
        # The more the score slopes vary between rows, the less certain is their mean. This costs
        # degrees of freedom (Satterthwaite), and adds variance.
        inverse_slope_df = 2 * ranking.slope_dispersion / rows.effective_count
        residual_df = max(1 / (1 / residual_df + inverse_slope_df), 1.0)
        covariance *= ranking.compute_huber_factor(fit.edf / fit.residuals.weight_sum)
    # The intercept is the residuals' centre, which can be less efficient than a rank estimate.
    excess_variance = max(ranking.loss.compute_centre_tau(fit.residuals) ** 2 - ranking.tau**2, 0)
    covariance[0, 0] += excess_variance / rows.effective_count
    covariance = (covariance + covariance.T) / 2
    return Uncertainty(covariance, leverage, score_variance, float(residual_df), coefficient_df)


def _downdate_inverse(inverse_hessian: Floats, loss_root: Floats) -> Floats:
    """Return the inverse of the Hessian less `loss_root' loss_root`, by Woodbury's identity."""
    loadings = loss_root.dot(inverse_hessian)
    capacitance = np.eye(len(loss_root)) - loadings.dot(loss_root.T)
    return inverse_hessian + loadings.T.dot(np.linalg.solve(capacitance, loadings))  # type: ignore[no-any-return]


def _apply_information_loss(meat: Floats, loss_root: Floats, inverse_hessian: Floats) -> Floats:
    """Return `meat` less the fraction that the Hessian loses in each direction of `loss_root`."""
    loadings = loss_root.dot(inverse_hessian)
    lost_fractions = (loadings * loss_root).sum(axis=1)
    directions = loss_root.T / (1 + np.sqrt(1 - lost_fractions))
    shrunk = meat - directions.dot(loadings.dot(meat))
    return shrunk - shrunk.dot(loadings.T).dot(directions.T)  # type: ignore[no-any-return]


def _sum_hessian_weights(sample: Chunk) -> float:
    """Return the sum of the Hessian weights with only the known part of the row scales applied."""
    weights = sample.multiply_by_scales(sample.compute_hessian_weights())
    return float((weights / compute_row_scales(sample, None)).sum())


def _estimate_hessian(outcome: MethodOutcome, leverage: Leverage) -> Floats:
    """Return `Z' diag(v) Z`, with v each row's observed score slope shrunk to its expected one."""
    rows, fit, scale_model = outcome.problem.rows, outcome.fit, outcome.scale_model
    predictor, scores, weights = fit.predictor, fit.ranking.scores, rows.sample.weights
    if scores.slope:  # least squares, in which all rows are known to have the same slope
        return fit.get_gram(rows)

    def compute_slopes(chunk: Chunk) -> Floats:
        """Return the observed and the expected slopes, with shape (2, rows)."""
        observed = chunk.divide_by_scales(predictor.compute_score_slopes(chunk, scores))
        expected = chunk.scale_by_information(1 / compute_row_scales(chunk, scale_model))
        return np.stack([observed, expected])

    sample_slopes = compute_slopes(rows.sample)
    # Slopes are normalised like the fit's own, which is that of an uncensored row of average scale.
    means = sample_slopes.dot(weights)[:, None] / _sum_hessian_weights(rows.sample)
    if means[0] <= 0:
        expected_weights = weights * sample_slopes[1] / means[1]
        return fit.get_projection(rows).compute_weighted_gram(predictor.design, expected_weights)
    deviations = np.subtract(*sample_slopes / means)
    slope_variance = float(weights.dot(deviations**2)) / rows.effective_count
    mean_leverage = fit.mean_leverage

    def compute_weights(chunk: Chunk, leverages: Floats | float = mean_leverage) -> Floats:
        # A row's leverage is one over the number of rows whose slopes are averaged with its own.
        # As it nears 1 the residual is near zero whatever the error, so its slope is uninformative.
        observed, expected = compute_slopes(chunk) / means
        reliabilities = 1 / (1 + SCORE_SLOPE_PRIOR_PRECISION * leverages * slope_variance)
        factors = np.minimum(reliabilities, MAX_OBSERVED_SLOPE_WEIGHT) * (1 - leverages) ** 3
        return chunk.weights * (expected + factors * (observed - expected))  # type: ignore[no-any-return]

    return fit.get_projection(rows).compute_calibrated_gram(
        predictor.design, compute_weights, compute_weights(rows.sample, leverage.hat_values)
    )
