"""The first pass over a table: row counts, levels, clusters and each column's extreme values."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from rankgam.arrays import Floats, Ints
from rankgam.data.blocks import RESPONSE_INDEX, Block
from rankgam.design.terms.knots import EXACT_TAIL_VALUES
from rankgam.limits import MAX_CLUSTERS

# One row in this many is sorted to estimate where the tails begin, which avoids a full sort.
CUTOFF_SAMPLE_STRIDE = 32


@dataclass(frozen=True, eq=False)
class ExtremeValues:
    """A column's smallest and largest distinct `values`, sorted, with their exact `weights`.

    There are up to `EXACT_TAIL_VALUES` at each end. They are the values that a sample misses: the
    rare values of a discrete column, the non-zero values of a sparse column, and the far tails.
    """

    values: Floats
    weights: Floats

    @staticmethod
    def from_values(values: Floats, weights: Floats | None) -> ExtremeValues:
        """Return the extremes of `values`.

        Only the rows beyond two cutoffs are counted. The cutoffs move inwards until those rows
        have enough distinct values.
        """
        cutoffs = np.unique(values[::CUTOFF_SAMPLE_STRIDE])
        rank = 2 * EXACT_TAIL_VALUES // CUTOFF_SAMPLE_STRIDE
        while 2 * max(rank, EXACT_TAIL_VALUES) < len(cutoffs):
            rows = ((values <= cutoffs[rank]) | (values >= cutoffs[-1 - rank])).nonzero()[0]
            extremes = _count_extremes(values[rows], None if weights is None else weights[rows])
            lower_count = int(extremes.values.searchsorted(cutoffs[rank], "right"))
            if lower_count == len(extremes.values) - lower_count == EXACT_TAIL_VALUES:
                return extremes
            rank *= 4
        return _count_extremes(values, weights)

    def __add__(self, other: ExtremeValues) -> ExtremeValues:
        values = np.append(self.values, other.values)
        return _count_extremes(values, np.append(self.weights, other.weights))

    def merge_sample(
        self, values: Floats, weights: Floats, weight_sum: float
    ) -> tuple[Floats, Floats]:
        """Return the extremes followed by the sampled `values` between them, and their weights.

        The sample's `weights` are rescaled so that all the weights add up to `weight_sum`.
        """
        if len(self.values) < 2 * EXACT_TAIL_VALUES:
            return self.values, self.weights
        low, high = self.values[EXACT_TAIL_VALUES - 1], self.values[EXACT_TAIL_VALUES]
        is_interior = (low < values) & (values < high)
        weights = weights[is_interior]
        weights = weights * (weight_sum - self.weights.sum()) / (weights.sum() or 1)
        return np.append(self.values, values[is_interior]), np.append(self.weights, weights)


def _count_extremes(values: Floats, weights: Floats | None) -> ExtremeValues:
    """Return the extremes of `values`, by sorting them all."""
    distinct, counts = np.unique(values, return_counts=True)
    totals: Floats = counts.astype(float)
    if weights is not None:
        totals = np.bincount(distinct.searchsorted(values), weights, len(distinct))
    interior = slice(EXACT_TAIL_VALUES, -EXACT_TAIL_VALUES)
    return ExtremeValues(np.delete(distinct, interior), np.delete(totals, interior).astype(float))


@dataclass(frozen=True, eq=False)
class LevelWeights:
    """The `names` of a factor's levels, and the total weight of each, which may be zero."""

    names: list[str]
    weights: Floats

    def __add__(self, other: LevelWeights) -> LevelWeights:
        if self.names == other.names:
            return LevelWeights(self.names, self.weights + other.weights)
        codes, names = pd.factorize(np.array(self.names + other.names, dtype=object))
        weights = np.bincount(codes, np.append(self.weights, other.weights))
        return LevelWeights(names.tolist(), weights.astype(float))

    def get_weights(self, names: Sequence[str]) -> Floats:
        indices = {name: index for index, name in enumerate(self.names)}
        return self.weights[[indices[name] for name in names]]


@dataclass(frozen=True, eq=False)
class ColumnStatistics:
    """Statistics of a block of rows, which `+` merges across blocks.

    `row_count` and `zero_weight_count` cover all rows, and the other fields only the usable rows.
    `extremes` (numeric columns and the response), `levels` (factors) and `missing_counts` (numeric
    columns) are keyed by column index. `cluster_hashes` is sorted, and truncated to one more than
    `MAX_CLUSTERS`, which is enough to tell that the limit is exceeded.
    """

    row_count: int
    zero_weight_count: int
    usable_count: int
    weight_sum: float
    squared_weight_sum: float
    extremes: dict[int, ExtremeValues]
    levels: dict[int, LevelWeights]
    missing_counts: Counter[int]
    cluster_hashes: Ints

    @staticmethod
    def from_block(block: Block, for_sampling: bool) -> ColumnStatistics:
        """Return the statistics of `block`. `extremes` is computed only `for_sampling`."""
        usable = block.drop_unusable_rows()
        weights = np.ones(len(usable)) if usable.weights is None else usable.weights
        levels = {}
        for index, names in usable.levels.items():
            level_weights = np.bincount(usable.columns[index], weights, len(names))
            levels[index] = LevelWeights(names, level_weights.astype(float))
        extremes = {}
        if for_sampling:
            numeric_indices = [index for index in usable.columns if index not in levels]
            for index in (RESPONSE_INDEX, *numeric_indices):
                extremes[index] = ExtremeValues.from_values(*usable.get_observed_values(index))
        missing_counts = Counter[int]()
        for index in usable.incomplete_columns & usable.columns.keys():
            if count := int(np.isnan(usable.columns[index]).sum()):
                missing_counts[index] = count
        hashes = np.empty(0, np.uint64) if usable.clusters is None else np.unique(usable.clusters)
        return ColumnStatistics(
            row_count=len(block),
            zero_weight_count=0 if block.weights is None else int((block.weights == 0).sum()),
            usable_count=len(usable),
            weight_sum=float(weights.sum()),
            squared_weight_sum=float(weights.dot(weights)),
            extremes=extremes,
            levels=levels,
            missing_counts=missing_counts,
            cluster_hashes=hashes[: MAX_CLUSTERS + 1],
        )

    def __add__(self, other: ColumnStatistics) -> ColumnStatistics:
        return ColumnStatistics(
            self.row_count + other.row_count,
            self.zero_weight_count + other.zero_weight_count,
            self.usable_count + other.usable_count,
            self.weight_sum + other.weight_sum,
            self.squared_weight_sum + other.squared_weight_sum,
            {index: extremes + other.extremes[index] for index, extremes in self.extremes.items()},
            {index: levels + other.levels[index] for index, levels in self.levels.items()},
            self.missing_counts + other.missing_counts,
            np.union1d(self.cluster_hashes, other.cluster_hashes)[: MAX_CLUSTERS + 1],
        )
