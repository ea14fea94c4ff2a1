"""The generator of autocorrelated errors along a time, over all rows or within groups."""

import math
from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np

from rankgam.candidates.dependence_tests import (
    DEPENDENCE_ALPHA,
    Proposal,
    compute_autocorrelation_z_score,
    compute_replicate_z_score,
    compute_rough_effects,
    sum_working_residuals,
    to_z_score,
)
from rankgam.candidates.knots import LOCAL_KNOT_GROWTH_FACTOR, replace_bases
from rankgam.design.rows.group_sums import GroupSums
from rankgam.design.rows.table import Table
from rankgam.design.terms.autoregression import AutoregressiveEffect, TimeIndex
from rankgam.design.terms.knots import subdivide_intervals
from rankgam.design.terms.random_effects import SATURATED_EFFECTS_PER_ROW, GroupEffect
from rankgam.design.terms.spline import SplineTerm
from rankgam.engine.prior import LIKELY_PARAMETER_COST
from rankgam.engine.problem.dependence_candidates import MIN_TIME_POINTS, TimeCandidate
from rankgam.engine.problem.identifiers import has_equal_counts
from rankgam.engine.state import State

MAX_SERIES_EFFECTS = 250_000  # beyond this, neighbouring times are merged
MAX_TICK_COUNT = 1e10  # so that a float holds the key of every time in every group
MAX_SERIES_GROUPINGS = 3  # within which one time is tried
MIN_ROWS_PER_SERIES = 3
# A trend jumps in a knot interval if it changes there by this many times its median change.
JUMP_RATIO = 4.0
MIN_NUMERIC_TIMES = 30  # a number with fewer values is a time only within groups, or as a year
MIN_REGULAR_FRACTION = 0.5  # of a number's steps must be equal for it to be a time


def propose_series(
    state: State, table: Table, times: Collection[TimeCandidate]
) -> Iterator[Proposal]:
    """Yield the series with the largest score statistic, if that is significant.

    One series also shows in the tests of the others, so they wait until it is fitted.
    """
    term_set = state.problem.term_set
    indexes = {
        time_index: time
        for time in sorted(times, key=lambda time: (not time.is_time, not time.is_year))
        for time_index in build_time_indexes(state, table, time)
        if time_index.series_id not in state.random_effect_costs
    }
    all_sums = sum_working_residuals(state, [time_index.compute_keys for time_index in indexes])
    best, best_z_score = [], to_z_score(DEPENDENCE_ALPHA)
    for (time_index, time), sums in zip(indexes.items(), all_sums, strict=True):
        is_grouped = time_index.group_column is not None
        is_regular = _is_regular(sums, time_index)
        is_numeric_time = is_regular and (is_grouped or len(sums.keys) >= MIN_NUMERIC_TIMES)
        if not (time.is_time or is_numeric_time or (time.is_year and not is_grouped)):
            continue
        if _is_saturated_by_copies(sums, term_set.distinct_row_count):
            continue
        z_score = round(_compute_series_z_score(state, table, time_index, sums), 6)
        cost = 2 * LIKELY_PARAMETER_COST  # for a variance and a range
        if not (time.is_time or is_grouped or (time.is_year and is_regular)):
            cost += term_set.line_threshold
        if z_score > max(best_z_score, math.sqrt(cost)):
            effect = AutoregressiveEffect(
                (time.column,), (), sums.keys, sums.weight_sums, np.zeros(2), time_index
            )
            best, best_z_score = [Proposal(effect, cost)], z_score
    yield from best


def build_time_indexes(state: State, table: Table, time: TimeCandidate) -> Iterator[TimeIndex]:
    """Yield an index over all rows, and one within each grouping that separates a time's rows."""
    term_ids = state.problem.term_set.term_ids_by_column
    if time.column in state.id_codes or (time.column >= 0 and time.column not in term_ids):
        return
    group_counts = {
        effect.columns[0]: len(effect.keys)
        for effect in state.fit.random_effects_prior.components
        if isinstance(effect, GroupEffect) and len(effect.columns) == 1
    }
    if time.rows_per_value > 1:
        columns = table.schema.columns
        group_counts |= {k: len(codes) for k, codes in state.id_codes.items()}
        group_counts |= {
            k: len(columns[k].levels)
            for k in table.statistics.levels.keys() & term_ids.keys()
            if not columns[k].cycle
        }
    row_count, span = table.statistics.usable_count, time.high - time.low
    groupings = sorted(
        (count, column)
        for column, count in group_counts.items()
        if time.rows_per_value <= count <= row_count / MIN_ROWS_PER_SERIES
    )
    is_long = time.is_time or time.is_year or span / time.resolution >= MIN_NUMERIC_TIMES - 1
    for group_count, column in [(1, None)] * is_long + groupings[:MAX_SERIES_GROUPINGS]:
        ids = tuple(state.id_codes[column].tolist()) if column in state.id_codes else ()
        is_large = row_count > MAX_SERIES_EFFECTS
        max_tick_count = MAX_SERIES_EFFECTS / group_count if is_large else MAX_TICK_COUNT
        tick_length = time.resolution * math.ceil(span / time.resolution / max_tick_count)
        if (tick_count := math.ceil(span / tick_length) + 2) > MIN_TIME_POINTS:
            yield TimeIndex(time.column, column, time.low, tick_length, float(tick_count), ids)


def _is_saturated_by_copies(sums: GroupSums, distinct_row_count: float) -> bool:
    """Return whether the times are replicated only by identical rows, as under frequency weights.

    An effect for each time would fit those exactly, and leave no residual variance.
    """
    saturated_row_count = len(sums.keys) / SATURATED_EFFECTS_PER_ROW
    return bool(distinct_row_count < saturated_row_count <= sums.weight_sums.sum())


def _is_regular(sums: GroupSums, time_index: TimeIndex) -> bool:
    """Return whether the times rise in equal steps, with about equally many rows at each."""
    lags = time_index.compute_lags(sums.keys)
    lags = lags[np.isfinite(lags)]
    return bool(
        len(lags)
        and np.mean(lags == 1) >= MIN_REGULAR_FRACTION
        and has_equal_counts(sums.row_counts)
    )


def _compute_series_z_score(
    state: State, table: Table, time_index: TimeIndex, sums: GroupSums
) -> float:
    """Return the z score for errors that neighbouring times, or the rows of one time, share.

    An overall trend may have followed the series, so its rough part counts as error.
    """
    if time_index.group_column is not None:
        group_count = len(sums.keys) - np.isfinite(time_index.compute_lags(sums.keys)).sum()
        return compute_autocorrelation_z_score(sums, time_index, group_count)
    term_id = state.problem.term_set.term_ids_by_column.get(time_index.time_column)
    times = time_index.start + time_index.tick_length * sums.keys
    rough_effects, edf = compute_rough_effects(state.fit, term_id, times)
    partial_sums = replace(sums, value_sums=sums.value_sums + sums.weight_sums * rough_effects)
    return max(
        compute_autocorrelation_z_score(partial_sums, time_index, edf),
        compute_replicate_z_score(sums, rough_effects, edf, table.estimate_row_multiplicity()),
    )


def refine_trend(state: State, column: int) -> State:
    """Return the state with more knots where the smooth of `column` jumps.

    A series would otherwise beat the smooth only because it has a value for every time.
    """
    term_id = state.problem.term_set.term_ids_by_column.get(column, -1)
    term = state.problem.term_set.terms.get(term_id)
    if not isinstance(term, SplineTerm) or "curve" not in state.fit.structure.get(term_id, ()):
        return state
    if not term.can_add_knots or len(term.spec.knot_quantiles) != len(term.basis.edges):
        return state
    curve = term.basis.combine_functions(state.fit.predictor.get_term_coefficients(term_id))
    changes = np.abs(np.diff(curve.evaluate(curve.to_positions(term.basis.edges))[:, 0]))
    is_jump = changes > max(JUMP_RATIO * np.median(changes), state.fit.ranking.tau)
    if not is_jump.any():
        return state
    parts = np.where(is_jump, LOCAL_KNOT_GROWTH_FACTOR, 1.0)
    quantiles = subdivide_intervals(term.spec.knot_quantiles, parts)
    return replace_bases(state, {term_id: term.with_knots(quantiles)})
