"""The loop of the default method: update the errors' model, propose, select, and take a step."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from rankgam.arrays import Floats
from rankgam.design.rows.cross_products import select_submatrix
from rankgam.design.rows.design import Design
from rankgam.engine.components.main_effects import build_initial_form
from rankgam.engine.prior import Prior
from rankgam.engine.probabilities import compute_probabilities, find_runners_up
from rankgam.engine.problem.problem import Problem
from rankgam.engine.solvers.fit import Fit, get_structure
from rankgam.engine.solvers.quadratic import SweptQuadratic
from rankgam.engine.solvers.steps import fit_intercept, linearise_loss, move_fit
from rankgam.engine.state import State
from rankgam.engine.variance.score_variance import (
    Leverage,
    compute_design_effects,
    compute_score_variance,
    has_iid_scores,
)
from rankgam.engine.working_model import Move, WorkingModel
from rankgam.losses.adaptive import build_quantile_loss, choose_efficient_loss
from rankgam.losses.functions import WILCOXON_LOSS, Loss

MAX_LOOP_ITERATIONS, MAX_PROPOSAL_COUNT = 10, 8
DECISIVE_MARGIN = 3.0  # in J: more than a further iteration would change
# Wilcoxon scores stay if random effects have more than this mean leverage, since they would then
# interpolate their rows, or if a greater fraction of the rows is censored, which hides the errors.
MAX_RANDOM_EFFECTS_LEVERAGE, MAX_ADAPTIVE_CENSORED_FRACTION = 0.25, 0.1
# A cubic spline with k functions misses a smooth curve by about this times its size over k^4.
SPLINE_ERROR_FACTOR = 2.0
MAX_INTERPOLATING_FUNCTIONS = 4  # so few belong to a column whose every value has a knot

# Returns the state with candidates added, or None if it has no more to propose.
Generator = Callable[[State], State | None]


class ScoreVariance:
    """The sandwich's middle matrix, computed once for all the iterations that stay near one fit."""

    def __init__(self) -> None:
        self._cached: tuple[Design, Floats] | None = None

    def get_matrix(self, problem: Problem, fit: Fit) -> Floats | None:
        """Return it for the working design of `fit`; None if it is Z'Z or comes from clusters."""
        rows, design = problem.rows, fit.working_design
        if rows.cluster_count or has_iid_scores(problem, fit):
            return None
        if self._cached is None or not self._cached[0].contains_design(design):
            self._cached = (
                design,
                compute_score_variance(rows, fit, design, Leverage.from_fit(rows, fit)),
            )
        return select_submatrix(*self._cached, design)


def initialise_state(problem: Problem, requested_loss: Loss | None) -> State:
    """Return a fit of every line, cycle and factor, or of the forced terms if the rows are too few.

    A smooth joins by its score, since one fitted from the start could pass through an outlier.
    """
    term_set = problem.term_set
    structure = {k: term.required_components for k, term in term_set.terms.items()}
    leading = {k: structure[k] | term.leading_components for k, term in term_set.terms.items()}
    if term_set.is_within_budget(leading) and not term_set.needs_working_set:
        structure = leading
    forms = {
        term_id: build_initial_form(term_set.terms[term_id], components, term_set.row_count)
        for term_id, components in structure.items()
        if components
    }
    fit = fit_intercept(problem, requested_loss or WILCOXON_LOSS)
    fit = replace(
        fit,
        forms=forms,
        predictor=fit.predictor.to_design(term_set.build_design(structure)),
        working_design=term_set.build_full_design(forms),
        exceeds_trust_region=True,
    )
    state = State(problem, problem, replace(fit, edf=fit.compute_edf(problem.rows)), requested_loss)
    if forms:
        state = state.refit(state.convex_loss).replace_problem(problem)
    return replace(state, moves=(Move(0.0, state.fit.structure, state.fit.predictor),))


def fit_candidates(state: State, generators: Iterable[Generator] = ()) -> State:
    """Fit all plausible components together, under the screening prior and a convex loss.

    Whenever the fit has converged, the first of `generators` that has any adds its candidates.
    """
    pending, iteration_count, is_converged = list(generators), 0, False
    for _ in range(MAX_PROPOSAL_COUNT):
        if pending:
            state = state if state.is_minimised else state.refit(state.convex_loss)
            while pending and (proposed := pending[0](state)) is None:
                pending.pop(0)
            if proposed is None:
                return (
                    state.record_stage("screen", iteration_count, True)
                    if iteration_count
                    else state
                )
            state = proposed
        for _ in range(MAX_LOOP_ITERATIONS):
            state = state if state.is_minimised else state.refit(state.convex_loss)
            is_resolved = _is_noise_resolved(state)
            model = build_working_model(state)
            model.screen_components()
            state, iteration_count = take_step(state, model), iteration_count + 1
            if is_converged := is_resolved and (
                bool(pending) or not state.fit.exceeds_trust_region
            ):
                break
        if not pending:
            break
    return state.record_stage("screen", iteration_count, is_converged and not pending)


def select_model(state: State, min_effect: float = 0.0) -> State:
    """Minimise J under the adaptive loss, until no further iteration could change it decisively.

    No component is kept whose root mean square is below `min_effect`.
    """
    structures, prior, variance = [], None, ScoreVariance()
    for iteration in range(1, MAX_LOOP_ITERATIONS + 1):
        structures.append(state.fit.structure)
        move_count = len(state.moves)
        state = state if state.is_minimised else state.refit(choose_loss(state))
        state, prior, is_converged = select_once(state, min_effect, prior, variance)
        structure = state.fit.structure
        is_stationary = all(move.fall < DECISIVE_MARGIN for move in state.moves[move_count:])
        has_additions = any(not c <= structures[-1].get(k, set()) for k, c in structure.items())
        is_decisive = all(margin > DECISIVE_MARGIN for margin, _ in state.runners_up)
        if (
            structure in structures
            or (is_decisive and not has_additions)
            or (is_stationary and iteration > 1)
        ):
            return state.record_stage("select", iteration, is_converged)
    return state.record_stage("select", MAX_LOOP_ITERATIONS, False)


def select_once(
    state: State, min_effect: float, prior: Prior | None, variance: ScoreVariance
) -> tuple[State, Prior, bool]:
    """Minimise J on one linearisation. Return the state, the prior, and whether that converged."""
    model, term_set = build_working_model(state, variance), state.problem.term_set
    main_effects = [k for k in model.quadratic.design.spans if not term_set.terms[k].parents]
    evidence = [model.get_evidence(k) for k in main_effects if term_set.terms[k].is_selectable]
    prior = (prior or model.prior).estimate_narrow_fraction(evidence)
    is_converged = model.select_components(prior)
    min_effect = max(min_effect, _estimate_spline_error(state.fit))
    if min_effect > state.fit.ranking.tau / state.problem.rows.effective_count**0.5:
        model.exclude_small_components(min_effect)
    state = replace(
        state,
        runners_up=find_runners_up(model),
        probabilities=compute_probabilities(model, term_set),
    )
    return take_step(state, model), prior, is_converged


def choose_loss(state: State, allows_skew: bool = True) -> Loss:
    """Return the requested loss, or else the most efficient one for the present residuals."""
    problem, fit = state.problem, state.fit
    row_count = problem.rows.effective_count
    if state.requested_loss is not None:
        return state.requested_loss
    if fit.random_effects_edf > MAX_RANDOM_EFFECTS_LEVERAGE * row_count:
        return WILCOXON_LOSS
    if problem.is_heteroscedastic:
        # Other scores estimate another quantile, which moves with the scale of skewed errors.
        return build_quantile_loss(0.5, row_count, problem.censored_fractions)
    if sum(problem.censored_fractions) > MAX_ADAPTIVE_CENSORED_FRACTION:
        return WILCOXON_LOSS
    loss = choose_efficient_loss(fit.loo_residuals, fit.compute_next_bandwidth(problem))
    return loss if allows_skew or not loss.skew else fit.ranking.loss


def build_working_model(state: State, variance: ScoreVariance | None = None) -> WorkingModel:
    """Linearise the loss at the fit. The evidence allows for clusters and random effects, and for
    the scores' `variance` if that is given."""
    problem, rows = state.problem, state.problem.rows
    quadratic = linearise_loss(problem, state.fit)
    fit = replace(state.fit, working_design=quadratic.design)
    inverse_hessian = fit.get_inverse_hessian(rows)
    swept = SweptQuadratic(quadratic, problem.term_set.terms, fit.forms, inverse_hessian)
    if variance is None and not rows.cluster_count:
        return WorkingModel(swept, problem.term_set)
    matrix = None if variance is None else variance.get_matrix(problem, fit)
    design_effects, df = compute_design_effects(swept, rows, fit, matrix)
    return WorkingModel(swept, problem.term_set, design_effects, None if variance is None else df)


def take_step(state: State, model: WorkingModel) -> State:
    """Move the fit to the minimum of `model`, and forget the interactions that it eliminated."""
    problem, fit = state.problem, state.fit
    forms = fit.forms if model.forms == fit.forms else model.forms
    design, structure = fit.predictor.design, get_structure(forms)
    if structure != fit.structure:
        design = problem.term_set.build_design(structure)
    fit = replace(fit, working_design=model.quadratic.design)
    rows, inverse_hessian = problem.rows, model.swept.inverse_hessian
    target = model.swept.build_predictor().to_design(design)
    if (
        inverse_hessian is not None
        and fit.get_projection(rows).compute_gram(fit.working_design) is model.quadratic.gram
    ):  # `replace` shares the cache with the moved fit, which then needs no factorisation
        replace(fit, forms=forms, predictor=target).cache_inverse_hessian(rows, inverse_hessian)
    fit = move_fit(problem, fit, forms, target)
    state = replace(state, fit=fit, is_minimised=False, moves=(*state.moves, *model.moves))
    return state.remove_terms(problem.term_set.interactions.keys() - forms.keys())


def _is_noise_resolved(state: State) -> bool:
    """Return whether the scores' bandwidth is below the residuals' scale, or the fit is exact."""
    fit, problem = state.fit, state.problem
    is_exact = fit.ranking.is_exact_fit(problem.rows.effective_count)
    return is_exact or fit.ranking.bandwidth < fit.residuals.scale + problem.tie_width


def _estimate_spline_error(fit: Fit) -> float:
    """Return about how far the smooth effects lie from their best splines.

    In data without noise that error is all there is, and other terms must not be kept to fit it.
    """
    smooths = [
        fit.predictor.get_term_coefficients(term_id)[1:]
        for term_id, components in fit.structure.items()
        if "curve" in components
    ]
    errors = [
        np.linalg.norm(smooth) / len(smooth) ** 4
        for smooth in smooths
        if len(smooth) > MAX_INTERPOLATING_FUNCTIONS
    ]
    return SPLINE_ERROR_FACTOR * float(max(errors, default=0.0))
