"""The observed values of a covariate, and the range in which its effect was estimated."""

import numpy as np

from rankgam.arrays import Floats
from rankgam.design.rows.chunk import Chunk
from rankgam.design.terms.basis import SplineBasis

TAIL_POSITION_TOLERANCE = 1e-6  # the relative rounding error of a position beyond the knots
MAX_STORED_VALUES = 100  # for each covariate, which bounds the size of a model


def restrict_to_included_rows(
    extent: tuple[float, float], sample: Chunk, term_id: int, basis: SplineBasis
) -> tuple[float, float]:
    """Return a covariate's `extent` without the excluded high-leverage rows beyond its knots.

    `basis` decodes the positions of `sample` in the term `term_id`.
    """
    limits = list(extent)
    high_leverage = sample.high_leverage_rows.get(term_id, np.arange(0))
    values = basis.to_values(sample.positions[term_id, high_leverage])
    is_included = sample.weights[high_leverage] > 0
    for end, sign in enumerate((-1, 1)):  # the sign mirrors the lower end onto the upper
        signed_values, boundary_knot = sign * values, sign * basis.edges[-end]
        last_included = np.max(signed_values[is_included], initial=boundary_knot)
        if (signed_values > last_included).any():
            tolerance = TAIL_POSITION_TOLERANCE * (last_included - boundary_knot)
            limits[end] = float(sign * (last_included + tolerance))
    return limits[0], limits[1]


def thin_values(values: Floats, counts: Floats) -> tuple[Floats, Floats]:
    """Reduce sorted `values` with row `counts` to at most `MAX_STORED_VALUES` quantiles.

    The quantile levels are evenly spaced, and the total count is preserved.
    """
    if len(values) <= MAX_STORED_VALUES:
        return values, counts
    cumulative = counts.cumsum()
    ranks = cumulative[-1] * (np.arange(MAX_STORED_VALUES) + 0.5) / MAX_STORED_VALUES
    indices, repeats = np.unique(cumulative.searchsorted(ranks), return_counts=True)
    return values[indices], repeats * cumulative[-1] / MAX_STORED_VALUES
