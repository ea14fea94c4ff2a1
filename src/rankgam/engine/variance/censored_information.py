"""The information that censoring removes from a fit."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from rankgam.arrays import Floats
from rankgam.design.rows.chunk import Chunk
from rankgam.design.rows.projection import RandomEffectsProjection
from rankgam.design.rows.sums import RowValues
from rankgam.engine.problem.problem import Problem
from rankgam.engine.solvers.fit import Fit
from rankgam.engine.solvers.steps import measure_step, recentre_fit
from rankgam.engine.variance.reml import refit_with_reml
from rankgam.losses.censored import MIN_CENSORED_INFORMATION, compute_information_losses
from rankgam.losses.functions import Loss

# The information is divided into this many strata. The unknown error distribution is modelled as a
# separate location shift in each.
INFORMATION_STRATA = 16
MAX_INFORMATION_LOSS = 0.9  # as a fraction, in any direction; keeps the Hessian invertible
MAX_CENSORED_REFITS = 12
# New information fractions invalidate the Gram matrix, so a smaller relative change is ignored.
WEIGHT_TOLERANCE = 0.1


def build_weight_update(problem: Problem, fit: Fit) -> Callable[[Chunk], Chunk] | None:
    """Return a function that sets a chunk's `information_fractions` (Fisher weights) under `fit`.

    Return None if there is no censoring, or if they changed by less than `WEIGHT_TOLERANCE`.
    """
    if not problem.is_censored:
        return None
    compute_losses = _build_information_losses(problem, fit)
    sample = problem.rows.sample

    def update_weights(chunk: Chunk) -> Chunk:
        fractions = np.maximum(1 - compute_losses(chunk).sum(axis=0), MIN_CENSORED_INFORMATION)
        return replace(chunk, information_fractions=fractions)

    has_changed = has_new_weights(sample, update_weights(sample), WEIGHT_TOLERANCE)
    return update_weights if has_changed else None


def has_new_weights(old: Chunk, new: Chunk, tolerance: float) -> bool:
    """Return whether the `information_fractions` differ by more than a relative `tolerance`."""
    new_weights, old_weights = (chunk.scale_by_information(old.weights) for chunk in (new, old))
    has_changed = np.abs(new_weights - old_weights).sum() > tolerance * new_weights.sum()
    return old.information_fractions is None or bool(has_changed)


def _build_information_losses(problem: Problem, fit: Fit) -> RowValues:
    """Return a function that gives the fraction of each row's information that censoring removes.

    Its result has shape (2, rows), for the lower and the upper censoring limit.
    """
    tables = compute_information_losses(fit.ranking.scores, fit.residuals, fit.ranking.bandwidth)
    predictor, limits = fit.predictor, problem.censoring_limits

    def compute_losses(chunk: Chunk) -> Floats:
        fitted = predictor.compute_values(chunk) + chunk.get_offsets()
        losses = np.zeros((2, len(chunk)))
        for side in np.isfinite(limits).nonzero()[0]:
            losses[side] = tables[side](chunk.divide_by_scales(limits[side] - fitted))
        return losses

    return compute_losses


def refit_until_consistent(problem: Problem, fit: Fit, loss: Loss, tolerance: float) -> Fit:
    """Refit under `loss`, and with censoring repeat until the coefficients converge.

    With censoring, the estimated error distribution depends on the linear predictor, so the two are
    iterated until the chi-square size of a step is below `tolerance`.
    """
    for _ in range(MAX_CENSORED_REFITS):
        previous = fit.predictor.coefficients
        fit = refit_with_reml(problem, fit, loss, tolerance)
        if not problem.is_censored or measure_step(problem.rows, fit, previous) < tolerance:
            break
        if problem.is_heteroscedastic:
            fit = recentre_fit(problem, fit)
    return fit


def compute_information_loss_root(problem: Problem, fit: Fit, inverse_hessian: Floats) -> Floats:
    """Return B, such that estimating the error distribution subtracts `B'B` from the Hessian.

    Only the rows far from a censoring limit observe the errors in that tail, so there they can be
    compared only with each other. `B'B` is thus the between-strata sum of squares of the design,
    with any random effects projected out. B has a row for each of `INFORMATION_STRATA` and a column
    for each coefficient, and `B inverse_hessian B'` is diagonal.
    """
    design, sample = fit.predictor.design, problem.rows.sample
    compute_losses = _build_information_losses(problem, fit)
    lower_losses, upper_losses = compute_losses(sample)
    edges = np.linspace(lower_losses.min(), 1 - upper_losses.min(), INFORMATION_STRATA + 1)

    def divide_weights(chunk: Chunk) -> Floats:
        """Return the part of each row's Hessian weight in each stratum, as (strata, rows)."""
        lower, upper = compute_losses(chunk)
        spans = np.minimum(1 - upper, edges[1:, None]) - np.maximum(lower, edges[:-1, None])
        overlaps: Floats = np.maximum(spans, 0)
        if chunk.site_offsets is not None:  # whose weights are observed, and not expected
            overlaps = chunk.scale_by_information(overlaps / (overlaps.sum(axis=0) + 1e-300))
        return chunk.divide_by_scales(overlaps * chunk.weights)

    weights = divide_weights(sample)
    sums = np.array([design.compute_cross_product(sample, row) for row in weights])
    information = np.diag(sums[:, 0] + 1e-300)
    projection = fit.get_projection(problem.rows)
    if isinstance(projection, RandomEffectsProjection):
        size = projection.prior.size
        sums -= (weights @ sample.build_random_design(size)) @ projection.compute_loadings(design)
        totals = problem.rows.sum_chunks(lambda chunk: divide_weights(chunk).sum(axis=1))
        effect_sums = problem.rows.sum_chunks(
            lambda chunk: chunk.build_random_design(size).T @ divide_weights(chunk).T
        )
        information = np.diag(totals) - effect_sums.T @ projection.system.solve(effect_sums)
    # A shift of all strata is the intercept.
    sums -= np.outer(information.sum(axis=1) / information.sum(), sums.sum(axis=0))
    variances, directions = np.linalg.eigh(information)
    root = (directions / np.sqrt(np.maximum(variances, 1e-9 * variances[-1]))).T.dot(sums)
    lost_fractions, eigenvectors = np.linalg.eigh(root.dot(inverse_hessian).dot(root.T))
    shrinkage = np.sqrt(MAX_INFORMATION_LOSS / np.maximum(lost_fractions, MAX_INFORMATION_LOSS))
    return (eigenvectors * shrinkage).T.dot(root)  # type: ignore[no-any-return]
