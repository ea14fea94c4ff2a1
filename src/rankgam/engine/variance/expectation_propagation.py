"""Random effects under censoring, integrated out by expectation propagation (Minka 2001).

At the joint mode of the coefficients and the effects, a censored row would move its own effects
beyond its limit at little cost, which biases the slopes and the error distribution. So it is scored
under its leave-one-out predictive distribution instead, and replaced by a *site*: an uncensored row
with that score and that information. The usual fit and REML then apply to the sites.

Let V be the posterior variance of a row's random effects, over that of its error. With the weight
w, the residual e and the score g in the units of the response, its leave-one-out prediction has the
variance `v = V / (1 - w V)` and the residual `r = e + v g`.
"""

from collections.abc import Callable, Set
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from rankgam.arrays import Floats, Ints
from rankgam.design.rows.censoring import NormalComponent
from rankgam.design.rows.chunk import Chunk
from rankgam.design.rows.leverage_screen import exclude_high_leverage_rows
from rankgam.design.rows.projection import RandomEffectsProjection, compute_effect_variances
from rankgam.design.rows.scores import UNIT_GRID
from rankgam.design.rows.sums import Rows
from rankgam.engine.problem.problem import Problem
from rankgam.engine.solvers.fit import Fit
from rankgam.engine.solvers.steps import (
    measure_step,
    recentre_fit,
    refit_coefficients,
    rerank_residuals,
)
from rankgam.engine.variance.censored_information import WEIGHT_TOLERANCE, has_new_weights
from rankgam.engine.variance.reml import (
    RemlProblem,
    RemlSolution,
    apply_reml_solution,
    choose_reml_tolerance,
    minimise_reml,
    update_outlier_variances,
)
from rankgam.losses.censored import (
    MIN_CENSORED_INFORMATION,
    add_censored_scores,
    compute_normal_tail_moments,
)
from rankgam.losses.functions import Loss
from rankgam.losses.ranking import MAX_MEAN_LEVERAGE, MIN_NOISE_SCALE, compute_loo_correction
from rankgam.sparse import SparseSystem

MAX_PROPAGATION_ITERATIONS = 20
MIN_RELAXATION = 0.2
MIN_LOO_FRACTION = 1e-6  # bounds `1 - w V`, which is 0 for a row that its effects interpolate


@dataclass
class _Relaxation:
    """Aitken's relaxation of the variances' steps, which alternate in sign if they overshoot."""

    factor: float = 1.0
    last_step: Floats | None = None

    def update_factor(self, step: Floats) -> float:
        """Return the fraction of `step` to take, given how it differs from the last one."""
        if self.last_step is not None:
            change = step - self.last_step
            self.factor *= -float(self.last_step.dot(change) / (change.dot(change) + 1e-300))
            self.factor = max(self.factor, MIN_RELAXATION) if 0 < self.factor < 1 else 1.0
        self.last_step = step
        return self.factor


def propagate_expectations(
    full_problem: Problem,
    screened_ids: Set[int],
    fit: Fit,
    loss: Loss,
    tolerance: float,
) -> tuple[Problem, Problem, Fit]:
    """Return the full problem and the screened problem, both with sites, and a fit under `loss`.

    The fit is of the screened problem, which excludes the rows of high leverage in `screened_ids`.
    The sites, the variances and the coefficients are updated in turn, until the variances have
    converged and a step's chi-square size is below `tolerance`.
    """
    problem, working_design = full_problem.exclude_screened_rows(screened_ids), fit.working_design
    # New sites invalidate the Gram matrix, so the terms outside the model are left out of it.
    fit = replace(fit, working_design=problem.term_set.build_full_design(fit.forms))
    fit = refit_coefficients(problem, fit, loss, tolerance)
    relaxation = _Relaxation()
    for _ in range(MAX_PROPAGATION_ITERATIONS):
        previous = fit.predictor.coefficients
        full_problem = full_problem.map_chunks(_build_loo_update(problem.rows, fit, screened_ids))
        problem = full_problem.exclude_screened_rows(screened_ids)
        error_scale, normal = _estimate_normal_errors(problem.rows, fit)
        full_problem = full_problem.map_chunks(partial(replace, normal_errors=normal))
        problem = full_problem.exclude_screened_rows(screened_ids)
        fit = recentre_fit(problem, fit)
        error_centre = fit.ranking.scores.find_root()
        fit = rerank_residuals(problem, fit, loss)
        set_sites = _build_site_update(
            problem, fit, error_centre, error_scale, min(tolerance, WEIGHT_TOLERANCE)
        )
        rows = full_problem.rows.map_chunks(set_sites)
        full_problem = replace(full_problem, rows=rows.persist_chunks())
        problem = full_problem.exclude_screened_rows(screened_ids)
        fit, is_at_optimum = _update_variances(problem, fit, error_scale, tolerance, relaxation)
        fit = refit_coefficients(problem, fit, loss, tolerance)
        if is_at_optimum and measure_step(problem.rows, fit, previous) < tolerance:
            break
    return full_problem, problem, replace(fit, working_design=working_design)


def compute_loo_offsets(fit: Fit, chunk: Chunk, leverages: Floats | float) -> Floats:
    """Return what is added to the response of `chunk` for leave-one-out residuals under `fit`.

    With the leverage h it is `h / (1 - h) psi(e) / gamma`, where gamma is the mean slope of the
    score function psi. In a chunk with sites, `leverages` must be their mean.
    """
    predictor, ranking = fit.predictor, fit.ranking
    if chunk.leverage_offsets is None:
        offsets: Floats | float = 0.0
        scores = predictor.compute_scores(chunk, ranking.scores)
    else:
        offsets = chunk.leverage_offsets
        scores = ranking.scores(predictor.compute_standardised_residuals(chunk))
    corrections = compute_loo_correction(scores, leverages, ranking.slope)
    return offsets + chunk.multiply_by_scales(corrections)


def _compute_scale_ratios(loo_variances: Floats, mean_leverage: float) -> Floats:
    """Return the scale of a leave-one-out residual at `mean_leverage`, over that of each row's."""
    return ((1 + loo_variances) * (1 - mean_leverage)) ** -0.5


def _compute_loo_variances(system: SparseSystem, blocks: Ints, chunk: Chunk) -> Floats:
    """Return v for the random effects of `chunk`, each column of which is in one of `blocks`.

    It is summed over the blocks of `system`, in each of which the other effects are taken as known.
    """
    indices, multipliers = chunk.get_effect_arrays()
    totals = np.zeros(len(chunk))
    for columns in blocks == np.unique(blocks)[:, None]:
        variances = compute_effect_variances(
            system.get_block_inverse_entries, indices[:, columns], multipliers[:, columns]
        )
        if chunk.sampling_weights is not None:
            variances *= chunk.sampling_weights
        variances = chunk.divide_by_scales(variances)
        leverages = chunk.scale_by_information(variances) * (chunk.weights > 0)
        totals += variances / np.maximum(1 - leverages, MIN_LOO_FRACTION)
    return totals


def _compute_loo_information(chunk: Chunk) -> Floats:
    """Return the variance of each row's score, over that of its error: `w / (1 + w v)`."""
    weights = chunk.scale_by_information(np.ones(len(chunk)))
    return weights if chunk.loo_variances is None else weights / (1 + weights * chunk.loo_variances)


def _build_loo_update(rows: Rows, fit: Fit, screened_ids: Set[int]) -> Callable[[Chunk], Chunk]:
    """Return a function that sets `loo_variances`, `loo_offsets` and `leverage_offsets`.

    The coefficients are taken to add the same variance to every row's v.
    """
    predictor, scores, slope = fit.predictor, fit.ranking.scores, fit.ranking.slope
    projection = fit.get_projection(rows)
    assert isinstance(projection, RandomEffectsProjection)
    system, root = projection.system, scores.find_root()
    blocks = projection.products.block_indices[rows.sample.get_effect_arrays()[0][0]]
    information = rows.sample.weights.dot(_compute_loo_information(rows.sample))
    fixed_variance = min(fit.edf / information, MAX_MEAN_LEVERAGE / (1 - MAX_MEAN_LEVERAGE))
    mean_leverage = min(fit.mean_leverage, MAX_MEAN_LEVERAGE)
    nodes = scores.scale * UNIT_GRID
    loo_nodes = nodes + compute_loo_correction(scores(nodes), mean_leverage, slope)
    loo_nodes = np.maximum.accumulate(loo_nodes)  # redescending scores could make them fall

    def set_loo_fields(chunk: Chunk) -> Chunk:
        screened = exclude_high_leverage_rows(chunk, screened_ids)
        variances = _compute_loo_variances(system, blocks, screened) + fixed_variance
        residuals = predictor.compute_residuals(chunk)
        offsets = variances * predictor.compute_scores(chunk, scores) / slope
        offsets *= screened.weights > 0
        ratios = _compute_scale_ratios(variances, mean_leverage)
        standardised = np.interp(root + ratios * (residuals + offsets - root), loo_nodes, nodes)
        return replace(
            chunk,
            loo_variances=variances,
            loo_offsets=chunk.multiply_by_scales(offsets),
            leverage_offsets=chunk.multiply_by_scales(standardised - residuals),
        )

    return set_loo_fields


def _estimate_normal_errors(rows: Rows, fit: Fit) -> tuple[float, NormalComponent]:
    """Return the scale of the errors, and the normal part of the standardised residuals.

    At that scale the squared scores sum to their leave-one-out information. Unlike tau, it does not
    depend on the tail that censoring hides. The part's fraction is the mean of `v / (1 + v)`.
    """
    predictor, scores = fit.predictor, fit.ranking.scores

    def sum_chunk(chunk: Chunk) -> Floats:
        variances = chunk.loo_variances
        assert variances is not None
        squares = predictor.compute_scores(chunk, scores) ** 2
        summands = squares, _compute_loo_information(chunk), variances / (1 + variances)
        return np.stack(summands) @ chunk.weights

    row_count = rows.effective_count
    square_sum, information, fraction_sum = rows.sum_chunks(sum_chunk).tolist()
    scale = (square_sum / information) ** 0.5 / fit.ranking.slope
    scale = max(scale, MIN_NOISE_SCALE * row_count**0.5)
    return scale, NormalComponent(
        fraction_sum / row_count,
        scores.find_root(),
        scale * (1 - min(fit.mean_leverage, MAX_MEAN_LEVERAGE)) ** 0.5,
    )


def _build_site_update(
    problem: Problem, fit: Fit, error_centre: float, error_scale: float, weight_tolerance: float
) -> Callable[[Chunk], Chunk]:
    """Return a function that sets `site_offsets` and `information_fractions` under `fit`.

    A censored row's score is the mean over the residuals beyond r. The effects, which are normal,
    make up the fraction `v / (1 + v)` of r's variance. So that fraction of the score is for normal
    errors of `error_scale`, and the rest for their estimated distribution. Both are placed at the
    fitted `error_centre`, because the estimate's own centre moves with the tail that is hidden.
    The weights are kept if their relative change is below `weight_tolerance`.
    """
    predictor, slope = fit.predictor, fit.ranking.slope
    scores = add_censored_scores(fit.ranking.scores, fit.residuals, fit.ranking.bandwidth)
    assert scores.site_scores is not None
    shift, site_slope = scores.find_root() - error_centre, scores.site_scores.slope / slope
    mean_leverage = min(fit.mean_leverage, MAX_MEAN_LEVERAGE)
    mean_score = fit.residuals.compute_mean(scores(fit.residuals.values))

    def set_sites(chunk: Chunk, updates_weights: bool) -> Chunk:
        variances, sides = chunk.loo_variances, chunk.censoring
        assert variances is not None
        assert sides is not None
        assert chunk.loo_offsets is not None
        loo = predictor.compute_residuals(chunk) + chunk.divide_by_scales(chunk.loo_offsets)
        loo -= error_centre
        loo_scales = error_scale * np.sqrt(1 + variances)
        means, slopes = compute_normal_tail_moments(sides * loo / loo_scales)
        normal = sides * loo_scales * means / (1 + variances)
        estimated = scores(predictor.compute_standardised_residuals(chunk) + shift, sides)
        # A score of the wrong sign would move a site of tiny weight without bound.
        estimated = sides * np.maximum(sides * (estimated - mean_score), 0) / slope
        estimated *= _compute_scale_ratios(variances, mean_leverage)
        row_scores = (variances * normal + estimated) / (1 + variances)
        weights = chunk.information_fractions
        if updates_weights or weights is None:
            slopes = np.where(sides, np.maximum(slopes, MIN_CENSORED_INFORMATION), 1)
            weights = slopes / (1 + variances * (1 - slopes))
        offsets = row_scores * (variances + 1 / (site_slope * weights)) - loo
        site_offsets = chunk.multiply_by_scales(np.where(sides, offsets, 0))
        return replace(chunk, information_fractions=weights, site_offsets=site_offsets)

    sample = problem.rows.sample
    has_changed = has_new_weights(sample, set_sites(sample, True), weight_tolerance)
    return partial(set_sites, updates_weights=has_changed or sample.site_offsets is None)


def _update_variances(
    problem: Problem, fit: Fit, error_scale: float, tolerance: float, relaxation: _Relaxation
) -> tuple[Fit, bool]:
    """Return `fit` at the REML estimates for its sites, and whether it was there already."""
    rows, sample = problem.rows, problem.rows.sample
    projection = fit.get_projection(rows)
    assert isinstance(projection, RandomEffectsProjection)
    residual_df = max(rows.effective_count - fit.edf - fit.random_effects_edf, 1)
    mean_scale = float(sample.multiply_by_scales(sample.weights).sum()) / rows.effective_count
    reml_problem = replace(
        RemlProblem.from_fit(rows, fit), sum_of_squares=residual_df * mean_scale * error_scale**2
    )
    initial = RemlSolution(reml_problem, projection)
    reml_tolerance = choose_reml_tolerance(tolerance)
    # The sites hold only near the present variances, so they are renewed after one step.
    optimum = minimise_reml(initial, reml_tolerance, max_steps=1)
    if optimum is not initial:
        parameters = initial.prior.parameters
        step = optimum.prior.parameters - parameters
        if (factor := relaxation.update_factor(step)) < 1:
            optimum = optimum.with_prior(initial.prior.with_parameters(parameters + factor * step))
    else:  # under too small a common variance, ordinary groups would be outlying
        optimum = minimise_reml(update_outlier_variances(initial), reml_tolerance, max_steps=1)
    fit = apply_reml_solution(problem, fit, optimum, optimum.compute_parameter_covariance())
    return fit, optimum is initial
