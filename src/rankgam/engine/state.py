"""The state of the default method between two iterations of its loop."""

from collections.abc import Set
from dataclasses import dataclass, field, replace
from typing import Any

from rankgam.arrays import Floats
from rankgam.design.terms.random_effects import RandomEffectId
from rankgam.design.terms.term import ABSENT_FORM, Structure, Term, TermForm
from rankgam.engine.probabilities import Probabilities
from rankgam.engine.problem.problem import Problem
from rankgam.engine.solvers.fit import Fit, get_structure
from rankgam.engine.solvers.steps import recentre_fit
from rankgam.engine.variance.censored_information import build_weight_update, refit_until_consistent
from rankgam.engine.variance.expectation_propagation import propagate_expectations
from rankgam.engine.variance.scale_model import ScaleModel
from rankgam.engine.working_model import Move
from rankgam.losses.functions import WILCOXON_LOSS, Loss
from rankgam.results import StageRecord

# The chi-square size of a step that cannot change the selection: in all, or per degree of freedom.
SELECTION_STEP_TOLERANCE, SELECTION_STEP_TOLERANCE_PER_DF = 0.5, 0.05


@dataclass(frozen=True, eq=False)
class State:
    """A `fit` of `problem`, which is `full_problem` without the rows of high leverage in the terms
    `screened_ids`. Those terms have been in the model, and each such row has a shift of its own.

    The fit `is_minimised` if it minimises the loss for its forms. `moves` are the changes of labels
    that led to it, and `runners_up` the changes of one term, each with its rise in J.
    `cluster_columns` mark any groups or times that have become the clusters of the sandwich.
    `random_effect_costs` has the negative log prior odds of each that has been proposed.
    `id_codes` holds the values of each integer column that is an identifier, and `displaced_terms`
    the terms that it had as a number. `missing_shifts` is the shift of the rows that lack a term's
    covariate.
    """

    full_problem: Problem
    problem: Problem
    fit: Fit
    requested_loss: Loss | None
    screened_ids: frozenset[int] = frozenset()
    is_minimised: bool = False
    scale_model: ScaleModel | None = None
    moves: tuple[Move, ...] = ()
    probabilities: Probabilities = field(default_factory=dict)
    runners_up: list[tuple[float, Structure]] = field(default_factory=list)
    stages: tuple[StageRecord, ...] = ()
    cluster_columns: tuple[int, ...] = ()
    random_effect_costs: dict[RandomEffectId, float] = field(default_factory=dict)
    displaced_terms: dict[int, Term] = field(default_factory=dict)
    id_codes: dict[int, Floats] = field(default_factory=dict)
    missing_shifts: dict[int, float] = field(default_factory=dict)

    @property
    def convex_loss(self) -> Loss:
        """A loss under which no row loses its influence by lying far from the fit."""
        return self.requested_loss or WILCOXON_LOSS

    def record_stage(self, name: str, iteration_count: int, is_converged: bool) -> State:
        return replace(
            self, stages=(*self.stages, StageRecord(name, iteration_count, is_converged))
        )

    def replace_problem(self, full_problem: Problem) -> State:
        """Return the state for `full_problem`, with residuals recomputed."""
        problem = full_problem.exclude_screened_rows(self.screened_ids)
        fit = recentre_fit(problem, self.fit)
        return replace(
            self, full_problem=full_problem, problem=problem, fit=fit, is_minimised=False
        )

    def replace_terms(self, terms: dict[int, Term], **changes: Any) -> State:
        """Return the state with other `terms`, and other `changes` to the term set."""
        term_set = replace(self.problem.term_set, terms=terms, **changes)
        problem = full_problem = replace(self.full_problem, term_set=term_set)
        if self.problem is not self.full_problem:
            problem = replace(self.problem, term_set=term_set)
        return replace(self, full_problem=full_problem, problem=problem)

    def remove_terms(self, term_ids: Set[int]) -> State:
        """Return the state without the terms `term_ids`."""
        if not term_ids:
            return self
        term_set, state = self.problem.term_set, self
        if not term_ids.isdisjoint(self.fit.forms):
            state = self.replace_forms(dict.fromkeys(term_ids, ABSENT_FORM))
        design = term_set.build_full_design(self.fit.working_design.bases.keys() - term_ids)
        state = replace(
            state,
            fit=replace(state.fit, working_design=design),
            runners_up=[change for change in self.runners_up if term_ids.isdisjoint(change[1])],
        )
        return state.replace_terms(
            {k: term for k, term in term_set.terms.items() if k not in term_ids}
        )

    def replace_forms(self, changes: dict[int, TermForm]) -> State:
        """Return the state with these `changes` to its forms. New coefficients start at 0."""
        term_set, fit = self.problem.term_set, self.fit
        forms = {term_id: form for term_id, form in (fit.forms | changes).items() if form.size}
        fit = replace(
            fit,
            forms=forms,
            predictor=fit.predictor.to_design(term_set.build_design(get_structure(forms))),
            working_design=term_set.build_full_design({*fit.working_design.bases, *forms}),
            exceeds_trust_region=True,
        )
        return replace(self, fit=fit).replace_problem(self.full_problem)

    def refit(self, loss: Loss) -> State:
        """Return the state with `loss` minimised as closely as selection needs."""
        per_df = SELECTION_STEP_TOLERANCE_PER_DF * self.fit.edf
        return self._screen_rows().minimise_loss(loss, max(SELECTION_STEP_TOLERANCE, per_df))

    def minimise_loss(self, loss: Loss, tolerance: float) -> State:
        """Rank the residuals, and step until a step's chi-square size is below `tolerance`."""
        if self.problem.is_censored and self.fit.random_effects_prior.components:
            full_problem, problem, fit = propagate_expectations(
                self.full_problem, self.screened_ids, self.fit, loss, tolerance
            )
            return replace(
                self, full_problem=full_problem, problem=problem, fit=fit, is_minimised=True
            )
        state = replace(self, fit=refit_until_consistent(self.problem, self.fit, loss, tolerance))
        if update_weights := build_weight_update(state.problem, state.fit):
            state = state.replace_problem(state.full_problem.map_chunks(update_weights))
        return replace(state, is_minimised=True)

    def _screen_rows(self) -> State:
        term_ids = self.full_problem.rows.sample.high_leverage_rows.keys() & self.fit.forms.keys()
        if term_ids <= self.screened_ids:
            return self
        state = replace(self, screened_ids=self.screened_ids | term_ids)
        return state.replace_problem(self.full_problem)
