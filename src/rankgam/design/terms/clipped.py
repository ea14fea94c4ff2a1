"""A spline basis that is constant beyond a boundary knot, for a covariate with extreme values."""

from dataclasses import dataclass

import numpy as np

from rankgam.arrays import Floats
from rankgam.design.terms.basis import CUBIC_ORDER, SplineBasis

TAIL_SLOPE_INDICES = [1, 1 - CUBIC_ORDER]  # the rows of `pieces` with the left and right slopes


@dataclass(frozen=True, eq=False)
class ClippedBasis(SplineBasis):
    """A basis that encodes a value in a constant tail as the boundary knot, so not as outlying."""

    @staticmethod
    def from_basis(basis: SplineBasis, is_clipped: tuple[bool, bool]) -> ClippedBasis:
        """Return `basis` with a constant left tail if `is_clipped[0]`, and a right one if `[1]`."""
        pieces, constant_pieces = basis.pieces.copy(), basis.with_constant_tails().pieces
        for tail, is_constant in zip(
            (slice(CUBIC_ORDER), slice(-CUBIC_ORDER, None)), is_clipped, strict=True
        ):
            if is_constant:
                pieces[tail] = constant_pieces[tail]
        return ClippedBasis(basis.edges, pieces)

    def wrap_values(self, values: Floats) -> Floats:
        has_slope = self.pieces[TAIL_SLOPE_INDICES].any(axis=1)
        clipped = np.clip(values, *np.where(has_slope, [-np.inf, np.inf], self.edges[[0, -1]]))
        # Numba would compile the kernels again for an array with a different flag.
        clipped.flags.writeable = values.flags.writeable
        return clipped

    def to_prediction_basis(self) -> ClippedBasis:
        if self.size > 1:
            return self
        line = SplineBasis.from_function(
            self.edges[[0, -1]], lambda values: self.evaluate(self.to_positions(values)), degree=1
        )
        return ClippedBasis(line.edges, line.pieces)
