"""The backward elimination of random intercepts, slopes and series by J."""

from collections.abc import Container
from dataclasses import replace

from rankgam.design.terms.random_effects import RandomEffectId
from rankgam.engine.loop import build_working_model, fit_candidates, take_step
from rankgam.engine.mixed_model import MixedModel, TermProfile
from rankgam.engine.random_effects import remove_random_effect
from rankgam.engine.state import State

# A log variance whose estimate has less variance than this is at least 7 standard errors from zero
# variance, and its evidence is greater still, so no alternative need be fitted.
DECISIVE_LOG_VARIANCE_VARIANCE = 0.02


def eliminate_random_effects(state: State, new_ids: Container[RandomEffectId] = ()) -> State:
    """Remove proposed slopes and series, and the intercepts among `new_ids`, while that lowers J.

    The largest fall comes first. The trend of each series that is left then gets its best form,
    and its evidence is recorded.
    """
    while candidate_ids := [
        effect_id
        for effect_id in state.fit.random_effects_prior.locations
        if effect_id in state.random_effect_costs
        and (effect_id.kind != "intercept" or effect_id in new_ids)
    ]:
        state = state if state.is_minimised else state.refit(state.convex_loss)
        if any(k.kind == "series" and _find_rival(state, k) is not None for k in candidate_ids):
            # A trend's evidence is recorded, so it must not be conditional on terms that will go.
            working_model = build_working_model(state)
            working_model.select_components(working_model.prior)
            state = take_step(state, working_model)
        falls, trends = {}, {}
        for effect_id in candidate_ids:
            rival_id = _find_rival(state, effect_id)
            costs = state.random_effect_costs
            cost = sum(costs[k] for k in candidate_ids if k.is_removed_with(effect_id))
            if rival_id is not None and effect_id.kind == "series":
                model = MixedModel(state, rival_id)
                trends[rival_id] = model.minimise_criterion()
                removed = model.minimise_criterion(effect_id)
                falls[effect_id] = trends[rival_id].criterion + cost - removed.criterion
            elif not _is_decisive(state, effect_id):
                falls[effect_id] = _compute_removal_fall(state, effect_id, rival_id, cost)
        if max(falls.values(), default=0) <= 0:
            return _apply_trends(state, trends)
        state = fit_candidates(remove_random_effect(state, max(falls, key=falls.__getitem__)))
    return state


def _compute_removal_fall(
    state: State, effect_id: RandomEffectId, rival_id: int | None, cost: float
) -> float:
    """Return the fall in J without a component of this `cost`, and with its displaced term, if any.

    As far as the layout makes an identifier likely, it makes that term unlikely.
    """
    threshold = state.problem.term_set.line_threshold
    model = MixedModel(state, rival_id, rival_cost=2 * max(threshold - cost, 0))
    fall = model.solution.criterion + cost - model.minimise_criterion(effect_id).criterion
    if rival_id is not None and (both := model.minimise_criterion()).form.size:
        # The term beside the random effects stands for a number's effect that is rougher than any
        # smooth.
        fall = max(fall, model.solution.criterion - both.criterion)
    return fall


def _find_rival(state: State, effect_id: RandomEffectId) -> int | None:
    """Return the id of the term that could replace the component: a column's line and smooth.

    A trend whose evidence has been recorded is no longer a rival.
    """
    if effect_id.kind == "intercept":
        terms, columns = state.displaced_terms, effect_id.group_columns
    elif effect_id.kind == "series" and not effect_id.group_columns:
        terms, columns = state.problem.term_set.terms, (effect_id.column or 0,)
    else:
        return None
    rivals = (k for k, term in terms.items() if term.columns == columns and not term.parents)
    decided_ids = state.problem.term_set.inclusion_overrides
    return next((k for k in rivals if terms[k].has_linear and k not in decided_ids), None)


def _is_decisive(state: State, effect_id: RandomEffectId) -> bool:
    prior = state.fit.random_effects_prior
    index = prior.locations[effect_id][1][0]
    return bool(0 < prior.covariance[index, index] < DECISIVE_LOG_VARIANCE_VARIANCE)


def _apply_trends(state: State, trends: dict[int, TermProfile]) -> State:
    """Return the state at each trend's minimum, with its evidence kept for the working model."""
    for term_id, profile in trends.items():
        assert profile.evidence is not None
        term_set, fit = state.problem.term_set, state.fit
        chi_squares = {"line": profile.evidence.leading, "curve": profile.evidence.smooth or 0.0}
        overrides = term_set.inclusion_overrides | {term_id: chi_squares}
        prior = profile.solution.prior
        state = replace(state, fit=replace(fit, random_effects_prior=prior))
        state = state.replace_terms(term_set.terms, inclusion_overrides=overrides)
        state = state.replace_forms({term_id: profile.form})
    return fit_candidates(state) if trends else state
