"""A table prepared for fitting: counted, recoded to common levels and, if large, subsampled."""

import operator
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from itertools import accumulate, compress

import numpy as np

from rankgam.arrays import Floats, Ints
from rankgam.data.blocks import Block, check_level_count, concatenate_blocks
from rankgam.data.columns import MAX_DISTINCT_LEVEL_FRACTION
from rankgam.data.levels import sort_levels, warn_about_similar_levels
from rankgam.data.names import quote_value
from rankgam.data.schema import TIME_COLUMN_INDEX, Schema
from rankgam.design.rows import duplicates, sampling
from rankgam.design.rows.column_statistics import ColumnStatistics, LevelWeights
from rankgam.design.rows.design import Design
from rankgam.design.rows.encoding import Encoder
from rankgam.design.rows.partitions import Partitions
from rankgam.design.rows.sampled_rows import SampleCheck, Sampler
from rankgam.design.rows.sums import Rows
from rankgam.design.terms.knots import EXACT_TAIL_VALUES, find_distinct_values, merge_equal_values
from rankgam.errors import InputError
from rankgam.limits import MAX_CLUSTERS

# An intercept, a slope and one residual degree of freedom need three rows.
MIN_USABLE_ROWS = 3
# A fit is refused if missing values would remove more than this fraction of the rows.
MAX_DROPPED_FRACTION = 0.5

# A partition's values, and the number of missing values by column name.
ParsedPartition = tuple[Block, dict[str, int]]


@dataclass(frozen=True, eq=False)
class Table:
    """The usable rows of the data, before encoding.

    For a small table, `blocks` is None and `subset` holds every usable row. Otherwise `blocks`
    holds them, and `subset` is a random sample of a few thousand. `missing_counts` is keyed by
    column name. `duplicate_count` rows were dropped as duplicates, and do not count as usable.
    `on_pass` is a progress callback.
    """

    schema: Schema
    statistics: ColumnStatistics
    missing_counts: dict[str, int]
    duplicate_count: int
    subset: Block
    blocks: Partitions[Block] | None
    seed: int
    on_pass: Callable[[], None]

    @property
    def covariate_indices(self) -> list[int]:
        return [index for index in self.subset.columns if index != TIME_COLUMN_INDEX]

    def compute_distinct_values(self, column_index: int) -> tuple[Floats, Floats]:
        """Return a numeric column's sorted distinct values and their weights.

        In a large table both tails are exact, and the interior is estimated from the subset.
        """
        values, weights = self.subset.get_observed_values(column_index)
        if weights is None:
            values, weights = self.count_subset_values(column_index)
        if self.blocks is not None:
            weight_sum = self.statistics.weight_sum * (1 - self.get_missing_fraction(column_index))
            extremes = self.statistics.extremes[column_index]
            values, weights = extremes.merge_sample(values, weights, weight_sum)
        return find_distinct_values(values, weights)

    def get_missing_fraction(self, column_index: int) -> float:
        return self.statistics.missing_counts[column_index] / self.statistics.usable_count

    def count_subset_values(self, column_index: int) -> tuple[Floats, Floats]:
        """Return a column's sorted distinct values in the subset, and the row count of each."""
        if column_index not in self._value_count_cache:
            values = np.sort(self.subset.get_observed_values(column_index)[0])
            counts = np.ones(len(values))
            distinct_count = merge_equal_values(values, counts)
            self._value_count_cache[column_index] = values[:distinct_count], counts[:distinct_count]
        return self._value_count_cache[column_index]

    @cached_property
    def _value_count_cache(self) -> dict[int, tuple[Floats, Floats]]:
        return {}

    def get_lowest_values(self, column_index: int) -> tuple[Floats, Floats]:
        """Return a column's smallest distinct values, with none skipped, and their row counts.

        A small table returns all values. A large one returns up to `EXACT_TAIL_VALUES`, with counts
        estimated from their weights.
        """
        if self.blocks is None:
            return self.count_subset_values(column_index)
        statistics = self.statistics
        extremes = statistics.extremes[column_index]
        weights = extremes.weights[:EXACT_TAIL_VALUES]
        counts = weights * statistics.usable_count / statistics.weight_sum
        return extremes.values[:EXACT_TAIL_VALUES], counts

    def get_range(self, column_index: int) -> tuple[float, float]:
        """Return the minimum and the maximum of a numeric column, over all usable rows."""
        if self.blocks is None:
            values, _ = self.subset.get_observed_values(column_index)
        else:
            values = self.statistics.extremes[column_index].values
        return float(values.min()), float(values.max())

    def get_level_weights(self, column_index: int) -> Floats:
        """Return the total weight of each level of a factor, in the order of the schema."""
        levels = self.schema.columns[column_index].levels
        return self.statistics.levels[column_index].get_weights(levels)

    def get_cluster_hashes(self) -> Ints | None:
        """Return the clusters' sorted hashes, or None if a large table has over `MAX_CLUSTERS`."""
        if self.subset.clusters is None or len(self.statistics.cluster_hashes) <= MAX_CLUSTERS:
            return self.statistics.cluster_hashes
        return np.unique(self.subset.clusters) if self.blocks is None else None

    def encode_rows(self, encoder: Encoder, design: Design, check_sample: SampleCheck) -> Rows:
        """Return the rows encoded by `encoder`. A large table is sampled for `design`."""
        hashes = encoder.cluster_hashes
        cluster_count = MAX_CLUSTERS if hashes is None else len(hashes)
        if self.blocks is None:
            return Rows(encoder.encode_block(self.subset, np.float64), cluster_count, self.on_pass)
        # Each column has a float32 position and perhaps a raw value; each row has two more float64.
        bytes_per_row = 16 + (4 + 8 * encoder.keeps_raw_columns) * len(self.subset.columns)
        sampler = Sampler(
            weight_sum=self.statistics.weight_sum * encoder.weight_factor,
            byte_count=self.statistics.usable_count * bytes_per_row,
            cluster_count=cluster_count,
            seed=self.seed,
            check_sample=check_sample,
        )
        chunks = sampler.persist_chunks(self.blocks.map_partitions(encoder.encode_block))
        return sampler.draw_rows(chunks, design)

    def estimate_distinct_rows(self) -> float:
        """Return the Good-Turing estimate of the number of distinct rows in the table.

        Each row that occurs once in the subset represents `table size / subset size` distinct rows.
        """
        counts = self._duplicate_counts
        singleton_count = int((counts == 1).sum())
        return len(counts) + singleton_count * (self.statistics.usable_count / len(self.subset) - 1)

    def estimate_row_multiplicity(self) -> float:
        """Return the estimated mean, over the table's rows, of the number of identical rows."""
        counts = self._duplicate_counts
        mean_duplicates = float(counts.dot(counts - 1)) / len(self.subset)
        return 1 + mean_duplicates * self.statistics.usable_count / len(self.subset)

    @cached_property
    def _duplicate_counts(self) -> Ints:
        """The number of occurrences of each distinct row in the subset."""
        if len(np.unique(self.subset.response)) == len(self.subset):
            return np.ones(len(self.subset), dtype=np.int64)
        return np.unique(duplicates.hash_rows(self.subset), return_counts=True)[1]


def build_table(
    partitions: Partitions[ParsedPartition],
    schema: Schema,
    seed: int,
    max_row_count: float,
    drop_duplicates: bool,
) -> Table:
    """Count the rows of `partitions`, unify their levels, and draw a subset if the table is large.

    `max_row_count` is an upper bound on the number of rows, and may be infinite. With
    `drop_duplicates`, identical rows that chance cannot explain are used once.
    """
    may_be_large = max_row_count > sampling.MAX_EXACT_ROWS

    def summarise_partition(partition: ParsedPartition) -> tuple[ColumnStatistics, dict[str, int]]:
        block, missing_counts = partition
        return ColumnStatistics.from_block(block, may_be_large), missing_counts

    summaries = partitions.collect_results(summarise_partition)
    partition_statistics = [statistics for statistics, _ in summaries]
    statistics = reduce(operator.add, partition_statistics)

    all_missing = sum((Counter(counts) for _, counts in summaries), Counter[str]())
    missing_counts = select_row_dropping_columns(schema, dict(all_missing.most_common()))
    _check_row_count(statistics, missing_counts)
    for index, count in statistics.missing_counts.most_common():
        if index != TIME_COLUMN_INDEX and (name := schema.columns[index].name) in all_missing:
            missing_counts[name] = count

    levels, columns = {}, list(schema.columns)
    for index, level_weights in statistics.levels.items():
        orders = [partition.levels[index].names for partition in partition_statistics]
        levels[index] = _unify_levels(columns[index].name, level_weights, orders)
        columns[index] = replace(columns[index], levels=tuple(levels[index]))
    schema = replace(schema, columns=tuple(columns))

    row_counts = [partition.row_count for partition in partition_statistics]
    first_rows = list(accumulate(row_counts[:-1], initial=0))
    recode = partial(_recode_partition, levels=levels)
    blocks = partitions.map_partitions(recode, first_rows, persist=False)
    usable_count = statistics.usable_count
    subset, has_duplicates = _sample_blocks(blocks, usable_count, seed, drop_duplicates)
    if has_duplicates:
        blocks, distinct_count = duplicates.drop_duplicate_rows(blocks)
        schema, blocks = _ignore_row_identifiers(schema, blocks, distinct_count)
        statistics = replace(
            blocks.sum_results(partial(ColumnStatistics.from_block, for_sampling=may_be_large)),
            row_count=statistics.row_count,
            zero_weight_count=statistics.zero_weight_count,
        )
        subset, _ = _sample_blocks(blocks, distinct_count, seed, False)
    return Table(
        schema,
        statistics,
        missing_counts,
        usable_count - statistics.usable_count,
        subset,
        blocks if statistics.usable_count > sampling.MAX_EXACT_ROWS else None,
        seed,
        partitions.on_pass,
    )


def _sample_blocks(
    blocks: Partitions[Block], row_count: int, seed: int, detect_duplicates: bool
) -> tuple[Block, bool]:
    """Return `Table.subset` of these `row_count` rows, and whether duplicates were detected.

    Both come from one pass, since a pass over a Dask frame reads its source again.
    """
    is_large = row_count > sampling.MAX_EXACT_ROWS

    def sample_block(block: Block) -> tuple[Block, Block | None]:
        subset = sampling.draw_subset(block, row_count, seed) if is_large else block
        return subset, duplicates.sample_patterns(block, row_count) if detect_duplicates else None

    subsets, patterns = zip(*blocks.collect_results(sample_block), strict=True)
    subset = subsets[0] if len(subsets) == 1 else concatenate_blocks(subsets)
    if not detect_duplicates:
        return subset, False
    sample = concatenate_blocks(patterns) if is_large else subset
    return subset, duplicates.has_duplicates(sample, row_count)


def _ignore_row_identifiers(
    schema: Schema, blocks: Partitions[Block], row_count: int
) -> tuple[Schema, Partitions[Block]]:
    """Ignore the inferred factors that have a level for nearly each of `row_count` distinct rows.

    Only their duplicates made such columns of names or ids pass for factors.
    """
    ignored = {
        index: replace(column, kind="ignored", levels=())
        for index, column in enumerate(schema.columns)
        if column.request == "free"
        and index not in schema.declared_factors
        and len(column.levels) > MAX_DISTINCT_LEVEL_FRACTION * row_count
    }

    def drop_columns(block: Block) -> Block:
        columns = {index: values for index, values in block.columns.items() if index not in ignored}
        levels = {index: names for index, names in block.levels.items() if index not in ignored}
        return replace(block, columns=columns, levels=levels)

    columns = tuple(ignored.get(index, column) for index, column in enumerate(schema.columns))
    return replace(schema, columns=columns), blocks.map_partitions(drop_columns, persist=False)


def select_row_dropping_columns(schema: Schema, missing_counts: dict[str, int]) -> dict[str, int]:
    """Return the `missing_counts` of the columns in which a missing value removes its row."""
    required = schema.response.name, schema.weights, schema.cluster
    return {
        name: count
        for name, count in missing_counts.items()
        if name in required or not schema.keeps_missing
    }


def _unify_levels(name: str, level_weights: LevelWeights, orders: list[list[str]]) -> list[str]:
    """Return the levels of the factor `name` that have positive weight.

    `orders` lists each partition's levels. The longest list sets the order if it has them all, and
    otherwise they are sorted.
    """
    observed = set(compress(level_weights.names, level_weights.weights > 0))
    check_level_count(name, len(observed))
    levels = [level for level in max(orders, key=len) if level in observed]
    if len(levels) != len(observed):
        levels = sort_levels(observed)
    warn_about_similar_levels(name, levels)
    return levels


def _recode_partition(
    partition: ParsedPartition, first_row: int, levels: dict[int, list[str]]
) -> Block:
    """Return the partition's usable rows, indexed from `first_row` and coded by `levels`."""
    block, _ = partition
    row_indices = range(first_row, first_row + len(block))
    return replace(block, row_indices=row_indices).recode_factors(levels)


def _check_row_count(statistics: ColumnStatistics, missing_counts: dict[str, int]) -> None:
    """Raise `InputError` if too few rows are usable, naming the first of `missing_counts`."""
    usable_count = statistics.usable_count
    weighted_count = statistics.row_count - statistics.zero_weight_count
    if statistics.row_count and not weighted_count:
        raise InputError("All weights are zero. Give some rows a positive weight.")
    if usable_count < (1 - MAX_DROPPED_FRACTION) * weighted_count:
        details = ", ".join(
            f"{quote_value(name)} has {count:,} missing"
            for name, count in list(missing_counts.items())[:5]
        )
        raise InputError(
            f"Missing values would remove {weighted_count - usable_count:,} of the "
            f"{weighted_count:,} rows: {details}. Impute them, drop those rows yourself, or "
            "exclude such covariates."
        )
    if usable_count < MIN_USABLE_ROWS:
        raise InputError(
            f"The table has {usable_count} usable rows (n_samples = {usable_count}). "
            f"A fit needs at least {MIN_USABLE_ROWS}."
        )
