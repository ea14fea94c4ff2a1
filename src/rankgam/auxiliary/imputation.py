"""Imputation of a numeric covariate by regression on the other covariates."""

from dataclasses import dataclass, replace

import numpy as np

from rankgam.arrays import Floats
from rankgam.auxiliary.covariate_regression import regress_covariate
from rankgam.design.rows.chunk import Chunk
from rankgam.design.rows.linear_predictor import LinearPredictor
from rankgam.design.terms.basis import SplineBasis
from rankgam.design.terms.missing import ImputationNoise
from rankgam.design.terms.shift import exclude_clusters
from rankgam.design.terms.spline import SplineTerm
from rankgam.design.terms.term import build_nested_choices
from rankgam.engine.prior import Prior
from rankgam.engine.problem.problem import Problem
from rankgam.engine.problem.term_set import TermSet
from rankgam.engine.solvers.fit import build_penalty_matrix, get_structure
from rankgam.matrices import get_submatrix, invert_matrix

# These bound the size of the regression: the basis functions of a numeric predictor, and the number
# of predictors.
IMPUTATION_BASIS_FUNCTIONS = 4
MAX_IMPUTATION_PREDICTORS = 30
# In rows of information. It shrinks to zero a coefficient that only incomplete rows would inform.
IMPUTATION_RIDGE = 1e-3
# A column is no predictor if its missing rate is this much higher where the target is missing.
MAX_JOINT_MISSINGNESS = 0.25
# The distribution of the imputation error is represented by IMPUTATION_OFFSET_COUNT equally likely
# offsets at each of a few anchors, which are typical imputed values.
IMPUTATION_OFFSET_COUNT = 12
MAX_IMPUTATION_ANCHORS = 5
MIN_ROWS_PER_ANCHOR = 300
# Anchors get offsets of their own beyond this heterogeneity of their standard deviations, which is
# four times its expectation under homoscedastic normal errors.
OFFSET_SHRINKAGE_THRESHOLD = 2.0


@dataclass(frozen=True, eq=False)
class ImputationModel:
    """A `predictor` of one covariate, whose values are clipped to `limits`.

    `bases` are those of the covariate's term and of its shifts, by term id.
    `information_ratio` is the largest ratio of the incomplete rows' information to the complete
    rows', over combinations of the required coefficients of `predictor`.
    """

    bases: dict[int, SplineBasis]
    limits: tuple[float, float]
    predictor: LinearPredictor
    information_ratio: float

    def predict_values(self, chunk: Chunk) -> Floats:
        """Return the imputed value of each row of `chunk`."""
        return np.clip(self.predictor.compute_values(chunk), *self.limits)

    def fill_positions(self, chunk: Chunk, positions: Floats) -> None:
        """Write imputed positions into `positions`, for the rows of `chunk` that lack the value."""
        for term_id, basis in self.bases.items():
            if (missing_rows := chunk.missing_rows.get(term_id)) is not None:
                imputed = self.predict_values(chunk.take_rows(missing_rows))
                positions[term_id, missing_rows] = basis.to_positions(imputed)


def apply_imputations(imputations: list[ImputationModel], chunk: Chunk) -> Chunk:
    """Return a shallow copy of `chunk`, with the positions of its missing values imputed.

    They are overwritten in place, which is safe because none of `imputations` depends on them.
    """
    for imputation in imputations:
        imputation.fill_positions(chunk, chunk.positions)
    chunk.residual_cache.clear()
    return replace(chunk)


def fit_imputation(
    problem: Problem, term_id: int, model_ids: set[int]
) -> tuple[ImputationModel, ImputationNoise]:
    """Return an imputation model for the covariate of `term_id`, and the distribution of its error.

    The model has the terms that J selects under the screening prior, since a weak predictor is
    harmless. The linear components of `model_ids`, the terms in the response model, are required:
    their slopes there would absorb whatever the imputation left unexplained. A leverage cluster
    with a shift in that model is left out, since its values are not on the covariate's scale.
    """
    term, rows = problem.term_set.terms[term_id], problem.rows
    assert isinstance(term, SplineTerm)
    basis = term.basis
    assert basis.imputation_noise is not None

    def decode_values(chunk: Chunk) -> Floats:
        positions = np.clip(chunk.positions[term_id].astype(float), 1, basis.interval_count - 1)
        return basis.to_values(positions)

    shifts = {
        k: problem.term_set.shifts[k]
        for k in problem.term_set.find_shift_ids(term_id, problem.term_set.terms)
    }
    shifted = [shift for shift_id, shift in shifts.items() if shift_id in model_ids]

    def get_target_weights(chunk: Chunk) -> Floats:
        weights = chunk.get_observed_weights(term_id)
        for shift in shifted:
            weights = weights * ~shift.mark_members(decode_values(chunk))
        return weights

    weights = get_target_weights(rows.sample)
    values = decode_values(rows.sample)
    mean = float(np.average(values, weights=weights))
    centred = values - mean
    term_set = _build_predictor_terms(problem, term_id, weights * centred, model_ids)
    full_design, weight_sum = term_set.full_design, float(weights.sum())
    gram = full_design.compute_gram(rows.sample, weights)
    cross_product = full_design.compute_cross_product(rows.sample, weights * centred)

    # The selection is for a standardised target and Kish's effective sample size.
    row_weight = float(weights.dot(weights)) / weight_sum
    gram += IMPUTATION_RIDGE * row_weight * np.diag(np.arange(len(gram)) > 0)
    prior = Prior(weight_sum / row_weight, problem.term_set.selectable_count).to_screening()
    standardised = cross_product / (np.sqrt(weights.dot(centred**2) * weight_sum) + 1e-300)
    term_set = replace(term_set, row_count=prior.row_count)
    forms = regress_covariate(term_set, gram / weight_sum, standardised, prior).forms
    forms = {k: term_set.terms[k].build_final_form(form) for k, form in forms.items()}
    design = term_set.build_design(get_structure(forms))
    columns, penalty = full_design.find_column_indices(design), build_penalty_matrix(design, forms)
    hessian = get_submatrix(gram, columns) + row_weight * penalty
    inverse_hessian, cross_product = invert_matrix(hessian), cross_product[columns]
    sample_predictor = LinearPredictor(design, inverse_hessian.dot(cross_product)).with_shift(mean)

    def compute_weighted_residuals(chunk: Chunk) -> Floats:
        residuals = decode_values(chunk) - sample_predictor.compute_values(chunk)
        return get_target_weights(chunk) * residuals

    predictor = sample_predictor
    if rows.is_sampled:  # sampling error would bias the slopes, so take a Newton step on all rows
        gradient = rows.compute_cross_product(design, compute_weighted_residuals)
        predictor += LinearPredictor(design, inverse_hessian.dot(gradient))

    required = term_set.build_design({k: term_set.terms[k].required_components for k in forms})
    unpenalised = design.find_column_indices(required)
    incomplete_weights = rows.sample.weights - rows.sample.get_observed_weights(term_id)
    incomplete_gram = design.compute_gram(rows.sample, incomplete_weights)
    complete_inverse = invert_matrix(get_submatrix(hessian, unpenalised))
    ratios = np.linalg.eigvals(complete_inverse.dot(get_submatrix(incomplete_gram, unpenalised)))
    bases = {term_id: basis} | {shift_id: shift.basis for shift_id, shift in shifts.items()}
    limits = exclude_clusters((basis.edges[0], basis.edges[-1]), shifted)
    imputation = ImputationModel(bases, limits, predictor, float(ratios.real.max()))

    observed = weights.nonzero()[0]
    noise = _estimate_imputation_noise(
        basis.imputation_noise.missing_fraction,
        imputation.predict_values(rows.sample)[observed],
        values[observed],
        weights[observed],
    )
    return imputation, noise


def _build_predictor_terms(
    problem: Problem, target_id: int, weighted_target: Floats, model_ids: set[int]
) -> TermSet:
    """Return the candidate predictors of the covariate of the term `target_id`.

    If there are too many, forced terms are kept first, then `model_ids`, then the terms whose
    products with `weighted_target` are largest.
    """
    sample, shifts = problem.rows.sample, problem.term_set.shifts
    terms = problem.term_set.main_effects.terms | {k: shifts[k] for k in shifts.keys() & model_ids}
    is_missing = np.zeros(len(sample), bool)
    is_missing[sample.missing_rows.get(target_id, slice(0))] = True
    missing_count = int(is_missing.sum())
    observed_count = len(sample) - missing_count

    predictors = {}
    for term_id, term in sorted(terms.items()):
        is_jointly_missing = is_missing[sample.missing_rows.get(term_id, slice(0))]
        rate_if_missing = is_jointly_missing.sum() / max(missing_count, 1)
        rate_if_observed = (~is_jointly_missing).sum() / max(observed_count, 1)
        is_target = target_id in (term_id, *term.parents)
        if is_target or rate_if_missing - rate_if_observed >= MAX_JOINT_MISSINGNESS:
            continue
        predictor = term.truncate_basis(IMPUTATION_BASIS_FUNCTIONS - term.has_linear)
        if isinstance(basis := predictor.basis, SplineBasis) and (noise := basis.imputation_noise):
            # Without anchors, the basis is zero where the predictor itself is missing.
            basis = replace(basis, imputation_noise=ImputationNoise(noise.missing_fraction))
            predictor = replace(predictor, basis=basis)
        is_required = term_id in model_ids and bool(term.has_linear or term.unpenalised_count)
        predictors[term_id] = replace(
            predictor,
            choices=build_nested_choices(*predictor.components)[is_required:],
            unpenalised_count=0 if term.is_ordered else term.unpenalised_count,
        )

    max_count = min(MAX_IMPUTATION_PREDICTORS, observed_count // (2 * IMPUTATION_BASIS_FUNCTIONS))
    if len(predictors) > max_count:
        design = TermSet(predictors).full_design
        squares = design.compute_cross_product(sample, weighted_target) ** 2
        ranked = sorted(
            predictors,
            key=lambda term_id: (
                term_id not in problem.term_set.forced_ids,
                term_id not in model_ids,
                -squares[design.spans[term_id]].mean(),
            ),
        )
        predictors = {term_id: predictors[term_id] for term_id in sorted(ranked[:max_count])}
    return TermSet(predictors)


def _estimate_imputation_noise(
    missing_fraction: float, imputed: Floats, observed: Floats, weights: Floats
) -> ImputationNoise:
    """Return the distribution of `observed - imputed`, within bins of similar `imputed` values.

    Each bin's offsets are shrunk to the pooled ones, fully unless the bins' standard deviations
    clearly differ.
    """
    errors = observed - imputed
    bin_count = int(np.clip(len(observed) // MIN_ROWS_PER_ANCHOR, 1, MAX_IMPUTATION_ANCHORS))
    bins = np.array_split(imputed.argsort(kind="stable"), bin_count)
    pooled = _compute_offsets(errors, weights)
    by_bin = np.array([_compute_offsets(errors[rows], weights[rows]) for rows in bins])
    dispersion = np.mean((by_bin.std(axis=1) - pooled.std()) ** 2)
    heterogeneity = float(dispersion / (pooled.var() + 1e-300) * len(bins[0]))
    shrinkage = OFFSET_SHRINKAGE_THRESHOLD / max(heterogeneity, OFFSET_SHRINKAGE_THRESHOLD)
    anchors = np.array([np.average(imputed[rows], weights=weights[rows]) for rows in bins])
    return ImputationNoise(missing_fraction, anchors, pooled + (by_bin - pooled) * (1 - shrinkage))


def _compute_offsets(errors: Floats, weights: Floats) -> Floats:
    """Return the means of `errors` in equal-weight bins, centred and scaled to their variance."""
    order = errors.argsort()
    cumulative_weights = np.append(0, weights[order].cumsum())
    cumulative_sums = np.append(0, (weights * errors)[order].cumsum())
    edges = np.linspace(0, cumulative_weights[-1], IMPUTATION_OFFSET_COUNT + 1)
    bin_sums = np.diff(np.interp(edges, cumulative_weights, cumulative_sums))
    deviation = np.sqrt(np.cov(errors, aweights=weights, ddof=0))
    return (bin_sums - bin_sums.mean()) / (bin_sums.std() + 1e-300) * deviation  # type: ignore[no-any-return]
