"""Selection of monotone terms, by the evidence that is left under their constraints."""

from collections.abc import Container
from dataclasses import replace

import numpy as np
from scipy.special import chdtri

from rankgam.design.terms.monotone import build_slope_constraints
from rankgam.engine.loop import select_model
from rankgam.engine.prior import Evidence, Prior
from rankgam.engine.solvers.monotone import (
    build_effect_basis,
    get_monotone_signs,
    project_onto_cone,
)
from rankgam.engine.state import State
from rankgam.matrices import compute_cholesky_root, get_submatrix

CONTRADICTION_ALPHA = 0.01  # the significance level of the test of a term's required sign


def select_monotone_terms(state: State, min_effect: float) -> tuple[State, frozenset[int]]:
    """Remove the monotone terms whose evidence comes from slopes of the wrong sign.

    Returns the state, selected again with `min_effect` if any term was removed, and the ids of the
    terms that significantly violate their constraints.
    """
    if not (signs := get_monotone_signs(state.problem, state.fit)):
        return state, frozenset()
    state = state.refit(state.fit.ranking.loss)
    fit, rows, design = state.fit, state.problem.rows, state.fit.predictor.design
    gram, inverse_hessian = fit.get_gram(rows), fit.get_inverse_hessian(rows)
    term_set = state.problem.term_set
    prior = Prior(rows.effective_count, term_set.selectable_count)

    def project_effect(term_id: int, included_ids: Container[int]) -> tuple[float, float, float]:
        """Return the chi-squares of the constrained effect's distance from the unconstrained one
        and from zero, and its edf. The effect has those of its shifts that are `included_ids`."""
        basis, columns = build_effect_basis(term_set, design, term_id, included_ids)
        precision = np.linalg.inv(get_submatrix(inverse_hessian, columns))
        root = compute_cholesky_root(precision) / fit.ranking.tau
        coefficients = fit.predictor.coefficients[columns]
        constraints = signs[term_id] * build_slope_constraints(basis)
        constrained = project_onto_cone(coefficients, root, constraints)
        return (
            float(np.sum(root.dot(coefficients - constrained) ** 2)),
            float(np.sum(root.dot(constrained) ** 2)),
            max(float(np.vdot(inverse_hessian[columns], gram[columns])), 1),
        )

    contradicted_ids, unsupported_ids = set(), set()
    for term_id in signs:
        distance, chi_square, edf = project_effect(term_id, fit.forms)
        if distance > chdtri(edf, CONTRADICTION_ALPHA):
            contradicted_ids.add(term_id)
        # A cluster of the wrong sign does not cancel the evidence of the other rows.
        evidence = Evidence(max(chi_square, project_effect(term_id, ())[1]))
        if distance and prior.compute_log_odds(evidence)[0] < 0:
            unsupported_ids |= {term_id, *term_set.find_shift_ids(term_id, term_set.terms)}
    if unsupported_ids:
        state = select_model(_exclude_terms(state, unsupported_ids), min_effect)
    return state, frozenset(contradicted_ids)


def _exclude_terms(state: State, term_ids: set[int]) -> State:
    """Return the state with no evidence for `term_ids`, and their unforced interactions barred."""
    term_set = state.problem.term_set
    barred = {
        term_id: replace(interaction, choices=(frozenset(),))
        for term_id, interaction in term_set.interactions.items()
        if not interaction.required_components and term_ids.intersection(interaction.parents)
    }
    overrides = {term_id: {"line": 0.0, "curve": 0.0} for term_id in term_ids}
    return state.replace_terms(
        term_set.terms | barred, inclusion_overrides=term_set.inclusion_overrides | overrides
    )
