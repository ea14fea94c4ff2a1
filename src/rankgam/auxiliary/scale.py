"""The scale model: an additive model for the log scale of heteroscedastic errors."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from rankgam.arrays import Floats
from rankgam.design.rows.censoring import estimate_distribution
from rankgam.design.rows.chunk import Chunk
from rankgam.design.rows.design import Design
from rankgam.design.rows.distribution import Distribution
from rankgam.design.rows.linear_predictor import LinearPredictor
from rankgam.design.rows.scores import UNIT_GRID, ScoreFunction
from rankgam.design.rows.sums import RowValues
from rankgam.design.terms.term import TermForm, build_nested_choices
from rankgam.engine.problem.problem import Problem
from rankgam.engine.problem.term_set import WORKING_SET_SIZE, TermSet
from rankgam.engine.solvers.fit import Fit, get_structure
from rankgam.engine.solvers.quadratic import Quadratic
from rankgam.engine.variance.scale_model import ScaleModel, compute_row_scales
from rankgam.losses.censored import add_censored_scores

SCALE_SCORING_STEPS = 3
AUXILIARY_BASIS_SIZE = 12  # basis functions for each term: the data show no finer detail of a scale
MAX_RESIDUAL_RATIO = 3.5  # absolute residuals are winsorised at this multiple of their scale
# These two keep a step finite when nearly all absolute residuals are equal.
MIN_SCALE_SCORE_SLOPE = 0.3
MIN_SCALE_SCORE_DEVIATION = 0.01
# Scales are clipped to their range over the rows, without this fraction or this number of rows at
# each end, whichever is less.
SCALE_CLIP_FRACTION = 0.005
SCALE_CLIP_ROWS = 3
MAX_RELATIVE_PRECISION = 30.0  # no row's scale is below the median scale divided by this
# Nor is any above the median times this. Such rows would be too weak to identify their own effect.
MAX_RELATIVE_SCALE = 200.0

# Selects the terms of an auxiliary regression. It takes the quadratic, the candidate terms, the
# initial forms and the gradient's variance (None for Z'Z), and returns the forms and estimates.
TermSelector = Callable[
    [Quadratic, TermSet, dict[int, TermForm], Floats | None],
    tuple[dict[int, TermForm], LinearPredictor],
]


@dataclass(frozen=True, eq=False)
class ScaleScoringState:
    """The state of Fisher scoring for the log of the typical absolute residual.

    `gram` is Z'Z for all of `term_set`. `forms` and `absolute_scale` are the current selection and
    estimate, which is not normalised, and is None before the first step.
    """

    term_set: TermSet
    gram: Floats
    select_terms: TermSelector
    forms: dict[int, TermForm]
    absolute_scale: ScaleModel | None = None

    @staticmethod
    def from_problem(
        problem: Problem, ranked_ids: list[int], select_terms: TermSelector
    ) -> ScaleScoringState:
        """Return the initial state, in which the first of `ranked_ids` is a required term."""
        term_set = build_coarse_terms(problem.term_set, ranked_ids, ranked_ids[0])
        sample = problem.rows.sample
        gram = term_set.full_design.compute_gram(sample, sample.weights)
        return ScaleScoringState(term_set, gram, select_terms, {})


def fit_scale_model(
    problem: Problem, fit: Fit, state: ScaleScoringState, step_count: int
) -> tuple[ScaleModel, ScaleScoringState]:
    """Take `step_count` scoring steps on the residuals of `fit`, selecting terms at each.

    The very first step regresses the logs of the absolute residuals. Return the scale model,
    normalised so that the inverse scale averages 1 over the rows, and the state to continue from.
    """
    rows, term_set, design = problem.rows, state.term_set, state.term_set.full_design
    sample, weights, row_count = rows.sample, rows.sample.weights, rows.effective_count
    compute_absolute_residuals = _build_absolute_residuals(problem, fit)
    absolute_residuals = compute_absolute_residuals(sample)
    forms, model = state.forms, state.absolute_scale
    if model is None:
        intercept = math.log(Distribution.from_unsorted(absolute_residuals, weights).median)
        constant = LinearPredictor(Design({}), np.array([intercept]))
        model = ScaleModel(constant, (intercept, intercept))
    for _ in range(step_count):
        ratios = absolute_residuals / model.predict_scales(sample)
        slope = weights.dot(ratios * (ratios < MAX_RESIDUAL_RATIO)) / row_count
        slope = max(slope, MIN_SCALE_SCORE_SLOPE)
        score_function = partial(_compute_winsorised_scores, slope=slope) if forms else np.log
        deviation = float(weights.dot(score_function(ratios) ** 2) / row_count) ** 0.5
        deviation = max(deviation, MIN_SCALE_SCORE_DEVIATION)
        working_residuals = partial(
            _compute_working_residuals, model, compute_absolute_residuals, score_function
        )
        start = model.linear_predictor.to_design(design)
        gradient = rows.compute_cross_product(design, working_residuals)
        quadratic = Quadratic.from_gradient(
            start, state.gram, gradient, row_count, row_count, deviation
        )
        score_variance = None
        if rows.cluster_count:
            sums = rows.compute_cluster_cross_products(design, working_residuals) / deviation
            score_variance = sums.T.dot(sums)
        forms, predictor = state.select_terms(quadratic, term_set, forms, score_variance)
        predictor = predictor.to_design(term_set.build_design(get_structure(forms)))
        model = ScaleModel(predictor, _compute_log_scale_bounds(predictor, sample))
    shift = math.log(weights.dot(1 / model.predict_scales(sample)) / row_count)
    lower, upper = model.bounds
    relative = ScaleModel(model.linear_predictor.with_shift(shift), (lower + shift, upper + shift))
    return relative, replace(state, forms=forms, absolute_scale=model)


def _build_absolute_residuals(problem: Problem, fit: Fit) -> RowValues:
    """Return a function that gives each row's absolute residual, over its known scale.

    Residuals are centred at their median, and a censored row gets its conditional expectation. Half
    the bandwidth is added in quadrature, which keeps the result positive.
    """
    sample, location = problem.rows.sample, fit.predictor
    min_residual = fit.ranking.bandwidth / 2
    sample_residuals = sample.response - location.compute_values(sample)
    median = estimate_distribution(sample_residuals, sample.weights, sample.censoring).median
    expectations = None
    if problem.is_censored:
        scale = fit.ranking.scores.scale
        table = np.abs(scale * UNIT_GRID - fit.residuals.median)
        winsorised = ScoreFunction(scale, np.minimum(table, MAX_RESIDUAL_RATIO * scale))
        expectations = add_censored_scores(winsorised, fit.residuals, fit.ranking.bandwidth)

    def compute_absolute_residuals(chunk: Chunk) -> Floats:
        residuals = chunk.response - median - location.compute_values(chunk)
        if expectations is not None:
            expected = chunk.multiply_by_scales(location.compute_scores(chunk, expectations))
            residuals = np.where(chunk.censoring == 0, residuals, expected)
        return np.sqrt((residuals / compute_row_scales(chunk, None)) ** 2 + min_residual**2)  # type: ignore[no-any-return]

    return compute_absolute_residuals


def _compute_winsorised_scores(ratios: Floats, slope: float) -> Floats:
    """Return the log scale's scores over `slope`, for `ratios` of absolute residual to scale."""
    return (np.minimum(ratios, MAX_RESIDUAL_RATIO) - 1) / slope  # type: ignore[no-any-return]


def _compute_working_residuals(
    model: ScaleModel,
    compute_absolute_residuals: RowValues,
    score_function: Callable[[Floats], Floats],
    chunk: Chunk,
) -> Floats:
    """Return each row's weight times its working residual from the unclipped log scale."""
    log_scales = model.linear_predictor.compute_values(chunk)
    clipped = np.clip(log_scales, *model.bounds)
    scores = score_function(compute_absolute_residuals(chunk) * np.exp(-clipped))
    return chunk.weights * (scores + clipped - log_scales)


def _compute_log_scale_bounds(predictor: LinearPredictor, sample: Chunk) -> tuple[float, float]:
    """Return the limits to which the log scale `predictor` is clipped."""
    log_scales = Distribution.from_unsorted(predictor.compute_values(sample), sample.weights)
    fraction = min(SCALE_CLIP_FRACTION, SCALE_CLIP_ROWS / log_scales.weight_sum)
    lower, upper = log_scales.compute_quantiles([fraction, 1 - fraction]).tolist()
    lower = max(lower, log_scales.median - math.log(MAX_RELATIVE_PRECISION))
    return lower, min(upper, log_scales.median + math.log(MAX_RELATIVE_SCALE))


def build_coarse_terms(
    term_set: TermSet, ranked_ids: list[int], required_id: int | None
) -> TermSet:
    """Return the candidate terms of an auxiliary regression.

    They are the first `WORKING_SET_SIZE` of `ranked_ids`, each with only its `AUXILIARY_BASIS_SIZE`
    smoothest basis functions. The term `required_id` cannot be absent.
    """
    terms = {}
    for term_id in sorted(ranked_ids[:WORKING_SET_SIZE]):
        term = term_set.terms[term_id].truncate_basis(AUXILIARY_BASIS_SIZE)
        choices = build_nested_choices(*term.components)
        terms[term_id] = replace(term, choices=choices[1:] if term_id == required_id else choices)
    return replace(term_set, terms=terms)
