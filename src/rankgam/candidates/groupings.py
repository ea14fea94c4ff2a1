"""The random intercepts of groups: those that are certain, and integers that may be identifiers."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from rankgam.arrays import Floats
from rankgam.candidates.dependence_tests import (
    DEPENDENCE_ALPHA,
    Proposal,
    compute_order_p_value,
    compute_replicate_z_score,
    compute_rough_effects,
    sum_working_residuals,
    to_z_score,
)
from rankgam.design.rows.chunk import Chunk
from rankgam.design.rows.group_sums import GroupSums, KeyFunction, subsample_keys
from rankgam.design.rows.linear_predictor import LinearPredictor
from rankgam.design.rows.table import Table
from rankgam.design.terms.factor import build_factor_term
from rankgam.design.terms.random_effects import (
    GroupEffect,
    GroupOrigin,
    RandomEffectId,
    compute_group_keys,
    find_keys,
)
from rankgam.design.terms.term import ABSENT_FORM, TermForm
from rankgam.engine.prior import LIKELY_PARAMETER_COST
from rankgam.engine.problem.dependence_candidates import MAX_DENSE_LEVELS, DependenceCandidates
from rankgam.engine.problem.identifiers import (
    MIN_STRUCTURED_ID_LEVELS,
    Identifier,
    has_id_cardinality,
)
from rankgam.engine.random_effects import build_initial_forms, set_random_effects
from rankgam.engine.solvers.quadratic import SweptQuadratic
from rankgam.engine.solvers.steps import linearise_loss
from rankgam.engine.state import State

MAX_SCREENED_VALUES = 10_000  # a column with over twice as many is first screened on this many
# The levels at which an order among its values' effects rules out an identifier, and subjects.
ORDER_ALPHA, SUBJECT_ORDER_ALPHA = 5e-4, 1e-6


def add_groupings(state: State, table: Table, candidates: DependenceCandidates) -> State:
    """Return the state with the groupings that the options or the columns' layout call for.

    One that partitions the rows as an earlier one does is aliased.
    """
    columns, groupings = table.schema.columns, candidates.groupings
    level_counts = [[len(columns[k].levels) + 1 for k in each.columns] for each in groupings]
    strides = [
        tuple(float(math.prod(counts[k + 1 :])) for k in range(len(counts)))
        for counts in level_counts
    ]
    key_functions = [
        partial(compute_group_keys, grouping.columns, stride)
        for grouping, stride in zip(groupings, strides, strict=True)
    ]
    kept: list[tuple[GroupEffect, GroupSums]] = []
    aliased = dict(state.full_problem.aliased_columns)
    all_sums = sum_working_residuals(state, key_functions)
    for grouping, stride, sums in zip(groupings, strides, all_sums, strict=True):
        last = grouping.columns[-1]
        if same := [effect for effect, other in kept if _is_same_partition(sums, other)]:
            aliased[last] = [same[0].columns[-1]]
        elif len(sums.keys) > 1:
            effect = _build_group_effect(grouping.columns, stride, sums, grouping.origin)
            if grouping.origin == "factor" and columns[last].request != "free":
                effect = replace(effect, is_unpenalised=True)
                effect = replace(effect, parameters=effect.compute_parameter_bounds()[0])
            kept.append((effect.with_slopes(grouping.slopes), sums))
    state = state.replace_problem(replace(state.full_problem, aliased_columns=aliased))
    return set_random_effects(state, [effect for effect, _ in kept])


def _build_group_effect(
    columns: tuple[int, ...], strides: tuple[float, ...], sums: GroupSums, origin: GroupOrigin
) -> GroupEffect:
    return GroupEffect(columns, strides, sums.keys, sums.weight_sums, np.zeros(1), origin)


def _is_same_partition(first: GroupSums, second: GroupSums) -> bool:
    return len(first.keys) == len(second.keys) and np.allclose(
        np.sort(first.squared_value_sums), np.sort(second.squared_value_sums), rtol=1e-9, atol=0
    )


def propose_identifiers(
    state: State, table: Table, identifiers: dict[int, Identifier]
) -> Iterator[Proposal]:
    """Yield a random intercept for each integer column whose values have effects in no order.

    A column that is nested in a proposed one waits, since it shows the same groups.
    """
    term_set, prior = state.problem.term_set, state.fit.random_effects_prior
    used_columns = {effect_id.column for effect_id in prior.locations}
    columns = [
        column
        for column in identifiers.keys() & term_set.term_ids_by_column.keys() - used_columns
        if RandomEffectId("intercept", (column,)) not in state.random_effect_costs
    ]

    def rank_column(column: int) -> tuple[float, float]:
        """The finest partition comes first, and of equal ones the most compact numbering."""
        low, high = table.get_range(column)
        return -identifiers[column].value_count, high - low

    columns.sort(key=rank_column)
    key_functions: list[KeyFunction] = []
    for column in columns:
        get_keys = partial(compute_group_keys, (column,), (1.0,))
        fraction = MAX_SCREENED_VALUES / identifiers[column].value_count
        key_functions.append(
            partial(subsample_keys, get_keys, fraction) if fraction < 0.5 else get_keys
        )
    critical, nested_columns = to_z_score(DEPENDENCE_ALPHA / max(len(columns), 1)), set[int]()
    for column, sums in zip(columns, sum_working_residuals(state, key_functions), strict=True):
        structure, term_id = identifiers[column], term_set.term_ids_by_column[column]
        if column in nested_columns:
            continue
        if not structure.is_subject:
            rough_effects, edf = compute_rough_effects(state.fit, term_id, sums.keys)
            copy_count = table.estimate_row_multiplicity()
            if compute_replicate_z_score(sums, rough_effects, edf, copy_count) < critical:
                continue
        if (proposal := _propose_unordered(state, column, structure)) is not None:
            nested_columns.update(structure.nested_columns)
            yield proposal


def _propose_unordered(state: State, column: int, structure: Identifier) -> Proposal | None:
    """Return the intercept of `column`, unless its values' effects show an order."""
    term_set = state.problem.term_set
    nested_forms = build_initial_forms(state, structure.nested_columns)
    forms = dict.fromkeys(build_initial_forms(state, [column]), ABSENT_FORM) | nested_forms
    swept, change = _solve_with_forms(state, forms)
    (sums,) = sum_working_residuals(state, [partial(compute_group_keys, (column,), (1.0,))], change)
    if len(sums.keys) < MIN_STRUCTURED_ID_LEVELS:
        return None
    block = swept.compute_partial_block(term_set.term_ids_by_column[column])
    p_value = compute_order_p_value(sums, block, sum(form.size for form in nested_forms.values()))
    if p_value < (SUBJECT_ORDER_ALPHA if structure.is_subject else ORDER_ALPHA):
        return None
    cost = LIKELY_PARAMETER_COST if structure.is_unit else term_set.line_threshold
    return Proposal(_build_group_effect((column,), (1.0,), sums, "id"), cost)


def _solve_with_forms(
    state: State, changes: dict[int, TermForm]
) -> tuple[SweptQuadratic, LinearPredictor]:
    """Return the linearised model with these `changes` to its forms, and the fit minus that."""
    problem, fit, ranking = state.problem, state.fit, state.fit.ranking
    design = problem.term_set.build_full_design({*fit.forms, *changes})
    projection = fit.get_projection(problem.rows)
    gradient = projection.compute_gradient(design, fit.predictor, ranking.scores, ranking.slope)
    forms = {term_id: form for term_id, form in (fit.forms | changes).items() if form.size}
    quadratic = linearise_loss(problem, fit, (design, gradient))
    swept = SweptQuadratic(quadratic, problem.term_set.terms, forms)
    step = fit.predictor.to_design(design).coefficients - swept.build_predictor().coefficients
    change = LinearPredictor(design, step)
    return swept, replace(change, random_effects=projection.compute_random_effects_step(change))


def convert_codes_to_factors(
    state: State, table: Table, identifiers: dict[int, Identifier]
) -> State:
    """Make a factor, which may have interactions, of each identifier of a few categories."""
    for effect in state.fit.random_effects_prior.components:
        column, level_count = effect.columns[0], len(effect.keys)
        if column not in state.id_codes or not isinstance(effect, GroupEffect):
            continue
        structure = identifiers[column]
        if (
            structure.is_subject
            or structure.period_columns
            or has_id_cardinality(level_count, table)
            or level_count > MAX_DENSE_LEVELS
            or table.get_missing_fraction(column)
        ):
            continue
        term_id = min(k for k, term in state.displaced_terms.items() if term.columns == (column,))
        terms = state.problem.term_set.terms | {term_id: build_factor_term(column, effect.weights)}
        state = state.replace_terms(dict(sorted(terms.items())))
        problem = state.full_problem.map_chunks(partial(_recode, term_id, column, effect.keys))
        rows = problem.rows.resample_for(problem.term_set.full_design)
        state = replace(state, full_problem=replace(problem, rows=rows))
        state = state.replace_forms(build_initial_forms(state, [column]))
        components = state.fit.random_effects_prior.components
        state = set_random_effects(state, [each for each in components if each.ids != effect.ids])
    return state


def _recode(term_id: int, column: int, codes: Floats, chunk: Chunk) -> Chunk:
    """Return `chunk` with each value's index among `codes` as its position, and none outlying."""
    positions = chunk.positions.copy()
    positions[term_id], _ = find_keys(codes, chunk.raw_columns[column])
    outlying = {k: rows for k, rows in chunk.high_leverage_rows.items() if k != term_id}
    return replace(chunk, positions=positions, high_leverage_rows=outlying)
