"""The joint prior of all random effects, whose precision is block diagonal and banded.

Banded matrices are in the lower band format that `random_effects` describes.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from scipy.linalg import solveh_banded
from scipy.sparse import diags_array

from rankgam.arrays import Floats, Ints
from rankgam.design.terms.random_effects import ColumnValues, RandomEffect, RandomEffectId

WHITENING_BLOCK_SIZE = 8192  # effects per block, which bounds the size of temporary arrays
PRIOR_DIFFERENCE_STEP = 1e-6  # the step of central differences in a variance parameter


@dataclass(frozen=True, eq=False)
class RandomEffectsPrior:
    """The prior of the concatenated effects of the independent `components`.

    `covariance` is the covariance of the estimated `parameters` and, in its last row and column, of
    the log residual variance.
    """

    components: tuple[RandomEffect, ...] = ()
    covariance: Floats = field(default_factory=lambda: np.zeros((1, 1)))

    @cached_property
    def spans(self) -> list[slice]:
        """The indices of each component's effects."""
        ends = accumulate((component.size for component in self.components), initial=0)
        return [slice(start, stop) for start, stop in pairwise(ends)]

    @property
    def size(self) -> int:
        """The total number of effects."""
        return sum(component.size for component in self.components)

    @cached_property
    def locations(self) -> dict[RandomEffectId, tuple[slice, list[int]]]:
        """The indices of each variance component's effects, and of its parameters.

        The first of those is its log variance; the others are a range or correlations.
        """
        locations, start = {}, 0
        for component, span in zip(self.components, self.spans, strict=True):
            width, count = component.effects_per_key, len(component.parameters)
            # The effect to which each parameter belongs.
            owners = np.zeros(count, int)
            if width > 1:
                owners = np.append(np.arange(width), np.tril_indices(width, -1)[0])
            for offset, effect_id in enumerate(component.ids):
                effects = slice(
                    span.start + offset, span.start + width * len(component.keys), width
                )
                locations[effect_id] = effects, (start + (owners == offset).nonzero()[0]).tolist()
            start += count
        return locations

    @property
    def parameters(self) -> Floats:
        """The concatenated variance parameters of all components."""
        return np.concatenate([component.parameters for component in self.components])

    def get_design_column(self, component_index: int) -> int:
        """Return the first column of a component in the arrays of `build_design`."""
        return sum(component.effects_per_row for component in self.components[:component_index])

    def compute_parameter_bounds(self) -> tuple[Floats, Floats]:
        """Return the lower and upper bounds of `parameters`."""
        bounds = [component.compute_parameter_bounds() for component in self.components]
        lower, upper = zip(*bounds, strict=True)
        return np.concatenate(lower), np.concatenate(upper)

    def with_parameters(self, parameters: Floats) -> RandomEffectsPrior:
        """Return the prior at the concatenated variance parameters `parameters`."""
        ends = np.cumsum([len(component.parameters) for component in self.components])
        blocks = np.split(parameters, ends[:-1])
        components = tuple(
            replace(component, parameters=block)
            for component, block in zip(self.components, blocks, strict=True)
        )
        return replace(self, components=components)

    def scale_variances(self, factor: float) -> RandomEffectsPrior:
        """Return the prior with every variance multiplied by `factor`."""
        masks = [
            np.arange(len(component.parameters)) < component.effects_per_key
            for component in self.components
        ]
        is_log_variance = np.concatenate(masks)
        return self.with_parameters(self.parameters + np.log(factor) * is_log_variance)

    def is_near(self, other: RandomEffectsPrior, tolerance: float) -> bool:
        """Return whether `other`, a prior of the same effects, differs by less than `tolerance`.

        The comparison covers `parameters` and the log of the diagonal of `precision_root`.
        """
        return bool(
            np.abs(self.parameters - other.parameters).max() < tolerance
            and np.abs(np.log(self.precision_root[0] / other.precision_root[0])).max() < tolerance
        )

    def build_design(self, values: ColumnValues) -> tuple[Ints, Floats]:
        """Return the effect indices and loadings of all components, for each row of `values`."""
        designs = [component.build_design(values) for component in self.components]
        indices, loadings = zip(*designs, strict=True)
        shifted = [block + span.start for block, span in zip(indices, self.spans, strict=True)]
        return np.hstack(shifted).astype(np.int32), np.hstack(loadings)

    @cached_property
    def precision_root(self) -> Floats:
        """The bands of the lower triangular L for which `L'L` is the precision."""
        roots = [
            component.compute_precision_root(component.parameters) for component in self.components
        ]
        bands = np.zeros((max(map(len, roots)), self.size))
        for root, span in zip(roots, self.spans, strict=True):
            bands[: len(root), span] = root
        return bands

    @cached_property
    def precision(self) -> Floats:
        """The diagonal and the lower bands of the precision matrix."""
        return _compute_banded_gram(self.precision_root)

    @cached_property
    def precision_matrix(self) -> Any:
        """The precision as a sparse matrix."""
        offsets = range(1 - len(self.precision), len(self.precision))
        diagonals: Any = [self.precision[abs(k), : self.size - abs(k)] for k in offsets]
        return diags_array(diagonals, offsets=offsets, format="csr")

    @cached_property
    def precision_derivatives(self) -> list[tuple[slice, Floats, float]]:
        """The derivatives with respect to each parameter, by central differences.

        An entry holds the span of the parameter's component, the derivative of that component's
        precision bands, and the derivative of their log determinant.
        """
        derivatives: list[tuple[slice, Floats, float]] = []
        for component, span in zip(self.components, self.spans, strict=True):
            for step in PRIOR_DIFFERENCE_STEP * np.eye(len(component.parameters)):
                forward = component.compute_precision_root(component.parameters + step)
                backward = component.compute_precision_root(component.parameters - step)
                difference = _compute_banded_gram(forward) - _compute_banded_gram(backward)
                bands = difference / (2 * PRIOR_DIFFERENCE_STEP)
                # log det(L'L) is 2 sum(log diag(L)), and that 2 cancels the one in the step.
                log_ratio = float(np.log(forward[0] / backward[0]).sum())
                derivatives.append((span, bands, log_ratio / PRIOR_DIFFERENCE_STEP))
        return derivatives

    def apply_precision(self, effects: Floats) -> Floats:
        """Return the precision matrix times `effects`, a vector or a matrix."""
        return multiply_symmetric_banded(self.precision, effects) if self.components else effects

    def iter_whitened_blocks(
        self, effects: Floats, block_size: int = WHITENING_BLOCK_SIZE
    ) -> Iterator[tuple[slice, Floats]]:
        """Yield `L @ effects` in blocks of `block_size` rows, each with the slice of its rows."""
        root = self.precision_root
        for start in range(0, self.size, block_size):
            stop = start + block_size
            padded_start = max(start - len(root) + 1, 0)
            product = _multiply_lower_banded(root[:, padded_start:stop], effects[padded_start:stop])
            yield slice(start, stop), product[start - padded_start :]

    def apply_covariance(self, values: Floats) -> Floats:
        """Return the prior covariance of the effects times `values`, a vector or a matrix."""
        return solveh_banded(self.precision, values, lower=True, check_finite=False)


NO_RANDOM_EFFECTS = RandomEffectsPrior()


def multiply_symmetric_banded(bands: Floats, values: Floats) -> Floats:
    """Return `A @ values` for the symmetric matrix A with the lower `bands`."""
    result = _multiply_lower_banded(bands, values)
    for d in range(1, len(bands)):
        result[:-d] += (values[d:].T * bands[d, :-d]).T
    return result


def _multiply_lower_banded(bands: Floats, values: Floats) -> Floats:
    """Return `L @ values` for the lower triangular L with `bands`, in the dtype of `values`."""
    result = (values.T * bands[0].astype(values.dtype)).T
    for d in range(1, len(bands)):
        result[d:] += (values[:-d].T * bands[d, :-d]).T
    return result  # type: ignore[no-any-return]


def _compute_banded_gram(root: Floats) -> Floats:
    """Return the lower bands of `L'L`, given the bands `root` of L."""
    bands = np.zeros_like(root)
    size = root.shape[1]
    for band, d in zip(*np.triu_indices(len(root)), strict=True):
        bands[band, : size - band] += root[d, : size - band] * root[d - band, band:]
    return bands
