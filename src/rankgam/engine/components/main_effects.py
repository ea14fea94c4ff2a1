"""The components of one column: its line and its smooth, its cycle, or its levels."""

import math
from typing import NamedTuple

import numpy as np

from rankgam.arrays import Floats
from rankgam.design.terms.term import Components, Term, TermForm
from rankgam.engine.components.outlying_levels import find_outlying_levels, project_out_levels
from rankgam.engine.criterion import (
    NoiseScale,
    compute_linear_evidence,
    estimate_penalty,
    to_chi_square,
)
from rankgam.engine.prior import Evidence

# The negative log prior odds of a smooth's three penalties. The rough one most easily fits noise.
PENALTY_COSTS = np.array([0.0, 3.0, 0.0])
INITIAL_SMOOTH_DF = 4


class MainEffectEstimate(NamedTuple):
    """A main effect's `evidence`, and the REML estimate of the prior of its smooth or levels.

    `penalty_kind` is -1 if the term has no such prior.
    """

    evidence: Evidence
    penalty_kind: int = -1
    log_lambda: float = 0.0
    outlying_levels: tuple[int, ...] = ()

    def build_form(self, term: Term, components: Components) -> TermForm:
        """Return `term` with these `components`, under the estimated prior."""
        if not term.is_shrunk(components):
            return term.build_unpenalised_form(components)
        return term.build_penalised_form(self.penalty_kind, self.log_lambda, self.outlying_levels)

    def measure_change(self, form: TermForm) -> float:
        """Return the distance in log lambda from the prior of `form`; infinite for another kind."""
        if form.penalty_kind < 0 and "levels" not in form.components:
            return 0.0
        if (self.penalty_kind, self.outlying_levels) != (form.penalty_kind, form.outlying_levels):
            return math.inf
        return abs(self.log_lambda - form.log_lambda)


def build_initial_form(term: Term, components: Components, row_count: float) -> TermForm:
    """Return `term` with these `components`, before any variance has been estimated.

    A smooth has about `INITIAL_SMOOTH_DF` degrees of freedom, and levels are hardly shrunk.
    """
    if term.penalised_component is None or not term.is_shrunk(components):
        return term.build_unpenalised_form(components)
    roughness = term.penalised_component.penalties[0].diagonal()
    unit = roughness[min(INITIAL_SMOOTH_DF, len(roughness) - 1)] if term.is_ordered else row_count
    return term.build_penalised_form(0, math.log(row_count / unit))


def estimate_main_effect(
    term: Term,
    form: TermForm,
    block: Floats,
    row_count: float,
    noise_scales: tuple[NoiseScale, NoiseScale],
) -> MainEffectEstimate:
    """Return the evidence for `term`, which is in the model as `form`, from its partial `block`.

    The `noise_scales` are those of its line and of its other coordinates.
    """
    linear_noise, noise = noise_scales
    linear = compute_linear_evidence(block, row_count, linear_noise) if term.has_linear else None
    if (component := term.penalised_component) is None:
        return MainEffectEstimate(Evidence(linear or 0.0))
    priors = component.penalties, component.log_determinants, PENALTY_COSTS
    workspace = np.empty_like(block)
    evidence, kind, log_lambda = estimate_penalty(block, *priors, row_count, noise, workspace)
    if not term.is_shrunk(term.all_components):
        return MainEffectEstimate(Evidence(to_chi_square(evidence)))
    levels: tuple[int, ...] = ()
    if not term.is_ordered:
        outlying = find_outlying_levels(block, term, log_lambda, row_count, noise)
        if proposed := tuple(sorted(outlying.union(form.outlying_levels))):
            block, shift_log_odds = project_out_levels(block, term, proposed, noise)
            remaining, _, shifted = estimate_penalty(block, *priors, row_count, noise, workspace)
            if shift_log_odds + remaining > evidence:
                evidence, log_lambda, levels = shift_log_odds + remaining, shifted, proposed
    chi_square = to_chi_square(evidence)
    chi_squares = Evidence(chi_square) if linear is None else Evidence(linear, chi_square)
    return MainEffectEstimate(chi_squares, kind, log_lambda, levels)
