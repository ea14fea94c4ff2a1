"""The statistics that describe a fit as a whole."""

from dataclasses import replace

import numpy as np

from rankgam.design.rows.distribution import Distribution
from rankgam.design.rows.sums import Rows
from rankgam.engine.solvers.fit import Fit
from rankgam.engine.variance.scale_model import compute_row_scales
from rankgam.inference.error_distribution import WINSORISED_LEVELS, compute_winsorised_variance
from rankgam.inference.final_fit import FreezeContext
from rankgam.inference.leverage_clusters import list_leverage_clusters
from rankgam.inference.missing_values import list_missing_shifts
from rankgam.inference.row_order import estimate_row_order_correlation
from rankgam.inference.series import describe_autocorrelations
from rankgam.results import ErrorDistribution, Facts, SeriesEffects

MIN_REPORTED_TIE_WIDTH = 0.1  # in units of tau: finer ties hardly affect the fit


def build_facts(
    context: FreezeContext, errors: ErrorDistribution, series: tuple[SeriesEffects, ...]
) -> Facts:
    """Return the `Facts` of the fit, given its stored `errors` and `series`."""
    table, outcome, fit, rows = context.table, context.outcome, context.fit, context.rows
    options, scale, tie_width = context.options, context.units.scale, outcome.problem.tie_width
    ranking, conditional_fit = fit.ranking, context.final.conditional_fit

    autocorrelations = tuple(describe_autocorrelations(context))
    is_order_handled = autocorrelations or rows.cluster_count or options.time is False
    order_correlation = None
    if not is_order_handled and not ranking.is_exact_fit(rows.effective_count):
        order_correlation = estimate_row_order_correlation(rows, conditional_fit)
    cluster_names = [table.schema.get_column(index).name for index in outcome.cluster_columns]
    is_untransformed = options.link == "identity" and not table.schema.response.transform
    random_effects_edf = sum(groups.edf for groups in context.groups.values())
    random_effects_edf += sum(part.edf for part in series)
    return Facts(
        rows=table.statistics.row_count,
        rows_used=table.statistics.usable_count,
        rows_weightless=table.statistics.zero_weight_count,
        rows_duplicated=table.duplicate_count,
        missing=tuple(table.missing_counts.items()),
        set_aside=tuple(
            (row_index, context.get_term_column(term_id).name)
            for row_index, term_id in outcome.excluded_rows.first_rows
        ),
        rows_set_aside=outcome.excluded_rows.count,
        clusters=rows.cluster_count,
        loss=ranking.loss.name,
        tie_width=tie_width * scale if tie_width > MIN_REPORTED_TIE_WIDTH * ranking.tau else 0.0,
        tau=ranking.tau * scale,
        edf=fit.edf + random_effects_edf,
        freedom=context.final.uncertainty.residual_df,
        r_squared=compute_r_squared(context, errors),
        efficiency=compute_efficiency(rows, conditional_fit),
        converged=fit.converged,
        lambdas=outcome.lambdas,
        n_knots=outcome.knot_count,
        groups_apart=list_leverage_clusters(context),
        series=autocorrelations,
        clustered_by="/".join(cluster_names) or None,
        order_correlation=order_correlation,
        telling_gaps=list_missing_shifts(context),
        better_link=outcome.better_link if is_untransformed else None,
    )


def compute_r_squared(context: FreezeContext, errors: ErrorDistribution) -> float:
    """Return one less the ratio of the residuals' winsorised variance to the response's.

    Both are in the response's units, and the residuals are from the predicted median. With
    censoring, every predicted median may lie at the limit. So the residuals are then from the
    predicted mean of the response, which is winsorised at any end that is not censored.
    """
    sample, units, link = context.rows.sample, context.units, context.units.link
    fit, scale_model = context.fit, context.outcome.scale_model
    observed = units.recover_response(sample)
    fitted = units.to_link_scale(fit.predictor.compute_values(sample) + sample.get_offsets())
    if not any(link.censored_fractions):
        if fit.ranking.loss.quantile_level != 0.5:
            median_errors = errors.interpolate_quantile(0.5, fitted)
            fitted += median_errors * compute_row_scales(sample, scale_model)
        residual_variance, total_variance = (
            compute_winsorised_variance(Distribution.from_unsorted(values, sample.weights))
            for values in (observed - link.inverse_transform(fitted), observed)
        )
    else:
        uncensored_weights = sample.weights * (sample.censoring == 0) + 1e-12
        uncensored = Distribution.from_unsorted(observed, uncensored_weights)
        lower, upper = uncensored.compute_quantiles(WINSORISED_LEVELS).tolist()
        link = replace(
            link, floor=link.floor if link.below else lower, cap=link.cap if link.above else upper
        )
        means = errors.compute_mean_excess(link, fitted, compute_row_scales(sample, scale_model))
        winsorised = link.clip_to_bounds(observed)
        residual_variance, total_variance = (
            float(np.cov(values, aweights=sample.weights, ddof=0))
            for values in (winsorised - means, winsorised)
        )
    return float(max(1 - residual_variance / total_variance, 0.0)) if total_variance > 0 else 0.0


def compute_efficiency(rows: Rows, fit: Fit) -> float:
    """Return the estimated efficiency relative to least squares, `sigma^2 / tau^2`."""
    row_count, weights = rows.effective_count, rows.sample.weights
    if fit.ranking.is_exact_fit(row_count):
        return 1.0
    residuals = rows.sample.response - fit.predictor.compute_values(rows.sample)
    random_effects = fit.predictor.random_effects
    sum_of_squares = weights.dot((residuals - weights.dot(residuals) / row_count) ** 2)
    sum_of_squares += random_effects.dot(fit.random_effects_prior.apply_precision(random_effects))
    return float(sum_of_squares) / max(row_count - fit.edf, 1) / fit.ranking.tau**2
