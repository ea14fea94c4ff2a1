"""Posterior probabilities of the terms' labels, and the structures nearest to the selected one."""

import numpy as np

from rankgam.design.terms.term import ABSENT_FORM, Components, Structure
from rankgam.engine.problem.term_set import TermSet
from rankgam.engine.working_model import WorkingModel

Probabilities = dict[int, dict[Components, float]]


def compute_probabilities(model: WorkingModel, term_set: TermSet) -> Probabilities:
    """Return each term's probability of each set of components, in proportion to `exp(-J / 2)`.

    A main effect has a component if the evidence is for it, or if another term needs it.
    """
    probabilities = {
        term_id: _normalise(model.get_log_odds(term_id)) for term_id in model.quadratic.design.spans
    }
    for interaction_id, interaction in (term_set.interactions | term_set.shifts).items():
        if interaction_id not in probabilities:  # a shift outside the working set
            continue
        for side, parent_id in enumerate(interaction.parents):
            parent = term_set.terms[parent_id]
            joint = dict.fromkeys(parent.choices, 0.0)
            for components, probability in probabilities[interaction_id].items():
                marginal = interaction.get_marginal_components(side, components, parent)
                for choice, own_probability in probabilities[parent_id].items():
                    joint[parent.find_nearest_choice(choice | marginal)] += (
                        probability * own_probability
                    )
            probabilities[parent_id] = joint
    return probabilities


def find_runners_up(model: WorkingModel) -> list[tuple[float, Structure]]:
    """Return the rise in J from each change of one term, with that change, the smallest first."""
    changes = []
    for term_id in model.quadratic.design.spans:
        log_odds = model.get_feasible_log_odds(term_id)
        present = model.forms.get(term_id, ABSENT_FORM).components
        best = log_odds.get(present, max(log_odds.values()))
        changes += [
            (best - value, {term_id: choice})
            for choice, value in log_odds.items()
            if choice != present
        ]
    return sorted(changes, key=lambda change: change[0])


def _normalise(log_odds: dict[Components, float]) -> dict[Components, float]:
    values = np.array(list(log_odds.values()))
    odds = np.exp((values - values.max()) / 2)
    return dict(zip(log_odds, (odds / odds.sum()).tolist(), strict=True))
