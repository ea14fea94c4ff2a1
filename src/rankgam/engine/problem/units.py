"""Standardisation of the response and the weights, and the smoothing width that ties require."""

from dataclasses import dataclass

import numpy as np

from rankgam.arrays import Floats
from rankgam.data.blocks import RESPONSE_INDEX
from rankgam.data.links import Link
from rankgam.design.rows.chunk import Chunk
from rankgam.design.rows.distribution import Distribution
from rankgam.design.rows.table import MIN_USABLE_ROWS, Table
from rankgam.engine.problem.censoring_limits import build_link
from rankgam.errors import InputError
from rankgam.limits import MAX_MAGNITUDE


@dataclass(frozen=True, eq=False)
class ResponseUnits:
    """The units of a fit, in which the response is `(link(y) - centre) / scale`.

    `distinct_values` are the sorted values of y, and `tie_width` is the minimum smoothing width
    that their ties require. Weights are multiplied by `weight_multiplier`, which makes sampling
    weights sum to Kish's effective sample size. `row_count` is their sum after that.
    """

    link: Link
    centre: float
    scale: float
    distinct_values: Floats
    tie_width: float
    weight_multiplier: float
    row_count: float

    @staticmethod
    def from_table(
        table: Table, link_name: str = "identity", detect_censoring: bool = False
    ) -> ResponseUnits:
        """Return the units of `table` under the link `link_name`.

        With `detect_censoring`, a point mass at an end of the response is treated as censored.
        """
        statistics = table.statistics
        is_frequency = table.schema.weight_type == "frequency"
        multiplier = 1.0 if is_frequency else statistics.weight_sum / statistics.squared_weight_sum
        row_count = statistics.weight_sum * multiplier
        if not row_count >= MIN_USABLE_ROWS - 1e-9:
            remedy = "use weight_type='sampling'" if is_frequency else "cap the largest ones"
            raise InputError(
                f"The weights amount to {row_count:.3g} rows, and a fit needs {MIN_USABLE_ROWS}. "
                f"Check them, or {remedy}."
            )
        values, weights = table.compute_distinct_values(RESPONSE_INDEX)
        weights = weights * multiplier
        link = build_link(link_name, table.schema.response.name, values, weights, detect_censoring)
        transformed = link.transform(values)
        centre, scale = _estimate_centre_and_scale(transformed, weights)
        tie_width = compute_tie_width(transformed, weights) / scale
        if any(link.censored_fractions):  # censored rows do not count as ties
            uncensored = slice(1 if link.below else 0, -1 if link.above else None)
            uncensored_width = compute_tie_width(transformed[uncensored], weights[uncensored])
            tie_width = min(tie_width, uncensored_width / scale)
        return ResponseUnits(link, centre, scale, values, tie_width, multiplier, row_count)

    def to_link_scale(self, standardised: Floats) -> Floats:
        """Convert `standardised` values from the units of the fit to those of `link(y)`."""
        return self.centre + self.scale * standardised

    def recover_response(self, chunk: Chunk) -> Floats:
        """Return the response of `chunk` in its original units."""
        # The indicator moves a censored row past its limit, which maps to the recorded value.
        censoring = 0 if chunk.censoring is None else chunk.censoring
        standardised = chunk.response + chunk.get_offsets() + censoring
        return self.link.inverse_transform(self.to_link_scale(standardised))

    def get_censoring_limits(self) -> Floats:
        """Return the link's lower and upper censoring limits in the units of the fit."""
        return (np.array(self.link.censoring_limits) - self.centre) / self.scale  # type: ignore[no-any-return]


def _estimate_centre_and_scale(values: Floats, weights: Floats) -> tuple[float, float]:
    """Return the median of the sorted `values`, and their median nonzero absolute deviation."""
    centre = Distribution(values, weights).median
    deviations = np.abs(values - centre)
    off_centre_weights = weights * (deviations > 1 / MAX_MAGNITUDE)
    if not off_centre_weights.any():
        return centre, 1.0
    return centre, Distribution.from_unsorted(deviations, off_centre_weights).median


def compute_tie_width(values: Floats, weights: Floats) -> float:
    """Return the smoothing width that keeps the fit from converging onto tied response values.

    `values` are sorted and distinct, and `weights` are their total row weights. Each tied value has
    a distance within which a comparable weight of other values lies: one step for a rounded
    response, and the typical other value for a large point mass. The width is the median of those
    distances, so that one far value does not count, times the fraction of rows that are tied.
    """
    total, cumulative = weights.sum(), weights.cumsum()
    if len(weights) > 0.5 * total:  # a single row, or one sampled twice by chance, is not a tie
        middle = len(weights) // 2
        is_tied = weights > 1.5 * np.partition(weights, middle)[middle]
    else:
        is_tied = np.ones(len(weights), bool)
    if len(values) < 2 or not is_tied.any():
        return 0.0
    tied_values, tied_weights = values[is_tied], weights[is_tied]
    weight_through = cumulative[is_tied]
    weight_below = weight_through - tied_weights
    target_weight = np.minimum(tied_weights, (total - tied_weights) / 2) / 2
    upper_indices = cumulative.searchsorted(weight_through + target_weight)
    lower_indices = cumulative.searchsorted(weight_below - target_weight)
    upper_values = values[np.minimum(upper_indices, len(values) - 1)]
    upward = np.where(upper_indices < len(values), upper_values - tied_values, np.inf)
    downward = np.where(weight_below > target_weight, tied_values - values[lower_indices], np.inf)
    median_distance = Distribution.from_unsorted(np.minimum(upward, downward), tied_weights).median
    return float(median_distance * tied_weights.sum() / total)
