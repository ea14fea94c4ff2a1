"""The test for autocorrelation in the order of the rows, which the fit does not model."""

import math
from dataclasses import replace

import numpy as np

from rankgam.arrays import Floats
from rankgam.design.rows.chunk import Chunk
from rankgam.design.rows.sums import Rows
from rankgam.engine.solvers.fit import Fit

ROW_ORDER_TEST_ROWS = 20_000  # this many leading rows suffice to test the row order
ROW_ORDER_Z_SCORE = 3.09  # a one-sided level of 0.001
# The response counts as sorted if at most this fraction of its nonzero differences have one sign.
MAX_SORTED_REVERSAL_FRACTION = 0.1


def estimate_row_order_correlation(rows: Rows, fit: Fit) -> float | None:
    """Return the lag-one autocorrelation of the scores in row order.

    Return None unless it is significantly positive and the rows are not sorted by the response.
    """
    predictor, ranking = fit.predictor, fit.ranking

    def compute_sums(chunk: Chunk) -> Floats:
        if not len(chunk) or chunk.row_indices[0] >= ROW_ORDER_TEST_ROWS:
            return np.zeros(5)
        chunk = replace(chunk, raw_columns={})
        if chunk.row_indices[-1] >= ROW_ORDER_TEST_ROWS:
            row_count = np.searchsorted(chunk.row_indices, ROW_ORDER_TEST_ROWS)
            chunk = chunk.take_rows(np.arange(row_count))
        scores = predictor.compute_scores(chunk, ranking.scores)
        scores /= ranking.tau * ranking.slope
        products = scores[1:] * scores[:-1]
        differences = np.diff(chunk.response)
        sign_counts = np.count_nonzero(differences > 0), np.count_nonzero(differences < 0)
        return np.array([products.sum(), products.dot(products), scores.dot(scores), *sign_counts])

    product_sum, variance, square_sum, *sign_counts = rows.sum_chunks(compute_sums).tolist()
    is_significant = product_sum > ROW_ORDER_Z_SCORE * math.sqrt(variance)
    is_sorted = min(sign_counts) <= MAX_SORTED_REVERSAL_FRACTION * sum(sign_counts)
    return product_sum / square_sum if is_significant and not is_sorted else None
