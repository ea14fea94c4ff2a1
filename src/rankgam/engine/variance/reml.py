"""REML estimates of the variance parameters of random effects.

REML is applied to the least-squares problem that approximates the loss near a fit. Let Z and U be
the designs of the terms and of the random effects, W the row weights, P the terms' penalty and S
the prior precision of the random effects. With R the minimum penalised sum of squares, on d degrees
of freedom, the criterion is

    d log R + log det(U'WU + S) - log det(S) + log det(G + P)

where G is Z'WZ with the random effects projected out. It is minimised by the average information
algorithm (Gilmour, Thompson and Cullis 1995).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri, fdtrc, stdtrit

from rankgam.arrays import Floats, Ints
from rankgam.design.rows.cross_products import CrossProducts
from rankgam.design.rows.design import Design
from rankgam.design.rows.linear_predictor import LinearPredictor
from rankgam.design.rows.projection import (
    RandomEffectsProjection,
    compute_banded_trace,
    multiply_vector,
)
from rankgam.design.rows.sums import Rows
from rankgam.design.terms.random_effects import GroupEffect
from rankgam.design.terms.random_effects_prior import RandomEffectsPrior, multiply_symmetric_banded
from rankgam.engine.problem.problem import Problem
from rankgam.engine.solvers.fit import Fit
from rankgam.engine.solvers.quadratic import LinearCombinations
from rankgam.engine.solvers.steps import recentre_fit, refit_coefficients
from rankgam.losses.functions import Loss
from rankgam.losses.ranking import MIN_NOISE_SCALE
from rankgam.matrices import (
    choose_float_dtype,
    compute_cholesky_root,
    get_submatrix,
    invert_matrix,
    invert_with_pivots,
    whiten_rows,
)

MAX_REML_STEPS = 25
MAX_REML_HALVINGS = 4
MAX_REML_REFITS = 8
MAX_REML_STEP_SIZE = 2.0  # in any one parameter, most of which are log variances
INFORMATION_CG_TOLERANCE = 1e-4  # an information matrix needs only two digits
# A parameter whose estimate has less variance than this costs no degrees of freedom.
NEGLIGIBLE_PARAMETER_VARIANCE = 0.01
OUTLYING_GROUP_ALPHA = 0.01  # the family-wise significance level of the test for outlying groups
MIN_OUTLYING_GROUP_ROWS = 3  # with fewer rows, one outlier can be a group's median
MIN_OUTLYING_RELIABILITY = 1e-7  # the unshrunk estimate of a group with less is rounding error
# Outlier variances are updated only if one grows by this factor, and are never lowered.
MIN_OUTLYING_VARIANCE_GROWTH = 3.0
MAD_EFFICIENCY = 0.37  # of the median absolute deviation, as an estimate of a normal scale


class RemlTolerance(NamedTuple):
    """REML has converged when a step would lower the criterion by less than `gain`, or move no
    parameter by `step`."""

    gain: float
    step: float


# For the final fit, for a comparison of two criteria, and for a fit that only guides selection.
FINAL_REML_TOLERANCE = RemlTolerance(0.02, 0.03)
COMPARISON_REML_TOLERANCE = RemlTolerance(0.3, 0.03)
SELECTION_REML_TOLERANCE = RemlTolerance(0.3, 0.25)


@dataclass(frozen=True, eq=False)
class RemlProblem:
    """The least-squares problem that approximates the loss near `fit`.

    `gradient` is the negative gradient at `start`, in the coefficients and then the random effects,
    and `sum_of_squares` is that of the working residuals. Only the coefficients at `active_indices`
    are estimated, under `penalty`; the others are zero.
    """

    fit: Fit
    start: LinearPredictor
    gradient: Floats
    sum_of_squares: float
    penalty: Floats
    active_indices: Ints

    @staticmethod
    def from_fit(rows: Rows, fit: Fit, design: Design | None = None) -> RemlProblem:
        """Return the problem in the fit's coefficients, under its own penalty.

        With a `design`, the fit's other coefficients are held fixed, and new ones are inactive.
        """
        predictor, residuals, sample = fit.predictor, fit.residuals, rows.sample
        scores, slope = fit.ranking.scores, fit.ranking.slope
        design = design or predictor.design
        gradient = rows.compute_joint_gradient(design, predictor, scores) / slope
        sum_of_squares = residuals.compute_mean(scores(residuals.values) ** 2)
        sum_of_squares *= residuals.weight_sum
        if sample.row_scales is not None:  # match the rows' weights in the Hessian
            row_squares = sample.weights * predictor.compute_scores(sample, scores) ** 2 + 1e-300
            sum_of_squares *= row_squares.dot(sample.row_scales) / row_squares.sum()
        min_sum_of_squares = (MIN_NOISE_SCALE * residuals.weight_sum) ** 2
        sum_of_squares = max(sum_of_squares / slope**2, min_sum_of_squares)
        active, fitted = design.find_common_columns(predictor.design)
        penalty = fit.penalty
        if design is not predictor.design:
            penalty = np.zeros((design.size, design.size))
            penalty[np.ix_(active, active)] = get_submatrix(fit.penalty, fitted)
        start = predictor.to_design(design)
        return RemlProblem(fit, start, gradient, sum_of_squares, penalty, active)

    def shift_start(self, products: CrossProducts, random_step: Floats) -> RemlProblem:
        """Return the same problem, stated at `start` with `random_step` added to its effects."""
        design = self.start.design
        change = np.append(
            multiply_vector(products.get_cross_product(design).T, random_step),
            products.random_gram @ random_step,
        )
        reduction = random_step.dot((2 * self.gradient - change)[design.size :])
        return replace(
            self,
            start=replace(self.start, random_effects=self.start.random_effects + random_step),
            gradient=self.gradient - change,
            sum_of_squares=self.sum_of_squares - float(reduction),
        )


class RemlSolution:
    """The solution of the mixed-model equations of `problem`, under the prior of `projection`.

    `linear_predictor` holds the estimates and `criterion` the REML criterion. `inverse_hessian` is
    `(G + P)^-1` and `loadings` is `(U'WU + S)^-1 U'WZ`, both for the kept coefficients.
    """

    def __init__(self, problem: RemlProblem, projection: RandomEffectsProjection) -> None:
        self.problem = problem
        self.projection = projection
        self.prior = prior = projection.prior
        start, kept = problem.start, problem.active_indices
        size = start.design.size
        loadings = projection.compute_loadings(start.design)
        gram = projection.compute_gram(start.design)

        # Eliminate the random effects, which leaves a quadratic in the coefficients.
        penalty_gradient = prior.apply_precision(start.random_effects)
        random_gradient = problem.gradient[size:] - penalty_gradient
        random_step = projection.system.solve(random_gradient[:, None])[:, 0]
        cross = projection.products.get_cross_product(start.design)
        gradient = problem.gradient[:size] - multiply_vector(cross.T, random_step)
        cross_product = gradient + gram.dot(start.coefficients)
        total_squares = problem.sum_of_squares + start.random_effects.dot(penalty_gradient)
        total_squares -= random_gradient.dot(random_step)
        total_squares += start.coefficients.dot(gradient + cross_product)

        self._gram, self._cross_product = gram, cross_product
        hessian: Floats = gram + problem.penalty
        self.loadings = loadings
        if len(kept) != size:
            hessian = get_submatrix(hessian, kept)
            self.loadings = loadings.take(kept, axis=1)
        self.inverse_hessian, pivots = invert_with_pivots(hessian)
        coefficients = np.zeros(size)
        coefficients[kept] = self.inverse_hessian.dot(cross_product[kept])
        induced_step = -multiply_vector(loadings, coefficients - start.coefficients)
        random_effects = start.random_effects + random_step + induced_step
        self.linear_predictor = LinearPredictor(start.design, coefficients, random_effects)

        self.residual_df = max(problem.fit.residuals.weight_sum - 1 - len(problem.fit.forms), 1)
        rss = max(total_squares - cross_product.dot(coefficients), 1e-6 * problem.sum_of_squares)
        self.error_variance = rss / self.residual_df
        self.criterion = float(
            self.residual_df * math.log(self.error_variance)
            + projection.system.log_determinant
            - 2 * np.log(prior.precision_root[0]).sum()
            + 2 * np.log(pivots).sum()
        )

    def with_prior(self, prior: RandomEffectsPrior) -> RemlSolution:
        """Return the solution of the same problem under `prior`."""
        projection = RandomEffectsProjection(self.projection.products, prior, self.projection)
        return RemlSolution(self.problem, projection)

    def compute_partial_block(self, span: slice) -> Floats:
        """Return `[[Z'Z, Z'u], [u'Z, u'u]]` for the inactive coefficients in `span`, with the
        active ones and the random effects projected out."""
        cross = self._gram[span][:, self.problem.active_indices]
        block = np.empty((len(cross) + 1,) * 2)
        block[:-1, :-1] = self._gram[span, span] - cross @ self.inverse_hessian @ cross.T
        scores = self._cross_product[span] - self._gram[span] @ self.linear_predictor.coefficients
        block[-1, :-1] = block[:-1, -1] = scores
        block[-1, -1] = self.residual_df * self.error_variance
        return block

    @cached_property
    def posterior_bands(self) -> Floats:
        """The bands of the random effects' posterior covariance, over the error variance.

        This includes the uncertainty of the coefficients.
        """
        bands = self.projection.posterior_covariance.copy()
        size = len(self.loadings)
        dtype = choose_float_dtype(*self.loadings.shape)
        root = compute_cholesky_root(self.inverse_hessian).astype(dtype)
        whitened = whiten_rows(self.loadings.astype(dtype), root)
        for offset in range(len(bands)):
            stop = size - offset
            bands[offset, :stop] += np.einsum("ij,ij->i", whitened[offset:], whitened[:stop])
        return bands

    def compute_information(self, gradients: Floats) -> Floats:
        """Return the information matrix of the variates `U S^-1 gradients`, one for each column.

        The random effects and the kept coefficients are projected out of them.
        """
        solved = self.projection.system.solve(gradients, tolerance=INFORMATION_CG_TOLERANCE)
        projected = self.projection.products.random_gram @ solved
        cross_products = multiply_vector(self.loadings.T, gradients)
        information = (
            self.prior.apply_covariance(gradients).T @ projected
            - cross_products.T @ self.inverse_hessian @ cross_products
        )
        return (information + information.T) / 2  # type: ignore[no-any-return]

    @cached_property
    def derivatives(self) -> tuple[Floats, Floats]:
        """The criterion's gradient and its average-information Hessian.

        They are with respect to the prior's parameters, followed by the log error variance.
        """
        precision_derivatives = self.prior.precision_derivatives
        random_effects = self.linear_predictor.random_effects
        penalty_gradients = np.zeros((len(random_effects), len(precision_derivatives)))
        gradient = np.zeros(len(precision_derivatives) + 1)
        for k, (span, bands, log_determinant_derivative) in enumerate(precision_derivatives):
            penalty_gradients[span, k] = multiply_symmetric_banded(bands, random_effects[span])
            trace = compute_banded_trace(self.posterior_bands[:, span], bands)
            gradient[k] = trace - log_determinant_derivative
        quadratic_forms = random_effects.dot(penalty_gradients) / self.error_variance
        hessian = np.diag(np.full(len(gradient), self.residual_df))
        hessian[:-1, :-1] = self.compute_information(penalty_gradients) / self.error_variance
        hessian[-1, :-1] = hessian[:-1, -1] = -quadratic_forms
        return gradient + np.append(quadratic_forms, 0), hessian

    def compute_parameter_covariance(self) -> Floats:
        """Return the covariance of the prior's parameters, followed by the log error variance.

        A parameter at one of its bounds is treated as known.
        """
        lower, upper = self.prior.compute_parameter_bounds()
        parameters = self.prior.parameters
        _, hessian = self.derivatives
        free = np.append((lower < parameters) & (parameters < upper), True).nonzero()[0]
        free_hessian = get_submatrix(hessian, free) + 1e-9 * np.eye(len(free))
        covariance = 0 * hessian
        covariance[np.ix_(free, free)] = 2 * invert_matrix(free_hessian)
        return covariance

    def compute_mean_covariances(self, grouping: GroupEffect, span: slice) -> Floats:
        """Return the posterior covariances of all random effects with the coefficients of a
        grouping's `group_means`, given the other coefficients and over the error variance."""
        count = grouping.group_means.shape[1]
        return self.projection.system.solve(np.eye(self.prior.size, count, count - span.stop))

    def compute_reliabilities(self, grouping: GroupEffect, span: slice) -> Floats:
        """Return each group's shrinkage factor, `1 - posterior variance / prior variance`.

        It is the ratio of the group's random intercept to its unshrunk estimate. `span` locates the
        effects of `grouping` among all random effects.
        """
        posterior_variances = self.posterior_bands[0, span][grouping.intercept_slice]
        prior_variances = math.exp(grouping.parameters[0]) + grouping.outlier_variances
        return np.clip(1 - posterior_variances / prior_variances, 1e-9, 1 - 1e-9)  # type: ignore[no-any-return]


def solve_mixed_model(rows: Rows, fit: Fit) -> RemlSolution:
    """Solve the mixed-model equations near `fit`, which has random effects, under its prior."""
    projection = fit.get_projection(rows)
    assert isinstance(projection, RandomEffectsProjection)
    # The working design contains the model's, and its cross product is needed later anyway.
    projection.products.cache_cross_product(fit.working_design)
    return RemlSolution(RemlProblem.from_fit(rows, fit), projection)


def minimise_reml(
    solution: RemlSolution,
    tolerance: RemlTolerance,
    fixed_indices: Sequence[int] = (),
    max_steps: int = MAX_REML_STEPS,
) -> RemlSolution:
    """Minimise the criterion from `solution` by damped Newton steps, within the parameter bounds.

    Stop when a step is within `tolerance`, or fails to lower the criterion when halved. If no step
    is taken, `solution` itself is returned. The parameters at `fixed_indices` do not change.
    """
    lower, upper = solution.prior.compute_parameter_bounds()
    fixed = np.array(fixed_indices, int)
    lower[fixed] = upper[fixed] = solution.prior.parameters[fixed]
    for _ in range(max_steps if len(fixed) < len(lower) else 0):
        gradient, hessian = solution.derivatives
        parameters = solution.prior.parameters
        is_at_bound = np.where(gradient[:-1] > 0, parameters <= lower, parameters >= upper)
        free = np.append(~is_at_bound, True).nonzero()[0]
        damping = np.diag(np.abs(gradient[free]) / MAX_REML_STEP_SIZE + 1e-9)
        step = np.zeros(len(gradient))
        step[free] = -invert_matrix(get_submatrix(hessian, free) + damping).dot(gradient[free])
        step = np.clip(step[:-1], -MAX_REML_STEP_SIZE, MAX_REML_STEP_SIZE)
        step = np.clip(parameters + step, lower, upper) - parameters
        if abs(gradient[:-1].dot(step)) < 2 * tolerance.gain or np.abs(step).max() < tolerance.step:
            break
        for halvings in range(MAX_REML_HALVINGS):
            prior = solution.prior.with_parameters(parameters + step / 2**halvings)
            trial = solution.with_prior(prior)
            if trial.criterion < solution.criterion:
                solution = trial
                break
        else:
            break
    return solution


def choose_reml_tolerance(tolerance: float) -> RemlTolerance:
    """Return the tolerance of the variance parameters in a refit to the chi-square `tolerance`."""
    is_final = tolerance < SELECTION_REML_TOLERANCE.gain
    return FINAL_REML_TOLERANCE if is_final else SELECTION_REML_TOLERANCE


def refit_with_reml(problem: Problem, fit: Fit, loss: Loss, tolerance: float) -> Fit:
    """Refit under `loss`, alternating with REML until the variance parameters converge."""
    fit = refit_coefficients(problem, fit, loss, tolerance)
    if not fit.random_effects_prior.components:
        return fit
    reml_tolerance = choose_reml_tolerance(tolerance)
    for _ in range(MAX_REML_REFITS):
        initial = solve_mixed_model(problem.rows, fit)
        optimum = minimise_reml(update_outlier_variances(initial), reml_tolerance)
        covariance = optimum.compute_parameter_covariance()
        if optimum is initial:
            prior = replace(fit.random_effects_prior, covariance=covariance)
            return replace(fit, random_effects_prior=prior)
        fit = apply_reml_solution(problem, fit, optimum, covariance)
        fit = refit_coefficients(problem, fit, loss, tolerance)
    return fit


def apply_reml_solution(
    problem: Problem, fit: Fit, solution: RemlSolution, covariance: Floats
) -> Fit:
    """Return `fit` with the estimates and the prior of `solution`, and cache its projection.

    `covariance` is that of the prior's parameters.
    """
    problem.rows.projection_cache[:] = [solution.projection]
    fit = replace(
        fit,
        predictor=solution.linear_predictor,
        random_effects_prior=replace(solution.prior, covariance=covariance),
        random_effects_edf=solution.projection.edf,
    )
    return recentre_fit(problem, fit)


def update_outlier_variances(solution: RemlSolution) -> RemlSolution:
    """Give each outlying group its own variance, so that it does not inflate the common one.

    Return `solution` itself if no variance changes.
    """
    prior = solution.prior
    components = tuple(
        _mark_outlying_groups(solution, component, span)
        if isinstance(component, GroupEffect) and not component.is_unpenalised
        else component
        for component, span in zip(prior.components, prior.spans, strict=True)
    )
    if components == prior.components:
        return solution
    return solution.with_prior(replace(prior, components=components))


def _mark_outlying_groups(
    solution: RemlSolution, grouping: GroupEffect, span: slice
) -> GroupEffect:
    """Return `grouping` with each outlying group's squared estimate as its outlier variance.

    A group is outlying if its unshrunk intercept fails a Bonferroni t test, in which the variance
    between groups is estimated from the median square.
    """
    reliabilities = solution.compute_reliabilities(grouping, span)
    group_count = len(reliabilities)
    common_variance = math.exp(grouping.parameters[0])
    outlier_variances = grouping.outlier_variances
    intercepts = solution.linear_predictor.random_effects[span][grouping.intercept_slice]
    squares = (intercepts / reliabilities) ** 2 / solution.error_variance
    sampling_variances = (common_variance + outlier_variances) * (1 - reliabilities) / reliabilities
    median_square = float(np.median(squares / (common_variance + sampling_variances)))
    robust_variance = min(median_square / chdtri(1, 0.5), 1) * common_variance
    threshold = stdtrit(MAD_EFFICIENCY * group_count, OUTLYING_GROUP_ALPHA / 2 / group_count) ** 2
    is_outlying = squares > threshold * (robust_variance + sampling_variances)
    is_outlying &= grouping.weights >= MIN_OUTLYING_GROUP_ROWS
    is_outlying &= reliabilities > MIN_OUTLYING_RELIABILITY
    if not (is_outlying & (squares > MIN_OUTLYING_VARIANCE_GROWTH * outlier_variances)).any():
        return grouping
    return replace(grouping, outlier_variances=np.maximum(outlier_variances, is_outlying * squares))


def compute_group_p_value(solution: RemlSolution, index: int) -> float:
    """Return the p-value for zero variance of the grouping that is component `index` of the prior.

    In a balanced design this is the F test of the analysis of variance. The most outlying group, if
    there is one, gets a Bonferroni test too, and the smaller p-value is returned.
    """
    grouping, span = solution.prior.components[index], solution.prior.spans[index]
    assert isinstance(grouping, GroupEffect)
    reliabilities = solution.compute_reliabilities(grouping, span)
    group_count, edf = len(reliabilities), reliabilities.sum()
    denominator_df = max(solution.residual_df - solution.projection.edf, 1)
    if grouping.is_unpenalised:
        intercepts = solution.linear_predictor.random_effects[span][grouping.intercept_slice]
        squares = intercepts**2 / solution.error_variance
        f_statistic = np.mean(squares / (math.exp(grouping.parameters[0]) * (1 - reliabilities)))
        return float(fdtrc(edf, denominator_df, f_statistic))
    square_sum = reliabilities.dot(reliabilities)
    numerator_df = min(edf**2 / square_sum, group_count - 1)
    overall_p_value = fdtrc(numerator_df, denominator_df, 1 / (1 - square_sum / edf))
    # An outlying group's variance is its squared estimate, so these odds are its squared t ratio.
    squared_ratios = np.where(grouping.outlier_variances, reliabilities / (1 - reliabilities), 0)
    outlier_p_value = group_count * fdtrc(1, denominator_df, np.max(squared_ratios))
    return float(min(overall_p_value, outlier_p_value))


def compute_satterthwaite_df(
    rows: Rows, fit: Fit, design: Design, combinations: LinearCombinations
) -> Floats:
    """Return Satterthwaite's degrees of freedom for each of `combinations` of `design`'s columns.

    They are `2 / var(log v)`, by the delta method, where v is a combination's variance under the
    estimated variance parameters. Without random effects they are infinite.
    """
    projection, prior = fit.get_projection(rows), fit.random_effects_prior
    if not isinstance(projection, RandomEffectsProjection):
        return np.full(design.size, np.inf)
    # Average information fails near a variance of zero, so the number of groups sets a minimum.
    min_df = max(min(component.degrees_of_freedom for component in prior.components) / 2, 1)
    if min_df > 1 / NEGLIGIBLE_PARAMETER_VARIANCE:
        return np.full(design.size, min_df)
    variances = np.abs(combinations.compute_variances(projection.compute_gram(design))) + 1e-300
    log_gradients = np.zeros((len(prior.covariance), len(variances)))
    log_gradients[-1] = 1  # with respect to the log error variance
    for k, (span, bands, _) in enumerate(prior.precision_derivatives):
        if prior.covariance[k, k] > NEGLIGIBLE_PARAMETER_VARIANCE:
            loadings = projection.compute_loadings(design)[span]
            gram_derivative = loadings.T @ multiply_symmetric_banded(bands, loadings)
            derivatives = combinations.compute_variances(gram_derivative)
            log_gradients[k] = -derivatives / np.maximum(variances, 1e-6 * np.abs(derivatives))
    log_variances = (prior.covariance.dot(log_gradients) * log_gradients).sum(axis=0)
    return np.maximum(2 / np.maximum(log_variances, 1e-12), min_df)  # type: ignore[no-any-return]
