"""The marginal likelihood: the first term of the criterion J.

    J = -2 log (marginal likelihood of u) - 2 log (prior odds of the set of components)

With the noise variance profiled out, adding a component with design Z and prior precision P lowers
the first term by its *evidence*,

    df log(RSS / (RSS - u'Z (Z'Z + P)^-1 Z'u)) - log det(Z'Z + P) + log det(P),

where all other components have been projected out of Z and u. A `block` is the matrix
`[[Z'Z, Z'u], [u'Z, u'u]]` after that projection. Maximising the evidence over P is REML.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import dtrtrs

from rankgam.arrays import Floats
from rankgam.compiled import kernel, kernel_helper
from rankgam.matrices import compute_cholesky_root, factor_augmented

# The strongest prior precision over the information, for a component's smoothest basis function.
MAX_PRECISION_RATIO = 2.0
LOG_LAMBDA_STEP = 0.8
MAX_LOG_LAMBDA_STEPS = 40
MIN_PENALTY_SEARCH_EVIDENCE = 1.0  # with less under the first penalty, the others are not tried
MIN_INFORMATION_FRACTION = 1e-9  # a basis function with less information left is aliased
# Prior variances over the variance of the best-informed estimate, for `estimate_diagonal_prior`.
VARIANCE_RATIO_GRID = np.exp(np.arange(-2, 26, 0.5))
FACTORS_PER_LOGARITHM = 16  # the product of this many variance ratios does not overflow


class NoiseScale(NamedTuple):
    """The residual `df` over a component's design effect, and the least credible RSS."""

    df: float
    min_rss: float


def to_chi_square(evidence: float) -> float:
    """Return the REML `evidence` for a variance as a chi-square with about the same null tail.

    The estimate of a variance leaves zero, and the evidence begins, where a chi-square passes 1.
    """
    return max(1 + evidence, 0.0)


@kernel_helper
def compute_likelihood_ratio(rss: float, reduction: float, noise: NoiseScale) -> float:
    """Return twice the log likelihood ratio of lowering `rss` by `reduction`."""
    return noise.df * math.log(max(rss, noise.min_rss) / max(rss - reduction, noise.min_rss))


@kernel
def compute_linear_evidence(block: Floats, row_count: float, noise: NoiseScale) -> float:
    """Return the chi-square of the first coordinate, and project it out of `block`'s lower half."""
    rss = block[-1, -1]
    if block[0, 0] > MIN_INFORMATION_FRACTION * row_count:
        for i in range(1, len(block)):
            for j in range(1, i + 1):
                block[i, j] -= block[i, 0] * block[j, 0] / block[0, 0]
    return compute_likelihood_ratio(rss, rss - block[-1, -1], noise)


@kernel_helper
def _compute_evidence(
    block: Floats,
    penalty: Floats,
    log_determinant: float,
    log_lambda: float,
    noise: NoiseScale,
    workspace: Floats,
) -> float:
    """Return the evidence for `block`'s last coordinates, with `P = exp(log_lambda) penalty`."""
    size, multiplier = len(penalty), math.exp(log_lambda)
    start = len(block) - 1 - size
    for i in range(size):
        for j in range(i + 1):
            workspace[i, j] = block[start + i, start + j] + multiplier * penalty[i, j]
        workspace[size, i] = block[start + size, start + i]
    complexity = factor_augmented(workspace, size) - log_determinant - size * log_lambda
    reduction = 0.0
    for i in range(size):
        reduction += workspace[size, i] ** 2
    return compute_likelihood_ratio(block[-1, -1], reduction, noise) - max(complexity, 0.0)


@kernel_helper
def _maximise_evidence(
    block: Floats,
    penalty: Floats,
    log_determinant: float,
    log_lambda: float,
    max_log_lambda: float,
    noise: NoiseScale,
    workspace: Floats,
) -> tuple[float, float]:
    """Return the local maximum of the evidence that is nearest `log_lambda`, and its location."""
    current = _compute_evidence(block, penalty, log_determinant, log_lambda, noise, workspace)
    step, following, previous = -LOG_LAMBDA_STEP, -math.inf, math.inf
    for _ in range(MAX_LOG_LAMBDA_STEPS):
        following, trial = -math.inf, log_lambda + step
        if trial <= max_log_lambda:
            following = _compute_evidence(block, penalty, log_determinant, trial, noise, workspace)
        if following > current:
            log_lambda, current, previous = trial, following, current
        elif previous == math.inf:
            step, previous = -step, following
        else:
            break
    curvature = 2 * current - following - previous
    if not 0 < curvature < math.inf:
        return current, log_lambda
    offset = (following - previous) / (2 * curvature)  # the vertex of the parabola through these
    return current + offset * (following - previous) / 4, log_lambda + step * offset


@kernel
def estimate_penalty(
    block: Floats,
    penalties: Floats,
    log_determinants: Floats,
    costs: Floats,
    row_count: float,
    noise: NoiseScale,
    workspace: Floats,
) -> tuple[float, int, float]:
    """Return the greatest evidence for `block`'s last coordinates, its penalty and its log lambda.

    The first of `penalties` is diagonal. Each has an entry in `costs`: its negative log prior odds.
    """
    size, first = penalties.shape[1], penalties[0]
    information = max(block[-1 - size, -1 - size], 1e-3 * row_count)
    upper = log_lambda = start = math.log(MAX_PRECISION_RATIO * information)
    # The evidence may have one maximum for a smooth function and one for a rough: scan all lambdas.
    best, best_index = -math.inf, 0
    while log_lambda > upper - 3 - math.log(first[-1, -1]):
        value = _compute_evidence(block, first, log_determinants[0], log_lambda, noise, workspace)
        if value > best:
            best, start = value, log_lambda
        log_lambda -= 2 * LOG_LAMBDA_STEP
    best, start = _maximise_evidence(
        block, first, log_determinants[0], start, upper, noise, workspace
    )
    # The other penalties start where they shrink the same basis function by half.
    best_log_lambda, half = start, 0
    while half < size - 1 and math.exp(start) * first[half, half] < information:
        half += 1
    for index in range(1, len(penalties) if best >= MIN_PENALTY_SEARCH_EVIDENCE else 1):
        log_lambda = min(start + math.log(first[half, half] / penalties[index, half, half]), upper)
        value, log_lambda = _maximise_evidence(
            block, penalties[index], log_determinants[index], log_lambda, upper, noise, workspace
        )
        if value - costs[index] > best:
            best, best_index, best_log_lambda = value - costs[index], index, log_lambda
    return best, best_index, best_log_lambda


@kernel
def _sum_diagonal_costs(
    multiple: float, ratios: Floats, chi_squares: Floats
) -> tuple[float, float]:
    """Return the unexplained chi-square and the complexity of independent coefficients.

    Their prior variances times their information are `multiple * ratios`.
    """
    unexplained, complexity = 0.0, 0.0
    for start in range(0, len(ratios), FACTORS_PER_LOGARITHM):
        product, stop = 1.0, min(start + FACTORS_PER_LOGARITHM, len(ratios))
        for j in range(np.uint64(start), np.uint64(stop)):
            inflation = 1 + multiple * ratios[j]
            unexplained += chi_squares[j] / inflation
            product *= inflation
        complexity += math.log(product)
    return unexplained, complexity


@kernel
def _minimise_diagonal_cost(ratios: Floats, chi_squares: Floats) -> tuple[float, int, float]:
    """Return the least total cost over multiples of the rows of `ratios`, the row and multiple."""
    least_cost, best_row, best_multiple = math.inf, 0, 0.0
    for row in range(len(ratios)):
        largest = 0.0
        for j in range(len(chi_squares)):
            largest = max(largest, ratios[row, j])
        for step in range(len(VARIANCE_RATIO_GRID)):
            multiple = VARIANCE_RATIO_GRID[step] / largest
            unexplained, complexity = _sum_diagonal_costs(multiple, ratios[row], chi_squares)
            if unexplained + complexity < least_cost:
                least_cost, best_row, best_multiple = unexplained + complexity, row, multiple
            elif complexity > least_cost:  # and it rises with the multiple
                break
    return least_cost, best_row, best_multiple


def compute_diagonal_evidence(ratios: Floats, chi_squares: Floats) -> float:
    """Return the evidence of independent coefficients.

    `ratios` are the prior variances times the information, and `chi_squares` the score statistics.
    """
    chi_squares = np.ascontiguousarray(chi_squares, float)
    costs = _sum_diagonal_costs(1.0, np.ascontiguousarray(ratios, float), chi_squares)
    return float(chi_squares.sum() - sum(costs))


def estimate_diagonal_prior(
    spectra: Floats, information: Floats, chi_squares: Floats
) -> tuple[float, int, float]:
    """Return the greatest evidence over multiples of the rows of `spectra`, the row and multiple.

    `information` and `chi_squares` describe each coefficient with its own prior removed. Treating
    them as independent gives the exact gradient of the evidence, so a fixed point solves REML, at a
    cost that is linear in their number.
    """
    chi_squares = np.ascontiguousarray(chi_squares, float)
    ratios = np.multiply(spectra, information, order="C")
    cost, row, multiple = _minimise_diagonal_cost(ratios, chi_squares)
    return float(chi_squares.sum() - cost), row, multiple


def compute_removal_cost(
    means: Floats, covariance: Floats, precisions: Floats
) -> tuple[float, float]:
    """Return the rise in the RSS if some coefficients are set to 0, and their complexity penalty.

    They have posterior `means` and `covariance`, and prior `precisions`. The penalty is the
    difference of log determinants in the evidence; this is the Savage-Dickey density ratio.
    """
    root = compute_cholesky_root(covariance)
    whitened = dtrtrs(np.asarray(root, np.float64), np.asarray(means[:, None], np.float64), trans=1)
    pivots = np.maximum(root.diagonal() ** 2 * precisions, 1e-300)
    return float((whitened[0] ** 2).sum()), max(-float(np.log(pivots).sum()), 0.0)
