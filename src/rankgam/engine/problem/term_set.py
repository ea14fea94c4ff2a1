"""The candidate terms of a fit, their parameter budget, and the choice of a working set."""

import math
from collections.abc import Container, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property

from rankgam.arrays import Floats
from rankgam.design.rows.design import Design
from rankgam.design.terms.interaction import (
    InteractionTerm,
)
from rankgam.design.terms.shift import ShiftTerm
from rankgam.design.terms.term import ABSENT_FORM, Components, Structure, Term, TermForm
from rankgam.engine.prior import Prior

# With more main effects than WORKING_SET_SIZE, the full Gram matrix is too costly if there are
# fewer than MIN_ROWS_PER_TERM rows for each, or more than MAX_FULL_GRAM_SIZE basis functions in
# all. It is then computed for a working set only: see `TermSet.select_working_set`.
WORKING_SET_SIZE = 20
MIN_ROWS_PER_TERM = 5
MAX_FULL_GRAM_SIZE = 1500
WORKING_SET_CHI_SQUARE = 7.0  # a score statistic that admits a term beyond WORKING_SET_SIZE
# A relevant smooth effect shows in its linear component and its smoothest basis functions.
WORKING_SET_SCREENED_FUNCTIONS = 4
MAX_PARAMETERS_PER_ROW = 0.5  # no term is added to a model beyond this budget
# What a penalised term counts for in that budget, unless the model could interpolate repeated rows.
PARAMETERS_PER_SMOOTH = 3


@dataclass(frozen=True, eq=False)
class TermSet:
    """The candidate `terms` by id, for a table with an effective `row_count`.

    `forced_ids` are the terms that the user required. `confounders` maps each term that is
    required as a confounder to the forced terms that it predicts, and `original_settings` holds
    its earlier `choices` and `unpenalised_count`. `inclusion_overrides` holds, by term id and
    component name, the chi-squares that one linearisation with fixed variances cannot give. The fit
    has `random_effect_count` random effects beside the terms.
    """

    terms: dict[int, Term]
    row_count: float = math.inf
    distinct_row_count: float = math.inf
    forced_ids: tuple[int, ...] = ()
    confounders: dict[int, tuple[int, ...]] = field(default_factory=dict)
    original_settings: dict[int, tuple[tuple[Components, ...], int]] = field(default_factory=dict)
    inclusion_overrides: dict[int, dict[str, float]] = field(default_factory=dict)
    random_effect_count: int = 0

    @cached_property
    def full_design(self) -> Design:
        """The design with every basis function of every term."""
        return self.build_full_design(self.terms)

    @cached_property
    def interactions(self) -> dict[int, InteractionTerm]:
        return {
            term_id: term
            for term_id, term in self.terms.items()
            if isinstance(term, InteractionTerm)
        }

    @cached_property
    def main_effects(self) -> TermSet:
        """This set without its interactions and shifts."""
        terms = {term_id: term for term_id, term in self.terms.items() if not term.parents}
        return self if len(terms) == len(self.terms) else replace(self, terms=terms)

    @cached_property
    def term_ids_by_column(self) -> dict[int, int]:
        """The id of each column's main effect."""
        return {term.columns[0]: term_id for term_id, term in self.main_effects.terms.items()}

    @cached_property
    def shifts(self) -> dict[int, ShiftTerm]:
        return {k: term for k, term in self.terms.items() if isinstance(term, ShiftTerm)}

    def find_shift_ids(self, parent_id: int, term_ids: Container[int]) -> list[int]:
        """Return those of `term_ids` that are shifts of the main effect `parent_id`."""
        return [
            k for k, term in self.shifts.items() if term.parent_id == parent_id and k in term_ids
        ]

    def release_confounders(self) -> TermSet:
        """Return the set with `original_settings` restored, so that no confounder is required."""
        restored = {
            term_id: replace(self.terms[term_id], choices=choices, unpenalised_count=count)
            for term_id, (choices, count) in self.original_settings.items()
        }
        return replace(self, terms=self.terms | restored, confounders={}, original_settings={})

    def get_marginal_components(self, term_id: int, forms: dict[int, TermForm]) -> Components:
        """Return the components of `term_id` that the other terms in `forms` require.

        By marginality, an interaction needs each parent's leading component, and also the smooth
        component of a parent in which it is smooth. A shift needs its parent's line.
        """
        term = self.terms[term_id]
        required = ABSENT_FORM.components
        for interaction_id, interaction in (self.interactions | self.shifts).items():
            if term_id in interaction.parents and interaction_id in forms:
                side = interaction.parents.index(term_id)
                components = forms[interaction_id].components
                required |= interaction.get_marginal_components(side, components, term)
        return required

    def build_full_design(self, term_ids: Iterable[int]) -> Design:
        """Return the design with every basis function of the terms `term_ids`."""
        return Design({term_id: self.terms[term_id].basis for term_id in sorted(term_ids)})

    def build_design(self, structure: Structure) -> Design:
        """Return the design with only the components in `structure`."""
        terms = {
            term_id: self.terms[term_id] for term_id in sorted(structure) if structure[term_id]
        }
        coordinates = {
            term_id: term.get_coordinates(structure[term_id])
            for term_id, term in terms.items()
            if structure[term_id] != term.all_components
        }
        return Design({term_id: term.basis for term_id, term in terms.items()}, coordinates)

    def count_coefficients(self, structure: Structure) -> int:
        """Return the number of coefficients in `structure`, without the intercept."""
        return sum(self._list_coefficient_counts(structure))

    def _list_coefficient_counts(self, structure: Structure) -> list[int]:
        return [
            self.terms[term_id].count_coefficients(components)
            for term_id, components in structure.items()
        ]

    @cached_property
    def maximal_structure(self) -> Structure:
        """Every term, with all the components that it is allowed."""
        return {term_id: term.allowed_components for term_id, term in self.terms.items()}

    @cached_property
    def selectable_count(self) -> int:
        """The number of main effects whose components are subject to selection, or at least 1."""
        return max(sum(term.is_selectable for term in self.main_effects.terms.values()), 1)

    @cached_property
    def line_threshold(self) -> float:
        """The chi-square that a line from the wide slab needs, among these terms."""
        return Prior(self.row_count, self.selectable_count).compute_line_threshold()

    def can_interpolate(self, coefficient_count: int) -> bool:
        """Return whether rows repeat, and `coefficient_count` exceeds the distinct rows.

        The repeated rows of a bootstrap sample or of frequency weights look like replicates without
        noise, so a penalty would not prevent interpolation.
        """
        count = coefficient_count + self.random_effect_count
        return self.distinct_row_count < min(count, 0.9 * self.row_count)

    def is_within_budget(self, structure: Structure) -> bool:
        """Return whether a model of this `structure` respects `MAX_PARAMETERS_PER_ROW`."""
        counts = self._list_coefficient_counts(structure)
        free_count = max(
            self.distinct_row_count - self.random_effect_count, self.distinct_row_count / 4
        )
        if (
            self.can_interpolate(self.full_design.size)
            and 1 + sum(counts) > MAX_PARAMETERS_PER_ROW * free_count
        ):
            return False
        penalised_count = 1 + sum(min(count, PARAMETERS_PER_SMOOTH) for count in counts)
        return penalised_count <= MAX_PARAMETERS_PER_ROW * self.row_count

    @cached_property
    def is_maximal_within_budget(self) -> bool:
        """Whether all terms fit in the parameter budget at once."""
        return self.is_within_budget(self.maximal_structure)

    @cached_property
    def needs_working_set(self) -> bool:
        """Whether the Gram matrix is computed for a working set only."""
        term_count = len(self.main_effects.terms)
        is_wide = (
            self.row_count < MIN_ROWS_PER_TERM * term_count
            or self.main_effects.full_design.size > MAX_FULL_GRAM_SIZE
        )
        return term_count > WORKING_SET_SIZE and is_wide

    def select_working_set(self, gradient: Floats, model_ids: set[int]) -> Design:
        """Return the full design of the terms whose Gram matrix is to be computed.

        These are `model_ids`, the interactions and their parents, the shifts of all these, the
        required terms, and the `WORKING_SET_SIZE` others with the largest score statistics. Further
        terms join if their statistic exceeds `WORKING_SET_CHI_SQUARE`, up to as many as the model
        has. `gradient` is over `full_design`, and its entries have unit variance.
        """
        parents = (interaction.parents for interaction in self.interactions.values())
        included = model_ids.union(self.interactions, *parents)
        included |= {k for k, shift in self.shifts.items() if shift.parent_id in included}
        statistics = {}
        for term_id, span in self.full_design.spans.items():
            if term_id in included or term_id in self.shifts:
                continue
            term = self.terms[term_id]
            tested_count = term.count_tested_functions(WORKING_SET_SCREENED_FUNCTIONS)
            squares = gradient[span][:tested_count] ** 2
            if term.has_linear:
                statistics[term_id] = max(squares[0], squares.sum() - 1.5 * len(squares))
            else:
                statistics[term_id] = squares.sum() - len(squares)
        ranked = sorted(statistics, key=statistics.__getitem__, reverse=True)
        required = {term_id for term_id, term in self.terms.items() if term.required_components}
        significant = (
            term_id
            for term_id in ranked[: len(included)]
            if statistics[term_id] > WORKING_SET_CHI_SQUARE
        )
        return self.build_full_design(
            {*included, *required, *ranked[:WORKING_SET_SIZE], *significant}
        )
