"""The variance of the gradient when the errors are not independent and identically distributed."""

from dataclasses import dataclass

import numpy as np

from rankgam.arrays import Floats
from rankgam.design.rows.chunk import Chunk
from rankgam.design.rows.design import Design
from rankgam.design.rows.sums import Rows
from rankgam.design.terms.term import Term
from rankgam.engine.problem.problem import Problem
from rankgam.engine.solvers.fit import Fit
from rankgam.engine.solvers.quadratic import SweptQuadratic
from rankgam.engine.variance.clusters import estimate_cluster_variance
from rankgam.engine.variance.reml import compute_satterthwaite_df
from rankgam.losses.censored import MIN_CENSORED_INFORMATION
from rankgam.matrices import MAX_FLOAT64_PRODUCTS

COARSE_TIE_WIDTH = 0.5  # in units of tau: coarser ties make a score's variance depend on the row


def has_coarse_ties(problem: Problem, fit: Fit) -> bool:
    """Return whether ties in the response are wide relative to the errors."""
    return problem.tie_width >= COARSE_TIE_WIDTH * fit.ranking.tau


def has_iid_scores(problem: Problem, fit: Fit) -> bool:
    """Return whether the gradient's variance may be taken as proportional to Z'Z."""
    sample = problem.rows.sample
    return (
        sample.sampling_weights is None
        and sample.cluster_indices is None
        and not problem.is_heteroscedastic
        and not problem.is_censored
        # Heteroscedasticity that two columns cause jointly could be mistaken for an interaction.
        and not problem.term_set.interactions
        and not has_coarse_ties(problem, fit)
    )


@dataclass(frozen=True, eq=False)
class Leverage:
    """A fit's inverse penalised Hessian, and the hat matrix's diagonal for the sampled rows."""

    inverse_hessian: Floats
    hat_values: Floats

    @staticmethod
    def from_fit(rows: Rows, fit: Fit) -> Leverage:
        sample, inverse_hessian = rows.sample, fit.get_inverse_hessian(rows)
        design, average = fit.predictor.design, fit.edf / fit.residuals.weight_sum
        if _uses_sandwich_cache(rows, fit, design):
            unweighted = rows.sandwich_cache.compute_leverages(
                design, sample, inverse_hessian, fit.edf
            )
        else:
            unweighted = fit.get_projection(rows).compute_leverages(
                design, inverse_hessian, average
            )
        hat_values = sample.scale_by_information(unweighted) * (sample.weights > 0)
        if sample.sampling_weights is not None:
            hat_values = hat_values * sample.sampling_weights
        return Leverage(inverse_hessian, np.clip(sample.divide_by_scales(hat_values), 0, 1))


def _uses_sandwich_cache(rows: Rows, fit: Fit, design: Design) -> bool:
    """Return whether the sandwich of `design` is costly, and is a plain sum over all the rows."""
    is_costly = len(rows.sample) * design.size**2 > MAX_FLOAT64_PRODUCTS
    return is_costly and not rows.is_sampled and not fit.random_effects_prior.components


def is_clustered(rows: Rows, fit: Fit) -> bool:
    """Return whether cluster-robust variances apply: there are clusters, and nonzero residuals."""
    return bool(rows.cluster_count) and not _has_zero_scores(fit)


def _has_zero_scores(fit: Fit) -> bool:
    """Return whether the fit is exact, so that tau is only its lower limit and not an estimate."""
    mean_square = fit.residuals.compute_mean(fit.ranking.scores(fit.residuals.values) ** 2)
    return mean_square < 0.01 * (fit.ranking.tau * fit.ranking.slope) ** 2


def compute_design_effects(
    model: SweptQuadratic, rows: Rows, fit: Fit, score_variance: Floats | None
) -> tuple[Floats, Floats]:
    """Return each coefficient's design effect, and the degrees of freedom of that estimate.

    A design effect is a variance over its value for iid errors. Without clusters, the gradient has
    the variance `score_variance`, or Z'Z if that is None. A design effect that cannot be estimated
    has 0 degrees of freedom.
    """
    design = model.quadratic.design
    is_independent = not rows.cluster_count and not fit.random_effects_prior.components
    if score_variance is None and is_independent:
        return np.ones(design.size), np.full(design.size, np.inf)
    combinations = model.build_test_combinations()
    df = compute_satterthwaite_df(rows, fit, design, combinations)
    if is_clustered(rows, fit):
        cluster_variance = estimate_cluster_variance(rows, fit, design, combinations)
        variances = (cluster_variance.roots**2).sum(axis=0)
        df = np.minimum(cluster_variance.degrees_of_freedom, df)
    elif score_variance is not None:
        variances = combinations.compute_variances(score_variance)
    else:
        return np.ones(design.size), df
    return model.compute_variance_ratios(combinations, variances), df


def compute_term_df(term: Term, coefficient_df: Floats) -> float:
    """Return the harmonic mean of `coefficient_df` over the term's leading component.

    That is the linear component, or a factor's levels. The result is 0 if none can be tested.
    """
    leading_df = coefficient_df[: term.count_coefficients(term.leading_components)]
    if not leading_df.any():
        return 0.0
    return 1 / max(float(np.mean(1 / np.maximum(leading_df, 1))), 1e-12)


def compute_score_variance(rows: Rows, fit: Fit, design: Design, leverage: Leverage) -> Floats:
    """Return the heteroscedasticity-consistent variance of `Z' scores`, for the Z of `design`.

    This is the meat of the sandwich, scaled so that it is Z'Z for iid errors. A row with leverage h
    has a squared score that is too small by the fraction h, and is uninformative as h nears 1. So
    its variance is `(1 - h)^2` times that square, plus `1 - (1 - h)^3` times the average variance.
    """
    sample, projection = rows.sample, fit.get_projection(rows)
    if _has_zero_scores(fit):
        weights = sample.scale_by_information(sample.compute_variance_weights())
        return projection.compute_weighted_gram(design, weights)
    predictor, scores = fit.predictor, fit.ranking.scores
    average_variance = (fit.ranking.tau * fit.ranking.slope) ** 2
    mean_leverage = min(fit.mean_leverage, 1.0)

    def compute_variances(chunk: Chunk, leverages: Floats | float = mean_leverage) -> Floats:
        squares = predictor.compute_scores(chunk, scores) ** 2 / average_variance
        if chunk.information_fractions is not None:
            # A row far beyond a censoring limit is assumed to have the minimum information.
            is_at_minimum = chunk.information_fractions <= MIN_CENSORED_INFORMATION
            squares += MIN_CENSORED_INFORMATION * is_at_minimum
        complements = 1 - leverages
        pooled = chunk.scale_by_information(np.asarray(1 - complements**3))
        return chunk.compute_variance_weights() * (squares * complements**2 + pooled)

    sample_variances = compute_variances(sample, leverage.hat_values)
    if _uses_sandwich_cache(rows, fit, design):
        return rows.sandwich_cache.compute_meat(design, sample, sample_variances)
    return projection.compute_calibrated_gram(design, compute_variances, sample_variances)
