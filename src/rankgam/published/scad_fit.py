"""Fits under the two SCAD penalties: a grid of lambdas scored by BIC, and the minimum at one point.

Throughout, the penalties apply to the coefficients divided by `unit`.
"""

import math
from dataclasses import replace

import numpy as np

from rankgam.design.rows.linear_predictor import LinearPredictor
from rankgam.design.terms.term import Structure, TermForm
from rankgam.engine.problem.problem import Problem
from rankgam.engine.problem.term_set import TermSet
from rankgam.engine.solvers.fit import Fit
from rankgam.engine.solvers.quadratic import Quadratic
from rankgam.engine.solvers.steps import linearise_loss, move_fit, rerank_residuals
from rankgam.outcome import PathPoint
from rankgam.published.exact import minimise_unsmoothed
from rankgam.published.scad import ScadPenalty
from rankgam.published.scad_path import PAIRWISE_LOSS_PER_DISPERSION, ScadPath
from rankgam.results import StageRecord

MAX_PROXIMAL_NEWTON_ITERATIONS = 25
PROXIMAL_NEWTON_TOLERANCE = 2e-3  # the chi-square size of a step that counts as converged
MAX_LLA_ITERATIONS = 30  # of the local linear approximation

Lambdas = tuple[float, float]


def compute_bic_penalty(term_set: TermSet, structure: Structure, gamma: float) -> float:
    """Return the penalty of the extended BIC (Chen and Chen 2008) for `structure`.

    It is `df log n + 2 gamma s log p`, for `df` coefficients in `s` of `p` selectable terms.
    """
    df = term_set.count_coefficients(structure)
    per_term = 2 * gamma * math.log(term_set.selectable_count)
    return df * math.log(term_set.row_count) + len(structure) * per_term


def compute_bic_path(
    quadratic: Quadratic,
    term_set: TermSet,
    unit: float,
    grid_shape: tuple[int, int],
    lambdas: Lambdas | None = None,
    gamma: float | None = None,
) -> list[tuple[float, PathPoint]]:
    """Return the extended BIC and the solution on `quadratic`, at `lambdas` or else over a grid.

    `grid_shape` gives the numbers of values of lambda1 and lambda2. The default `gamma` is the
    least at which the extended BIC is consistent, `max(1 - log n / (2 log p), 0)`. It suits a
    starting fit, which must not miss a term.
    """
    if gamma is None:
        log_p = math.log(max(term_set.selectable_count, 2))
        gamma = max(1 - math.log(term_set.row_count) / (2 * log_p), 0)
    path = ScadPath(quadratic, term_set, unit)
    if lambdas is None:
        sequences = _build_lambda_grid(path, quadratic.row_count, grid_shape)
    else:
        sequences = [[lambdas]]
    scored = []
    for sequence in sequences:
        for point in path.solve_sequence(sequence, tolerance=0.01):
            deviance = point.residual_sum_of_squares / quadratic.tau**2
            scored.append((deviance + compute_bic_penalty(term_set, point.structure, gamma), point))
    return scored


def _build_lambda_grid(
    path: ScadPath, row_count: float, grid_shape: tuple[int, int]
) -> list[list[Lambdas]]:
    """Return a sequence of decreasing lambda1 for each lambda2.

    Both fall geometrically from a value that excludes every term to one that admits noise. lambda2
    is divided by the median roughness of the terms' smoothest nonlinear basis functions.
    """
    min_lambda = PAIRWISE_LOSS_PER_DISPERSION / row_count**0.5
    max_lambda = max(path.compute_max_lambda(), 10 * min_lambda)
    by_term = [path.penalty.roughness[span][1:2] for span in path.design.spans.values()]
    roughness = np.concatenate([[], *by_term])
    has_smooth = roughness.any()
    median_roughness = float(np.median(roughness[roughness > 0])) if has_smooth else 1.0
    lambda2_count = grid_shape[1] if has_smooth else 1
    lambda1s = np.geomspace(max_lambda, min_lambda, grid_shape[0])
    lambda2s = np.geomspace(max_lambda / 2, min_lambda, lambda2_count) / median_roughness
    return [[(float(lambda1), float(lambda2)) for lambda1 in lambda1s] for lambda2 in lambda2s]


def build_unpenalised_forms(term_set: TermSet, structure: Structure) -> dict[int, TermForm]:
    """Return a form without a quadratic penalty for each term of `structure`."""
    return {
        term_id: term_set.terms[term_id].build_unpenalised_form(components)
        for term_id, components in structure.items()
    }


def move_to_path_point(problem: Problem, fit: Fit, point: PathPoint) -> Fit:
    """Return `fit` moved to `point`, whose design becomes its working design."""
    fit = replace(fit, working_design=point.predictor.design)
    return _move_to_structure(problem, fit, point.structure, point.predictor)


def _move_to_structure(
    problem: Problem, fit: Fit, structure: Structure, predictor: LinearPredictor
) -> Fit:
    """Return `fit` moved to the coefficients of `predictor`, restricted to `structure`."""
    forms = build_unpenalised_forms(problem.term_set, structure)
    design = problem.term_set.build_design(structure)
    return move_fit(problem, fit, forms, predictor.to_design(design))


def minimise_smoothed_scad(
    problem: Problem, fit: Fit, lambdas: Lambdas, unit: float
) -> tuple[Fit, StageRecord]:
    """Minimise the smoothed loss plus SCAD at `lambdas`, starting from `fit`.

    It takes proximal Newton steps with the expected Hessian, and doubles their damping whenever
    they stop shrinking.
    """
    previous_size, damping = math.inf, 1.0
    for iteration in range(1, MAX_PROXIMAL_NEWTON_ITERATIONS + 1):
        fit = rerank_residuals(problem, fit, fit.ranking.loss)
        quadratic = linearise_loss(problem, fit, damping=damping)
        path = ScadPath(quadratic, problem.term_set, unit)
        (point,) = path.solve_sequence([lambdas], PROXIMAL_NEWTON_TOLERANCE / 100, fit.predictor)
        step = point.predictor.coefficients - fit.predictor.to_design(quadratic.design).coefficients
        step_size = float(step.dot(quadratic.gram.dot(step))) / quadratic.tau**2
        fit = move_to_path_point(problem, fit, point)
        if step_size < PROXIMAL_NEWTON_TOLERANCE:
            record = StageRecord("minimise", iteration, point.converged)
            return replace(fit, converged=point.converged), record
        if not step_size < 0.7 * previous_size:
            damping *= 2
        previous_size = step_size
    record = StageRecord("minimise", MAX_PROXIMAL_NEWTON_ITERATIONS, False)
    return replace(fit, converged=False), record


def minimise_exact_scad(
    problem: Problem, fit: Fit, lambdas: Lambdas, unit: float
) -> tuple[Fit, StageRecord]:
    """Minimise the unsmoothed loss plus SCAD at `lambdas`, starting from `fit`.

    This is the local linear approximation of Zou and Li (2008). Each iteration fixes SCAD's slopes
    and solves the convex problem, until no slope changes by more than 1% of its lambda. `fit` is
    returned as it is if the exact minimiser does not apply.
    """
    term_set = problem.term_set
    maximal = {term_id: term_set.maximal_structure[term_id] for term_id in fit.working_design.bases}
    penalty = ScadPenalty.from_structure(term_set, maximal).scale_lambdas(*lambdas)
    tangent = penalty.linearise_at(fit.predictor.to_design(penalty.design).coefficients / unit)
    for iteration in range(1, MAX_LLA_ITERATIONS + 1):
        exact_fit = minimise_unsmoothed(problem, fit, tangent, unit)
        if exact_fit is fit:
            return fit, StageRecord("polish", iteration - 1, True)
        if not exact_fit.converged:
            return replace(fit, converged=False), StageRecord("polish", iteration, False)
        point = exact_fit.predictor.coefficients / unit
        structure = penalty.find_structure(term_set, point)
        fit = _move_to_structure(problem, exact_fit, structure, exact_fit.predictor)
        previous_slopes = tangent.lambdas
        tangent = penalty.linearise_at(point)
        if np.all(np.abs(tangent.lambdas - previous_slopes) <= 0.01 * penalty.lambdas):
            return fit, StageRecord("polish", iteration, True)
    return fit, StageRecord("polish", MAX_LLA_ITERATIONS, False)
