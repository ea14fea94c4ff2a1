"""The screen for between-group terms that explain the groups' random slopes.

The random slopes absorb such an interaction, so the rows' scores do not show it.
"""

from dataclasses import replace

import numpy as np
from scipy.special import chdtri, fdtrc

from rankgam.arrays import Floats
from rankgam.candidates.random_slopes import find_between_terms, sum_design_by_group
from rankgam.design.terms.random_effects import GroupEffect
from rankgam.engine.state import State


def find_forced_slope_interactions(state: State) -> list[tuple[int, int]]:
    """Return the term ids of each forced between-group term and each variable of a random slope.

    The groups' slopes would otherwise absorb that term's effect on them.
    """
    term_set, pairs = state.problem.term_set, []
    for index, effect in enumerate(state.fit.random_effects_prior.components):
        if isinstance(effect, GroupEffect) and effect.slopes and term_set.forced_ids:
            forced_ids = find_between_terms(state, index).intersection(term_set.forced_ids)
            slope_ids = [term_set.term_ids_by_column.get(slope.column) for slope in effect.slopes]
            pairs += [
                (min(k, j), max(k, j)) for k in forced_ids for j in slope_ids if j not in (None, k)
            ]
    return sorted(set(pairs))


def screen_slope_interactions(state: State) -> dict[tuple[int, int], float]:
    """Return a chi-square for the ids of each between-group term and each random slope's variable.

    It has one degree of freedom, and tests the regression of the predicted slopes on that term.
    """
    fit, term_set, chi_squares = state.fit, state.problem.term_set, {}
    prior, term_ids = fit.random_effects_prior, term_set.term_ids_by_column
    for index, effect in enumerate(prior.components):
        if not isinstance(effect, GroupEffect) or not effect.slopes:
            continue
        sums = sum_design_by_group(state, index)
        has_rows = sums[:, 0] > 0
        means = sums[has_rows] / sums[has_rows, :1]
        slopes_by_id = {
            term_ids[slope.column]: fit.predictor.random_effects[prior.locations[effect_id][0]]
            for slope, effect_id in zip(effect.slopes, effect.ids[1:], strict=True)
            if slope.column in term_ids
        }
        for between_id in find_between_terms(state, index) - slopes_by_id.keys():
            span, term = fit.working_design.spans[between_id], term_set.terms[between_id]
            regressors = means[:, span][:, : term.leading_size]
            for term_id, slopes in slopes_by_id.items():
                chi_squares[between_id, term_id] = _test_regression(regressors, slopes[has_rows])
    return chi_squares


def _test_regression(regressors: Floats, values: Floats) -> float:
    """Return the chi-square with the p-value of the F test of `values` on `regressors`."""
    regressors, values = regressors - regressors.mean(axis=0), values - values.mean()
    coefficients, _, rank, _ = np.linalg.lstsq(regressors, values)
    fitted, df = regressors.dot(coefficients), len(values) - rank - 1
    if min(rank, df) < 1:
        return 0.0
    f_statistic = df / rank * fitted.dot(fitted) / max(np.sum((values - fitted) ** 2), 1e-300)
    return float(chdtri(1, max(fdtrc(rank, df, f_statistic), 1e-300)))


def add_unshrunk_term(state: State, term_id: int) -> State:
    """Return the state with the between-group term `term_id` in the model, and its levels unshrunk.

    The term and its interaction are the means of the groups' intercepts and slopes. If those are
    almost collinear, independent priors on both would shrink each to match the other.
    """
    terms = state.problem.term_set.terms
    term = terms[term_id]
    if term.is_ordered and term_id in state.fit.forms:
        return state
    if not term.is_ordered:
        term = replace(term, unpenalised_count=term.leading_size)
    form = term.build_unpenalised_form(term.leading_components)
    return state.replace_terms(terms | {term_id: term}).replace_forms({term_id: form})
