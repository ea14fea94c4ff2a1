"""Factorisations of small dense symmetric matrices.

A matrix that is positive definite only up to rounding error falls back from the Cholesky
factorisation to an eigendecomposition.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.linalg.blas import dsyrk, dtrmm, ssyrk, strmm
from scipy.linalg.lapack import dpotrf, dpotri

from rankgam.arrays import Floats, Ints
from rankgam.compiled import kernel

# A matrix product with more multiplications uses float32, where the penalties allow that.
MAX_FLOAT64_PRODUCTS = 2e8
MIN_RELATIVE_EIGENVALUE = 1e-12  # an eigenvalue below this times the largest is rounding error


def invert_matrix(matrix: Floats) -> Floats:
    """Return the inverse of the positive definite `matrix`."""
    return 1 / np.maximum(matrix, 1e-150) if len(matrix) == 1 else invert_with_pivots(matrix)[0]


def invert_with_pivots(matrix: Floats) -> tuple[Floats, Floats]:
    """Return the inverse of `matrix`, and pivots whose product is `sqrt(det(matrix))`."""
    factor, status = dpotrf(np.asarray(matrix.T, np.float64), lower=1)
    if status:
        eigenvalues, eigenvectors = np.linalg.eigh(matrix)
        min_eigenvalue = max(MIN_RELATIVE_EIGENVALUE * np.abs(eigenvalues).max(), 1e-150)
        pivots = np.sqrt(np.maximum(eigenvalues, min_eigenvalue))
        inverse_root = eigenvectors / pivots
        return inverse_root.dot(inverse_root.T), pivots
    pivots = factor.diagonal().copy()
    return mirror_triangle(dpotri(factor, lower=1, overwrite_c=1)[0].T), pivots


def mirror_triangle(triangle: Floats) -> Floats:
    """Return the symmetric matrix that has this upper or lower `triangle`, and zeros elsewhere."""
    matrix: Floats = np.add(triangle, triangle.T, order="C")
    matrix.flat[:: len(matrix) + 1] = triangle.diagonal()
    return matrix


def add_weighted_products(vectors: Floats, weights: Floats, start: int, out: Floats) -> None:
    """Add the lower triangle of `vectors diag(weights) vectors'` to `out`, from the row `start`.

    `vectors` is overwritten. The products are in its dtype, and `weights` may be negative.
    """
    multiply: Callable[..., Floats] = ssyrk if vectors.dtype == np.float32 else dsyrk
    vectors *= np.sqrt(np.abs(weights), dtype=vectors.dtype)
    negative = vectors.take((weights < 0).nonzero()[0], axis=1)
    for factor, part in (1.0, vectors), (-2.0, negative):
        if part.size:
            out[start:, start:] += multiply(factor, part[start:].T, trans=1).T
            out[start:, :start] += factor * (part[start:] @ part[:start].T)


def compute_quadratic_forms(matrix: Floats, vectors: Floats) -> Floats:
    """Return `v' matrix v` for each column v of `vectors`, overwriting the symmetric `matrix`."""
    matrix.flat[:: len(matrix) + 1] /= 2  # so that one triangle gives half of each form
    products = dtrmm(
        2.0, np.asarray(matrix.T, np.float64), np.asarray(vectors.T, np.float64), side=1
    )
    return np.einsum("ij,ij->j", vectors, products.T)  # type: ignore[no-any-return]


def compute_cholesky_root(matrix: Floats) -> Floats:
    """Return an upper triangular R with `R'R = matrix`."""
    factor, status = dpotrf(np.asarray(matrix, np.float64))
    if status:
        eigenvalues, eigenvectors = np.linalg.eigh(matrix)
        return np.linalg.qr((eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))).T, mode="r")
    return factor


def choose_float_dtype(row_count: int, column_count: int) -> Any:
    """Return the dtype for multiplying a (`row_count`, `column_count`) matrix by a square one."""
    return np.float32 if row_count * column_count**2 > MAX_FLOAT64_PRODUCTS else np.float64


def whiten_rows(rows: Floats, root: Floats) -> Floats:
    """Return `rows @ root.T` for an upper triangular `root`, in its dtype. May overwrite `rows`."""
    multiply: Callable[..., Floats] = strmm if root.dtype == np.float32 else dtrmm
    if rows.flags.f_contiguous:
        return multiply(1.0, root, rows, side=1, trans_a=1, overwrite_b=1)
    return multiply(1.0, root, rows.T, overwrite_b=1).T


def get_submatrix(matrix: Floats, indices: Ints) -> Floats:
    """Return a copy of the rows and columns of `matrix` at `indices`."""
    submatrix = np.empty((len(indices), len(indices)))
    _gather_entries(np.ascontiguousarray(matrix, float), indices.astype(np.uint64), submatrix)
    return submatrix


@kernel
def _gather_entries(matrix: Floats, indices: Ints, out: Floats) -> None:
    for index in indices:
        if index >= len(matrix):
            raise IndexError
    for i in range(len(indices)):
        source, row = matrix[indices[i]], out[i]
        for j in range(len(indices)):
            row[j] = source[indices[j]]


@kernel
def factor_augmented(augmented: Floats, size: int) -> float:
    """Factor `A = L L'` and solve `L x = b` in place, and return `log det(A)`.

    The first `size` rows of `augmented` hold the lower triangle of A and the next row holds b. They
    are replaced by L, with its diagonal inverted, and by x. The result is infinity if A is not
    positive definite.
    """
    log_determinant, pivot_product = 0.0, 1.0
    for i in range(size + 1):
        row = augmented[i]
        for j in range(min(i + 1, size)):
            pivot_row, remainder = augmented[j], row[j]
            for k in range(j):
                remainder -= row[k] * pivot_row[k]
            if j < i:
                row[j] = remainder * pivot_row[j]
            elif remainder > 0:
                row[j] = 1 / math.sqrt(remainder)
                pivot_product *= remainder
                if not 1e-200 < pivot_product < 1e200:  # take a logarithm only to avoid overflow
                    log_determinant += math.log(pivot_product)
                    pivot_product = 1.0
            else:
                return math.inf
    return log_determinant + math.log(pivot_product)
