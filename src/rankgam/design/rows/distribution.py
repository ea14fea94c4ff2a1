"""The weighted empirical distribution of residuals, either exact or from a histogram."""

import math

import numpy as np

from rankgam.arrays import Floats
from rankgam.compiled import kernel

NORMAL_IQR = 1.349  # the interquartile range of a standard normal
QUARTILE_LEVELS = np.array([0.25, 0.5, 0.75])


@kernel
def fill_ranks(weights: Floats, ranks: Floats) -> float:
    """Set `ranks[i]` to the fraction of the weight in `weights[:i]`, and return the total weight.

    `ranks` is one longer than `weights`, so its last entry is 1.
    """
    total = ranks[0] = 0.0
    for i in range(len(weights)):
        total = ranks[i + 1] = total + weights[i]
    for i in range(len(ranks)):
        ranks[i] /= total
    return total


@kernel
def fill_quantiles(
    values: Floats, ranks: Floats, ramp_width: float, levels: Floats, out: Floats
) -> None:
    """Set `out` to the quantiles of the sorted `values` at the ascending `levels`.

    The quantile function is constant across each value's weight, except for a linear ramp of at
    most `ramp_width` between neighbours. So a weight of 2 is equivalent to a repeated row, and a
    quantile within a large point mass is exactly that value.
    """
    i = 0
    for k in range(len(levels)):
        while i + 1 < len(values):
            ramp_end = ranks[i + 1] + min(ranks[i + 2] - ranks[i + 1], ramp_width) / 2
            if levels[k] < ramp_end:
                break
            i += 1
        out[k] = values[i]
        ramp_start = ranks[i + 1] - min(ranks[i + 1] - ranks[i], ramp_width) / 2
        if i + 1 < len(values) and levels[k] > ramp_start + 1e-13:
            out[k] += (
                (values[i + 1] - values[i]) * (levels[k] - ramp_start) / (ramp_end - ramp_start)
            )


class Distribution:
    """A discrete distribution with sorted `values` and their `weights`.

    `unit_weight` is the weight of one row, or of a typical histogram bin; quantiles interpolate
    over that much weight. `ranks` is the distribution function below each value, followed by 1.
    `scale` is the interquartile range divided by that of a standard normal.
    """

    def __init__(self, values: Floats, weights: Floats, unit_weight: float = 1.0) -> None:
        self.values = values
        self.weights = weights
        self._unit_weight = unit_weight
        self.ranks = np.empty(len(weights) + 1)
        self.weight_sum = fill_ranks(weights, self.ranks)
        low, self.median, high = self.compute_quantiles(QUARTILE_LEVELS).tolist()
        self.scale: float = (high - low) / NORMAL_IQR

    @staticmethod
    def from_unsorted(values: Floats, weights: Floats, unit_weight: float = 1.0) -> Distribution:
        """Return the distribution of those `values` whose `weights` are positive."""
        if len(weights) and 0 < weights[0] == weights.min() == weights.max():
            return Distribution(np.sort(values), weights, unit_weight)  # needs no permutation
        if not weights.all():
            values, weights = values[weights > 0], weights[weights > 0]
        order = values.argsort()
        return Distribution(values.take(order), weights.take(order), unit_weight)

    def compute_quantiles(self, levels: Floats | list[float]) -> Floats:
        """Return the quantiles at `levels`, which must be in ascending order."""
        quantiles = np.empty(len(levels))
        ramp_width = self._unit_weight / self.weight_sum
        fill_quantiles(self.values, self.ranks, ramp_width, np.asarray(levels), quantiles)
        return quantiles

    def compute_quantile_tau(self, level: float = 0.5) -> float:
        """Return `sqrt(n)` times the standard error of the quantile at `level`.

        It is `sqrt(level (1 - level)) / f`. The reciprocal of the density f is estimated by a
        difference quotient of the quantile function, with a bandwidth of order `n^(-1/3)`.
        """
        half_width = min(self.weight_sum ** (-1 / 3), 0.25) * 4 * level * (1 - level)
        low, high = self.compute_quantiles([level - half_width, level + half_width])
        return max(float(high - low) / (2 * half_width) * math.sqrt(level * (1 - level)), 1e-100)

    def compute_mean(self, values: Floats) -> float:
        """Return the weighted mean of `values`, which has an entry for each of `self.values`."""
        return float(self.weights.dot(values)) / self.weight_sum

    def with_values(self, values: Floats) -> Distribution:
        """Return the distribution with the same weights on new, nearly sorted `values`."""
        order = values.argsort(kind="stable")
        return Distribution(values.take(order), self.weights.take(order), self._unit_weight)

    def with_shift(self, shift: float) -> Distribution:
        return Distribution(self.values + shift, self.weights, self._unit_weight)
