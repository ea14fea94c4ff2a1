"""Exact minimisation of an unsmoothed rank loss plus a convex penalty, for a table in memory.

This is the method of multipliers. Its inner loss is the Moreau envelope of the rank dispersion,
which takes one isotonic regression of the sorted residuals, and proximal Newton steps minimise it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from rankgam.arrays import Floats, Ints
from rankgam.design.rows.distribution import Distribution
from rankgam.design.rows.linear_predictor import LinearPredictor
from rankgam.engine.problem.problem import Problem
from rankgam.engine.solvers.fit import Fit
from rankgam.losses.functions import MAX_SCALED_RESIDUAL
from rankgam.published.scad import ScadPenalty, ScadSolver
from rankgam.published.scad_path import PAIRWISE_LOSS_PER_DISPERSION

# The limit on rows times columns squared. Larger problems keep the smoothed loss's minimum.
MAX_EXACT_OPERATIONS = 2e10
DUALITY_GAP_TOLERANCE = 1e-8  # for each row, in units of tau
# The envelope's width starts at this many tau, and is divided after each update of the multipliers.
INITIAL_ENVELOPE_WIDTH = 0.2
ENVELOPE_WIDTH_DIVISOR = 4.0
MAX_MULTIPLIER_ITERATIONS = 14
MAX_ENVELOPE_NEWTON_ITERATIONS = 100
# This fraction of the expected Hessian is added to the envelope's, to keep that invertible.
ENVELOPE_HESSIAN_DAMPING = 1e-3


@dataclass(frozen=True, eq=False)
class _Envelope:
    """The Moreau envelope at some residuals: its gradient, `scores`, and its isotonic regression.

    `order` sorts the residuals. The rows of `order[block_edges[k] : block_edges[k + 1]]` are pooled
    at one value.
    """

    scores: Floats
    order: Ints
    block_edges: Ints


@dataclass(frozen=True, eq=False)
class ExactRankProblem:
    """The minimisation of `D(response - Z b) + b' ridge b / 2 + penalty(b)`.

    Z is `matrix`, whose first column is constant. D is the rank dispersion under these `weights`.
    `score_function` takes the n + 1 boundaries of the sorted rows' ranks, and returns n scores.
    """

    matrix: Floats
    response: Floats
    weights: Floats
    score_function: Callable[[Floats], Floats | None]
    ridge: Floats

    def solve(
        self, start: Floats, penalty: ScadPenalty, penalty_weight: float
    ) -> tuple[Floats, bool]:
        """Return the minimiser from `start`, and whether the duality gap met its tolerance.

        `penalty` must be convex, and is multiplied by `penalty_weight`.
        """
        point, width = start, INITIAL_ENVELOPE_WIDTH
        multipliers: Floats = np.zeros(len(self.response))
        tolerance = DUALITY_GAP_TOLERANCE * float(self.weights.sum())
        for _ in range(MAX_MULTIPLIER_ITERATIONS):
            point, multipliers, converged = self._minimise_envelope(
                point, width * multipliers, width, penalty, penalty_weight, tolerance
            )
            if not converged:
                break
            residuals = self.response - self.matrix.dot(point)
            order = residuals.argsort()
            slack = self._compute_exact_scores(order) - multipliers[order]
            duality_gap = (self.weights * residuals)[order].dot(slack)
            if duality_gap <= tolerance:
                return point, True
            width /= ENVELOPE_WIDTH_DIVISOR
        return point, False

    def _compute_exact_scores(self, order: Ints) -> Floats:
        """Return the unsmoothed scores of the rows when they are ranked in this `order`."""
        scores = self.score_function(Distribution(self.response, self.weights[order]).ranks)
        assert scores is not None
        return scores

    def _evaluate_envelope(self, residuals: Floats, width: float) -> _Envelope:
        """Return the Moreau envelope with parameter `width` at `residuals`."""
        from scipy.optimize import isotonic_regression  # slow to import, and rarely needed

        order = residuals.argsort()
        exact_scores = self._compute_exact_scores(order)
        shifted = residuals[order] - width * exact_scores
        isotonic = isotonic_regression(shifted, weights=self.weights[order])
        scores = np.empty(len(order))
        scores[order] = exact_scores + (shifted - isotonic.x) / width
        return _Envelope(scores, order, np.asarray(isotonic.blocks))

    def _compute_hessian(self, envelope: _Envelope, width: float) -> Floats:
        """Return the envelope's Hessian: the within-block scatter matrix of Z, over `width`."""
        lengths = np.diff(envelope.block_edges)
        is_pooled = lengths > 1
        if not is_pooled.any():
            return np.zeros_like(self.ridge)
        row_indexes = envelope.order[is_pooled.repeat(lengths)]
        lengths = lengths[is_pooled]
        starts = lengths.cumsum() - lengths
        weights, rows = self.weights[row_indexes, None], self.matrix[row_indexes]
        means = np.add.reduceat(weights * rows, starts) / np.add.reduceat(weights, starts)
        deviations = (rows - means.repeat(lengths, axis=0)) * np.sqrt(weights / width)
        return deviations.T.dot(deviations)  # type: ignore[no-any-return]

    def _minimise_envelope(
        self,
        point: Floats,
        shift: Floats,
        width: float,
        penalty: ScadPenalty,
        penalty_weight: float,
        tolerance: float,
    ) -> tuple[Floats, Floats, bool]:
        """Minimise the penalised envelope of the residuals plus `shift`, starting from `point`.

        Returns the minimiser, the scores there, which are the next multipliers, and whether the
        proximal Newton steps converged.
        """
        damping = ENVELOPE_HESSIAN_DAMPING * (self.matrix.T * self.weights).dot(self.matrix)
        constant_hessian = damping + self.ridge
        for _ in range(MAX_ENVELOPE_NEWTON_ITERATIONS):
            residuals = self.response + shift - self.matrix.dot(point)
            envelope = self._evaluate_envelope(residuals, width)
            weighted_scores = self.weights * envelope.scores
            negative_gradient = weighted_scores.dot(self.matrix) - self.ridge.dot(point)
            hessian = self._compute_hessian(envelope, width) + constant_hessian
            cross_product = negative_gradient + hessian.dot(point)
            solver = ScadSolver(hessian / penalty_weight, cross_product / penalty_weight, penalty)
            target, _ = solver.solve(penalty, point, 1e-4 * tolerance / penalty_weight)
            step = target - point
            # The penalty is convex, so its chord bounds it along the step.
            norm_changes = penalty.compute_norms(target) - penalty.compute_norms(point)
            penalty_increase = penalty_weight * float(np.vdot(penalty.lambdas, norm_changes))
            if negative_gradient.dot(step) - penalty_increase <= 0.1 * tolerance:
                minimiser = target if penalty.lambdas.any() else point  # `target` has exact zeros
                return minimiser, envelope.scores, True
            length = self._find_step_length(residuals, width, point, step, penalty_increase)
            point = point + length * step
        return point, envelope.scores, False

    def _find_step_length(
        self, residuals: Floats, width: float, point: Floats, step: Floats, penalty_increase: float
    ) -> float:
        """Return the fraction of `step` that minimises the objective, with the penalty's chord."""
        from scipy.optimize import brentq

        fitted_change = self.matrix.dot(step)
        ridge_step = self.ridge.dot(step)

        def compute_descent_rate(length: float) -> float:
            scores = self._evaluate_envelope(residuals - length * fitted_change, width).scores
            loss_rate = (self.weights * scores).dot(fitted_change)
            return float(loss_rate - ridge_step.dot(point + length * step) - penalty_increase)

        if compute_descent_rate(1.0) >= 0:
            return 1.0
        if compute_descent_rate(0.0) > 0:
            return float(brentq(compute_descent_rate, 0, 1, rtol=1e-2, disp=False))
        return 0.0


def minimise_unsmoothed(
    problem: Problem, fit: Fit, penalty: ScadPenalty | None = None, unit: float | None = None
) -> Fit:
    """Move `fit` from the smoothed loss's minimum to the unsmoothed loss's.

    A convex `penalty` replaces the fit's quadratic one. As in the published objective, it applies
    to the coefficients divided by `unit`, which defaults to tau. Returns `fit` itself if the exact
    minimiser does not apply.
    """
    design = fit.predictor.design if penalty is None else penalty.design
    if not _can_minimise_exactly(problem, fit, design.size):
        return fit
    sample, ranking = problem.rows.sample, fit.ranking
    unit = unit or ranking.tau
    if penalty is None:
        penalty = ScadPenalty.from_structure(problem.term_set, fit.structure).scale_lambdas(0, 0)
        ridge = fit.penalty * (ranking.slope * unit)
    else:
        ridge = np.zeros((design.size, design.size))
    has_weight = sample.weights > 0
    predictor = fit.predictor.to_design(design)
    matrix = design.to_dense(sample)[has_weight]
    start = predictor.coefficients / unit
    residuals = predictor.compute_residuals(sample)[has_weight] / unit
    response = matrix.dot(start) + np.clip(residuals, -MAX_SCALED_RESIDUAL, MAX_SCALED_RESIDUAL)
    exact_problem = ExactRankProblem(
        matrix, response, sample.weights[has_weight], ranking.loss.compute_exact_scores, ridge
    )
    penalty_weight = problem.rows.effective_count / PAIRWISE_LOSS_PER_DISPERSION
    minimiser, converged = exact_problem.solve(start, penalty, penalty_weight)
    return replace(fit, predictor=LinearPredictor(design, minimiser * unit), converged=converged)


def _can_minimise_exactly(problem: Problem, fit: Fit, column_count: int) -> bool:
    """Return whether `fit` is a small, iid fit with slopes and noise, under a convex rank loss."""
    rows = problem.rows
    return (
        not rows.is_sampled
        and column_count > 1
        and len(rows.sample) * column_count**2 <= MAX_EXACT_OPERATIONS
        and rows.sample.row_scales is None
        and not fit.random_effects_prior.components
        and not fit.ranking.is_exact_fit(rows.effective_count)
        and fit.ranking.loss.compute_exact_scores(np.array([0.0, 1.0])) is not None
    )
