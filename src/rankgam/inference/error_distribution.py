"""The distribution of a new observation's error, from which prediction intervals follow."""

from dataclasses import replace
from functools import partial

import numpy as np

from rankgam.arrays import Floats
from rankgam.data.links import Link
from rankgam.design.rows.censoring import estimate_distribution
from rankgam.design.rows.chunk import Chunk
from rankgam.design.rows.distribution import Distribution
from rankgam.design.rows.linear_predictor import LinearPredictor
from rankgam.engine.variance.error_quantiles import ERROR_QUANTILE_LEVELS, estimate_error_quantiles
from rankgam.engine.variance.expectation_propagation import compute_loo_offsets
from rankgam.engine.variance.scale_model import ScaleModel, compute_row_scales
from rankgam.inference.effects import freeze_auxiliary_terms
from rankgam.inference.final_fit import FreezeContext
from rankgam.results import ErrorDistribution, FittedTerm, SeriesEffects

MAX_PREDICTIVE_LEVERAGE = 0.9  # keeps the leave-one-out factor h / (1 - h) finite
# The selection of terms and the scale model were fitted to the same rows as the residuals. These
# are the degrees of freedom charged for each choice of a term's form, and for the scale model.
FORM_CHOICE_DF = 1.0
SCALE_MODEL_DF = 4
# Robust variances are winsorised by 7% at each end, which leaves a standard normal this variance.
WINSORISED_LEVELS = [0.07, 1 - 0.07]
WINSORISED_NORMAL_VARIANCE = 0.7686
LOWEST_INTERVAL_LEVEL = 0.01  # the lower quantile level of the widest interval in common use


def freeze_error_distribution(
    context: FreezeContext, series: tuple[SeriesEffects, ...]
) -> ErrorDistribution:
    """Return the distribution of the standardised leave-one-out residuals, in the user's units."""
    outcome, fit, rows, units = context.outcome, context.fit, context.rows, context.units
    sample, scale_model, scale = rows.sample, outcome.scale_model, units.scale
    fitted = fit.predictor.compute_values(sample)
    leverages = np.minimum(context.final.loo_leverages, MAX_PREDICTIVE_LEVERAGE)
    if sample.leverage_offsets is not None:
        leverages = np.full(len(sample), np.average(leverages, weights=sample.weights))
    errors = _compute_predictive_errors(context, sample.response - fitted, leverages)
    if series:
        # With the leverage h, a leave-one-out residual has 1 / (1 - h) times the error variance,
        # but `fit_variance` accounts for 1 + h. The rest is the series' own innovation at a time
        # that was left out, which predictions add for themselves.
        errors *= np.sqrt(1 - leverages**2)
    centres, quantiles = estimate_error_quantiles(outcome.problem, fit, rows, fitted, errors)
    residual_sum, scale_sum = rows.sum_chunks(
        partial(_sum_residuals_and_scales, fit.predictor, scale_model)
    )
    mean_leverage = float(sample.weights.dot(leverages)) / rows.effective_count
    error_scale = estimate_distribution(errors, sample.weights, sample.censoring).scale
    has_precision_weights = context.options.weight_type == "precision" and context.options.weights

    scale_terms: list[FittedTerm] = []
    log_scale_intercept, log_scale_bounds = 0.0, (0.0, 0.0)
    if scale_model is not None:
        log_scale = scale_model.linear_predictor
        log_scale_intercept, log_scale_bounds = float(log_scale.coefficients[0]), scale_model.bounds
        scale_terms = sorted(
            freeze_auxiliary_terms(log_scale, outcome.problem.term_set.terms),
            key=lambda term: -float(term.coefficients.dot(term.coefficients)),
        )
    return ErrorDistribution(
        log_spread=log_scale_intercept,
        parts=tuple(scale_terms),
        bounds=log_scale_bounds,
        centres=units.centre + scale * centres,
        shares=ERROR_QUANTILE_LEVELS,
        quantiles=scale * quantiles,
        mean=scale * float(residual_sum / scale_sum),
        scale=scale * max(error_scale, fit.ranking.bandwidth),
        fit_variance=mean_leverage * (scale * fit.ranking.tau) ** 2,
        usual_weight=units.weight_multiplier**-2 if has_precision_weights else None,
        within_scale=_estimate_within_group_scale(context, series) if context.groups else None,
    )


def _compute_predictive_errors(
    context: FreezeContext, residuals: Floats, leverages: Floats
) -> Floats:
    """Return the sample's leave-one-out residuals over their row scales, inflated for selection."""
    outcome, sample = context.outcome, context.rows.sample
    loo_residuals = residuals + compute_loo_offsets(context.fit, sample, leverages)
    errors = loo_residuals / compute_row_scales(sample, outcome.scale_model)
    choice_count = min(outcome.problem.term_set.selectable_count, 3 * context.fit.edf)
    selection_df = FORM_CHOICE_DF * choice_count + SCALE_MODEL_DF * bool(outcome.scale_model)
    errors *= 1 + selection_df / context.rows.effective_count
    return errors


def _sum_residuals_and_scales(
    predictor: LinearPredictor, scale_model: ScaleModel | None, chunk: Chunk
) -> Floats:
    """Return the weighted sums of the unscaled residuals and of the row scales."""
    residuals = predictor.compute_residuals(replace(chunk, row_scales=None))
    row_scales = compute_row_scales(chunk, scale_model)
    return np.array([chunk.weights.dot(residuals), chunk.weights.dot(row_scales)])


def _estimate_within_group_scale(
    context: FreezeContext, series: tuple[SeriesEffects, ...]
) -> float:
    """Return the robust standard deviation of the errors within groups, corrected for leverage."""
    fit = context.fit
    group_edf = sum(groups.edf * (1 + len(groups.slopes)) for groups in context.groups.values())
    edf = fit.edf + group_edf + sum(part.edf for part in series)
    leverage = min(edf / context.rows.effective_count, fit.mean_leverage)
    # A fit of another quantile has leave-one-out residuals, which are too large and not too small.
    power = -0.5 if context.options.quantile == 0.5 else 0.5
    deviation = (compute_winsorised_variance(fit.residuals) / WINSORISED_NORMAL_VARIANCE) ** 0.5
    return float(context.units.scale * deviation * max(1 - leverage, 0.01) ** power)


def compute_winsorised_variance(distribution: Distribution) -> float:
    """Return the variance of `distribution`, clipped to its quantiles at `WINSORISED_LEVELS`."""
    values = np.clip(distribution.values, *distribution.compute_quantiles(WINSORISED_LEVELS))
    return distribution.compute_mean((values - distribution.compute_mean(values)) ** 2)


def freeze_link(context: FreezeContext, errors: ErrorDistribution) -> Link:
    """Return the link that predictions use.

    A non-negative response with the identity link gets a lower limit of 0 if the prediction
    interval of some training row would extend below that.
    """
    units, link, sample = context.units, context.units.link, context.rows.sample
    is_unlimited = link.name == "identity" and link.floor is None
    if not (is_unlimited and context.options.bounds and units.distinct_values[0] >= 0):
        return link
    is_used = sample.weights > 0
    fitted = units.to_link_scale(context.fit.predictor.compute_values(sample)[is_used])
    row_scales = compute_row_scales(sample, context.outcome.scale_model)[is_used]
    lower_limits = fitted + errors.interpolate_quantile(LOWEST_INTERVAL_LEVEL, fitted) * row_scales
    return replace(link, floor=0.0) if lower_limits.min() < -1e-4 * units.scale else link
