"""The choice of the pairs of covariates whose interaction `contrast` can add to the model."""

from itertools import combinations

import numpy as np

from rankgam.design.terms.autoregression import AutoregressiveEffect
from rankgam.design.terms.random_effects import GroupEffect
from rankgam.design.terms.term import Term
from rankgam.inference.final_fit import FinalFit
from rankgam.limits import MAX_CATEGORY_LEVELS

# The pairs bound the time, and the products the size of the model file. A pair without priority is
# taken only within the lower limits, which cover all pairs of six columns.
MAX_PAIRS, MAX_PRODUCTS = 24, 48
MAX_ORDINARY_PAIRS, MAX_ORDINARY_PRODUCTS = 15, 36
# A covariate varies between groups if the random effects leave less of its information than this.
MAX_BETWEEN_GROUP_INFORMATION = 0.5


def choose_pairs(final: FinalFit, date_columns: tuple[int, ...]) -> list[tuple[int, int]]:
    """Return pairs of term ids whose leading products are absent from the model, or are shrunk.

    Pairs with a forced term come first, and then a factor or between-group covariate with a time.
    Other pairs follow unless the table is sampled, where they would cost a pass over all rows.
    Ties go to the interactions in the model, and then to the stronger main effects.
    """
    fit, term_set = final.conditional_fit, final.outcome.problem.term_set
    terms = {
        term_id: term
        for term_id, term in term_set.main_effects.terms.items()
        # A saved model omits the levels of a large factor that is not in the model.
        if term_id in fit.forms or term.leading_size < MAX_CATEGORY_LEVELS
    }
    time_columns = _find_time_columns(final).union(date_columns)
    time_ids = {term_id for term_id, term in terms.items() if term.columns[0] in time_columns}
    group_ids = _find_group_level_ids(final, terms) if time_ids else set()
    forced_ids = set(term_set.forced_ids)
    ordinary_pair_count = 0 if final.outcome.problem.rows.is_sampled else MAX_ORDINARY_PAIRS
    selected = {term.parents: term for term in term_set.interactions.values()}
    weakness = {
        term_id: (
            -float(np.linalg.norm(fit.predictor.get_term_coefficients(term_id))),
            final.term_tests[term_id].p_effect,
        )
        for term_id in terms
    }

    def compute_priority(pair: tuple[int, int]) -> tuple[bool, bool]:
        is_group_by_time = any(a in group_ids and b in time_ids for a, b in (pair, pair[::-1]))
        return not forced_ids.isdisjoint(pair), is_group_by_time

    ranked_ids = sorted(
        terms,
        key=lambda k: (k not in forced_ids, k not in time_ids, k not in group_ids, weakness[k]),
    )
    candidates = {*combinations(sorted(ranked_ids[: MAX_PAIRS + 1]), 2)}
    candidates.update((first, second) for first, second in selected)
    pairs: list[tuple[int, int]] = []
    product_count = 0
    ordered = sorted(candidates, key=lambda pair: sorted(map(weakness.__getitem__, pair))[::-1])
    ordered.sort(key=lambda pair: (compute_priority(pair), pair in selected), reverse=True)
    for pair in ordered:
        size = terms[pair[0]].leading_size * terms[pair[1]].leading_size
        is_unshrunk = pair in selected and (size == 1 or selected[pair].required_components)
        max_pairs, max_products = ordinary_pair_count, MAX_ORDINARY_PRODUCTS
        if any(compute_priority(pair)):
            max_pairs, max_products = MAX_PAIRS, MAX_PRODUCTS
        if not is_unshrunk and len(pairs) < max_pairs and product_count + size <= max_products:
            pairs.append(pair)
            product_count += size
    return pairs


def _find_time_columns(final: FinalFit) -> set[int]:
    """Return the columns of the fit's random slopes and time indices."""
    columns = set[int]()
    for component in final.conditional_fit.random_effects_prior.components:
        if isinstance(component, GroupEffect):
            columns.update(slope.column for slope in component.slopes)
        elif isinstance(component, AutoregressiveEffect):
            columns.add(component.time_index.time_column)
    return columns


def _find_group_level_ids(final: FinalFit, terms: dict[int, Term]) -> set[int]:
    """Return the ids of those `terms` that are discrete, or that vary mostly between groups."""
    fit, rows = final.conditional_fit, final.outcome.problem.rows
    term_ids = {term_id for term_id, term in terms.items() if term.is_discrete}
    if not fit.random_effects_prior.components:
        return term_ids
    information = fit.get_projection(rows).compute_gram(fit.working_design).diagonal()
    threshold = MAX_BETWEEN_GROUP_INFORMATION * rows.effective_count
    spans = fit.working_design.spans
    return term_ids | {k for k in terms.keys() & spans if information[spans[k].start] < threshold}
