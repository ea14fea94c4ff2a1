"""The selection of confounders when the rows are dependent."""

from functools import cache
from itertools import product

import numpy as np

from rankgam.auxiliary.confounders import SampleSizes, require_confounders
from rankgam.candidates.series import build_time_indexes
from rankgam.design.rows.design import Design
from rankgam.design.rows.group_sums import compute_group_sums
from rankgam.design.rows.linear_predictor import LinearPredictor
from rankgam.design.rows.table import Table
from rankgam.design.terms.autoregression import AutoregressiveEffect, TimeIndex
from rankgam.engine.problem.dependence_candidates import DependenceCandidates
from rankgam.engine.state import State


def update_confounders(state: State, table: Table, candidates: DependenceCandidates) -> State:
    """Select the confounders again, allowing for the random effects and any autocorrelation."""
    sample_sizes = _estimate_sample_sizes(state, table, candidates)
    if not (state.fit.random_effects_prior.components or state.random_effect_costs or sample_sizes):
        return state
    term_set = require_confounders(state.problem, state.fit, sample_sizes).term_set
    return state.replace_terms(
        term_set.terms,
        confounders=term_set.confounders,
        original_settings=term_set.original_settings,
    )


def _estimate_sample_sizes(
    state: State, table: Table, candidates: DependenceCandidates
) -> SampleSizes:
    """Return the number of independent rows behind the correlation of each autocorrelated forced
    line with each other term (Bartlett 1935)."""
    term_set, rows = state.problem.term_set, state.full_problem.rows
    term_ids, row_count = term_set.term_ids_by_column, rows.effective_count
    time_indexes = {
        time.column: next(build_time_indexes(state, table, time), None)
        for time in candidates.time_candidates
        if time.is_time
    } | {
        effect.time_index.time_column: effect.time_index
        for effect in state.fit.random_effects_prior.components
        if isinstance(effect, AutoregressiveEffect)
    }

    @cache
    def compute_autocorrelation(term_id: int, time_index: TimeIndex) -> float:
        """Return that of the term's first basis function, between neighbouring times."""
        design = Design({term_id: term_set.terms[term_id].basis}, {term_id: np.arange(1)})
        compute_values = LinearPredictor(design, np.array([0.0, 1.0])).compute_values
        (sums,) = compute_group_sums(rows, [time_index.compute_keys], compute_values)
        means = sums.value_sums / np.sqrt(sums.weight_sums)
        return min(max(float(means[1:].dot(means[:-1])) / row_count, 0), 1)

    sizes = {}
    others = term_set.confounders if term_set.needs_working_set else term_set.main_effects.terms
    for forced_id, (column, time_index) in product(term_set.forced_ids, time_indexes.items()):
        if not time_index or column not in term_ids or not term_set.terms[forced_id].has_linear:
            continue
        if (forced := compute_autocorrelation(forced_id, time_index)) > 2 / row_count**0.5:
            for term_id in {term_ids[column], *others}:
                joint = forced * compute_autocorrelation(term_id, time_index)
                sizes[forced_id, term_id] = max(row_count * (1 - joint) / (1 + joint), 1)
    return sizes
