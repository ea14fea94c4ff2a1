"""The fit of the rows that lack a covariate: imputation, mean shift and added error variance."""

from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from rankgam.arrays import Floats
from rankgam.auxiliary.imputation import apply_imputations, fit_imputation
from rankgam.auxiliary.missingness import update_missing_shifts
from rankgam.design.rows.censoring import estimate_distribution
from rankgam.design.rows.chunk import Chunk
from rankgam.design.rows.gram import GramCache
from rankgam.design.rows.linear_predictor import LinearPredictor
from rankgam.design.terms.spline import SplineTerm
from rankgam.engine.loop import fit_candidates, select_model
from rankgam.engine.state import State

# The largest error scale of an incomplete row over a complete row's, which keeps weights finite.
MAX_IMPUTED_SCALE_RATIO = 100.0
MIN_COMPLETE_ROWS = 20  # with fewer, the error scale is estimated from all rows


class ImputationVariance(NamedTuple):
    """The variance that imputing one covariate adds to a row's error.

    `variances` are in units of the error variance, at the imputed `positions`. The estimation error
    of the imputation model adds `odds` times as much again to a sum over such rows.
    """

    positions: Floats
    variances: Floats
    odds: float


def fit_missing_values(state: State) -> State:
    """Impute the selected covariates, select missingness indicators, and weight incomplete rows.

    In `state`, a missing covariate has its mean effect.
    """
    if not state.problem.rows.sample.missing_rows:
        return state
    if _get_incomplete_terms(state):
        state = select_model(state)
    state, information_ratios = _impute_covariates(state)
    state = update_missing_shifts(state, state.convex_loss)
    if _get_incomplete_terms(state):
        state = _weight_incomplete_rows(state, information_ratios)
    return fit_candidates(state).record_stage("missing values", 1, True)


def _get_incomplete_terms(state: State) -> dict[int, SplineTerm]:
    """Return the terms in the model whose covariate has missing values, by id."""
    terms = state.full_problem.term_set.terms
    return {
        term_id: term
        for term_id in sorted(state.fit.forms)
        if isinstance(term := terms[term_id], SplineTerm) and term.basis.imputation_noise
    }


def _impute_covariates(state: State) -> tuple[State, dict[int, float]]:
    """Return the refitted state with imputed covariates, and each one's `information_ratio`."""
    problem, fit = state.full_problem, state.fit
    imputations, terms = [], dict(problem.term_set.terms)
    for term_id, term in _get_incomplete_terms(state).items():
        if term.has_linear and state.problem.rows.sample.get_observed_weights(term_id).any():
            imputation, noise = fit_imputation(state.problem, term_id, set(fit.forms))
            imputations.append(imputation)
            for k, basis in imputation.bases.items():
                terms[k] = replace(terms[k], basis=replace(basis, imputation_noise=noise))
    if not imputations:
        return state, {}
    term_set = replace(problem.term_set, terms=terms)
    rows = problem.rows.map_chunks(partial(apply_imputations, imputations))
    problem = replace(problem, rows=replace(rows, gram_cache=GramCache()), term_set=term_set)
    fit = replace(
        fit,
        predictor=replace(fit.predictor, design=term_set.build_design(fit.structure)),
        working_design=term_set.build_full_design(fit.working_design.bases),
    )
    state = replace(state, fit=fit).replace_problem(problem).refit(state.convex_loss)
    return state, {k: model.information_ratio for model in imputations for k in model.bases}


def _weight_incomplete_rows(state: State, information_ratios: dict[int, float]) -> State:
    """Return the state with the row scales and weights that the imputations' errors imply."""
    sample, predictor = state.problem.rows.sample, state.fit.predictor
    added = {
        term_id: _compute_imputation_variance(predictor, term_id, term, information_ratios)
        for term_id, term in _get_incomplete_terms(state).items()
    }
    weights = reduce(np.minimum, map(sample.get_observed_weights, added))
    weights = weights if np.count_nonzero(weights) >= MIN_COMPLETE_ROWS else sample.weights
    errors = estimate_distribution(predictor.compute_residuals(sample), weights, sample.censoring)
    max_added = max(float(variance.variances.max()) for variance in added.values())
    min_variance = max_added / MAX_IMPUTED_SCALE_RATIO**2
    error_variance = max(errors.scale**2, state.problem.tie_width**2, min_variance, 1e-300)
    added = {
        k: variance._replace(variances=variance.variances / error_variance)
        for k, variance in added.items()
    }
    return state.replace_problem(state.full_problem.map_chunks(partial(_apply_variances, added)))


def _compute_imputation_variance(
    predictor: LinearPredictor, term_id: int, term: SplineTerm, information_ratios: dict[int, float]
) -> ImputationVariance:
    """Return the variance of the term's effect over the plausible values, at each of its knots."""
    coefficients, noise = predictor.get_term_coefficients(term_id), term.basis.imputation_noise
    assert noise is not None
    effect = predictor.design.bases[term_id].combine_functions(coefficients)
    positions = np.arange(1.0, effect.interval_count)
    variances = np.full(len(positions), coefficients.dot(coefficients))
    if len(noise.anchors):
        values = noise.compute_plausible_values(term.basis.edges)
        effects = effect.evaluate(effect.to_positions(values.ravel()))
        variances = effects.reshape(values.shape).var(axis=0)
    missing_odds = noise.missing_fraction / (1 - noise.missing_fraction)
    return ImputationVariance(positions, variances, information_ratios.get(term_id, missing_odds))


def _apply_variances(imputations: dict[int, ImputationVariance], chunk: Chunk) -> Chunk:
    """Return `chunk` with the row scales and weights of generalised least squares.

    `imputations` gives the added variance for each term id.
    """
    row_variances, total_variances = np.ones((2, len(chunk)))
    for term_id in imputations.keys() & chunk.missing_rows.keys():
        missing, imputation = chunk.missing_rows[term_id], imputations[term_id]
        positions = chunk.positions[term_id, missing]
        added = np.interp(positions, imputation.positions, imputation.variances)
        row_variances[missing] += added
        total_variances[missing] += (1 + imputation.odds) * added
    deviations = np.sqrt(row_variances)
    scales = deviations * (1.0 if chunk.known_scales is None else chunk.known_scales)
    chunk = replace(chunk, row_scales=scales, known_scales=scales)
    return chunk.with_weight_multipliers(deviations / total_variances)
