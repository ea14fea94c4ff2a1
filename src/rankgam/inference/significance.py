"""Tests of each term's effect and nonlinearity, whether or not the term was selected."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rankgam.arrays import Floats
from rankgam.design.rows.design import Design
from rankgam.design.rows.linear_predictor import LinearPredictor
from rankgam.design.terms.interaction import InteractionTerm
from rankgam.design.terms.term import ABSENT_FORM, Term
from rankgam.engine.problem.problem import Problem
from rankgam.engine.solvers.fit import Fit
from rankgam.engine.solvers.quadratic import SweptQuadratic
from rankgam.engine.solvers.score_tests import SCORE_TEST_DF, SCORE_TEST_RIDGE, ScoreTests
from rankgam.engine.solvers.steps import linearise_loss
from rankgam.engine.variance.score_variance import (
    compute_design_effects,
    compute_score_variance,
    compute_term_df,
)
from rankgam.inference.covariance import Uncertainty
from rankgam.matrices import get_submatrix, invert_matrix

# Terms outside the working set showed no effect, so they are tested on this many of their smoothest
# basis functions, in batches of at least this many terms.
SCREENED_OUT_BASIS_SIZE = 6
MIN_TERM_TEST_BATCH_SIZE = 50
# A term can substitute for a selected one if it explains this fraction of that term's effect, and
# is significant at this level once that term is removed.
MIN_SUBSTITUTE_R_SQUARED = 0.5
SUBSTITUTE_ALPHA = 0.01


class TermTest(NamedTuple):
    """The tests of one term, given all other selected terms.

    A selected main effect has a `concurvity`. An unselected one has an `error_root`, a square root
    of the mean squared error of estimating its linear component or its levels as zero, and their
    `standardised_estimate`, in units of that root. `substitutes_for` holds the ids of the selected
    terms that this one could replace. `degrees_of_freedom` is that of its design effect, and is 0
    if the term cannot be tested.
    """

    p_effect: float
    p_nonlinear: float | None
    concurvity: float | None = None
    error_root: Floats | None = None
    standardised_estimate: Floats | None = None
    substitutes_for: tuple[int, ...] = ()
    degrees_of_freedom: float = math.inf


def compute_term_tests(
    problem: Problem, fit: Fit, adjustment: LinearPredictor, uncertainty: Uncertainty
) -> dict[int, TermTest]:
    """Return the test of every term, by id. Forced terms are tested with `adjustment` added."""
    rows, full_design, leverage = problem.rows, problem.term_set.full_design, uncertainty.leverage
    gradient = rows.compute_gradient(full_design, fit.predictor, fit.ranking.scores)
    gradient = gradient / fit.ranking.slope
    reported_variances = uncertainty.covariance.diagonal() / leverage.inverse_hessian.diagonal()
    tests: dict[int, TermTest] = {}
    for design, terms in _iterate_batches(problem.term_set.terms, fit):
        score_variance = uncertainty.score_variance
        if score_variance is not None and design is not fit.working_design:
            score_variance = compute_score_variance(rows, fit, design, leverage)
        batch_gradient = gradient[full_design.find_column_indices(design)]
        quadratic = linearise_loss(problem, fit, (design, batch_gradient))
        inverse_hessian = replace(fit, working_design=design).get_inverse_hessian(rows)
        model = SweptQuadratic(quadratic, terms, fit.forms, inverse_hessian)
        design_effects, batch_df = compute_design_effects(model, rows, fit, score_variance)
        null_variances = fit.ranking.tau**2 * design_effects
        for term_id in design.spans.keys() - tests.keys():
            term, form = terms[term_id], fit.forms.get(term_id, ABSENT_FORM)
            span, model_span = design.spans[term_id], fit.predictor.design.spans.get(term_id)
            block, variances = model.compute_partial_block(term_id), null_variances[span].copy()
            if form.components == term.leading_components and not term.parents:
                # Coefficients that have reported standard errors are tested with those.
                variances[: form.size] = reported_variances[model_span]
            if term_id in problem.term_set.forced_ids:
                change = adjustment.get_term_coefficients(term_id).dot(block[: form.size])
                block[-1] = block[:, -1] = block[-1] + change
            df = uncertainty.coefficient_df[model_span] if form.size else batch_df[span]
            term_df = compute_term_df(term, df) if np.isfinite(df[0]) else math.inf
            test = _test_term(
                model, fit, term_id, block, variances, uncertainty.residual_df, max(term_df, 1)
            )
            tests[term_id] = test._replace(degrees_of_freedom=term_df)
        for term_id, selected_id in _find_substitutes(model, fit, null_variances, tests):
            selected_ids = sorted({*tests[term_id].substitutes_for, selected_id})
            tests[term_id] = tests[term_id]._replace(substitutes_for=tuple(selected_ids))
    return tests


def _iterate_batches(terms: dict[int, Term], fit: Fit) -> Iterator[tuple[Design, dict[int, Term]]]:
    """Yield the working design and its terms, then the model's terms with batches of the others."""
    yield fit.working_design, terms
    other_ids = sorted(terms.keys() - fit.working_design.bases.keys())
    if not other_ids:
        return
    selected = {
        term_id: terms[term_id].truncate_basis(1) if form.size == 1 else terms[term_id]
        for term_id, form in fit.forms.items()
    }
    batch_size = max(MIN_TERM_TEST_BATCH_SIZE, len(fit.forms))
    for start in range(0, len(other_ids), batch_size):
        batch = selected | {
            term_id: terms[term_id].truncate_basis(SCREENED_OUT_BASIS_SIZE)
            for term_id in other_ids[start : start + batch_size]
        }
        yield Design({term_id: batch[term_id].basis for term_id in sorted(batch)}), batch


def _test_term(
    model: SweptQuadratic,
    fit: Fit,
    term_id: int,
    block: Floats,
    null_variances: Floats,
    residual_df: float,
    term_df: float,
) -> TermTest:
    """Test one term from its `block`, in which all other terms are projected out.

    `null_variances` are the expected squared scores of its basis functions if it has no effect.
    Selected components get F tests on `residual_df`, and the others score tests. Both are limited
    to `term_df`, the degrees of freedom of the term's design effect.
    """
    fitted_df, score_df = min(residual_df, term_df), min(SCORE_TEST_DF, term_df)
    term, row_count = model.terms[term_id], model.quadratic.row_count
    if isinstance(term, InteractionTerm):
        ordered = get_submatrix(block, np.append(term.smoothness_order, len(null_variances)))
        tests = ScoreTests(ordered, null_variances[term.smoothness_order], row_count)
        is_ordered = not all(term.is_margin_discrete)
        return TermTest(tests.compute_effect_p_value(is_ordered, fitted_df), None)
    components = fit.forms.get(term_id, ABSENT_FORM).components
    tests = ScoreTests(block, null_variances, row_count)
    p_effect = tests.compute_effect_p_value(term.is_ordered, fitted_df if components else score_df)
    p_nonlinear = None
    if term.leading_components == {"curve"}:  # a cyclic term has no linear component
        p_nonlinear = p_effect
    elif "curve" in term.all_components:
        smooth_df = fitted_df if "curve" in components else score_df
        p_nonlinear = tests.compute_blockwise_p_value(1, smooth_df)
    if components:
        return TermTest(p_effect, p_nonlinear, _compute_concurvity(model, fit, term_id, block))
    root, estimate = _estimate_omitted_effect(block, null_variances[: term.leading_size], row_count)
    return TermTest(p_effect, p_nonlinear, error_root=root, standardised_estimate=estimate)


def _compute_concurvity(model: SweptQuadratic, fit: Fit, term_id: int, block: Floats) -> float:
    """Return the fraction of the variance of a term's fitted effect that other terms explain."""
    gram, span = model.quadratic.gram, model.quadratic.design.spans[term_id]
    indices = model.terms[term_id].get_coordinates(fit.forms[term_id].components)
    estimate = fit.predictor.get_term_coefficients(term_id)
    marginal = float(estimate.dot(get_submatrix(gram[span, span], indices).dot(estimate)))
    marginal -= float(gram[0, span.start + indices].dot(estimate)) ** 2 / gram[0, 0]
    partial = float(estimate.dot(get_submatrix(block, indices).dot(estimate)))
    return min(max(1 - partial / marginal, 0.0), 1.0) if marginal > 0 else 0.0


def _estimate_omitted_effect(
    block: Floats, null_variances: Floats, row_count: float
) -> tuple[Floats, Floats]:
    """Return the `error_root` and the `standardised_estimate` of an unselected term.

    With b the estimate of its leading coefficients and V their covariance, the root is the Cholesky
    factor L of `V + b b'`, and the standardised estimate is `L^-1 b`.
    """
    size, ridge = len(null_variances), SCORE_TEST_RIDGE * row_count
    if size == 1:
        information = max(block[0, 0], ridge)
        slope = block[0, -1] / information
        error = (null_variances[0] / information + slope**2) ** 0.5
        return np.array([[error]]), np.array([slope / error])
    inverse_information = invert_matrix(block[:size, :size] + ridge * np.eye(size))
    estimate = inverse_information.dot(block[:size, -1])
    mse = float(null_variances.mean()) * inverse_information + estimate[:, None] * estimate
    root = np.linalg.cholesky(mse + 1e-12 * np.trace(mse) * np.eye(size))
    return root, np.linalg.solve(root, estimate)


def _find_substitutes(
    model: SweptQuadratic, fit: Fit, null_variances: Floats, tests: dict[int, TermTest]
) -> Iterator[tuple[int, int]]:
    """Yield the ids of a term and of a selected main effect for which it could substitute.

    The first is unselected or not significant, but explains much of the second's fitted effect,
    and is significant without it.
    """
    design = model.quadratic.design
    gram = model.quadratic.gram
    row_count = model.quadratic.row_count
    term_ids = np.array(list(design.spans))
    starts = [span.start for span in design.spans.values()]
    for selected_id, form in fit.forms.items():
        selected = model.terms[selected_id]
        if selected.parents:
            continue
        coefficients = fit.predictor.get_term_coefficients(selected_id)
        indices = design.spans[selected_id].start + selected.get_coordinates(form.components)
        cross_products = coefficients.dot(gram[indices])
        sum_of_squares = cross_products[indices].dot(coefficients)
        # By chance alone, a squared cross product has the expectation `sum_of_squares`.
        explained = np.add.reduceat(cross_products**2 - sum_of_squares, starts)
        is_collinear = explained > MIN_SUBSTITUTE_R_SQUARED * sum_of_squares * row_count
        candidate_ids = [
            term_id
            for term_id in term_ids[is_collinear].tolist()
            if term_id not in fit.forms
            or (
                tests[term_id].p_effect > SUBSTITUTE_ALPHA > tests[selected_id].p_effect
                and not model.terms[term_id].parents
            )
        ]
        if not candidate_ids:
            continue
        model.set_form(selected_id, ABSENT_FORM)
        for term_id in candidate_ids:
            block = model.compute_partial_block(term_id)
            is_ordered = model.terms[term_id].is_ordered
            score_tests = ScoreTests(block, null_variances[design.spans[term_id]], row_count)
            if score_tests.compute_effect_p_value(is_ordered, SCORE_TEST_DF) < SUBSTITUTE_ALPHA:
                yield term_id, selected_id
        model.set_form(selected_id, form)
