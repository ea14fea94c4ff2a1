"""Random effects, and the random intercepts and slopes of groups.

There are too many effects for a dense matrix. Their normal prior is therefore given by a banded
lower triangular root L of its precision `L'L`, relative to the residual precision. It is stored in
LAPACK's lower band format: `bands[d, j]` is `L[j + d, j]`.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from rankgam.arrays import Floats, Ints

# The source of a grouping:
#   named   a random effect that the user requested
#   cells   the interaction of such a random effect with a factor
#   factor  a column that the user declared as a factor
#   id      a detected identifier column
#   batch   in a saved model of format 2: an effect for each value of a numeric covariate
GroupOrigin = Literal["named", "cells", "factor", "id", "batch"]
ColumnValues = Mapping[int, Any]  # numbers, days or level codes, by column index

# At the lower bound of the variance, the predicted effect of a group of average size is about this
# fraction of its mean residual.
MIN_GROUP_RELIABILITY = 0.01
# With more effects per distinct row, their variance is limited to this multiple of the residual
# variance. The residuals would otherwise vanish, and their ranks be undefined.
SATURATED_EFFECTS_PER_ROW = 0.65
MAX_SATURATED_VARIANCE = 3.0
MAX_RANDOM_EFFECT_VARIANCE = 1e8  # the limit otherwise, at which shrinkage is negligible
UNPENALISED_PRECISION_ROOT = 1e-4  # the diagonal entry of L for an effect that is not shrunk


class RandomSlope(NamedTuple):
    """A random slope on the standardised covariate `(x - centre) / scale` of `column`."""

    column: int
    centre: float
    scale: float


class RandomEffectId(NamedTuple):
    """A variance component of the groups of `group_columns`: their intercept, their slope on
    `column`, or a series along `column`. A series without `group_columns` covers all rows."""

    kind: Literal["intercept", "slope", "series"]
    group_columns: tuple[int, ...]
    column: int | None = None

    def is_removed_with(self, other: RandomEffectId) -> bool:
        """Return whether removing `other` removes this. Slopes and series need their intercept."""
        is_parent = other.kind == "intercept" and other.group_columns == self.group_columns
        return is_parent or self == other


def compute_group_keys(
    columns: tuple[int, ...], strides: tuple[float, ...], values: ColumnValues
) -> Floats:
    """Return each row's group key: the sum of its `values` in `columns` times their `strides`."""
    summands = (
        stride * np.asarray(values[column], float)
        for column, stride in zip(columns, strides, strict=True)
    )
    return sum(summands)  # type: ignore[return-value]


def find_keys(sorted_keys: Floats, queries: Floats) -> tuple[Ints, Floats]:
    """Return the indices of `queries` in `sorted_keys`, and 1.0 where they match or else 0.0."""
    indices = np.minimum(sorted_keys.searchsorted(queries), len(sorted_keys) - 1)
    return indices, 1.0 * (sorted_keys[indices] == queries)


def build_slope_loadings(
    slopes: Iterable[tuple[int, float, float]], values: ColumnValues, row_count: int
) -> Floats:
    """Return a column of ones, followed by the standardised covariate of each of `slopes`.

    A missing value is replaced by the centre, so its loading is zero.
    """
    standardised = (
        (np.asarray(values[column], float) - centre) / scale for column, centre, scale in slopes
    )
    loadings: Floats = np.column_stack([np.ones(row_count), *standardised])
    return np.nan_to_num(loadings, copy=False)


@dataclass(frozen=True, eq=False)
class RandomEffect:
    """A random-effects term, with effects for each of the sorted `keys`: groups or times.

    `columns` and `strides` are the arguments of `compute_group_keys`. `weights` is the total weight
    of each key's rows, and `parameters` are the variance parameters of the prior. On average each
    distinct row occurs `copy_count` times.
    """

    columns: tuple[int, ...]
    strides: tuple[float, ...]
    keys: Floats
    weights: Floats
    parameters: Floats
    copy_count: float = field(default=1.0, kw_only=True)

    @property
    def ids(self) -> list[RandomEffectId]:
        """The variance component of each effect of one key."""
        raise NotImplementedError

    @property
    def size(self) -> int:
        """The number of effects."""
        return len(self.keys)

    @property
    def degrees_of_freedom(self) -> float:
        """The approximate number of independent contrasts between the keys."""
        return len(self.keys) - 1

    @property
    def effects_per_row(self) -> int:
        """The number of effects that apply to one row."""
        return 1

    @property
    def effects_per_key(self) -> int:
        """The number of effects of one key. That many leading `parameters` are log variances."""
        return 1

    def build_design(self, values: ColumnValues) -> tuple[Ints, Floats]:
        """Return the sparse design matrix for `values`, as effect indices and their loadings.

        Both arrays have the shape (rows, `effects_per_row`).
        """
        raise NotImplementedError

    def compute_precision_root(self, parameters: Floats) -> Floats:
        """Return the bands of L at the variance parameters `parameters`."""
        raise NotImplementedError

    def compute_parameter_bounds(self) -> tuple[Floats, Floats]:
        """Return the lower and upper bounds of `parameters`."""
        raise NotImplementedError

    def _compute_log_variance_bounds(self) -> tuple[float, float]:
        effect_count = self.effects_per_key * len(self.keys) * self.copy_count
        is_saturated = effect_count > SATURATED_EFFECTS_PER_ROW * self.weights.sum()
        min_variance = min(MIN_GROUP_RELIABILITY / float(self.weights.mean()), 1)
        max_variance = (
            MAX_SATURATED_VARIANCE / self.copy_count if is_saturated else MAX_RANDOM_EFFECT_VARIANCE
        )
        return np.log(min_variance), np.log(max_variance)


@dataclass(frozen=True, eq=False)
class GroupEffect(RandomEffect):
    """A random intercept for each group, followed by its random `slopes`.

    `parameters` are the modified Cholesky decomposition of one group's precision: the log variance
    of each effect given the preceding ones, then the entries of the unit lower triangular factor.
    `outlier_variances` is added to the intercept variance, and is non-zero for outlying groups.
    Each column of `group_means` holds the group means of a covariate term and has one unpenalised
    coefficient (Mundlak, 1978); these follow the effects of all groups. `is_unpenalised` fixes the
    intercept variance at a large value.
    """

    origin: GroupOrigin
    slopes: tuple[RandomSlope, ...] = ()
    outlier_variances: Floats | float = 0.0
    group_means: Floats = field(default_factory=lambda: np.empty((0, 0)))
    is_unpenalised: bool = False

    @property
    def ids(self) -> list[RandomEffectId]:
        slopes = (RandomEffectId("slope", self.columns, slope.column) for slope in self.slopes)
        return [RandomEffectId("intercept", self.columns), *slopes]

    @property
    def effects_per_key(self) -> int:
        return 1 + len(self.slopes)

    @property
    def size(self) -> int:
        return len(self.keys) * self.effects_per_key + self.group_means.shape[1]  # type: ignore[no-any-return]

    @property
    def effects_per_row(self) -> int:
        return self.effects_per_key + self.group_means.shape[1]  # type: ignore[no-any-return]

    @property
    def intercept_slice(self) -> slice:
        """The indices of the random intercepts among the effects."""
        return slice(0, len(self.keys) * self.effects_per_key, self.effects_per_key)

    def with_slopes(self, slopes: tuple[RandomSlope, ...]) -> GroupEffect:
        """Return the grouping with these `slopes`, each with less variance than the intercept."""
        width = 1 + len(slopes)
        parameters = np.zeros(width * (width + 1) // 2)
        parameters[:width] = min(self.parameters[0], 0) - 1
        parameters[0] = self.parameters[0]
        return replace(self, slopes=slopes, parameters=parameters)

    def build_design(self, values: ColumnValues) -> tuple[Ints, Floats]:
        keys = compute_group_keys(self.columns, self.strides, values)
        groups, is_member = find_keys(self.keys, keys)
        indices = [groups[:, None] * self.effects_per_key + np.arange(self.effects_per_key)]
        loadings = [build_slope_loadings(self.slopes, values, len(groups))]
        if mean_count := self.group_means.shape[1]:
            indices.append(np.tile(np.arange(self.size - mean_count, self.size), (len(groups), 1)))
            loadings.append(self.group_means[groups])
        return np.hstack(indices), np.hstack(loadings) * is_member[:, None]

    def compute_root_block(self, parameters: Floats) -> Floats:
        """Return the dense diagonal block of L for one group that is not outlying."""
        block_size = self.effects_per_key
        unit_triangle = np.eye(block_size)
        unit_triangle[np.tril_indices(block_size, -1)] = parameters[block_size:]
        return np.exp(-parameters[:block_size, None] / 2) * unit_triangle

    def compute_precision_root(self, parameters: Floats) -> Floats:
        block_size = self.effects_per_key
        block = self.compute_root_block(parameters)
        bands = np.zeros((block_size, self.size))
        bands[0] = UNPENALISED_PRECISION_ROOT  # remains for the coefficients of `group_means`
        stop = self.intercept_slice.stop
        for row, column in zip(*np.tril_indices(block_size), strict=True):
            bands[row - column, column:stop:block_size] = block[row, column]
        bands[:, self.intercept_slice] /= np.sqrt(1 + self.outlier_variances * block[0, 0] ** 2)
        return bands

    def compute_parameter_bounds(self) -> tuple[Floats, Floats]:
        min_log_variance, max_log_variance = self._compute_log_variance_bounds()
        upper = np.full(len(self.parameters), 1 / UNPENALISED_PRECISION_ROOT)
        lower = -upper
        lower[: self.effects_per_key] = min_log_variance
        upper[: self.effects_per_key] = max_log_variance
        if self.is_unpenalised:
            lower[0] = upper[0] = min(max_log_variance, -np.log(UNPENALISED_PRECISION_ROOT))
        return lower, upper
