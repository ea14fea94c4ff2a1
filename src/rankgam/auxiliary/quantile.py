"""Quantile regression, starting from the final fit of the median.

Few rows lie beyond an extreme quantile, so a fit to its scores alone has a high variance. The
coefficients therefore start from the location-scale model, which all rows inform. The quantile's
scores select the terms by J, correct the coefficients, and give the standard errors.
"""

from collections.abc import Container
from dataclasses import replace
from functools import partial

import numpy as np

from rankgam.arrays import Floats
from rankgam.design.rows.chunk import Chunk
from rankgam.design.rows.linear_predictor import EMPTY_VECTOR, LinearPredictor
from rankgam.design.rows.sums import RowValues
from rankgam.design.terms.random_effects_prior import NO_RANDOM_EFFECTS
from rankgam.design.terms.term import Structure, TermForm
from rankgam.engine.components.main_effects import build_initial_form
from rankgam.engine.loop import ScoreVariance, select_once
from rankgam.engine.problem.problem import Problem
from rankgam.engine.solvers.fit import Fit, get_structure
from rankgam.engine.solvers.steps import recentre_fit, rerank_residuals
from rankgam.engine.state import State
from rankgam.engine.variance.error_quantiles import ERROR_QUANTILE_LEVELS, estimate_error_quantiles
from rankgam.engine.variance.expectation_propagation import compute_loo_offsets
from rankgam.losses.adaptive import build_quantile_loss
from rankgam.losses.functions import Loss
from rankgam.losses.ranking import MAX_MEAN_LEVERAGE

# A term's correction is zero up to this chi-square per degree of freedom, which is AIC's threshold.
CORRECTION_THRESHOLD_PER_DF = 2.0


def fit_quantile(state: State, level: float, min_effect: float) -> State:
    """Return the fit of the quantile at `level`, from the fit of the median in `state`.

    No component is kept whose root mean square is below `min_effect`.
    """
    median = state.fit
    state = state.replace_problem(state.full_problem.map_chunks(partial(_to_loo_response, median)))
    problem, terms = state.problem, state.problem.term_set.terms
    row_count = problem.rows.effective_count
    loss = build_quantile_loss(level, row_count, problem.censored_fractions)
    target = _build_location_scale_quantile(problem, state.fit, level)
    scale_ids = state.scale_model.linear_predictor.design.bases if state.scale_model else {}
    initial_forms = {
        k: terms[k].build_final_form(
            build_initial_form(terms[k], terms[k].leading_components, row_count)
        )
        for k in scale_ids
    } | median.forms
    initial = _project_target(problem, state.fit, initial_forms, target, loss)

    state = _select_terms(replace(state, fit=initial), median.structure, scale_ids, min_effect)
    # All rows inform the median's smoothing parameters, so they stay if the components do.
    forms = {
        k: initial_forms[k] if initial.structure.get(k) == form.components else form
        for k, form in state.fit.forms.items()
    }
    median = replace(median, working_design=state.fit.working_design)
    fit = _project_target(state.problem, median, forms, target, loss)
    fit = _take_shrunken_step(state.problem, fit)
    return replace(state, fit=fit).record_stage("quantile", 1, True)


def _select_terms(
    state: State, median_structure: Structure, scale_ids: Container[int], min_effect: float
) -> State:
    """Minimise J under the quantile's scores, over the structures that the median's allows.

    An effect on the median shifts every quantile, unless its effect on the scale cancels that. So a
    term keeps its components in `median_structure`, or loses all if it is one of `scale_ids`.
    """
    terms, restricted = state.problem.term_set.terms, {}
    for term_id, components in median_structure.items():
        choices = tuple(
            choice
            for choice in terms[term_id].choices
            if components <= choice or (not choice and term_id in scale_ids)
        )
        restricted[term_id] = replace(terms[term_id], choices=choices)
    selected, *_ = select_once(
        state.replace_terms(terms | restricted), min_effect, None, ScoreVariance()
    )
    # A label that the quantile's scores could not remove is as probable as it is for the median.
    probabilities = selected.probabilities | {
        term_id: state.probabilities[term_id]
        for term_id in median_structure.keys() & state.probabilities.keys()
        if term_id not in scale_ids
        and selected.fit.structure.get(term_id) == median_structure[term_id]
    }
    selected = selected.replace_terms({k: terms[k] for k in selected.problem.term_set.terms})
    return replace(selected, probabilities=probabilities)


def _to_loo_response(fit: Fit, chunk: Chunk) -> Chunk:
    """Return `chunk` with a response whose residuals under `fit` are the leave-one-out ones."""
    offsets = compute_loo_offsets(fit, chunk, min(fit.mean_leverage, MAX_MEAN_LEVERAGE))
    return replace(chunk.without_sites(), response=chunk.response + offsets)


def _build_location_scale_quantile(problem: Problem, median: Fit, level: float) -> RowValues:
    """Return a function of rows: their `median` plus their scale times the errors' quantile."""
    rows, predictor = problem.rows, median.predictor
    fitted, residuals = (
        predictor.compute_values(rows.sample),
        predictor.compute_residuals(rows.sample),
    )
    bin_centres, bin_quantiles = estimate_error_quantiles(problem, median, rows, fitted, residuals)
    errors = [np.interp(level, ERROR_QUANTILE_LEVELS, quantiles) for quantiles in bin_quantiles]

    def compute_quantiles(chunk: Chunk) -> Floats:
        medians = predictor.compute_values(chunk)
        return medians + chunk.multiply_by_scales(np.interp(medians, bin_centres, errors))

    return compute_quantiles


def _project_target(
    problem: Problem, fit: Fit, forms: dict[int, TermForm], target: RowValues, loss: Loss
) -> Fit:
    """Return the least-squares fit of `forms` to `target`, with its residuals ranked under `loss`.

    The penalty applies to the change from the coefficients of `fit`, which are already shrunk.
    """
    rows, design = problem.rows, problem.term_set.build_design(get_structure(forms))
    start = fit.predictor.to_design(design)
    working_design = problem.term_set.build_full_design({*fit.working_design.bases, *forms})
    fit = replace(fit, forms=forms, predictor=start, working_design=working_design)

    def compute_weighted_differences(chunk: Chunk) -> Floats:
        return chunk.compute_hessian_weights() * (target(chunk) - start.compute_values(chunk))

    inverse_hessian = fit.get_unadjusted_inverse_hessian(rows)
    step = inverse_hessian.dot(rows.compute_cross_product(design, compute_weighted_differences))
    predictor = replace(start, coefficients=start.coefficients + step)
    edf = float(np.vdot(inverse_hessian, fit.get_gram(rows)))
    return _rank_marginal_residuals(problem, replace(fit, predictor=predictor, edf=edf), loss)


def _rank_marginal_residuals(problem: Problem, fit: Fit, loss: Loss) -> Fit:
    """Return `fit` centred and ranked under `loss`, as if it had no random effects.

    Their variances are relative to `tau^2`, so they are rescaled for the new `tau`.
    """
    fit = recentre_fit(problem, replace(fit, ranking=replace(fit.ranking, loss=loss)))
    if not fit.random_effects_prior.components:
        return rerank_residuals(problem, fit, loss)
    marginal = replace(
        fit,
        random_effects_prior=NO_RANDOM_EFFECTS,
        predictor=replace(fit.predictor, random_effects=EMPTY_VECTOR),
        random_effects_edf=0.0,
    )
    ranking = rerank_residuals(problem, marginal, loss).ranking
    prior = fit.random_effects_prior.scale_variances((fit.ranking.tau / ranking.tau) ** 2)
    return replace(fit, ranking=ranking, random_effects_prior=prior)


def _take_shrunken_step(problem: Problem, fit: Fit) -> Fit:
    """Return `fit` after a Newton step with a James-Stein factor for each unrequested term."""
    term_set = problem.term_set
    rows, design, ranking = problem.rows, fit.predictor.design, fit.ranking
    inverse_hessian = fit.get_unadjusted_inverse_hessian(rows)
    gradient = rows.compute_gradient(design, fit.predictor, ranking.scores) / ranking.slope
    step = inverse_hessian.dot(gradient)
    coefficient_edf = np.einsum("ij,ij->i", inverse_hessian, fit.get_unadjusted_gram(rows))
    for term_id, span in design.spans.items():
        is_optional = term_id in term_set.confounders and term_id not in term_set.forced_ids
        if is_optional or not term_set.terms[term_id].required_components:
            covariance = ranking.tau**2 * inverse_hessian[span, span]
            chi_square = step[span].dot(np.linalg.solve(covariance, step[span]))
            threshold = CORRECTION_THRESHOLD_PER_DF * coefficient_edf[span].sum()
            step[span] *= 1 - threshold / max(chi_square, threshold, 1e-300)
    predictor = fit.predictor + LinearPredictor(design, step, 0 * fit.predictor.random_effects)
    return _rank_marginal_residuals(problem, replace(fit, predictor=predictor), ranking.loss)
