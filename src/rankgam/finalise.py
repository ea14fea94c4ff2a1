"""The last changes to a method's coefficients, which come between selection and freezing."""

from dataclasses import replace
from functools import partial

import numpy as np
from scipy.linalg import block_diag

from rankgam.auxiliary.adjustment import estimate_adjustment
from rankgam.auxiliary.indicator_statistics import (
    apply_missing_shifts,
    compute_shift_covariance,
)
from rankgam.design.rows.linear_predictor import LinearPredictor
from rankgam.design.rows.table import Table
from rankgam.engine.problem.problem import Problem
from rankgam.engine.problem.units import ResponseUnits
from rankgam.engine.solvers.fit import Fit
from rankgam.engine.solvers.monotone import constrain_monotone, get_monotone_signs
from rankgam.engine.solvers.steps import recentre_fit, rerank_residuals
from rankgam.inference.covariance import estimate_uncertainty
from rankgam.inference.final_fit import FinalFit
from rankgam.inference.freeze import freeze_results
from rankgam.inference.group_tests import GroupTests, compute_group_tests
from rankgam.inference.interaction_budget import choose_pairs
from rankgam.inference.interaction_scores import compute_interaction_scores
from rankgam.inference.significance import compute_term_tests
from rankgam.options import Options
from rankgam.outcome import MethodOutcome
from rankgam.results import Results


def build_results(
    table: Table, units: ResponseUnits, outcome: MethodOutcome, options: Options
) -> Results:
    """Finalise the fit of `outcome`, and convert it to `Results`."""
    final = finalise_fit(outcome, options)
    results = freeze_results(table, units, final, options)
    if options.interactions is not True:  # the user has specified the interactions
        return results
    pairs = choose_pairs(final, table.schema.time_columns)
    scores = compute_interaction_scores(final, pairs, units.scale)
    return replace(results, interaction_scores=scores)


def finalise_fit(outcome: MethodOutcome, options: Options) -> FinalFit:
    """Return the final coefficients, with their covariance and tests.

    Three steps change the fit: forced terms are adjusted for confounding, monotone terms are
    constrained, and the random effects that predictions omit are returned to the residuals. The
    covariance and the terms' tests include the adjustment, but are those of the unconstrained fit.
    Lastly, any missingness indicators that the fit had to omit are fitted to its residuals.
    """
    problem, fit = outcome.problem, outcome.fit
    uncertainty = estimate_uncertainty(outcome, is_robust=options.covariance == "robust")
    leverage = uncertainty.leverage
    coefficient_edf = np.einsum("ij,ij->i", leverage.inverse_hessian, fit.get_gram(problem.rows))
    adjustment, covariance = estimate_adjustment(
        problem, fit, uncertainty.covariance, leverage.inverse_hessian
    )
    size, added = len(covariance), compute_shift_covariance(problem, fit, outcome.missing_shifts)
    uncertainty = replace(uncertainty, covariance=covariance + added[:size, :size])
    term_tests = compute_term_tests(problem, fit, adjustment, uncertainty)

    fit = _apply_adjustment(problem, fit, adjustment)
    conditional_fit = constrain_monotone(problem, fit, get_monotone_signs(problem, fit))
    group_tests = compute_group_tests(replace(outcome, fit=conditional_fit))
    fit = _drop_unpredicted_effects(problem, conditional_fit, group_tests)

    # Residuals need no leave-one-out correction in a fit of another quantile, whose rows have had
    # it already, or if they include random effects, which one row's own fit hardly absorbs.
    needs_correction = options.quantile == 0.5 and fit is conditional_fit
    final = FinalFit(
        outcome=replace(outcome, fit=fit),
        conditional_fit=conditional_fit,
        uncertainty=uncertainty,
        coefficient_edf=coefficient_edf,
        loo_leverages=leverage.hat_values if needs_correction else 0 * leverage.hat_values,
        term_tests=term_tests,
        group_tests=group_tests,
        shift_covariance=added[size:],
    )
    return _add_residual_shifts(final)


def _add_residual_shifts(final: FinalFit) -> FinalFit:
    """Return `final` with the missingness indicators for which no forced term may be adjusted."""
    outcome = final.outcome
    if outcome.estimate_residual_shifts is None:
        return final
    new_shifts, added = outcome.estimate_residual_shifts(outcome.problem, outcome.fit)
    if not new_shifts:
        return final
    problem = outcome.problem.map_chunks(partial(apply_missing_shifts, new_shifts))
    fit, conditional_fit = (
        rerank_residuals(problem, recentre_fit(problem, old_fit), old_fit.ranking.loss)
        for old_fit in (outcome.fit, final.conditional_fit)
    )
    # Of the model's coefficients, only the intercept depends on the new shifts.
    covariance, shifts = final.uncertainty.covariance.copy(), outcome.missing_shifts | new_shifts
    covariance[0, 0] += added[0, 0]
    shift_covariance = block_diag(final.shift_covariance, added[1:, 1:])
    shift_covariance[-len(new_shifts) :, 0] = added[1:, 0]
    order, size = np.argsort(list(shifts)), len(covariance)
    return replace(
        final,
        outcome=replace(outcome, problem=problem, fit=fit, missing_shifts=shifts),
        conditional_fit=conditional_fit,
        uncertainty=replace(final.uncertainty, covariance=covariance),
        shift_covariance=shift_covariance[np.ix_(order, np.append(np.arange(size), size + order))],
    )


def _apply_adjustment(problem: Problem, fit: Fit, adjustment: LinearPredictor) -> Fit:
    """Return `fit` with `adjustment` added, and the random effects moved to match."""
    if not adjustment.coefficients.any():
        return fit
    random_step = fit.get_projection(problem.rows).compute_random_effects_step(adjustment)
    step = replace(adjustment, random_effects=random_step)
    return recentre_fit(problem, replace(fit, predictor=fit.predictor + step))


def _drop_unpredicted_effects(problem: Problem, fit: Fit, group_tests: GroupTests | None) -> Fit:
    """Return `fit` without the random effects that count as error, or itself if there are none."""
    if group_tests is None:
        return fit
    random_effects = fit.predictor.random_effects.copy()
    for index, span in enumerate(fit.random_effects_prior.spans):
        random_effects[span] *= (
            index not in group_tests.tests or group_tests.tests[index].is_predicted
        )
    if np.array_equal(random_effects, fit.predictor.random_effects):
        return fit
    predictor = replace(fit.predictor, random_effects=random_effects)
    return recentre_fit(problem, replace(fit, predictor=predictor))
