"""Detection of duplicated rows: identical rows that are too many to be independent observations."""

import math

import numpy as np

from rankgam.arrays import Floats, Ints
from rankgam.data.blocks import Block
from rankgam.design.rows import sampling
from rankgam.design.rows.partitions import Partitions

# 2^64 divided by the golden ratio, the multiplier of Fibonacci hashing.
HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
# Identical rows are duplicates if chance explains less than this fraction of them.
MAX_COINCIDENT_FRACTION = 0.25


def hash_rows(block: Block, include_response: bool = True) -> Ints:
    """Return a 64-bit hash of each row's covariates, weight, cluster and, optionally, response."""
    hashes = np.zeros(len(block), np.uint64) if block.clusters is None else block.clusters.copy()
    response = block.response if include_response else None
    for values in (*block.columns.values(), block.weights, response):
        if values is not None:
            hashes += np.add(values, 0.0, dtype=float).view(np.uint64)  # -0.0 becomes 0.0
            hashes ^= hashes >> np.uint64(32)
            hashes *= HASH_MULTIPLIER
    return hashes


def sample_patterns(block: Block, row_count: int) -> Block:
    """Return the rows of `block` that have a sampled covariate pattern; in a small table, all.

    `row_count` is that of the whole table. Identical rows are sampled together.
    """
    fraction = sampling.MAX_EXACT_ROWS / row_count
    if fraction >= 1:
        return block
    rows = np.flatnonzero(hash_rows(block, include_response=False) < fraction * 2.0**64)
    # One pattern may hold most of the table, so the sample is limited to twice its mean size.
    return block.take_rows(rows[: math.ceil(2 * fraction * len(block))])


def drop_duplicate_rows(blocks: Partitions[Block]) -> tuple[Partitions[Block], int]:
    """Return `blocks` with only the first of each set of identical rows, and their row count."""
    hashes = blocks.collect_results(hash_rows)
    ends = np.cumsum([len(block_hashes) for block_hashes in hashes])
    is_first = np.zeros(ends[-1], bool)
    is_first[np.unique(np.concatenate(hashes), return_index=True)[1]] = True
    masks = np.split(is_first, ends[:-1])
    distinct = blocks.map_partitions(
        lambda block, mask: block.take_rows(mask.nonzero()[0]), masks, persist=False
    )
    return distinct, int(is_first.sum())


def has_duplicates(sample: Block, row_count: int) -> bool:
    """Return whether `sample`, from a table of `row_count` rows, has too many identical rows.

    The fraction of them that chance explains is bounded by a sum over its three possible causes.
    """
    responses, response_ranks = np.unique(sample.response, return_inverse=True)
    if not 1 < len(responses) < len(sample):
        return False
    _, patterns = np.unique(hash_rows(sample, include_response=False), return_inverse=True)
    # Keys differ by 1 if their rows have the same covariates and adjacent responses.
    keys, first_rows, counts = np.unique(
        patterns * (len(responses) + 1) + response_ranks, return_index=True, return_counts=True
    )
    repeated_count, identical_pairs = np.count_nonzero(counts > 1), _count_pairs(counts)
    if not repeated_count:
        return False
    # Replicates of a rounded response have adjacent values about as often as equal ones. One is
    # added, so that a few coincidences prove nothing.
    rounding_fraction = (1 + np.count_nonzero(np.diff(keys) == 1)) / repeated_count
    # Replicates of a response with point masses are equal with the same odds as any two rows.
    tie_probability = _estimate_tie_probability(sample.response)
    discordant_pairs = _count_pairs(np.bincount(patterns)) - identical_pairs
    point_mass_pairs = discordant_pairs * tie_probability / (1 - tie_probability)
    # Discrete columns have few combinations, even if the response has no noise.
    columns = sample.response, *sample.columns.values()
    match_probability = math.prod(_estimate_tie_probability(each[first_rows]) for each in columns)
    discrete_pairs = match_probability * len(sample) * row_count / 2
    fraction = rounding_fraction + (point_mass_pairs + discrete_pairs) / identical_pairs
    return bool(fraction < MAX_COINCIDENT_FRACTION)


def _count_pairs(group_sizes: Ints) -> float:
    """Return the number of pairs of rows within groups of `group_sizes`."""
    return float(group_sizes.dot(group_sizes - 1)) / 2


def _estimate_tie_probability(values: Floats) -> float:
    """Return the fraction of the pairs of `values` that are equal."""
    return _count_pairs(np.unique(values, return_counts=True)[1]) / math.comb(len(values), 2)
