"""The leverages and the meat of a large model's sandwich, kept from one fit to the next.

Each costs the rows times the square of the coefficients. Selection and the final covariance both
need them, at fits so alike that only a few rows differ by more than a fraction of their noise.
"""

from typing import NamedTuple

import numpy as np

from rankgam.arrays import Bools, Floats
from rankgam.design.rows.chunk import Chunk
from rankgam.design.rows.design import Design
from rankgam.design.rows.gram import flag_reclipped_rows
from rankgam.matrices import get_submatrix

# A row is recomputed if its weight has changed by this fraction of itself, plus half that fraction
# of the mean weight. A squared score has a coefficient of variation of about 1.
ROW_WEIGHT_TOLERANCE = 0.1
# Leverages are proportional to the degrees of freedom if those change by less than this fraction,
# except for the rows whose leverage exceeds the second value.
EDF_TOLERANCE, MAX_RESCALED_LEVERAGE = 0.15, 0.2
MAX_STALE_ROW_FRACTION = 0.4  # beyond which an update saves no time


class _Entry(NamedTuple):
    """The `result` for a `design`, and for a `sample` whose rows had these `weights`."""

    design: Design
    sample: Chunk
    weights: Floats
    result: Floats

    def find_stale_rows(self, design: Design, sample: Chunk, weights: Floats) -> Bools:
        """Return a mask of the rows that have changed: all, if `result` does not cover `design`."""
        if sample.positions is not self.sample.positions or not self.design.contains_design(design):
            return np.ones(len(sample), bool)
        tolerances = ROW_WEIGHT_TOLERANCE * (weights + weights.mean() / 2)
        is_stale: Bools = np.abs(weights - self.weights) > tolerances
        return is_stale | flag_reclipped_rows(self.sample, sample)


class SandwichCache:
    """The last leverages and the last meat that were computed for all the rows."""

    def __init__(self) -> None:
        self._leverages: _Entry | None = None
        self._edf = 0.0
        self._meat: _Entry | None = None

    def compute_leverages(
        self, design: Design, sample: Chunk, inverse_hessian: Floats, edf: float
    ) -> Floats:
        """Return each row's leverage per unit of weight, in a fit of `edf` degrees of freedom."""
        weights, old = sample.compute_hessian_weights(), self._leverages
        if old is not None and abs(edf - self._edf) < EDF_TOLERANCE * edf:
            is_stale = old.find_stale_rows(design, sample, weights)
            is_stale |= old.result * weights > MAX_RESCALED_LEVERAGE
            if is_stale.mean() < MAX_STALE_ROW_FRACTION:
                leverages, rows = old.result * (edf / self._edf), is_stale.nonzero()[0]
                if len(rows):
                    stale = sample.take_rows(rows)
                    leverages[rows] = design.compute_row_variances(stale, inverse_hessian)
                return leverages
        leverages = design.compute_row_variances(sample, inverse_hessian)
        self._leverages, self._edf = _Entry(design, sample, weights, leverages), edf
        return leverages

    def compute_meat(self, design: Design, sample: Chunk, weights: Floats) -> Floats:
        """Return `Z' diag(weights) Z`, with each row's weight within `ROW_WEIGHT_TOLERANCE`."""
        if (old := self._meat) is not None:
            is_stale = old.find_stale_rows(design, sample, weights)
            if is_stale.mean() < MAX_STALE_ROW_FRACTION:
                factor = weights[~is_stale].sum() / old.weights[~is_stale].sum()
                meat = factor * get_submatrix(old.result, old.design.find_column_indices(design))
                if len(rows := is_stale.nonzero()[0]):
                    meat += design.compute_gram(sample.take_rows(rows), weights[rows])
                    meat -= design.compute_gram(
                        old.sample.take_rows(rows), factor * old.weights[rows]
                    )
                return meat
        self._meat = _Entry(design, sample, weights, design.compute_gram(sample, weights))
        return self._meat.result
