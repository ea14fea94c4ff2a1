"""The mean shifts of single rows: those of high leverage, and those in a run.

A row whose shift has a flat prior has no influence on the fit, so it simply gets zero weight. The
shift is then its deleted residual, and the shift's chi-square is its squared studentised residual.
Every candidate row has its shift while the terms are selected.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rankgam.arrays import Floats, Ints
from rankgam.design.rows.leverage_screen import OUTLIER_THRESHOLD, ExcludedRows, LeverageScreen
from rankgam.design.terms.term import ABSENT_FORM, TermForm
from rankgam.engine.components.main_effects import estimate_main_effect
from rankgam.engine.criterion import NoiseScale
from rankgam.engine.prior import Prior
from rankgam.engine.solvers.quadratic import Quadratic, SweptQuadratic
from rankgam.engine.state import State
from rankgam.losses.ranking import MIN_NOISE_SCALE


def select_row_shifts(state: State) -> tuple[State, ExcludedRows]:
    """Return `state` with weight restored to the rows that need no shift, and the other rows."""
    problem, fit, rows = state.full_problem, state.fit, state.problem.rows
    if problem is state.problem:
        return state, ExcludedRows()
    variance = fit.ranking.tau**2
    screen = LeverageScreen(
        fit.predictor,
        variance * fit.get_inverse_hessian(rows),
        max(fit.residuals.scale, fit.ranking.bandwidth),
        variance * fit.get_projection(rows).posterior_covariance[0],
    )
    excluded_rows = problem.rows.sum_chunks(screen.list_outliers)
    state = replace(state, screened_ids=frozenset())
    return state.replace_problem(problem.map_chunks(screen.exclude_outliers)), excluded_rows


class _Minimum(NamedTuple):
    """The least J of a quadratic, and the coefficients and the noise variance at it."""

    criterion: float
    coefficients: Floats
    variance: float


def compute_run_evidence(state: State, term_id: int, run_rows: Ints, is_recentred: bool) -> float:
    """Return the fall in J, before its prior odds, if the sample's `run_rows` each get a shift.

    J is that of least squares on winsorised residuals. If the run `is_recentred`, its residuals are
    winsorised about their own median. The smooth of `term_id` is selected with and without it.
    """
    fit, rows = state.fit, state.problem.rows
    sample, design = rows.sample, fit.working_design
    start, gram = fit.predictor.to_design(design), rows.compute_gram(design)
    raw_residuals = fit.predictor.compute_censored_residuals(sample)
    scale = max(fit.residuals.scale, fit.ranking.bandwidth)
    # A smooth that has bent to the run has also distorted the residuals of the other rows.
    smooth_size = float(np.linalg.norm(fit.predictor.get_term_coefficients(term_id)[1:]))
    residuals = _winsorise(raw_residuals, 0.0, max(scale, smooth_size))
    centre = float(np.median(raw_residuals[run_rows])) if is_recentred else 0.0
    residuals[run_rows] = _winsorise(raw_residuals[run_rows], centre, scale)

    def build_quadratic(gram: Floats, weights: Floats, row_count: float) -> Quadratic:
        gradient = design.compute_cross_product(sample, weights * residuals)
        scale = math.sqrt(weights.dot(residuals**2) / row_count)
        return Quadratic.from_gradient(start, gram, gradient, row_count, row_count, scale)

    weights, forms = sample.compute_hessian_weights().copy(), _add_lines(state)
    quadratic = build_quadratic(gram, weights, rows.effective_count)
    unshifted = _minimise_criterion(state, term_id, quadratic, forms)

    run_design, run_weights = design.to_dense(sample.take_rows(run_rows)), weights[run_rows]
    run_count, weights[run_rows] = float(sample.weights[run_rows].sum()), 0
    gram = gram - (run_design.T * run_weights).dot(run_design)
    quadratic = build_quadratic(gram, weights, rows.effective_count - run_count)
    cluster_ids = state.problem.term_set.find_shift_ids(term_id, forms)  # these are rivals too
    forms = {k: form for k, form in forms.items() if k not in cluster_ids}
    shifted = _minimise_criterion(state, term_id, quadratic, forms)
    shifts = residuals[run_rows] + run_design.dot(start.coefficients - shifted.coefficients)
    deviance = _compute_shift_deviance(shifts, run_weights, run_count, shifted.variance)
    return unshifted.criterion - shifted.criterion - deviance


def _winsorise(values: Floats, centre: float, scale: float) -> Floats:
    return np.clip(values, centre - OUTLIER_THRESHOLD * scale, centre + OUTLIER_THRESHOLD * scale)


def _compute_shift_deviance(
    shifts: Floats, weights: Floats, row_count: float, noise_variance: float
) -> float:
    """Return the part of J for `shifts` whose mean and deviations each have their best variance."""
    mean, deviation_df = np.average(shifts, weights=weights), max(row_count - 1, 0)
    variance = max(weights.dot((shifts - mean) ** 2) / max(deviation_df, 1), noise_variance)
    mean_variance = max(weights.sum() * mean**2, variance)
    return deviation_df * math.log(variance) + min(row_count, 1) * math.log(mean_variance)


def _add_lines(state: State) -> dict[int, TermForm]:
    """Return the fit's forms and, if the rows allow, the lines that outliers may have masked."""
    term_set, fit = state.problem.term_set, state.fit
    forms = {
        term_id: term.build_unpenalised_form(term.leading_components)
        for term_id, term in term_set.main_effects.terms.items()
        if term.has_linear and term_id in fit.working_design.spans
    } | fit.forms
    leading = {term_id: term_set.terms[term_id].leading_components for term_id in forms}
    return forms if term_set.is_within_budget(leading) else fit.forms


def _minimise_criterion(
    state: State, term_id: int, quadratic: Quadratic, forms: dict[int, TermForm]
) -> _Minimum:
    """Minimise J over the smooth of `term_id`, with the other `forms` fixed."""
    term_set, row_count = state.problem.term_set, quadratic.row_count
    term, swept = term_set.terms[term_id], SweptQuadratic(quadratic, term_set.terms, forms)
    df = max(row_count - len(forms.keys() - term_set.shifts.keys()) - 1, 1.0)
    noise = NoiseScale(df, df * MIN_NOISE_SCALE**2)
    block = swept.compute_partial_block(term_id)
    criterion = df * math.log(max(float(block[-1, -1]), noise.min_rss) / df)
    estimate = estimate_main_effect(term, ABSENT_FORM, block, row_count, (noise, noise))
    prior = Prior(row_count, term_set.selectable_count)
    _, smooth_log_odds = prior.compute_log_odds(estimate.evidence, is_forced=True)
    components, criterion = term.leading_components, criterion - estimate.evidence.leading
    if "curve" in term.allowed_components and smooth_log_odds > 0:
        components, criterion = term.all_components, criterion - smooth_log_odds
    swept.set_form(term_id, estimate.build_form(term, components))
    coefficients = swept.build_predictor().to_design(quadratic.design).coefficients
    rss = max(quadratic.compute_rss(coefficients), noise.min_rss)
    return _Minimum(criterion, coefficients, rss / df)
