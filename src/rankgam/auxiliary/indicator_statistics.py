"""The sufficient statistics of missingness indicators, and the offsets that hold their effects.

An indicator is not a column of the design. Its coefficient is an offset, and the model's terms and
random effects are projected out of its statistics.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from rankgam.arrays import Floats
from rankgam.design.rows.chunk import Chunk, build_sparse_rows
from rankgam.design.rows.projection import RandomEffectsProjection
from rankgam.design.rows.sums import Rows, compute_weighted_scores
from rankgam.engine.problem.problem import Problem
from rankgam.engine.solvers.fit import Fit
from rankgam.matrices import get_submatrix

# If the model's terms leave less of an indicator's information, it is collinear with them.
MIN_SHIFT_INFORMATION_FRACTION = 0.01

Shifts = dict[int, float]  # the coefficients of the selected indicators, by term id


@dataclass(frozen=True, eq=False)
class IndicatorStatistics:
    """The sufficient statistics of the distinct missingness indicators of some terms.

    Terms that are missing in the same rows have one indicator, and equal parts of its coefficient:
    `allocation[i, j]` is the part of indicator j that belongs to the i-th term. `loadings` regress
    the indicators on the model's design, and `information` and `scores` are those of the residuals.
    Each of `design_effects` is an estimate with its entry in `degrees_of_freedom`.
    """

    allocation: Floats
    loadings: Floats
    information: Floats
    scores: Floats
    design_effects: Floats
    degrees_of_freedom: Floats


def compute_shift_covariance(problem: Problem, fit: Fit, shifts: Shifts) -> Floats:
    """Return what estimating `shifts` adds to the covariance of all coefficients.

    The coefficients of `fit` come first, and then `shifts` in their order.
    """
    if not shifts:
        return np.zeros((fit.predictor.design.size,) * 2)
    statistics = compute_indicator_statistics(problem.rows, fit, list(shifts))
    deviations = fit.ranking.tau * np.sqrt(statistics.design_effects)
    roots = np.vstack([-statistics.loadings, statistics.allocation]) * deviations
    return roots.dot(np.linalg.pinv(statistics.information, hermitian=True)).dot(roots.T)  # type: ignore[no-any-return]


def apply_missing_shifts(shifts: Shifts, chunk: Chunk) -> Chunk:
    """Return `chunk` with each of `shifts` added to the offset where its covariate is missing."""
    indicators = _build_indicators(chunk, list(shifts))
    return add_offsets(chunk, indicators @ np.array(list(shifts.values())))


def add_offsets(chunk: Chunk, offsets: Floats) -> Chunk:
    return replace(chunk, response=chunk.response - offsets, offsets=offsets + chunk.get_offsets())


def _build_indicators(chunk: Chunk, term_ids: list[int]) -> Any:
    """Return the sparse matrix with a 1 where a row of `chunk` lacks one of `term_ids`."""
    rows = [chunk.missing_rows.get(term_id, np.arange(0)) for term_id in term_ids]
    columns = np.repeat(np.arange(len(rows)), [len(indexes) for indexes in rows])
    entries = np.ones(len(columns)), (np.concatenate(rows), columns)
    return csr_array(entries, shape=(len(chunk), len(rows)))


def compute_indicator_statistics(rows: Rows, fit: Fit, term_ids: list[int]) -> IndicatorStatistics:
    """Return the statistics of the indicators of `term_ids` that are not collinear with `fit`."""
    sample, predictor, ranking = rows.sample, fit.predictor, fit.ranking
    indicators, weights = _build_indicators(sample, term_ids), sample.compute_hessian_weights()
    joint_loadings, information = _regress_indicators(rows, fit, term_ids)

    def sum_scores(chunk: Chunk) -> Floats:
        scores = compute_weighted_scores(chunk, predictor, ranking.scores)
        return _build_indicators(chunk, term_ids).T @ scores  # type: ignore[no-any-return]

    gradient = rows.compute_joint_gradient(predictor.design, predictor, ranking.scores)
    penalty_gradient = np.append(
        fit.penalty.dot(predictor.coefficients),
        fit.random_effects_prior.apply_precision(predictor.random_effects),
    )
    scores = rows.sum_chunks(sum_scores) / ranking.slope
    scores -= (gradient / ranking.slope - penalty_gradient).dot(joint_loadings)

    overlaps = (indicators.T @ indicators).toarray()
    is_identical = (overlaps == overlaps.diagonal()) & (overlaps == overlaps.diagonal()[:, None])
    missing_weights = indicators.T @ weights
    min_weights = np.minimum(missing_weights, weights.sum() - missing_weights)
    is_estimable = information.diagonal() > MIN_SHIFT_INFORMATION_FRACTION * min_weights
    is_estimable &= min_weights > 1e-9 * weights.sum()
    kept = (is_estimable & ~np.tril(is_identical, -1).any(axis=1)).nonzero()[0]
    design_effects, df = _estimate_design_effects(rows, fit, [term_ids[index] for index in kept])
    return IndicatorStatistics(
        (is_identical / is_identical.sum(axis=0))[:, kept],
        joint_loadings[: predictor.design.size, kept],
        get_submatrix(information, kept),
        scores[kept],
        design_effects,
        df,
    )


def _regress_indicators(rows: Rows, fit: Fit, term_ids: list[int]) -> tuple[Floats, Floats]:
    """Return the penalised regression of the indicators on the design and the random effects.

    The results are its joint coefficients, a column for each indicator, and the information left.
    """
    sample, design, prior = rows.sample, fit.predictor.design, fit.random_effects_prior
    weights, projection = sample.compute_hessian_weights(), fit.get_projection(rows)
    residuals = _build_indicators(sample, term_ids).toarray(order="F")
    effects: Floats = np.empty((0, len(term_ids)))
    design_loadings: Floats = np.empty((0, design.size))
    precision_products = imbalance = effects
    if isinstance(projection, RandomEffectsProjection):

        def sum_by_effect(chunk: Chunk) -> Floats:
            weighted = _build_indicators(chunk, term_ids) * chunk.compute_hessian_weights()[:, None]
            return (chunk.build_random_design(prior.size).T @ weighted).toarray()  # type: ignore[no-any-return]

        effects = projection.system.solve(rows.sum_chunks(sum_by_effect)).astype(float)
        design_loadings = projection.compute_loadings(design)
        random_design = sample.build_random_design(prior.size)
        residuals -= random_design @ effects
        precision_products = np.column_stack(
            [prior.apply_precision(column) for column in effects.T]
        )
        # This is zero unless the rows are sampled.
        imbalance = random_design.T @ (weights[:, None] * residuals) - precision_products
    cross_products = np.column_stack(
        [design.compute_cross_product(sample, weights * column) for column in residuals.T]
    ) - design_loadings.T.dot(imbalance)
    loadings = fit.get_inverse_hessian(rows).dot(cross_products)
    information = (weights * residuals.T).dot(residuals) + effects.T.dot(precision_products)
    information -= cross_products.T.dot(loadings)
    return np.vstack([loadings, effects - design_loadings.dot(loadings)]), information


def _estimate_design_effects(rows: Rows, fit: Fit, term_ids: list[int]) -> tuple[Floats, Floats]:
    """Return each centred indicator's design effect, and the degrees of freedom of that estimate.

    It is the largest of the model-based, the sandwich and any cluster-robust estimate.
    """
    if not term_ids:
        return np.empty(0), np.empty(0)
    sample, predictor, ranking = rows.sample, fit.predictor, fit.ranking
    weights, indicators = sample.compute_hessian_weights(), _build_indicators(sample, term_ids)
    means, unit = indicators.T @ weights / weights.sum(), ranking.tau * ranking.slope

    def sum_squares(values: Floats) -> Floats:
        return (1 - 2 * means) * (indicators.T @ values) + means**2 * values.sum()  # type: ignore[no-any-return]

    variance_weights = sample.compute_variance_weights()
    squares = (predictor.compute_scores(sample, ranking.scores) / unit) ** 2
    variances = np.maximum(
        sum_squares(sample.scale_by_information(variance_weights)),
        sum_squares(variance_weights * squares),
    )
    if not (cluster_count := rows.cluster_count):
        return variances / sum_squares(weights), np.full(len(term_ids), np.inf)

    def sum_by_cluster(chunk: Chunk) -> Floats:
        """Return each cluster's scores and information, of shape (2, clusters, indicators)."""
        assert chunk.cluster_indices is not None
        centred = _build_indicators(chunk, term_ids).toarray() - means
        scores = compute_weighted_scores(chunk, predictor, ranking.scores) / unit
        return np.array([
            build_sparse_rows(chunk.cluster_indices[:, None], values[:, None], cluster_count).T
            @ centred**power
            for power, values in ((1, scores), (2, chunk.compute_hessian_weights()))
        ])  # fmt: skip

    sums, information = rows.sum_chunks(sum_by_cluster)
    fractions = information / information.sum(axis=0)
    centred_squares = (sums - fractions * sums.sum(axis=0)) ** 2
    variances = np.maximum(variances, (centred_squares / np.maximum(1 - fractions, 1e-3)).sum(0))
    return variances / sum_squares(weights), 1 / (fractions**2).sum(axis=0)
