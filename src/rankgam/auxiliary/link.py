"""Comparison of links by leave-one-out error, and the suggestion of a link by Tukey's test."""

import math
from bisect import bisect
from typing import NamedTuple

import numpy as np

from rankgam.arrays import Floats, Ints
from rankgam.data.links import LINK_POWERS
from rankgam.design.rows.linear_predictor import LinearPredictor
from rankgam.engine.problem.units import ResponseUnits
from rankgam.engine.solvers.steps import recentre_fit
from rankgam.engine.state import State
from rankgam.engine.variance.score_variance import Leverage
from rankgam.losses.functions import MAX_SCALED_RESIDUAL
from rankgam.losses.ranking import MAX_MEAN_LEVERAGE, compute_loo_correction

# The z score of the reduction in error that a link needs to replace the identity, and that which it
# needs if it stabilises the variance.
LINK_CHOICE_Z_SCORE, STABILISING_LINK_Z_SCORE = 2.0, -1.0
STABILISING_POWER_TOLERANCE = 0.3  # a link this near to the stabilising power counts as stabilising
# A link is suggested only on strong evidence, and for this fraction of the errors' variance.
LINK_SUGGESTION_Z_SCORE, MIN_LINK_VARIANCE_REDUCTION = 5.0, 0.01
# The log is suggested below the first Box-Cox power, and the square root below the second. They
# exceed the midpoints between the links, since a one-step estimate is biased towards 1.
LINK_SUGGESTION_POWERS = (0.4, 0.8)
SPREAD_LEVEL_TAIL_FRACTION = 0.05  # limits the influence of extreme values on a log-log regression


class LinkEvaluation(NamedTuple):
    """The weighted absolute `loo_errors` of a fit at `row_indices`, in the response's units.

    `stabilising_power` is the Box-Cox power that makes the errors homoscedastic, if one was found.
    """

    row_indices: Ints
    loo_errors: Floats
    stabilising_power: float | None


def evaluate_link(state: State, units: ResponseUnits) -> LinkEvaluation:
    """Return the approximate leave-one-out errors of `state`, a fit in these `units`."""
    state = state.refit(state.convex_loss)
    problem, sample = state.problem, state.problem.rows.sample
    fit = recentre_fit(problem, state.fit)
    leverages = np.minimum(Leverage.from_fit(problem.rows, fit).hat_values, MAX_MEAN_LEVERAGE)
    scores = sample.multiply_by_scales(fit.predictor.compute_scores(sample, fit.ranking.scores))
    fitted = fit.predictor.compute_values(sample) + sample.get_offsets()
    fitted -= compute_loo_correction(scores, leverages, fit.ranking.slope)
    predictions = units.link.inverse_transform(units.to_link_scale(fitted))
    errors = units.recover_response(sample) - predictions
    power = None if problem.is_censored else _estimate_stabilising_power(predictions, errors)
    return LinkEvaluation(np.asarray(sample.row_indices), sample.weights * np.abs(errors), power)


def choose_link(evaluations: dict[str, LinkEvaluation]) -> str:
    """Return the name of the best link in `evaluations`, which include the identity.

    Another link must predict significantly better, or about as well with a stable variance.
    """
    identity, utilities = evaluations["identity"], {}
    for name, (row_indices, loo_errors, power) in evaluations.items():
        _, rows, identity_rows = np.intersect1d(
            row_indices, identity.row_indices, return_indices=True
        )
        reductions = identity.loo_errors[identity_rows] - loo_errors[rows]
        reduction, standard_error = float(reductions.sum()), float(np.linalg.norm(reductions))
        is_stabilising = power is not None and _find_nearest_link(power) == name
        min_z_score = STABILISING_LINK_Z_SCORE if is_stabilising else LINK_CHOICE_Z_SCORE
        if reduction > min_z_score * standard_error:
            utilities[name] = reduction + is_stabilising * standard_error
    return max(utilities, key=utilities.__getitem__, default="identity")


def suggest_link(state: State, units: ResponseUnits) -> str | None:
    """Return the name of a link that suits `state` better than the identity in `units`, if any.

    It must make the effects clearly more additive, or stabilise the variance and be consistent
    with additivity.
    """
    problem, fit, sample = state.problem, state.fit, state.problem.rows.sample
    is_applicable = units.link.name == "identity" and units.distinct_values[0] >= 0
    if not is_applicable or not fit.forms or fit.ranking.is_exact_fit(len(sample)):
        return None
    power, standard_error = _estimate_additive_power(state, units)
    stabilising_power = None
    if not problem.is_censored:
        predictions = units.to_link_scale(fit.predictor.compute_values(sample))
        errors = units.scale * fit.predictor.compute_residuals(sample)
        stabilising_power = _estimate_stabilising_power(predictions, errors)
    # The fall in chi-square from the power 1 to the nearest power in the links' range of 0 to 1.
    chi_square = ((1 - power) ** 2 - (np.clip(power, 0, 1) - power) ** 2) / (
        standard_error**2 + 1e-300
    )
    min_chi_square = max(
        LINK_SUGGESTION_Z_SCORE**2, MIN_LINK_VARIANCE_REDUCTION * problem.rows.get_sample_size()
    )
    is_consistent = (
        stabilising_power is not None
        and abs(stabilising_power - power) <= LINK_CHOICE_Z_SCORE * standard_error
    )
    if chi_square <= min_chi_square and not is_consistent:
        return None
    if stabilising_power is not None:
        power = min(power, stabilising_power)
    return ("log", "sqrt", None)[bisect(LINK_SUGGESTION_POWERS, power)]


def _estimate_additive_power(state: State, units: ResponseUnits) -> tuple[float, float]:
    """Return the Box-Cox power that makes the fit of `state` additive, and its standard error.

    This is Tukey's test for non-additivity: one scoring step for the coefficient c of the squared
    fitted values m. Near the mean level M, the power `1 - 2 c M` linearises `m + c m^2`.
    """
    fit, rows, sample = state.fit, state.problem.rows, state.problem.rows.sample
    design, fitted = fit.predictor.design, fit.predictor.compute_values(sample)
    weights = sample.compute_hessian_weights()
    squares = np.minimum(np.abs(fitted), MAX_SCALED_RESIDUAL) ** 2
    cross_product = design.compute_cross_product(sample, weights * squares)
    projection = LinearPredictor(
        design, fit.get_unadjusted_inverse_hessian(rows).dot(cross_product)
    )
    regressor = squares - projection.compute_values(sample)
    scores = fit.predictor.compute_scores(sample, fit.ranking.scores) / fit.ranking.slope
    influences = sample.weights * regressor * scores.clip(-MAX_SCALED_RESIDUAL, MAX_SCALED_RESIDUAL)
    mean_level = np.average(units.to_link_scale(fitted), weights=weights) / units.scale
    multiplier = 2 * mean_level / (weights.dot(regressor * squares) + 1e-300)
    return float(1 - multiplier * influences.sum()), float(
        abs(multiplier) * np.linalg.norm(influences)
    )


def _find_nearest_link(power: float) -> str | None:
    """Return the link nearest to `power`, if it is within `STABILISING_POWER_TOLERANCE`."""
    distance, name = min(
        (abs(link_power - power), name) for name, link_power in LINK_POWERS.items()
    )
    return name if distance <= STABILISING_POWER_TOLERANCE else None


def _estimate_stabilising_power(predictions: Floats, errors: Floats) -> float | None:
    """Return 1 less the slope of log absolute `errors` on log `predictions`: a spread-level plot.

    Returns None unless the predictions are positive and that slope is significantly positive.
    """
    tail, magnitudes = SPREAD_LEVEL_TAIL_FRACTION, np.abs(errors)
    (low, high), offset = np.quantile(predictions, [tail, 1 - tail]), np.quantile(magnitudes, tail)
    if not (0 < low * (1 + 1e-6) < high and offset > 0):
        return None
    log_levels, log_spreads = np.log(predictions.clip(low, high)), np.log(magnitudes + offset)
    log_levels -= log_levels.mean()
    sum_of_squares = log_levels.dot(log_levels)
    slope = log_levels.dot(log_spreads) / sum_of_squares
    standard_error = log_spreads.std() / math.sqrt(sum_of_squares)
    return float(1 - slope) if slope > LINK_SUGGESTION_Z_SCORE * standard_error else None
