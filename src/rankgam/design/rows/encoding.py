"""The conversion of a `Block` of values to a `Chunk` of positions."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from rankgam.arrays import Floats, Ints
from rankgam.data.blocks import Block
from rankgam.data.links import Link
from rankgam.design.rows import kernels
from rankgam.design.rows.chunk import Chunk
from rankgam.design.terms.basis import MAX_TAIL_OFFSET, Basis, SplineBasis
from rankgam.limits import MAX_CLUSTERS

# The position of a missing value before imputation. It is in the left tail, which the tests of
# single knot intervals ignore.
UNIMPUTED_POSITION = 0.9999

# By term id, the old and the new basis.
BasisChanges = dict[int, tuple[SplineBasis, SplineBasis]]


@dataclass(frozen=True, eq=False)
class Encoder:
    """The encoding of a table, in which `bases[term_id]` encodes `column_indices[term_id]`.

    The response becomes `(link(y) - centre) / scale`, and weights are multiplied by
    `weight_factor`. A row has high leverage in a term if it lies more than
    `max_extrapolation[term_id]` beyond the boundary knots. `cluster_hashes` holds the sorted hashes
    of all clusters, or None if they are to be merged into `MAX_CLUSTERS` groups. If
    `keeps_raw_columns` is true, chunks also hold the block's columns.
    """

    column_indices: tuple[int, ...]
    bases: tuple[Basis, ...]
    link: Link
    centre: float
    scale: float
    weight_factor: float
    weight_type: str
    max_extrapolation: Floats
    cluster_hashes: Ints | None
    keeps_raw_columns: bool

    def encode_block(self, block: Block, dtype: type[np.floating[Any]] = np.float32) -> Chunk:
        """Return `block` as a chunk whose positions have the type `dtype`.

        Single precision halves the memory, and is accurate to 1e-5 of a knot interval.
        """
        positions = np.empty((len(self.column_indices), len(block)), dtype)
        high_leverage_rows, missing_rows = self._fill_positions(block, positions)
        sampling_weights = known_scales = None
        if block.weights is None:
            weights = _get_unit_weights(len(block))
        else:
            weights = block.weights * self.weight_factor
            if self.weight_type != "frequency":
                sampling_weights = weights
            if self.weight_type == "precision":
                known_scales = 1 / weights
        transformed = self.link.transform(block.response)
        return Chunk(
            positions=positions,
            max_extrapolation=self.max_extrapolation,
            response=(transformed - self.centre) / self.scale,
            weights=weights,
            row_indices=block.row_indices,
            high_leverage_rows=high_leverage_rows,
            sampling_weights=sampling_weights,
            cluster_indices=None
            if block.clusters is None
            else self._index_clusters(block.clusters),
            row_scales=known_scales,
            known_scales=known_scales,
            censoring=self.link.compute_censoring_indicators(transformed),
            missing_rows={term_id: rows for term_id, rows in missing_rows.items() if len(rows)},
            raw_columns=block.columns if self.keeps_raw_columns else {},
        )

    def _fill_positions(self, block: Block, out: Floats) -> tuple[dict[int, Ints], dict[int, Ints]]:
        """Set `out[term_id, row]`, and return the high-leverage and the missing rows by term id."""
        high_leverage_rows: dict[int, Ints] = {}
        missing_rows: dict[int, Ints] = {}
        for term_id, (index, basis) in enumerate(zip(self.column_indices, self.bases, strict=True)):
            positions, limit = out[term_id], self.max_extrapolation[term_id]
            if not isinstance(basis, SplineBasis):
                positions[:] = basis.to_positions(block.columns[index])
                continue
            values = block.get_values(index)
            if index in block.incomplete_columns:
                is_missing = np.isnan(values)
                missing_rows[term_id] = is_missing.nonzero()[0]
                values = np.where(is_missing, basis.edges[0], values)
                values.flags.writeable = False  # a writeable array would compile a second kernel
            extrapolation = kernels.fill_positions(
                basis.wrap_values(values), basis.edges, MAX_TAIL_OFFSET / 2, positions
            )
            positions[missing_rows.get(term_id, slice(0))] = UNIMPUTED_POSITION
            if extrapolation > limit:
                is_beyond = (positions < 1 - limit) | (positions > basis.interval_count - 1 + limit)
                is_beyond[missing_rows.get(term_id, slice(0))] = False
                high_leverage_rows[term_id] = is_beyond.nonzero()[0]
        return high_leverage_rows, missing_rows

    def _index_clusters(self, hashes: Ints) -> Ints:
        """Return the cluster index of each of `hashes`."""
        if self.cluster_hashes is None:
            return (hashes % MAX_CLUSTERS).astype(np.intp)
        return self.cluster_hashes.searchsorted(hashes)


@lru_cache(maxsize=1)
def _get_unit_weights(row_count: int) -> Floats:
    """Return an array of ones, which is cached so that chunks of equal length use the same one."""
    return np.ones(row_count)


def reencode_chunk(chunk: Chunk, changes: BasisChanges, overwrite: bool = True) -> Chunk:
    """Return `chunk` with the positions of the terms in `changes` converted to their new knots.

    The old and the new basis must cover the same range. A copy of the positions would double the
    memory of a fit, so with `overwrite` they are changed in place, which invalidates `chunk`.
    """
    positions = chunk.positions if overwrite else chunk.positions.copy()
    for term_id, (old, new) in changes.items():
        origin = old.edges[0]
        values = replace(old, edges=old.edges - origin).to_values(positions[term_id])
        values.flags.writeable = False  # a writeable array would compile a second kernel
        kernels.fill_positions(values, new.edges - origin, MAX_TAIL_OFFSET / 2, positions[term_id])
    return replace(chunk, positions=positions, residual_cache=[])
