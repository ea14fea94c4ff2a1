"""The conversion of autoregressive effects to their stored form."""

import math
from collections.abc import Iterator

import numpy as np

from rankgam.arrays import Floats, Ints
from rankgam.design.rows.group_sums import compute_group_sums
from rankgam.design.rows.projection import compute_banded_trace
from rankgam.design.terms.autoregression import AutoregressiveEffect
from rankgam.design.terms.random_effects import GroupEffect, find_keys
from rankgam.engine.variance.reml import RemlSolution
from rankgam.inference.final_fit import FreezeContext
from rankgam.inference.random_effects import MAX_STORED_LOADINGS, centre_loadings
from rankgam.results import SerialCorrelation, SeriesEffects

# A series of long range is confounded with the intercept and the trend, so the loadings on a few
# coefficients are stored however many times it has.
MIN_LOADING_COLUMNS = 4
LOADING_SAMPLE_SIZE = 2000  # the number of times from which the columns' importance is estimated
# The significant digits of the arrays behind standard errors, which make up most of a model file.
STORED_DIGITS = 8


def freeze_series(context: FreezeContext, covariance: Floats) -> tuple[SeriesEffects, ...]:
    """Return the autoregressive effects, the shortest first.

    `covariance` is that of the coefficients of the centred design.
    """
    group_tests = context.final.group_tests
    if group_tests is None:
        return ()
    solution = group_tests.solution
    partner_indexes = [index for index, test in group_tests.tests.items() if test.is_predicted]
    series, components = [], solution.prior.components
    for index in sorted(range(len(components)), key=lambda index: components[index].size):
        if index not in context.groups:
            series.append(_freeze_effect(context, solution, index, partner_indexes, covariance))
            partner_indexes.append(index)
    return tuple(series)


def describe_autocorrelations(context: FreezeContext) -> Iterator[SerialCorrelation]:
    """Yield a description of each autoregressive effect."""
    error_scale = context.units.scale * context.fit.ranking.tau
    for effect in context.fit.random_effects_prior.components:
        if isinstance(effect, AutoregressiveEffect):
            time_column = context.table.schema.get_column(effect.time_index.time_column)
            group_index = effect.time_index.group_column
            yield SerialCorrelation(
                time=time_column.name,
                within=None if group_index is None else context.columns[group_index].name,
                is_date=time_column.kind == "date",
                step=effect.median_lag * effect.time_index.tick_length,
                correlation=effect.compute_correlation(),
                memory=_compute_range(effect),
                spread=error_scale * effect.compute_variance(effect.parameters) ** 0.5,
            )


def _compute_range(effect: AutoregressiveEffect) -> float:
    """Return the lag at which the correlation of `effect` is 1/e, in the time column's units."""
    return effect.median_lag * effect.time_index.tick_length * math.exp(effect.parameters[1])


def _freeze_effect(
    context: FreezeContext,
    solution: RemlSolution,
    index: int,
    partner_indexes: list[int],
    covariance: Floats,
) -> SeriesEffects:
    """Return the autoregressive effect that is component `index` of the prior.

    Its covariances with the components at `partner_indexes` are stored too.
    """
    effect, span = solution.prior.components[index], solution.prior.spans[index]
    assert isinstance(effect, AutoregressiveEffect)
    time_index, scale = effect.time_index, context.units.scale
    error_variance = (scale * context.fit.ranking.tau) ** 2

    bands = solution.projection.posterior_covariance[:2, span]
    partner_covariances = [
        column
        for partner_index in partner_indexes
        for column in _average_cross_covariances(solution, span, partner_index)
    ]
    columns = _choose_loading_columns(solution.loadings[span], context.column_means, covariance)
    loadings = centre_loadings(solution.loadings[span], columns, context.column_means)
    shrinkage = compute_banded_trace(bands, solution.prior.precision[:2, span])
    return SeriesEffects(
        time=context.table.schema.get_column(time_index.time_column),
        within=time_index.group_column,
        range=_compute_range(effect),
        prior_variance=error_variance * effect.compute_variance(effect.parameters),
        groups=effect.keys // time_index.tick_count,
        times=_compute_mean_times(context, effect),
        effects=scale * context.fit.predictor.random_effects[span],
        covariances=_round_array(error_variance * np.vstack([bands, *partner_covariances]).T),
        loading_columns=tuple(columns.tolist()),
        loadings=_round_array(loadings),
        edf=round(effect.size - shrinkage, 6),
    )


def _compute_mean_times(context: FreezeContext, effect: AutoregressiveEffect) -> Floats:
    """Return the mean time of the rows of each key of `effect`, or its tick if none has weight."""
    time_index = effect.time_index
    times = time_index.start + time_index.tick_length * (effect.keys % time_index.tick_count)
    (sums,) = compute_group_sums(
        context.rows,
        [time_index.compute_keys],
        lambda chunk: np.asarray(chunk.raw_columns[time_index.time_column], float),
    )
    indexes, is_found = find_keys(sums.keys, effect.keys)
    return np.where(is_found, (sums.value_sums / sums.weight_sums)[indexes], times)


def _average_cross_covariances(
    solution: RemlSolution, span: slice, partner_index: int
) -> Iterator[Floats]:
    """Yield the covariance of the effects in `span` with each effect of one key of a partner.

    The partner is the component at `partner_index`. Covariances are given the coefficients, and are
    averaged over the keys that share rows with an effect. They are exact if there is one such key,
    as for a series within the partner's groups, or if the two are crossed and balanced.
    """
    partner = solution.prior.components[partner_index]
    start, width = solution.prior.spans[partner_index].start, partner.effects_per_key
    first_effects = start + width * np.arange(len(partner.keys))
    overlaps = solution.projection.products.random_gram[span][:, first_effects].tocoo()
    size = span.stop - span.start
    weight_sums = np.maximum(np.bincount(overlaps.row, overlaps.data, size), 1e-300)
    for offset in range(width):
        entries = solution.projection.system.get_inverse_entries(
            span.start + overlaps.row, first_effects[overlaps.col] + offset
        )
        if not offset and isinstance(partner, GroupEffect) and partner.group_means.size:
            # The effects of the group means are stored in the intercepts.
            cross = solution.compute_mean_covariances(partner, solution.prior.spans[partner_index])
            entries += (cross[span][overlaps.row] * partner.group_means[overlaps.col]).sum(axis=1)
        yield np.bincount(overlaps.row, overlaps.data * entries, size) / weight_sums


def _choose_loading_columns(loadings: Floats, column_means: Floats, covariance: Floats) -> Ints:
    """Return the sorted indexes of the coefficients whose errors move a series the most."""
    time_count, column_count = loadings.shape
    sample = loadings[:: math.ceil(time_count / LOADING_SAMPLE_SIZE)]
    centred = centre_loadings(sample, np.arange(column_count), column_means)
    variances = (centred**2).sum(axis=0) * covariance.diagonal()
    count = max(MAX_STORED_LOADINGS // time_count, MIN_LOADING_COLUMNS)
    return np.sort(np.argsort(-variances, kind="stable")[:count])


def _round_array(values: Floats) -> Floats:
    """Return `values` rounded at the last of the `STORED_DIGITS` of the largest."""
    exponent = math.ceil(math.log10(np.abs(values).max() or 1))
    return values.round(STORED_DIGITS - exponent)
