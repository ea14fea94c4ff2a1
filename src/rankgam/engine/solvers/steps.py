"""The solver steps that take one `Fit` to the next."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from rankgam.arrays import Floats
from rankgam.design.rows.chunk import Chunk
from rankgam.design.rows.design import Design
from rankgam.design.rows.distribution import Distribution
from rankgam.design.rows.linear_predictor import LinearPredictor
from rankgam.design.rows.sums import Rows
from rankgam.design.terms.random_effects_prior import RandomEffectsPrior
from rankgam.design.terms.term import TermForm
from rankgam.engine.problem.problem import Problem, check_design_size
from rankgam.engine.solvers.bfgs import minimise_bfgs
from rankgam.engine.solvers.fit import Fit
from rankgam.engine.solvers.quadratic import Quadratic
from rankgam.losses.functions import WILCOXON_LOSS, Loss
from rankgam.losses.ranking import Ranking, build_ranking, compute_bandwidth

# A step with a smaller mean square, as a fraction of tau^2, hardly changes the residuals.
NEGLIGIBLE_STEP_VARIANCE = 0.005
MAX_BACKTRACKING_HALVINGS = 10
MAX_CENTRE_OFFSET = 3.0  # in residual scales; only a nearly exact fit leaves its centre further
# The BFGS tolerance grows by this fraction for each degree of freedom of the random effects.
TOLERANCE_PER_RANDOM_EFFECT = 0.01
# With sites, the scores are also smoothed over this many posterior standard deviations of a row's
# effects. Finer detail in the censored residuals' distribution is noise, and would feed back.
SITE_BANDWIDTH_FACTOR = 3.0


def fit_intercept(problem: Problem, loss: Loss) -> Fit:
    """Return the fit with no terms, whose intercept is the centre of the standardised response."""
    predictor = LinearPredictor(Design({}), np.zeros(1))
    residuals = problem.rows.compute_residual_distribution(predictor, 1.0)
    width = compute_bandwidth(residuals.scale, problem.rows.effective_count, problem.tie_width)
    ranking = build_ranking(loss, residuals, width, problem.is_censored)
    return Fit({}, predictor, predictor.design, ranking, residuals)


def _update_residuals(problem: Problem, fit: Fit, predictor: LinearPredictor) -> Distribution:
    """Return the residuals of `predictor`, or `fit.residuals` if the step to it is negligible.

    The second case saves a pass over the rows.
    """
    rows, design = problem.rows, fit.working_design
    if fit.is_nearly_quadratic and not problem.is_censored:
        start = fit.predictor.to_design(design).coefficients
        step = predictor.to_design(design).coefficients - start
        threshold = NEGLIGIBLE_STEP_VARIANCE * rows.effective_count * fit.ranking.tau**2
        if step.dot(rows.compute_gram(design).dot(step)) < threshold:
            return fit.residuals
    return rows.compute_residual_distribution(predictor, fit.ranking.scores.scale)


def move_fit(
    problem: Problem, fit: Fit, forms: dict[int, TermForm], target: LinearPredictor
) -> Fit:
    """Return `fit` moved to the `forms` and the coefficients of `target`, its residuals centred.

    The ranking stays frozen, and the random effects follow the step. A step beyond the trust region
    is shortened until it does not increase the penalised loss.
    """
    rows, working_design = problem.rows, fit.working_design
    projection = fit.get_projection(rows)
    current = fit.predictor.to_design(working_design)

    def build_step(end: LinearPredictor) -> LinearPredictor:
        change = end.to_design(working_design).coefficients - current.coefficients
        step = LinearPredictor(working_design, change)
        return replace(step, random_effects=projection.compute_random_effects_step(step))

    step = build_step(target)
    predictor = replace(target, random_effects=current.random_effects + step.random_effects)
    moved = replace(fit, forms=forms, predictor=predictor)
    exceeds_trust_region = _exceeds_trust_region(rows, step, fit.ranking.tau)
    if exceeds_trust_region:
        start = current.to_design(target.design)  # without the components that are dropped
        random_effects = current.random_effects + build_step(start).random_effects
        start = replace(start, random_effects=random_effects)
        predictor = _backtrack_step(rows, fit, moved.penalty, start, predictor)
    residuals = _update_residuals(problem, fit, predictor)
    if residuals is not fit.residuals:
        centre = fit.ranking.loss.compute_centre(residuals)
        predictor, residuals = predictor.with_shift(centre), residuals.with_shift(-centre)
    return replace(
        moved,
        predictor=predictor,
        residuals=residuals,
        edf=moved.compute_edf(rows),
        exceeds_trust_region=exceeds_trust_region,
    )


def _exceeds_trust_region(rows: Rows, step: LinearPredictor, tau: float) -> bool:
    """Return whether `step` moves rows by more than `tau`, and by more than one row's noise could.

    The squares of those moves, in units of `tau`, must sum to more than `2 log n`.
    """

    def sum_large_squares(chunk: Chunk) -> float:
        scales = tau if chunk.row_scales is None else tau * chunk.row_scales
        squares = (step.compute_values(chunk) / scales) ** 2
        return float(chunk.weights.dot(squares * (squares > 1)))

    # Terms that cancel on the sample may not do so on all rows. But a row outside the sample has
    # too little leverage to move far with a small step.
    is_large = step.coefficients.dot(step.coefficients) > NEGLIGIBLE_STEP_VARIANCE * tau**2
    total = rows.sum_chunks(sum_large_squares) if is_large else sum_large_squares(rows.sample)
    return total > 2 * math.log(rows.effective_count)


def _compute_penalty_gradient(
    penalty: Floats, prior: RandomEffectsPrior, joint_vector: Floats
) -> Floats:
    """Return the penalty's gradient at `joint_vector`: coefficients, then random effects."""
    coefficients, random_effects = joint_vector[: len(penalty)], joint_vector[len(penalty) :]
    return np.concatenate([penalty.dot(coefficients), prior.apply_precision(random_effects)])


def _evaluate_step(
    rows: Rows, design: Design, fit: Fit, penalty: Floats, point: Floats, step: Floats
) -> tuple[Floats, float]:
    """Return the penalised loss's negative gradient at `point + step`, and its increase.

    The loss is that of `fit.ranking`, divided by its slope so that the Hessian is about Z'Z.
    """
    predictor = LinearPredictor.from_vector(design, point)
    negative_gradient, loss_increase = rows.evaluate_step(predictor, step, fit.ranking.scores)
    penalty_gradient = _compute_penalty_gradient(penalty, fit.random_effects_prior, point)
    gradient_change = _compute_penalty_gradient(penalty, fit.random_effects_prior, step)
    penalty_increase = float(step.dot(penalty_gradient + gradient_change / 2))
    slope = fit.ranking.slope
    return (
        negative_gradient / slope - penalty_gradient - gradient_change,
        loss_increase / slope + penalty_increase,
    )


def _backtrack_step(
    rows: Rows, fit: Fit, penalty: Floats, start: LinearPredictor, target: LinearPredictor
) -> LinearPredictor:
    """Halve the step from `start` to `target` until the penalised loss on all rows does not rise.

    Returns the end of that step, or `start` after `MAX_BACKTRACKING_HALVINGS` failures.
    """
    point = start.joint_vector
    step = target.joint_vector - point
    for _ in range(MAX_BACKTRACKING_HALVINGS):
        _, increase = _evaluate_step(rows, target.design, fit, penalty, point, step)
        if increase <= 0:
            return LinearPredictor.from_vector(target.design, point + step)
        step = step / 2
    return start


def recentre_fit(problem: Problem, fit: Fit) -> Fit:
    """Return `fit` with residuals recomputed on `problem.rows`, and centred by the intercept."""
    residuals = problem.rows.compute_residual_distribution(fit.predictor, fit.ranking.scores.scale)
    centre = fit.ranking.loss.compute_centre(residuals)
    return replace(
        fit,
        predictor=fit.predictor.with_shift(centre),
        ranking=replace(fit.ranking, scores=fit.ranking.scores.with_shift(-centre)),
        residuals=residuals.with_shift(-centre),
    )


def measure_step(rows: Rows, fit: Fit, previous: Floats) -> float:
    """Return the chi-square size of the step from the `previous` coefficients to those of `fit`.

    The intercept is left out.
    """
    step = (fit.predictor.coefficients - previous)[1:]
    return float(step.dot(fit.get_gram(rows)[1:, 1:]).dot(step)) / fit.ranking.tau**2


def rerank_residuals(problem: Problem, fit: Fit, loss: Loss) -> Fit:
    """Return `fit` with a new ranking of its residuals under `loss`, and the same coefficients."""
    residuals = fit.loo_residuals if fit.random_effects_prior.components else fit.residuals
    return fit.with_calibrated_ranking(_build_next_ranking(problem, fit, loss, residuals))


def _build_next_ranking(problem: Problem, fit: Fit, loss: Loss, residuals: Distribution) -> Ranking:
    bandwidth, added_bandwidth = fit.compute_next_bandwidth(problem), 0.0
    if problem.rows.sample.loo_variances is not None:
        added_bandwidth = SITE_BANDWIDTH_FACTOR * fit.ranking.tau * fit.mean_leverage**0.5
    return build_ranking(loss, residuals, bandwidth, problem.is_censored, added_bandwidth)


def refit_coefficients(problem: Problem, fit: Fit, loss: Loss, tolerance: float) -> Fit:
    """Rank the residuals of `fit` again, and minimise `loss` plus the penalty by BFGS.

    `tolerance` bounds the chi-square size of the remaining Newton step.
    """
    if fit.exceeds_trust_region and not loss.is_convex:
        # Under redescending scores, rows that the last step left far off would have no gradient.
        fit = refit_coefficients(problem, fit, WILCOXON_LOSS, max(tolerance, 1.0))
    rows, design, penalty = problem.rows, fit.predictor.design, fit.penalty
    if fit.random_effects_prior.components:
        # Their prior is weighed against the slope, so that is estimated at the fitted residuals.
        reranked = rerank_residuals(problem, fit, loss)
    else:
        reranked = replace(fit, ranking=_build_next_ranking(problem, fit, loss, fit.loo_residuals))
    ranking, start = reranked.ranking, fit.predictor.joint_vector
    inverse_hessian = fit.get_inverse_hessian(rows)
    gradient = rows.compute_joint_gradient(design, fit.predictor, ranking.scores) / ranking.slope
    minimiser, converged = minimise_bfgs(
        partial(_evaluate_step, rows, design, reranked, penalty),
        start,
        gradient - _compute_penalty_gradient(penalty, fit.random_effects_prior, start),
        fit.get_projection(rows).build_newton_solver(design, inverse_hessian),
        tolerance * (1 + TOLERANCE_PER_RANDOM_EFFECT * fit.random_effects_edf) * ranking.tau**2,
    )
    predictor = LinearPredictor.from_vector(design, minimiser)
    fit = replace(
        fit,
        predictor=predictor,
        residuals=_update_residuals(problem, fit, predictor),
        converged=converged,
        exceeds_trust_region=False,
    )
    fit = fit.with_calibrated_ranking(ranking)
    # A rank loss does not fix the intercept, and the next scores' grid is fine only near zero.
    max_centre = MAX_CENTRE_OFFSET * max(fit.residuals.scale, problem.tie_width)
    is_centred = abs(loss.compute_centre(fit.residuals)) <= max_centre
    return fit if is_centred else recentre_fit(problem, fit)


def linearise_loss(
    problem: Problem,
    fit: Fit,
    known_gradient: tuple[Design, Floats] | None = None,
    damping: float = 1.0,
) -> Quadratic:
    """Return the least-squares approximation of the loss near `fit`, over a working set.

    `known_gradient` is a working set and the negative gradient over it, divided by the ranking's
    slope, if already computed. `damping` multiplies the Hessian, which shortens the Newton step.
    """
    rows, term_set, ranking = problem.rows, problem.term_set, fit.ranking
    n = rows.effective_count
    design, gradient = known_gradient or (term_set.full_design, None)
    if gradient is None and term_set.needs_working_set:
        full_gradient = rows.compute_gradient(design, fit.predictor, ranking.scores) / ranking.slope
        design = term_set.select_working_set(full_gradient / (ranking.tau * n**0.5), set(fit.forms))
        gradient = full_gradient[term_set.full_design.find_column_indices(design)]
    check_design_size(design)
    projection = fit.get_projection(rows)
    if gradient is None or fit.random_effects_prior.components:
        gradient = projection.compute_gradient(design, fit.predictor, ranking.scores, ranking.slope)
    gram = projection.compute_gram(design)
    if damping != 1:
        gram = damping * gram
    start = fit.predictor.to_design(design)
    return Quadratic.from_gradient(start, gram, gradient, n, max(n - fit.edf, 1), ranking.tau)
