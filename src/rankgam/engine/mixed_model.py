"""J as a function of the variances of the random effects, on one linearisation of the loss.

The working model takes those variances as known. That fails for a term that the random effects
could replace: an integer's curve against its groups, or a trend against a series. Here each
alternative has all the variances estimated again.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rankgam.design.rows.projection import RandomEffectsProjection
from rankgam.design.terms.autoregression import AutoregressiveEffect
from rankgam.design.terms.random_effects import RandomEffectId
from rankgam.design.terms.term import ABSENT_FORM, TermForm
from rankgam.engine.components.main_effects import build_initial_form, estimate_main_effect
from rankgam.engine.criterion import NoiseScale, to_chi_square
from rankgam.engine.prior import Evidence, Prior
from rankgam.engine.state import State
from rankgam.engine.variance.reml import (
    COMPARISON_REML_TOLERANCE,
    RemlProblem,
    RemlSolution,
    minimise_reml,
)

ABSENT_LOG_VARIANCE = -30.0  # stands for zero, so that the sparse system keeps its pattern
# In a model of more coefficients, terms larger than this are held fixed, as interactions are.
MAX_FREE_COEFFICIENTS, MAX_FREE_TERM_SIZE = 100, 10
MAX_SMOOTH_ALTERNATIONS = 4  # between a smooth's variance and those of the random effects


class TermProfile(NamedTuple):
    """The least J over a term's choices, the `form` and the `solution` that have it, and the term's
    `evidence` with the variances estimated under each choice."""

    criterion: float
    form: TermForm
    solution: RemlSolution
    evidence: Evidence | None = None


class _SmoothStep(NamedTuple):
    """The REML criteria of a term's line and of its best smooth, which has this `form`, at fixed
    variances. `information` is that of the line, which rests on `sample_size` independent rows."""

    linear_criterion: float
    smooth_criterion: float
    form: TermForm
    information: float
    sample_size: float


class MixedModel:
    """The main effects of `state` and its random effects, with any interactions held fixed.

    `rival_id` is a term, displaced or not, whose components are chosen anew for each alternative.
    `rival_cost` lowers its log prior odds.
    """

    def __init__(self, state: State, rival_id: int | None, rival_cost: float = 0.0) -> None:
        fit, rows, term_set = state.fit, state.problem.rows, state.problem.term_set
        term_set = replace(term_set, terms=term_set.terms | state.displaced_terms)
        structure = {k: c for k, c in fit.structure.items() if k not in term_set.interactions}
        if term_set.count_coefficients(structure) > MAX_FREE_COEFFICIENTS:
            structure = {
                k: c for k, c in structure.items() if fit.forms[k].size <= MAX_FREE_TERM_SIZE
            }
        self._rival = None if rival_id is None else term_set.terms[rival_id]
        if rival_id is not None:
            structure[rival_id] = term_set.terms[rival_id].all_components
        design = term_set.build_design(structure)
        self._rival_cost = rival_cost
        rival_column = None if self._rival is None else self._rival.columns[0]
        self._series_id = RandomEffectId("series", (), rival_column)
        self._span = slice(0) if rival_id is None else design.spans[rival_id]
        self._prior = Prior(rows.effective_count, term_set.selectable_count)
        projection = fit.get_projection(rows)
        assert isinstance(projection, RandomEffectsProjection)
        outer = term_set.build_full_design({*fit.working_design.bases, *structure})
        projection.products.cache_cross_product(outer)
        problem = RemlProblem.from_fit(rows, fit, design)
        self.solution = RemlSolution(problem, projection)

    def minimise_criterion(self, removed_id: RandomEffectId | None = None) -> TermProfile:
        """Return the least J without the variance component `removed_id` and those that need it."""
        solution, fixed = self._remove_component(removed_id)
        if self._rival is None:
            solution = minimise_reml(solution, COMPARISON_REML_TOLERANCE, fixed)
            return TermProfile(solution.criterion, ABSENT_FORM, solution)
        return self._profile_rival(solution, fixed)

    def _remove_component(
        self, removed_id: RandomEffectId | None
    ) -> tuple[RemlSolution, list[int]]:
        """Return the solution with no variance in `removed_id`, and the parameters that fixes."""
        solution, prior = self.solution, self.solution.prior
        if removed_id is None:
            return solution, []
        parameters, fixed, step = prior.parameters, [], np.zeros(prior.size)
        for effect_id, (effects, indices) in prior.locations.items():
            if effect_id.is_removed_with(removed_id):
                parameters[indices] = [ABSENT_LOG_VARIANCE] + [0] * (len(indices) - 1)
                step[effects] = -solution.problem.start.random_effects[effects]
                fixed += indices
        components = tuple(
            replace(component, outlier_variances=0.0)  # type: ignore[call-arg]
            if component.ids[0] == removed_id and removed_id.kind == "intercept"
            else component
            for component in prior.with_parameters(parameters).components
        )
        products = solution.projection.products
        projection = RandomEffectsProjection(products, replace(prior, components=components))
        return RemlSolution(solution.problem.shift_start(products, step), projection), fixed

    def _profile_rival(self, initial: RemlSolution, fixed: Sequence[int]) -> TermProfile:
        term = self._rival
        assert term is not None

        def fit_form(start: RemlSolution, form: TermForm) -> RemlSolution:
            return minimise_reml(self._replace_form(start, form), COMPARISON_REML_TOLERANCE, fixed)

        line_form = term.build_unpenalised_form(term.leading_components)
        # The criterion is flat near a variance or a range of zero, so the search starts above that.
        parameters = initial.prior.parameters
        _, indices = initial.prior.locations.get(self._series_id, (None, []))
        raised = [index for index in indices if index not in fixed and parameters[index] < 0]
        parameters[raised] = 0
        start = initial.with_prior(initial.prior.with_parameters(parameters)) if raised else initial
        linear = fit_form(start, line_form)
        absent = fit_form(linear, ABSENT_FORM)
        at_linear = self._estimate_smooth(linear)
        # A rough curve with little dependence and a stiff one with much may both be local minima.
        best, smooth = at_linear, linear
        stiff_form = build_initial_form(term, term.all_components, at_linear.information)
        for solution in fit_form(linear, stiff_form), initial:
            step = self._estimate_smooth(solution)
            for _ in range(MAX_SMOOTH_ALTERNATIONS):
                if step.smooth_criterion < best.smooth_criterion:
                    best, smooth = step, solution
                if step.smooth_criterion >= step.linear_criterion:
                    break
                previous, solution = solution, fit_form(solution, step.form)
                if solution.projection is previous.projection:
                    break
                step = self._estimate_smooth(solution)

        chi_square = absent.criterion - at_linear.linear_criterion + math.log(at_linear.information)
        smooth_chi_square = to_chi_square(at_linear.linear_criterion - best.smooth_criterion)
        evidence = Evidence(max(chi_square, 0), smooth_chi_square)
        line_prior, smooth_prior = (
            replace(self._prior, row_count=step.sample_size) for step in (at_linear, best)
        )
        line_odds = line_prior.compute_log_odds(evidence)[0] - self._rival_cost
        smooth_odds = smooth_prior.compute_log_odds(evidence)[1] - self._rival_cost
        evidence = Evidence(
            self._prior.rescale_chi_square(evidence.leading, line_prior),
            self._prior.rescale_chi_square(smooth_chi_square, smooth_prior),
        )
        profiles = (
            TermProfile(absent.criterion, ABSENT_FORM, absent, evidence),
            TermProfile(absent.criterion - line_odds, line_form, linear, evidence),
            TermProfile(absent.criterion - smooth_odds, best.form, smooth, evidence),
        )
        allowed = (profile for profile in profiles if profile.form.components in term.choices)
        return min(allowed, key=lambda profile: profile.criterion)

    def _replace_form(self, solution: RemlSolution, form: TermForm) -> RemlSolution:
        """Return the solution under the same variances, with `form` for the rival term."""
        problem, start = solution.problem, self._span.start
        active, span = problem.active_indices, slice(start, start + form.size)
        others = active[(active < start) | (active >= self._span.stop)]
        penalty = problem.penalty.copy()
        penalty[span, span] = form.penalty
        active = np.union1d(others, np.arange(span.start, span.stop))
        problem = replace(problem, penalty=penalty, active_indices=active)
        return RemlSolution(problem, solution.projection)

    def _estimate_smooth(self, solution: RemlSolution) -> _SmoothStep:
        term, row_count = self._rival, self._prior.row_count
        assert term is not None
        absent = self._replace_form(solution, ABSENT_FORM)
        block = absent.compute_partial_block(self._span)
        information = max(float(block[0, 0]), 1e-300)
        noise = NoiseScale(absent.residual_df, 1e-9 * block[-1, -1])
        estimate = estimate_main_effect(term, ABSENT_FORM, block, row_count, (noise, noise))
        linear_criterion = absent.criterion - estimate.evidence.leading + math.log(information)
        smooth_criterion = linear_criterion - ((estimate.evidence.smooth or 0.0) - 1)
        form = estimate.build_form(term, term.all_components)
        # The wide slab is a multiple of the errors' whole variance, which a series adds to.
        variance = 1 + sum(
            component.compute_variance(component.parameters)
            for component in solution.prior.components
            if isinstance(component, AutoregressiveEffect)
        )
        sample_size = row_count
        if self._series_id in solution.prior.locations:
            sample_size = min(max(variance * information, 1), row_count)
        return _SmoothStep(linear_criterion, smooth_criterion, form, information, sample_size)
