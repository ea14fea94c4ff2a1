"""The Gram matrix Z'WZ of the sample, cached from one iteration to the next."""

import numpy as np

from rankgam.arrays import Bools, Floats, Ints
from rankgam.design.rows.chunk import Chunk
from rankgam.design.rows.design import Design, GramBlock
from rankgam.matrices import get_submatrix

# Updating the matrix is faster than recomputing it only if the sample has more than this number of
# rows, and at most this fraction of them has changed.
MIN_GRAM_UPDATE_ROWS = 1000
MAX_GRAM_UPDATE_FRACTION = 0.03


class GramCache:
    """The last Gram matrix, which is extended for a new design or updated for new weights."""

    def __init__(self) -> None:
        self._last: tuple[Design, Chunk, Floats] | None = None

    def compute_gram(self, design: Design, sample: Chunk) -> Floats:
        """Return Z'WZ for `design`, where W holds the Hessian weights of `sample`."""
        known = None
        if self._last is not None:
            old_design, old_sample, old_gram = self._last
            # Bases compare by identity.
            if old_sample is sample and old_design.bases == design.bases:
                return old_gram
            if old_sample.positions is sample.positions:
                columns, old_columns = _match_columns(design, old_design)
                known = columns, get_submatrix(old_gram, old_columns)
                if old_sample is not sample:
                    known = _update_block(design, known, old_sample, sample)
        gram = design.compute_gram(sample, sample.compute_hessian_weights(), known)
        self._last = design, sample, gram
        return gram


def _match_columns(design: Design, old: Design) -> tuple[Ints, Ints]:
    """Return the ascending indices of the columns of `design` that `old` has, and those in `old`.

    They include the products that an interaction has kept in a new basis.
    """
    old_columns = np.full(design.size, -1)
    columns, old_common = design.find_common_columns(old)
    old_columns[columns] = old_common
    for term_id in design.interactions.keys() & old.interactions.keys():
        basis, old_basis = design.interactions[term_id], old.interactions[term_id]
        if basis is not old_basis and basis.has_same_margins(old_basis):
            old_span, products = (
                old.spans[term_id],
                np.hstack([basis.directions, old_basis.directions]),
            )
            grid = np.full(products.max(axis=1) + 1, -1)
            grid[*old_basis.directions] = np.arange(old_span.start, old_span.stop)
            old_columns[design.spans[term_id]] = grid[*basis.directions]
    columns = (old_columns >= 0).nonzero()[0]
    return columns, old_columns[columns]


def flag_reclipped_rows(old: Chunk, new: Chunk) -> Bools:
    """Return a mask of the rows whose positions are clipped differently in `old` and in `new`."""
    is_reclipped = np.zeros(len(new), bool)
    for term_id, rows in new.high_leverage_rows.items():
        is_reclipped[rows] |= old.max_extrapolation[term_id] != new.max_extrapolation[term_id]
    return is_reclipped


def _update_block(design: Design, known: GramBlock, old: Chunk, new: Chunk) -> GramBlock | None:
    """Return a Gram block for `new`, by a low-rank update of the one that is `known` for `old`.

    All but a few rows must have kept their clipped positions and, up to a common factor, their
    weights. Otherwise the result is None.
    """
    columns, block = known
    old_weights, new_weights = old.compute_hessian_weights(), new.compute_hessian_weights()
    factor = float(new_weights.max() / old_weights.max())
    is_changed = np.abs(new_weights - factor * old_weights) > 1e-12 * new_weights
    changed_rows = (is_changed | flag_reclipped_rows(old, new)).nonzero()[0]
    if not len(changed_rows):
        return columns, factor * block
    if len(new) <= MIN_GRAM_UPDATE_ROWS or len(changed_rows) > MAX_GRAM_UPDATE_FRACTION * len(new):
        return None

    def compute_contribution(chunk: Chunk, weights: Floats) -> Floats:
        rows = changed_rows[weights[changed_rows] > 0]
        matrix = design.to_dense(chunk.take_rows(rows)).take(columns, axis=1)
        return (matrix.T * weights[rows]).dot(matrix)  # type: ignore[no-any-return]

    unchanged = block - compute_contribution(old, old_weights)
    return columns, factor * unchanged + compute_contribution(new, new_weights)
