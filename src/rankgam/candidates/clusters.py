"""The choice of clusters for the sandwich, where the random effects leave some dependence."""

from dataclasses import replace

import numpy as np

from rankgam.candidates.dependence_tests import (
    DEPENDENCE_ALPHA,
    compute_cluster_z_scores,
    to_z_score,
)
from rankgam.design.terms.random_effects import GroupEffect
from rankgam.engine.problem.dependence_candidates import MIN_REPLICATED_VALUES
from rankgam.engine.state import State
from rankgam.engine.variance.effect_clusters import cluster_by_effect, get_cluster_columns

# A forced line's interval is too narrow under a random slope that is too weak to be selected. So an
# identifier, whose effects were not specified, gives clusters whenever they widen that interval.
FORCED_CLUSTER_ALPHA = 0.5


def choose_clusters(state: State) -> State:
    """Make clusters of the random effect over which a line's score varies most, if that is more
    than the fit allows for."""
    problem, prior = state.problem, state.fit.random_effects_prior
    excesses = {}
    for index in range(0 if problem.rows.cluster_count else len(prior.components)):
        rows = cluster_by_effect(problem.rows, prior, index)
        if rows.cluster_count >= MIN_REPLICATED_VALUES and (
            z_scores := compute_cluster_z_scores(problem, state.fit, rows)
        ):
            excesses[index] = max(z_scores.values()) - to_z_score(DEPENDENCE_ALPHA / len(z_scores))
            if isinstance(effect := prior.components[index], GroupEffect) and effect.origin == "id":
                forced = [z_scores[k] for k in problem.term_set.forced_ids if k in z_scores]
                excess = max(forced, default=-np.inf) - to_z_score(FORCED_CLUSTER_ALPHA)
                excesses[index] = max(excesses[index], excess)
    if max(excesses.values(), default=0) <= 0:
        return state
    index = max(excesses, key=excesses.__getitem__)
    rows = cluster_by_effect(state.full_problem.rows, prior, index)
    state = replace(state, cluster_columns=get_cluster_columns(prior.components[index]))
    return state.replace_problem(replace(state.full_problem, rows=rows))
