"""The published estimator: a rank loss with two SCAD penalties, tuned by the extended BIC.

It uses nothing of the default method's selection.
"""

import math
from dataclasses import dataclass, replace
from operator import itemgetter

import numpy as np

from rankgam.arrays import Floats
from rankgam.auxiliary.scale import SCALE_SCORING_STEPS, ScaleScoringState, fit_scale_model
from rankgam.auxiliary.scale_tests import find_heteroscedastic_terms
from rankgam.design.rows.linear_predictor import LinearPredictor
from rankgam.design.rows.table import Table
from rankgam.design.terms.term import Structure, TermForm
from rankgam.engine.problem.problem import Problem, build_problem
from rankgam.engine.problem.term_set import TermSet
from rankgam.engine.problem.units import ResponseUnits
from rankgam.engine.solvers.fit import Fit
from rankgam.engine.solvers.quadratic import Quadratic
from rankgam.engine.solvers.steps import (
    fit_intercept,
    linearise_loss,
    recentre_fit,
    refit_coefficients,
    rerank_residuals,
)
from rankgam.errors import InputError
from rankgam.losses.adaptive import choose_efficient_loss
from rankgam.losses.functions import WILCOXON_LOSS, Loss
from rankgam.outcome import MethodOutcome, PathPoint
from rankgam.published.scad_fit import (
    Lambdas,
    build_unpenalised_forms,
    compute_bic_path,
    compute_bic_penalty,
    minimise_exact_scad,
    minimise_smoothed_scad,
    move_to_path_point,
)
from rankgam.results import StageRecord

KNOT_COUNT_MULTIPLIERS = (1.0, 0.65, 1.6)  # times n^(1/5); the first sets the unit of the lambdas
LAMBDA_GRID_SHAPE = (16, 10)  # the numbers of values of lambda1 and lambda2
COARSE_LAMBDA_GRID_SHAPE = (6, 2)  # enough for the pilot fit and the scale model
EBIC_GAMMA = 1.0  # consistent for any number of columns that is polynomial in the rows
CRITERION_TIE = 1.0  # a smaller difference in the criterion is a Bayes factor below 1.65
MAX_SCAD_PILOT_ITERATIONS = 10
SCAD_PILOT_TOLERANCE = 0.5  # the chi-square size of a step that counts as converged in the pilot
SCAD_PILOT_TAU_RATIO = 0.9  # the pilot continues while an iteration cuts tau below this fraction

_get_criterion = itemgetter(0)  # of an entry of a path


@dataclass(frozen=True, eq=False)
class _TunedFit:
    """The smoothed `fit` at the best `lambdas` for one `knot_count`, and its extended BIC."""

    problem: Problem
    fit: Fit
    knot_count: int
    lambdas: Lambdas
    path: list[tuple[float, PathPoint]]
    criterion: float
    stages: tuple[StageRecord, ...]


def fit_published(
    table: Table,
    units: ResponseUnits,
    loss: Loss | None,
    lambdas: Lambdas | None,
    knot_count: int | None,
) -> MethodOutcome:
    """Fit the published estimator to `table`.

    If `lambdas` or `knot_count` is None, it is tuned by the extended BIC. If `loss` is None, the
    first pilot fit chooses it. That fit's tau is also the unit of the penalised coefficients.
    """
    if knot_count is None:
        rate = units.row_count**0.2
        knot_counts = [max(round(multiplier * rate), 1) for multiplier in KNOT_COUNT_MULTIPLIERS]
    else:
        knot_counts = [knot_count]
    best, unit = None, 0.0
    for count in dict.fromkeys(knot_counts):
        problem = build_problem(table, units, count + 1, is_published=True)
        max_size = 1 + problem.term_set.count_coefficients(problem.term_set.maximal_structure)
        if lambdas == (0, 0) and max_size >= units.row_count:
            continue
        pilot, pilot_record = _fit_pilot(problem, loss)
        loss = pilot.ranking.loss
        unit = unit or pilot.ranking.tau
        tuned = _tune_lambdas(problem, pilot, pilot_record, count, lambdas, unit)
        if best is None or tuned.criterion < best.criterion:
            best = tuned
    if best is None:
        raise InputError(
            "With both lambdas 0 the model has as many parameters as the table has rows. "
            "Lower n_knots, leave columns out, or let the lambdas be tuned."
        )
    problem = best.problem
    fit, exact_record = minimise_exact_scad(problem, best.fit, best.lambdas, unit)
    fit = rerank_residuals(problem, recentre_fit(problem, fit), fit.ranking.loss)
    scale_model = None
    if scale_terms := find_heteroscedastic_terms(problem, fit, is_selected=False):
        scoring = ScaleScoringState.from_problem(problem, scale_terms, _select_scale_terms)
        scale_model = fit_scale_model(problem, fit, scoring, SCALE_SCORING_STEPS)[0]
    return MethodOutcome(
        replace(problem, is_heteroscedastic=scale_model is not None),
        fit,
        scale_model,
        best.path,
        _find_runners_up(best.path, fit.structure),
        (*best.stages, exact_record),
        lambdas=best.lambdas,
        knot_count=best.knot_count,
    )


def _fit_pilot(problem: Problem, requested_loss: Loss | None) -> tuple[Fit, StageRecord]:
    """Return a fit near enough to the truth for its quadratic to serve the whole path.

    On a pilot sample, the best point of a coarse path is refitted without penalty, for as long as
    that reduces tau. A last refit uses all rows, and `requested_loss` or the most efficient one.
    """
    subproblem = problem.to_pilot()
    convex_loss = requested_loss if requested_loss and requested_loss.is_convex else WILCOXON_LOSS
    fit = fit_intercept(subproblem, convex_loss)
    iteration_count, is_improving = 0, True
    while is_improving and iteration_count < MAX_SCAD_PILOT_ITERATIONS:
        previous_tau = fit.ranking.tau
        point = _find_best_coarse_point(linearise_loss(subproblem, fit), subproblem.term_set)
        fit = move_to_path_point(subproblem, fit, point)
        fit = refit_coefficients(subproblem, fit, convex_loss, SCAD_PILOT_TOLERANCE)
        iteration_count += 1
        is_improving = fit.ranking.tau < SCAD_PILOT_TAU_RATIO * previous_tau
    fit = recentre_fit(problem, fit)
    loss = requested_loss or choose_efficient_loss(
        fit.loo_residuals, fit.compute_next_bandwidth(problem)
    )
    fit = refit_coefficients(problem, fit, loss, SCAD_PILOT_TOLERANCE)
    return fit, StageRecord("pilot", iteration_count, not is_improving)


def _find_best_coarse_point(quadratic: Quadratic, term_set: TermSet) -> PathPoint:
    """Return the point with the least BIC on a coarse grid, in units of `quadratic.tau`."""
    path = compute_bic_path(quadratic, term_set, quadratic.tau, COARSE_LAMBDA_GRID_SHAPE)
    return min(path, key=_get_criterion)[1]


def _tune_lambdas(
    problem: Problem,
    pilot: Fit,
    pilot_record: StageRecord,
    knot_count: int,
    lambdas: Lambdas | None,
    unit: float,
) -> _TunedFit:
    """Minimise the smoothed objective at `lambdas`, or at the best on the quadratic of `pilot`."""
    term_set = problem.term_set
    quadratic = linearise_loss(problem, pilot)
    path = compute_bic_path(quadratic, term_set, unit, LAMBDA_GRID_SHAPE, lambdas, EBIC_GAMMA)
    point = _select_path_point(path)
    fit = move_to_path_point(problem, pilot, point)
    fit, record = minimise_smoothed_scad(problem, fit, point.lambdas, unit)
    fit = recentre_fit(problem, fit)
    deviance = pilot.ranking.loss.compute_deviance(fit.residuals, unit)
    criterion = deviance + compute_bic_penalty(term_set, fit.structure, EBIC_GAMMA)
    stages = pilot_record, record
    return _TunedFit(problem, fit, knot_count, point.lambdas, path, criterion, stages)


def _select_path_point(path: list[tuple[float, PathPoint]]) -> PathPoint:
    """Return the point of `path` with the least criterion, and the largest lambdas among ties.

    SCAD leaves large effects unshrunk, so a range of lambdas gives one solution on the quadratic.
    At the low end of that range, the exact minimum admits terms that the criterion never scored.
    """
    min_criterion, best = min(path, key=_get_criterion)
    tied = [
        point
        for criterion, point in path
        if criterion <= min_criterion + CRITERION_TIE and point.structure == best.structure
    ]
    return max(tied, key=lambda point: point.lambdas)


def _select_scale_terms(
    quadratic: Quadratic,
    term_set: TermSet,
    _current_forms: dict[int, TermForm],
    score_covariance: Floats | None,
) -> tuple[dict[int, TermForm], LinearPredictor]:
    """Return the forms and the coefficients of the scale model, selected by BIC on a SCAD path.

    With clusters, `score_covariance` is given, and tau^2 is inflated by their mean design effect.
    """
    if score_covariance is not None:
        design_effect = max(np.trace(score_covariance) / np.trace(quadratic.gram), 1)
        quadratic = replace(quadratic, tau=quadratic.tau * math.sqrt(design_effect))
    point = _find_best_coarse_point(quadratic, term_set)
    return build_unpenalised_forms(term_set, point.structure), point.predictor


def _find_runners_up(
    path: list[tuple[float, PathPoint]], selected: Structure
) -> list[tuple[float, Structure]]:
    """Return the distinct structures on `path` other than `selected`, best first.

    Each is given by its criterion above the path's minimum, and by the terms in which it differs.
    """
    ranked = sorted(path, key=_get_criterion)
    min_criterion = ranked[0][0]
    runners_up: dict[object, tuple[float, Structure]] = {}
    for criterion, point in ranked:
        changes = {
            term_id: point.structure.get(term_id, frozenset())
            for term_id in sorted(selected.keys() | point.structure.keys())
            if point.structure.get(term_id) != selected.get(term_id)
        }
        if changes:
            runners_up.setdefault(tuple(changes.items()), (criterion - min_criterion, changes))
    return list(runners_up.values())
