"""Knot placement, from a covariate's sorted distinct values and their weights.

Knots are requested as *knot quantiles*: levels from 0 to 1 of a measure on the covariate.
"""

import math

import numpy as np

from rankgam.arrays import Floats
from rankgam.compiled import kernel

# A value is outlying if its distance from the other values exceeds both this fraction of their
# range and this multiple of their mean spacing. That occurs at one end of 200 normal values in
# about one sample of 500.
OUTLYING_GAP_FRACTION = 0.3
OUTLYING_GAP_SPACINGS = 1.5
EXACT_TAIL_VALUES = 256  # this many distinct values at each end of a column are never binned
# The weight of uniform spacing, on a symmetrising scale, against that of quantile spacing. It gives
# the tails several knots.
UNIFORM_KNOT_FRACTION = 0.5
MAX_INITIAL_INTERVALS = 18  # a smooth that needs more is refined later
DISTINCT_VALUE_TOLERANCE = 1e-15  # a smaller relative difference of values is rounding error
DISTINCT_EDGE_TOLERANCE = 1e-13  # the same for knots, relative to their range


def choose_interval_count(row_count: float) -> int:
    """Return the initial number of knot intervals for `row_count` rows: 9 for 200 rows.

    The number is generous, because the penalty and not the basis size sets the smoothness.
    """
    return int(min(3.7 * row_count**0.17, MAX_INITIAL_INTERVALS))


def find_distinct_values(values: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """Return the sorted distinct `values`, and the sum of `weights` for each."""
    order = values.argsort()
    values, weights = values.take(order), weights.take(order)
    count = merge_equal_values(values, weights)
    return values[:count], weights[:count]


@kernel
def merge_equal_values(values: Floats, weights: Floats) -> int:
    """Merge ties in the sorted `values` in place, sum their `weights`, and return the new count."""
    last = 0
    for i in range(1, len(values)):
        if values[i] - values[last] > DISTINCT_VALUE_TOLERANCE * abs(values[i]):
            last += 1
            values[last], weights[last] = values[i], weights[i]
        else:
            weights[last] += weights[i]
    return last + 1


def find_inlier_range(values: Floats, weights: Floats) -> tuple[int, int]:
    """Return the start and stop index of the sorted distinct `values` that are not outlying."""
    non_modal_weight = float(weights.sum() - weights.max())
    # A distant group of more rows than this is part of the distribution, not a data entry error.
    max_outlying_weight = min(0.02 * non_modal_weight + 0.75, 0.5 * math.sqrt(non_modal_weight))

    # Trim that weight from each end.
    low, high = 0, len(values) - 1
    lower_weight, upper_weight = weights[0], weights[-1]
    while lower_weight <= max_outlying_weight and low < min(high, EXACT_TAIL_VALUES - 1):
        low += 1
        lower_weight += weights[low]
    while upper_weight <= max_outlying_weight and max(low, len(values) - EXACT_TAIL_VALUES) < high:
        high -= 1
        upper_weight += weights[high]
    if high <= low:
        return 0, len(values)

    # Extend the trimmed range outwards as far as the first large gap.
    min_gap = OUTLYING_GAP_SPACINGS * (values[high] - values[low]) / (high - low)
    first, last = low, high
    while first > 0 and values[first] - values[first - 1] <= max(
        OUTLYING_GAP_FRACTION * (values[high] - values[first]), min_gap
    ):
        first -= 1
    while last + 1 < len(values) and values[last + 1] - values[last] <= max(
        OUTLYING_GAP_FRACTION * (values[last] - values[low]), min_gap
    ):
        last += 1
    return first, last + 1


def build_uniform_quantiles(interval_count: int) -> Floats:
    """Return the equally spaced knot quantiles of `interval_count` intervals."""
    return np.arange(interval_count + 1) / interval_count


def subdivide_intervals(knot_quantiles: Floats, subdivisions: Floats) -> Floats:
    """Return `knot_quantiles` with interval `i` split into `subdivisions[i]` intervals.

    `subdivisions` need not be integers.
    """
    cumulative = np.append(0, subdivisions.cumsum())
    total = float(cumulative[-1])
    return np.interp(np.linspace(0, total, round(total) + 1), cumulative, knot_quantiles)


def compute_adaptive_edges(values: Floats, weights: Floats, knot_quantiles: Floats) -> Floats:
    """Return knots at `knot_quantiles` of a mixture of the empirical and a uniform distribution.

    A point mass counts for at most one interval. If there are few `values`, each is a knot.
    """
    interval_count = len(knot_quantiles) - 1
    if len(values) <= interval_count + 3:
        return _drop_duplicate_edges(values)
    capped_weights = np.minimum(weights, (weights.sum() - weights.max()) / interval_count)
    ranks = capped_weights.cumsum() - capped_weights / 2
    ranks = (ranks - ranks[0]) / (ranks[-1] - ranks[0])
    unit_values = (values - values[0]) / (values[-1] - values[0])
    symmetrised = _symmetrise_values(unit_values, float(np.interp(0.5, ranks, unit_values)))
    cdf = (1 - UNIFORM_KNOT_FRACTION) * ranks + UNIFORM_KNOT_FRACTION * symmetrised
    return _interpolate_edges(cdf, values, knot_quantiles)


def _symmetrise_values(unit_values: Floats, median: float) -> Floats:
    """Map `unit_values` from [0, 1] to [0, 1] by the shifted log that takes `median` to 0.5."""
    if median > 0.5:
        return 1 - _symmetrise_values(1 - unit_values, 1 - median)
    median = max(median, DISTINCT_EDGE_TOLERANCE)
    rate = max((1 - 2 * median) / median**2, DISTINCT_EDGE_TOLERANCE)
    return np.log1p(rate * unit_values) / math.log1p(rate)


def compute_quantile_edges(values: Floats, weights: Floats, knot_quantiles: Floats) -> Floats:
    """Return knots at the empirical quantiles `knot_quantiles`, as in the published method."""
    if len(values) <= len(knot_quantiles):
        return _drop_duplicate_edges(values)
    cdf = (weights.cumsum() - weights / 2) / weights.sum()
    return _interpolate_edges(cdf, values, knot_quantiles)


def _interpolate_edges(cdf: Floats, values: Floats, knot_quantiles: Floats) -> Floats:
    """Invert `cdf` at `knot_quantiles`, and put the boundary knots at the extreme `values`."""
    edges: Floats = np.interp(knot_quantiles, cdf, values)
    edges[0], edges[-1] = values[0], values[-1]
    return _drop_duplicate_edges(edges)


def _drop_duplicate_edges(edges: Floats) -> Floats:
    is_distinct = edges[1:] - edges[:-1] > DISTINCT_EDGE_TOLERANCE * (edges[-1] - edges[0])
    return edges if is_distinct.all() else np.append(edges[:-1][is_distinct], edges[-1])
