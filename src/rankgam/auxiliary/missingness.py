"""The selection of missingness indicators: the mean shift of the rows that lack a covariate.

An indicator is an unpenalised component that J selects, whether or not its covariate has an effect.
"""

from collections.abc import Collection
from dataclasses import replace
from functools import partial

import numpy as np

from rankgam.arrays import Floats
from rankgam.auxiliary.indicator_statistics import (
    Shifts,
    add_offsets,
    apply_missing_shifts,
    compute_indicator_statistics,
    compute_shift_covariance,
)
from rankgam.design.rows.censoring import estimate_distribution
from rankgam.design.rows.linear_predictor import LinearPredictor
from rankgam.design.terms.factor import build_factor_term
from rankgam.design.terms.term import Term
from rankgam.engine.loop import MAX_LOOP_ITERATIONS
from rankgam.engine.prior import Prior
from rankgam.engine.problem.problem import Problem
from rankgam.engine.problem.term_set import TermSet
from rankgam.engine.solvers.fit import Fit
from rankgam.engine.solvers.quadratic import Quadratic, SweptQuadratic
from rankgam.engine.solvers.steps import fit_intercept
from rankgam.engine.state import SELECTION_STEP_TOLERANCE_PER_DF, State
from rankgam.engine.working_model import WorkingModel
from rankgam.losses.functions import WILCOXON_LOSS, Loss


def update_missing_shifts(state: State, loss: Loss) -> State:
    """Return the state with the indicators that minimise J, fitted under `loss`.

    If a term is forced, only the indicators of selected columns are candidates: missingness that
    the response causes would bias that term. See `estimate_residual_shifts` for the others.
    """
    term_set = state.problem.term_set
    term_ids = term_set.main_effects.terms.keys()
    return _fit_shifts(state, loss, term_ids & state.fit.forms if term_set.forced_ids else term_ids)


def estimate_residual_shifts(problem: Problem, fit: Fit) -> tuple[Shifts, Floats]:
    """Select the indicators of the columns that `fit` omits, with its coefficients held fixed.

    Return their coefficients, and the result of `compute_shift_covariance` for those. Without a
    forced term there are none, since `update_missing_shifts` has had them all as candidates.
    """
    term_set, predictor = problem.term_set, fit.predictor
    omitted_ids = term_set.main_effects.terms.keys() - fit.forms.keys()
    term_ids = omitted_ids & problem.rows.sample.missing_rows.keys()
    if not term_set.forced_ids or not term_ids:
        return {}, np.zeros((1, 1))
    problem = problem.map_chunks(lambda chunk: add_offsets(chunk, predictor.compute_values(chunk)))
    state = State(problem, problem, fit_intercept(problem, WILCOXON_LOSS), None)
    state = _fit_shifts(state, WILCOXON_LOSS, term_ids)
    shifts = state.missing_shifts
    return shifts, compute_shift_covariance(state.problem, state.fit, shifts)


def _fit_shifts(state: State, loss: Loss, candidate_ids: Collection[int]) -> State:
    """Alternate between the model's coefficients and the indicators of `candidate_ids`."""
    term_ids = sorted(state.problem.rows.sample.missing_rows.keys() & set(candidate_ids))
    state = _replace_shifts(state, {k: v for k, v in state.missing_shifts.items() if k in term_ids})
    for _ in range(MAX_LOOP_ITERATIONS if term_ids else 0):
        state = state if state.is_minimised else state.refit(loss)
        shifts, step_size = _select_shifts(state, term_ids)
        is_converged = step_size < SELECTION_STEP_TOLERANCE_PER_DF * max(len(shifts), 1)
        if is_converged and shifts.keys() == state.missing_shifts.keys():
            break
        state = _replace_shifts(state, shifts).refit(loss)
    return state


def _replace_shifts(state: State, shifts: Shifts) -> State:
    """Return the state with `shifts` in the offsets, instead of its present ones."""
    present = state.missing_shifts
    if shifts == present:
        return state
    changes = {k: shifts.get(k, 0.0) - present.get(k, 0.0) for k in shifts | present}
    problem = state.full_problem.map_chunks(partial(apply_missing_shifts, changes))
    return replace(state, missing_shifts=shifts).replace_problem(problem)


def _select_shifts(state: State, term_ids: list[int]) -> tuple[Shifts, float]:
    """Minimise J over the indicators of `term_ids`, on one linearisation.

    Return the selected coefficients, and the chi-square size of the step to them.
    """
    fit, row_count, tau = state.fit, state.problem.rows.effective_count, state.fit.ranking.tau
    statistics = compute_indicator_statistics(state.problem.rows, fit, term_ids)
    is_member = statistics.allocation > 0
    present = np.array([state.missing_shifts.get(k, 0.0) for k in term_ids]).dot(is_member)

    # The working model sees each indicator as a standardised binary factor.
    terms: dict[int, Term] = dict.fromkeys(range(len(present)), build_factor_term(0, np.ones(2)))
    term_set = TermSet(terms, row_count)
    scales = np.sqrt(statistics.information.diagonal() / row_count)
    gram = row_count * np.eye(1 + len(terms))
    gram[1:, 1:] = statistics.information / scales / scales[:, None]
    start = LinearPredictor(term_set.full_design, np.append(0, present * scales))
    gradient, df = np.append(0, statistics.scores / scales), max(row_count - fit.edf, 1)
    quadratic = Quadratic.from_gradient(start, gram, gradient, row_count, df, tau)
    forms = {
        index: term.build_unpenalised_form(term.all_components)
        for index, term in terms.items()
        if present[index]
    }
    model = WorkingModel(
        SweptQuadratic(quadratic, terms, forms),
        term_set,
        np.append(1, statistics.design_effects),
        np.append(state.problem.rows.cluster_count or np.inf, statistics.degrees_of_freedom),
    )
    model.select_components(Prior(row_count, state.problem.term_set.selectable_count))
    estimates = model.swept.build_predictor().coefficients[1:] / scales

    # Rank scores are bounded, so a Newton step beyond the trust region can be far too short.
    step = estimates - present
    if (excess := np.abs(step) * (estimates != 0) - tau).max(initial=0) > 0:
        index = excess.argmax()
        difference = _compute_median_difference(state, term_ids[is_member[:, index].argmax()])
        estimates[index] = present[index] + step[index] * max(difference / step[index], 1)
    sizes = statistics.allocation.dot(estimates).tolist()
    shifts = {term_id: size for term_id, size in zip(term_ids, sizes, strict=True) if size}
    return shifts, float(step.dot(statistics.information).dot(step)) / tau**2


def _compute_median_difference(state: State, term_id: int) -> float:
    """Return the median residual where the term's covariate is missing, less that elsewhere."""
    sample = state.problem.rows.sample
    residuals = sample.response - state.fit.predictor.compute_values(sample)
    observed_weights = sample.get_observed_weights(term_id)
    missing, observed = (
        estimate_distribution(residuals, weights, sample.censoring).median
        for weights in (sample.weights - observed_weights, observed_weights)
    )
    return float(missing - observed)
