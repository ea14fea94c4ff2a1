"""The default method's update of the error scale, by an auxiliary regression under J."""

from dataclasses import replace
from functools import partial

import numpy as np

from rankgam.arrays import Floats
from rankgam.auxiliary.scale import SCALE_SCORING_STEPS, ScaleScoringState, fit_scale_model
from rankgam.auxiliary.scale_tests import find_heteroscedastic_terms
from rankgam.design.rows.chunk import Chunk
from rankgam.design.rows.distribution import Distribution
from rankgam.design.rows.linear_predictor import LinearPredictor
from rankgam.design.terms.term import TermForm
from rankgam.engine.loop import choose_loss
from rankgam.engine.prior import Prior
from rankgam.engine.problem.term_set import TermSet
from rankgam.engine.solvers.quadratic import Quadratic, SweptQuadratic
from rankgam.engine.state import State
from rankgam.engine.working_model import WorkingModel

# A censored row shows no more than the last scale predicted, so censoring slows the alternation of
# location and scale. This many iterations are added if all rows are censored.
CENSORED_SCALE_ITERATIONS = 25
DOWNWEIGHTED_SCALE_RATIO = (
    2.0  # rows with a greater scale than this times the median get less weight
)
# A row with more leverage along one line, and more than the second value in standard deviations,
# draws the fit to itself, so that its residual understates its scale.
MAX_SCALE_FIT_LEVERAGE, MIN_DISTANT_DEVIATIONS = 0.01, 2.5
NEGLIGIBLE_WEIGHT = 1e-3  # counts only where no other rows inform a term


def update_scale_model(state: State, is_selected: bool) -> State:
    """Refit under the adaptive loss, and model the errors' scale if a score test finds it varies.

    If the model `is_selected`, the test includes whether a scale could mimic one of its effects.
    """
    state = state.refit(choose_loss(state))
    if (ranked_ids := find_heteroscedastic_terms(state.problem, state.fit, is_selected)) is None:
        return state
    select = partial(select_auxiliary_terms, term_count=state.problem.term_set.selectable_count)
    scoring = ScaleScoringState.from_problem(state.problem, ranked_ids, select)
    state = state.replace_problem(replace(state.full_problem, is_heteroscedastic=True))
    iteration_count = 1 + round(CENSORED_SCALE_ITERATIONS * sum(state.problem.censored_fractions))
    for iteration in range(iteration_count):
        fit = _downweight_distant_rows(state).refit(choose_loss(state)).fit
        step_count = 1 if iteration else SCALE_SCORING_STEPS
        scale_model, scoring = fit_scale_model(state.problem, fit, scoring, step_count)
        problem = state.full_problem
        if state.requested_loss is None:  # a requested loss ranks the raw residuals
            problem = problem.map_chunks(scale_model.set_row_scales)
        state = replace(state, fit=fit, scale_model=scale_model).replace_problem(problem)
    if state.requested_loss is None:
        sample = state.full_problem.rows.sample
        scales = Distribution.from_unsorted(scale_model.predict_scales(sample), sample.weights)
        scale_model = replace(
            scale_model, downweight_threshold=DOWNWEIGHTED_SCALE_RATIO * scales.median
        )
        problem = state.full_problem.map_chunks(scale_model.downweight_rows)
        state = replace(state, scale_model=scale_model).replace_problem(problem)
    return state.record_stage("scale", iteration_count, True)


def select_auxiliary_terms(
    quadratic: Quadratic,
    term_set: TermSet,
    forms: dict[int, TermForm],
    score_variance: Floats | None,
    term_count: int,
) -> tuple[dict[int, TermForm], LinearPredictor]:
    """Minimise J for an auxiliary regression, from `forms`. Return its forms and its estimate.

    `term_set` was screened from `term_count` terms. `score_variance` is None for iid errors.
    """
    swept, design_effects = SweptQuadratic(quadratic, term_set.terms, forms), None
    if score_variance is not None:
        design_effects = np.maximum(swept.compute_design_effects(score_variance), 1)
    model = WorkingModel(swept, term_set, design_effects)
    model.select_components(Prior(quadratic.row_count, term_count))
    return model.forms, model.swept.build_predictor()


def _downweight_distant_rows(state: State) -> State:
    """Return the state with negligible weight on the rows that lie far out along a line."""
    term_set, row_count = state.problem.term_set, state.full_problem.rows.effective_count
    max_square = max(MAX_SCALE_FIT_LEVERAGE * row_count, MIN_DISTANT_DEVIATIONS**2)
    lines = [
        LinearPredictor(term_set.build_design({term_id: term.leading_components}), np.arange(2.0))
        for term_id in state.fit.forms
        if (term := term_set.terms[term_id]).has_linear
        and term.penalised_component is not None
        and (term.basis.edge_values[:, 0] ** 2).max() > 2 * max_square
    ]

    def downweight(chunk: Chunk) -> Chunk:
        is_distant = np.any(
            [line.compute_values(chunk) ** 2 > max_square for line in lines], axis=0
        )
        return replace(chunk, weights=chunk.weights * np.where(is_distant, NEGLIGIBLE_WEIGHT, 1))

    return state.replace_problem(state.full_problem.map_chunks(downweight)) if lines else state
