"""The quantiles of the standardised errors, in bins of the fitted value."""

import numpy as np
from scipy.special import ndtr

from rankgam.arrays import Floats
from rankgam.design.rows.censoring import estimate_distribution
from rankgam.design.rows.distribution import Distribution
from rankgam.design.rows.sums import Rows
from rankgam.engine.problem.problem import Problem
from rankgam.engine.solvers.fit import Fit
from rankgam.engine.variance.score_variance import has_coarse_ties

ERROR_QUANTILE_LEVELS = ndtr(np.linspace(-3.5, 3.5, 71))  # evenly spaced in the normal scores
# If the errors' scale varies, so may their shape. Their quantiles are then estimated in bins of the
# fitted value, each with enough uncensored rows for that.
MIN_QUANTILE_BIN_ROWS = 80
MAX_QUANTILE_BINS = 10
# Bins are compared at these indices of ERROR_QUANTILE_LEVELS: normal scores from -1.5 to 1.5.
COMPARED_QUANTILE_LEVELS = slice(20, 51, 5)
# A cosine coefficient with a smaller mean squared z score is taken for noise, and shrunk to zero.
COSINE_SHRINKAGE_THRESHOLD = 1.5


def estimate_error_quantiles(
    problem: Problem, fit: Fit, rows: Rows, fitted: Floats, errors: Floats
) -> tuple[Floats, Floats]:
    """Return each bin's mean fitted value, and its error quantiles with shape (bins, levels).

    `fitted` and `errors` are those of `rows.sample`. There is a single bin unless the errors are
    heteroscedastic or the response has coarse ties.
    """
    sample_size, censoring = rows.get_sample_size(), rows.sample.censoring
    bin_count = 1
    if problem.is_heteroscedastic or has_coarse_ties(problem, fit):
        uncensored_count = sample_size * (1 - sum(problem.censored_fractions))
        bin_count = int(np.clip(uncensored_count / MIN_QUANTILE_BIN_ROWS, 1, MAX_QUANTILE_BINS))
    weights = rows.sample.weights * (sample_size / rows.effective_count)
    uncensored_weights = weights * (censoring is None or censoring == 0)
    bins = np.zeros(len(fitted), dtype=np.intp)
    if bin_count > 1:
        levels = np.arange(1, bin_count) / bin_count
        edges = Distribution.from_unsorted(fitted, uncensored_weights).compute_quantiles(levels)
        bins = edges.searchsorted(fitted)
    centres, quantiles = [], []
    for index in np.bincount(bins, uncensored_weights).nonzero()[0]:
        is_in_bin = bins == index
        distribution = estimate_distribution(errors, weights * is_in_bin, censoring)
        centres.append(np.average(fitted, weights=uncensored_weights * is_in_bin))
        quantiles.append(_compute_predictive_quantiles(distribution))
    if len(centres) == 1:
        return np.array(centres), np.array(quantiles)
    pooled = estimate_distribution(errors, weights, censoring)
    return np.array(centres), _shrink_quantiles(np.array(quantiles), pooled)


def _compute_predictive_quantiles(distribution: Distribution) -> Floats:
    """Return the quantiles at `ERROR_QUANTILE_LEVELS`, calibrated for a new error.

    The i-th of m errors has the plotting position `i / (m + 1)`.
    """
    count = distribution.weight_sum
    return distribution.compute_quantiles((ERROR_QUANTILE_LEVELS * (count + 1) - 0.5) / count)


def _shrink_quantiles(quantiles: Floats, pooled: Distribution) -> Floats:
    """Shrink the bins' `quantiles` towards those of the `pooled` distribution.

    The differences get a discrete cosine transform over the bins, and each coefficient is shrunk by
    a positive-part James-Stein factor. The first two, the level and the trend, are nearly always
    real, and are not shrunk.
    """
    pooled_quantiles, bin_count = _compute_predictive_quantiles(pooled), len(quantiles)
    indices = np.arange(bin_count)
    cosines = np.cos(np.pi * np.outer(indices, indices + 0.5) / bin_count)
    cosines /= np.linalg.norm(cosines, axis=1, keepdims=True)
    coefficients = cosines.dot(quantiles - pooled_quantiles)
    levels = ERROR_QUANTILE_LEVELS[COMPARED_QUANTILE_LEVELS]
    taus = np.array([pooled.compute_quantile_tau(level) for level in levels])
    standard_errors = taus * (bin_count / pooled.weight_sum) ** 0.5
    z_scores = coefficients[:, COMPARED_QUANTILE_LEVELS] / standard_errors
    mean_squares = np.maximum(np.mean(z_scores**2, axis=1), COSINE_SHRINKAGE_THRESHOLD)
    coefficients[2:] *= 1 - COSINE_SHRINKAGE_THRESHOLD / mean_squares[2:, None]
    return np.maximum.accumulate(pooled_quantiles + cosines.T.dot(coefficients), axis=1)
