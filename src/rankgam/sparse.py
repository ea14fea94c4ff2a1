"""Large sparse positive definite systems, solved in time proportional to their non-zero entries.

The kernels take a factorisation `L D L'`. `indptr`, `indices` and `data` hold L in CSC format, with
sorted indices and an explicit unit diagonal. `pivots` is the diagonal of D.
"""

from functools import cached_property
from typing import Any

import numpy as np
from scipy.sparse import csc_array

from rankgam.arrays import Floats, Ints
from rankgam.compiled import kernel

# Conjugate gradients stop at this relative squared error, estimated in the norm of the matrix.
CG_TOLERANCE = 1e-7
MAX_CG_ITERATIONS = 2000
SOLVE_BLOCK_COLUMNS = 32  # right-hand sides per block, which bounds the size of temporary arrays


@kernel
def solve_lower(indptr: Ints, indices: Ints, data: Floats, pivots: Floats, values: Floats) -> None:
    """Solve `L D^(1/2) x = values` in place, for each column of `values`."""
    for j in range(len(pivots)):
        row = values[j]
        for k in range(indptr[j] + 1, indptr[j + 1]):
            other, factor = values[indices[k]], data[k]
            for c in range(len(row)):
                other[c] -= factor * row[c]
        factor = pivots[j] ** -0.5
        for c in range(len(row)):
            row[c] *= factor


@kernel
def solve_upper(indptr: Ints, indices: Ints, data: Floats, pivots: Floats, values: Floats) -> None:
    """Solve `D^(1/2) L' x = values` in place, for each column of `values`."""
    for j in range(len(pivots) - 1, -1, -1):
        row, factor = values[j], pivots[j] ** -0.5
        for c in range(len(row)):
            row[c] *= factor
        for k in range(indptr[j] + 1, indptr[j + 1]):
            other, factor = values[indices[k]], data[k]
            for c in range(len(row)):
                row[c] -= factor * other[c]


@kernel
def compute_selected_inverse(
    indptr: Ints, indices: Ints, data: Floats, pivots: Floats, out: Floats
) -> None:
    """Fill the zeroed `out` with the inverse of `L D L'` on the sparsity pattern of L.

    This is the recursion of Takahashi, Fagan and Chen (1973).
    """
    for j in range(len(pivots) - 1, -1, -1):
        for a in range(indptr[j] + 1, indptr[j + 1]):
            k, stop = indptr[indices[a]], indptr[indices[a] + 1]
            out[a] -= out[k] * data[a]
            for b in range(a + 1, indptr[j + 1]):
                while k < stop and indices[k] < indices[b]:
                    k += 1
                if k < stop and indices[k] == indices[b]:
                    out[a] -= out[k] * data[b]
                    out[b] -= out[k] * data[a]
        out[indptr[j]] = 1 / pivots[j]
        for a in range(indptr[j] + 1, indptr[j + 1]):
            out[indptr[j]] -= data[a] * out[a]


class SparseSystem:
    """A sparse positive definite `matrix` whose diagonal blocks are cheap to factor.

    `block_ids` assigns each row to a block. `is_factored` is true if no entry lies outside the
    blocks, and all results are then exact. Otherwise `solve` uses conjugate gradients with the
    blocks as preconditioner. The log determinant and the diagonal of the inverse then include the
    entries between blocks to second order, and the rest of the inverse ignores them.
    """

    def __init__(self, matrix: Any, block_ids: Ints) -> None:
        from scipy.sparse.linalg import splu  # slow to import, and only random effects need it

        self._matrix = matrix
        entries = matrix.tocoo()
        is_in_block = block_ids[entries.row] == block_ids[entries.col]
        self.is_factored = bool(is_in_block.all())

        # Sum each row's squared correlations with the rows of other blocks.
        diagonal = matrix.diagonal()
        rows, columns = entries.row[~is_in_block], entries.col[~is_in_block]
        squares = entries.data[~is_in_block] ** 2 / (diagonal[rows] * diagonal[columns])
        self._squared_correlations = np.bincount(rows, squares, len(diagonal))
        self._diagonal_correction = self._squared_correlations / diagonal

        # Eliminate rows with few entries first, so that nested groups and series cause no fill-in.
        rows, columns = entries.row[is_in_block], entries.col[is_in_block]
        ranks = np.bincount(rows).argsort(kind="stable").argsort().astype(np.int32)
        blocks = csc_array((entries.data[is_in_block], (ranks[rows], ranks[columns])), matrix.shape)
        factors = splu(blocks, "NATURAL", 0.0, 1, 1, options={"SymmetricMode": True})
        self._permuted_indices = factors.perm_c[ranks]
        self._elimination_order = self._permuted_indices.argsort()
        self._pivots = factors.U.diagonal()
        lower = csc_array(factors.L)
        lower.sort_indices()
        self._lower = lower.indptr, lower.indices, lower.data

    @property
    def log_determinant(self) -> float:
        return float(np.log(self._pivots).sum() - self._squared_correlations.sum() / 2)

    def get_inverse_entries(self, rows: Ints, columns: Ints) -> Floats:
        """Return the inverse at (`rows`, `columns`), which must be in the sparsity pattern."""
        entries = self.get_block_inverse_entries(rows, columns)
        return entries + (rows == columns) * self._diagonal_correction[rows]  # type: ignore[no-any-return]

    def get_block_inverse_entries(self, rows: Ints, columns: Ints) -> Floats:
        """Return `get_inverse_entries` for the matrix without its entries between blocks."""
        i, j = self._permuted_indices[rows], self._permuted_indices[columns]
        return np.asarray(self._selected_inverse[np.maximum(i, j), np.minimum(i, j)])

    def solve(
        self, rhs: Floats, start: Floats | None = None, tolerance: float = CG_TOLERANCE
    ) -> Floats:
        """Return the solution for each column of `rhs`, in the dtype of `rhs`.

        `start` is an optional initial value for conjugate gradients, which stop at `tolerance`.
        """
        solution = np.empty_like(rhs)
        for first in range(0, rhs.shape[1], SOLVE_BLOCK_COLUMNS):
            span = slice(first, first + SOLVE_BLOCK_COLUMNS)
            if self.is_factored:
                solution[:, span] = self._solve_block_diagonal(rhs[:, span])
            else:
                initial = np.zeros_like(rhs[:, span]) if start is None else start[:, span]
                solution[:, span] = self._solve_by_cg(
                    rhs[:, span], initial.astype(float), tolerance
                )
        return solution

    def solve_with_form(self, rhs: Floats) -> tuple[Floats, Floats]:
        """Return the solution X and the quadratic form `rhs' X`. The system must be factored."""
        whitened = self._whiten(rhs)
        form = whitened.T @ whitened
        return self._complete_solution(whitened), form

    @cached_property
    def _selected_inverse(self) -> Any:
        """The lower triangle of the blocks' inverse on the pattern of L, in elimination order."""
        indptr, indices, data = self._lower
        inverse_data = np.zeros(len(data))
        compute_selected_inverse(indptr, indices, data, self._pivots, inverse_data)
        return csc_array((inverse_data, indices, indptr), self._matrix.shape)

    def _solve_block_diagonal(self, rhs: Floats) -> Floats:
        """Return the solution for `rhs` when the entries between blocks are ignored."""
        return self._complete_solution(self._whiten(rhs))

    def _whiten(self, rhs: Floats) -> Floats:
        values = rhs.take(self._elimination_order, axis=0).astype(float, copy=False)
        solve_lower(*self._lower, self._pivots, values)
        return values

    def _complete_solution(self, whitened: Floats) -> Floats:
        solve_upper(*self._lower, self._pivots, whitened)
        return whitened.take(self._permuted_indices, axis=0)

    def _solve_by_cg(self, rhs: Floats, solution: Floats, tolerance: float) -> Floats:
        """Update `solution` in place by preconditioned conjugate gradients, and return it."""
        threshold = tolerance * _dot_columns(rhs, self._solve_block_diagonal(rhs)) + 1e-290
        residual = rhs - self._matrix @ solution if solution.any() else rhs.astype(float)
        direction = self._solve_block_diagonal(residual)
        squared_norm = _dot_columns(residual, direction)
        for _ in range(MAX_CG_ITERATIONS):
            if (squared_norm <= threshold).all():
                break
            product = self._matrix @ direction
            step_sizes = squared_norm / _dot_columns(direction, product)
            solution += step_sizes * direction
            residual -= step_sizes * product
            preconditioned = self._solve_block_diagonal(residual)
            previous_squared_norm = squared_norm
            squared_norm = _dot_columns(residual, preconditioned)
            direction = preconditioned + squared_norm / previous_squared_norm * direction
        return solution


def _dot_columns(first: Floats, second: Floats) -> Floats:
    """Return the inner products of matching columns, offset so that zero columns divide safely."""
    return np.einsum("ij,ij->j", first, second) + 1e-300  # type: ignore[no-any-return]
