"""The generators of further effects of a grouping: random slopes, and covariates' group means."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from rankgam.arrays import Floats
from rankgam.auxiliary.confounders import MIN_CONFOUNDER_VARIANCE_FRACTION
from rankgam.candidates.dependence_tests import Proposal, compute_cluster_z_scores, to_z_score
from rankgam.design.rows.cross_products import CrossProducts
from rankgam.design.rows.projection import RandomEffectsProjection
from rankgam.design.rows.table import Table
from rankgam.design.terms.random_effects import GroupEffect, RandomEffectId
from rankgam.engine.loop import fit_candidates
from rankgam.engine.prior import LIKELY_PARAMETER_COST
from rankgam.engine.problem.dependence_candidates import build_random_slope
from rankgam.engine.random_effects import set_random_effects
from rankgam.engine.state import State
from rankgam.engine.variance.effect_clusters import cluster_by_effect
from rankgam.engine.variance.reml import solve_mixed_model

# The chance of proposing a slope, or one covariate's group means, where there is none. An omitted
# one would narrow or bias the intervals.
WITHIN_GROUP_ALPHA = 0.05
MAX_PROPOSED_SLOPES = 2
MIN_GROUPS_PER_MEAN = 4  # more means would leave too few contrasts for the variance between groups
MIN_WITHIN_FRACTION = 0.01  # of its variance: a covariate with less is constant within the groups


def propose_slopes(state: State, table: Table, time_columns: Collection[int]) -> Iterator[Proposal]:
    """Yield, for each identifier, the line whose score varies most over its groups, if too much.

    The candidates are the lines in the model, and those of the `time_columns`.
    """
    problem, fit, terms = state.problem, state.fit, state.problem.term_set.terms
    for index, effect in enumerate(fit.random_effects_prior.components):
        if not isinstance(effect, GroupEffect) or effect.origin != "id":
            continue
        if problem.rows.cluster_count or len(effect.slopes) == MAX_PROPOSED_SLOPES:
            continue
        rows = cluster_by_effect(problem.rows, fit.random_effects_prior, index)
        between_fractions = _compute_group_means(state, index)[1]
        z_scores = {
            column: z_score
            for term_id, z_score in compute_cluster_z_scores(problem, fit, rows).items()
            if ((column := terms[term_id].columns[0]) in time_columns or term_id in fit.forms)
            and between_fractions[term_id] < 1 - MIN_WITHIN_FRACTION
            and RandomEffectId("slope", effect.columns, column) not in state.random_effect_costs
        }
        if z_scores and max(z_scores.values()) > to_z_score(WITHIN_GROUP_ALPHA / len(z_scores)):
            slope = build_random_slope(table, max(z_scores, key=z_scores.__getitem__))
            parameter_count = effect.effects_per_key + 1  # a variance, and its correlations
            cost = LIKELY_PARAMETER_COST * parameter_count
            yield Proposal(effect.with_slopes((*effect.slopes, slope)), cost)


def add_group_means(state: State, period_columns: Mapping[int, Collection[int]]) -> State:
    """Let the effects of unnamed groups follow their covariates' group means (Mundlak 1978).

    Shrunken effects would otherwise confound a slope with those means. `period_columns` are those
    of each panel's unit.
    """
    components, has_changed = list(state.fit.random_effects_prior.components), False
    for index, effect in enumerate(components):
        if isinstance(effect, GroupEffect) and effect.origin in ("factor", "id"):
            periods = period_columns.get(effect.columns[0], ())
            if not effect.is_unpenalised and (means := _select_group_means(state, index, periods)):
                components[index] = replace(effect, group_means=np.column_stack(means))
                has_changed = True
    return fit_candidates(set_random_effects(state, components)) if has_changed else state


def _select_group_means(state: State, index: int, period_columns: Collection[int]) -> list[Floats]:
    """Return the standardised group means to add to the component `index`.

    Those are the means whose score test is significant. That test is weak where it matters most, so
    a covariate that the groups predict has its means in any case, if it is forced or in a panel. A
    period's means never count: they show dropout, which may depend on the response.
    """
    prior, term_set = state.fit.random_effects_prior, state.problem.term_set
    means, between_fractions = _compute_group_means(state, index)
    term_ids = [
        term_id
        for term_id, fraction in between_fractions.items()
        if 1e-9 < fraction < 1 - MIN_WITHIN_FRACTION
        and term_set.terms[term_id].columns[0] not in period_columns
    ]
    if not term_ids:
        return []
    effect, directions = prior.components[index], np.zeros((prior.size, len(term_ids)))
    directions[prior.locations[effect.ids[0]][0]] = np.column_stack([means[k] for k in term_ids])
    solution = solve_mixed_model(state.problem.rows, state.fit)
    gradients = prior.apply_precision(directions)
    variances = solution.error_variance * np.abs(solution.compute_information(gradients).diagonal())
    scores = solution.linear_predictor.random_effects.dot(gradients)
    chi_squares = dict(zip(term_ids, scores**2 / (variances + 1e-300), strict=True))
    min_fraction = len(effect.keys) / term_set.row_count + MIN_CONFOUNDER_VARIANCE_FRACTION
    added_ids = [
        k
        for k in term_ids
        if chi_squares[k] > to_z_score(WITHIN_GROUP_ALPHA / 2) ** 2
        or (between_fractions[k] > min_fraction and (period_columns or k in term_set.forced_ids))
    ]
    added_ids.sort(
        key=lambda k: (k not in term_set.forced_ids, k not in state.fit.forms, -chi_squares[k])
    )
    max_count = math.ceil(len(effect.keys) / MIN_GROUPS_PER_MEAN)
    return [means[k] / between_fractions[k] ** 0.5 for k in added_ids[:max_count]]


def find_between_terms(state: State, index: int) -> set[int]:
    """Return the main effects that are constant within the groups of the component `index`."""
    fractions = _compute_group_means(state, index, includes_factors=True)[1]
    return {term_id for term_id, value in fractions.items() if value > 1 - MIN_WITHIN_FRACTION}


def sum_design_by_group(state: State, index: int, products: CrossProducts | None = None) -> Floats:
    """Return the weighted sums of the working design in each group of the component `index`."""
    prior, products = state.fit.random_effects_prior, products or _get_uncensored_products(state)
    intercepts, _ = prior.locations[prior.components[index].ids[0]]
    return products.get_cross_product(state.fit.working_design)[intercepts]


def _get_uncensored_products(state: State) -> CrossProducts:
    """Return the cross products without the weights of censoring, which depend on the response."""
    rows = state.problem.rows
    if state.problem.is_censored:
        rows = rows.map_chunks(partial(replace, information_fractions=None))
        return CrossProducts(rows, state.fit.random_effects_prior)
    projection = state.fit.get_projection(rows)
    assert isinstance(projection, RandomEffectsProjection)
    return projection.products


def _compute_group_means(
    state: State, index: int, includes_factors: bool = False
) -> tuple[dict[int, Floats], dict[int, float]]:
    """Return the centred means of each line in the groups of the component `index`, and the
    fraction of its variance that they explain. A factor is represented by its first contrast."""
    design, term_set = state.fit.working_design, state.problem.term_set
    products = _get_uncensored_products(state)
    sums, gram = sum_design_by_group(state, index, products), products.rows.compute_gram(design)
    weights = np.maximum(sums[:, 0], 1e-300).astype(float)
    means, fractions = {}, {}
    for term_id in design.main_effects.keys() & term_set.main_effects.terms.keys():
        if includes_factors or term_set.terms[term_id].has_linear:
            start = design.spans[term_id].start
            means[term_id] = sums[:, start] / weights - sums[:, start].sum() / weights.sum()
            total = gram[start, start] - gram[0, start] ** 2 / gram[0, 0]
            fractions[term_id] = float(weights.dot(means[term_id] ** 2) / max(total, 1e-300))
    return means, dict(sorted(fractions.items()))
