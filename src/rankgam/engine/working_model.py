"""The working model: one factorisation of a quadratic, on which J is minimised without row access.

A pass evaluates every term given the others, makes the changes of structure that lower J, and then
updates all prior variances together. Changes go in order of their fall in J, so that from a full
model this is backward elimination, and the result does not depend on the order of the columns.
"""

import math
from typing import NamedTuple

import numpy as np

from rankgam.arrays import Floats
from rankgam.design.rows.linear_predictor import LinearPredictor
from rankgam.design.terms.interaction import InteractionTerm
from rankgam.design.terms.shift import ShiftTerm
from rankgam.design.terms.term import ABSENT_FORM, Components, Structure, Term, TermForm
from rankgam.engine.components.cluster_shifts import compute_shift_odds
from rankgam.engine.components.interactions import InteractionEstimate, InteractionPosterior
from rankgam.engine.components.main_effects import MainEffectEstimate, estimate_main_effect
from rankgam.engine.criterion import NoiseScale
from rankgam.engine.prior import Evidence, Prior
from rankgam.engine.problem.term_set import TermSet
from rankgam.engine.solvers.fit import get_structure
from rankgam.engine.solvers.quadratic import SweptQuadratic
from rankgam.engine.solvers.score_tests import SCORE_TEST_DF, ScoreTests
from rankgam.engine.variance.score_variance import compute_term_df

MAX_SELECTION_PASSES = 12
MAX_VARIANCE_UPDATES = 2  # for each linearisation, whose own error would outweigh further ones
# One linearisation is not trusted to leave less than this fraction of the noise variance, nor less
# than the second fraction of the total sum of squares, which subtraction could lose.
MIN_UNEXPLAINED_FRACTION, RSS_ROUNDING_FRACTION = 0.01, 1e-13
# Variances nearer to their estimates than these are left alone. The first is in log lambda, and
# falls in proportion beyond `TOLERANCE_ROW_COUNT` rows, where an update is cheap beside a pass.
LOG_LAMBDA_TOLERANCE, INTERACTION_EVIDENCE_TOLERANCE = 0.35, 0.5
TOLERANCE_ROW_COUNT = 12_000
REORDERING_RSS_FRACTION = 0.25  # a move that explains more changes every other term's evidence
SMOOTH_SCREEN_ALPHA = 0.04  # the level of the score test for curvature that proposes a smooth


class Move(NamedTuple):
    """A change of structure: its `fall` in J, and the `structure` and `predictor` after it."""

    fall: float
    structure: Structure
    predictor: LinearPredictor


class WorkingModel:
    """Minimises J over the components of `term_set`, starting from the forms of `swept`.

    A coordinate's entry in `design_effects` is the variance of its score over that for iid errors.
    Those entries are estimates with `degrees_of_freedom`. `moves` records the changes of labels.
    """

    def __init__(
        self,
        swept: SweptQuadratic,
        term_set: TermSet,
        design_effects: Floats | None = None,
        degrees_of_freedom: Floats | None = None,
    ) -> None:
        self.swept, self.quadratic, self._term_set = swept, swept.quadratic, term_set
        self.moves: list[Move] = []
        self.prior = Prior(self.quadratic.row_count, term_set.selectable_count)
        design = self.quadratic.design
        self._terms = {term_id: term_set.terms[term_id] for term_id in design.spans}
        # Each unshrunk level or product costs a degree of freedom, where a shrunk term costs one.
        self._unshrunk_excess = sum(
            term.leading_size - 1
            for term in self._terms.values()
            if term.required_components and not term.is_shrunk(term.leading_components)
        )
        self._design_effects = np.ones(design.size) if design_effects is None else design_effects
        self._component_effects = {
            term_id: _average_design_effects(
                term, None if design_effects is None else design_effects[design.spans[term_id]]
            )
            for term_id, term in self._terms.items()
        }
        self._term_df: dict[int, float] = {}
        if degrees_of_freedom is not None and np.isfinite(degrees_of_freedom[0]):
            self._term_df = {
                term_id: compute_term_df(self._terms[term_id], degrees_of_freedom[span])
                for term_id, span in design.spans.items()
            }
        self._main_effects: dict[int, MainEffectEstimate] = {}
        self._interactions: dict[int, tuple[InteractionPosterior, InteractionEstimate]] = {}
        self._log_odds: dict[int, dict[Components, float]] = {}

    @property
    def forms(self) -> dict[int, TermForm]:
        return self.swept.forms

    def select_components(self, prior: Prior) -> bool:
        """Minimise J under `prior`, and return whether the structure has converged."""
        self.prior, self._log_odds, update_count = prior, {}, 0
        for _ in range(MAX_SELECTION_PASSES):
            has_changed = self._update_structure()
            if update_count < MAX_VARIANCE_UPDATES and self._update_variances():
                update_count += 1
            elif not has_changed:
                return True
        return False

    def screen_components(self) -> None:
        """Lower J under the screening prior, by one pass and one update of the variances.

        Further passes would only anticipate those of the next linearisation. But where the
        parameter budget binds, a pass may stop at its first move, so J is minimised.
        """
        if self._term_set.is_maximal_within_budget:
            self.prior, self._log_odds = self.prior.to_screening(), {}
            self._update_structure()
            self._update_variances()
        else:
            self.select_components(self.prior.to_screening())

    def exclude_small_components(self, min_size: float) -> None:
        """Remove components whose root mean square is below `min_size`, the smallest first."""
        while True:
            coefficients = self.swept.build_predictor().get_term_coefficients
            removals = []
            for term_id, form in self.forms.items():
                term = self._terms[term_id]
                present = term.get_coordinates(form.components)
                for choice in term.choices:
                    if self._get_marginal_components(term_id) <= choice < form.components:
                        removed = np.setdiff1d(present, term.get_coordinates(choice))
                        size = float(np.linalg.norm(coefficients(term_id)[removed]))
                        removals.append((size, term_id, choice))
            if not removals or (smallest := min(removals, key=lambda each: each[0]))[0] >= min_size:
                return
            _, term_id, choice = smallest
            self._terms[term_id] = self._terms[term_id].restrict_choices(frozenset(), choice)
            self.select_components(self.prior)

    def get_evidence(self, term_id: int) -> Evidence:
        """Return the evidence for a main effect, given the other terms as they stand."""
        evidence = self._estimate_main_effect(term_id).evidence
        if term_id in self._term_df:
            evidence = evidence.adjust_for_df(self._term_df[term_id])
        overrides = self._term_set.inclusion_overrides.get(term_id)
        return evidence.apply_overrides(**overrides) if overrides else evidence

    def get_log_odds(self, term_id: int) -> dict[Components, float]:
        """Return the fall in J from each set of components that the term may have on its own."""
        if term_id not in self._log_odds:
            is_interaction = term_id in self._term_set.interactions
            compute = self._compute_interaction_odds if is_interaction else self._compute_main_odds
            self._log_odds[term_id] = compute(term_id)
        return self._log_odds[term_id]

    def get_feasible_log_odds(self, term_id: int) -> dict[Components, float]:
        """Return the log odds of the choices that marginality and the parameter budget allow."""
        marginal = self._get_marginal_components(term_id)
        return {
            choice: log_odds
            for choice, log_odds in self.get_log_odds(term_id).items()
            if marginal <= choice and (marginal or self._is_within_budget(term_id, choice))
        }

    def _update_structure(self) -> bool:
        """Give each term its best components, largest fall in J first. Return whether any did."""
        moves = {term_id: move for term_id in self._terms if (move := self._find_move(term_id))}
        # Where the parameter budget binds, order decides, and a large move outdates the order.
        has_changed, reordering_fall = False, math.inf
        if not self._term_set.is_maximal_within_budget:
            reordering_fall = REORDERING_RSS_FRACTION * self.quadratic.row_count
        for term_id in sorted(moves, key=lambda term_id: moves[term_id][0], reverse=True):
            if move := self._find_move(term_id):  # earlier moves may have changed the evidence
                fall, choice = move
                self.swept.set_form(term_id, self._build_form(term_id, choice))
                self._clear_estimates()
                has_changed = True
                if term_id not in self._term_set.interactions:
                    structure, predictor = get_structure(self.forms), self.swept.build_predictor()
                    self.moves.append(Move(fall, structure, predictor))
                if fall > reordering_fall:
                    break
        return has_changed

    def _find_move(self, term_id: int) -> tuple[float, Components] | None:
        """Return the fall in J and the term's best feasible components, unless it has those."""
        feasible = self.get_feasible_log_odds(term_id)
        best = max(feasible, key=feasible.__getitem__)
        present = self.forms.get(term_id, ABSENT_FORM).components
        if best == present:
            return None
        return feasible[best] - self.get_log_odds(term_id).get(present, 0.0), best

    def _update_variances(self) -> bool:
        """Set all variances to their estimates and factorise again. Return whether any changed."""
        tolerance = LOG_LAMBDA_TOLERANCE * min(TOLERANCE_ROW_COUNT / self.quadratic.row_count, 1)
        updated = {}
        for term_id, form in self.forms.items():
            if term_id in self._term_set.interactions:
                gain = sum(self._estimate_interaction(term_id)[1].gains.values())
                is_stale = gain > INTERACTION_EVIDENCE_TOLERANCE
            else:
                is_stale = self._estimate_main_effect(term_id).measure_change(form) > tolerance
            if is_stale:
                updated[term_id] = self._build_form(term_id, form.components)
        if updated:
            self.swept = SweptQuadratic(self.quadratic, self.swept.terms, self.forms | updated)
            self._clear_estimates()
        return bool(updated)

    def _clear_estimates(self) -> None:
        self._main_effects, self._interactions, self._log_odds = {}, {}, {}

    def _build_form(self, term_id: int, components: Components) -> TermForm:
        term = self._terms[term_id]
        if not components:
            return ABSENT_FORM
        if isinstance(term, InteractionTerm):
            variances = self._estimate_interaction(term_id)[1].variances
            return term.build_ridge_form(components, variances)
        return self._estimate_main_effect(term_id).build_form(term, components)

    def _estimate_main_effect(self, term_id: int) -> MainEffectEstimate:
        if term_id not in self._main_effects:
            self._main_effects[term_id] = estimate_main_effect(
                self._terms[term_id],
                self.forms.get(term_id, ABSENT_FORM),
                self.swept.compute_partial_block(term_id),
                self.quadratic.row_count,
                self._get_noise_scales(term_id),
            )
        return self._main_effects[term_id]

    def _estimate_interaction(
        self, term_id: int
    ) -> tuple[InteractionPosterior, InteractionEstimate]:
        if term_id not in self._interactions:
            posterior = InteractionPosterior(
                self._term_set.interactions[term_id],
                self.forms[term_id],
                *self.swept.get_posterior(term_id),
                self._get_noise_scales(term_id),
            )
            estimate = posterior.estimate_prior(self.quadratic.row_count)
            self._interactions[term_id] = posterior, estimate
        return self._interactions[term_id]

    def _compute_main_odds(self, term_id: int) -> dict[Components, float]:
        term = self._terms[term_id]
        if isinstance(term, ShiftTerm):
            parent_odds = (
                self.get_log_odds(term.parent_id) if term.parent_id in self.forms else None
            )
            return compute_shift_odds(term, self.get_evidence(term_id), self.prior, parent_odds)
        leading, both = self.prior.compute_log_odds(
            self.get_evidence(term_id), bool(term.required_components)
        )
        is_screened = "curve" in term.allowed_components - term.required_components
        if is_screened and not self.prior.is_screening and both > max(leading, 0):
            # A smooth that fails its screen has at most even odds, and loses that tie.
            both = both if self._has_curvature(term_id) else max(leading, 0)
        log_odds = {term.all_components: both, term.leading_components: leading, frozenset(): 0.0}
        return {choice: log_odds[choice] for choice in term.choices}

    def _compute_interaction_odds(self, term_id: int) -> dict[Components, float]:
        """An interaction only loses components, and only loses them all while screening."""
        if term_id not in self.forms:
            return {ABSENT_FORM.components: 0.0}
        posterior, estimate = self._estimate_interaction(term_id)
        term, present = posterior.term, posterior.form.components
        choices = [choice for choice in self._terms[term_id].choices if choice <= present]
        if self.prior.is_screening:
            choices = [choice for choice in choices if choice == choices[-1] or not choice]
        column_count = len(self._term_set.main_effects.terms)
        other_count = len(self._term_set.interactions.keys() & self.forms.keys()) - 1
        decisive = self.prior.compute_interaction_threshold(column_count)
        is_nonlinear = [
            (self.get_evidence(parent)[not is_cyclic] or 0.0) > decisive
            for parent, is_cyclic in zip(term.parents, term.is_margin_cyclic, strict=True)
        ]
        threshold = self.prior.compute_interaction_threshold(column_count, other_count)
        return posterior.compute_log_odds(choices, estimate.gains, threshold, is_nonlinear)

    def _has_curvature(self, term_id: int) -> bool:
        """Return whether the score test behind `p_nonlinear` proposes the term's smooth."""
        noise = self.quadratic.tau**2 * self._design_effects[self.quadratic.design.spans[term_id]]
        block = self.swept.compute_partial_block(term_id)
        tests = ScoreTests(block, noise, self.quadratic.row_count)
        df = min(max(self._term_df.get(term_id, SCORE_TEST_DF), 1), SCORE_TEST_DF)
        return tests.compute_blockwise_p_value(1, df) < SMOOTH_SCREEN_ALPHA

    def _get_marginal_components(self, term_id: int) -> Components:
        marginal = self._term_set.get_marginal_components(term_id, self.forms)
        return marginal & self._terms[term_id].allowed_components

    def _is_within_budget(self, term_id: int, components: Components) -> bool:
        present = self.forms.get(term_id, ABSENT_FORM).components
        return (
            self._term_set.is_maximal_within_budget
            or components <= present | self._terms[term_id].required_components
            or self._term_set.is_within_budget(get_structure(self.forms) | {term_id: components})
        )

    def _get_noise_scales(self, term_id: int) -> tuple[NoiseScale, NoiseScale]:
        """Return the noise scales of the term's leading coordinates, and of its others."""
        other_count = len(self.forms) - (term_id in self.forms) + self._unshrunk_excess
        df = max(self.quadratic.row_count - other_count - 3, 1.0)
        min_rss = max(
            MIN_UNEXPLAINED_FRACTION * df * self.quadratic.tau**2,
            RSS_ROUNDING_FRACTION * self.quadratic.total_sum_of_squares,
        )
        leading, smooth = self._component_effects[term_id]
        return NoiseScale(df / leading, min_rss), NoiseScale(df / smooth, min_rss)


def _average_design_effects(term: Term, design_effects: Floats | None) -> tuple[float, float]:
    """Return the mean design effect of a term's leading coordinates, and of its others.

    Smooth functions count most. Without `design_effects`, an interaction has those of its screen,
    since heteroscedasticity along a product would otherwise pass for an effect.
    """
    if isinstance(term, InteractionTerm):
        effects = np.maximum(term.design_effects, 1) if design_effects is None else design_effects
        weights, count = term.prior_variances, term.components[0].size
        leading = float(np.average(effects[:count], weights=weights[:count]))
        if len(weights) == count:
            return leading, 1.0
        return leading, float(np.average(effects[count:], weights=weights[count:]))
    if design_effects is None:
        return 1.0, 1.0
    if (component := term.penalised_component) is None:
        return float(design_effects[0]), 1.0
    weights = 1 / np.sqrt(component.penalties[0].diagonal())
    smooth = design_effects[component.span].dot(weights) / weights.sum()
    return float(design_effects[0]), float(smooth)
