"""Products with a design matrix Z that is never stored. Its first column is the intercept.

Every basis function is a polynomial in each knot interval, so `Z = P B`. P is the sparse *power
basis*, with a column for each interval and each power of the offset in it, and B is the block
diagonal matrix of the bases' `pieces`. The kernels compute with P. A factor has one interval for
each level, and only the power 0. The *moments* of a vector v are `P' v`.
"""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from rankgam.arrays import Floats, Ints
from rankgam.design.rows import kernels
from rankgam.design.rows.chunk import Chunk
from rankgam.design.terms.basis import CUBIC_ORDER, Basis
from rankgam.design.terms.bsplines import add_interval_moments
from rankgam.design.terms.interaction import InteractionBasis
from rankgam.matrices import (
    add_weighted_products,
    choose_float_dtype,
    compute_cholesky_root,
    compute_quadratic_forms,
    get_submatrix,
    mirror_triangle,
    whiten_rows,
)

# The number of rows of Z that are formed at a time. A power of two would be slow to transpose.
DENSE_BATCH_ROWS = 1000

# Ascending column indices, and the block of a Gram matrix in those rows and columns.
GramBlock = tuple[Ints, Floats]


class Design:
    """The design matrix of the terms in `bases`, which is keyed by ascending term id.

    A main effect's id is its row in `Chunk.positions`. Interactions have no positions of their own
    and come last. A term that is in `coordinates` has only the basis functions listed there. A term
    with missing values has a second set of intervals, for the rows where its covariate is missing.

    `size` is the number of columns, and `spans[term_id]` the slice of a term's columns.
    """

    def __init__(self, bases: Mapping[int, Basis], coordinates: Mapping[int, Ints] = {}) -> None:
        self.bases = dict(bases)
        self.spans: dict[int, slice] = {}
        self.interactions: dict[int, InteractionBasis] = {}
        self._full_bases = bases
        self._coordinates = coordinates
        # For each main effect: its block of B, its columns of Z, and its columns of P.
        self._blocks: list[tuple[Floats, slice, slice]] = []
        # For each main effect with missing values, by term id: its index in `_layout`.
        self._incomplete_terms: dict[int, int] = {}
        layout: list[tuple[int, int, int, int]] = []
        size = main_size = 1
        power_size = 0
        for term_id, full_basis in bases.items():
            basis = full_basis
            if term_id in coordinates:
                basis = self.bases[term_id] = full_basis.select_functions(coordinates[term_id])
            span = self.spans[term_id] = slice(size, size + basis.size)
            size = span.stop
            if isinstance(basis, InteractionBasis):
                self.interactions[term_id] = basis
                continue
            pieces = basis.pieces_with_missing
            if pieces is not basis.pieces:
                self._incomplete_terms[term_id] = len(layout)
            self._blocks.append((pieces, span, slice(power_size, power_size + len(pieces))))
            layout.append((term_id, full_basis.interval_count, full_basis.order, power_size))
            power_size += len(pieces)
            main_size = size
        self.size = size
        self._main_size = main_size  # the columns of the intercept and the main effects
        self._power_size = power_size  # the columns of P
        self._layout = np.array(layout, dtype=np.int64).reshape(-1, 4)  # see kernels.py

    @cached_property
    def main_effects(self) -> dict[int, Basis]:
        """The bases of the terms that are not interactions, by term id."""
        return {
            term_id: basis
            for term_id, basis in self.bases.items()
            if term_id not in self.interactions
        }

    @cached_property
    def _margins(self) -> Design:
        """The design of the interactions' parents, each with the largest of its marginal bases.

        The other marginal bases of that parent consist of its leading functions.
        """
        margins = [
            item
            for interaction in self.interactions.values()
            for item in zip(interaction.parents, interaction.margins, strict=True)
        ]
        return Design(dict(sorted(margins, key=lambda item: (item[0], item[1].size))))

    @cached_property
    def _parent_indices(self) -> list[list[int]]:
        """For each interaction, the indices of its two parents in the layout of `_margins`."""
        parent_ids = list(self._margins.bases)
        return [list(map(parent_ids.index, each.parents)) for each in self.interactions.values()]

    @cached_property
    def _factor_columns(self) -> Ints:
        """For each interaction column, the two columns of `_margins` whose product it is."""
        spans = self._margins.spans
        columns = [
            each.directions + [[spans[parent].start] for parent in each.parents]
            for each in self.interactions.values()
        ]
        return np.ascontiguousarray(np.hstack(columns), np.int64)

    @cached_property
    def _transposed_pieces(self) -> list[Floats]:
        return [np.ascontiguousarray(pieces.T) for pieces, _, _ in self._blocks]

    @cached_property
    def _column_ids(self) -> Ints:
        """An ascending identifier for each column, which is the same in every design."""
        ids = [-1]
        for term_id, basis in self.bases.items():
            selected = self._coordinates.get(term_id)
            coordinates = range(basis.size) if selected is None else selected.tolist()
            ids += [term_id << 16 | coordinate for coordinate in coordinates]
        return np.array(ids)

    def find_column_indices(self, inner: Design) -> Ints:
        """Return the index in this design of each column of its subdesign `inner`."""
        return self._column_ids.searchsorted(inner._column_ids)

    def contains_design(self, inner: Design) -> bool:
        """Return whether this design has all the columns of `inner`."""
        return inner is self or len(self.find_common_columns(inner)[0]) == inner.size

    def find_common_columns(self, other: Design) -> tuple[Ints, Ints]:
        """Return the indices of the common columns in this design, and in `other`.

        A column is common only if both designs took it from the same `Basis` object.
        """
        indices = self.find_column_indices(other)
        is_common = self._column_ids.take(indices, mode="clip") == other._column_ids
        for term_id, basis in other._full_bases.items():
            if self._full_bases.get(term_id) is not basis:
                is_common[other.spans[term_id]] = False
        return indices[is_common], is_common.nonzero()[0]

    def transfer_coefficients(self, source: Design, coefficients: Floats) -> Floats:
        """Return the `coefficients` of `source` for this design, with 0 for new columns."""
        indices = source.find_column_indices(self)
        is_common = source._column_ids.take(indices, mode="clip") == self._column_ids
        return coefficients.take(indices, mode="clip") * is_common  # type: ignore[no-any-return]

    def compute_polynomials(self, coefficients: Floats) -> list[Floats]:
        """Return `coefficients` in the power basis, without the intercept.

        The first array is `B b` for all main effects. It is followed by one matrix for each
        interaction, in the tensor product of the power bases of its margins.
        """
        main_polynomials = np.empty(self._power_size)
        for pieces, span, power_span in self._blocks:
            pieces.dot(coefficients[span], out=main_polynomials[power_span])
        polynomials: list[Floats] = [main_polynomials]
        for term_id, interaction in self.interactions.items():
            first, second = (margin.pieces_with_missing for margin in interaction.margins)
            matrix = interaction.to_coefficient_matrix(coefficients[self.spans[term_id]])
            polynomials.append(first.dot(matrix).dot(second.T))
        return polynomials

    def add_values(self, chunk: Chunk, polynomials: list[Floats], out: Floats) -> Floats:
        """Add `Z b` without the intercept to `out`, given the result of `compute_polynomials`."""
        main, buffers = polynomials[0], _allocate_tile_buffers()
        kernels.add_values(
            chunk.positions, chunk.max_extrapolation, self._layout, main, *buffers, out
        )
        for rows, arguments, observed_span, missing_span in self._iterate_missing_rows(chunk):
            correction = np.zeros(len(rows))
            difference = main[missing_span] - main[observed_span]
            kernels.add_values(*arguments, difference, *buffers, correction)
            out[rows] += correction
        if self.interactions:
            split = *self._margins._split_positions(chunk), self._margins._layout
            for (left, right), table in zip(self._parent_indices, polynomials[1:], strict=True):
                kernels.add_interaction_values(*split, left, right, table, out)
        return out

    def _iterate_missing_rows(
        self, chunk: Chunk
    ) -> Iterator[tuple[Ints, tuple[Floats, Floats, Ints], slice, slice]]:
        """Yield what is needed to correct a kernel's result, for each term with missing values.

        A kernel treats every row as observed. Each item has the rows with a missing value; the
        `positions`, `max_extrapolation` and `layout` with which a kernel processes only those rows
        and that term; and the term's columns of P for observed and for missing values.
        """
        for term_id, j in self._incomplete_terms.items():
            if (rows := chunk.missing_rows.get(term_id)) is not None:
                _, interval_count, order, start = self._layout[j].tolist()
                arguments = (
                    chunk.positions[term_id, rows][None],
                    chunk.max_extrapolation[[term_id]],
                    np.array([[0, interval_count, order, 0]]),
                )
                width = interval_count * order
                middle = start + width
                yield rows, arguments, slice(start, middle), slice(middle, middle + width)

    def compute_moments(self, chunk: Chunk, values: Floats) -> Floats:
        """Return the sums from which `convert_moments` computes `Z' v`, where v is `values`.

        They are `P' v`, then the interactions' entries of `Z' v`, and lastly the sum of v.
        """
        moment_count = self._power_size + self.size - self._main_size + 1
        lanes = np.zeros((kernels.ACCUMULATOR_LANES, moment_count))
        buffers = _allocate_tile_buffers()
        kernels.add_moments(
            chunk.positions, chunk.max_extrapolation, self._layout, values, *buffers, lanes.ravel()
        )
        for rows, arguments, observed_span, missing_span in self._iterate_missing_rows(chunk):
            width = observed_span.stop - observed_span.start
            missing_lanes = np.zeros((kernels.ACCUMULATOR_LANES, width + 1))
            kernels.add_moments(*arguments, values[rows], *buffers, missing_lanes.ravel())
            lanes[:, observed_span] -= missing_lanes[:, :-1]
            lanes[:, missing_span] = missing_lanes[:, :-1]
        if self.interactions:
            lanes[0, self._power_size : -1] = self._sum_interaction_products(chunk, values)
        return np.add.reduce(lanes)  # type: ignore[no-any-return]

    def _sum_interaction_products(self, chunk: Chunk, values: Floats) -> Floats:
        """Return the interactions' entries of `Z' values`."""
        split, sums = self._margins._split_positions(chunk), []
        for each, (left, right) in zip(
            self.interactions.values(), self._parent_indices, strict=True
        ):
            first, second = (margin.pieces_with_missing for margin in each.margins)
            products = np.zeros((len(first), len(second)))
            layout = self._margins._layout
            kernels.add_products(*split, layout, left, right, right + 1, values, products)
            sums.append(first.T.dot(products).dot(second)[*each.directions])
        return np.concatenate(sums)

    def extract_interval_sums(self, moments: Floats) -> Floats:
        """From the `moments` of v, return its total, then its sum in each interval of each term."""
        sums = [moments[-1:]]
        for basis, (_, _, power_span) in zip(self.main_effects.values(), self._blocks, strict=True):
            zeroth_moments = moments[power_span][:: basis.order]
            sums.append(zeroth_moments.reshape(-1, basis.interval_count).sum(axis=0))
        return np.concatenate(sums)

    def convert_moments(self, moments: Floats) -> Floats:
        """Return `Z' v`, given the result of `compute_moments` or a sum of such results."""
        result = np.empty(self.size)
        result[0] = moments[-1]
        result[self._main_size :] = moments[self._power_size : -1]
        for pieces, span, power_span in self._blocks:
            moments[power_span].dot(pieces, out=result[span])
        return result

    def compute_cross_product(self, chunk: Chunk, values: Floats) -> Floats:
        """Return `Z' v`, where v is `values`."""
        return self.convert_moments(self.compute_moments(chunk, values))

    def compute_gram(self, chunk: Chunk, weights: Floats, known: GramBlock | None = None) -> Floats:
        """Return `Z' diag(weights) Z`, reusing a `known` block of it. Weights may be negative."""
        known_columns, known_block = known or (np.arange(0), np.empty((0, 0)))
        new_main_count = self._main_size - int(known_columns.searchsorted(self._main_size))
        if new_main_count and self._is_power_basis_faster(len(chunk), new_main_count):
            known_columns = np.arange(self._main_size)
            known_block = self._compute_main_effects_gram(chunk, weights)
        if len(known_columns) == self.size:
            return known_block
        return self._extend_gram(chunk, weights, known_columns, known_block)

    def _is_power_basis_faster(self, row_count: int, column_count: int) -> bool:
        """Return whether the main effects' Gram matrix takes less time from P than `column_count`
        of its columns take from rows of Z. The costs are approximate nanoseconds."""
        dense_cost = row_count * self._main_size * (1.5 + column_count / 30)
        return dense_cost > 2 * row_count * len(self._blocks) ** 2 + 4 * self._power_size**2

    def _extend_gram(
        self, chunk: Chunk, weights: Floats, known_columns: Ints, known_block: Floats
    ) -> Floats:
        """Return the Gram matrix, with all but `known_block` computed from dense batches of Z."""
        known_count, new_columns = (
            len(known_columns),
            np.delete(np.arange(self.size), known_columns),
        )
        order = np.append(known_columns, new_columns)
        is_ordered = new_columns[0] == known_count
        dtype = (
            float if new_columns[0] < self._main_size else choose_float_dtype(len(chunk), self.size)
        )
        gram: Floats = np.zeros((self.size, self.size))
        for rows, batch in self.iterate_batches(chunk, dtype):
            add_weighted_products(
                batch if is_ordered else batch[order], weights[rows], known_count, gram
            )
        gram = mirror_triangle(gram)
        gram[:known_count, :known_count] = known_block
        return gram if is_ordered else get_submatrix(gram, order.argsort())

    def _compute_main_effects_gram(self, chunk: Chunk, weights: Floats) -> Floats:
        """Return the Gram matrix of the intercept and the main effects, as `B' (P' W P) B`."""
        starts, offsets = self._split_positions(chunk)
        size = self._main_size
        gram = np.empty((size, size))
        mixed = np.empty((size, self._power_size))  # the upper block triangle of B' P' W P
        for j, (pieces, span, power_span) in enumerate(self._blocks):
            products = np.zeros((len(pieces), self._power_size - power_span.start))
            kernels.add_products(
                starts, offsets, self._layout, j, j, len(starts), weights, products
            )
            mixed[span, power_span.start :] = self._transposed_pieces[j] @ products
            gram[1 : span.stop, span] = mixed[1 : span.stop, power_span] @ pieces
            gram[span, 1 : span.start] = gram[1 : span.start, span].T
        gram[0] = gram[:, 0] = self.compute_cross_product(chunk, weights)[:size]
        return gram

    def compute_power_gram(self, chunk: Chunk, values: Floats, power: int = 1) -> Floats:
        """Return the matrix of `sum_i values[i] (Z[i, j] Z[i, k])^power`, to single precision."""
        if power == 1 and self._is_power_basis_faster(len(chunk), self.size // 2):
            return self.compute_gram(chunk, values)  # single precision would only halve the cost
        # Only a small table uses double precision, which saves compiling a second kernel.
        dtype = choose_float_dtype(100 * len(chunk), self.size)
        gram = np.zeros((self.size, self.size), dtype)
        for rows, batch in self.iterate_batches(chunk, dtype):
            if power > 1:
                batch **= power
            add_weighted_products(batch, values[rows], 0, gram)
        return mirror_triangle(gram)

    def iterate_batches(
        self, chunk: Chunk, dtype: Any = np.float32
    ) -> Iterator[tuple[slice, Floats]]:
        """Yield slices `rows` of up to `DENSE_BATCH_ROWS` rows, each with the dense `Z[rows].T`."""
        starts, offsets = self._split_positions(chunk)
        if self.interactions:
            marginal_starts, marginal_offsets = self._margins._split_positions(chunk)
        for first_row in range(0, len(chunk), DENSE_BATCH_ROWS):
            rows = slice(first_row, first_row + DENSE_BATCH_ROWS)
            batch = self._build_batch(starts[:, rows], offsets[:, rows], dtype)
            if self.interactions:
                margins = self._margins._build_batch(
                    marginal_starts[:, rows], marginal_offsets[:, rows], dtype
                )
                kernels.fill_products(margins, self._factor_columns, batch[self._main_size :])
            yield rows, batch

    def _build_batch(self, starts: Ints, offsets: Floats, dtype: Any) -> Floats:
        """Return `Z.T` for some split positions, with the interactions left uninitialised."""
        batch = np.empty((self.size, starts.shape[1]), dtype)
        batch[0] = 1
        for j, (_, span, _) in enumerate(self._blocks):
            order = self._layout[j, 2]
            pieces = self._transposed_pieces[j]
            kernels.fill_columns(starts[j], offsets[j], order, pieces, batch[span])
        return batch

    def compute_interval_products(self, chunk: Chunk, values: Floats) -> Floats:
        """Return the diagonal blocks of `P' diag(values) P`, of shape (intervals, 4, 4).

        Every term of the design must be a spline.
        """
        products = np.zeros((self._power_size // CUBIC_ORDER, CUBIC_ORDER, CUBIC_ORDER))
        clipped = self._clip_positions(chunk)
        for positions, (_, _, power_span) in zip(clipped, self._blocks, strict=True):
            intervals = slice(power_span.start // CUBIC_ORDER, power_span.stop // CUBIC_ORDER)
            add_interval_moments(positions, values, products[intervals])
        return products

    def compute_group_cross_products(
        self, chunk: Chunk, values: Floats, groups: Ints, group_count: int
    ) -> Floats:
        """Return `Z' values` within each of the rows' `groups`, of shape (group_count, size)."""
        starts, offsets = self._split_positions(chunk)
        result = np.empty((group_count, self.size))
        result[:, 0] = np.bincount(groups, values, group_count)
        for j, (pieces, span, _) in enumerate(self._blocks):
            # The groups act as a factor that comes first and has no columns of its own.
            layout = np.array([[0, group_count, 1, 0], [*self._layout[j, :3], 0]])
            stacked_starts = np.stack([groups.astype(np.uint32), starts[j]])
            products = np.zeros((group_count, len(pieces)))
            kernels.add_products(stacked_starts, offsets[[j, j]], layout, 0, 1, 2, values, products)
            result[:, span] = products @ pieces
        if self.interactions:
            sums = np.zeros((group_count, self.size - self._main_size))
            for rows, batch in self.iterate_batches(chunk):
                add_by_group(groups[rows], values[rows], batch[self._main_size :].T, sums)
            result[:, self._main_size :] = sums
        return result

    def to_dense(self, chunk: Chunk) -> Floats:
        """Return Z as a dense matrix. The caller must bound the number of rows in `chunk`."""
        if chunk.missing_rows:
            return np.vstack([batch.T for _, batch in self.iterate_batches(chunk, float)])
        terms = zip(self.bases.values(), self._clip_positions(chunk), strict=True)
        columns = [basis.evaluate(positions) for basis, positions in terms]
        return np.hstack([np.ones((len(chunk), 1)), *columns])

    def compute_row_variances(self, chunk: Chunk, covariance: Floats) -> Floats:
        """Return the diagonal of `Z covariance Z'`."""
        if 0 < len(chunk) < self.size:  # too few rows to repay a factorisation
            return np.maximum(compute_quadratic_forms(covariance.copy(), self.to_dense(chunk).T), 0)
        variances = np.empty(len(chunk))
        dtype = choose_float_dtype(len(chunk), self.size)
        root = compute_cholesky_root(covariance).astype(dtype)
        for rows, batch in self.iterate_batches(chunk, dtype):
            whitened = whiten_rows(batch.T, root)
            variances[rows] = np.einsum("ij,ij->i", whitened, whitened)
        return variances

    def _clip_positions(self, chunk: Chunk) -> list[Floats]:
        """Return each term's positions, clipped at `chunk.max_extrapolation`.

        An interaction's array has a row for each of its two margins.
        """
        starts, offsets = self._split_positions(chunk)
        positions = list(starts // self._layout[:, 2:3] + offsets)
        if self.interactions:
            margins = np.stack(self._margins._clip_positions(chunk))
            positions += [margins[indices] for indices in self._parent_indices]
        return positions

    def _split_positions(self, chunk: Chunk) -> tuple[Ints, Floats]:
        """Return the `starts` and `offsets` of kernels.py, each of shape (main effects, rows)."""
        starts = np.empty((len(self._layout), len(chunk)), dtype=np.uint32)
        offsets = np.empty(starts.shape)
        kernels.split_all_positions(
            chunk.positions, chunk.max_extrapolation, self._layout, starts, offsets
        )
        for term_id, j in self._incomplete_terms.items():
            starts[j, chunk.missing_rows.get(term_id, slice(0))] += len(self.bases[term_id].pieces)
        return starts, offsets


def add_by_group(groups: Ints, weights: Floats, matrix: Floats, out: Floats) -> None:
    """Add `weights[i, k] * matrix[i]` to `out[groups[i, k]]`, for every i and k.

    `groups` and `weights` may be vectors, if each row is in one group.
    """
    kernels.add_rows(
        np.ascontiguousarray(groups, np.int32).reshape(len(matrix), -1),
        np.ascontiguousarray(weights, float).reshape(len(matrix), -1),
        np.ascontiguousarray(matrix, out.dtype),
        out,
    )


def _allocate_tile_buffers() -> tuple[Ints, Floats]:
    """Return a kernel's `starts` and `offsets`. Allocating in the kernel would slow compilation."""
    return np.empty(kernels.TILE_ROWS, np.uint32), np.empty(kernels.TILE_ROWS)
