"""Changes to the set of random effects in a fit."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from rankgam.arrays import Floats
from rankgam.design.rows.chunk import Chunk
from rankgam.design.rows.linear_predictor import LinearPredictor
from rankgam.design.terms.random_effects import GroupEffect, RandomEffect, RandomEffectId
from rankgam.design.terms.random_effects_prior import RandomEffectsPrior
from rankgam.design.terms.term import ABSENT_FORM, TermForm
from rankgam.engine.components.main_effects import build_initial_form
from rankgam.engine.state import State
from rankgam.engine.variance.reml import MIN_OUTLYING_GROUP_ROWS

MIN_COPY_COUNT = 1.5  # rows that repeat less often do so by chance, and still show the noise
GROUP_MEDIAN_ITERATIONS = 3  # of reweighted least squares, which bring a group near its median


def set_random_effects(state: State, components: Sequence[RandomEffect]) -> State:
    """Return the state with these random-effects `components`, to be fitted again.

    Effects that the fit has keep their values. New intercepts start near their groups' medians,
    since bounded scores would move a distant group only slowly. Confounders are released.
    """
    old = state.fit.random_effects_prior
    state = _release_confounders(state)
    term_set, effect_count = state.problem.term_set, sum(each.size for each in components)
    state = state.replace_terms(term_set.terms, random_effect_count=effect_count)
    if (copy_count := term_set.row_count / term_set.distinct_row_count) > MIN_COPY_COUNT:
        components = [replace(component, copy_count=copy_count) for component in components]
    parameter_count = sum(len(component.parameters) for component in components)
    prior = RandomEffectsPrior(tuple(components), np.zeros((1 + parameter_count,) * 2))
    effects = np.zeros(prior.size)
    for effect_id in prior.locations.keys() & old.locations.keys():
        old_effects = state.fit.predictor.random_effects[old.locations[effect_id][0]]
        effects[prior.locations[effect_id][0]] = old_effects

    def set_design(chunk: Chunk) -> Chunk:
        if not components:
            return replace(chunk.without_sites(), effect_indices=None, effect_multipliers=None)
        indices, loadings = prior.build_design(chunk.raw_columns)
        return replace(chunk, effect_indices=indices, effect_multipliers=loadings)

    problem = state.full_problem.map_chunks(set_design)
    predictor = replace(state.fit.predictor, random_effects=effects)
    for index, component in enumerate(components):
        if isinstance(component, GroupEffect) and component.ids[0] not in old.locations:
            span, _ = prior.locations[component.ids[0]]
            add_sums = partial(
                _sum_weighted_residuals,
                predictor=predictor,
                design_column=prior.get_design_column(index),
                min_residual=state.fit.ranking.scores.scale / 2,
            )
            for _ in range(GROUP_MEDIAN_ITERATIONS):
                totals, weights = problem.rows.sum_chunks(add_sums)[:, span]
                is_located = component.weights >= MIN_OUTLYING_GROUP_ROWS
                effects[span] += is_located * totals / np.maximum(weights, 1e-300)
    fit = replace(state.fit, random_effects_prior=prior, predictor=predictor)
    state = replace(state, fit=fit).replace_problem(problem)
    edf = state.fit.get_projection(state.problem.rows).edf
    return replace(state, fit=replace(state.fit, random_effects_edf=edf))


def _release_confounders(state: State) -> State:
    terms = state.problem.term_set.release_confounders().terms
    return state.replace_terms(terms, confounders={}, original_settings={})


def _sum_weighted_residuals(
    chunk: Chunk, predictor: LinearPredictor, design_column: int, min_residual: float
) -> Floats:
    """Return the sums of `w r` and of `w` for each effect, where `w = 1 / |r|`."""
    all_indices, all_loadings = chunk.get_effect_arrays()
    indices, loadings = all_indices[:, design_column], all_loadings[:, design_column]
    residuals = predictor.compute_censored_residuals(replace(chunk, row_scales=None))
    weights = loadings * chunk.weights / np.maximum(np.abs(residuals), min_residual)
    size = len(predictor.random_effects)
    return np.stack([np.bincount(indices, each, size) for each in (weights * residuals, weights)])


def remove_random_effect(state: State, removed_id: RandomEffectId) -> State:
    """Return the state without a variance component and those that need it.

    An integer column that loses its intercept is a number again.
    """
    components = []
    for component in state.fit.random_effects_prior.components:
        is_removed = [effect_id.is_removed_with(removed_id) for effect_id in component.ids]
        if not any(is_removed):
            components.append(component)
        elif isinstance(component, GroupEffect) and not is_removed[0]:
            slopes = tuple(slope for slope in component.slopes if slope.column != removed_id.column)
            components.append(component.with_slopes(slopes))
    if removed_id.kind == "intercept":
        state = restore_terms(state, removed_id.group_columns[0])
    elif not removed_id.group_columns:  # its trend's evidence allowed for the series
        term_set = state.problem.term_set
        overrides = {
            term_id: chi_squares
            for term_id, chi_squares in term_set.inclusion_overrides.items()
            if term_set.terms[term_id].columns != (removed_id.column,)
        }
        state = state.replace_terms(term_set.terms, inclusion_overrides=overrides)
    return set_random_effects(state, components)


def displace_terms(state: State, grouping: GroupEffect, nested_columns: Collection[int]) -> State:
    """Return the state with an integer column's terms replaced by its `grouping`.

    The terms of `nested_columns` start again from their lines or levels, because the column's
    smooth may have taken their effects, and their own smooths those of the groups.
    """
    state = _release_confounders(state)
    term_set, (column,) = state.problem.term_set, grouping.columns
    displaced = {k: term for k, term in term_set.terms.items() if term.columns == (column,)}
    state = replace(
        state.remove_terms(displaced.keys()),
        screened_ids=state.screened_ids - displaced.keys(),
        displaced_terms=state.displaced_terms | displaced,
        id_codes=state.id_codes | {column: grouping.keys},
    )
    return state.replace_forms(build_initial_forms(state, nested_columns))


def restore_terms(state: State, column: int) -> State:
    """Return the state with the terms of `column` that `displace_terms` removed."""
    restored = {k: term for k, term in state.displaced_terms.items() if term.columns == (column,)}
    state = replace(
        state.replace_terms(dict(sorted((state.problem.term_set.terms | restored).items()))),
        displaced_terms={k: term for k, term in state.displaced_terms.items() if k not in restored},
        id_codes={k: codes for k, codes in state.id_codes.items() if k != column},
    )
    return state.replace_forms(build_initial_forms(state, [column]))


def build_initial_forms(state: State, columns: Collection[int]) -> dict[int, TermForm]:
    """Return the first form of each term of `columns`: a line or levels, and no shift."""
    term_set, forms = state.problem.term_set, {}
    for term_id, term in term_set.terms.items():
        if len(term.columns) == 1 and term.columns[0] in columns:
            components = term.required_components | term.leading_components
            form = build_initial_form(term, components, term_set.row_count)
            forms[term_id] = ABSENT_FORM if term.parents else form
    return forms
