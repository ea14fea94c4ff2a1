"""The generator of random effects and autocorrelation, and their selection."""

from dataclasses import replace

from rankgam.candidates.clusters import choose_clusters
from rankgam.candidates.dependence_tests import (
    Proposal,
)
from rankgam.candidates.groupings import convert_codes_to_factors, propose_identifiers
from rankgam.candidates.knots import propose_knots
from rankgam.candidates.random_slopes import add_group_means, propose_slopes
from rankgam.candidates.row_shifts import propose_row_shifts
from rankgam.candidates.series import propose_series, refine_trend
from rankgam.design.rows.table import Table
from rankgam.design.terms.random_effects import GroupEffect
from rankgam.engine.dependence_selection import eliminate_random_effects
from rankgam.engine.loop import fit_candidates
from rankgam.engine.problem.dependence_candidates import DependenceCandidates
from rankgam.engine.random_effects import displace_terms, set_random_effects
from rankgam.engine.state import State

MAX_DEPENDENCE_ROUNDS = 6


def propose_random_effects(
    state: State, table: Table, candidates: DependenceCandidates
) -> list[Proposal]:
    """Return the intercepts, slopes and series that pass their screens, and are new.

    A column that is proposed as an identifier is not proposed as a time or a slope too.
    """
    if state.fit.ranking.is_exact_fit(state.problem.rows.effective_count):
        return []
    identifiers = list(propose_identifiers(state, table, candidates.identifiers))
    id_columns = {effect.columns[0] for effect, _ in identifiers}
    times = [time for time in candidates.time_candidates if time.column not in id_columns]
    slopes = propose_slopes(state, table, [time.column for time in times])
    return [
        *identifiers,
        *(slope for slope in slopes if slope.effect.ids[-1].column not in id_columns),
        *propose_series(state, table, times),
    ]


def _add_proposals(
    state: State, proposals: list[Proposal], candidates: DependenceCandidates
) -> State:
    """Return the state with `proposals` added, and their rivals prepared to compete with them."""
    for effect, _ in proposals:
        if not effect.ids[0].group_columns:  # a run of outliers or a jump is autocorrelated too
            state = refine_trend(fit_candidates(state, [propose_row_shifts]), effect.columns[0])
    components = {each.ids[0]: each for each in state.fit.random_effects_prior.components}
    for effect, cost in proposals:
        effect_id, column = effect.ids[-1], effect.columns[0]
        components[effect.ids[0]] = effect
        state = replace(state, random_effect_costs=state.random_effect_costs | {effect_id: cost})
        if isinstance(effect, GroupEffect) and effect_id.kind == "intercept":
            state = displace_terms(state, effect, candidates.identifiers[column].nested_columns)
    return set_random_effects(state, list(components.values()))


def select_dependence(state: State, table: Table, candidates: DependenceCandidates) -> State:
    """Fit the proposed random effects together, and eliminate those that J does not support."""
    for _ in range(MAX_DEPENDENCE_ROUNDS):
        if not (proposals := propose_random_effects(state, table, candidates)):
            break
        state = fit_candidates(_add_proposals(state, proposals, candidates))
        state = eliminate_random_effects(state, [effect.ids[-1] for effect, _ in proposals])
    if state.random_effect_costs:
        state = convert_codes_to_factors(state, table, candidates.identifiers)
        state = fit_candidates(_require_series_groups(state), [propose_knots])
    return add_group_means(choose_clusters(state), candidates.period_columns)


def _require_series_groups(state: State) -> State:
    """By marginality, keep each factor within whose levels there is a series."""
    term_set = state.problem.term_set
    columns = {k for each in state.fit.random_effects_prior.locations for k in each.group_columns}
    required = {
        term_id: term.restrict_choices(term.leading_components, term.allowed_components)
        for term_id, term in term_set.main_effects.terms.items()
        if term.columns[0] in columns
    }
    return state.replace_terms(term_set.terms | required)
