"""The least-squares approximation of the loss near a fit, and the sweep operator on it.

No cost here depends on the number of rows.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg.blas import dgemm
from scipy.linalg.lapack import dgesv, dpotrf

from rankgam.arrays import Floats, Ints
from rankgam.compiled import kernel
from rankgam.design.rows.design import Design
from rankgam.design.rows.linear_predictor import LinearPredictor
from rankgam.design.terms.term import ABSENT_FORM, NEGLIGIBLE_PENALTY, Term, TermForm
from rankgam.matrices import compute_quadratic_forms, get_submatrix, invert_matrix

MAX_LOOP_BLOCK_SIZE = 110  # for larger blocks, BLAS products are faster than compiled loops


@dataclass(frozen=True, eq=False)
class Quadratic:
    """The sufficient statistics for regressing a working response u on the `design` Z.

    They are `gram` Z'Z, `cross_product` Z'u and `total_sum_of_squares` u'u. The errors of u have
    the standard deviation `tau`.
    """

    design: Design
    gram: Floats
    cross_product: Floats
    total_sum_of_squares: float
    row_count: float
    tau: float

    @staticmethod
    def from_gradient(
        start: LinearPredictor,
        gram: Floats,
        negative_gradient: Floats,
        row_count: float,
        residual_df: float,
        tau: float,
    ) -> Quadratic:
        """Return the quadratic that has `negative_gradient` at `start`.

        Its residual sum of squares there is `residual_df * tau^2`.
        """
        coefficients = start.coefficients
        cross_product = negative_gradient + gram.dot(coefficients)
        total = residual_df * tau**2 + float(coefficients.dot(negative_gradient + cross_product))
        return Quadratic(start.design, gram, cross_product, total, row_count, tau)

    def compute_rss(self, coefficients: Floats) -> float:
        """Return the residual sum of squares `|u - Z b|^2` at the `coefficients` b."""
        change = float(coefficients.dot(self.gram.dot(coefficients) - 2 * self.cross_product))
        return self.total_sum_of_squares + change


@dataclass(frozen=True, eq=False)
class LinearCombinations:
    """One linear combination of a vector v for each of its coordinates.

    The j-th is `v[active_indexes] . weights[:, j] + identity_mask[j] * v[j]`. The mask holds zeros
    and ones, and is zero at `active_indexes`.
    """

    active_indexes: Ints
    weights: Floats
    identity_mask: Floats

    @staticmethod
    def from_columns(matrix: Floats) -> LinearCombinations:
        """Return the combinations whose weights are the columns of the square `matrix`."""
        return LinearCombinations(np.arange(len(matrix)), matrix, np.zeros(len(matrix)))

    def apply_to(self, vectors: Floats) -> Floats:
        """Return the combinations of each row of `vectors`."""
        active_part = vectors.take(self.active_indexes, axis=1).dot(self.weights)
        return active_part + self.identity_mask * vectors  # type: ignore[no-any-return]

    def compute_variances(self, covariance: Floats) -> Floats:
        """Return the variance of each combination of a vector that has this `covariance`."""
        active, mask = self.active_indexes, self.identity_mask
        variances = compute_quadratic_forms(get_submatrix(covariance, active), self.weights)
        if mask.any():
            cross = np.einsum("ij,ij->j", self.weights, covariance.take(active, axis=0))
            variances += mask * (2 * cross + covariance.diagonal())
        return variances


@kernel
def extract_term_block(
    swept: Floats, indexes: Ints, active: Ints, penalty: Floats, block: Floats
) -> None:
    """Fill `block` with one term's rows and columns of `swept`, followed by the response's.

    The term is at `indexes`. Within `block`, the sweep of its `active` coordinates is reversed and
    their `penalty` is subtracted.
    """
    size = len(block) - 1
    for i in range(size + 1):
        row = swept[indexes[i] if i < size else len(swept) - 1]
        for j in range(size):
            block[i, j] = row[indexes[j]]
        block[i, size] = row[len(swept) - 1]
    for k in active:
        pivot_row = block[k]
        inverse_pivot = 1 / min(pivot_row[k], -1e-300)
        for i in range(size + 1):
            if i != k:
                row, factor = block[i], block[i, k] * inverse_pivot
                for j in range(size + 1):
                    row[j] -= factor * pivot_row[j]
                row[k] = -factor
        for j in range(size + 1):
            pivot_row[j] *= -inverse_pivot
        pivot_row[k] = -inverse_pivot
    for i in range(len(active)):
        for j in range(len(active)):
            block[active[i], active[j]] -= penalty[i, j]


class SweptQuadratic:
    """`[[Z'Z + penalty, Z'u], [u'Z, u'u]]` with the model's coordinates swept (Goodnight 1979).

    The model is `forms`, and its coordinates are called active. The last column holds their
    estimates, and each term's block gives its information adjusted for all other terms.
    `inverse_hessian` is the inverse of the model's penalised block, or None after `set_form`.
    """

    def __init__(
        self,
        quadratic: Quadratic,
        terms: dict[int, Term],
        forms: dict[int, TermForm],
        inverse_hessian: Floats | None = None,
    ) -> None:
        """`inverse_hessian` is the inverse of the model's penalised block, if already known."""
        self.quadratic = quadratic
        self.terms = terms
        self.forms = dict(forms)
        self._spans = quadratic.design.spans
        self._factorise(inverse_hessian)

    def _factorise(self, inverse_hessian: Floats | None = None) -> None:
        """Invert the model's penalised block, discarding accumulated rounding error.

        The active coordinates come first in the matrix, so that the sweep works on contiguous
        blocks. `_order` holds the design's column at each index, and `_indexes` the reverse.
        """
        self._is_active = np.zeros(len(self.quadratic.gram), bool)
        self._is_active[0] = True
        for term_id, form in self.forms.items():
            self._is_active[self._get_columns(term_id, form)] = True
        self._order = (~self._is_active).argsort(kind="stable")
        self._indexes = self._order.argsort()
        if inverse_hessian is None:
            hessian = get_submatrix(self.quadratic.gram, self._is_active.nonzero()[0])
            hessian[0, 0], start = hessian[0, 0] + NEGLIGIBLE_PENALTY, 1
            for _, form in sorted(self.forms.items()):
                span = slice(start, start := start + form.size)
                hessian[span, span] += form.penalty
            inverse_hessian = invert_matrix(hessian)
        self.inverse_hessian: Floats | None = inverse_hessian
        vars(self).pop("_matrix", None)

    @cached_property
    def _matrix(self) -> Floats:
        """The swept matrix, which is formed only if more than the estimates are needed."""
        quadratic, order, inverse = self.quadratic, self._order, self.inverse_hessian
        assert inverse is not None
        count, matrix = len(inverse), np.empty((len(order) + 1, len(order) + 1))
        matrix[count:-1, :-1] = quadratic.gram.take(order[count:], axis=0).take(order, axis=1)
        matrix[-1, :-1] = quadratic.cross_product.take(order)
        matrix[count:-1, -1], matrix[-1, -1] = matrix[-1, count:-1], quadratic.total_sum_of_squares
        solved = matrix[count:, :count] @ inverse
        matrix[count:, count:] -= solved @ matrix[count:, :count].T
        matrix[count:, :count], matrix[:count, count:] = solved, solved.T
        np.negative(inverse, out=matrix[:count, :count])
        return matrix

    def get_posterior(self, term_id: int) -> tuple[Floats, Floats, float]:
        """Return a term's posterior means and unscaled covariance, and the penalised RSS."""
        indexes = self._get_indexes(term_id, self.forms[term_id])
        covariance = -get_submatrix(self._matrix, indexes)
        return self._matrix[-1].take(indexes), covariance, float(self._matrix[-1, -1])

    def compute_partial_block(self, term_id: int) -> Floats:
        """Return the term's unpenalised `[[Z'Z, Z'u], [u'Z, u'u]]`, other terms projected out."""
        indexes, form = self._indexes[self._spans[term_id]], self.forms.get(term_id, ABSENT_FORM)
        size = len(indexes)
        block = np.empty((size + 1, size + 1))
        if form.size == size and size > MAX_LOOP_BLOCK_SIZE:
            estimate, covariance, rss = self.get_posterior(term_id)
            information = invert_matrix(covariance)
            cross_product = information.dot(estimate)
            block[:-1, :-1] = information - form.penalty
            block[-1, :-1] = block[:-1, -1] = cross_product
            block[-1, -1] = rss + estimate.dot(cross_product)
        else:
            active = self.terms[term_id].get_coordinates(form.components)
            extract_term_block(self._matrix, indexes, active, form.penalty, block)
        return block

    def set_form(self, term_id: int, form: TermForm) -> None:
        """Change the term's form in the model to `form`, which may add or remove the term."""
        matrix, old = self._matrix, self.forms.pop(term_id, ABSENT_FORM)
        self.inverse_hessian = None
        is_penalty_change = (
            old.components == form.components and old.outlying_levels == form.outlying_levels
        )
        if old.size and is_penalty_change:
            self.forms[term_id] = form
            self._update_penalty(self._get_indexes(term_id, form), form.penalty - old.penalty)
            return
        if form.size:
            self.forms[term_id] = form
        if old.size:
            indexes = self._get_indexes(term_id, old)
            _, failed = dpotrf(np.asarray(-get_submatrix(matrix, indexes), np.float64))
            if failed:  # among nearly collinear terms, rounding has made the block indefinite
                self._factorise()
                return
            self._sweep_block(indexes, -1)
            matrix[indexes[:, None], indexes] -= old.penalty
        if form.size:
            indexes = self._get_indexes(term_id, form)
            matrix[indexes[:, None], indexes] += form.penalty
            self._sweep_block(indexes, 1)

    def _update_penalty(self, indexes: Ints, change: Floats) -> None:
        """Add `change` to the penalty on the swept `indexes`, by one Woodbury update."""
        rows = self._matrix.take(indexes, axis=0)
        system = np.eye(len(indexes)) - change.dot(rows.take(indexes, axis=1))
        *_, solution, failed = dgesv(system, np.asarray(change, np.float64))
        if failed:
            self._factorise()
        else:
            self._subtract_product(-(solution + solution.T).dot(rows) / 2, rows)

    def _subtract_product(self, left: Floats, right: Floats) -> None:
        """Subtract the symmetric product `left' right` from the matrix, in place."""
        a, b, c = (np.asarray(matrix.T, np.float64) for matrix in (left, right, self._matrix))
        dgemm(-1.0, a, b, beta=1.0, c=c, trans_b=True, overwrite_c=True)

    def build_predictor(self) -> LinearPredictor:
        """Return the estimates as a predictor over the quadratic's design, zero where inactive."""
        coefficients, is_active = np.zeros(len(self._order)), self._is_active
        if self.inverse_hessian is None:
            coefficients[is_active] = self._matrix[-1, self._indexes[is_active]]
        else:
            coefficients[is_active] = self.inverse_hessian @ self.quadratic.cross_product[is_active]
        return LinearPredictor(self.quadratic.design, coefficients)

    def compute_design_effects(self, score_covariance: Floats) -> Floats:
        """Return each coordinate's design effect, if Z'u has `score_covariance` and not Z'Z."""
        combinations = self.build_test_combinations()
        variances = combinations.compute_variances(score_covariance)
        return self.compute_variance_ratios(combinations, variances)

    def compute_variance_ratios(
        self, combinations: LinearCombinations, variances: Floats
    ) -> Floats:
        """Return the `variances` of `combinations` of Z'u, over their variances under Z'Z.

        A small constant is added to both, so that the ratio is 1 where both vanish.
        """
        iid_variances = np.abs(combinations.compute_variances(self.quadratic.gram))
        mask = combinations.identity_mask
        epsilon = 1e-12 * iid_variances[0] * (1 - mask) + 1e-9 * self.quadratic.row_count * mask
        return (np.abs(variances) + epsilon) / (iid_variances + epsilon)  # type: ignore[no-any-return]

    def build_test_combinations(self) -> LinearCombinations:
        """Return the combination of Z'u that tests each coordinate.

        Up to a factor, it is the estimate of an active coordinate and the score of an inactive one.
        """
        active = self._is_active.nonzero()[0]
        weights = -self._matrix.take(self._indexes[active], axis=0).take(self._indexes, axis=1)
        identity_mask = 1.0 - self._is_active
        for term_id, form in self.forms.items():
            term = self.terms[term_id]
            if term.parents:  # an interaction is tested as if it were not in the model
                columns = self._get_columns(term_id, form)
                block = invert_matrix(self.get_posterior(term_id)[1])
                weights[:, columns] = weights.take(columns, axis=1).dot(block / block.diagonal())
            elif term.has_linear and form.size > 1:
                # The linear component is tested without the smooth one, and that as if unpenalised.
                span = self._spans[term_id]
                block = self.compute_partial_block(term_id)[:-1, :-1] + form.penalty
                block[:, 1:] -= block[:, :1] * (block[0, 1:] / block[0, 0])
                weights[:, span] = weights[:, span].dot(block / block.diagonal())
        return LinearCombinations(active, weights, identity_mask)

    def _get_columns(self, term_id: int, form: TermForm) -> Ints:
        """Return the design's columns for the term's components in `form`."""
        coordinates = self.terms[term_id].get_coordinates(form.components)
        return self._spans[term_id].start + coordinates  # type: ignore[no-any-return]

    def _get_indexes(self, term_id: int, form: TermForm) -> Ints:
        """Return the matrix indexes of the term's components in `form`."""
        return self._indexes.take(self._get_columns(term_id, form))

    def _sweep_block(self, indexes: Ints, sign: int) -> None:
        """Sweep `indexes` into the model if `sign` is 1, and out of it if -1."""
        rows = self._matrix.take(indexes, axis=0)
        inverse_pivot = invert_matrix(sign * rows.take(indexes, axis=1))
        solved = inverse_pivot.dot(rows)
        self._subtract_product(sign * solved, rows)
        solved[:, indexes] = -sign * inverse_pivot
        self._matrix[indexes] = solved
        self._matrix[:, indexes] = solved.T
        self._is_active[self._order[indexes]] = sign > 0
