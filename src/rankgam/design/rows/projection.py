"""The Gram matrices and gradients of a fit, with the random effects projected out.

Let U be the design of the random effects, S their prior precision and W the rows' weights. A step d
in the coefficients changes the optimal random effects by `-A d`, where the *loadings* are
`A = (U'WU + S)^-1 U'WZ`. The Gram matrix Z'WZ is then replaced by the Schur complement
`(Z - UA)' W (Z - UA) + A'SA`, which selection uses in the same way.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import combinations_with_replacement
from typing import Any

import numpy as np

from rankgam.arrays import Floats, Ints
from rankgam.design.rows.chunk import Chunk, build_sparse_rows
from rankgam.design.rows.cross_products import CrossProducts, select_columns, select_submatrix
from rankgam.design.rows.design import Design, add_by_group
from rankgam.design.rows.linear_predictor import EMPTY_VECTOR, LinearPredictor
from rankgam.design.rows.scores import ScoreFunction
from rankgam.design.rows.sums import Rows, RowValues, compute_weighted_scores
from rankgam.design.terms.random_effects_prior import RandomEffectsPrior
from rankgam.matrices import compute_cholesky_root, whiten_rows
from rankgam.sparse import SparseSystem

# Loadings are reused if no parameter of the prior has changed by this much. The information on any
# combination of the coefficients is then in error by at most 1%.
PRIOR_REUSE_DISTANCE = 0.2


class Projection:
    """The interface of the projection, and its trivial case: a model without random effects.

    `edf` is the effective degrees of freedom of the random effects.
    """

    edf = 0.0

    def __init__(self, rows: Rows, prior: RandomEffectsPrior) -> None:
        self.rows = rows
        self.prior = prior

    def compute_gram(self, design: Design) -> Floats:
        """Return the Gram matrix under the Hessian weights, for a `design` of complete bases."""
        return self.rows.compute_gram(design)

    def get_cached_gram(self, outer: Design, inner: Design) -> tuple[Design, Floats]:
        """Return a design that contains `inner`, and its Gram matrix, which stays in a cache.

        `outer` is a design of complete bases that contains `inner`.
        """
        return outer, self.compute_gram(outer)

    def compute_weighted_gram(self, design: Design, weights: Floats) -> Floats:
        """Return the Gram matrix of `design` under other `weights` for the sample's rows."""
        return design.compute_gram(self.rows.sample, weights)

    def compute_calibrated_gram(
        self, design: Design, compute_weights: RowValues, sample_weights: Floats
    ) -> Floats:
        """Return the Gram matrix under `sample_weights`, raked to `compute_weights` on all rows.

        See `Rows.compute_calibrated_gram`. With random effects the weights are not raked.
        """
        return self.rows.compute_calibrated_gram(design, compute_weights, sample_weights)

    def compute_leverages(self, design: Design, inverse_hessian: Floats, average: float) -> Floats:
        """Return the leverage of each row of the sample, per unit of weight.

        `inverse_hessian` is the inverse of the penalised Gram matrix. See `Rows.compute_leverages`
        for `average`.
        """
        compute_exact = partial(design.compute_row_variances, covariance=inverse_hessian)
        return self.rows.compute_leverages(compute_exact, average)

    def compute_gradient(
        self, design: Design, predictor: LinearPredictor, scores: ScoreFunction, slope: float
    ) -> Floats:
        """Return `Rows.compute_gradient` divided by `slope`, the mean derivative of `scores`.

        It is corrected, to first order, to its value at the optimal random effects.
        """
        return self.rows.compute_gradient(design, predictor, scores) / slope

    def compute_random_effects_step(self, step: LinearPredictor) -> Floats:
        """Return `-A d`, the change in the random effects for the coefficients d of `step`."""
        return EMPTY_VECTOR

    def build_newton_solver(
        self, design: Design, inverse_hessian: Floats
    ) -> Callable[[Floats], Floats]:
        """Return a function from a gradient to its Newton step.

        Both cover the coefficients and then the random effects. `inverse_hessian` is the inverse of
        the penalised Gram matrix.
        """
        return inverse_hessian.dot

    def compute_cluster_gradients(
        self,
        rows: Rows,
        design: Design,
        predictor: LinearPredictor,
        scores: ScoreFunction,
        slope: float,
    ) -> tuple[Floats, Floats]:
        """Return each cluster's contribution to `compute_gradient`, and a matrix R.

        `R'R` is the variance that is added by the random effects not nested in one cluster,
        relative to the error variance. Both matrices have a column for each column of `design`.
        """
        gradients = rows.compute_cluster_gradients(design, predictor, scores) / slope
        return gradients, np.empty((0, design.size))

    @cached_property
    def posterior_covariance(self) -> Floats:
        """The bands of `(U'WU + S)^-1`: the covariance of the random effects given the
        coefficients, relative to the error variance."""
        return np.empty((1, 0))

    def project_intercept(self) -> Floats | float:
        """Return the intercept's column of `Z - UA`, for the rows of the sample."""
        return 1.0


@dataclass(eq=False)
class _Solution:
    """The `loadings` A for a `design`, under the given `products` and `prior`.

    `gram` is the Schur complement, if A is exact. `last_selection` is the subdesign that was last
    requested, with its columns of A.
    """

    design: Design
    loadings: Floats
    products: CrossProducts
    prior: RandomEffectsPrior
    gram: Floats | None = None
    last_selection: tuple[Design, Floats] | None = None


class RandomEffectsProjection(Projection):
    """The projection for a model with random effects. `system` solves with `U'WU + S`.

    The loadings of a `previous` projection with the same effects are reused, or are the starting
    point of the iterative solver.
    """

    def __init__(
        self,
        products: CrossProducts,
        prior: RandomEffectsPrior,
        previous: RandomEffectsProjection | None = None,
    ) -> None:
        super().__init__(products.rows, prior)
        matrix = products.random_gram + prior.precision_matrix
        self.products = products
        self.system = SparseSystem(matrix, products.block_indices)
        self._solution: _Solution | None = None if previous is None else previous._solution
        self._gram_cache = Design({}), EMPTY_VECTOR

    def compute_loadings(self, design: Design) -> Floats:
        """Return A for the columns of `design`, of shape (effects, columns)."""
        solution = self._solve_loadings(design)
        if solution.last_selection is None or solution.last_selection[0] is not design:
            loadings = select_columns(solution.design, solution.loadings, design)
            solution.last_selection = design, loadings
        return solution.last_selection[1]

    def _solve_loadings(self, design: Design) -> _Solution:
        """Return a solution that has the columns of `design`.

        An approximate solution for a nearby prior is reused, since errors in A affect the Gram
        matrix only to second order.
        """
        old, initial = self._solution, None
        if old is not None:
            if (
                old.products is self.products
                and (old.prior is self.prior or self._can_approximate(old))
                and old.design.contains_design(design)
            ):
                return old
            if not self.system.is_factored:
                old_columns, columns = old.design.find_common_columns(design)
                initial = np.zeros((self.prior.size, design.size), np.float32)
                initial[:, columns] = old.loadings[:, old_columns]
        self._solution = old = None  # free the old loadings first
        cross, gram = self.products.get_cross_product(design), None
        if self.system.is_factored and not self.rows.is_sampled and cross.dtype == np.float64:
            loadings, explained = self.system.solve_with_form(cross)
            gram = self.products.get_unadjusted_gram(design) - explained
        else:
            loadings = self.system.solve(cross, initial)
        self._solution = _Solution(design, loadings, self.products, self.prior, gram)
        return self._solution

    def _can_approximate(self, old: _Solution) -> bool:
        return old.gram is None and self.prior.is_near(old.prior, PRIOR_REUSE_DISTANCE)

    @cached_property
    def posterior_covariance(self) -> Floats:
        size = self.prior.size
        bands, indices = np.zeros_like(self.prior.precision), np.arange(size)
        for offset in range(len(bands)):
            rows, columns = indices[offset:], indices[: size - offset]
            bands[offset, : size - offset] = self.system.get_inverse_entries(rows, columns)
        return bands

    @cached_property
    def edf(self) -> float:  # type: ignore[override]
        """The number of random effects minus `trace((U'WU + S)^-1 S)`."""
        shrinkage = compute_banded_trace(self.posterior_covariance, self.prior.precision)
        return self.prior.size - shrinkage

    def compute_gram(self, design: Design) -> Floats:
        return select_submatrix(*self.get_cached_gram(design, design), design)

    def get_cached_gram(self, outer: Design, inner: Design) -> tuple[Design, Floats]:
        if not (self._gram_cache[1].size and self._gram_cache[0].contains_design(inner)):
            self.products.cache_cross_product(outer)  # one pass over the rows serves both designs
            solution = self._solve_loadings(inner)
            if solution.gram is not None:
                self._gram_cache = solution.design, solution.gram
            else:
                loadings = self.compute_loadings(inner)
                self._gram_cache = (
                    inner,
                    self.products.compute_schur_gram(inner, loadings, self.prior),
                )
        return self._gram_cache

    def compute_weighted_gram(self, design: Design, weights: Floats) -> Floats:
        loadings = self.compute_loadings(design)
        return self.products.compute_schur_gram(design, loadings, self.prior, weights)

    def compute_calibrated_gram(
        self, design: Design, compute_weights: RowValues, sample_weights: Floats
    ) -> Floats:
        return self.compute_weighted_gram(design, sample_weights)

    def compute_leverages(self, design: Design, inverse_hessian: Floats, average: float) -> Floats:
        """Return `r' inverse_hessian r + u' (U'WU + S)^-1 u` for the sample's rows r of `Z - UA`
        and u of U."""
        loadings = self.compute_loadings(design)
        root = compute_cholesky_root(inverse_hessian).astype(np.float32)

        def compute_fixed_leverages(chunk: Chunk) -> Floats:
            leverages = np.empty(len(chunk))
            for rows, batch in design.iterate_batches(chunk):
                random_design = chunk.build_random_design(len(loadings), rows)
                projected = batch.T - random_design.astype(loadings.dtype) @ loadings
                leverages[rows] = (whiten_rows(projected.astype(np.float32), root) ** 2).sum(axis=1)
            return leverages

        leverages = self.rows.compute_leverages(compute_fixed_leverages, average)
        arrays = self.rows.sample.get_effect_arrays()
        return leverages + compute_effect_variances(self.system.get_inverse_entries, *arrays)

    def compute_gradient(
        self, design: Design, predictor: LinearPredictor, scores: ScoreFunction, slope: float
    ) -> Floats:
        joint = self.rows.compute_joint_gradient(design, predictor, scores) / slope
        penalty_gradient = self.prior.apply_precision(predictor.random_effects)
        effects_gradient = joint[design.size :] - penalty_gradient
        correction = multiply_vector(self.compute_loadings(design).T, effects_gradient)
        return joint[: design.size] - correction

    def compute_random_effects_step(self, step: LinearPredictor) -> Floats:
        return -multiply_vector(self.compute_loadings(step.design), step.coefficients)

    def build_newton_solver(
        self, design: Design, inverse_hessian: Floats
    ) -> Callable[[Floats], Floats]:
        loadings = self.compute_loadings(design)

        def solve_step(gradient: Floats) -> Floats:
            effects_gradient = gradient[design.size :]
            projected = gradient[: design.size] - multiply_vector(loadings.T, effects_gradient)
            step = inverse_hessian.dot(projected)
            effects_step = self.system.solve(effects_gradient[:, None])[:, 0]
            return np.append(step, effects_step - multiply_vector(loadings, step))

        return solve_step

    def compute_cluster_gradients(
        self,
        rows: Rows,
        design: Design,
        predictor: LinearPredictor,
        scores: ScoreFunction,
        slope: float,
    ) -> tuple[Floats, Floats]:
        cluster_count, effect_count = rows.cluster_count, self.prior.size
        loadings = self.compute_loadings(design)

        def sum_scores(chunk: Chunk) -> Any:
            """Return the sparse gradient of the random effects, of shape (clusters, effects)."""
            assert chunk.cluster_indices is not None
            values = compute_weighted_scores(chunk, predictor, scores) / slope
            clusters = chunk.cluster_indices[:, None]
            by_cluster = build_sparse_rows(clusters, values[:, None], cluster_count)
            return by_cluster.T @ chunk.build_random_design(effect_count)

        sums = rows.sum_chunks(sum_scores).tocsc()
        gradients, _ = super().compute_cluster_gradients(rows, design, predictor, scores, slope)
        gradients -= sums.astype(loadings.dtype) @ loadings
        # The penalty gradient of an effect that is nested in one cluster belongs to that cluster.
        is_nested = np.diff(sums.indptr) == 1
        first_clusters = sums.indices[np.minimum(sums.indptr[:-1], sums.nnz - 1)]
        ((_, innovations),) = self.prior.iter_whitened_blocks(
            predictor.random_effects, effect_count
        )
        nested_innovations = is_nested * innovations
        crossed_rows = []
        for span, whitened in self.prior.iter_whitened_blocks(loadings):
            add_by_group(first_clusters[span], nested_innovations[span], whitened, gradients)
            crossed_rows.append(whitened[~is_nested[span]])
        return gradients, np.vstack(crossed_rows)

    def project_intercept(self) -> Floats:
        loadings = self.system.solve(self.products.get_cross_product(Design({})))[:, 0]
        return 1 - self.rows.sample.build_random_design(self.prior.size) @ loadings  # type: ignore[no-any-return]


def compute_effect_variances(
    get_covariances: Callable[[Ints, Ints], Floats], indices: Ints, multipliers: Floats
) -> Floats:
    """Return the variance of each row's sum of the effects at `indices` times `multipliers`."""
    variances = np.zeros(len(indices))
    for j, k in combinations_with_replacement(range(indices.shape[1]), 2):
        entries = get_covariances(indices[:, j], indices[:, k])
        variances += (1 if j == k else 2) * multipliers[:, j] * multipliers[:, k] * entries
    return variances


def get_projection(rows: Rows, prior: RandomEffectsPrior) -> Projection:
    """Return the projection for `rows` and `prior`, reusing what is valid of the last one."""
    if not prior.components:
        return Projection(rows, prior)
    last: RandomEffectsProjection | None = next(iter(rows.projection_cache), None)
    if last is not None and _has_same_cross_products(last.rows.sample, rows.sample):
        if last.prior.components is prior.components:
            return last
        products = last.products
    else:
        products = CrossProducts(rows, prior)
    if last is not None and last.rows.sample.effect_indices is not rows.sample.effect_indices:
        last = None
    projection = RandomEffectsProjection(products, prior, previous=last)
    rows.projection_cache[:] = [projection]
    return projection


def _has_same_cross_products(first: Chunk, second: Chunk) -> bool:
    """Return whether two versions of a sample have identical weights, clipping and effects."""
    return (
        first.weights is second.weights
        and first.row_scales is second.row_scales
        and first.information_fractions is second.information_fractions
        and first.max_extrapolation is second.max_extrapolation
        and first.effect_indices is second.effect_indices
    )


def compute_banded_trace(first: Floats, second: Floats) -> float:
    """Return the trace of the product of two symmetric matrices, given their lower bands.

    `second` must have no more bands than `first`.
    """
    return float(2 * np.vdot(first[: len(second)], second) - first[0].dot(second[0]))


def multiply_vector(matrix: Floats, vector: Floats) -> Floats:
    """Return `matrix @ vector` as float64, without converting a float32 `matrix`."""
    return matrix.dot(vector.astype(matrix.dtype)).astype(float)  # type: ignore[no-any-return]
