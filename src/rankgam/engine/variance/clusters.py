"""Cluster-robust variances, with a small-sample correction.

The correction follows Bell and McCaffrey (2002), applied to one linear combination of coefficients
at a time. With q a cluster's fraction of the information and h its leverage, the cluster's score
sum is divided by `sqrt(1 - h)`, and the degrees of freedom are `1 / sum(q^2 / (1 - h))`.
"""

from dataclasses import dataclass

import numpy as np

from rankgam.arrays import Floats
from rankgam.design.rows.design import Design, add_by_group
from rankgam.design.rows.sums import Rows
from rankgam.engine.solvers.fit import Fit
from rankgam.engine.solvers.quadratic import LinearCombinations

# A cluster with more leverage is interpolated, so its residuals do not show its error. A linear
# combination cannot be tested if such clusters hold most of its information.
MAX_CLUSTER_LEVERAGE = 0.95


@dataclass(frozen=True, eq=False)
class ClusterVariance:
    """The cluster-robust covariance `roots' roots` of linear combinations, in units of `tau^2`.

    `roots` has a column for each combination. One that cannot be tested has 0 `degrees_of_freedom`.
    """

    roots: Floats
    degrees_of_freedom: Floats


def estimate_cluster_variance(
    rows: Rows, fit: Fit, design: Design, combinations: LinearCombinations
) -> ClusterVariance:
    """Estimate the variance of `combinations` of the gradient over `design`, from cluster sums.

    A cluster with over `MAX_CLUSTER_LEVERAGE` contributes the pooled variance of the others. Random
    effects that span several clusters contribute their model-based variance.
    """
    ranking = fit.ranking
    sums, crossed_roots = fit.get_projection(rows).compute_cluster_gradients(
        rows, design, fit.predictor, ranking.scores, ranking.slope
    )
    sums = combinations.apply_to(sums) / ranking.tau
    fractions, leverages = _compute_cluster_leverages(rows, fit, design, combinations)
    # The sums of a coefficient outside the model are centred, as they would be if it were fitted.
    sums -= combinations.identity_mask * fractions * sums.sum(axis=0)
    is_informative = leverages < MAX_CLUSTER_LEVERAGE
    complements = 1 - np.minimum(leverages, MAX_CLUSTER_LEVERAGE)
    sums *= is_informative / np.sqrt(complements)
    informative_fraction = (fractions * is_informative).sum(axis=0)
    pooled_variances = (sums**2).sum(axis=0) / np.maximum(informative_fraction, 1e-3)
    cluster_roots = np.where(is_informative, sums, np.sqrt(fractions * pooled_variances))
    roots = np.vstack([cluster_roots, combinations.apply_to(crossed_roots)])
    df = np.maximum(1 / np.maximum((fractions**2 / complements).sum(axis=0), 1e-12), 1)
    return ClusterVariance(roots, df * (informative_fraction > 0.5))


def _compute_cluster_leverages(
    rows: Rows, fit: Fit, design: Design, combinations: LinearCombinations
) -> tuple[Floats, Floats]:
    """Return the information fractions q and leverages h, each of shape (clusters, combinations).

    h is a weighted mean of two leverages: that of the cluster's mean row, for the information
    between clusters, and about q, for the information within them.
    """
    sample, cluster_count = rows.sample, rows.cluster_count
    weights, clusters = sample.compute_hessian_weights(), sample.cluster_indices
    assert clusters is not None
    sums = design.compute_group_cross_products(sample, weights, clusters, cluster_count)
    weight_sums = sums[:, :1]
    means = sums / np.maximum(weight_sums, 1e-300)
    # The weight of each cluster's mean, once the random effects are projected out.
    projected_weights = weights * fit.get_projection(rows).project_intercept()
    mean_weights = np.maximum(np.bincount(clusters, projected_weights, cluster_count), 0)[:, None]
    square_sums = np.zeros(sums.shape)
    for batch, matrix in design.iterate_batches(sample, float):
        squares = combinations.apply_to(matrix.T) ** 2
        add_by_group(clusters[batch], weights[batch], squares, square_sums)
    squared_means = combinations.apply_to(means) ** 2
    between = mean_weights * squared_means
    within = np.maximum(square_sums - weight_sums * squared_means, 0)
    information = between + within + 1e-300
    fractions = information / information.sum(axis=0)

    # Under random slopes the best estimate of a cluster's level weighs its rows unequally.
    model_means = fit.predictor.design.compute_group_cross_products(
        sample, projected_weights, clusters, cluster_count
    )
    model_means /= np.where(mean_weights > 0, mean_weights, np.inf)
    inverse_hessian = fit.get_inverse_hessian(rows)
    mean_variances = (model_means.dot(inverse_hessian) * model_means).sum(axis=1, keepdims=True)
    between_leverages = mean_weights * mean_variances + combinations.identity_mask * fractions
    within_leverages = fractions + fit.edf / rows.effective_count
    return fractions, (between * between_leverages + within * within_leverages) / information
