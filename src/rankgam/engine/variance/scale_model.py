"""The errors' scale as a function of the covariates."""

import math
from dataclasses import dataclass, replace

import numpy as np

from rankgam.arrays import Floats
from rankgam.design.rows.chunk import Chunk
from rankgam.design.rows.linear_predictor import LinearPredictor


@dataclass(frozen=True, eq=False)
class ScaleModel:
    """The errors' scale: the exponential of `linear_predictor`, which is clipped to `bounds`.

    A row whose scale exceeds `downweight_threshold` is weighted by its inverse scale. All other
    rows are weighted equally, as they are in the mean absolute error of predictions.
    """

    linear_predictor: LinearPredictor
    bounds: tuple[float, float]
    downweight_threshold: float = math.inf

    def predict_scales(self, chunk: Chunk) -> Floats:
        """Return each row's scale.

        A high-leverage row beyond the range of a term gets the largest scale, times one plus its
        distance from that range.
        """
        bases = self.linear_predictor.design.bases
        scales: Floats = np.exp(np.clip(self.linear_predictor.compute_values(chunk), *self.bounds))
        for term_id in chunk.high_leverage_rows.keys() & bases.keys():
            rows, middle = chunk.high_leverage_rows[term_id], bases[term_id].interval_count / 2
            distances = np.abs(chunk.positions[term_id, rows] - middle) - (middle - 1)
            is_beyond = distances > 0
            scales[rows[is_beyond]] = math.exp(self.bounds[1]) * (1 + distances[is_beyond])
        return scales

    def set_row_scales(self, chunk: Chunk) -> Chunk:
        """Return `chunk` with `row_scales` from this model and any precision weights."""
        row_scales = compute_row_scales(chunk, self).astype(chunk.positions.dtype)
        return replace(chunk, row_scales=row_scales)

    def downweight_rows(self, chunk: Chunk) -> Chunk:
        """Return `chunk` with less weight on the rows whose scale exceeds the threshold."""
        multipliers = np.minimum(self.downweight_threshold / self.predict_scales(chunk), 1)
        return chunk.with_weight_multipliers(multipliers)


def compute_row_scales(chunk: Chunk, scale_model: ScaleModel | None) -> Floats:
    """Return each row's relative scale: its known scale times the prediction of `scale_model`."""
    scales = scale_model.predict_scales(chunk) if scale_model else np.ones(len(chunk))
    return scales if chunk.known_scales is None else scales * chunk.known_scales
