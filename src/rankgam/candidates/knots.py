"""The generator of further basis functions for a smooth: along its whole range, or locally."""

import math
from dataclasses import replace

import numpy as np
from scipy.linalg import hilbert
from scipy.special import chdtri

from rankgam.arrays import Floats
from rankgam.design.rows.design import Design
from rankgam.design.rows.linear_predictor import LinearPredictor
from rankgam.design.rows.sums import compute_weighted_scores
from rankgam.design.terms.basis import CUBIC_ORDER, SplineBasis
from rankgam.design.terms.knots import build_uniform_quantiles, subdivide_intervals
from rankgam.design.terms.spline import ROUGH_PENALTY, THIRD_DERIVATIVE_PENALTY, SplineTerm
from rankgam.engine.problem.problem import Problem
from rankgam.engine.solvers.fit import Fit, get_structure
from rankgam.engine.state import State
from rankgam.limits import MAX_KNOTS

# A basis is too small if its roughest function has this many degrees of freedom. The second value
# is for the third-derivative penalty, whose curves a few knots follow closely.
SATURATED_BASIS_DF, SATURATED_SMOOTHEST_BASIS_DF = 0.1, 0.5
PILOT_INFORMATION_POWER = 0.25  # all rows support a rougher curve than a pilot, by this power
KNOT_GROWTH_FACTOR, LOCAL_KNOT_GROWTH_FACTOR = 2.4, 4.0
MIN_ROWS_PER_INTERVAL, MAX_SPLINE_INTERVALS = 6, 150
LACK_OF_FIT_ALPHA = 0.001  # the chance of proposing knots in a table whose splines all fit
# Of an interval's rows count as evenly distributed over it, which keeps its test defined.
UNIFORM_ROW_FRACTION = 0.05
BINS_PER_INTERVAL = 3  # of the finest basis, in the test for oscillation
MIN_OSCILLATION = 0.6  # the negative autocorrelation that tells it from a series, over lag 1's


def propose_knots(state: State) -> State | None:
    """Return the state with finer bases for the smooths that need them, or None if none does."""
    problem, fit, term_set = state.problem, state.fit, state.problem.term_set
    margins = {parent for term in term_set.interactions.values() for parent in term.parents}
    splines = {
        term_id: term
        for term_id, term in term_set.terms.items()
        if isinstance(term, SplineTerm) and not term.has_fixed_knots and term_id not in margins
    }
    quantiles = _extend_saturated_bases(problem, fit, splines)
    if not fit.ranking.is_exact_fit(problem.rows.effective_count):
        quantiles |= _test_local_lack_of_fit(problem, fit, splines)
        quantiles |= _test_oscillation(problem, fit, splines)
    size = term_set.full_design.size + sum(map(len, quantiles.values()))
    if not quantiles or term_set.can_interpolate(size):
        return None
    return replace_bases(state, {k: splines[k].with_knots(each) for k, each in quantiles.items()})


def replace_bases(state: State, terms: dict[int, SplineTerm]) -> State:
    """Return the same fit with `terms` in other bases. The rows of `state` are overwritten."""
    old_term_set, fit = state.problem.term_set, state.fit
    term_set = replace(old_term_set, terms=old_term_set.terms | terms)
    forms = dict(fit.forms)
    coefficients = {term_id: fit.predictor.get_term_coefficients(term_id) for term_id in forms}
    for term_id in terms.keys() & forms.keys():
        term, form, basis = terms[term_id], forms[term_id], fit.predictor.design.bases[term_id]
        assert isinstance(basis, SplineBasis)
        projected = term.project_effect(basis.combine_functions(coefficients[term_id]))
        coefficients[term_id] = projected[term.get_coordinates(form.components)]
        if "curve" in form.components:
            forms[term_id] = term.build_penalised_form(form.penalty_kind, form.log_lambda)
    design = term_set.build_design(get_structure(forms))
    vector = np.concatenate([fit.predictor.coefficients[:1], *map(coefficients.get, design.bases)])
    fit = replace(
        fit,
        forms=forms,
        predictor=LinearPredictor(design, vector, fit.predictor.random_effects),
        working_design=term_set.build_full_design(fit.working_design.bases),
    )
    return replace(state, fit=fit).replace_problem(state.full_problem.with_refined_terms(term_set))


def _count_finest_intervals(problem: Problem) -> int:
    return min(MAX_KNOTS + 1, int(problem.term_set.row_count / MIN_ROWS_PER_INTERVAL))


def _extend_saturated_bases(
    problem: Problem, fit: Fit, splines: dict[int, SplineTerm]
) -> dict[int, Floats]:
    """Return finer knot quantiles for each smooth whose roughest function is not shrunk away."""
    row_count, finest = problem.term_set.row_count, _count_finest_intervals(problem)
    fitted_count, quantiles = problem.rows.effective_count, {}
    for term_id in splines.keys() & fit.forms.keys():
        term, form = splines[term_id], fit.forms[term_id]
        count = len(term.spec.knot_quantiles) - 1
        # A rough curve may need knots in one region only, which a pilot has too few rows to tell.
        is_local = form.penalty_kind == ROUGH_PENALTY and fitted_count <= row_count / 2
        can_grow = term.can_add_knots and KNOT_GROWTH_FACTOR**0.5 * count <= finest
        if "curve" not in form.components or is_local or not can_grow:
            continue
        information = row_count * (row_count / fitted_count) ** PILOT_INFORMATION_POWER
        if fit.random_effects_prior.components:  # which take some of it
            last = fit.predictor.design.spans[term_id].stop - 1
            information *= fit.get_gram(problem.rows)[last, last] / fitted_count
        is_smoothest = form.penalty_kind == THIRD_DERIVATIVE_PENALTY
        limit = SATURATED_SMOOTHEST_BASIS_DF if is_smoothest else SATURATED_BASIS_DF
        if information / (information + form.penalty[-1, -1]) > limit:
            parts = np.full(count, min(np.ceil(KNOT_GROWTH_FACTOR * count), finest) / count)
            quantiles[term_id] = subdivide_intervals(term.spec.knot_quantiles, parts)
    return quantiles


def _test_local_lack_of_fit(
    problem: Problem, fit: Fit, splines: dict[int, SplineTerm]
) -> dict[int, Floats]:
    """Return knot quantiles that divide the intervals in which a spline misses the rows.

    An interval's statistic is the score test for a cubic of its own. It must stand out from those
    of the term's other intervals, which dependent rows would inflate too.
    """
    terms = {
        term_id: term
        for term_id, term in sorted(splines.items())
        if term.count_coefficients(term.allowed_components) > 2
        and len(term.spec.knot_quantiles) == len(term.basis.edges)
    }
    rows, counts = problem.rows, [term.basis.interval_count for term in terms.values()]
    critical, median = chdtri(CUBIC_ORDER, [LACK_OF_FIT_ALPHA / max(sum(counts), 1), 0.5])
    if rows.effective_count < critical * min(counts, default=np.inf):
        return {}  # no statistic can exceed the number of rows in its interval
    # A row that lacks the covariate counts at its imputed value.
    design = Design({k: replace(term.basis, imputation_noise=None) for k, term in terms.items()})
    predictor, scores, sample = fit.predictor, fit.ranking.scores, rows.sample
    moments = rows.sum_chunks(
        lambda chunk: design.compute_moments(
            chunk, compute_weighted_scores(chunk, predictor, scores)
        )
    )
    squares = sample.compute_variance_weights() * predictor.compute_scores(sample, scores) ** 2
    unit = (fit.ranking.tau * fit.ranking.slope) ** 2
    variances = design.compute_interval_products(sample, squares)
    variances += (UNIFORM_ROW_FRACTION * variances[:, :1, :1] + unit) * hilbert(CUBIC_ORDER)
    sums = moments[:-1].reshape(-1, CUBIC_ORDER, 1)
    statistics = (sums * np.linalg.solve(variances, sums)).sum(axis=(1, 2))
    quantiles = {}
    for term_id, values in zip(terms, np.split(statistics, np.cumsum(counts)[:-1]), strict=True):
        if (interior := values[1:-1]).max() > critical:
            is_missed = interior > critical * max(np.median(interior) / median, 1)
            parts = np.where(is_missed, LOCAL_KNOT_GROWTH_FACTOR, 1.0)
            if is_missed.any() and parts.sum() <= MAX_SPLINE_INTERVALS:
                quantiles[term_id] = subdivide_intervals(terms[term_id].spec.knot_quantiles, parts)
    return quantiles


def _test_oscillation(
    problem: Problem, fit: Fit, splines: dict[int, SplineTerm]
) -> dict[int, Floats]:
    """Return the finest knot quantiles for each column along which the scores oscillate.

    Such a curve turns so often that no interval stands out, and its term shows no effect at all.
    """
    sample, finest = problem.rows.sample, _count_finest_intervals(problem)
    terms = {
        term_id: term
        for term_id, term in splines.items()
        if term.can_add_knots
        and len(term.spec.values) > finest > KNOT_GROWTH_FACTOR * len(term.spec.knot_quantiles)
        and not term.is_forced_linear
    }
    if not terms:
        return {}
    scores = fit.predictor.compute_scores(sample, fit.ranking.scores)
    critical = math.sqrt(chdtri(1, 2 * LACK_OF_FIT_ALPHA / len(terms)))
    bin_count, quantiles = BINS_PER_INTERVAL * finest, {}
    for term_id, term in terms.items():
        bins = (sample.positions[term_id] - 1) * (bin_count / (term.basis.interval_count - 2))
        weighted = np.sqrt(sample.get_observed_weights(term_id)) * scores
        sums = np.bincount(np.clip(bins, 0, bin_count - 1).astype(np.intp), weighted)
        products = sums[1:] * sums[:-1]
        if (
            products.sum() > critical * np.linalg.norm(products)
            and np.correlate(sums, sums, "full").min() < -MIN_OSCILLATION * products.sum()
        ):
            quantiles[term_id] = build_uniform_quantiles(finest)
    return quantiles
