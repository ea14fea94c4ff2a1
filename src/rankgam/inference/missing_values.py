"""The statistics that a model stores about missing covariates."""

import numpy as np

from rankgam.arrays import Floats
from rankgam.design.terms.basis import SplineBasis
from rankgam.design.terms.spline import SplineTerm
from rankgam.inference.final_fit import FreezeContext
from rankgam.outcome import MethodOutcome


def compute_imputation_moments(outcome: MethodOutcome, response_scale: float) -> Floats:
    """Return the covariance over the rows from which predictions impute a missing effect.

    Each term has two variables, in this order: its effect, in the response's units, and its first
    basis function.
    """
    fit, design = outcome.fit, outcome.fit.predictor.design
    term_set = outcome.problem.term_set
    bases = {k: basis for k, basis in design.bases.items() if k not in term_set.shifts}
    mapping = np.zeros((design.size, 1 + 2 * len(bases)))
    mapping[0, 0] = 1
    for j, term_id in enumerate(bases):
        for k in term_id, *term_set.find_shift_ids(term_id, design.bases):
            mapping[design.spans[k], 1 + 2 * j] = (
                response_scale * fit.predictor.get_term_coefficients(k)
            )
        mapping[design.spans[term_id].start, 2 + 2 * j] = 1
    moments = mapping.T.dot(fit.get_unadjusted_gram(outcome.problem.rows)).dot(mapping)
    moments /= moments[0, 0]
    covariance: Floats = moments[1:, 1:] - np.outer(moments[0, 1:], moments[0, 1:])
    for j, (term_id, basis) in enumerate(bases.items()):
        if isinstance(basis, SplineBasis) and basis.imputation_noise:
            # Imputed values vary less than observed ones, so add the variance that they lack.
            block = slice(2 * j, 2 * j + 2)
            observed = _compute_observed_covariance(outcome, term_id, mapping[:, 1:][:, block])
            deficit = observed - covariance[block, block]
            values, vectors = np.linalg.eigh(deficit)
            covariance[block, block] += (vectors * np.maximum(values, 0)).dot(vectors.T)
    return covariance


def _compute_observed_covariance(outcome: MethodOutcome, term_id: int, mapping: Floats) -> Floats:
    """Return the covariance of the columns of `design @ mapping` over a term's observed values.

    `mapping` is zero except for the functions of the term `term_id` and of its shifts.
    """
    design, term_set = outcome.fit.predictor.design, outcome.problem.term_set
    term, variables = term_set.terms[term_id], np.zeros(1)
    assert isinstance(term, SplineTerm)
    for k in term_id, *term_set.find_shift_ids(term_id, design.bases):
        basis = design.bases[k].combine_functions(mapping[design.spans[k]])
        variables = variables + basis.evaluate(basis.to_positions(term.spec.values))
    return np.cov(variables.T, aweights=term.spec.weights, ddof=0)


def list_missing_shifts(context: FreezeContext) -> tuple[tuple[str, float], ...]:
    """Return the name and the shift of each column that has one. A date's includes its cycles'."""
    names = {column.variable.source: column.name for column in context.columns if not column.cycle}
    shifts: dict[str, float] = {}
    for term_id, shift in sorted(context.outcome.missing_shifts.items()):
        column = context.get_term_column(term_id)
        name = names[column.variable.source] if column.cycle else column.name
        shifts[name] = shifts.get(name, 0.0) + context.units.scale * shift
    return tuple(shifts.items())


def freeze_shift_covariance(context: FreezeContext) -> Floats | None:
    """Return `shift_covariance` for centred effects in the response's units, or None if empty."""
    covariance, means = (
        context.final.shift_covariance * context.units.scale**2,
        context.column_means,
    )
    covariance[:, 0] = covariance[:, : len(means)].dot(means)
    return covariance if len(covariance) else None
