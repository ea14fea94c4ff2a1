"""Cross products of the random-effects design U with itself and with a design Z.

The notation is that of `projection.py`.
"""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from rankgam.arrays import Floats, Ints
from rankgam.design.rows.chunk import Chunk, build_sparse_rows
from rankgam.design.rows.design import Design, add_by_group
from rankgam.design.rows.linear_predictor import EMPTY_VECTOR
from rankgam.design.rows.sums import Rows
from rankgam.design.terms.autoregression import AutoregressiveEffect
from rankgam.design.terms.random_effects_prior import RandomEffectsPrior
from rankgam.errors import InputError
from rankgam.limits import MAX_GROUP_PRODUCTS
from rankgam.matrices import get_submatrix

# With more entries, U'WZ and the loadings A are stored in single precision. Errors in A affect the
# Gram matrix only to second order.
MAX_FLOAT64_LOADINGS = 4e6
# Two crossed components are factorised together if that is cheap: the smaller has at most so many
# effects, and the fill-in takes at most so many operations.
MAX_CROSSED_EFFECTS = 100
MAX_FILL_IN_OPERATIONS = 2e7


class CrossProducts:
    """U'WU and U'WZ over all rows, which do not depend on the parameters of the prior.

    `random_gram` is the sparse U'WU. `block_indices` assigns each effect to a diagonal block that
    is cheap to factorise.
    """

    def __init__(self, rows: Rows, prior: RandomEffectsPrior) -> None:
        self._effect_count = prior.size
        # The projection cache would form a reference cycle, and keep the arrays after the fit.
        self.rows = replace(rows, projection_cache=[])
        self.random_gram = rows.sum_chunks(
            lambda chunk: _compute_random_gram(chunk, chunk.compute_hessian_weights(), prior.size)
        )
        self.block_indices = _assign_blocks(self.random_gram, prior)
        # A design and its U'WZ over all rows, and the same for the subdesign last requested.
        self._cross_cache = self._last_selection = Design({}), EMPTY_VECTOR
        # A design, and its Z'WZ and U'WZ over the sample.
        self._sample_cache: tuple[Design, Floats, Floats] = Design({}), EMPTY_VECTOR, EMPTY_VECTOR

    def cache_cross_product(self, design: Design) -> None:
        """Compute U'WZ for `design`, unless the cache already has all its columns."""
        if not (self._cross_cache[1].size and self._cross_cache[0].contains_design(design)):
            self._cross_cache = self._last_selection = Design({}), EMPTY_VECTOR  # free them first
            self._cross_cache = design, self._compute_cross_product(design)

    def get_cross_product(self, design: Design) -> Floats:
        """Return U'WZ for `design`, of shape (effects, columns), from the cache if possible."""
        self.cache_cross_product(design)
        if self._last_selection[0] is not design:
            self._last_selection = design, select_columns(*self._cross_cache, design)
        return self._last_selection[1]

    def _compute_cross_product(self, design: Design) -> Floats:
        shape = self._effect_count, design.size
        entry_count = self._effect_count * design.size
        if entry_count > MAX_GROUP_PRODUCTS:
            raise InputError(
                f"The model has {shape[0]:,} random effects and {shape[1]:,} coefficients; "
                f"the limit on their product is {MAX_GROUP_PRODUCTS:,}. Exclude some columns."
            )
        dtype = np.float32 if entry_count > MAX_FLOAT64_LOADINGS else np.float64

        def add_chunk(chunk: Chunk, out: Floats) -> None:
            _add_cross_product(chunk, chunk.compute_hessian_weights(), design, out)

        return self.rows.accumulate_chunks(add_chunk, lambda: np.zeros(shape, dtype))

    @cached_property
    def _compact_sample(self) -> tuple[Ints, Chunk]:
        """The effects that occur in the sample, and the sample with only those effects indexed."""
        sample = self.rows.sample
        sampled_effects, indices = np.unique(sample.get_effect_arrays()[0], return_inverse=True)
        indices = indices.reshape(len(sample), -1).astype(np.int32)
        return sampled_effects, replace(sample, effect_indices=indices)

    def compute_schur_gram(
        self,
        design: Design,
        loadings: Floats,
        prior: RandomEffectsPrior,
        weights: Floats | None = None,
    ) -> Floats:
        """Return `(Z - UA)' W (Z - UA)` over the sample plus `A'SA`, where A is `loadings`.

        W is the diagonal matrix of `weights`, or by default of the sample's Hessian weights.
        """
        sampled_effects, sample = self._compact_sample
        if weights is None:
            weights = sample.compute_hessian_weights()
            gram, cross = self._get_sample_products(design, weights)
        else:
            gram = design.compute_gram(sample, weights)
            cross = self._compute_sample_cross_product(design, weights)
        matrix = _compute_random_gram(sample, weights, len(sampled_effects))
        if is_complete := len(sampled_effects) == prior.size:  # one product then serves for both
            matrix = matrix + prior.precision_matrix
        sampled = (loadings if is_complete else loadings[sampled_effects]).astype(float, copy=False)
        half = sampled.T @ (matrix / 2 @ sampled - cross)
        total: Floats = gram + half + half.T
        for _, whitened in () if is_complete else prior.iter_whitened_blocks(loadings):
            total += whitened.T @ whitened
        return total

    def get_unadjusted_gram(self, design: Design) -> Floats:
        """Return the sample's Z'WZ for a `design` whose U'WZ is in the cache."""
        outer = self._cross_cache[0]
        return select_submatrix(outer, self.rows.compute_gram(outer), design)

    def _get_sample_products(
        self, design: Design, hessian_weights: Floats
    ) -> tuple[Floats, Floats]:
        """Return Z'WZ and U'WZ over the sample, from the cache if it has the design's columns."""
        if not (self._sample_cache[1].size and self._sample_cache[0].contains_design(design)):
            outer = self._cross_cache[0] if self._cross_cache[0].contains_design(design) else design
            cross = self._compute_sample_cross_product(outer, hessian_weights)
            self._sample_cache = outer, self.rows.compute_gram(outer), cross
        outer, gram, cross = self._sample_cache
        return select_submatrix(outer, gram, design), select_columns(outer, cross, design)

    def _compute_sample_cross_product(self, design: Design, weights: Floats) -> Floats:
        """Return U'WZ over the sample, with a row for each effect that occurs in it."""
        sampled_effects, sample = self._compact_sample
        cross = np.zeros((len(sampled_effects), design.size))
        _add_cross_product(sample, weights, design, cross)
        return cross


def _compute_random_gram(chunk: Chunk, weights: Floats, effect_count: int) -> Any:
    """Return the sparse matrix `U' diag(weights) U` over the rows of `chunk`."""
    indices, multipliers = chunk.get_effect_arrays()
    weighted = build_sparse_rows(indices, multipliers * weights[:, None], effect_count)
    return chunk.build_random_design(effect_count).T.tocsr() @ weighted


def _add_cross_product(chunk: Chunk, weights: Floats, design: Design, out: Floats) -> None:
    """Add `U' diag(weights) Z` over the rows of `chunk` to `out`."""
    indices, multipliers = chunk.get_effect_arrays()
    weighted = multipliers * weights[:, None]
    for rows, batch in design.iterate_batches(chunk, out.dtype):
        add_by_group(indices[rows], weighted[rows], batch.T, out)


def select_columns(outer: Design, matrix: Floats, inner: Design) -> Floats:
    """From a `matrix` with the columns of `outer`, return those of its subdesign `inner`."""
    if inner.size == outer.size:
        return matrix
    return matrix.take(outer.find_column_indices(inner), axis=1)


def select_submatrix(outer: Design, matrix: Floats, inner: Design) -> Floats:
    """From a square `matrix` for `outer`, return the rows and columns of its subdesign `inner`."""
    if inner.size == outer.size:
        return matrix
    return get_submatrix(matrix, outer.find_column_indices(inner))


def _assign_blocks(random_gram: Any, prior: RandomEffectsPrior) -> Ints:
    """Return, for each effect, the index of the block in which it is factorised.

    Components of `prior` are in the same block if they are nested, or if one of them is small.
    They are assigned from the largest to the smallest, preferably to a block that is nested.
    """
    components, spans = prior.components, prior.spans

    def is_nested(fine: int, coarse: int) -> bool:
        component = components[fine]
        if isinstance(component, AutoregressiveEffect):
            # Its prior links neighbouring times, so each series must lie within one group too.
            return (component.time_index.group_column,) == components[coarse].columns
        entries_per_row = np.diff(random_gram[spans[fine]][:, spans[coarse]].indptr)
        return bool(np.quantile(entries_per_row, 0.99) <= components[coarse].effects_per_row)

    def is_cheap(fine: int, coarse: int) -> bool:
        size = components[coarse].size
        operation_count = components[fine].size * size**2
        return size <= MAX_CROSSED_EFFECTS and operation_count <= MAX_FILL_IN_OPERATIONS

    blocks: list[list[int]] = []
    for new in sorted(range(len(components)), key=lambda k: -components[k].size):
        nested = {k for block in blocks for k in block if is_nested(k, new)}
        eligible = [
            block for block in blocks if all(k in nested or is_cheap(k, new) for k in block)
        ]
        if eligible:
            max(eligible, key=lambda block: not nested.isdisjoint(block)).append(new)
        else:
            blocks.append([new])
    block_indices = {k: index for index, block in enumerate(blocks) for k in block}
    sizes = [component.size for component in components]
    return np.repeat([block_indices[k] for k in range(len(components))], sizes)
