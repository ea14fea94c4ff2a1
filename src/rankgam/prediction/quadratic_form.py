"""The quadratic form `z' C z` for many rows, where z is 1 followed by the basis functions."""

from collections.abc import Sequence
from itertools import combinations_with_replacement

import numpy as np

from rankgam.arrays import Floats
from rankgam.design.terms.basis import CUBIC_ORDER, Basis, FactorBasis, SplineBasis

# More multiplications than this are done in single precision, which leaves five digits.
MAX_FLOAT64_FORM_PRODUCTS = 1e10
# Beside more dense columns than this, a smooth is faster as dense columns than as a lookup table.
MAX_DENSE_COLUMNS_FOR_LOOKUP = 16


class QuadraticForm:
    """Evaluates `z' matrix z` from the positions of `row_count` rows in each of the `bases`.

    Within one knot interval or level of each, the contribution of two terms is a polynomial in
    their offsets. Its coefficients are precomputed in lookup tables for factors, and for smooths
    whose table has fewer entries than there are rows. The rest of z is built as dense columns.
    """

    def __init__(self, bases: Sequence[Basis], matrix: Floats, row_count: int) -> None:
        starts = np.cumsum([1] + [basis.size for basis in bases])
        lookup_terms = _choose_lookup_terms(bases, row_count)
        self._bases = bases
        self._dense_terms = [k for k in range(len(bases)) if k not in lookup_terms]
        dense_indexes = np.concatenate(
            [[0], *(np.arange(starts[k], starts[k + 1]) for k in self._dense_terms)]
        )

        # Single precision uses |R z|^2 with R'R = C, a sum of squares without cancellation.
        self._uses_float32 = row_count * len(dense_indexes) ** 2 > MAX_FLOAT64_FORM_PRODUCTS
        self._dense_matrix = matrix[np.ix_(dense_indexes, dense_indexes)]
        if self._uses_float32:
            self._dense_matrix = _compute_matrix_root(self._dense_matrix).astype(np.float32)

        left_products = {
            k: bases[k].pieces @ matrix[starts[k] : starts[k + 1]] for k in lookup_terms
        }
        self._dense_cross_tables = {
            k: 2 * _arrange_by_power(left_products[k][:, dense_indexes], bases[k])
            for k in lookup_terms
        }
        self._lookup_tables = {}  # indexed by [power of j, power of k, both intervals]
        for j, k in combinations_with_replacement(lookup_terms, 2):
            left, right = bases[j], bases[k]
            multiplicity = 1 if j == k else 2
            table = multiplicity * left_products[j][:, starts[k] : starts[k + 1]] @ right.pieces.T
            shape = left.order, right.interval_count, right.order, left.interval_count
            by_powers = _arrange_by_power(table, left).reshape(shape).swapaxes(1, 2)
            self._lookup_tables[j, k] = by_powers.reshape(left.order, right.order, -1)

    def evaluate(self, positions: Sequence[Floats]) -> Floats:
        """Return the form for each row. `positions` has an array for each basis."""
        bases = self._bases
        row_count = positions[0].shape[-1] if positions else 1
        columns = (bases[k].evaluate(positions[k]).T for k in self._dense_terms)
        dense = np.vstack([np.ones(row_count), *columns], dtype=self._dense_matrix.dtype)
        product = self._dense_matrix @ dense
        total = np.einsum("ij,ij->j", product, product if self._uses_float32 else dense).astype(
            float
        )

        intervals, offsets = {}, {}
        for k, table in self._dense_cross_tables.items():
            intervals[k], offsets[k] = bases[k].split_positions(positions[k])
            cross_terms = _evaluate_polynomial(table.take(intervals[k], axis=2), offsets[k])
            total += np.einsum("ij,ij->j", cross_terms, dense)
        for (j, k), table in self._lookup_tables.items():
            coefficients = table.take(intervals[k] * bases[j].interval_count + intervals[j], axis=2)
            total += _evaluate_polynomial(
                _evaluate_polynomial(coefficients, offsets[j]), offsets[k]
            )
        return total  # type: ignore[no-any-return]


def _choose_lookup_terms(bases: Sequence[Basis], row_count: int) -> list[int]:
    """Return the indexes of the `bases` that are faster to evaluate from lookup tables."""
    factors = {k for k, basis in enumerate(bases) if isinstance(basis, FactorBasis)}
    smooths = {
        k
        for k, basis in enumerate(bases)
        if isinstance(basis, SplineBasis)
        and basis.size > CUBIC_ORDER
        and len(basis.pieces) ** 2 < row_count
    }
    candidates = factors | smooths
    dense_count = 1 + sum(basis.size for k, basis in enumerate(bases) if k not in candidates)
    return sorted(candidates if dense_count <= MAX_DENSE_COLUMNS_FOR_LOOKUP else factors)


def _compute_matrix_root(matrix: Floats) -> Floats:
    """Return R with `R'R = matrix`, which must be positive semidefinite up to rounding."""
    scales = np.sqrt(np.abs(matrix.diagonal())) + 1e-150
    eigenvalues, eigenvectors = np.linalg.eigh(matrix / scales / scales[:, None])
    return (eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))).T * scales


def _arrange_by_power(matrix: Floats, basis: Basis) -> Floats:
    """Rearrange `matrix`, whose rows match `basis.pieces`, as `[power, column, interval]`."""
    by_interval = matrix.reshape(basis.interval_count, basis.order, -1)
    return np.ascontiguousarray(by_interval.transpose(1, 2, 0))


def _evaluate_polynomial(coefficients: Floats, offsets: Floats) -> Floats:
    """Return `sum(coefficients[k] * offsets**k)` by Horner's rule, in `coefficients[-1]`."""
    result = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        result *= offsets
        result += coefficient
    return result  # type: ignore[no-any-return]
