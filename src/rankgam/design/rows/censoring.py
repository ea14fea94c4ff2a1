"""The distribution of the errors when some residuals are censored.

The estimate is Kaplan and Meier's product limit. With censoring on both sides, it is applied to
each side in turn, as in Turnbull's (1974) self-consistent estimator. Where so few rows are at risk
that the estimate would depend on single rows, a logistic tail replaces it. That tail does not
change the estimated slopes.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import logit, ndtri

from rankgam.arrays import Floats, Ints
from rankgam.design.rows.distribution import Distribution

# Alternations between the two sides, if both are censored.
CENSORING_ITERATIONS = 3
# One of n rows may carry a probability of at most this factor over sqrt(n).
MAX_ROW_MASS_FACTOR = 0.5
# The equally spaced quantile levels at which the logistic tail is discretised.
LOGISTIC_TAIL_LEVELS = (np.arange(100) + 0.5) / 100
# The tail's scale matches the distance between these quantiles of the part that is not replaced.
TAIL_MATCHING_LEVELS = np.array([0.1, 0.7])
# The standard normal, discretised at equally spaced quantile levels.
NORMAL_QUANTILES = ndtri((np.arange(200) + 0.5) / 200)


class NormalComponent(NamedTuple):
    """The normal distribution from which this `fraction` of each censored row is imputed."""

    fraction: float
    centre: float
    scale: float


def estimate_distribution(
    values: Floats,
    weights: Floats,
    censoring: Ints | None,
    unit_weight: float = 1.0,
    normal: NormalComponent | None = None,
) -> Distribution:
    """Return the distribution of the errors, given the weighted residuals `values`.

    An error is at most its value where `censoring` is -1, and at least its value where it is 1.
    `unit_weight` is passed to `Distribution`. Part of each censored row is imputed from `normal`.
    """
    if censoring is None or not weights.dot(censoring == 0) or not weights.dot(censoring != 0):
        return Distribution.from_unsorted(values, weights, unit_weight)
    if normal is not None:
        values, weights, censoring = _impute_from_normal(values, weights, censoring, normal)
    values, weights, censoring = _merge_ties(values, weights, censoring)
    left, exact, right = (weights * (censoring == indicator) for indicator in (-1, 0, 1))
    weight_sum = float(weights.sum())
    masses: Floats = weights / weight_sum
    for _ in range(CENSORING_ITERATIONS if left.any() and right.any() else 1):
        if left.any():
            completed = exact + _redistribute_to_right(right, masses)
            masses = _compute_product_limit(completed, left)
        if right.any():  # the same step, on the reflected sample
            completed = exact[::-1] + _redistribute_to_right(left[::-1], masses[::-1])
            masses = _compute_product_limit(completed, right[::-1])[::-1]
    for censored in (left, right):  # two reflections restore the original order
        if censored.any():
            values, masses, weights = _replace_lower_tail(values, masses, weights, weight_sum)
        values, masses, weights = -values[::-1], masses[::-1], weights[::-1]
    return Distribution(values[masses > 0], weight_sum * masses[masses > 0], unit_weight)


def _impute_from_normal(
    values: Floats, weights: Floats, censoring: Ints, normal: NormalComponent
) -> tuple[Floats, Floats, Ints]:
    """Move a fraction of each censored weight to the quantiles of `normal` beyond its value."""
    nodes = normal.centre + normal.scale * NORMAL_QUANTILES
    node_weights, masses = np.zeros(len(nodes)), np.ones(len(nodes))
    for side in -1, 1:
        rows = censoring == side
        first_nodes = (side * nodes[::side]).searchsorted(side * values[rows])
        totals = np.bincount(np.minimum(first_nodes, len(nodes) - 1), weights[rows], len(nodes))
        node_weights += _redistribute_to_right(totals, masses)[::side]
    return (
        np.append(values, nodes),
        np.append(
            weights * (1 - normal.fraction * (censoring != 0)), normal.fraction * node_weights
        ),
        np.append(censoring, np.zeros(len(nodes), int)),
    )


def _merge_ties(values: Floats, weights: Floats, censoring: Ints) -> tuple[Floats, Floats, Ints]:
    """Sort the rows of positive weight, and merge those with equal `values` and `censoring`."""
    order = np.lexsort((censoring, values))
    order = order[weights[order] > 0]
    is_new = np.diff(values[order]) + np.abs(np.diff(censoring[order])) > 0
    starts = np.append(True, is_new).nonzero()[0]
    return values[order[starts]], np.add.reduceat(weights[order], starts), censoring[order[starts]]


def _compute_product_limit(exact: Floats, left_censored: Floats) -> Floats:
    """Return the Kaplan-Meier probability of each sorted value under left censoring.

    The arguments are the weights of the two kinds of row at each value. Any probability below the
    smallest value is assigned to that value.
    """
    factors = 1 - exact / (exact + left_censored).cumsum().clip(1e-300)
    factors[0] = 0
    probability_below = factors[::-1].cumprod()[::-1]
    return np.diff(probability_below, append=1.0)  # type: ignore[no-any-return]


def _redistribute_to_right(right_censored: Floats, masses: Floats) -> Floats:
    """Divide each `right_censored` weight among its own and all larger values, by `masses`."""
    masses = masses + 1e-12
    return masses * (right_censored / masses[::-1].cumsum()[::-1]).cumsum()


def _replace_lower_tail(
    values: Floats, masses: Floats, weights: Floats, weight_sum: float
) -> tuple[Floats, Floats, Floats]:
    """Return `values`, `masses` and `weights` with a logistic lower tail, if one is needed.

    The tail ends at the first value up to which the mean probability of a row is within the limit
    that `MAX_ROW_MASS_FACTOR` sets.
    """
    cdf = masses.cumsum()
    max_row_mass = max(MAX_ROW_MASS_FACTOR / weight_sum**0.5, 2 / weight_sum)
    cutoff = int((cdf <= max_row_mass * weights.cumsum()).argmax())
    tail_mass = cdf[cutoff]
    if not max_row_mass < tail_mass < 1 - 1e-9:
        return values, masses, weights
    levels = tail_mass + (1 - tail_mass) * TAIL_MATCHING_LEVELS
    scale = np.ptp(np.interp(levels, cdf, values)) / np.ptp(logit(levels))
    tail = values[cutoff] + scale * (logit(tail_mass * LOGISTIC_TAIL_LEVELS) - logit(tail_mass))
    tail_masses = np.full(len(tail), tail_mass / len(tail))
    retained = slice(cutoff + 1, None)
    return (
        np.append(tail, values[retained]),
        np.append(tail_masses, masses[retained]),
        np.append(tail_masses * weight_sum, weights[retained]),
    )
