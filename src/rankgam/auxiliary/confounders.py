"""Double selection (Belloni, Chernozhukov and Hansen 2014).

A term that predicts a forced term stays in the model, however weak its effect on the response.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
from scipy.linalg import solve_triangular

from rankgam.arrays import Floats, Ints
from rankgam.auxiliary.covariate_regression import MIN_RESIDUAL_VARIANCE, regress_covariate
from rankgam.design.rows.design import Design
from rankgam.design.rows.linear_predictor import LinearPredictor
from rankgam.design.terms.term import Term, build_nested_choices
from rankgam.engine.prior import Prior
from rankgam.engine.problem.problem import Problem
from rankgam.engine.problem.term_set import (
    MAX_PARAMETERS_PER_ROW,
    WORKING_SET_SCREENED_FUNCTIONS,
    TermSet,
)
from rankgam.engine.solvers.fit import Fit
from rankgam.engine.solvers.quadratic import LinearCombinations
from rankgam.engine.variance.reml import compute_satterthwaite_df
from rankgam.engine.variance.score_variance import compute_term_df
from rankgam.engine.working_model import WorkingModel
from rankgam.matrices import get_submatrix, invert_matrix

# Of a forced term's residual variance. A term that explains less is left to `estimate_adjustment`.
MIN_CONFOUNDER_VARIANCE_FRACTION = 0.05
# The prior is that of this many rows, whatever their number: omitting a confounder biases the
# forced term, whereas a null one only adds variance. About one table in 12 then has a null line.
CONFOUNDER_PRIOR_ROW_COUNT = 6
CONFOUNDER_RIDGE = MIN_RESIDUAL_VARIANCE / 100  # keeps collinear blocks invertible

# By the ids of a forced term and another: the effective sample size of their correlation.
SampleSizes = Mapping[tuple[int, int], float]


def require_confounders(
    problem: Problem, fit: Fit | None = None, sample_sizes: SampleSizes | None = None
) -> Problem:
    """Return `problem` with the components that predict a forced term required and unpenalised.

    The response is not used, except through the random effects of `fit`, which are projected out.
    `sample_sizes` are those that autocorrelation leaves.
    """
    term_set, rows = problem.term_set.release_confounders(), problem.rows
    terms, confounders = dict(term_set.terms), dict[int, tuple[int, ...]]()
    if not term_set.forced_ids or not any(term.is_selectable for term in terms.values()):
        return problem
    design = _select_working_set(problem)
    df = np.full(design.size, rows.cluster_count or np.inf)
    if fit is None:
        gram = rows.compute_gram(design)
    else:
        gram = fit.get_projection(rows).compute_gram(design)
        coordinates = LinearCombinations.from_columns(np.eye(design.size))
        df = np.minimum(compute_satterthwaite_df(rows, fit, design, coordinates), df)
    gram, row_count = gram / rows.effective_count, rows.get_sample_size()

    for forced_id in term_set.forced_ids:
        size = min(compute_term_df(terms[forced_id], df[design.spans[forced_id]]), row_count)
        sizes = {
            term_id: min(size, (sample_sizes or {}).get((forced_id, term_id), size))
            for term_id in design.spans.keys() - {forced_id}
        }
        predictors = _find_confounders(term_set, design, gram, forced_id, row_count, sizes)
        for term_id, count, is_identified in predictors:
            term, confounders[term_id] = terms[term_id], (*confounders.get(term_id, ()), forced_id)
            is_leading = count <= term.count_coefficients(term.leading_components)
            required = term.leading_components if is_leading else term.all_components
            # Levels within which the forced term is constant stay penalised, like random effects.
            terms[term_id] = replace(
                term.restrict_choices(required, term.allowed_components),
                unpenalised_count=max(count * is_identified, term.unpenalised_count),
            )
    settings = {
        term_id: (term_set.terms[term_id].choices, term_set.terms[term_id].unpenalised_count)
        for term_id in confounders
    }
    term_set = replace(term_set, terms=terms, confounders=confounders, original_settings=settings)
    return replace(problem, term_set=term_set)


def _select_working_set(problem: Problem) -> Design:
    """Return the full design of the terms that are most correlated with the forced terms."""
    term_set, rows, sample = problem.term_set.main_effects, problem.rows, problem.rows.sample
    if not term_set.needs_working_set:
        return term_set.full_design
    term_ids = set[int]()
    for forced_id in term_set.forced_ids:
        term, design = term_set.terms[forced_id], term_set.build_full_design([forced_id])
        count = min(
            term.count_coefficients(term.leading_components), WORKING_SET_SCREENED_FUNCTIONS
        )
        for coefficients in np.eye(design.size)[1 : 1 + count]:
            values = sample.weights * LinearPredictor(design, coefficients).compute_values(sample)
            scores = term_set.full_design.compute_cross_product(sample, values)
            scores *= rows.get_sample_size() ** 0.5 / rows.effective_count
            term_ids |= term_set.select_working_set(scores, {forced_id}).bases.keys()
    return term_set.build_full_design(term_ids)


def _find_confounders(
    term_set: TermSet,
    design: Design,
    gram: Floats,
    forced_id: int,
    row_count: float,
    sample_sizes: dict[int, float],
) -> Iterator[tuple[int, int, bool]]:
    """Yield each predictor of a forced term: its id, the number of its coordinates that are needed,
    and whether the forced term is still identified when those are unpenalised.

    `gram` is a mean over `row_count` rows. The candidates are the keys of `sample_sizes`.
    """

    def get_indexes(term_id: int, count: int) -> Ints:
        return design.spans[term_id].start + np.arange(count)  # type: ignore[no-any-return]

    forced = term_set.terms[forced_id]
    indexes = get_indexes(forced_id, max(forced.unpenalised_count, forced.leading_size))
    # A factor's targets are its levels' indicators, which do not depend on the contrasts.
    targets: Floats = np.eye(len(indexes))
    target_dfs = np.full(len(targets), np.inf)
    if not forced.is_ordered and len(indexes) > 1:
        targets = forced.basis.pieces
        # An indicator's scores are sums over its level's rows, and have heavy tails if those are
        # few. The squared norm of a level's contrasts is the odds against its rows.
        target_dfs = row_count / (1 + (targets**2).sum(axis=1))
    prior = Prior(CONFOUNDER_PRIOR_ROW_COUNT, term_set.selectable_count * len(targets))
    candidates = {
        term_id: candidate
        for term_id, size in sorted(sample_sizes.items())
        if (candidate := _build_candidate(term_set.terms[term_id], size))
    }
    given = [get_indexes(k, term_set.terms[k].required_unpenalised_count) for k in sample_sizes]
    while candidates:
        regressors = TermSet(candidates, row_count)
        columns = np.concatenate(
            [[0], *(get_indexes(k, term.basis.size) for k, term in candidates.items())]
        )
        sizes = [np.full(term.basis.size, sample_sizes[k]) for k, term in candidates.items()]
        design_effects = row_count / np.concatenate([[row_count], *sizes])
        needed: dict[int, tuple[int, float]] = {}
        for target, df in zip(targets, target_dfs.tolist(), strict=True):
            variance = max(target.dot(get_submatrix(gram, indexes)).dot(target), CONFOUNDER_RIDGE)
            cross_product = gram[np.ix_(columns, indexes)].dot(target) / math.sqrt(variance)
            model = regress_covariate(
                regressors, get_submatrix(gram, columns), cross_product, prior, design_effects, df
            )
            for term_id, form in model.forms.items():
                if form.components != candidates[term_id].required_components:
                    count, fraction = _measure_predictor(model, term_id, sample_sizes[term_id])
                    if fraction >= MIN_CONFOUNDER_VARIANCE_FRACTION:
                        needed[term_id] = max(needed.get(term_id, (0, 0.0)), (count, fraction))

        # A term that determines the forced one masks the others, so they are selected without it.
        residual_gram = _project_out(gram, np.concatenate([[0], *given]))
        rank = _compute_rank(residual_gram, indexes)
        for term_id in sorted(needed, key=needed.__getitem__):
            residual_gram = _project_out(residual_gram, get_indexes(term_id, needed[term_id][0]))
            if _compute_rank(residual_gram, indexes) < rank:
                yield term_id, needed[term_id][0], False
                del candidates[term_id]
                break
        else:
            yield from ((term_id, count, True) for term_id, (count, _) in needed.items())
            return


def _build_candidate(term: Term, sample_size: float) -> Term | None:
    """Return `term` as a regressor, within the parameter budget of `sample_size`, or else None.

    The unpenalised component of another forced term is required.
    """
    max_size = int(MAX_PARAMETERS_PER_ROW * sample_size)
    term = term.truncate_basis(max(max_size - term.has_linear, 1))
    choices = [
        choice
        for choice in build_nested_choices(*term.components)[
            bool(term.required_unpenalised_count) :
        ]
        if choice <= term.allowed_components
        and term.count_coefficients(choice) <= max(max_size, term.required_unpenalised_count)
    ]
    return replace(term, choices=tuple(choices)) if choices[-1] else None


def _measure_predictor(model: WorkingModel, term_id: int, sample_size: float) -> tuple[int, float]:
    """Return how many coordinates of a selected term predict the target, and the fraction of the
    residual variance that they explain. A smooth ends at the basis function that minimises AIC."""
    term, size = model.swept.terms[term_id], model.forms[term_id].size
    block = model.swept.compute_partial_block(term_id)
    ridge = CONFOUNDER_RIDGE * model.quadratic.row_count
    root = np.linalg.cholesky(block[:size, :size] + ridge * np.eye(size))
    whitened = solve_triangular(root, block[:size, -1], lower=True)
    fractions = (whitened**2).cumsum() / max(block[-1, -1], ridge)
    count = size
    if size > term.leading_size:
        noise = max(1 - fractions[-1], 0) / max(sample_size - size, 1)
        gains = fractions - 2 * noise * np.arange(size)
        count = term.leading_size + 1 + int(gains[term.leading_size :].argmax())
        if term.leading_size:  # a smooth must explain enough of what its own line leaves
            leading_fraction = fractions[term.leading_size - 1]
            gain = fractions[count - 1] - leading_fraction
            if gain < MIN_CONFOUNDER_VARIANCE_FRACTION * (1 - leading_fraction):
                count = term.leading_size
    return count, float(fractions[count - 1] - count / sample_size)


def _compute_rank(gram: Floats, indexes: Ints) -> int:
    """Return the number of independent combinations of the coordinates `indexes` that vary."""
    return int((np.linalg.eigvalsh(get_submatrix(gram, indexes)) > MIN_RESIDUAL_VARIANCE).sum())


def _project_out(gram: Floats, indexes: Ints) -> Floats:
    """Return `gram` with the coordinates `indexes` projected out."""
    inverse = invert_matrix(get_submatrix(gram, indexes) + CONFOUNDER_RIDGE * np.eye(len(indexes)))
    return gram - gram[:, indexes].dot(inverse.dot(gram[indexes]))  # type: ignore[no-any-return]
