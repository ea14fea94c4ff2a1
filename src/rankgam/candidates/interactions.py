"""The generator of interactions, and of further products for those in the model.

A product joins an interaction's basis when its prior variance times its information matters.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

import numpy as np

from rankgam.arrays import Floats
from rankgam.candidates.interaction_screen import (
    compute_product_statistics,
    compute_spectrum,
    count_functions,
    screen_interactions,
)
from rankgam.candidates.slope_interactions import add_unshrunk_term, screen_slope_interactions
from rankgam.design.rows.design import Design
from rankgam.design.rows.linear_predictor import LinearPredictor
from rankgam.design.terms.interaction import InteractionTerm, ProductGrid, build_interaction_term
from rankgam.design.terms.term import Term
from rankgam.engine.components.interactions import estimate_interaction_prior
from rankgam.engine.prior import Prior
from rankgam.engine.problem.term_set import MAX_PARAMETERS_PER_ROW
from rankgam.engine.solvers.fit import get_structure
from rankgam.engine.state import State

MAX_MARGIN_FUNCTIONS, MAX_MARGIN_LEVELS = 24, 200  # of a spline and of a factor
MIN_MARGIN_FUNCTIONS = 3  # whose products an interaction always has, so that each component is seen
# The powers at which prior variances may fall along one column, or alike in all directions.
SEPARABLE_POWERS, RADIAL_POWERS = (1.5, 3.0, 5.0), (3.0, 5.0)
# The signal-to-noise ratio that a product needs rises over this range as the budget fills.
# The first costs the bands no coverage, and at the second a product has half a degree of freedom.
PRODUCT_SIGNAL_TO_NOISE_RANGE = (0.1, 1.0)
INITIAL_PRODUCT_COUNT = 60  # beyond the leading ones; a basis then grows by this factor at most:
PRODUCT_GROWTH_FACTOR = 3
# A basis is rebuilt if its size changes by the first factor. Without new interactions, an iteration
# is worth its time if the bases gain the second fraction of all their products.
MIN_PRODUCT_GROWTH, MIN_GAINED_PRODUCT_FRACTION = 1.25, 0.08
# The screen understates the interaction of correlated columns, but a wider margin costs time.
INTERACTION_SCREEN_MARGIN = 4.0
# These bound the work, which grows with the square of the products and then with their cube.
MAX_NEW_INTERACTIONS, MAX_INTERACTIONS, MAX_PROPOSALS = 8, 24, 4
MAX_PRODUCTS, MAX_FORCED_PRODUCTS = 800, 2500

ColumnPairs = Collection[tuple[int, int]]


@dataclass
class InteractionGenerator:
    """Proposes the `forced` interactions, given by their terms' ids, and then any that the screen
    finds among the `allowed` pairs of columns, or among all if that is None.

    One that J has eliminated is proposed again only if its screen statistic has doubled.
    """

    forced: Sequence[tuple[int, int]]
    allowed: ColumnPairs | None
    _proposed: dict[tuple[int, int], float] = field(default_factory=dict)
    _proposal_count: int = 0
    _screened_sizes: dict[tuple[int, ...], int] | None = None

    def __call__(self, state: State) -> State | None:
        self._proposal_count += 1
        if self._proposal_count > MAX_PROPOSALS + 1:
            return None
        if self.forced and self._proposal_count == 1:
            limit = MAX_FORCED_PRODUCTS // len(self.forced)
            min_ratio = PRODUCT_SIGNAL_TO_NOISE_RANGE[0]
            added = [_build_candidate(state, ids, min_ratio, limit, True) for ids in self.forced]
            return _add_interactions(state, {}, added)
        row_count = state.problem.rows.effective_count
        term_set = state.problem.term_set
        supported = MAX_PARAMETERS_PER_ROW * min(row_count, term_set.distinct_row_count)
        budget = max(int(min(MAX_PRODUCTS - _count_products(state), supported - state.fit.edf)), 0)
        extended, min_ratio, gained_count = {}, _choose_min_ratio(state), 0
        for term_id, term in term_set.interactions.items():
            variances = state.fit.forms[term_id].product_variances
            limit = min(PRODUCT_GROWTH_FACTOR * term.basis.size, term.basis.size + budget)
            resized = _select_products(state, term, variances, min_ratio, limit)
            if abs(math.log(resized.basis.size / term.basis.size)) > math.log(MIN_PRODUCT_GROWTH):
                extended[term_id] = resized, variances
                budget -= resized.basis.size - term.basis.size
                gained_count += max(resized.basis.size - term.basis.size, 0)
        added = []
        is_due = budget > 0 and self._is_screen_due(state)
        slope_chi_squares = screen_slope_interactions(state) if is_due else {}
        between_ids = []
        for parents in self._screen(state, slope_chi_squares) if is_due else ():
            if budget > 0:
                absorbed_ids = [ids[0] for ids in slope_chi_squares if {*ids} == {*parents}]
                between_ids += absorbed_ids
                limit = min(budget, MAX_PRODUCTS // 2)
                added.append(
                    _build_candidate(state, parents, min_ratio, limit, False, bool(absorbed_ids))
                )
                budget -= added[-1][0].basis.size
        state = reduce(add_unshrunk_term, between_ids, state)
        has_grown = gained_count > MIN_GAINED_PRODUCT_FRACTION * _count_products(state)
        return _add_interactions(state, extended, added) if has_grown or added else None

    def _is_screen_due(self, state: State) -> bool:
        """Return whether the model has gained products since the last screen, and record them."""
        terms, old_sizes = state.problem.term_set.interactions.values(), self._screened_sizes
        self._screened_sizes = sizes = {term.parents: term.basis.size for term in terms}
        return self._proposal_count <= MAX_PROPOSALS and (
            old_sizes is None or any(size > old_sizes.get(ids, 0) for ids, size in sizes.items())
        )

    def _screen(
        self, state: State, slope_chi_squares: dict[tuple[int, int], float]
    ) -> list[tuple[int, int]]:
        """Return the ids of new interactions that the scores or `slope_chi_squares` propose."""
        problem, term_set = state.problem, state.problem.term_set
        present = {term.parents for term in term_set.interactions.values()}
        count = min(MAX_NEW_INTERACTIONS, MAX_INTERACTIONS - len(present))
        is_exact = state.fit.ranking.is_exact_fit(problem.rows.effective_count)
        is_exact |= term_set.can_interpolate(term_set.full_design.size)
        if count < 1 or is_exact or (self.allowed is not None and not self.allowed):
            return []
        prior = Prior(problem.rows.effective_count, term_set.selectable_count)
        column_count = len(term_set.main_effects.terms)
        threshold = prior.compute_interaction_threshold(column_count, len(present))
        threshold = max(threshold - INTERACTION_SCREEN_MARGIN, 1)
        screened = screen_interactions(problem, state.fit, threshold) + [
            (value, min(ids), max(ids))
            for ids, value in slope_chi_squares.items()
            if value > threshold
        ]
        proposed: dict[tuple[int, int], float] = {}
        for chi_square, first, second in sorted(screened, reverse=True):
            columns = term_set.terms[first].columns + term_set.terms[second].columns
            is_allowed = self.allowed is None or columns in self.allowed
            is_new = chi_square > 2 * self._proposed.get((first, second), 0.0)
            if is_allowed and is_new and (first, second) not in present and len(proposed) < count:
                proposed.setdefault((first, second), chi_square)
        self._proposed |= proposed
        return list(proposed)


def _build_candidate(
    state: State,
    parent_ids: tuple[int, int],
    min_ratio: float,
    limit: int,
    is_forced: bool,
    is_absorbed: bool = False,
) -> tuple[InteractionTerm, Floats]:
    """Return an interaction of up to `limit` products, and prior variances that suit its scores.

    If it `is_absorbed` by random slopes, its scores are near 0, so its leading products are not
    shrunk at the start, when the slopes' variance is estimated again, and in the final fit.
    """
    problem, sample = state.problem, state.problem.rows.sample
    first, second = parents = [problem.term_set.terms[term_id] for term_id in parent_ids]
    counts = [count_functions(term, MAX_MARGIN_FUNCTIONS, MAX_MARGIN_LEVELS) for term in parents]
    margins = [
        term.basis.select_functions(np.arange(count)).with_constant_tails()
        for term, count in zip(parents, counts, strict=True)
    ]
    design, cross = (
        Design(dict(zip(parent_ids, margins, strict=True))),
        np.s_[: counts[0], counts[0] :],
    )
    chi_squares, information = (
        matrix[cross] for matrix in compute_product_statistics(problem, state.fit, design)
    )
    weights = sample.scale_by_information(sample.compute_variance_weights())
    squares = design.compute_power_gram(sample, weights, 2)
    grid = ProductGrid(
        dict(zip(parent_ids, parents, strict=True)),
        (margins[0], margins[1]),
        _build_spectra(first, second, counts),
        information + 1e-9,
        information / (squares[1:, 1:][cross] / squares[0, 0] + 1e-9),
    )
    term = build_interaction_term(grid, grid.spectra[0])
    unshrunk = term.restrict_choices(term.leading_components, term.all_components)
    term = (
        unshrunk if is_forced else replace(term, unpenalised_count=is_absorbed * term.leading_size)
    )
    products, row_count = tuple(term.basis.directions), problem.rows.effective_count
    variances = estimate_interaction_prior(
        unshrunk if is_absorbed else term,
        term.all_components,
        np.full(term.basis.size, np.inf),
        row_count * grid.information[products],
        chi_squares[products],
        row_count,
    ).variances
    limit = min(limit, term.components[0].size + INITIAL_PRODUCT_COUNT)
    return _select_products(state, term, variances, min_ratio, limit), variances


def _build_spectra(first: Term, second: Term, counts: list[int]) -> Floats:
    """Return the candidate shapes of the prior variances, each a matrix over all products."""
    row_spectra, column_spectra = (
        [compute_spectrum(term, count, power) for power in SEPARABLE_POWERS]
        for term, count in zip((first, second), counts, strict=True)
    )
    spectra: list[Floats] = [
        np.outer(rows, columns) for rows in row_spectra for columns in column_spectra
    ]
    if not first.is_discrete and not second.is_discrete:
        radii = np.hypot.outer(np.arange(1, counts[0] + 1), np.arange(1, counts[1] + 1))
        spectra += [radii**-power for power in RADIAL_POWERS]
    return np.array(spectra)


def _count_products(state: State) -> int:
    return sum(term.basis.size for term in state.problem.term_set.interactions.values())


def _compute_ratios(state: State, term: InteractionTerm, variances: Floats) -> Floats:
    """Return the signal-to-noise ratio of every product of `term` under the prior `variances`."""
    return state.problem.rows.effective_count * variances * term.grid.information


def _choose_min_ratio(state: State) -> float:
    """Return the signal-to-noise ratio that a product needs, given how many then pass it."""
    ratios = [
        _compute_ratios(state, term, state.fit.forms[term_id].product_variances).ravel()
        for term_id, term in state.problem.term_set.interactions.items()
    ]
    descending = -np.sort(-np.concatenate([[0.0], *ratios]))
    required = np.interp(
        np.arange(len(descending)), (0, MAX_PRODUCTS / 2), PRODUCT_SIGNAL_TO_NOISE_RANGE
    )
    return float(required[(descending <= required).argmax()])


def _select_products(
    state: State, term: InteractionTerm, variances: Floats, min_ratio: float, limit: int
) -> InteractionTerm:
    """Return `term` with up to `limit` products whose signal-to-noise ratio exceeds `min_ratio`."""
    grid, ratios = term.grid, _compute_ratios(state, term, variances)
    is_basic = grid.blocks == 0
    is_basic[:MIN_MARGIN_FUNCTIONS, :MIN_MARGIN_FUNCTIONS] = True
    order = np.lexsort((-ratios.ravel(), ~is_basic.ravel(), grid.blocks.ravel() > 0))
    count = np.count_nonzero(is_basic | (ratios > min_ratio))
    selected = variances.copy()
    selected.flat[order[min(count, max(limit, MIN_MARGIN_FUNCTIONS**2)) :]] = 0
    rebuilt = replace(
        build_interaction_term(grid, selected), unpenalised_count=term.unpenalised_count
    )
    least = rebuilt.leading_components if term.required_components else frozenset()
    return rebuilt.restrict_choices(least, rebuilt.all_components)


def _add_interactions(
    state: State,
    extended: dict[int, tuple[InteractionTerm, Floats]],
    added: list[tuple[InteractionTerm, Floats]],
) -> State:
    """Return the same fit with the `extended` and `added` terms, each with its prior variances.

    New ids follow those of all main effects, and of the interactions so far.
    """
    terms, predictor = state.problem.term_set.terms, state.fit.predictor
    first_id = max(max(terms, default=0) + 1, len(state.problem.rows.sample.max_extrapolation))
    changed = extended | dict(enumerate(added, first_id))
    state = state.replace_terms(terms | {k: term for k, (term, _) in changed.items()})
    term_set, forms = state.problem.term_set, dict(state.fit.forms)
    coefficients = {term_id: predictor.get_term_coefficients(term_id) for term_id in forms}
    for term_id, (term, variances) in changed.items():
        forms[term_id] = term.build_ridge_form(term.all_components, variances)
        matrix = np.zeros_like(variances)
        if old := predictor.design.interactions.get(term_id):
            matrix[*old.directions] = coefficients[term_id]
        coefficients[term_id] = matrix[*term.basis.directions]
    design = term_set.build_design(get_structure(forms))
    vector = np.concatenate([predictor.coefficients[:1], *map(coefficients.get, design.bases)])
    working_ids = {*state.fit.working_design.bases, *changed}
    fit = replace(
        state.fit,
        forms=forms,
        predictor=LinearPredictor(design, vector, predictor.random_effects),
        working_design=term_set.build_full_design(
            working_ids.union(*(term.parents for term, _ in changed.values()))
        ),
    )
    state, rows = (
        replace(state, fit=fit),
        state.full_problem.rows.resample_for(term_set.full_design),
    )
    if rows is state.full_problem.rows:
        return state
    return replace(state.replace_problem(replace(state.full_problem, rows=rows)), is_minimised=True)
