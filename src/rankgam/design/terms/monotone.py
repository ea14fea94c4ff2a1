"""Linear constraints on the coefficients under which an effect is monotone in a covariate.

A polynomial is non-negative on an interval if its Bernstein coefficients are. The condition is
slightly stronger than necessary, but unlike constraints on a grid it holds at every point.
"""

import numpy as np

from rankgam.arrays import Floats
from rankgam.design.terms.basis import CUBIC_ORDER, Basis, SplineBasis, concatenate_bases
from rankgam.design.terms.clipped import TAIL_SLOPE_INDICES
from rankgam.design.terms.interaction import InteractionBasis

# These map the power coefficients of a cubic on [0, 1] to its Bernstein coefficients, and to those
# of its derivative on the two halves of the interval.
BERNSTEIN_VALUES = np.array([[1, 0, 0, 0], [1, 1 / 3, 0, 0], [1, 2 / 3, 1 / 3, 0], [1, 1, 1, 1]])
BERNSTEIN_SLOPES = np.array(
    [[0, 1, 0, 0], [0, 1, 0.5, 0], [0, 1, 1, 0.75], [0, 1, 1.5, 1.5], [0, 1, 2, 3]]
)


def build_slope_constraints(basis: SplineBasis) -> Floats:
    """Return A such that `A b >= 0` makes the spline with coefficients b non-decreasing."""
    slopes = np.vstack(
        [_to_bernstein_form(basis, BERNSTEIN_SLOPES), basis.pieces[TAIL_SLOPE_INDICES]]
    )
    return slopes if basis.size > 1 else slopes[:1]  # a linear term has one slope


def build_interaction_slope_constraints(
    main_basis: SplineBasis, basis: InteractionBasis, margin_index: int
) -> Floats:
    """Return the constraints on the slope of a main effect plus an interaction along its column.

    The columns are the functions of `main_basis`, and then those of `basis`, whose margin
    `margin_index` has the same covariate. There is a row for each pair of a slope constraint and a
    Bernstein coefficient or level of the other margin.
    """
    margin, other = basis.margins[margin_index], basis.margins[1 - margin_index]
    assert isinstance(margin, SplineBasis)
    slopes = _to_bernstein_form(concatenate_bases([main_basis, margin]), BERNSTEIN_SLOPES)
    is_spline = other.order == CUBIC_ORDER
    values = _to_bernstein_form(other, BERNSTEIN_VALUES) if is_spline else other.pieces
    products = (
        slopes[:, None, main_basis.size + basis.directions[margin_index]]
        * values[None, :, basis.directions[1 - margin_index]]
    )
    main_slopes = slopes[:, : main_basis.size].repeat(len(values), axis=0)
    return np.hstack([main_slopes, products.reshape(-1, basis.size)])


def _to_bernstein_form(basis: Basis, transform: Floats) -> Floats:
    """Apply `transform` to the cubics of `basis` in each interval except the tails, and stack."""
    cubics = basis.pieces.reshape(basis.interval_count, CUBIC_ORDER, -1)[1:-1]
    return (transform @ cubics).reshape(-1, basis.size)
