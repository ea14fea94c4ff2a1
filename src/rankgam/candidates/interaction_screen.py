"""Variance-component score tests for the interaction of every two terms.

For the product of basis functions u and v, `z^2 = (sum psi u v)^2 / sum (psi u v)^2`. Each row's
own score gives its variance, so neither outliers nor heteroscedasticity inflate it.
"""

import math
from functools import partial

import numpy as np
from scipy.special import chdtrc, chdtri

from rankgam.arrays import Floats
from rankgam.design.rows.design import Design
from rankgam.design.rows.sums import compute_weighted_scores
from rankgam.design.terms.term import Term
from rankgam.engine.problem.problem import Problem
from rankgam.engine.solvers.fit import Fit
from rankgam.limits import MAX_INTERACTION_CELLS

# The functions of one term in the screen: of a spline, or of a factor or a rough spline; and of a
# spline on all the rows of a large table.
SCREENED_SPLINE_FUNCTIONS, MAX_SCREENED_FUNCTIONS, LARGE_TABLE_SPLINE_FUNCTIONS = 4, 16, 2
# The screen has as many functions as take about this many multiplications, within the two bounds.
SCREEN_OPERATIONS, MIN_SCREEN_SIZE, MAX_SCREEN_SIZE = 4e9, 300, 4200


def screen_interactions(
    problem: Problem, fit: Fit, threshold: float
) -> list[tuple[float, int, int]]:
    """Return each chi-square above `threshold` with its two terms' ids, the largest first.

    A large table's pilot is screened in detail, and all its rows for smooth interactions and for
    those that the pilot suggests.
    """
    pilot, terms = problem.to_pilot(), problem.term_set.terms
    detailed = _choose_function_counts(
        pilot, fit, SCREENED_SPLINE_FUNCTIONS, MAX_SCREENED_FUNCTIONS
    )
    chi_squares = _test_interactions(pilot, fit, detailed, threshold)
    if pilot is not problem:
        counts = _choose_function_counts(problem, fit, LARGE_TABLE_SPLINE_FUNCTIONS, 0)
        counts |= {term_id: detailed[term_id] for parents in chi_squares for term_id in parents}
        chi_squares = _test_interactions(problem, fit, counts, threshold)
    feasible = [
        (chi_square, *parents)
        for parents, chi_square in chi_squares.items()
        if math.prod(terms[k].basis.interval_count for k in parents) <= MAX_INTERACTION_CELLS
    ]
    return sorted(feasible, reverse=True)


def _test_interactions(
    problem: Problem, fit: Fit, counts: dict[int, int], threshold: float
) -> dict[tuple[int, int], float]:
    """Return the chi-squares above `threshold`, from `counts` leading functions of each term.

    Each interaction is tested on its leading products, and on all with steeply and with gently
    falling weights. The p-value of the best test is given as a chi-square on one degree of freedom.
    """
    if len(counts) < 2:
        return {}
    terms, ids = problem.term_set.terms, sorted(counts)
    design = Design({k: terms[k].basis for k in ids}, {k: np.arange(counts[k]) for k in ids})
    squares = compute_product_statistics(problem, fit, design)[0]
    starts = [span.start - 1 for span in design.spans.values()]
    is_leading = np.concatenate([np.arange(counts[k]) < terms[k].leading_size for k in ids])
    steep = np.concatenate([compute_spectrum(terms[k], counts[k], 1.0) for k in ids])
    results: dict[tuple[int, int], float] = {}
    for weights in [steep] if is_leading.all() else [is_leading * steep, steep, steep**0.25]:
        sums = np.add.reduceat(squares * weights, starts, axis=1)
        sums = np.add.reduceat(sums * weights[:, None], starts)
        # Satterthwaite: a weighted sum of chi-squares is about a multiple of one chi-square.
        totals, square_totals = (np.add.reduceat(weights**power, starts) for power in (1, 2))
        sums *= np.outer(totals / square_totals, totals / square_totals)
        rows, columns = np.triu(sums > threshold, 1).nonzero()
        margin_df, sums = totals**2 / square_totals, sums[rows, columns]
        df = margin_df[rows] * margin_df[columns]
        p_values = chdtrc(df, sums)
        chi_squares = np.where(p_values > 1e-300, chdtri(1, p_values), sums - df)
        for index in (chi_squares > threshold).nonzero()[0]:
            parents = ids[rows[index]], ids[columns[index]]
            results[parents] = max(results.get(parents, 0.0), chi_squares[index])
    return results


def _choose_function_counts(
    problem: Problem, fit: Fit, spline_count: int, rough_count: int
) -> dict[int, int]:
    """Return how many functions of each term to screen: `spline_count` of a spline, or up to
    `rough_count` of one that is rough. With many columns, those outside the model have one."""
    terms, row_count = problem.term_set.main_effects.terms, problem.rows.effective_count
    size = min(max(math.sqrt(SCREEN_OPERATIONS / row_count), MIN_SCREEN_SIZE), MAX_SCREEN_SIZE)
    counts = {k: count_functions(t, spline_count, MAX_SCREENED_FUNCTIONS) for k, t in terms.items()}
    for term_id in fit.forms.keys() & counts.keys():  # a rough effect may well interact roughly
        fitted_count = int((fit.forms[term_id].penalty.diagonal() < row_count).sum())
        counts[term_id] = max(counts[term_id], min(fitted_count, rough_count))
    if sum(counts.values()) <= min(size, 2 * MIN_SCREEN_SIZE):
        return counts
    included = {term_id: counts[term_id] for term_id in fit.forms if term_id in terms}
    others = sorted(terms.keys() - included.keys(), key=lambda k: k not in fit.working_design.bases)
    return included | dict.fromkeys(others[: max(int(size) - sum(included.values()), 0)], 1)


def count_functions(term: Term, spline_count: int, level_count: int) -> int:
    """Return the size of the basis that `term` may use, up to the limit for its kind."""
    limit = spline_count if term.is_ordered else level_count
    return min(limit, term.count_coefficients(term.allowed_components))


def compute_spectrum(term: Term, count: int, power: float) -> Floats:
    """Return prior variances for `count` functions: a factor's own, or `frequency ** -power`."""
    if term.is_ordered or term.penalised_component is None:
        return (1.0 + np.arange(count) // term.leading_size) ** -power
    return 1 / term.penalised_component.penalties[0].diagonal()[:count]  # type: ignore[no-any-return]


def compute_product_statistics(problem: Problem, fit: Fit, design: Design) -> tuple[Floats, Floats]:
    """Return `z^2` for the product of every two of `design`'s functions, and its information over
    that of a constant."""
    rows, scores = problem.rows, fit.ranking.scores
    compute_scores = partial(compute_weighted_scores, predictor=fit.predictor, scores=scores)
    unit = fit.ranking.tau * fit.ranking.slope  # so that single precision holds the sums
    sums = rows.sum_chunks(
        lambda chunk: design.compute_power_gram(chunk, compute_scores(chunk) / unit)
    )
    squares = (fit.predictor.compute_scores(rows.sample, scores) / unit) ** 2
    squares += 1e-2 * np.average(squares, weights=rows.sample.weights) + 1e-20
    weights = rows.sample.compute_variance_weights() * squares
    variances = design.compute_power_gram(rows.sample, weights, 2)
    total, variances = variances[0, 0], variances[1:, 1:]
    return sums[1:, 1:] ** 2 / (variances + 1e-3 * total), variances / total
