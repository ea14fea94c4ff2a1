"""The default method: which generators the loop runs, and in which order. See docs/method.md."""

import math
from dataclasses import replace
from functools import partial

from rankgam.auxiliary.heteroscedasticity import select_auxiliary_terms, update_scale_model
from rankgam.auxiliary.link import suggest_link
from rankgam.auxiliary.missing_values import fit_missing_values
from rankgam.auxiliary.missingness import estimate_residual_shifts, update_missing_shifts
from rankgam.auxiliary.monotone import select_monotone_terms
from rankgam.auxiliary.pilot import fit_pilot
from rankgam.auxiliary.quantile import fit_quantile
from rankgam.candidates.dependence import select_dependence
from rankgam.candidates.dependent_confounders import update_confounders
from rankgam.candidates.groupings import add_groupings
from rankgam.candidates.interactions import ColumnPairs, InteractionGenerator
from rankgam.candidates.knots import propose_knots
from rankgam.candidates.row_shifts import propose_row_shifts
from rankgam.candidates.slope_interactions import find_forced_slope_interactions
from rankgam.design.rows.table import Table
from rankgam.engine.dependence_selection import eliminate_random_effects
from rankgam.engine.loop import choose_loss, fit_candidates, select_model
from rankgam.engine.problem.dependence_candidates import DependenceCandidates
from rankgam.engine.problem.problem import find_forced_interactions
from rankgam.engine.problem.units import ResponseUnits
from rankgam.engine.row_shifts import select_row_shifts
from rankgam.engine.solvers.steps import recentre_fit, rerank_residuals
from rankgam.engine.state import State
from rankgam.engine.working_model import Move
from rankgam.losses.functions import Loss
from rankgam.outcome import MethodOutcome, PathPoint
from rankgam.published.exact import minimise_unsmoothed

FINAL_STEP_TOLERANCE = 1e-3  # a chi-square: such a step moves no estimate by 0.03 standard errors
FINAL_STEP_DF = 10  # a larger model has that tolerance for every so many degrees of freedom
MAX_UNSMOOTHED_TIE_WIDTH = 3.0  # in standard errors; an unsmoothed fit would stop at wider ties


def fit_default(
    table: Table,
    units: ResponseUnits,
    loss: Loss | None,
    quantile: float,
    min_effect: float,
    allowed_interactions: ColumnPairs | None,
    dependence: DependenceCandidates,
) -> MethodOutcome:
    """Select and fit a model of `table`. Without a `loss`, it is chosen from the residuals."""
    problem, state = fit_pilot(table, units, loss, dependence)
    if problem.rows.is_sampled:  # the fit so far is of a pilot sample
        state = fit_candidates(state, [propose_knots])
        state = state.replace_problem(problem.with_refined_terms(state.problem.term_set))
        state = fit_candidates(state)
    state = fit_missing_values(state)
    if dependence.groupings:
        state = fit_candidates(add_groupings(state, table, dependence))
    state = select_dependence(fit_candidates(state, [propose_knots]), table, dependence)
    state = fit_candidates(state, [propose_row_shifts])
    link = suggest_link(state, units)
    forced = find_forced_interactions(table.schema, state.problem)
    if allowed_interactions is None or allowed_interactions:  # unless the search is turned off
        named = {frozenset(pair) for pair in forced}
        forced += [ids for ids in find_forced_slope_interactions(state) if {*ids} not in named]
    state = fit_candidates(state, [InteractionGenerator(forced, allowed_interactions)])
    if state.problem.term_set.interactions:  # which may explain a random slope or a series
        state = eliminate_random_effects(state)
    state = update_confounders(state, table, dependence)

    state = select_model(update_scale_model(state, is_selected=False), min_effect)
    if state.fit.ranking.loss.skew:  # under which an effect may be only a change of scale
        state = update_scale_model(state, is_selected=True)
        if state.scale_model is not None:
            state = select_model(state, min_effect)
    state = update_missing_shifts(state, state.fit.ranking.loss)
    state, contradicted_ids = select_monotone_terms(state, min_effect)
    state, excluded_rows = select_row_shifts(state)
    state = _refit_selected_model(state)
    if quantile != 0.5:
        state = fit_quantile(state, quantile, min_effect)
    term_count = state.problem.term_set.selectable_count
    return MethodOutcome(
        state.problem,
        state.fit,
        state.scale_model,
        _build_path(state),
        state.runners_up,
        state.stages,
        excluded_rows,
        cluster_columns=state.cluster_columns,
        select_terms=partial(select_auxiliary_terms, term_count=term_count),
        missing_shifts=state.missing_shifts,
        estimate_residual_shifts=estimate_residual_shifts,
        better_link=link,
        id_codes=state.id_codes,
        contradicted_ids=contradicted_ids,
        probabilities=state.probabilities,
    )


def _refit_selected_model(state: State) -> State:
    """Fit the selected structure to `FINAL_STEP_TOLERANCE`, and a requested loss unsmoothed."""
    terms = state.problem.term_set.terms
    forms = {k: terms[k].build_final_form(form) for k, form in state.fit.forms.items()}
    loss = choose_loss(state, allows_skew=bool(state.fit.ranking.loss.skew))
    state = replace(state, fit=replace(state.fit, forms=forms))
    state = state.minimise_loss(loss, FINAL_STEP_TOLERANCE * max(state.fit.edf / FINAL_STEP_DF, 1))
    problem, fit = state.problem, state.fit
    standard_error = fit.ranking.tau / problem.term_set.row_count**0.5
    has_narrow_ties = problem.tie_width < MAX_UNSMOOTHED_TIE_WIDTH * standard_error
    if state.requested_loss and has_narrow_ties and not problem.is_censored:
        fit = recentre_fit(problem, minimise_unsmoothed(problem, fit))
        fit = rerank_residuals(problem, fit, loss)
    fit = recentre_fit(problem, fit)
    fit = fit.with_calibrated_ranking(fit.ranking)
    return replace(state, fit=fit).record_stage("finish", 1, fit.converged)


def _build_path(state: State) -> list[tuple[float, PathPoint]]:
    """Return J and the main effects: at the start, after each change of a label, and at the end.

    J is the sum of its falls, each under the prior and the linearisation of its own iteration.
    """
    main_ids, path, criterion = state.problem.term_set.main_effects.terms.keys(), [], 0.0
    for move in *state.moves, Move(0.0, state.fit.structure, state.fit.predictor):
        criterion -= max(move.fall, 0.0)  # a move that an interaction forces is part of its fall
        structure = {k: components for k, components in move.structure.items() if k in main_ids}
        path.append((criterion, PathPoint((math.nan, math.nan), move.predictor, structure)))
    return path
